"""Stall, durable save and restore, in one process."""

import functools
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Report, interleaved, scratch, size_of
from benchmarks.peers import Distributed, DistributedWithStager, Limit, Safetensors, Tensorkeep, TorchSave
from benchmarks.workloads import Workload

OURS, PLAIN = Tensorkeep.name, Limit.name
Medians = dict[str, float]


def stall(report: Report, title: str, workload: Workload, folder: Path) -> Medians:
    savers = [
        cls(workload, folder) for cls in (Tensorkeep, Limit, Distributed, DistributedWithStager, TorchSave, Safetensors)
    ]
    return report.table(f"{title}: the training loop waits", interleaved({saver.name: saver.stall for saver in savers}))


def durable(report: Report, title: str, workload: Workload, folder: Path) -> Medians:
    savers = [cls(workload, folder) for cls in (Tensorkeep, Limit, Safetensors, TorchSave, Distributed)]
    return report.table(f"{title}: until durable", interleaved({saver.name: saver.durable_save for saver in savers}))


def restore(report: Report, title: str, workload: Workload, folder: Path, *, cold: bool) -> Medians:
    savers = [cls(workload, folder) for cls in (Tensorkeep, Safetensors, Distributed, TorchSave)]
    for saver in savers:
        saver.durable_save()
    samples = interleaved({saver.name: functools.partial(saver.restore, cold) for saver in savers})
    return report.table(f"{title}: restore, {'cold' if cold else 'warm'} cache", samples)


def full(report: Report) -> None:
    workload = workloads.fine_tune()
    title = f"distilgpt2 with AdamW, {workload.nbytes / 1e6:.0f} MB"
    with scratch() as folder:
        times = stall(report, title, workload, folder)
        report.at_most("stall / plain copy", times[OURS] / times[PLAIN], 1.3)
    with scratch() as folder:
        times = durable(report, title, workload, folder)
        report.at_most("durable save / safetensors with fsync", times[OURS] / times["safetensors"], 1.0)
    for cold, limit in ((False, 1.5), (True, 0.8)):
        with scratch() as folder:
            times = restore(report, title, workload, folder, cold=cold)
            report.at_most(
                f"{'cold' if cold else 'warm'} restore / safetensors", times[OURS] / times["safetensors"], limit
            )


def lora(report: Report) -> None:
    workload = workloads.fine_tune(lora=True)
    with scratch() as folder:
        times = durable(report, f"LoRA on distilgpt2, {workload.nbytes / 1e6:.0f} MB, later saves", workload, folder)
        report.at_most("LoRA, later durable save / torch.save with fsync", times[OURS] / times["torch.save"], 0.15)
    with scratch() as folder:
        saver = Tensorkeep(workload, folder)
        saver.durable_save()
        first = size_of(saver.path)
        saver.durable_save()
        written, changed = size_of(saver.path) - first, sum(tensor.nbytes for tensor in workload.changing())
        report.table(
            "LoRA: the second save", {"written": [written], "changed": [changed], "state": [workload.nbytes]}, "MB"
        )
        report.at_most(
            "LoRA, written beyond what changed, % of the state", 100 * (written - changed) / workload.nbytes, 1
        )
