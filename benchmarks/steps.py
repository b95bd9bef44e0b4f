"""What a step costs when it saves nothing, and what a guard adds and catches."""

import functools
import runpy
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tensorkeep
from benchmarks.harness import in_own_process, interleaved, scratch
from benchmarks.report import Report
from tensorkeep.format.guarding import Trend
from tensorkeep.job.guard import after_value
from tensorkeep.job.job import Job

_STEPS = 5000
_EXAMPLES = Path(__file__).parents[1] / "examples"
_WITH_CURVES = (
    "digits", "dqn", "gan", "language_model", "sweep", "with_accelerate", "with_lightning", "with_samplers",
    "with_transformers",
)  # fmt: skip


def _training(folder: Path, **options: object) -> tuple[tensorkeep.Run, torch.nn.Module, torch.optim.Optimizer]:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    run = tensorkeep.Run(folder, save_every="10h", **options)
    data = tensorkeep.ResumableLoader(torch.utils.data.DataLoader(range(100)))
    run.track(model=model, optimizer=optimizer, data=data)
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    run.save(1, block=True)
    return run, model, optimizer


def end_step(report: Report) -> None:
    def per_step(run: tensorkeep.Run) -> float:
        first, began = run.last_step + 1, time.perf_counter()
        for step in range(first, first + _STEPS):
            run.end_step(step)
        return (time.perf_counter() - began) / _STEPS

    with scratch() as folder, _training(folder)[0] as run:
        report.table("end_step without a save", interleaved({"tensorkeep": functools.partial(per_step, run)}, 21), "µs")


def guards(report: Report) -> None:
    def beside_steps(run: tensorkeep.Run, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
        """Real steps run in between, since they leave the processor's caches cold."""
        times = []
        for step in range(run.last_step + 1, run.last_step + 51):
            until = time.perf_counter() + 0.01
            while time.perf_counter() < until:
                loss = model(torch.ones(256)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            began = time.perf_counter()
            run.log(step, loss=loss)
            run.end_step(step)
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    with scratch() as folder:
        guard = tensorkeep.Guard("loss", spike=1e9)
        loops = {"with a guard": _training(folder / "a", guard=guard), "without": _training(folder / "b")}
        samples = interleaved({name: functools.partial(beside_steps, *loop) for name, loop in loops.items()})
        times = report.table("log and end_step, between steps of 10 ms", samples, "µs")
        report.at_most("a guard's share of a 10 ms step, %", (times["with a guard"] - times["without"]) / 1e-4, 1)
        for run, _, _ in loops.values():
            run.close()


def spikes(report: Report) -> None:
    for example in _WITH_CURVES:
        with scratch() as folder:
            curves = in_own_process(_curves_of, example, folder)
        for name, values in curves.items():
            alarms, factors = _judge(values)
            title = f"{example}, {name}, {len(values):,} values"
            report.at_most(f"false alarms: {title}", alarms, 0)
            if factors:
                report.table(f"Smallest spike that is caught: {title}", {"times the loss": factors}, "x")


def _curves_of(example: str, folder: Path) -> dict[str, list[float]]:
    """For each run of an example, the losses that it logs, and those that it differentiates unless it logs them all."""
    differentiated: dict[str, list[float]] = defaultdict(list)
    backward, make_job, places = torch.Tensor.backward, Job.__init__, []

    def noting_loss(loss: torch.Tensor, *arguments: object, **options: object) -> None:
        differentiated[places[-1]].append(loss.item())
        backward(loss, *arguments, **options)

    def noting_run(job: Job, *arguments: Any) -> None:
        make_job(job, *arguments)
        places.append(job.storage.location)

    torch.set_num_threads(1)  # The examples are too small for more.
    path, sys.stdout = str(_EXAMPLES / f"{example}.py"), sys.stderr
    sys.argv = [path, *["train"] * (example == "with_samplers"), str(folder / "run")]
    with mock.patch("torch.Tensor.backward", noting_loss), mock.patch.object(Job, "__init__", noting_run):
        runpy.run_path(path, run_name="__main__")
    curves = {}
    for place, losses in differentiated.items():
        logged = {name: values for name, (_, values) in tensorkeep.Run(place).history().items() if "loss" in name}
        if sum(map(len, logged.values())) < len(losses):
            logged["training loss"] = losses
        curves |= {f"{Path(place).name}, {name}": values for name, values in logged.items()}
    return curves


def _judge(values: list[float]) -> tuple[int, list[float]]:
    """The false alarms, and for each step the least multiple of the recent loss that would have been a spike."""
    guard, trend, alarms, factors = tensorkeep.Guard("loss", spike=True), Trend("loss"), 0, []
    for step, value in enumerate(values, 1):
        multiples = (1.02**power for power in range(1, 700)) if trend.level > 0 and trend.count >= 20 else ()
        caught = next((x for x in multiples if after_value(trend, guard, step, x * trend.level).trouble), None)
        factors += [caught] if caught else []
        after = after_value(trend, guard, step, value)
        alarms += bool(after.trouble)
        trend = trend if after.trouble else after
    return alarms, factors
