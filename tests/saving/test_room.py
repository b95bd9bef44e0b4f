"""On file systems that really are small."""

import errno
import os
import re
import shlex
import shutil
import subprocess
from unittest import mock

import pytest
import torch
from support import MIB, bytes_in, cli, fill_disk, flip_bit, largest_file, noise, steps_of
from support.ranks import on_ranks

import tensorkeep
from tensorkeep.storage.local import LocalFolder

pytestmark = pytest.mark.usefixtures("clock")


def train(folder, total, frozen_mib=0, **options):
    """Each save adds 1.5 MiB, of which a sixth is the model's. The best scores are the first."""
    model = torch.nn.ParameterDict({"w": noise(0.25, 0), "frozen": noise(frozen_mib or 0.001, 1)})
    model["frozen"].requires_grad_(False)
    moments = noise(1.25, 2)
    with tensorkeep.Run(folder, **{"save_every": 1} | options) as run:
        run.track(model=model, moments=moments)
        for step in run.steps(total):
            model["w"].data += 1
            moments += 1
            run.log(step, loss=step)


def peak_of(folder, total, **options):
    """The most bytes that the training's folder really has."""
    sizes, unlink = [], os.unlink

    def measuring(path):
        sizes.append(bytes_in(folder))
        unlink(path)

    with mock.patch("os.unlink", measuring):
        train(folder, total, **options)
    return max(sizes)


def resize(disk, option):
    subprocess.run(["mount", "-o", f"remount,{option}", disk], check=True)


def use_up_inodes(disk):
    usage = os.statvfs(disk)
    resize(disk, f"nr_inodes={usage.f_files - usage.f_ffree}")


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"keep_last": 4},
        {"keep_last": 50, "save_every": 3},
        {"keep_last": 2, "best": "loss:min", "keep_best": 3},
        {"keep_last": 1, "keep_every": 3},
        {"keep_last": 3, "keep_every": 3, "save_every": None},
        {"thin_to": "model"},
        {"keep_last": 3, "frozen_mib": 3},
    ],
    ids=str,
)
def test_the_first_save_tells_the_size_that_the_rules_need_and_what_fits(small_disk, tmp_path, caplog, rules):
    peak = peak_of(tmp_path / "roomy", 11, **rules)
    resize(small_disk, f"size={peak + MIB // 2}")
    train(small_disk / "run", 11, **rules)
    assert not caplog.text

    shutil.rmtree(small_disk / "run")
    resize(small_disk, f"size={peak - MIB // 4}")
    with pytest.raises(tensorkeep.CheckpointError, match="No space"):
        train(small_disk / "run", 11, **rules)
    (report,) = [message for message in caplog.messages if "too small" in message]
    assert float(re.search(r"will need ([\d.]+) MB", report)[1]) * 1e6 == pytest.approx(peak, rel=0.05)

    shutil.rmtree(small_disk / "run")
    changes = {name: int(value) for name, value in re.findall(r"(keep_\w+)=(\d+)", report)}
    train(small_disk / "run", 11, **rules | changes)
    assert steps_of(small_disk / "run")[-1] == 11


def test_the_report_needs_only_one_save_even_in_a_loop_without_a_total(small_disk, caplog):
    tensorkeep.Run(small_disk, keep_last=9).save(1, state={"w": noise(1, 0)}, block=True)
    assert re.search(r"will need 10\.\d MB.* keep_last=6\.", caplog.text)


def test_weights_that_only_look_frozen_count_from_the_second_save(small_disk, caplog):
    average = torch.nn.ParameterList([noise(1, 0)]).requires_grad_(False)
    with tensorkeep.Run(small_disk, keep_last=9) as run:
        for step in (1, 2):
            assert not caplog.text
            average[0].add_(1)
            run.save(step, state={"average": average}, block=True)
    assert "will need 10." in caplog.text


def test_the_status_tells_of_the_shortage_until_room_is_made(small_disk):
    with tensorkeep.Run(small_disk, keep_last=9) as run:
        run.save(1, state={"w": noise(1, 1)}, block=True)
        assert "will be too small" in str(run.status())
        resize(small_disk, "size=20m")
        run.save(2, state={"w": noise(1, 2)}, block=True)
        assert "will be too small" not in str(run.status())


@pytest.mark.parametrize(
    ("fill", "rules"),
    [(fill_disk, {"keep_last": 1}), (use_up_inodes, {"keep_last": 1}), (fill_disk, {"thin_to": "model"})],
)
def test_a_restart_on_a_full_disk_first_removes_what_its_rules_allow(small_disk, fill, rules):
    with mock.patch("tensorkeep.saving.upkeep.prune"):  # As if each job had been killed before its prune.
        train(run := small_disk / "run", 5, **rules)
    fill(small_disk)
    train(run, 6, **rules)
    assert steps_of(run)[-1] == 6 and "0 damaged" in cli("verify", run)
    assert len(list(run.glob("data/*.spare"))) == len(steps_of(run))


