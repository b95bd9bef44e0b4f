"""The other options of a run, and the ways in which a script ends, on machines that share no disk."""

import contextlib
import errno
import math
import os
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same, cli, files_in, flip_bit, noise, skip_if_core_only, slow, start_python, steps_of
from support.processes import PATIENCE
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep
from tensorkeep import CheckpointError, FallbackWarning, Guard, Run
from tensorkeep.storage.local import LocalFolder


class Training:
    """One job after another in the same processes. Each begins with other values than it resumes."""

    def __init__(self, home, machines="abc", **options):
        self.home, self.rank = Path(home), dist.get_rank()
        self.folder = self.home / machines[self.rank] / "run"
        self.options = {"copies": 2, "save_every": 1, "keep_last": 2, "timeout": "100s"} | options
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    @contextlib.contextmanager
    def job(self, resumes, **where):
        self.model, extra = (
            torch.nn.ParameterList([distribute_tensor(noise(0.3, seed), self.mesh, [Shard(0)])]) for seed in (0, 1)
        )
        self.count = torch.zeros((), dtype=torch.int64)
        with Run(self.folder, **self.options) as run:
            run.track(model=self.model, extra=extra, count=self.count)
            assert run.resume(**where) == resumes
            self.assert_at(resumes)
            yield run
        dist.barrier()

    def train(self, resumes, total, **where):
        with self.job(resumes, **where) as run:
            for _ in run.steps(total):
                self.step()
            self.assert_at(total)

    def step(self):
        with torch.no_grad():
            self.model[0].mul_(1.0001)
        self.count += 1

    def assert_at(self, step):
        expected = noise(0.3, 0)
        for _ in range(step):
            expected *= 1.0001
        assert_same(self.model[0].full_tensor().detach(), expected)

    def meanwhile(self, action, *paths):
        for path in paths if self.rank == 0 else ():
            action(path)
        dist.barrier()

    def lose(self, machines):
        self.meanwhile(shutil.rmtree, *(self.home / machine for machine in machines))


SETUPS = {
    "one of two, with deltas": ("abb", "a", {"delta": ["model"]}),
    "two of three": ("abc", "ac", {"copies": 3}),
    "deltas": ("abc", "b", {"delta": ["model"]}),
    "compression": ("abc", "a", {"compress": True}),
    "thinning": ("abc", "c", {"keep_last": None, "thin_to": ["model"], "keep_full": 1}),
    "one copy and a mirror": ("abc", "b", {"copies": 1, "mirror": "far", "delta": ["model"]}),
}
"""The machine of each rank, those that are lost, and the options."""


def losing_machines(rank, home, setup):
    os.chdir(home)
    machines, lost, options = SETUPS[setup]
    training = Training(home, machines, **options)
    training.train(0, 3)
    training.lose(lost)
    training.train(3, 4)
    training.meanwhile(flip_bit, *training.home.glob("b/run/data/*.safetensors"))
    with pytest.warns(FallbackWarning, match="mended from") if rank == 0 else contextlib.nullcontext():
        training.train(4, 5)
    assert steps_of(training.folder)[-2:] == [4, 5]


@pytest.mark.parametrize("setup", [name if name.startswith("one") else slow(name) for name in SETUPS])
def test_a_run_outlasts_a_lost_machine_and_then_a_damaged_one(tmp_path, setup):
    on_ranks(3, losing_machines, tmp_path, setup)


def going_back(rank, home):
    training = Training(home, keep_last=None, guard=Guard("loss"))
    with training.job(0) as run, warnings.catch_warnings():
        warnings.simplefilter("ignore", tensorkeep.HealthWarning)
        for updates, step in enumerate(run.steps(6), 1):
            training.step()
            if updates == 3:
                training.model[0].detach().mul_(math.nan)
            run.log(step, loss=1.0)
        assert 0 < training.count < updates
        training.assert_at(int(training.count))
    training.lose("a")
    training.options["guard"] = None
    training.train(1, 2, at=1)
    training.lose("b")
    training.train(2, 3)


def test_a_guard_and_a_rollback_go_back_to_files_on_other_machines(tmp_path):
    on_ranks(3, going_back, tmp_path)


@contextlib.contextmanager
def limited(folder, room):
    """Nothing can be written that takes the folder past this many bytes."""

    def fsync(descriptor, real=os.fsync):
        if os.fstat(descriptor).st_size and os.path.isfile(descriptor) and used() > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    def used():
        while True:
            with contextlib.suppress(FileNotFoundError):
                return sum(files_in(folder).values())

    with mock.patch("os.fsync", fsync), mock.patch.object(LocalFolder, "free_bytes", lambda _: max(0, room - used())):
        yield


