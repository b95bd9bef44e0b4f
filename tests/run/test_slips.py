"""Everyday mistakes, none of which may cost a good checkpoint."""

import shutil
import sys
import time

import pytest
import torch
from support import cli, flip_bit, flip_tensor, largest_file, noise, steps_of

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
RULES = {"save_every": 1, "keep_last": 1, "best": "loss:min"}


def train(folder, total, at=None, best_at=2, start_from=None, **options):
    """Each weight is the number of its step."""
    model = torch.nn.Linear(1, 1)
    with tensorkeep.Run(folder, **RULES | options) as run:
        run.track(model=model)
        run.resume(at, start_from=start_from)
        for step in run.steps(total):
            model.weight.data.fill_(step)
            run.log(step, loss=abs(step - best_at))
    return run


def save_without_resume(folder, step, weight, **options):
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(weight)
    with tensorkeep.Run(folder, keep_last=1, **options) as run:
        run.track(model=model)
        run.save(step)


def weights_of(folder):
    return [checkpoint["model/weight"].item() for checkpoint in tensorkeep.Run(folder).checkpoints()]


def test_earlier_rules_hold_until_prune_is_told_otherwise(folder):
    train(folder, 12, keep_every=5, keep_best=2, keep_last=3)
    train(folder, 17)
    assert steps_of(folder) == [1, 2, 5, 10, 17]
    assert "--strict would remove 3 more" in cli("prune", folder)
    cli("prune", folder, "--keep-every", 10)
    assert steps_of(folder) == [1, 2, 10, 17]
    cli("prune", folder, "--strict")
    assert steps_of(folder) == [2, 17]


def test_thinning_spares_what_was_saved_without_it(folder):
    for steps, options in [((1, 2), {}), ((3, 4), {"thin_to": "model", "keep_full": 1})]:
        with tensorkeep.Run(folder, **options) as run:
            for step in steps:
                run.save(step, state={"model": step, "optimizer": step})
    assert [len(checkpoint.parts) for checkpoint in run.checkpoints()] == [2, 2, 1, 2]
    cli("prune", folder, "--strict")
    assert [len(checkpoint.parts) for checkpoint in run.checkpoints()] == [1, 1, 1, 2]


def test_a_better_score_is_kept_by_a_job_that_names_no_metric(folder):
    train(folder, 3, best_at=5)
    assert train(folder, 8, best_at=5, best=None).best.step == 5 and steps_of(folder) == [5, 8]


def test_a_side_script_displaces_nothing(folder):
    train(folder, 7, keep_every=5)
    tensorkeep.Run(folder).save(8, state={"report": 1}, block=True)
    cli("prune", folder, "--keep-last", 1)
    assert steps_of(folder) == [2, 5, 7, 8]


def test_a_new_run_object_for_each_save_is_one_line(folder):
    for step in range(1, 6):
        tensorkeep.Run(folder, keep_last=2).save(step, state={"x": step, f"note {step}": 1}, block=True)
    assert steps_of(folder) == [4, 5]


def test_the_first_line_left_stays_and_later_ones_only_if_they_got_further(folder):
    train(folder, 5)
    for step, weight in [(5, -1), (5, -2), (6, -3), (6, -4), (6, -5)]:
        save_without_resume(folder, step, weight)
    assert weights_of(folder) == [2, 5, -3, -5]


def test_a_later_line_that_scored_better_stays(folder):
    train(folder, 9, best_at=7.5, keep_every=3)
    train(folder, 5, at=3, best_at=4)
    train(folder, 5, at=3, best_at=20)
    train(folder, 6, at=3, best_at=20)
    assert steps_of(folder) == [3, 6, 7, 9, 4, 5, 6]


@pytest.mark.parametrize("bring", ["cp", "import"])
def test_another_training_that_is_brought_in_displaces_nothing(folder, tmp_path, bring):
    train(folder, 5)
    other = train(tmp_path / "other", 8, best_at=8).latest
    torch.save({"model": tensorkeep.load(other)["model"], "step": 8}, tmp_path / "model_8.pt")
    cli(bring, *([other.source] if bring == "cp" else ["--step", "auto", tmp_path / "model_8.pt"]), folder)
    cli("prune", folder)
    assert steps_of(folder) == [2, 5, 8]


def test_copies_of_one_training_outgrow_each_other(folder, tmp_path):
    for total in range(3, 7):
        train(source := tmp_path / "source", total, best=None)
        cli("cp", source, folder)
    cli("prune", folder)
    assert steps_of(folder) == [6]


