"""A snapshot takes no more memory than it is given, or than there is."""

import logging
import sys

import pytest
import torch
from support import MIB, assert_same, full_disk, noise, run_python, steps_of
from support.ranks import on_ranks

import tensorkeep
from tensorkeep.saving.snapshots import headroom

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def state_of(seed):
    return {f"layer{number}": noise(size, 10 * seed + number) for number, size in enumerate([0.01, 3, 5, 9])}


def save_and_change(run, steps=(1, 2, 3)):
    state = state_of(0)
    run.track(state=state)
    for step in steps:
        torch._foreach_copy_(list(state.values()), list(state_of(step).values()))
        run.save(step)
        torch._foreach_zero_(list(state.values()))


def assert_saved(place, steps=(1, 2, 3)):
    assert steps_of(place) == list(steps)
    for step in steps:
        assert_same(tensorkeep.load(f"{place}@{step}")["state"], state_of(step))


@pytest.mark.parametrize("limit", [1, "4MB", "10 MiB", "1GB"])
def test_the_state_may_change_once_the_save_returns(place, limit, caplog):
    with tensorkeep.Run(place, max_memory=limit) as run:
        save_and_change(run)
    assert_saved(place)
    assert "memory" not in caplog.text


@pytest.mark.parametrize("limit", [0, -1, "lots", "4 GB!", True, float("nan")])
def test_a_limit_that_is_no_size_is_refused(folder, limit):
    with pytest.raises(ValueError, match="max_memory"):
        tensorkeep.Run(folder, max_memory=limit)


@linux_only
def test_the_extra_memory_is_the_limit_and_little_more(folder):
    code = """
        import re, sys, tensorkeep, torch
        def status(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        state = {str(number): torch.rand(4 << 20) for number in range(20)}
        with tensorkeep.Run(sys.argv[1], max_memory="64MiB") as run:
            run.track(state=state)
            before = status("VmRSS")
            for step in (1, 2):
                run.save(step)
                torch._foreach_add_(list(state.values()), 1)
        assert status("VmHWM") - before <= 64 + 64, status("VmHWM") - before
    """
    run_python(code, folder, fresh=True)


@linux_only
def test_an_allocation_that_fails_is_said_once_and_the_save_is_made(folder):
    code = """
        import resource, sys, tensorkeep, torch
        state = {"weight": torch.ones(150_000_000)}
        with tensorkeep.Run(sys.argv[1]) as run:
            run.track(state=state)
            run.save(1, block=True)
            in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + 400_000_000,) * 2)
            run.save(2)
            run.save(3)
    """
    assert run_python(code, folder, fresh=True).count("max_memory") == 1
    assert steps_of(folder) == [1, 2, 3]


def limit_memory(monkeypatch, root, version, room):
    """As in a Slurm job, whose limit is set on a group above the process's own."""
    used, cache = 900 * MIB, 500 * MIB
    limit = used - cache + room
    if version == 1:
        membership, job = "5:cpu:/other\n4:memory:/job/step\n", root / "memory/job"
        files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used}
        files["memory.stat"] = f"total_inactive_file {cache}"
    else:
        membership, job = "0::/job/step\n", root / "job"
        files = {"memory.max": limit, "memory.high": "max", "memory.current": used}
        files["memory.stat"] = f"inactive_file {cache}"
    job.mkdir(parents=True)
    for name, content in files.items():
        (job / name).write_text(f"{content}\n")
    (root / "membership").write_text(membership)
    monkeypatch.setattr(headroom, "MEMBERSHIP", root / "membership")
    monkeypatch.setattr(headroom, "CGROUPS", root)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("room", "times_said"), [(12 * MIB, 1), (30 * MIB, 0)])
def test_a_cgroups_limit_counts_and_its_cache_does_not(
    tmp_path, folder, monkeypatch, caplog, version, room, times_said
):
    limit_memory(monkeypatch, tmp_path / "cgroups", version, room)
    with caplog.at_level(logging.WARNING, "tensorkeep"), tensorkeep.Run(folder) as run:
        save_and_change(run)
    assert_saved(folder)
    assert caplog.text.count("max_memory") == times_said


def two_ranks_in_one_cgroup(rank, folder):
    from pathlib import Path

    limit_memory(pytest.MonkeyPatch(), Path(folder, f"cgroups{rank}"), 2, 30 * MIB)
    with tensorkeep.Run(f"{folder}/run") as run:
        save_and_change(run)


def test_the_ranks_of_a_machine_share_its_memory(tmp_path):
    assert on_ranks(2, two_ranks_in_one_cgroup, tmp_path).count("max_memory") == 2
    assert_saved(tmp_path / "run")


def one_rank_is_limited(rank, folder):
    with tensorkeep.Run(folder, max_memory="4MB" if rank else None) as run:
        save_and_change(run)


def test_ranks_may_have_different_limits(folder):
    on_ranks(2, one_rank_is_limited, folder)
    assert_saved(folder)


def test_a_failed_save_is_not_tried_again_from_a_state_that_has_moved_on(folder):
    state = state_of(0)
    with tensorkeep.Run(folder, save_every=2, max_memory="4MB") as run, full_disk() as free_the_disk:
        run.track(state=state)
        for step in run.steps(5):
            if step == 3:
                free_the_disk()
            torch._foreach_copy_(list(state.values()), list(state_of(step).values()))
    assert_saved(folder, (3, 4, 5))