def filling_a_peer(rank, home):
    training = Training(home, keep_last=None)
    training.train(0, 4)
    before, room = files_in(training.folder / "data"), sum(files_in(training.folder).values()) + 150_000
    with limited(training.folder, room) if rank == 2 else contextlib.nullcontext():
        with pytest.raises(CheckpointError, match=r"No space left on device, on the machine of rank 2"):
            training.train(4, 5)
        dist.barrier()
        assert files_in(training.folder / "data") == before
        training.lose("b")
        training.options["keep_last"] = 1
        training.train(4, 7)
    assert steps_of(training.folder) == [7]


def test_a_full_disk_on_another_machine_is_named_and_a_stricter_rule_frees_it(tmp_path):
    on_ranks(3, filling_a_peer, tmp_path)


def emptied_alive(rank, home):
    training = Training(home)
    with training.job(0) as run:
        for step in run.steps(6):
            training.step()
            run.wait()
            dist.barrier()
            training.lose({3: "b", 5: "a"}.get(step, ""))
    training.lose("c")
    training.train(6, 6)


def test_a_folder_that_is_emptied_under_a_running_job_is_filled_again(tmp_path):
    on_ranks(3, emptied_alive, tmp_path)


def reading_late(rank, home):
    training = Training(home, copies=1)
    training.train(0, 1)
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), 1)  # This fails when that process has ended.
        with pytest.raises(CheckpointError, match=r"the machine of rank \d .* does not answer") as caught:
            while True:
                tensorkeep.load(training.folder)
        assert not isinstance(caught.value, tensorkeep.DamagedError)


def test_a_file_on_a_machine_whose_process_has_ended_is_not_called_damaged(tmp_path):
    on_ranks(3, reading_late, tmp_path)


def closing_often(rank, home):
    training = Training(home, save_every=None)
    with training.job(0) as run:
        for step in range(1, 6):
            run.save(step)
            run.close()
    assert steps_of(training.folder) == [4, 5]


def test_a_run_may_be_closed_and_used_again(tmp_path):
    on_ranks(3, closing_often, tmp_path)


SCRIPT = """
    import os, signal, sys, time, torch, torch.distributed as dist, tensorkeep

    home, rank, ending = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    dist.init_process_group("gloo", f"file://{home}/store", world_size=2, rank=rank)
    run = tensorkeep.Run(f"{home}/{rank}", copies=1, save_every=2, mirror=f"{home}/far")
    tensorkeep.job.machines._AFTER_BREAK = 5
    own = torch.zeros(100_000)
    run.track(own=own)

    def train():
        for step in run.steps(4):
            own.add_(rank + 1)
            if step == 3 and rank == 1:
                exec(ending)
            dist.barrier()

    if sys.argv[4:]:
        with run:
            train()
    else:
        train()
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(1)  # The other rank is at its end by now.
        run.latest.verify()
"""


ENDINGS = {
    "the last step": ("pass", [0, 0], 4),
    "SIGTERM": ("os.kill(os.getpid(), signal.SIGTERM)", [128 + signal.SIGTERM] * 2, 3),
    "an error": ("1 / 0", [1, 1], None),
    "an exit": ("sys.exit(3)", [1, 3], None),
}
"""What rank 1 does in step 3, the ranks' statuses, and the step that reaches the mirror."""


def run_script(home, ending, *in_block):
    """The ranks end as any program does. None may wait for the run's timeout, which is longer than the test's."""
    skip_if_core_only()
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            ranks.append(start_python(SCRIPT, home, rank, ending, *in_block, env={"GLOO_SOCKET_IFNAME": "lo"}))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        output = "".join(text for process in ranks for text in process.communicate(timeout=PATIENCE / 3))
    print(output)
    return [process.returncode for process in ranks]


@pytest.mark.parametrize("in_block", [(), slow(("with",))], ids=["plain", "with"])
@pytest.mark.parametrize("name", ENDINGS)
def test_a_machine_stays_for_as_long_as_rank_0_may_need_it(tmp_path, name, in_block):
    ending, statuses, mirrored = ENDINGS[name]
    assert run_script(tmp_path, ending, *in_block) == statuses
    if mirrored:
        assert steps_of(tmp_path / "far")[-1] == mirrored
        cli("verify", tmp_path / "far")