def test_a_finished_script_that_is_started_again_keeps_the_first_result(folder):
    for weight in (50, -1, -2, -3):
        with tensorkeep.Run(folder, save_every=1, keep_last=3) as run:
            run.track(model=(model := torch.nn.Linear(1, 1)))
            for step in run.steps(5):
                model.weight.data.fill_(step)
            model.weight.data.fill_(weight)
            run.save(5)
    assert weights_of(folder) == [3, 4, 50, -3]


def test_saves_of_one_step_take_one_place_among_the_best(folder):
    with tensorkeep.Run(folder, keep_last=1, best="loss:min", keep_best=2) as run:
        run.track(model=torch.nn.Linear(1, 1))
        for step in run.steps(5):
            run.log(step, loss=[5, 1, 3, 9, 9][step - 1])
            if step == 2:
                run.save(step)
                run.save(step)
    assert steps_of(folder) == [2, 3, 5]


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b""), flip_bit])
def test_prune_keeps_a_sound_checkpoint_beside_a_damaged_newest(folder, harm):
    train(folder, 4, keep_last=None, best=None)
    harm(largest_file(folder, 4))
    cli("prune", folder, "--keep-last", 1)
    assert steps_of(folder) == [3, 4] and train(folder, 3).resumed_from.step == 3


_on_event = []
sys.addaudithook(lambda event, arguments: _on_event and _on_event[0](event, arguments))


@pytest.mark.parametrize("moment", [".tmp", ".note", ".removed"])
@pytest.mark.parametrize("note", ["pin", "score"])
def test_a_pin_or_score_during_a_prune_either_raises_or_holds(folder, moment, note):
    first, outcomes = train(folder, 2, best_at=2, keep_last=None).checkpoints()[0], []

    def interfere(event, arguments):
        paths = map(str, arguments[:2]) if event in ("open", "os.link") else ()
        if any("00000001" in path and path.endswith(moment) for path in paths):
            _on_event.clear()
            try:
                first.pin("kept") if note == "pin" else first.add_metrics({"loss": -1})
                outcomes.append([1, 2])
            except tensorkeep.NotFoundError:
                outcomes.append([2])

    _on_event.append(interfere)
    cli("prune", folder, "--keep-last", 1)
    assert outcomes == [steps_of(folder)] == [[2] if moment == ".removed" else [1, 2]]
    cli("verify", folder)


# Scores


def finish(folder, ending):
    model = torch.nn.Linear(1, 1)
    with tensorkeep.Run(folder, best="loss:min") as run:
        run.track(model=model)
        for step in run.steps(3):
            model.weight.data.fill_(1)
            run.log(step, loss=10 - step)
        for action in ending:
            if action == "swap":
                model.weight.data.fill_(3 - model.weight.item())
            elif action == "assign":
                model.load_state_dict({"weight": torch.full((1, 1), 2.0), "bias": model.bias.data}, assign=True)
            elif action == "rebuild":
                run.track(model=(model := torch.nn.Linear(1, 1)))
                model.weight.data.fill_(2)
            elif action == "save":
                run.save(3)
            else:
                run.log(3, loss=action)
    return [(c["model/weight"].item(), c.metrics.get("loss")) for c in run.checkpoints() if c.step == 3]


@pytest.mark.parametrize(
    ("ending", "scores"),
    [
        (["swap", 0.5, "save"], [(1, 7), (2, 0.5)]),
        (["swap", 9, "save"], [(1, 7), (2, 9)]),
        (["swap", "save", 0.5], [(1, 7), (2, 0.5)]),
        (["swap", "save"], [(1, 7), (2, None)]),
        ([6, "swap", 0.5, "save"], [(1, 6), (2, 0.5)]),
        (["assign", 0.5, "save"], [(1, 7), (2, 0.5)]),
        (["rebuild", 0.5, "save"], [(1, 7), (2, 0.5)]),
        (["swap", 0.5, "swap"], [(1, 0.5)]),
        ([0.5, "save"], [(1, 0.5), (1, 0.5)]),
    ],
)
def test_a_score_belongs_to_the_weights_that_earned_it(folder, ending, scores):
    assert finish(folder, ending) == scores


def test_a_best_score_of_weights_that_were_never_saved_goes_to_no_checkpoint(folder):
    with pytest.warns(tensorkeep.UsageWarning, match=r"Call save\(3\) after the score"):
        assert finish(folder, ["swap", 0.5]) == [(1, 7)]


