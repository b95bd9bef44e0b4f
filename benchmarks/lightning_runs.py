"""Lightning's own saving beside the integration, on one process and under FSDP2, and what `ExactResume` costs."""

import functools
import itertools
import logging
import os
import pickle
import socket
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.call import _call_callback_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import tensorkeep
from benchmarks import workloads
from benchmarks.harness import REPEATS, interleaved, remove, scratch, seconds
from benchmarks.report import Report, Samples
from tensorkeep.integrations.lightning import ExactResume, TensorkeepCheckpointIO, with_tensorkeep

_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
_NAMES = {"one file": ["a.ckpt"], "a file and last.ckpt": ["a.ckpt", "last.ckpt"]}
_HOOKS_OF_A_STEP = {
    "on_train_batch_start": 2,
    "on_before_zero_grad": 1,
    "on_before_backward": 1,
    "on_after_backward": 0,
    "on_before_optimizer_step": 1,
    "on_train_batch_end": 3,
}
"""The hooks that Lightning calls in each step, with how many arguments each takes after the trainer and the module."""


class _LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = workloads.language_model()

    def configure_model(self) -> None:
        if self.trainer.world_size > 1:
            for module in (*self.model.transformer.h, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class _SmallModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = workloads.tiny_agent().parts["model"]

    def training_step(self, rows: torch.Tensor) -> torch.Tensor:
        return self.model(rows).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def _trained(ranks: int, ours: bool) -> lightning.Trainer:
    arguments: dict[str, Any] = {"plugins": [TensorkeepCheckpointIO(keep_last=1)]} if ours else {}
    if ranks > 1:
        strategy = with_tensorkeep(ModelParallelStrategy, keep_last=1) if ours else ModelParallelStrategy
        arguments = {"strategy": strategy(data_parallel_size=ranks, tensor_parallel_size=1)}
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_steps=1, **arguments, **_QUIET)
    module = _LanguageModel()
    trainer.fit(module, DataLoader(torch.randint(50_000, (4, 32)), 2))
    trainer.strategy.connect(module)  # as `fit` does, or each save would be waited for
    return trainer


def _waited(trainer: lightning.Trainer, paths: list[Path]) -> float:
    """Save under each of the paths, and return the seconds that the slowest rank took."""
    state = trainer.optimizers[0].state
    tensors = [tensor for weight in state for tensor in (weight, state[weight]["exp_avg"], state[weight]["exp_avg_sq"])]
    local = [tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    workloads.Workload({}, lambda: local).change()
    taken = torch.tensor(seconds(lambda: [trainer.save_checkpoint(path) for path in paths], trainer.strategy.barrier))
    run = paths[0].parent / "tensorkeep"
    if run.exists():
        tensorkeep.Run(run).checkpoints()  # waits for the background
    elif trainer.is_global_zero:
        remove(run.parent)
    return trainer.strategy.reduce(taken, reduce_op="max").item()


def _waits(ranks: int, folder: Path) -> dict[str, Samples]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    trainers = {"tensorkeep": _trained(ranks, True), "stock": _trained(ranks, False)}
    results = {}
    for title, names in _NAMES.items():
        results[title] = interleaved(
            {
                contender: functools.partial(_waited, trainer, [folder / contender / name for name in names])
                for contender, trainer in trainers.items()
            }
        )
    return results


def _rank(rank: int, ranks: int, folder: Path, port: int) -> None:
    torch.set_num_threads(1)  # as under torchrun
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    results = _waits(ranks, folder)
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def _waits_on_two_ranks(folder: Path) -> dict[str, Samples]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(_rank, (2, folder, port), nprocs=2)
    return pickle.loads((folder / "results").read_bytes())


def lightning_runs(report: Report) -> None:
    for setting, measure in (("one process", functools.partial(_waits, 1)), ("FSDP2", _waits_on_two_ranks)):
        with scratch() as folder:
            for title, samples in measure(folder).items():
                times = report.table(f"Lightning, {setting}: the loop waits for {title}", samples)
                report.at_most(
                    f"Lightning, {setting}, {title}: wait / stock", times["tensorkeep"] / times["stock"], 0.25
                )


def exact_resume(report: Report) -> None:
    """The difference between two trainings would drown in their noise, so the hooks are timed by themselves."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    batches, steps = 500, []
    for _ in range(REPEATS):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[ExactResume()], **_QUIET)
        data = tensorkeep.ResumableLoader(DataLoader(torch.randn(32 * batches, 4), 32, shuffle=True))
        start = time.thread_time()
        trainer.fit(_SmallModel(), data)
        steps.append((time.thread_time() - start) / batches)

    def hooks(callbacks: list[lightning.Callback]) -> float:
        trainer.callbacks, start = callbacks, time.thread_time()
        for _, (name, count) in itertools.product(range(10 * batches), _HOOKS_OF_A_STEP.items()):
            _call_callback_hooks(trainer, name, *[None] * count)
        return (time.thread_time() - start) / (10 * batches)

    contenders = {"ExactResume": trainer.callbacks, "an empty callback": [lightning.Callback()], "no callback": []}
    samples = interleaved({name: functools.partial(hooks, callbacks) for name, callbacks in contenders.items()})
    times = report.table("Lightning: the hooks of a small step", samples | {"the whole step": steps}, "µs")
    cost = times["ExactResume"] - times["no callback"]
    report.at_most("Lightning, ExactResume / a small step", cost / times["the whole step"], 0.01)
