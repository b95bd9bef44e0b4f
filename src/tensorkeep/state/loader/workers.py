"""The inner `DataLoader`, whose workers outlive a signal to the whole job."""

import multiprocessing
import multiprocessing.util
import os
import signal
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info


class _WorkerStart:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._users_own = loader.worker_init_fn
        self._released = multiprocessing.RawValue("b", 0)
        # At exit, multiprocessing ends its children with SIGTERM and waits for them. This runs just before.
        multiprocessing.util.Finalize(self, setattr, (self._released, "value", 1), exitpriority=100)

    def __call__(self, worker: int) -> None:
        # The training still needs batches to end its step. If it dies instead, torch's watchdog ends the worker.
        ignored = {signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT)}
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if self._released.value else None)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, *ignored})
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects the user's data set
        if self._users_own:
            self._users_own(worker)


def _unchanged(batch: Any) -> Any:
    return batch


def inner_loader(loader: DataLoader[Any], batches: Any, sampler: Any, seed: int) -> DataLoader[Any]:
    """`batches` makes whole batches. The user's loader lends its settings."""
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        generator=torch.Generator().manual_seed(seed),  # or starting a pass would draw from the training's
        num_workers=loader.num_workers,
        worker_init_fn=_WorkerStart(loader) if loader.num_workers else None,
        persistent_workers=loader.persistent_workers and sampler is not None,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
    )
