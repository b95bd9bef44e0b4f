"""Passes over an `IterableDataset`.

A data set with `state_dict` and `load_state_dict` continues from its own state. Any other is replayed from the start
of the epoch, and the batches that the training has already had are thrown away.
"""

import copy
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tensorkeep.errors import MismatchError
from tensorkeep.loader.position import Position, is_stateful, rank
from tensorkeep.loader.randomness import (
    continued_from,
    derive,
    generators_in,
    reseed_for_epoch,
    seeded,
    states_of,
)
from tensorkeep.loader.workers import inner_loader


class _Stream(IterableDataset[Any]):
    """Yields `(worker, the data set's state, whether it has ended, batch)`, or None when a worker skips a turn."""

    def __init__(
        self, loader: DataLoader[Any], epoch: int, seed: int, counts: list[int], states: list[Any], ended: list[int]
    ) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._epoch = epoch
        self._seed = seed
        self._counts = counts
        self._states = states
        self._ended = ended

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker = info.id if info else 0
        if worker in self._ended:
            return
        if self._states[worker] is not None:
            self.dataset.load_state_dict(self._states[worker])
        if self._has_had_its_turn(worker):
            yield None
        yield from self._batches(worker, in_worker_process=info is not None)

    def _has_had_its_turn(self, worker: int) -> bool:
        """A new pass asks the workers in turn, from the first, though the save may have come in mid-round."""
        return self._counts[worker] > self._counts[-1] and self._counts[worker] == max(self._counts)

    def _batches(self, worker: int, in_worker_process: bool) -> Iterator[Any]:
        # Workers may all shuffle in the same way and then each take a share. So the data set's generators get one seed
        # for the epoch, and only the other generators get one for each worker and batch.
        dataset_generators = _generators_of(self.dataset)
        reseed_for_epoch(self._epoch, dataset_generators)
        others = [generator for generator in generators_in(self._collate) if generator not in dataset_generators]
        stateful = is_stateful(self.dataset)
        full_size = self._batch_size or 1
        with seeded(derive(self._seed, worker), others):
            samples = iter(self.dataset)
        for number in itertools.count(self._counts[worker]):
            with seeded(derive(self._seed, worker, number), others):
                taken = list(itertools.islice(samples, full_size))
                is_short = len(taken) < full_size
                if not taken or (is_short and self._drop_last):
                    return
                batch = self._collate(taken if self._batch_size else taken[0])
            # Without workers there is only one data set, and the save can ask it for its state directly.
            state = copy.deepcopy(self.dataset.state_dict()) if stateful and in_worker_process else None
            # A short batch has exhausted the data set, whose state may already be that of the next epoch.
            ended = stateful and is_short
            yield worker, state, ended, batch


def _generators_of(dataset: Any) -> list[Any]:
    """The generators that we must look after. A data set that has a state dict looks after its own."""
    return [] if is_stateful(dataset) else generators_in(dataset)


class StreamedPasses:
    """The detail of a position has these keys, which are stored in checkpoints:

    - `workers`, `batch_size`: the loader's settings when the epoch began.
    - `counts`, `states`: for each worker, how many of its batches the training has had, and its state after the last.
    - `ended`: the workers that have exhausted their data.
    - `generators`: the states of the data set's generators when the epoch began.
    - `dataset`: the state of the data set in the training's process, as it was at the save.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._dataset: Any = loader.dataset

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        detail = self.detail(position)
        position.detail = detail
        if is_stateful(self._dataset):
            counts, to_discard = list(detail["counts"]), 0
        else:
            counts, to_discard = [0] * len(detail["counts"]), position.batches
        seed = derive(position.seed, position.epoch, rank())
        stream = _Stream(self._loader, position.epoch, seed, counts, list(detail["states"]), list(detail["ended"]))
        generators = _generators_of(self._dataset)
        generator_states = list(detail.get("generators", ()))
        with continued_from(generators, generator_states):
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(position.epoch)
            # This starts the workers, which copy the generators as they are now. Skipped turns are filtered out.
            items = filter(None, inner_loader(self._loader, stream, None, seed))
        rest = itertools.islice(items, to_discard, None)
        while True:
            with continued_from(generators, generator_states):
                item = next(rest, None)
            if item is None:
                return
            worker, state, ended, batch = item
            detail["counts"][worker] += 1
            detail["states"][worker] = state
            if ended:
                detail["ended"].append(worker)
            yield batch

    def detail(self, position: Position) -> dict[str, Any]:
        detail = position.detail or self._detail_at_start()
        dataset_state = self._dataset.state_dict() if is_stateful(self._dataset) else None
        return detail | {"dataset": dataset_state}

    def _detail_at_start(self) -> dict[str, Any]:
        workers = max(1, self._loader.num_workers)
        return {
            "workers": self._loader.num_workers,
            "batch_size": self._loader.batch_size,
            "counts": [0] * workers,
            "states": [None] * workers,
            "ended": [],
            "generators": states_of(_generators_of(self._dataset)),
        }

    def adopt(self, position: Position) -> None:
        detail = position.detail
        if position.batches:
            self._check_settings(detail)
        else:
            detail["batch_size"] = self._loader.batch_size
            if detail["workers"] != self._loader.num_workers:
                position.detail = {}
        if detail["dataset"] is not None:
            self._dataset.load_state_dict(detail["dataset"])

    def _check_settings(self, detail: dict[str, Any]) -> None:
        """Refuse the changes that an epoch cannot survive once it has begun."""
        if detail["batch_size"] != self._loader.batch_size and not is_stateful(self._dataset):
            raise MismatchError(
                f"Iterable data is replayed by batches, and this epoch began with batch_size={detail['batch_size']}. "
                "Resume with that, or from the end of an epoch."
            )
        if detail["workers"] != self._loader.num_workers:
            raise MismatchError(
                f"Iterable data is split between workers, and this epoch began with {detail['workers']} of them. "
                f"Resume with num_workers={detail['workers']}, or from the end of an epoch."
            )
