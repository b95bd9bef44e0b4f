"""A sweep at a glance."""

import functools

import torch

import tensorkeep
from benchmarks.harness import interleaved, python_seconds, scratch
from benchmarks.report import Report

_RUNS = 200


def sweeps(report: Report) -> None:
    """Each run has three checkpoints of 300 small tensors, and 40 settings."""
    weights = {f"layers.{number}.weight": torch.zeros(4) for number in range(300)}
    with scratch() as folder:
        for trial in range(_RUNS):
            location = folder / f"trial-{trial}"
            config = {f"setting_{number}": number for number in range(38)} | {"lr": 1 / (trial + 1), "out": location}
            with tensorkeep.Run(location, config=config, best="val_loss:min") as run:
                for step in (1, 2, 3):
                    run.save(step, state={"model": weights}, metrics={"val_loss": trial / step}, block=True)
        commands = {"tensorkeep ls": ["-m", "tensorkeep", "ls", folder], "import torch": ["-c", "import torch"]}
        contenders = {name: functools.partial(python_seconds, *arguments) for name, arguments in commands.items()}
        times = report.table(f"A sweep of {_RUNS} runs", interleaved(contenders))
    report.at_most(f"ls of {_RUNS} runs / import torch", times["tensorkeep ls"] / times["import torch"], 0.5)
