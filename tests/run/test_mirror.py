import shutil
import subprocess
import sys

import pytest
from servers import Minio, client_settings
from support import ROOT, assert_same, cli, flip_tensor, noise, run_python, steps_of

import tensorkeep


def train(folder, mirror, total, **options):
    state = {"frozen": noise(4, 0), "changing": noise(1.5, 1)}
    with tensorkeep.Run(
        folder, mirror=mirror, **{"save_every": 1, "keep_last": 1, "best": "loss:min"} | options
    ) as run:
        run.track(state=state)
        for step in run.steps(total):
            state["changing"] += 1
            run.log(step, loss=abs(step - 2))
    return run, state


def test_the_mirror_follows_retention_and_replaces_lost_scratch(tmp_path, place):
    local = tmp_path / "local"
    run, _ = train(local, place, 5)
    assert run.mirrored.step == 5 and steps_of(place) == [2, 5]
    shutil.rmtree(local)
    run, _ = train(local, place, 7)
    assert (run.resumed_from.step, steps_of(local), steps_of(place)) == (5, [2, 7], [2, 7])
    assert_same(tensorkeep.load(place), {"state": train(tmp_path / "unbroken", None, 7)[1]})
    assert run.history()["loss"][0] == list(range(1, 8))


def test_only_what_is_lacking_is_sent_across_a_restart_too(folder, url, proxy):
    train(folder, url, 1)
    proxy.uploaded = 0
    train(folder, url, 2)
    assert 1.5 * 2**20 < proxy.uploaded < 1.6 * 2**20


def test_an_old_pin_that_arrives_late_is_not_the_latest(tmp_path, folder):
    train(folder, None, 4, keep_last=None)[0].checkpoints()[0].pin("old")
    train(folder, mirror := tmp_path / "mirror", 5, keep_last=None)
    assert steps_of(mirror) == [1, 2, 5] and tensorkeep.Checkpoint(f"{mirror}@old").step == 1


def test_a_pin_on_the_mirror_holds_and_one_taken_from_the_run_goes(folder, tmp_path):
    train(folder, mirror := tmp_path / "mirror", 3)[0].latest.pin("local")
    train(folder, mirror, 4)[0].mirrored.pin("archive")
    tensorkeep.Checkpoint(f"{folder}@local").unpin("local")
    train(folder, mirror, 4)
    train(folder, mirror, 5)
    assert (steps_of(folder), steps_of(mirror)) == ([2, 5], [2, 4, 5])


def test_a_damaged_checkpoint_comes_back_from_the_mirror(tmp_path, place):
    train(folder := tmp_path / "local", place, 3)
    flip_tensor(folder, 3, "state/changing")
    with pytest.warns(UserWarning, match="state/changing"):
        run, _ = train(folder, place, 4)
    assert run.resumed_from.step == 3 and "0 damaged" in cli("verify", folder)


def test_the_newer_wins_and_divergence_raises(tmp_path):
    first, second, mirror = (tmp_path / name for name in ("first", "second", "mirror"))
    train(first, mirror, 3)
    train(second, mirror, 5)
    assert train(first, mirror, 5)[0].resumed_from.step == 5
    train(first, None, 6)
    train(second, mirror, 8)
    with pytest.raises(tensorkeep.ConflictError, match="diverged"):
        train(first, mirror, 9)


def test_an_absent_mirror_never_stalls_training_and_close_says_so(folder, url, proxy, caplog):
    train(folder, url, 1)
    proxy.fault = lambda method, path: "503"
    with (
        pytest.warns(UserWarning, match="cannot be reached"),
        pytest.raises(tensorkeep.CheckpointError, match="did not catch up"),
    ):
        train(folder, url, 3, timeout="2s")
    assert steps_of(folder) == [2, 3]
    shutil.rmtree(folder)
    with pytest.raises(tensorkeep.CheckpointError, match="no progress"):
        train(folder, url, 3, timeout="1s")


def test_a_script_that_just_ends_still_fills_its_mirror(tmp_path, folder):
    run_python(
        "import sys, tensorkeep; tensorkeep.Run(sys.argv[1], mirror=sys.argv[2]).save(1, state={'x': 1})",
        folder,
        tmp_path / "m",
    )
    assert steps_of(tmp_path / "m") == [1]


def test_the_example_through_an_outage_and_a_lost_disk(tmp_path, url, monkeypatch):
    def start(name, *options):
        command = [
            sys.executable,
            ROOT / "examples/language_model.py",
            tmp_path / name,
            "--steps=60",
            "--save-every=4",
            *options,
        ]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    server = Minio(tmp_path / "server")
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", client_settings(server.port)["AWS_ENDPOINT_URL"])
        training = start("local", "--mirror", url)
        for action in (server.stop, server.start, training.terminate):
            assert training.stdout.readline() and training.stdout.readline()
            action()
        training.communicate()
        assert training.returncode == 143 and 0 < (reached := tensorkeep.Checkpoint(url).step) < 60
        shutil.rmtree(tmp_path / "local")
        for process in [start("local", "--mirror", url), start("unbroken")]:
            process.communicate()
            assert process.returncode == 0
        assert tensorkeep.Checkpoint(url).provenance.resumed_from.step == reached
        assert_same(tensorkeep.load(url), tensorkeep.load(tmp_path / "unbroken"))
    finally:
        server.stop()
