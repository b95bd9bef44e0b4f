"""Machines that share no disk. Each rank changes into the folder of its machine, and names the run `run`."""

import os
import shutil
import time
import warnings
from pathlib import Path

import pytest
import torch
from support import assert_same, cli, files_in, flip_bit, noise, steps_of
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep
from tensorkeep import CheckpointError, DamagedError, Run


def parts():
    """A sharded tensor that counts the steps, and a frozen one."""
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    sharded = [distribute_tensor(noise(0.3, seed), mesh, [Shard(0)]) for seed in (0, 1)]
    return {"trained": torch.nn.ParameterList(sharded[:1]), "frozen": torch.nn.ParameterList(sharded[1:])}


def after(*increments):
    expected = noise(0.3, 0)
    for increment in increments:
        expected += increment
    return expected


def job(rank, home, machines, total, options="{}"):
    """`machines` has a letter for each rank. Rank 0 prints the step that was resumed."""
    options = {"copies": 2, "save_every": 1, "keep_last": 2, "timeout": "30s"} | eval(options)
    increment, increments = options.pop("increment", 1), options.pop("increments", None)
    (place := Path(home, machines[rank])).mkdir(parents=True, exist_ok=True)
    os.chdir(place)
    warnings.simplefilter("always")
    live = parts()
    with Run("run", **options) as run:
        run.track(**live)
        resumed = run.resume()
        assert_same(live["trained"][0].full_tensor().detach(), after(*(increments or [1] * resumed)))
        print(f"resumed at {resumed}." * (rank == 0), flush=True)
        for _ in run.steps(int(total)):
            with torch.no_grad():
                live["trained"][0].add_(increment)
        if rank == 0:
            assert tensorkeep.load(f"run@{total}")["frozen"]["0"].equal(noise(0.3, 1))


def train(home, machines, total, resumes, **options):
    output = on_ranks(len(machines), job, home, machines, total, repr(options))
    assert f"resumed at {resumes}." in output
    return output


def holders(home, machines):
    found = {}
    for machine in machines:
        for name in files_in(home / machine / "run/data"):
            found.setdefault(name, []).append(machine)
    return found


def assert_level(home, machines, steps):
    """All have the same records, and each file that is needed, and no other, is on two."""
    assert [steps_of(home / machine / "run") for machine in machines] == [steps] * len(machines)
    merged = home / "merged"
    shutil.rmtree(merged, ignore_errors=True)
    for machine in machines:
        shutil.copytree(home / machine / "run", merged, dirs_exist_ok=True)
    cli("verify", merged)
    assert "0 B" in cli("prune", merged, "--dry-run", "--keep-last", "2").splitlines()[-1]
    assert all(len(found) >= 2 for found in holders(home, machines).values())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("machines")
    train(home, "abc", 3, resumes=0)
    return home


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "home")


def refused(rank, home):
    os.chdir(Path(home, "abc"[rank]))
    for start in (lambda run: run.resume(), lambda run: run.steps(5)):
        with pytest.raises(CheckpointError, match=r"do not share a disk: rank 1.*copies=2"):
            start(Run("new", timeout="2s"))
    with pytest.raises(ValueError, match="as mirror="):
        Run("s3://bucket/run", copies=2)
    with pytest.raises(ValueError, match="copies=0 must be"):
        Run("run", copies=0)


def test_without_copies_a_folder_that_is_not_shared_is_refused_before_the_first_step(home):
    on_ranks(2, refused, home)


def test_each_file_is_on_two_machines_and_together_they_are_an_ordinary_run(home):
    assert {len(found) for name, found in holders(home, "abc").items() if name.endswith(".safetensors")} == {2}
    assert_level(home, "abc", [2, 3])
    assert_same(tensorkeep.load(home / "merged")["trained"]["0"], after(1, 1, 1))


def test_one_machine_after_another_is_replaced_and_the_ranks_move(home):
    shutil.rmtree(home / "a")
    train(home, "dbc", 3, resumes=3)
    shutil.rmtree(home / "b")
    train(home, "cced", 5, resumes=3)
    assert_level(home, "cde", [4, 5])


def test_damage_on_one_machine_is_mended_from_the_others(home):
    for path in (home / "a/run").glob("*/0*"):
        if path.name.endswith("-000.safetensors") and path.name.startswith("00000003"):
            os.truncate(path, 100)
        elif path.stat().st_size:
            flip_bit(path)
    assert "mended from the other machines' copies" in train(home, "abc", 5, resumes=3)
    assert_level(home, "abc", [4, 5])


