"""Each framework's own saving beside the integration, on distilgpt2."""

import contextlib
import functools
import io
import itertools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import lightning
import torch
import transformers

import tensorkeep
from benchmarks import workloads
from benchmarks.harness import interleaved, remove, scratch, seconds, size_of
from benchmarks.report import Report
from benchmarks.workloads import Workload
from tensorkeep.integrations.accelerate import track_accelerator
from tensorkeep.integrations.lightning import TensorkeepCheckpointIO
from tensorkeep.integrations.transformers import TensorkeepTrainer

Saving = tuple[Callable[[int], object], Callable[[], object]]
"""Saves a step, and waits for what that left to do."""


def _lightning(workload: Workload, folder: Path, ours: bool) -> Saving:
    module, plugins = lightning.LightningModule(), [TensorkeepCheckpointIO()] * ours
    module.model = workload.parts["model"]
    trainer = lightning.Trainer(plugins=plugins, logger=False)
    module.trainer = trainer
    trainer.strategy.connect(module)  # as `fit` does
    trainer.strategy.optimizers = [workload.parts["optimizer"]]
    run = tensorkeep.Run(folder / "tensorkeep")
    return lambda step: trainer.save_checkpoint(folder / f"{step}.ckpt"), lambda: run.latest


def _transformers(workload: Workload, folder: Path, ours: bool) -> Saving:
    model, optimizer = workload.parts.values()
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    trainer: Any = (TensorkeepTrainer if ours else transformers.Trainer)(
        model, transformers.TrainingArguments(folder), optimizers=(optimizer, schedule)
    )
    if ours:
        trainer._store.open(None)

    def save(step: int) -> None:
        trainer.state.global_step = step
        trainer._save_checkpoint(model, None)

    return save, lambda: tensorkeep.Run(folder / "tensorkeep").latest


def _accelerate(workload: Workload, folder: Path, ours: bool) -> Saving:
    accelerator, run = accelerate.Accelerator(), tensorkeep.Run(folder)
    accelerator.prepare(*workload.parts.values())
    track_accelerator(run, accelerator)
    return (run.save if ours else lambda step: accelerator.save_state(folder / str(step))), run.wait


def frameworks(report: Report) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    full, lora, steps = workloads.fine_tune(), workloads.fine_tune(lora=True), itertools.count(1)

    def waited(workload: Workload, saving: Saving, stock_folder: Path | None = None) -> float:
        workload.change()
        with contextlib.redirect_stderr(io.StringIO()):
            taken = seconds(lambda: saving[0](next(steps)))
        saving[1]()
        if stock_folder:
            remove(stock_folder)
        return taken

    for name, build in (("Lightning", _lightning), ("Transformers", _transformers), ("Accelerate", _accelerate)):
        with scratch() as folder:
            contenders = {
                "tensorkeep": functools.partial(waited, full, build(full, folder / "ours", True)),
                "stock": functools.partial(waited, full, build(full, folder / "stock", False), folder / "stock"),
            }
            times = report.table(f"{name}: the loop waits for a save", interleaved(contenders))
            report.at_most(f"{name}, wait / stock", times["tensorkeep"] / times["stock"], 0.25)
            saving = build(lora, folder / "lora", True)
            sizes = [waited(lora, saving) and size_of(folder / "lora") for _ in range(5)]
            changed = 4 * sum(tensor.nbytes for tensor in lora.changing())
            report.at_most(
                f"{name}, five LoRA checkpoints less what changed / one", (sizes[-1] - changed) / sizes[0], 1.1
            )
