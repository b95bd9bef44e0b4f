"""Passes over data without indices: by its own state where it has one, else by replay."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tensorkeep.errors import MismatchError, warn
from tensorkeep.state.generators import state_of
from tensorkeep.state.loader.position import Position, is_stateful, rank
from tensorkeep.state.loader.randomness import (
    PrivateRandomness,
    continued_from,
    derive,
    generators_in,
    reseed_for_epoch,
    seeded,
    set_states,
)
from tensorkeep.state.loader.workers import inner_loader

_END = object()


class _Stream(IterableDataset[Any]):
    """Yields each batch with the worker that made it, and that worker's state after it."""

    def __init__(
        self, loader: DataLoader[Any], epoch: int, seed: int, counts: list[int], states: list[Any], ended: list[int]
    ) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._size, self._drop_last = loader.collate_fn, loader.batch_size, loader.drop_last
        self._seed, self._counts, self._states = seed, counts, states
        self._epoch, self._ended = epoch, ended

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, stateful = info.id if info else 0, is_stateful(self.dataset)
        if worker in self._ended:
            return
        if self._states[worker] is not None:
            self.dataset.load_state_dict(self._states[worker])
        # Workers take turns from the first, so one that has had its turn in this round passes.
        if self._counts[worker] > self._counts[-1] and self._counts[worker] == max(self._counts):
            yield None
        # Workers may shuffle alike and then take their shares, so the data set's generators get no seed per worker.
        reseed_for_epoch(self._epoch, streams := _generators_of(self.dataset))
        own = [generator for generator in generators_in(self._collate) if generator not in streams]
        with seeded(derive(self._seed, worker), own):
            samples = iter(self.dataset)
        for number in itertools.count(self._counts[worker]):
            with seeded(derive(self._seed, worker, number), own):
                taken = list(itertools.islice(samples, self._size or 1))
                if not taken or (self._drop_last and len(taken) < (self._size or 1)):
                    return
                batch = self._collate(taken if self._size else taken[0])
            # A short batch has exhausted the data set, whose state may already be that of the next epoch.
            ended = stateful and len(taken) < (self._size or 1)
            yield worker, copy.deepcopy(self.dataset.state_dict()) if stateful and info else None, ended, batch


def _generators_of(dataset: Any) -> list[Any]:
    """A data set with state looks after its own."""
    return [] if is_stateful(dataset) else generators_in(dataset)


class StreamedPasses:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._dataset: Any = loader.dataset

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        position.detail = detail = self.detail(position)
        stateful, seed = is_stateful(self._dataset), derive(position.seed, position.epoch, rank())
        counts = list(detail["counts"]) if stateful else [0] * len(detail["counts"])
        stream = _Stream(self._loader, position.epoch, seed, counts, list(detail["states"]), list(detail["ended"]))
        own, states = _generators_of(self._dataset), list(detail.get("generators", ()))
        with continued_from(own, states):
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(position.epoch)
            made = filter(None, inner_loader(self._loader, stream, None, seed))
        rest = itertools.islice(made, 0 if stateful else position.batches, None)
        while True:
            with continued_from(own, states):
                if (item := next(rest, None)) is None:
                    return
            worker, state, ended, batch = item
            detail["counts"][worker] += 1
            detail["states"][worker] = state
            detail["ended"] += [worker] * ended
            yield batch

    def detail(self, position: Position) -> dict[str, Any]:
        workers = max(1, self._loader.num_workers)
        detail = position.detail or {
            "workers": self._loader.num_workers,
            "batch_size": self._loader.batch_size,
            "counts": [0] * workers,
            "states": [None] * workers,
            "ended": [],
            "generators": list(map(state_of, _generators_of(self._dataset))),
        }
        return detail | {"dataset": self._dataset.state_dict() if is_stateful(self._dataset) else None}

    def adopt(self, position: Position) -> None:
        detail = position.detail
        if position.batches and detail["batch_size"] != self._loader.batch_size and not is_stateful(self._dataset):
            raise MismatchError(
                f"Iterable data is replayed by batches, and this epoch began with batch_size={detail['batch_size']}. "
                "Resume with that, or from the end of an epoch."
            )
        if not position.batches:
            detail["batch_size"] = self._loader.batch_size
        if detail["workers"] != self._loader.num_workers:
            if position.batches:
                raise MismatchError(
                    f"Iterable data is split between workers, and this epoch began with {detail['workers']} of them. "
                    f"Resume with num_workers={detail['workers']}, or from the end of an epoch."
                )
            position.detail = {}
        if detail["dataset"] is not None:
            self._dataset.load_state_dict(detail["dataset"])


class ReplayedPasses:
    """For a loader with an `__iter__` of its own, of which nothing can be assumed."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        position.detail = self.detail(position)
        set_states(self._generators(), position.detail["generators"])
        for loader in self._loaders():
            vars(loader)["_iterator"] = None  # persistent workers would carry their generators into this epoch
        for target in (self._loader, getattr(self._loader, "sampler", None)):
            if target is not None and hasattr(target, "set_epoch"):
                target.set_epoch(position.epoch)
        private = PrivateRandomness(derive(position.seed, position.epoch))
        with private.use():
            batches = itertools.islice(self._loader, position.batches, None)
        while True:
            with private.use():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def detail(self, position: Position) -> dict[str, Any]:
        return position.detail or {"generators": list(map(state_of, self._generators())), "length": self._length()}

    def adopt(self, position: Position) -> None:
        saved, now = position.detail["length"], self._length()
        if saved and now and saved != now:
            position.batches, position.detail["length"] = position.batches * now // saved, now
            warn(f"An epoch had {saved} batches and now has {now}, so it goes on from the same fraction.")

    def _length(self) -> int | None:
        try:
            return len(self._loader)  # type: ignore[arg-type]
        except TypeError:
            return None

    def _generators(self) -> list[Any]:
        held = [item for loader in self._loaders() for item in vars(loader).items()]
        return generators_in(
            *(value for name, value in held if name != "_iterator" and not isinstance(value, DataLoader))
        )

    def _loaders(self) -> list[Any]:
        """Accelerate's loader wraps another."""
        return [self._loader, *(value for value in vars(self._loader).values() if isinstance(value, DataLoader))]
