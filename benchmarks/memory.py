"""Peak memory beyond the state itself, and what ten times the bytes do to it and to the time."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.harness import files_under, fsync, in_own_process, scratch, seconds
from benchmarks.peers import Tensorkeep
from benchmarks.report import Report, Samples

PLAIN_READ = "plain read"


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory() -> int:
    """Returns the memory in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak_memory() -> int:
    return _status("VmHWM")


def _read_plainly(path: Path) -> None:
    buffer = bytearray(16 << 20)
    for name in files_under(path):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _measure(gigabytes: int | None, rounds: int) -> tuple[int, Samples, Samples]:
    """The state's size, and each action's extra memory and time. Reads are from a cold cache."""
    workload = workloads.layers(gigabytes) if gigabytes else workloads.fine_tune()
    extra, times = defaultdict(list), defaultdict(list)

    def take(name: str, action: Callable[[], object]) -> None:
        saver.prepare()
        fsync(folder, evict=True)
        before = reset_peak_memory()
        times[name].append(seconds(action))
        extra[name].append(peak_memory() - before)

    for _ in range(rounds):
        with scratch() as folder:
            saver = Tensorkeep(workload, folder)
            take("blocking save", saver.write)
            take("restore", saver.read)
            take(PLAIN_READ, functools.partial(_read_plainly, folder))
            if psutil.virtual_memory().available > 1.15 * workload.nbytes:
                take("background save", saver.start_and_finish)
            saver.run.close()
    del extra[PLAIN_READ]
    return workload.nbytes, dict(extra), dict(times)


def memory(report: Report) -> None:
    nbytes, extra, _ = _measure(None, 1)
    for name, taken in report.table("distilgpt2 with AdamW: extra memory", extra, "MB").items():
        allowed = (64 << 20) + 0.1 * nbytes + (nbytes if name == "background save" else 0)
        report.at_most(f"extra memory of a {name}, MB", taken / 1e6, round(allowed / 1e6))


def bounded(report: Report) -> None:
    limit = 256 << 20
    with scratch() as folder:
        saver = Tensorkeep(workloads.fine_tune(), folder, max_memory=limit)
        before = reset_peak_memory()
        for _ in range(2):
            saver.stall()
        extra = peak_memory() - before
    report.table('distilgpt2 with AdamW: extra memory with max_memory="256MiB"', {"background save": [extra]}, "MB")
    report.at_most("extra memory beyond max_memory, MiB", (extra - limit) / 2**20, 64)


def scale(report: Report) -> None:
    medians = []
    for gigabytes in (1, 10):
        nbytes, extra, times = in_own_process(_measure, gigabytes, 3)
        report.table(f"{nbytes / 1e9:.2f} GB: extra memory", extra, "MB")
        medians.append(report.table(f"{nbytes / 1e9:.2f} GB: until durable or read", times))
    usual, large = medians
    for name in large:
        if name != PLAIN_READ:
            report.at_most(f"ten times the bytes: time of a {name}, times", large[name] / usual[name], 10)
