"""The inner `DataLoader`, through which a `ResumableLoader` runs its workers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from tensorkeep.loader.shield import WorkerShield
from tensorkeep.tensors import private_torch


class _WorkerInit:
    """The inner loader's `worker_init_fn`. It is a class so that it can be pickled for spawned workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._users_init = loader.worker_init_fn
        self._shield = WorkerShield()

    def __call__(self, worker: int) -> None:
        self._shield.install()
        # The user's code expects to find its own data set here, and not our wrapper around it.
        info: Any = get_worker_info()
        private_torch.set_worker_dataset(info, info.dataset.dataset)
        if self._users_init:
            self._users_init(worker)


def _unchanged(batch: Any) -> Any:
    return batch


def inner_loader(loader: DataLoader[Any], batches: Any, sampler: Any, seed: int) -> DataLoader[Any]:
    """A loader with the settings of the user's, over `batches`, a data set whose items are complete batches."""
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        # Without its own generator, the start of each pass would draw a number from the training's.
        generator=torch.Generator().manual_seed(seed),
        num_workers=loader.num_workers,
        worker_init_fn=_WorkerInit(loader) if loader.num_workers else None,
        persistent_workers=loader.persistent_workers and sampler is not None,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
    )


def begin_pass(inner: DataLoader[Any]) -> Iterator[Any]:
    """Start iterating with the host as default device. Torch draws the workers' seed there, from a host generator."""
    with defaulting_to(torch.device("cpu")):
        return iter(inner)


def default_device() -> torch.device:
    """Before torch 2.8, `get_default_device` overlooks a `with torch.device(...)`."""
    return torch.empty(0).device


def defaulting_to(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A device's context slows every call of torch, also in workers forked from it, so it is entered only if needed."""
    return contextlib.nullcontext() if default_device() == device else device
