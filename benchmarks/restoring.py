"""Restores into live objects, in one process."""

import functools

from benchmarks import workloads
from benchmarks.harness import interleaved, scratch, seconds
from benchmarks.peers import (
    Compressed,
    Distributed,
    Limit,
    Orbax,
    Safetensors,
    Saver,
    Tensorkeep,
    TorchCheckpointing,
    TorchSave,
)
from benchmarks.report import Report

OURS, PEER = Tensorkeep.name, Safetensors.name


def _restore_table(report: Report, title: str, savers: list[Saver], cache: str) -> dict[str, float]:
    samples = interleaved({saver.name: functools.partial(saver.restore, cache == "cold") for saver in savers})
    return report.table(f"{title}: restore, {cache} cache", samples)


def _after_save(saver: Saver) -> float:
    saver.durable_save()
    return seconds(saver.read)


def restores(report: Report) -> None:
    workload = workloads.fine_tune()
    title = f"distilgpt2 with AdamW, {workload.nbytes / 1e6:.0f} MB"
    with scratch() as folder:
        contenders = (Tensorkeep, Limit, Safetensors, Distributed, TorchSave, TorchCheckpointing, Orbax)
        savers = [cls(workload, folder) for cls in contenders]
        for saver in savers:
            saver.write()
        for cache, limit in (("warm", 1.25), ("cold", 0.8)):
            times = _restore_table(report, title, savers, cache)
            report.at_most(f"{cache} restore / safetensors", times[OURS] / times[PEER], limit)
    with scratch() as folder:
        savers = [cls(workload, folder) for cls in (Tensorkeep, Safetensors)]
        samples = interleaved({saver.name: functools.partial(_after_save, saver) for saver in savers})
        report.table(f"{title}: restore straight after the save", samples)


def other_restores(report: Report) -> None:
    """A smaller state, where fixed costs show, and a compressed one."""
    workload = workloads.layers(0.4)
    with scratch() as folder:
        savers = [cls(workload, folder) for cls in (Tensorkeep, Limit, Safetensors)]
        for saver in savers:
            saver.write()
        times = _restore_table(report, f"{workload.nbytes / 1e6:.0f} MB", savers, "warm")
        report.at_most("warm restore of 400 MB / safetensors", times[OURS] / times[PEER], 1.5)
    workload = workloads.fine_tune()
    with scratch() as folder:
        savers = [cls(workload, folder) for cls in (Compressed, Tensorkeep)]
        for saver in savers:
            saver.write()
        times = _restore_table(report, "distilgpt2 with AdamW", savers, "warm")
        report.at_most("warm restore, compressed / uncompressed", times[Compressed.name] / times[OURS], 2.5)