def test_a_machine_that_returns_with_old_or_other_saves_changes_nothing(home, tmp_path):
    stale = shutil.copytree(home / "c", tmp_path / "stale")
    other = shutil.copytree(home, tmp_path / "other")
    train(other, "abc", 7, resumes=3, increment=2)
    train(home, "abc", 5, resumes=3)
    shutil.copytree(stale, home / "s")
    shutil.copytree(other / "a", home / "o")
    cli("rm", f"{home}/s/run@3")
    assert "That is now in run/left-behind-" in train(home, "osab", 6, resumes=5)
    (aside,) = (home / "o/run").glob("left-behind-*")
    assert steps_of(shutil.move(aside, tmp_path / "aside")) == [6, 7]
    assert_level(home, "osab", [5, 6])


def too_much_lost(rank, home):
    with pytest.raises(DamagedError, match="Every checkpoint"):
        job(rank, home, "axy", 5)


def test_if_too_much_is_lost_it_goes_back_or_raises(home):
    for path in home.glob("[ab]/run/data/00000003-*.safetensors"):
        path.unlink()
    assert "Resuming from an earlier checkpoint" in train(home, "abc", 2, resumes=2)
    on_ranks(3, too_much_lost, home)


def counting_transfers(rank, home, machines, total, options):
    """Prints the bytes that this process has read from and written to the mirror."""
    from tensorkeep.storage.local import LocalFolder

    moved, read_into, write = [0, 0], LocalFolder.read_into, LocalFolder.write

    def reading(folder, name, offset, buffers):
        moved[0] += sum(map(len, buffers)) * (folder.location.endswith("far") and name.endswith(".safetensors"))
        read_into(folder, name, offset, buffers)

    def writing(folder, name, *arguments):
        write(folder, name, *arguments)
        moved[1] += folder.size(name) * folder.location.endswith("far")

    LocalFolder.read_into, LocalFolder.write, os.environ["GROUP_RANK"] = reading, writing, str(rank)
    job(rank, home, machines, total, options)
    torch.distributed.barrier()
    Path(home, f"moved-{rank}").write_text(repr(moved))


@pytest.mark.parametrize(("machines", "copies"), [("abc", 1), ("aaa", None)])
def test_every_machine_moves_its_own_share_to_and_from_the_mirror(tmp_path, machines, copies):
    def moved(total):
        options = repr({"copies": copies, "mirror": str(tmp_path / "far")})
        output = on_ranks(3, counting_transfers, tmp_path, machines, total, options)
        return output, *zip(*(eval((tmp_path / f"moved-{rank}").read_text()) for rank in range(3)), strict=True)

    _, _, sent = moved(1)
    assert min(sent) > sum(sent) / 5
    cli("verify", tmp_path / "far")
    for machine in set(machines):
        shutil.rmtree(tmp_path / machine)
    output, fetched, _ = moved(1)
    assert "resumed at 1." in output and min(fetched) > sum(fetched) / 5
    if copies:
        shutil.rmtree(tmp_path / "b")
        output, again, _ = moved(1)
        assert "resumed at 1." in output and 0 < sum(again) < sum(fetched) / 2


def mirror_of_rank_0(rank, home):
    os.environ["GROUP_RANK"] = str(rank)
    if rank:  # Here that path leads to another disk.
        from tensorkeep.copies import carrying

        carrying.open_storage = lambda _: tensorkeep.storage.local.LocalFolder(f"{home}/elsewhere")
    job(rank, home, "aa", 2, repr({"copies": None, "mirror": f"{home}/far"}))


def test_a_mirror_that_only_rank_0_sees_gets_everything(tmp_path):
    on_ranks(2, mirror_of_rank_0, tmp_path)
    cli("verify", tmp_path / "far")
    assert steps_of(tmp_path / "far")[-1] == 2 and not (tmp_path / "elsewhere").exists()


def pinned_elsewhere(rank, home):
    os.chdir(Path(home, "abc"[rank]))
    with Run("run", copies=2, keep_last=1, save_every=1) as run:
        run.track(**parts())
        for step in run.steps(6):
            if step == 4 and rank == 0:
                cli("pin", f"{home}/c/run@3", "kept")
            time.sleep(0.01)


def test_a_pin_that_is_made_on_any_machine_holds_on_all(home):
    on_ranks(3, pinned_elsewhere, home)
    assert [steps_of(home / machine / "run") for machine in "abc"] == [[3, 6]] * 3
