"""Passes over map-style data: the sampler is run again, and only the batches still to come are loaded."""

import collections
import copy
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from tensorkeep.errors import warn
from tensorkeep.state import generators
from tensorkeep.state.loader.position import Position, is_stateful, rank
from tensorkeep.state.loader.randomness import PrivateRandomness, derive, generators_in, seeded
from tensorkeep.state.loader.workers import inner_loader

_END = object()
_Key = tuple[int, int, Any]
"""A batch's epoch, seed and indices."""


class _Batches(Dataset[Any]):
    """Makes a whole batch from its seed and its indices, so it is the same in whichever process."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate, self._batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        self._own: list[Any] | None = None
        self.epoch = 0

    def __getitem__(self, key: _Key) -> Any:
        epoch, seed, indices = key
        if self.epoch != epoch and hasattr(self.dataset, "set_epoch"):  # a persistent worker has its own copy
            self.dataset.set_epoch(epoch)
        self.epoch = epoch
        if self._own is None:  # looked for here, after `worker_init_fn` may have made them
            self._own = generators_in(self.dataset, self._collate)
        with seeded(seed, self._own):
            if not self._batched:
                return self._collate(self.dataset[indices])
            if fetch_many := getattr(self.dataset, "__getitems__", None):
                return self._collate(fetch_many(indices))
            return self._collate([self.dataset[index] for index in indices])


class _Keys:
    """The inner loader's sampler. Persistent workers keep it from one pass to the next."""

    current: Iterator[_Key] = iter(())

    def __iter__(self) -> Iterator[_Key]:
        return self.current


class IndexedPasses:
    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._loader, self._keys, self._batches = loader, _Keys(), _Batches(loader)
        self._inner = inner_loader(loader, self._batches, self._keys, seed)
        self._order: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._sampler: Any = getattr(self._order, "sampler", self._order)
        self._batch_size = self._order.batch_size if type(self._order) is BatchSampler else None

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        position.detail = detail = self.detail(position)
        self._rewind(detail)
        for target in (*self._samplers(), self._loader.dataset):
            if hasattr(target, "set_epoch"):
                target.set_epoch(position.epoch)
        self._batches.epoch = position.epoch
        marks: collections.deque[int] = collections.deque()
        self._keys.current = _keys(self._order_after(detail["offset"]), position, marks)
        assert self._inner.generator
        self._inner.generator.manual_seed(derive(position.seed, position.epoch, rank()))
        for batch in self._inner:
            detail["mark"] = marks.popleft()
            yield batch

    def detail(self, position: Position) -> dict[str, Any]:
        now = {
            "generators": [generators.state_of(generator) for generator in generators_in(self._order)],
            "samplers": [copy.deepcopy(sampler.state_dict()) for sampler in self._samplers() if is_stateful(sampler)],
        }
        replicas = getattr(self._sampler, "num_replicas", None)
        begun = position.detail or now | {
            "batch_size": self._batch_size,
            "replicas": replicas,
            "offset": 0,
            "mark": None,
        }
        return begun | {"now": now}

    def adopt(self, position: Position) -> None:
        detail, replicas = position.detail, getattr(self._sampler, "num_replicas", None)
        if (detail["batch_size"], detail["replicas"]) != (self._batch_size, replicas):
            if self._batch_size and detail["batch_size"]:
                # Every rank must skip as many as the others, so a few samples may come twice.
                samples = (detail["offset"] + position.batches * detail["batch_size"]) * (detail["replicas"] or 1)
                detail["offset"], position.batches = samples // (replicas or 1), 0
            else:
                position.batches = position.batches * (detail["replicas"] or 1) // (replicas or 1)
            detail.update(batch_size=self._batch_size, replicas=replicas, mark=None)
            warn(
                "The batch size or the number of ranks has changed. The data position carries over in samples, "
                "so the batches are not those of an unbroken run."
            )
        # The rest of this epoch rewinds further, but `set_epoch` may leave it for the next.
        self._rewind(detail["now"])

    def _samplers(self) -> list[Any]:
        return [self._order] if self._sampler is self._order else [self._order, self._sampler]

    def _rewind(self, detail: dict[str, Any]) -> None:
        for generator, state in zip(generators_in(self._order), detail["generators"], strict=False):
            generators.set_state(generator, state)
        for sampler, state in zip(filter(is_stateful, self._samplers()), detail["samplers"], strict=False):
            sampler.load_state_dict(copy.deepcopy(state))

    def _order_after(self, samples: int) -> Any:
        if not samples:
            return self._order
        return BatchSampler(_Rest(self._sampler, samples), self._order.batch_size, self._order.drop_last)


class _Rest:
    def __init__(self, sampler: Any, skipped: int) -> None:
        self._sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, self._skipped, None)


def _keys(order: Any, position: Position, marks: collections.deque[int]) -> Iterator[_Key]:
    seed, epoch, done, offset = position.seed, position.epoch, position.batches, position.detail["offset"]
    private = PrivateRandomness(derive(seed, epoch))
    with private.use():
        order = iter(order)
        last = next(itertools.islice(order, done - 1, None), _END) if done else None
    if position.detail["mark"] not in (None, _mark(last)):
        warn(
            f"The sampler does not give epoch {epoch} the order that it had, so samples may repeat or be missed. "
            "Let its order depend on set_epoch, or give it state_dict and load_state_dict."
        )
    for number in itertools.count(done):
        with private.use():
            indices = next(order, _END)
        if indices is _END:
            return
        marks.append(_mark(indices))
        yield epoch, derive(seed, epoch, rank(), offset, number), copy.copy(indices)


def _mark(indices: Any) -> int:
    """Tells one batch's indices from another's."""
    flat = indices if isinstance(indices, (list, tuple)) else [indices]
    return derive([index.tolist() if torch.is_tensor(index) else index for index in flat if _has_stable_text(index)])


def _has_stable_text(index: object) -> bool:
    return isinstance(index, (int, str, tuple)) or hasattr(index, "dtype")
