"""Passes over the map-style loader that Accelerate's `prepare` returns.

Its `__iter__` cannot begin in the middle. So the loader inside it is resumed as any other is, and what that `__iter__`
adds is done here: it gives all ranks one order, moves batches to the device, and announces the last batch, on which
gradient accumulation and `gather_for_metrics` depend.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from tensorkeep.loader.indexed import IndexedPasses, batch_size_of, without_first_samples
from tensorkeep.loader.position import Passes, Position
from tensorkeep.loader.replayed import ReplayedPasses
from tensorkeep.state.libraries.private import require_names

_END = object()
_HOME = "accelerate.data_loader"
_USED_BY_ITER = (
    "rng_types",
    "synchronized_generator",
    "begin",
    "iteration",
    "device",
    "_non_blocking",
    "end_of_dataloader",
    "end",
)
"""What `DataLoaderShard.__iter__` reads and sets, and so what `_PreparedPasses` does."""


def is_prepared_map_style(loader: Any) -> bool:
    """False for a loader that dispatches rank 0's batches, and for a subclass that iterates in its own way."""
    iterate = type(loader).__iter__
    if iterate.__module__ != _HOME:
        return False
    require_names("accelerate", sys.modules[_HOME], "DataLoaderShard", "BatchSamplerShard")
    if iterate is not sys.modules[_HOME].DataLoaderShard.__iter__:
        return False
    require_names("accelerate", loader, "base_dataloader", "skip_batches", "get_sampler", *_USED_BY_ITER)
    return not isinstance(loader.dataset, IterableDataset) and not loader.skip_batches


def prepared_passes(prepared: Any, seed: int) -> dict[str, Passes]:
    """By the `kind` of a saved position. Earlier versions replayed these loaders, and their positions still load."""
    # Accelerate gives a sampler a generator only on several ranks. Adding one gives a single rank the same order.
    sampler = prepared.get_sampler()
    lacks_generator = hasattr(sampler, "generator") and sampler.generator is None
    if lacks_generator:
        sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    replayed = _PassesWithoutGenerator(prepared, sampler) if lacks_generator else ReplayedPasses(prepared)
    return {"indexed": _PreparedPasses(prepared, seed), "replayed": replayed}


class _PassesWithoutGenerator(ReplayedPasses):
    """Finishes an epoch that an earlier version began. Its order was drawn without the generator that we now add."""

    def __init__(self, prepared: Any, sampler: Any) -> None:
        super().__init__(prepared)
        self._sampler = sampler

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        generator, self._sampler.generator = self._sampler.generator, None
        try:
            yield from super().remaining(position)
        finally:
            self._sampler.generator = generator


class _SharedOrder:
    """The indices of one pass's batches, drawn with the randomness that the ranks have agreed on."""

    def __init__(self, order: Any, synchronize: Callable[[], None]) -> None:
        self._order, self._synchronize = order, synchronize
        self.length: int | None = None
        """Known by the time that the last batch's indices are given. A sampler need not have a `len`."""

    def __iter__(self) -> Iterator[Any]:
        self._synchronize()
        order, count = iter(self._order), 0
        following = next(order, _END)
        while following is not _END:
            indices = copy.copy(following)  # A sampler may refill one list.
            following = next(order, _END)
            count += 1
            if following is _END:
                self.length = count
            yield indices


class _PreparedPasses(IndexedPasses):
    """On many ranks the order is a `BatchSamplerShard`, which deals out the batches of the user's batch sampler."""

    def __init__(self, prepared: Any, seed: int) -> None:
        super().__init__(prepared.base_dataloader, seed)
        self._prepared = prepared
        shards = (link for link in self._samplers() if type(link).__name__ == "BatchSamplerShard")
        self._shard: Any = next(shards, None)
        if self._order is self._shard:
            self._batch_size = batch_size_of(self._shard.batch_sampler)
        self._shared_order = _SharedOrder((), self._synchronize)

    def remaining(self, position: Position) -> Generator[Any, None, None]:
        prepared, send_to_device = self._prepared, importlib.import_module("accelerate.utils").send_to_device
        prepared.iteration = position.epoch
        prepared.begin()
        for batch in super().remaining(position):
            prepared.end_of_dataloader = position.batches + 1 == self._shared_order.length
            if prepared.device is not None:
                batch = send_to_device(batch, prepared.device, non_blocking=prepared._non_blocking)
            yield batch
        prepared.iteration += 1
        prepared.end()

    def _synchronize(self) -> None:
        if self._prepared.rng_types is not None:
            synchronize = importlib.import_module("accelerate.utils").synchronize_rng_states
            synchronize(self._prepared.rng_types, self._prepared.synchronized_generator)

    def _replicas(self) -> int:
        """With `split_batches` the ranks share each batch, so their number does not move the position."""
        if self._shard is None:
            return super()._replicas() or 1
        return 1 if self._shard.split_batches else int(self._shard.num_processes)

    def _rank(self) -> int:
        """The ranks of one tensor-parallel group have the same index, and must augment their batches alike."""
        return 0 if self._shard is None else int(self._shard.process_index)

    def _samplers(self) -> list[Any]:
        """The batch sampler, and each sampler that is nested in it."""
        chain: list[Any] = []
        link = self._order
        while link is not None and not any(link is earlier for earlier in chain):
            chain.append(link)
            link = getattr(link, "batch_sampler", getattr(link, "sampler", None))
        return chain

    def _order_after(self, samples: int) -> _SharedOrder:
        if samples and self._order is self._shard:
            order = copy.copy(self._order)
            order.batch_sampler = without_first_samples(order.batch_sampler, samples * self._replicas())
        else:
            order = super()._order_after(samples)
        self._shared_order = _SharedOrder(order, self._synchronize)
        return self._shared_order