# Losses


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), flip_bit])
@pytest.mark.parametrize(("number", "name"), [(2, "best"), (5, "latest")])
def test_a_name_never_moves_to_another_checkpoint_and_repair_brings_it_back(folder, harm, number, name):
    train(folder, 5)
    harm(folder / f"checkpoints/{number:08d}.json")
    for use in (lambda: getattr(tensorkeep.Run(folder), name), lambda: tensorkeep.load(f"{folder}@{name}")):
        with pytest.raises(tensorkeep.DamagedError):
            use()
    assert tensorkeep.repair(folder) == [f"{folder}/checkpoints/{number:08d}.json"]
    assert getattr(tensorkeep.Run(folder), name)["model/weight"] == number


def test_a_lost_newest_record_is_noticed_without_its_spare(folder):
    train(folder, 5, best=None)
    for path in [folder / "checkpoints/00000005.json", *folder.glob("data/*.spare")]:
        path.unlink()
    with pytest.raises(tensorkeep.DamagedError, match="#5 is missing"):
        train(folder, 6, best=None)


def test_a_run_that_lost_its_only_record_does_not_begin_anew(folder):
    train(folder, 5, best=None)
    (folder / "checkpoints/00000005.json").unlink()
    with pytest.raises(tensorkeep.DamagedError, match="tensorkeep repair"):
        train(folder, 6, best=None)
    cli("repair", folder)
    assert train(folder, 6, best=None).resumed_from.step == 5


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), flip_bit])
@pytest.mark.parametrize("pattern", ["notes/*.note", "checkpoints/*.spare"])
def test_a_pin_and_a_score_outlive_one_of_their_files(folder, harm, pattern):
    third = train(folder, 3).latest
    third.pin("paper")
    third.add_metrics({"loss": -1})
    for path in list(folder.glob(pattern)):
        harm(path)
    is_harmless = harm is not flip_bit and "spare" in pattern  # The next prune writes it again.
    cli("verify", folder, status=0 if is_harmless else 1)
    train(folder, 6)
    assert tensorkeep.Checkpoint(f"{folder}@paper") == tensorkeep.Checkpoint(f"{folder}@best") == third
    cli("repair", folder)
    cli("verify", folder)
    assert len(list(folder.glob("*/*.note*"))) == 4


def test_the_best_is_unknown_while_a_note_cannot_be_read(folder):
    train(folder, 3).latest.add_metrics({"loss": -1})
    for path in folder.glob("*/*.note*"):
        flip_bit(path)
    with pytest.raises(tensorkeep.DamagedError, match="best checkpoint .* is unknown"):
        tensorkeep.Checkpoint(f"{folder}@best")


def test_listings_mark_what_lacks_its_files(folder, tmp_path):
    run = train(folder, 3)
    train(tmp_path / "other", 1)
    largest_file(folder, 3).unlink()
    marks = [row["marks"] for row in cli("ls", folder, "--json", status=1)["checkpoints"]]
    assert marks == [row["marks"] for row in run.table()] == [["best"], ["latest", "missing files"]]
    assert "#3 is damaged: its files are missing" in cli("ls", tmp_path, status=1)


# Mirrors


@pytest.mark.parametrize("make", ["train", "cp"])
def test_a_mirror_removes_only_its_own_copies(folder, tmp_path, make):
    archive = tmp_path / "archive"
    train(archive if make == "train" else tmp_path / "first", 4, keep_last=None, mirror=tmp_path / "backup")
    if make == "cp":
        cli("cp", "--all", tmp_path / "first", archive)
    train(folder, 7, mirror=archive)
    assert (steps_of(folder), steps_of(archive)) == ([2, 7], [1, 2, 3, 4, 7])


@pytest.mark.parametrize("source", ["main@2", "mirror@2", "export.safetensors"])
def test_a_branch_may_not_take_its_parents_mirror(folder, tmp_path, source):
    train(tmp_path / "main", 4, mirror=(mirror := tmp_path / "mirror"))
    tensorkeep.export(tmp_path / "main", tmp_path / "export.safetensors")
    with pytest.raises(tensorkeep.ConflictError, match="a mirror of its own"):
        train(folder, 6, start_from=tmp_path / source, mirror=mirror)
    assert (steps_of(folder), steps_of(mirror)) == ([], [2, 4])


@pytest.mark.parametrize(("first", "second"), [("main@2", "main@4"), ("a.safetensors", "b.safetensors")])
def test_a_branch_may_not_take_its_siblings_mirror(folder, tmp_path, first, second):
    train(tmp_path / "main", 4)
    for name in ("a", "b"):
        tensorkeep.export(tmp_path / "main", tmp_path / f"{name}.safetensors")
    train(tmp_path / "sibling", 5, start_from=tmp_path / first, mirror=(mirror := tmp_path / "mirror"))
    with pytest.raises(tensorkeep.ConflictError, match="a mirror of its own"):
        train(folder, 6, start_from=tmp_path / second, mirror=mirror)


