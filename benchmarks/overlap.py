"""What a background save costs a loop that leaves a core free, as one that trains on a GPU does."""

import functools
import statistics
import time

import torch

from benchmarks import workloads
from benchmarks.harness import interleaved, scratch, seconds
from benchmarks.peers import Limit, Overlapped, Saver, Tensorkeep, TorchCheckpointing
from benchmarks.report import Report

_LOOP_SECONDS = 6
"""Long enough for the save to end within the loop."""


def overlap(report: Report) -> None:
    workload = workloads.fine_tune()
    model, tokens = workload.parts["model"], torch.randint(50_000, (2, 32))

    def waiting(saver: Saver) -> float:
        saver.prepare()
        waited = seconds(saver.start)
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads - 1))
        model(tokens, labels=tokens).loss.backward()
        torch.set_num_threads(threads)
        model.zero_grad()
        start = time.perf_counter()
        saver.fence()
        waited += time.perf_counter() - start
        saver.finish()
        return waited

    with scratch() as folder:
        savers = [cls(workload, folder) for cls in (Overlapped, Tensorkeep, Limit, TorchCheckpointing)]
        samples = interleaved({saver.name: functools.partial(waiting, saver) for saver in savers})
        times = report.table("distilgpt2 with AdamW: all waiting, with a forward and backward pass between", samples)
        report.at_most("waiting with overlap / plain copy", times[Overlapped.name] / times[Limit.name], 0.15)


def _tiny_operations(count: int) -> None:
    tiny = torch.zeros(4)
    for _ in range(count):
        tiny.add_(1)


def tiny_operations(report: Report) -> None:
    """A GPU's host only launches kernels, so it loses whatever time the save holds the interpreter for."""
    count = round(100_000 * _LOOP_SECONDS / seconds(functools.partial(_tiny_operations, 100_000)))

    def loop(saver: Saver | None) -> float:
        if saver is None:
            return seconds(functools.partial(_tiny_operations, count))
        saver.prepare()
        return seconds(lambda: (saver.start(), _tiny_operations(count), saver.finish()))

    with scratch() as first, scratch() as second:
        savers = {
            "20,000 tensors": Tensorkeep(workloads.layers(1, elements=12_288), first, keep_last=1),
            "300 tensors": Tensorkeep(workloads.layers(1, elements=819_200), second, keep_last=1),
            "none": None,
        }
        samples = interleaved({name: functools.partial(loop, saver) for name, saver in savers.items()})
    without = statistics.median(samples.pop("none"))
    lost = {name: [taken - without for taken in values] for name, values in samples.items()}
    times = report.table("A loop of tiny operations: time lost to a save of 1 GB", lost)
    report.at_most("time lost, 20,000 tensors / 300", times["20,000 tensors"] / times["300 tensors"], 3)
