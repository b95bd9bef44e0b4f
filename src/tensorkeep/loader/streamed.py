"""Passes over an `IterableDataset`.

A data set with `state_dict` and `load_state_dict` continues from its own state, unless `replay` says otherwise. Any
other is replayed from the start of the epoch, and the batches that the training has already had are thrown away.
"""

import copy
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tensorkeep.errors import MismatchError, StateWarning, warn
from tensorkeep.loader import fingerprint, huggingface, webdataset
from tensorkeep.loader.position import Position, anew_if_empty, is_stateful, rank, rank_count
from tensorkeep.loader.randomness import continued_from, derive, generators_in, reseed_for_epoch, seeded, states_of
from tensorkeep.loader.workers import begin_pass, inner_loader
from tensorkeep.state.restore.live_tensors import same_value


class _Stream(IterableDataset[Any]):
    """Yields `(worker, the data set's state, whether it has ended, batch)`, or None when a worker skips a turn."""

    def __init__(self, loader: DataLoader[Any], epoch: int, seed: int, detail: dict[str, Any], replayed: bool) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._epoch = epoch
        self._seed = seed
        self._replayed = replayed
        self._counts: list[int] = [0] * len(detail["counts"]) if replayed else list(detail["counts"])
        self._states = list(detail["states"])
        self._ended = list(detail["ended"])

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker = info.id if info else 0
        if worker in self._ended:
            return
        if self._states[worker] is not None:
            self.dataset.load_state_dict(huggingface.loadable_in_worker(self.dataset, self._states[worker]))
        if self._has_had_its_turn(worker):
            yield None
        yield from self._batches(worker, in_worker_process=info is not None)

    def _has_had_its_turn(self, worker: int) -> bool:
        """Whether this worker had already given its batch in the round in which the save came.

        A new pass asks the workers in turn, from the first. So such a worker must skip one turn, to keep the order.
        """
        return self._counts[worker] > self._counts[-1] and self._counts[worker] == max(self._counts)

    def _batches(self, worker: int, in_worker_process: bool) -> Iterator[Any]:
        # Workers may all shuffle in the same way and then each take a share. So the data set's generators get one seed
        # for the epoch, and only the other generators get one for each worker and batch.
        dataset_generators = _generators_of(self.dataset)
        reseed_for_epoch(self._epoch, dataset_generators)
        others = [generator for generator in generators_in(self._collate) if generator not in dataset_generators]
        full_size = self._batch_size or 1
        with seeded(derive(self._seed, worker), others):
            samples = _started(self.dataset)
        for number in itertools.count(self._counts[worker]):
            with seeded(derive(self._seed, worker, number), others):
                taken = list(itertools.islice(samples, full_size))
                is_short = len(taken) < full_size
                if not taken or (is_short and self._drop_last):
                    return
                batch = self._collate(taken if self._batch_size else taken[0])
            # Without workers there is only one data set, and the save can ask it for its state directly.
            state = copy.deepcopy(self.dataset.state_dict()) if in_worker_process and not self._replayed else None
            # A short batch has exhausted the data set, whose state may already be that of the next epoch.
            ended = is_short and not self._replayed
            yield worker, state, ended, batch


def _started(dataset: Any) -> Iterator[Any]:
    """A data set may be its own iterator, as litdata's is. `islice` would then begin it anew for every batch."""
    return (sample for sample in dataset)  # Unlike `yield from`, this calls `iter` at once.


def _generators_of(dataset: Any) -> list[Any]:
    """The generators that we must look after. A data set that has a state dict looks after its own."""
    return [] if is_stateful(dataset) else generators_in(dataset)


def _should_replay(dataset: Any, replay: bool | None) -> bool:
    name = type(dataset).__name__
    if not is_stateful(dataset):
        if replay is False:
            raise ValueError(
                "replay=False needs state_dict, without arguments, and load_state_dict, which the data set "
                f"({name}) lacks. Leave it out, or wrap the loader that keeps this data set's state."
            )
        return True
    if replay is not None:
        return replay
    if not huggingface.shuffle_fingerprints(dataset):
        return False
    if huggingface.is_finite_stream(dataset):
        return True
    warn(
        StateWarning(
            f"The state of this data set ({name}) leaves out its shuffle buffer, so a resume misses some rows. "
            "It is not replayed by default, since it may be endless. Give ResumableLoader replay=True to read the "
            "epoch again up to the saved position, or replay=False to accept the loss."
        )
    )
    return False


