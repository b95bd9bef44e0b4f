"""Machines that share no disk: each rank has a folder of its own in memory."""

import functools
import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep
from benchmarks.cpu_ranks import on_ranks, slowest
from benchmarks.harness import interleaved
from benchmarks.report import Report, Samples
from tensorkeep.storage.peers import Peers


def _sharded(count: int, columns: int) -> torch.nn.ParameterList:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return torch.nn.ParameterList(distribute_tensor(torch.rand(2048, columns), mesh, [Shard(0)]) for _ in range(count))


def _measure(memory: Path) -> tuple[dict[str, Samples], float]:
    own = memory / str(dist.get_rank())
    own.mkdir()
    weights, adapters = _sharded(48, 1024), _sharded(48, 4)
    shards = {str(number): weight.detach().to_local() for number, weight in enumerate(weights)}

    def open_run(place: Path, copies: int | None) -> tensorkeep.Run:
        run = tensorkeep.Run(place, copies=copies, keep_last=1)
        run.track(weights=weights, adapters=adapters)
        return run

    def save(run: tensorkeep.Run, changing: torch.nn.ParameterList = weights, *, until_durable: bool = False) -> float:
        for weight in changing:
            weight.detach().to_local().add_(1)
        return slowest(lambda: run.save(run.last_step + 1, block=until_durable), run.wait)

    def restore(place: Path, copies: int | None) -> float:
        return slowest(lambda: open_run(place, copies).resume())

    def load_file() -> None:
        for name, tensor in safetensors.torch.load_file(own / "plain.safetensors").items():
            shards[name].copy_(tensor)

    places = {"copies=2": (own / "run", 2), "a shared folder": (memory / "shared", None)}
    runs = {name: open_run(*place) for name, place in places.items()}
    results = {
        title: interleaved({name: functools.partial(save, run, until_durable=block) for name, run in runs.items()}, 9)
        for title, block in (("the loop waits", False), ("until durable", True))
    }

    weights.requires_grad_(False)
    save(runs["copies=2"], adapters)
    received, read_into = torch.zeros(()), Peers.read_into

    def counting(peers: Peers, machine: int, name: str, offset: int, buffers: list[memoryview]) -> None:
        received.add_(sum(map(len, buffers)))
        read_into(peers, machine, name, offset, buffers)

    Peers.read_into = counting
    save(runs["copies=2"], adapters)
    Peers.read_into = read_into
    dist.all_reduce(received)
    for run in runs.values():
        run.close()

    weights.requires_grad_(True)
    safetensors.torch.save_file(shards, own / "plain.safetensors")
    restores = {name: functools.partial(restore, *place) for name, place in places.items()}
    results["restore"] = interleaved(restores | {"safetensors": functools.partial(slowest, load_file)}, 9)
    return results, received.item() / sum(4 * weight.numel() for weight in (*weights, *adapters))


def machines(report: Report) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as memory:
        results, share_sent = on_ranks(2, _measure, Path(memory))
    times = {
        title: report.table(f"403 MB in the memory of 2 machines: {title}", found) for title, found in results.items()
    }
    waits, restores = times["the loop waits"], times["restore"]
    report.at_most("the wait with copies=2 / without", waits["copies=2"] / waits["a shared folder"], 1)
    report.at_most("a restore from memory / safetensors'", restores["copies=2"] / restores["safetensors"], 1.3)
    report.at_most("what a save of adapters sends, % of the state", 100 * share_sent, 1)
