"""What a save costs a Transformers Trainer in waiting, disk and memory, beside the stock one, on distilgpt2."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import tensorkeep
from benchmarks import workloads
from benchmarks.cpu_ranks import allow_fsdp_on_cpu, on_ranks
from benchmarks.harness import REPEATS, scratch, size_of
from benchmarks.memory import peak_memory, reset_peak_memory
from benchmarks.report import Report
from tensorkeep.integrations.transformers import with_tensorkeep


class _Costs(NamedTuple):
    waits: list[float]
    disk: int
    memory: int
    trained_bytes: int
    """The weights that are trained, with AdamW's two moments."""


class _Meter(transformers.TrainerCallback):
    """The Trainer saves between the end of one step and the beginning of the next."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.waits: list[float] = []
        self.memory: list[int] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        os.sync()
        dist.barrier()
        self._resident = reset_peak_memory()
        self._start = time.perf_counter()

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == 0:
            return
        taken = torch.tensor(time.perf_counter() - self._start)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        self.waits.append(taken.item())
        if self._run.exists():
            tensorkeep.Run(self._run).checkpoints()  # waits for the background
        self.memory.append(peak_memory() - self._resident)


def _train(ours: bool, lora: bool, folder: Path) -> _Costs:
    is_sharded = dist.get_world_size() > 1
    if is_sharded:
        allow_fsdp_on_cpu()
    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=REPEATS + 2,
        save_steps=1,
        save_total_limit=2,
        per_device_train_batch_size=1,
        use_cpu=True,
        disable_tqdm=True,
        **(sharding | {"ddp_backend": "gloo"} if is_sharded else {}),
    )
    model, meter = workloads.language_model(lora), _Meter(folder / "tensorkeep")
    trained_bytes = 3 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    trainer_class = with_tensorkeep(transformers.Trainer) if ours else transformers.Trainer
    trainer_class(
        model,
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50_000, (64, 32))],
        processing_class=transformers.AutoTokenizer.from_pretrained(workloads.MODEL),
        data_collator=transformers.default_data_collator,
        callbacks=[meter],
    ).train()
    assert isinstance(next(model.parameters()), DTensor) == is_sharded
    dist.barrier()  # Rank 0 may still be deleting its lock file.
    return _Costs(meter.waits[1:], size_of(folder), max(meter.memory), trained_bytes)


def _compare(report: Report, title: str, ranks: int, lora: bool) -> tuple[_Costs, _Costs]:
    costs = {}
    for name in ("tensorkeep", "stock"):
        with scratch() as folder:
            costs[name] = on_ranks(ranks, _train, name == "tensorkeep", lora, folder)
    times = report.table(f"{title}: the loop waits for a save", {name: cost.waits for name, cost in costs.items()})
    report.at_most(f"{title}, wait / stock", times["tensorkeep"] / times["stock"], 0.25)
    report.table(f"{title}: two checkpoints on disk", {name: [cost.disk] for name, cost in costs.items()}, "MB")
    return costs["tensorkeep"], costs["stock"]


def transformers_runs(report: Report) -> None:
    for title, ranks in (("Transformers, one process", 1), ("Transformers, FSDP2 on two ranks", 2)):
        ours, stock = _compare(report, title, ranks, lora=False)
        report.at_most(f"{title}, disk / stock", ours.disk / stock.disk, 1.05)
    ours, stock = _compare(report, "Transformers, LoRA", 1, lora=True)
    report.at_most("Transformers, LoRA, disk / stock", ours.disk / stock.disk, 1.1)
    allowed = 2 * ours.trained_bytes + (64 << 20)
    report.at_most("Transformers, LoRA, extra memory, MB", ours.memory / 1e6, round(allowed / 1e6))