class StreamedPasses:
    """The detail of a position has these keys, which are stored in checkpoints:

    - `workers`, `batch_size`: the loader's settings when the epoch began.
    - `counts`, `states`: for each worker, how many of its batches the training has had, and its state after the last.
    - `ended`: the workers that have exhausted their data.
    - `generators`: the states of the data set's generators when the epoch began.
    - `dataset`: the state of the data set in the training's process, as it was at the save.
    - `start`: that state when the epoch began. It is there only if the epoch is replayed although the data has a state.
    - `mark`: a fingerprint of the batches that the training has had, if the epoch is replayed.
    - `shuffles`, `ranks`: a fingerprint of each shuffle's seed, and the number of ranks. Older checkpoints lack them.
    """

    def __init__(self, loader: DataLoader[Any], replay: bool | None) -> None:
        self._loader = loader
        self._dataset: Any = loader.dataset
        webdataset.make_repeatable(self._dataset)
        self._replays_new_epochs = _should_replay(self._dataset, replay)
        """This does not decide for an epoch that is resumed in its middle, which goes on as it was saved."""
        self._shuffles = huggingface.shuffle_fingerprints(self._dataset)
        self._adopted: Position | None = None
        """The position just loaded. Until a batch is read, a data set may still report its state from before."""
        self._open_epoch: int | None = None
        """The epoch of the last pass, unless that ran out."""
        self._has_begun = False

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        detail = self.detail(position)
        position.detail = detail
        self._adopted = None
        replayed = self._is_replayed(detail)
        if self._open_epoch == position.epoch - 1 and detail["dataset"] is not None:
            # The last epoch was cut short. A resume would load this state, and a stream may then go on from it where
            # it would otherwise begin anew. So an unbroken run loads it too.
            self._load(detail["dataset"])
        self._open_epoch = position.epoch
        if "start" in detail:
            if position.batches or not self._has_begun:  # The first epoch begins as its replay would.
                self._dataset.load_state_dict(copy.deepcopy(detail["start"]))
            huggingface.rewind(self._dataset)
        self._has_begun = True
        seed = derive(position.seed, position.epoch, rank())
        stream = _Stream(self._loader, position.epoch, seed, detail, replayed)
        generators = _generators_of(self._dataset)
        generator_states = list(detail.get("generators", ()))
        with continued_from(generators, generator_states):
            items = self._begin(stream, position.epoch, seed)
            if is_stateful(self._dataset) and (replayed or not position.batches):
                items = anew_if_empty(items, lambda: self._begin(stream, position.epoch, seed))
            if replayed:
                batches = (batch for *_, batch in items)
                fingerprint.warn_of_difference(fingerprint.replay(batches, position.batches, detail))
        while True:
            with continued_from(generators, generator_states):
                item = next(items, None)
            if item is None:
                self._open_epoch = None
                return
            worker, state, ended, batch = item
            detail["counts"][worker] += 1
            detail["states"][worker] = state
            if ended:
                detail["ended"].append(worker)
            if replayed:
                fingerprint.record(detail, batch)
            yield batch

    def _begin(self, stream: _Stream, epoch: int, seed: int) -> Iterator[Any]:
        """This starts the workers, which copy the generators as they are now. Skipped turns are filtered out."""
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        return filter(None, begin_pass(inner_loader(self._loader, stream, None, seed)))

    def detail(self, position: Position) -> dict[str, Any]:
        if position is self._adopted and position.detail:
            return position.detail
        detail = position.detail or self._detail_at_start()
        dataset_state = self._dataset.state_dict() if is_stateful(self._dataset) else None
        return detail | {"dataset": dataset_state}

    def _detail_at_start(self) -> dict[str, Any]:
        workers = max(1, self._loader.num_workers)
        detail = {
            "workers": self._loader.num_workers,
            "batch_size": self._loader.batch_size,
            "counts": [0] * workers,
            "states": [None] * workers,
            "ended": [],
            "generators": states_of(_generators_of(self._dataset)),
            "shuffles": self._shuffles,
            "ranks": rank_count(),
        }
        if self._replays_new_epochs and is_stateful(self._dataset):
            detail["start"] = copy.deepcopy(self._dataset.state_dict())
        return detail

    def _is_replayed(self, detail: dict[str, Any]) -> bool:
        return "start" in detail or not is_stateful(self._dataset)

    def adopt(self, position: Position) -> None:
        detail = position.detail
        if position.batches:
            self._check_settings(detail)
            self._warn_if_inexact(detail)
        else:  # No batch of this epoch has been taken, so it can go on with the live settings.
            detail.update(batch_size=self._loader.batch_size, shuffles=self._shuffles, ranks=rank_count())
            detail.pop("start", None)
            if self._replays_new_epochs and detail["dataset"] is not None:
                detail["start"] = copy.deepcopy(detail["dataset"])
            if detail["workers"] != self._loader.num_workers:
                position.detail = {}
        if detail["dataset"] is not None:
            self._load(detail["dataset"])
        self._adopted, self._open_epoch = position, None

    def _load(self, state: Any) -> None:
        """Workers read copies. A needless load would stay in the original, and so affect every later epoch."""
        if not (self._loader.num_workers and same_value(state, self._dataset.state_dict())):
            self._dataset.load_state_dict(copy.deepcopy(state))

    def _warn_if_inexact(self, detail: dict[str, Any]) -> None:
        if detail.get("shuffles", self._shuffles) != self._shuffles:
            detail["mark"] = None  # This warning says more than the replay's would.
            warn(
                StateWarning(
                    "The stream is not shuffled as it was at the save, so rows of this epoch may repeat or be missed. "
                    "Give shuffle() and interleave_datasets() the same seed at every start."
                )
            )
        if detail.get("ranks", rank_count()) != rank_count():
            detail["mark"] = None
            warn(
                StateWarning(
                    f"This epoch of iterable data began on {detail['ranks']} ranks, so on {rank_count()} its rows may "
                    "repeat or be missed. Resume on as many ranks as before, or from the end of an epoch."
                )
            )
        if self._shuffles and self._replays_new_epochs and not self._is_replayed(detail):
            warn(
                StateWarning(
                    "This epoch was saved with the stream's own state, which leaves out its shuffle buffer. It goes "
                    "on from that state, so rows may repeat or be missed. Later epochs are replayed, and are exact."
                )
            )

    def _check_settings(self, detail: dict[str, Any]) -> None:
        """Refuse the changes that an epoch cannot survive once it has begun."""
        if detail["batch_size"] != self._loader.batch_size and self._is_replayed(detail):
            raise MismatchError(
                f"Iterable data is replayed by batches, and this epoch began with batch_size={detail['batch_size']}. "
                "Resume with that, or from the end of an epoch."
            )
        if detail["workers"] != self._loader.num_workers:
            raise MismatchError(
                f"Iterable data is split between workers, and this epoch began with {detail['workers']} of them. "
                f"Resume with num_workers={detail['workers']}, or from the end of an epoch."
            )
