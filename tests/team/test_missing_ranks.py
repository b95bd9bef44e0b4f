"""Each rank pretends to be on a host of its own, and those that wait print whom they blame."""

import datetime
import os
import re
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks

import tensorkeep
from tensorkeep.team import relay

RANKS = 4


def wait_for(*paths):
    while not all(path.exists() for path in paths):
        time.sleep(0.02)


def serve_the_store_from_rank_0(rank):
    """As without a launcher. The tests' usual store is a file, which outlives every rank."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    dist.broadcast_object_list(port := [store and store.port])
    dist.destroy_process_group()
    store = store or dist.TCPStore("127.0.0.1", port[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=60))


class Part:
    def __init__(self, reach):
        self.reach = reach

    def state_dict(self):
        self.reach("capture")
        return {"w": torch.rand(4)}

    def load_state_dict(self, state):
        self.reach("resume")


def train(rank, folder, place, fates):
    """`fates` is such as "1:hang,3:kill". A rank that is "slow" goes on once another has given up."""
    folder, fates = Path(folder), {int(pair[0]): pair[2:] for pair in fates.split(",")}
    reports = [folder / f"{other}.txt" for other in range(RANKS) if fates.get(other, "slow") == "slow"]
    socket.gethostname = lambda: f"node-{rank}"
    relay.SQUAD = 2  # Rank 3 talks to rank 0 through rank 2.
    serve_the_store_from_rank_0(rank)

    def reach(here):
        fate = fates.get(rank) if here == place else None
        if fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fate == "stop":
            if os.fork() == 0:
                wait_for(*reports)
                psutil.Process().parent().kill()
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fate == "hang":
            wait_for(*reports)
        elif fate == "slow":
            while not any(report.exists() for report in reports):
                time.sleep(0.02)

    def reaching(here, function):
        return lambda *arguments: (reach(here), function(*arguments))[1]

    if place == "resume":
        with tensorkeep.Run(folder / "run") as run:
            run.save(0, state={"part": {"w": torch.rand(4)}})
    must_time_out = set(fates.values()) & {"hang", "stop"} or place in ("connect", "gloo")
    run = tensorkeep.Run(folder / "run", timeout="3s" if must_time_out else "1min")
    run.track(part=Part(reach))
    dist.barrier()
    with (
        pytest.raises(tensorkeep.CheckpointError) as caught,
        mock.patch("os.fsync", reaching("write", os.fsync)),
        mock.patch("torch.distributed.ProcessGroupGloo", reaching("gloo", dist.ProcessGroupGloo)),
        run,
    ):
        reach("connect")
        for _ in run.steps(2):
            reach("step")
    (folder / f"{rank}.tmp").write_text(str(caught.value))
    (folder / f"{rank}.tmp").rename(folder / f"{rank}.txt")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("place", "fates"),
    [
        ("step", "0:hang,2:hang"),
        ("step", "1:slow,2:kill"),
        slow("write", "3:hang"),
        ("connect", "1:hang,3:kill"),
        slow("step", "0:stop"),
        slow("step", "0:kill"),
        slow("step", "1:stop,3:kill"),
        slow("capture", "2:hang"),
        slow("write", "0:hang"),
        slow("write", "1:stop"),
        slow("resume", "0:kill"),
        slow("resume", "3:hang"),
        slow("connect", "0:hang,2:hang"),
        slow("connect", "0:stop"),
        slow("connect", "0:kill"),
        slow("gloo", "2:kill"),
    ],
)
def test_all_ranks_that_wait_name_those_that_are_missing_and_no_other(tmp_path, place, fates):
    by_rank = {int(pair[0]): pair[2:] for pair in fates.split(",")}
    missing = {rank for rank, fate in by_rank.items() if fate != "slow"}
    statuses = [-9 if by_rank.get(rank) in ("kill", "stop") else 0 for rank in range(RANKS)]
    on_ranks(RANKS, train, tmp_path, place, fates, statuses=statuses)
    has_lost_the_store = place == "connect" and by_rank.get(0) in ("kill", "stop")
    for rank in set(range(RANKS)) - missing:
        message = (tmp_path / f"{rank}.txt").read_text()
        assert set(map(int, re.findall(r"Rank (\d)", message))) == missing, message
        assert has_lost_the_store or set(map(int, re.findall(r"node-(\d)", message))) == missing, message