def test_a_copy_of_an_earlier_checkpoint_may_not_take_the_mirror(folder, tmp_path):
    train(tmp_path / "main", 4, mirror=(mirror := tmp_path / "mirror"))
    cli("cp", tmp_path / "main@2", folder)
    with pytest.raises(tensorkeep.ConflictError, match="as a branch is"):
        train(folder, 6, mirror=mirror)


def test_cp_leaves_a_mirror_alone_that_the_run_has_stopped_using(folder, tmp_path):
    train(folder, 3, mirror=(mirror := tmp_path / "mirror"))
    train(folder, 5)
    cli("cp", f"{folder}@2", folder)
    assert steps_of(mirror) == [2, 3]


@pytest.mark.parametrize("name", ["vgg16.pth", "embeddings_300.pt"])
def test_one_file_with_a_number_in_its_name_is_no_training(folder, name):
    folder.mkdir()
    torch.save(torch.nn.Linear(1, 1).state_dict(), folder / name)
    assert train(folder, 1).latest.step == 1


def test_a_branch_does_not_hide_another_tools_checkpoints(folder, tmp_path):
    folder.mkdir()
    for path in (folder / "ckpt_500.pt", tmp_path / "pretrained.pt"):
        torch.save({"model": torch.nn.Linear(1, 1).state_dict()}, path)
    with pytest.raises(tensorkeep.ConflictError, match="ckpt_500"):
        train(folder, 1, start_from=tmp_path / "pretrained.pt")


def test_a_branch_comes_back_from_its_own_mirror(folder, tmp_path):
    train(tmp_path / "main", 4)
    for total in (5, 6):
        shutil.rmtree(folder, ignore_errors=True)
        run = train(folder, total, start_from=tmp_path / "main", mirror=tmp_path / "mirror")
    assert run.resumed_from.step == 5


def test_a_rollback_by_cp_reaches_the_mirror_but_not_from_a_copy_of_the_folder(tmp_path, place):
    train(local := tmp_path / "local", 4, mirror=place)
    shutil.copytree(local, copy := tmp_path / "copy")
    assert "is not known here" in cli("cp", f"{copy}@2", copy) and tensorkeep.Checkpoint(place).step == 4
    cli("cp", f"{local}@2", local)
    shutil.rmtree(local)
    assert train(local, 3, mirror=place).resumed_from.step == 2 and 4 in steps_of(place)


def wait_for_mirror(run, step):
    while run.mirrored is None or run.mirrored.step < step:
        time.sleep(0.005)


def test_damage_in_a_mirror_heals(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tensorkeep.writing.borrow.ROUND", 3)
    with tensorkeep.Run(folder, mirror=(mirror := tmp_path / "mirror")) as run:
        for step in range(1, 7):
            run.save(step, state={"frozen": noise(2, 0), "step": step}, block=True)
            wait_for_mirror(run, step)
            if step == 2:
                flip_tensor(mirror, 1, "frozen")
    assert "has damage on its disk" in caplog.text and "6 checkpoints whole" in cli("verify", mirror)


def test_scores_given_on_the_mirror_reach_the_run(folder, tmp_path):
    with tensorkeep.Run(folder, mirror=tmp_path / "mirror", keep_last=1, best="loss:min", keep_unscored=2) as run:
        for step in range(1, 7):
            run.save(step, state={"x": step}, block=True)
            wait_for_mirror(run, step)
            run.mirrored.add_metrics({"loss": abs(step - 3)})
    assert tensorkeep.Run(folder).history() == {"loss": ([1, 2, 3, 4, 5, 6], [2, 1, 0, 1, 2, 3])}
    assert run.best.step == 3


def test_a_slow_mirror_leaves_no_file_behind(folder, url, proxy):
    proxy.fault = lambda method, path: time.sleep(0.05) if method == "PUT" else None
    with tensorkeep.Run(folder, mirror=url, keep_last=1) as run:
        for step in range(1, 9):
            run.save(step, state={"w": noise(0.1, step)}, block=True)
            time.sleep(0.02)
    assert {path.name[:8] for path in folder.glob("data/*")} == {"00000008"}
    assert cli("prune", url, "--json")["freed"] == 0 and steps_of(url) == [8]
