"""Stall, overlap, blocking save and restore on one CUDA GPU: python -m benchmarks.gpu

It needs no download and no framework. GIGABYTES sets the size of the state, and DEVICE=cpu tries the script alone.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.harness import interleaved, scratch, seconds
from benchmarks.peers import DistributedWithStager, Limit, Overlapped, Safetensors, Saver, Tensorkeep
from benchmarks.report import Report
from benchmarks.workloads import Workload, with_optimizer

DEVICE = torch.device(os.environ.get("DEVICE", "cuda"))
GIGABYTES = float(os.environ.get("GIGABYTES", "2.4"))
_WIDTH = 4096
_ROUNDS = 3
_MIB = 1 << 20


class PinnedCopy(Limit):
    """A plain copy into pinned buffers, and a plain write and read of those."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        self.on_device = self.tensors
        self.tensors = [torch.empty_like(t, device="cpu", pin_memory=t.is_cuda) for t in self.on_device]

    def start(self) -> None:
        for pinned, tensor in zip(self.tensors, self.on_device, strict=True):
            pinned.copy_(tensor, non_blocking=True)
        _synchronize()

    def write(self) -> None:
        self.start()
        super().write()


def _synchronize() -> None:
    getattr(torch, DEVICE.type).synchronize()


def _workload() -> Workload:
    layers = max(1, round(GIGABYTES * 1e9 / (12 * _WIDTH**2)))
    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH, device=DEVICE) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.randn(8, _WIDTH, device=DEVICE)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return with_optimizer(model, optimizer)


def _measure(savers: list[Saver], action: Callable[[Saver], float]) -> dict[str, list[float]]:
    return interleaved({saver.name: functools.partial(action, saver) for saver in savers}, _ROUNDS)


def _timed_save(save: Callable[[Saver], object], saver: Saver) -> float:
    saver.prepare()
    _synchronize()
    return seconds(lambda: (save(saver), _synchronize()))


def _stall(saver: Saver) -> float:
    taken = _timed_save(lambda saver: saver.start(), saver)
    saver.finish()
    return taken


def _waiting(pass_seconds: float, saver: Saver) -> float:
    saver.prepare()
    _synchronize()
    waited = seconds(saver.start)
    batch, end = torch.randn(_WIDTH, _WIDTH, device=DEVICE), time.perf_counter() + pass_seconds
    while time.perf_counter() < end:
        with torch.no_grad():
            saver.workload.parts["model"][0](batch).sum().item()
    start = time.perf_counter()
    saver.fence()
    waited += time.perf_counter() - start
    saver.finish()
    return waited


def _restore(saver: Saver) -> float:
    saver.read()
    return seconds(lambda: (saver.read(), _synchronize()))


def _extra_device_memory(saver: Saver) -> int:
    torch.cuda.reset_peak_memory_stats()
    for action in (saver.stall, saver.durable_save, saver.read):
        action()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def measure(report: Report) -> None:
    workload = _workload()
    title, ours, plain = f"{workload.nbytes / 1e9:.1f} GB", Tensorkeep.name, PinnedCopy.name
    with scratch() as folder:
        run = Tensorkeep(workload, folder, keep_last=1)
        pinned, safetensors, dcp = (cls(workload, folder) for cls in (PinnedCopy, Safetensors, DistributedWithStager))
        stall = report.table(f"{title}: the training loop waits", _measure([run, pinned, dcp], _stall))
        report.at_most("stall / pinned copy", stall[ours] / stall[plain], 1.1)

        overlapped = _measure([Overlapped(workload, folder)], functools.partial(_waiting, 3 * stall[plain]))
        waiting = report.table(f"{title}: total wait, with other work before the next step", overlapped)
        report.at_most("waiting with overlap / pinned copy", waiting[Overlapped.name] / stall[plain], 0.15)

        savers = [run, pinned, dcp, safetensors]
        report.table(f"{title}: until durable", _measure(savers, functools.partial(_timed_save, lambda s: s.write())))
        restore = report.table(f"{title}: restore, warm cache", _measure(savers, _restore))
        report.at_most(
            "restore / the slower of a read and the copy", restore[ours] / max(restore[plain], stall[plain]), 1.3
        )
        if DEVICE.type == "cuda":
            report.at_most("extra device memory, MiB", _extra_device_memory(run) / _MIB, 64)


if __name__ == "__main__":
    report = Report()
    measure(report)
    print(f"{torch.cuda.get_device_name(DEVICE) if DEVICE.type == 'cuda' else DEVICE}, torch {torch.__version__}\n")
    print(report.markdown())
