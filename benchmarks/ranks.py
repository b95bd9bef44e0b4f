"""Several ranks on gloo over loopback, and the index of a job far larger than this machine."""

import functools
import os
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.cpu_ranks import on_ranks, slowest
from benchmarks.harness import interleaved, remove, scratch, seconds, size_of
from benchmarks.peers import Distributed, Limit, Saver, Tensorkeep
from benchmarks.report import Report, Samples
from benchmarks.workloads import Workload
from tensorkeep.catalog.commit import Committer
from tensorkeep.format.index import ROW, DataFile, Table, pack_starts
from tensorkeep.format.record import Record
from tensorkeep.format.tree import Array, dict_node
from tensorkeep.storage.local import LocalFolder
from tensorkeep.team.assign import assign
from tensorkeep.team.holdings import Holdings
from tensorkeep.writing import indexing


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


def _synthetic_commit(count: int, stages: int, folder: Path) -> tuple[float, int, int]:
    """Rank 0's work for 1,000 tensors a rank, with 1 MiB of each: seconds, index size, a rank's reading."""
    width, folder = count // stages, folder / str(stages)
    trees = [
        dict_node(
            {
                f"stage{stage}.layer{at}": Array("float32", (256 * width, 1024), width << 20, shard=at)
                for at in range(1000)
            }
        )
        for stage in range(stages)
    ]
    tree, texts = dict_node({"model": trees[0]}), [None, *map(msgspec.json.encode, trees[1:])]
    holdings = [
        Holdings(
            contents=[os.urandom(16) for _ in range(1000)],
            sizes=[1 << 20] * 1000,
            borrowable=[False] * 1000,
            parts=["model"] * 1000,
            are_parameters=[True] * 1000,
            boxes=[(((256 * (rank % width), 0), (256, 1024)),)] * 1000,
            trees={"model": texts[rank // width]},
        )
        for rank in range(count)
    ]
    committer = Committer(LocalFolder(str(folder / str(count))))
    pending, rows = committer.begin(), b"".join(ROW.pack(bytes(16), n % 8, n << 20, 1 << 20, 0) for n in range(1000))
    contributions = [
        indexing.Contribution(
            Table(b"", pack_starts((rank, n) for n in range(1000)), rows),
            [DataFile(f"{pending.stem}-{100 * rank + n:03d}.safetensors", 125 << 20, 256, "0" * 32) for n in range(8)],
            {"model": set(range(8))},
            True,
            frozenset(),
        )
        for rank in range(count)
    ]

    for contribution in contributions:  # Rank 0 looks for one file of each rank.
        (folder / str(count) / "data" / contribution.files[0].name).touch()

    def commit() -> None:
        assignments = assign(tree, holdings)
        done = [
            msgspec.structs.replace(contribution, table=contribution.table._replace(trees=assignment.trees))
            for contribution, assignment in zip(contributions, assignments, strict=True)
        ]
        summary, root = Record(step=1, time=0), assignments[0].root
        record = indexing.finish(committer.storage, pending, summary, root, {"model": 0}, done)
        committer.commit(pending, record)

    taken, index = seconds(commit), committer.catalog.refresh().head.index
    record = size_of(folder / str(count) / "checkpoints")
    return taken, index.size, record + index.size - index.root + 2 * index.root // count


def large_index(report: Report) -> None:
    measures = ("rank 0's commit", "ms"), ("the index", "MB"), ("record and index read by one rank", "MB")
    for stages, layout in ((1, "one stage"), (16, "16 stages")):
        with scratch() as folder:
            results = {
                f"{count:,} ranks, {count * 1000 * 2**20 / 1e12:.2f} TB": _synthetic_commit(count, stages, folder)
                for count in (1024, 256)
            }
        for column, (title, unit) in enumerate(measures):
            samples = {name: [result[column]] for name, result in results.items()}
            large, quarter = report.table(f"Synthetic shard lists, {layout}: {title}", samples, unit).values()
            report.at_most(f"four times the ranks, {layout}: {title}, times (16 is the square)", large / quarter, 8)
