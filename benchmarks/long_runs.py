"""What thousands of saves and a million logged values do to the rest."""

import functools
import os
import subprocess
import sys
import time

from torch.utils.data import DataLoader

import tensorkeep
from benchmarks import workloads
from benchmarks.harness import interleaved, scratch, seconds
from benchmarks.report import Report


def _python(*arguments: object) -> float:
    return seconds(lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True))


def long_runs(report: Report) -> None:
    workload = workloads.tiny_agent()
    with scratch() as folder:
        runs = {
            name: tensorkeep.Run(folder / name, keep_last=keep)
            for name, keep in (("old", 3), ("new", 3), ("all", None))
        }
        for step in range(1000):
            runs["all"].save(step, state={"x": step}, metrics={"loss": 1 / (step + 1)}, block=True)
        commands = {"tensorkeep ls": ("-m", "tensorkeep", "ls", folder / "all"), "import torch": ("-c", "import torch")}
        times = report.table(
            "1,000 checkpoints", interleaved({n: functools.partial(_python, *c) for n, c in commands.items()})
        )
        report.at_most("ls / import torch", times["tensorkeep ls"] / times["import torch"], 0.5)
        for step in range(5000):
            for logged in range(200 * step, 200 * step + 200):
                runs["old"].log(logged, loss=1 / (logged + 1))
            runs["old"].save(logged, state={"x": step}, block=True)
        steps = iter(range(10**6, 10**7))

        def save(run: tensorkeep.Run, phase: int) -> float:
            workload.change()
            run.log(step := next(steps), loss=0.5)
            start = time.perf_counter()
            run.save(step, state=workload.parts)
            returned = time.perf_counter()
            run.wait()
            return (returned - start, time.perf_counter() - returned)[phase]

        def listing() -> float:
            return seconds(lambda: [os.listdir(folder / "old" / name) for name in ("checkpoints", "notes", "data")])

        labels = {"after 5,000 saves": runs["old"], "in a new run": runs["new"]}
        report.table(
            "A tiny agent's stall", interleaved({n: functools.partial(save, run, 0) for n, run in labels.items()}, 21)
        )
        work = {name: functools.partial(save, run, 1) for name, run in labels.items()}
        times = report.table("A tiny agent's background work", interleaved(work | {"a bare listing": listing}, 21))
        extra = times["after 5,000 saves"] - times["in a new run"]
        report.at_most("added background work after 5,000 saves / a bare listing", extra / times["a bare listing"], 2)
        values = {"a float": 0.5, "a 0-d tensor": workload.flat()["/model/2.bias"][0]}
        calls = {
            n: lambda v=v: seconds(lambda: [runs["new"].log(10**8, loss=v) for _ in range(10**4)]) / 10**4
            for n, v in values.items()
        }
        report.table("One call of log", interleaved(calls), "µs")

    def first_batch(position: int) -> float:
        data = tensorkeep.ResumableLoader(DataLoader(range(4_000_000), 32, shuffle=True))
        data.load_state_dict(data.state_dict() | {"batches": position})
        return seconds(lambda: next(data))

    report.table(
        "A loader's first batch after a resume",
        interleaved({f"at batch {n:,}": functools.partial(first_batch, n) for n in (100_000, 1)}),
    )
