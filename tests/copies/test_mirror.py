import shutil
from unittest import mock

import pytest
from support import (
    ROOT,
    assert_same,
    cli,
    flip_tensor,
    largest_file,
    noise,
    printed_command,
    run_python,
    start_python,
    steps_of,
)
from support.servers import Minio, client_settings

import tensorkeep


def train(folder, mirror, total, at=None, best_at=2, **options):
    state = {"frozen": noise(4, 0), "changing": noise(1.5, 1)}
    with tensorkeep.Run(
        folder, mirror=mirror, **{"save_every": 1, "keep_last": 1, "best": "loss:min"} | options
    ) as run:
        run.track(state=state)
        run.resume(at)
        for step in run.steps(total):
            state["changing"] += 1
            run.log(step, loss=abs(step - best_at))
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
    # Step 4 is sent too, if the mirror gets to it before the next save.
    assert steps_of(mirror) in ([1, 2, 5], [1, 2, 4, 5]) and tensorkeep.Checkpoint(f"{mirror}@old").step == 1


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


@pytest.mark.slow
def test_the_example_through_an_outage_and_a_lost_disk(tmp_path, url, monkeypatch):
    def start(name, *options):
        example = ROOT / "examples/language_model.py"
        return start_python(example, tmp_path / name, "--steps=60", "--save-every=4", *options, stderr=2)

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


@pytest.fixture
def machines(tmp_path):
    return tmp_path / "a", tmp_path / "b", tmp_path / "mirror"


def train_and_send_nothing(*arguments, **options):
    """As a job that is killed before its mirror has caught up."""
    with mock.patch("tensorkeep.copies.mirror.Mirror.notify"):
        return train(*arguments, **options)


def test_a_rollback_on_a_fresh_machine_goes_on_being_mirrored(machines):
    a, b, mirror = machines
    train(a, mirror, 9)
    assert train(b, mirror, 4, at="best")[0].resumed_from.step == 2
    assert tensorkeep.Checkpoint(mirror).step == 4
    assert train(a, mirror, 5)[0].resumed_from.step == 4


def test_a_damaged_newest_copy_is_passed_over_and_replaced(machines):
    a, b, mirror = machines
    newest = train(a, mirror, 5)[0].mirrored
    largest_file(mirror, int(newest.source.rpartition("#")[2])).write_bytes(b"")
    with pytest.warns(tensorkeep.FallbackWarning, match="damaged"):
        assert train(b, mirror, 6)[0].resumed_from.step == 2
    assert tensorkeep.Checkpoint(mirror).step == 6


def test_a_folder_that_is_purged_under_the_trainer_gets_its_best_back(folder, place):
    mirror = place + "-mirror"
    with tensorkeep.Run(folder, mirror=mirror, keep_last=1, best="loss:min") as run:
        for step in range(1, 9):
            run.save(step, state={"weights": noise(1, step)}, metrics={"loss": abs(step - 2)}, block=True)
            if step == 5:
                run.close()
                shutil.rmtree(folder)
    assert steps_of(folder) == steps_of(mirror) == [2, 8]


def test_the_best_the_pins_and_the_milestones_follow_a_job_there_and_back(machines):
    a, b, mirror = machines
    options = {"best_at": 7, "keep_every": 5}
    train(a, mirror, 3, **options)
    train(b, mirror, 8, **options)[0].latest.pin("eight")
    train(b, mirror, 12, **options)
    assert train(a, mirror, 13, **options)[0].best.step == 7
    assert steps_of(a) == steps_of(mirror) == [5, 7, 8, 10, 13]


def test_a_recovery_that_was_killed_is_finished_by_the_next_resume(machines):
    a, b, mirror = machines
    train(a, mirror, 5)
    real, copies = tensorkeep.copies.copy.Copier.copy, []

    def copy_once(*arguments, **options):
        if copies:
            raise KeyboardInterrupt
        copies.append(real(*arguments, **options))

    with mock.patch("tensorkeep.copies.copy.Copier.copy", copy_once), pytest.raises(KeyboardInterrupt):
        train(b, mirror, 6)
    run, _ = train(b, mirror, 6)
    assert (run.resumed_from.step, run.best.step) == (5, 2)


def test_saves_that_never_reached_the_mirror_give_way_to_the_job_that_took_over(machines):
    a, b, mirror = machines
    train(a, mirror, 3)
    train_and_send_nothing(a, mirror, 5, best_at=5)
    train(b, mirror, 6)
    run, _ = train(a, mirror, 7)
    assert (run.resumed_from.step, run.best.step, steps_of(a)) == (6, 2, [2, 5, 7])


def test_work_that_got_further_than_the_job_that_took_over_is_pinned(machines):
    a, b, mirror = machines
    train(a, mirror, 3)
    train_and_send_nothing(a, mirror, 9)
    train(b, mirror, 4)
    with pytest.warns(tensorkeep.FallbackWarning, match=r"resume\(at='left-behind-9'\)"):
        train(a, mirror, 5)
    assert train(b, mirror, 10, at="left-behind-9")[0].resumed_from.step == 9


