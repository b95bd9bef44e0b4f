"""What a background save costs a loop that leaves a core free, as one that trains on a GPU does."""

import functools
import gc
import statistics
import threading
import time

import torch

from benchmarks import workloads
from benchmarks.harness import interleaved, scratch, seconds
from benchmarks.peers import Limit, Overlapped, Saver, Tensorkeep, TorchCheckpointing
from benchmarks.report import Report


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
        times = report.table("distilgpt2 with AdamW: total wait, in the save and the next optimizer step", samples)
        report.at_most("waiting with overlap / plain copy", times[Overlapped.name] / times[Limit.name], 0.15)


def _time_lost(saver: Saver) -> float:
    """The time from the call to the save's end, less what the loop's operations would have taken undisturbed."""
    tiny, rounds, is_saved = torch.zeros(4), [], threading.Event()
    saver.prepare()
    gc.collect()
    start = time.perf_counter()
    saver.start()
    threading.Thread(target=lambda: (saver.finish(), is_saved.set())).start()
    while not is_saved.is_set():
        rounds.append(_round_of_operations(tiny))
    taken = time.perf_counter() - start
    undisturbed = statistics.median(_round_of_operations(tiny) for _ in range(2000))
    return taken - len(rounds) * undisturbed


def _round_of_operations(tiny: torch.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(50):
        tiny.add_(1)
    return time.perf_counter() - start


def tiny_operations(report: Report) -> None:
    """A GPU's host only launches kernels, so it loses whatever time the save holds the interpreter for."""
    with scratch() as first, scratch() as second:
        savers = {
            "20,000 tensors": Tensorkeep(workloads.layers(1, elements=12_288), first, keep_last=1),
            "300 tensors": Tensorkeep(workloads.layers(1, elements=819_200), second, keep_last=1),
        }
        samples = interleaved({name: functools.partial(_time_lost, saver) for name, saver in savers.items()})
    times = report.table("A loop of tiny operations: time lost to a save of 1 GB", samples)
    report.at_most("time lost, 20,000 tensors / 300", times["20,000 tensors"] / times["300 tensors"], 3)
