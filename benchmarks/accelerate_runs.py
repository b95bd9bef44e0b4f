"""How long an Accelerate loop waits for a save, beside `save_state`."""

import itertools
from pathlib import Path

import accelerate
from torch.distributed.tensor import DTensor

import tensorkeep
from benchmarks.cpu_ranks import (
    STATE_BYTES,
    allow_fsdp_on_cpu,
    loss_of,
    model_and_optimizer,
    on_ranks,
    remove_together,
    slowest,
)
from benchmarks.harness import interleaved, scratch
from benchmarks.report import Report, Samples
from tensorkeep.integrations.accelerate import track_accelerator


def _accelerator(sharded: bool) -> accelerate.Accelerator:
    if not sharded:
        return accelerate.Accelerator(cpu=True)
    allow_fsdp_on_cpu()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    return accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)


def _waits(sharded: bool, folder: Path) -> Samples:
    accelerator, steps = _accelerator(sharded), itertools.count(1)
    model, optimizer = accelerator.prepare(*model_and_optimizer())
    assert isinstance(next(model.parameters()), DTensor) == sharded
    accelerator.backward(loss_of(model))

    def ours() -> float:
        optimizer.step()  # The same gradients again change all of the state.
        taken = slowest(lambda: run.save(next(steps)))
        run.wait()
        return taken

    def stock() -> float:
        optimizer.step()
        taken = slowest(lambda: accelerator.save_state(str(folder / "stock")))
        remove_together(folder / "stock")
        return taken

    with tensorkeep.Run(folder / "run", keep_last=1) as run:
        track_accelerator(run, accelerator)
        return interleaved({"tensorkeep": ours, "stock": stock})


def accelerate_runs(report: Report) -> None:
    for layout, count in (("one process", 1), ("FSDP2 on two ranks", 2)):
        with scratch() as folder:
            samples = on_ranks(count, _waits, count > 1, folder)
        times = report.table(f"Accelerate, {layout}, {STATE_BYTES / 1e9:.2g} GB: the loop waits for a save", samples)
        report.at_most(f"Accelerate, {layout}, wait / stock", times["tensorkeep"] / times["stock"], 0.25)