def test_removals_unpins_and_scores_are_not_undone_by_another_folder(machines):
    a, b, mirror = machines
    train(a, mirror, 4, keep_last=None)[0].latest.pin("four")
    train(a, mirror, 5, keep_last=None)
    train(b, mirror, 5, keep_last=None)
    tensorkeep.Checkpoint(f"{b}@2").delete()
    tensorkeep.Checkpoint(f"{b}@4").unpin("four")
    tensorkeep.Checkpoint(f"{b}@5").add_metrics({"loss": 99})
    train(b, mirror, 6, keep_last=None)
    train(a, mirror, 7, keep_last=None)
    for place in (a, mirror):
        assert 2 not in steps_of(place) and tensorkeep.Checkpoint(f"{place}@4").pins == []
        assert tensorkeep.Checkpoint(f"{place}@5").metrics == {"loss": 99}


def test_a_fetched_checkpoint_stays_deleted(machines):
    a, b, mirror = machines
    train(a, mirror, 5)
    train(b, mirror, 5)[0].latest.delete()
    assert train(b, mirror, 3)[0].resumed_from.step == 2
    assert train(a, mirror, 4)[0].resumed_from.step == 3 and 5 not in steps_of(a)


def test_a_checkpoint_that_was_pruned_and_fetched_again_stays_deleted(machines):
    a, _, mirror = machines
    for total in range(1, 5):
        train(a, mirror, total, keep_last=None)
    cli("prune", a, "--keep-last", 1)
    tensorkeep.Checkpoint(f"{a}@2").delete()
    run, _ = train(a, mirror, 4, keep_last=None)
    assert steps_of(a) == [1, 4]  # The mirror still had the second best.
    run.best.delete()
    train(a, mirror, 5, keep_last=None)
    assert 1 not in steps_of(a) + steps_of(mirror)


def test_pruning_the_mirror_by_hand_takes_nothing_from_the_run(folder, tmp_path):
    for total in range(1, 5):
        train(folder, mirror := tmp_path / "mirror", total, keep_last=None)
    cli("prune", mirror, "--keep-last", 1)
    train(folder, mirror, 5, keep_last=None)
    assert steps_of(folder) == [1, 2, 3, 4, 5]


def test_another_experiment_is_told_whose_mirror_it_has(machines, caplog):
    a, b, mirror = machines
    train(a, mirror, 3)
    train(b, mirror, 3)
    assert f"at step 3, which came from the mirror {mirror}" in caplog.text
    shutil.rmtree(b)
    train(b, None, 4)
    with pytest.raises(tensorkeep.ConflictError, match="different experiments.*new mirror"):
        train(b, mirror, 5)
    assert (steps_of(b), steps_of(mirror)) == ([2, 4], [2, 3])


def test_the_printed_command_finishes_the_mirror(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("first", "-it's $mirror", 3)
    with (
        mock.patch("tensorkeep.copies.mirror.Mirror._send", side_effect=OSError("away")),
        pytest.raises(tensorkeep.CheckpointError) as failure,
    ):
        train("my run", "-it's $mirror", 5, timeout="0.3s")
    monkeypatch.chdir("/")
    cli(*printed_command(str(failure.value), "cp"))
    assert train(tmp_path / "first", tmp_path / "-it's $mirror", 6)[0].resumed_from.step == 5


def test_a_step_means_its_newest_save_although_the_folder_has_only_an_older_one(folder, tmp_path):
    options = {"mirror": tmp_path / "mirror", "best": "loss:min"}
    for serial, (step, loss) in enumerate([(1, 0.0), (1, 1.0), (2, 1.0)]):
        with tensorkeep.Run(folder, **options) as run:
            run.resume()
            run.save(step, state={"state": {"serial": serial}}, metrics={"loss": loss})
    shutil.rmtree(folder)
    run = tensorkeep.Run(folder, **options)
    run.track(state=(state := {}))
    assert run.resume(at=1) == 1 and state == {"serial": 1}


def test_a_checkpoint_that_one_folder_pruned_and_another_made_the_best_stays(machines):
    a, b, mirror = machines
    train(a, mirror, 3)
    train(b, mirror, 3)
    train(a, mirror, 5)
    train(b, mirror, 5)[0].checkpoints()[1].add_metrics({"loss": -1})
    train(b, mirror, 5)
    assert train(a, mirror, 6)[0].best.step == tensorkeep.Checkpoint(f"{mirror}@best").step == 3


def test_a_job_deletes_nothing_that_another_has_fetched_into_its_emptied_folder(folder, tmp_path):
    weights = noise(0.01, 0)
    first, second = (tensorkeep.Run(folder, mirror=tmp_path / "mirror", keep_last=2) for _ in range(2))
    for run in (first, second):
        run.track(weights=weights)
    with first:
        first.resume()
        weights.fill_(1)
        first.save(1)
    shutil.rmtree(folder)
    with second:
        second.resume()
    with first:
        weights.fill_(2)
        first.save(2)
    assert [tensorkeep.load(f"{folder}@{step}")["weights"][0] for step in (1, 2)] == [1, 2]