@pytest.mark.parametrize("saved", [0, 1])
def test_a_restart_on_a_full_disk_takes_the_room_of_a_killed_save(small_disk, saved):
    train(run := small_disk / "run", saved)
    (run / "data").mkdir(parents=True, exist_ok=True)
    (run / f"data/0000000{saved + 1}-0123abcd-000.safetensors").write_bytes(bytes(2 * MIB))
    fill_disk(small_disk)
    train(run, saved + 1)
    assert steps_of(run)[-1] == saved + 1 and "0 damaged" in cli("verify", run)


def test_a_save_whose_files_were_taken_for_room_cannot_commit(small_disk):
    """The other writer is in the same process, so the lock does not keep it out."""
    train(run := small_disk / "run", 1)
    publish, others = LocalFolder.publish, [tensorkeep.Run(run)._job.writer.committer]

    def overtaken(storage, name, data, temporary):
        if others:
            other = others.pop()
            fill_disk(small_disk)
            other.commit = mock.Mock(side_effect=[OSError(errno.ENOSPC, "full"), SystemExit])
            with pytest.raises(SystemExit):  # It dies after the deletion, before its void record.
                other.begin()
        return publish(storage, name, data, temporary)

    with mock.patch.object(LocalFolder, "publish", overtaken), pytest.raises(tensorkeep.ConflictError):
        tensorkeep.Run(run).save(2, state={"w": noise(1, 5)}, block=True)
    assert steps_of(run) == [1]


@pytest.mark.filterwarnings("ignore::tensorkeep.FallbackWarning")
def test_making_room_spares_the_checkpoint_that_was_resumed(small_disk):
    train(run := small_disk / "run", 2)
    flip_bit(largest_file(run, 2))
    fill_disk(small_disk)
    with pytest.raises(tensorkeep.CheckpointError, match="No space"):
        train(run, 3, keep_last=1)
    assert 1 in steps_of(run)


@pytest.mark.parametrize(
    ("rules", "pinned", "left"),
    [({}, (), [3, 4, 5]), ({"keep_every": 1}, (), [3, 4, 5]), ({}, (1, 2, 3), [2, 3, 4, 5])],
)
def test_a_restart_that_may_remove_nothing_prints_a_command_that_works(small_disk, caplog, rules, pinned, left):
    train(run := small_disk / "it's a run", 4, **rules)
    for step in pinned:
        tensorkeep.Checkpoint(f"{run}@{step}").pin("kept")
    (small_disk / "soon free").write_bytes(bytes(MIB // 4 if pinned else 0))
    fill_disk(small_disk)
    (small_disk / "soon free").unlink()
    with pytest.raises(tensorkeep.CheckpointError, match="No space") as caught:
        train(run, 5, **rules)
    command = re.search("`(.*)`", str(caught.value))[1]
    assert command in next(message for message in caplog.messages if "too little" in message)
    for part in command.split(" && "):
        cli(*shlex.split(part)[1:])
    train(run, 5, **rules)
    assert steps_of(run) == left


def restart_on_two_ranks(rank, folder):
    with tensorkeep.Run(folder, keep_last=1) as run:
        run.save(5, state={"w": noise(1, rank)}, block=True)


def test_ranks_make_room_before_a_save_that_has_no_second_attempt(small_disk):
    train(small_disk / "run", 4)
    fill_disk(small_disk)
    on_ranks(2, restart_on_two_ranks, small_disk / "run")
    assert steps_of(small_disk / "run")[-1] == 5


def by_itself(run):
    for _ in run.steps(6):
        pass
    torch.save({}, f"{os.fspath(run)}.pt")


def keep(run, step):
    run.save(step)


def by_hand(run):
    for step in run.steps(6):
        keep(run, step)


@pytest.mark.parametrize(
    ("loop", "options", "times"),
    [
        (by_itself, {}, 1),
        (by_itself, {"save_every": 6}, 1),
        (by_itself, {"save_every": 2}, 0),
        (by_itself, {"save_every": "1h"}, 0),
        (by_itself, {"keep_every": 2}, 0),
        (by_hand, {}, 0),
    ],
)
def test_a_run_that_will_save_only_at_its_end_says_so(folder, caplog, loop, options, times):
    with tensorkeep.Run(folder, **options) as run:
        run.track(w=torch.ones(1))
        loop(run)
    assert caplog.text.count("only at the end") == times
