"""Several ranks on gloo over loopback, and thousands of them in one process."""

import functools
import gc
import os
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorkeep
from benchmarks.cpu_ranks import on_ranks, slowest
from benchmarks.crowd import Crowd, Training
from benchmarks.harness import interleaved, remove, scratch, size_of
from benchmarks.peers import Distributed, Limit, Saver, Tensorkeep
from benchmarks.report import Report, Samples
from benchmarks.workloads import Workload
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.resuming.choice import open_for_rank
from tensorkeep.resuming.portion import Wanted, portion_of
from tensorkeep.state.restore.plan import RestorePolicy
from tensorkeep.state.restore.walk import Target, plan_restore
from tensorkeep.storage.local import LocalFolder
from tensorkeep.team.team import Solo

_LEADER, _OTHER = "a later save, rank 0's CPU", "a later save, the busiest other rank's CPU"
_RESUME, _HUGE = "a resume, one rank's CPU", "10,000 ranks, extrapolated"


def _state(sharded: bool) -> Workload:
    torch.manual_seed(0)
    tensors = {f"layer{number}": torch.rand(2048, 1024) for number in range(48)}
    if sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        tensors = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in tensors.items()}
    return Workload(
        {"model": tensors}, lambda: [tensor.to_local() if sharded else tensor for tensor in tensors.values()]
    )


def _measure(folder: Path) -> dict[str, Samples]:
    rank = dist.get_rank()

    def timed(saver: Saver, action: str) -> float:
        if action == "read":
            saver.read()
        else:
            saver.workload.change()
            if isinstance(saver, Tensorkeep):
                saver.step += 1
            elif rank == 0 or isinstance(saver, Limit):
                remove(saver.path)
                os.sync()
        if action == "start":
            return slowest(saver.start, saver.finish)
        return slowest(getattr(saver, action))

    results: dict[str, Samples] = {}
    workload = _state(sharded=True)
    savers = [cls(workload, folder) for cls in (Tensorkeep, Distributed)]
    own = Workload({"model": dict(enumerate(workload.changing()))}, workload.changing)
    (folder / str(rank)).mkdir()
    savers.append(Limit(own, folder / str(rank)))
    for title, action in (("the loop waits", "start"), ("durable save", "write"), ("restore", "read")):
        results[title] = interleaved({saver.name: functools.partial(timed, saver, action) for saver in savers})
    Tensorkeep(_state(sharded=False), folder / "replicated").write()
    return results


def ranks(report: Report) -> None:
    for count in (2, 4):
        with scratch() as folder:
            for title, samples in on_ranks(count, _measure, folder).items():
                times = report.table(f"403 MB sharded over {count} ranks: {title}", samples)
                report.at_most(
                    f"{count} ranks, {title} / dcp's",
                    times["tensorkeep"] / times["dcp"],
                    0.3 if title == "the loop waits" else 0.7,
                )
            Tensorkeep(_state(sharded=False), folder / "alone").write()
            report.at_most(
                f"{count} replicas' bytes on disk / one process's",
                size_of(folder / "replicated") / size_of(folder / "alone"),
                1.01,
            )


def _resume_last_rank(folder: Path, training: Training, step: int) -> float:
    """The CPU seconds in which it reads the record, plans and fills its `DTensor`s. All ranks would offer the same."""
    team = Solo()
    team.size, team.rank = training.ranks, training.ranks - 1
    dist.init_process_group("fake", store=FakeStore(), rank=team.rank, world_size=team.size)
    mesh, parts, local = init_device_mesh("cpu", (team.size,)), defaultdict(dict), []
    for number in range(training.tensors):
        local.append(torch.zeros(1, len(training.row(step, team.rank, number)), dtype=torch.uint8))
        part, key = training.name(team.rank, number)
        parts[part][key] = DTensor.from_local(local[-1], mesh, [Shard(0)]) if training.is_sharded(number) else local[-1]
    storage = LocalFolder(str(folder))
    gc.collect()
    start = time.process_time()
    opened = open_for_rank(storage, Catalog(storage).refresh().latest(), team)
    portion = portion_of(opened, team, Wanted(parts, ()))
    targets = [Target(parts[name], node, (name,)) for name, node in portion.parts.items()]
    plan = plan_restore(opened.contents, targets, RestorePolicy(resuming=True, same_ranks=True))
    plan.read_live()
    plan.apply()
    taken = time.process_time() - start
    dist.destroy_process_group()
    assert all(tensor.numpy().tobytes() == training.row(step, team.rank, at) for at, tensor in enumerate(local))
    return taken


def _costs(training: Training) -> dict[tuple[str, str], float]:
    """By title and unit. Each part gets files of its own, as a large one does."""
    with scratch() as folder, mock.patch.multiple("tensorkeep.writing.data_files", _SMALL_PART=0, _WORTH_A_FILE=0):
        crowd = Crowd(folder, training.ranks)
        first, *_ = crowd.save(1, training.draft)
        leader, *others = crowd.save(2, training.draft)
        index = crowd.records[0].index
        del crowd
        last_stage = range(training.ranks - training.width, training.ranks)
        whole = torch.zeros(training.width, len(training.row(2, 0, 1)), dtype=torch.uint8)
        tensorkeep.load_into(whole, folder, part="/".join(training.name(last_stage[0], 1)))
        assert whole.numpy().tobytes() == b"".join(training.row(2, rank, 1) for rank in last_stage)
        costs = {
            ("the first save, rank 0's CPU", "ms"): first.seconds,
            (_LEADER, "ms"): leader.seconds,
            (_OTHER, "ms"): max(spent.seconds for spent in others),
            ("a later save, rank 0's messages", "count"): leader.messages,
            ("a later save, rank 0's traffic", "MB"): leader.nbytes,
            ("a later save, the busiest other rank's traffic", "MB"): max(spent.nbytes for spent in others),
            ("the index", "MB"): index.size,
        }
        if training.stages == 1:
            costs[_RESUME, "ms"] = _resume_last_rank(folder, training, 2)
    return costs


def many_ranks(report: Report) -> None:
    """10,000 ranks with 1,000 tensors do not fit into one process, so those figures lie on a line through two sizes."""
    for stages, layout in ((1, "One stage"), (16, "16 stages")):
        small, large = (_costs(Training(count, 1000, stages)) for count in (256, 1024))
        wide = _costs(Training(10_000, 20, stages))
        huge = {key: large[key] + (large[key] - small[key]) * (10_000 - 1024) / (1024 - 256) for key in large}
        for key in huge:
            if "other rank" in key[0]:  # It talks to 64 ranks at most, so a slope would be noise.
                huge[key] = max(small[key], large[key])
            huge[key] = max(huge[key], wide[key])
            columns = {"256 ranks": small, "1,024 ranks": large, "10,000 ranks, 20 tensors": wide, _HUGE: huge}
            report.table(f"{layout}: {key[0]}", {name: [costs[key]] for name, costs in columns.items()}, key[1])
        report.at_most(f"{layout}, {_HUGE}: CPU seconds of a later save", huge[_LEADER, "ms"] + huge[_OTHER, "ms"], 2)
        if stages == 1:
            report.at_most(f"{layout}, {_HUGE}: CPU seconds of a rank's resume", huge[_RESUME, "ms"], 1)
