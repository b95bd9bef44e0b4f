"""Peak memory beyond the state itself, each measured in a process of its own."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.harness import scratch, seconds
from benchmarks.peers import Tensorkeep
from benchmarks.report import Report

ACTIONS = ("blocking save", "restore", "background save")


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(gigabytes: int | None) -> tuple[int, dict[str, tuple[int, float]]]:
    workload = workloads.layers(gigabytes) if gigabytes else workloads.fine_tune()
    results = {}
    with scratch() as folder:
        saver = Tensorkeep(workload, folder)
        for name, action in zip(
            ACTIONS, (saver.write, saver.read, lambda: (saver.start(), saver.finish())), strict=True
        ):
            if name == "background save" and psutil.virtual_memory().available < 1.5 * workload.nbytes:
                break
            saver.prepare()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = _status("VmRSS")
            taken = seconds(action)
            results[name] = _status("VmHWM") - before, taken
    return workload.nbytes, results


def measure(gigabytes: int | None = None) -> tuple[int, dict[str, tuple[int, float]]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, gigabytes).result()


def memory(report: Report) -> None:
    nbytes, results = measure()
    report.table("distilgpt2 with AdamW: extra memory", {name: [extra] for name, (extra, _) in results.items()}, "MB")
    for name, (extra, _) in results.items():
        allowed = (64 << 20) + 0.1 * nbytes + (nbytes if name == "background save" else 0)
        report.at_most(f"extra memory of a {name}, MB", extra / 1e6, round(allowed / 1e6))


def scale(report: Report) -> None:
    (_, usual), (nbytes, large) = measure(1), measure(10)
    for column, (what, unit) in enumerate((("extra memory", "MB"), ("time", "ms"))):
        rows = {
            f"{name}, {size}": [results[name][column]]
            for name in large
            for size, results in (("10x", large), ("1x", usual))
        }
        report.table(f"{nbytes / 1e9:.1f} GB against a tenth of it, once each: {what}", rows, unit)
    for name in large:
        report.at_most(f"ten times the bytes: time of a {name}, times", large[name][1] / usual[name][1], 10)
