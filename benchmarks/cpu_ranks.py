"""Train a stack of linear layers on a few CPU ranks, and time what all of them do together."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import remove, scratch, seconds

WIDTH = int(os.environ.get("BENCH_WIDTH", "2048"))
"""A smaller one tries the benchmarks out. At 2048 the weights and AdamW's moments take 1.1 GB."""
LAYERS = 22
STATE_BYTES = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1)


def model_and_optimizer() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_of(model: torch.nn.Module) -> torch.Tensor:
    return model(torch.rand(1, WIDTH)).sum()


def on_ranks(count: int, function: Callable[..., Any], *arguments: object) -> Any:
    """Returns what the function returns on rank 0."""
    with scratch() as folder:
        torch.multiprocessing.spawn(_rank, (count, folder, function, arguments), count)
        return pickle.loads((folder / "result").read_bytes())


def _rank(rank: int, count: int, folder: Path, function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
    os.dup2(2, 1)  # Frameworks print, and the output is the report's.
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)))
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    result = function(*arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.destroy_process_group()


def allow_fsdp_on_cpu() -> None:
    """By itself, Accelerate shards only on a GPU."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    initialize = AcceleratorState.__init__

    def as_fsdp(state: Any, *arguments: Any, fsdp_plugin: Any = None, **options: Any) -> None:
        initialize(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = as_fsdp


def slowest(action: Callable[[], object], finish: Callable[[], object] = lambda: None) -> float:
    """The seconds that the slowest rank takes. `finish` ends background work, whose collectives must not meet ours."""
    taken = torch.tensor(seconds(action, dist.barrier))
    finish()
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def remove_together(path: Path) -> None:
    if dist.get_rank() == 0:
        remove(path)
        os.sync()
    dist.barrier()
