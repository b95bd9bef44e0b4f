import csv
import math

import pytest
import torch
from support import bytes_in, cli, flip_bit, flip_tensor, noise, steps_of

import tensorkeep


@pytest.fixture
def trained(folder):
    with tensorkeep.Run(folder, best="accuracy:max", config={"lr": 0.1}) as run:
        for step, accuracy in enumerate([0.2, 0.9, 0.5, 0.4], 1):
            run.log(step, {"=loss $x^$": 1 / step}, accuracy=accuracy)
            run.save(step, state={"w": noise(1.5, step), "frozen": noise(2, 0)})
    return folder


def listed(run, *options):
    return {row["step"]: row["marks"] for row in cli("ls", run, "--json", *options)["checkpoints"]}


def test_pin_rm_and_ls(trained):
    cli("pin", f"{trained}@1", "first")
    assert "Unpin it first" in cli("rm", f"{trained}@3", f"{trained}@first", status=1)
    cli("rm", f"{trained}@3")
    assert listed(trained) == {1: ["pinned"], 2: ["best"], 4: ["latest"]}
    assert list(listed(trained, "--all", "--sort", "accuracy").items())[:2] == [(2, ["best"]), (3, ["removed"])]
    cli("unpin", f"{trained}@first")
    assert listed(trained)[1] == []


@pytest.mark.filterwarnings("ignore:.*is not tracked now:tensorkeep.StateWarning")
def test_the_newest_may_be_removed_and_its_space_returns_after_the_next_save(trained):
    assert "after the next save" in cli("rm", f"{trained}@latest")
    with tensorkeep.Run(trained) as run:
        run.save(run.resume() + 1, state={"w": 1})
    assert steps_of(trained) == [1, 2, 3, 4] and not list(trained.glob("data/00000004*"))


def test_an_unreadable_record_can_be_removed(trained):
    flip_bit(trained / "checkpoints/00000002.json")
    assert "#2 is damaged" in cli("ls", trained, status=1)
    cli("rm", f"{trained}@#2")
    assert list(listed(trained)) == [1, 3, 4] and not list(trained.glob("data/00000002*"))


def test_prune_gives_reasons_and_the_bytes_really_freed(trained):
    before = bytes_in(trained)
    rehearsed = cli("prune", trained, "--keep-last", 1, "--dry-run", "--json")
    reasons = [[], ["best accuracy"], [], ["newest that can be resumed", "last 1"]]
    assert [row["reasons"] for row in rehearsed["checkpoints"]] == reasons and bytes_in(trained) == before
    assert "Nothing is removed" in cli("prune", trained)
    assert (
        cli("prune", trained, "--keep-last", 1, "--json")["freed"] == rehearsed["freed"] == before - bytes_in(trained)
    )
    assert steps_of(trained) == [2, 4] and "0 damaged" in cli("verify", trained)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("ls {} --sort acc", 2, "'accuracy'"),
        ("plot {} -m acc", 2, "'accuracy'"),
        ("plot {} -o a.gif", 2, ".csv"),
        ("show {}@7", 1, "steps: 1, 2, 3, 4"),
        ("show {}@paper", 1, "pins: none"),
        ("pin {}@1 best", 2, "cannot name a pin"),
        ("rm {}", 2, "Say which"),
        ("prune {} --keep-last 0 --keep-best 0", 2, "keep nothing"),
    ],
)
def test_bad_input_gets_the_choices(trained, arguments, status, message):
    assert message in cli(*arguments.format(trained).split(), status=status)


def test_show_has_config_and_provenance(trained):
    shown = cli("show", trained, "--json")
    assert shown["config"] == {"lr": 0.1} and shown["provenance"]["continues"]["step"] == 3
    assert "versions.torch" in cli("show", trained)


def test_diff(tmp_path):
    same, nan = torch.tensor([1.0, -math.inf]), torch.ones(2, 3)
    nan[1, 2] = math.nan
    common = {
        "same": same,
        "grown": torch.ones(2),
        "scaled": noise(9, 0),
        "nan": torch.ones(2, 3),
        "half": torch.ones(2),
        "n": 1,
    }
    changes = {
        "grown": torch.ones(3),
        "scaled": 1.5 * noise(9, 0),
        "nan": nan,
        "half": torch.ones(2).bfloat16(),
        "n": 2,
    }
    tensorkeep.save(common | {"old": same}, a := tmp_path / "a", config={"lr": 1})
    tensorkeep.save(common | changes | {"new": same}, b := tmp_path / "b", config={"lr": 2})
    assert cli("diff", a, b, "--json", status=1) == {
        "config": {"lr": ["1", "2"]},
        "provenance": {},
        "code": {},
        "optimizers": [],
        "values": {"n": ["1", "2"]},
        "added": ["new"],
        "removed": ["old"],
        "reshaped": {"grown": [[2], [3]]},
        "cast": {"half": ["float32", "bfloat16"]},
        "changed": {"scaled": pytest.approx(0.5), "nan": "nan"},
        "unchanged": 2,
        "not_finite": {
            "same": [masked := {"count": 2, "nan": 0, "infinite": 1}, masked],
            "nan": [{"count": 6, "nan": 0, "infinite": 0}, {"count": 6, "nan": 1, "infinite": 0}],
            "old": [masked, None],
            "new": [None, masked],
        },
        "first_nan": {str(b): {"tensor": "nan", "index": [1, 2]}},
    }
    assert "1 NaN of 6" in cli("diff", a, b, status=1) and "0 tensors changed" in cli("diff", a, a)


def test_diff_does_not_read_equal_tensors(trained):
    flip_tensor(trained, 1, "frozen")
    assert list(cli("diff", f"{trained}@1", f"{trained}@2", "--json", status=1)["changed"]) == ["w"]


def test_plot(trained, tmp_path):
    assert cli("plot", trained, "-m", "accuracy").count("●") == 3 + 1
    for name, signature in (("a.png", b"PNG"), ("a.svg", b"<svg"), ("a.csv", b"step")):
        cli("plot", trained, "-o", tmp_path / name)
        assert signature in (tmp_path / name).read_bytes()
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert len(rows) == 9 and rows[2] == [str(trained), "'=loss $x^$", "2", "0.5", "1"]


def test_diff_of_keys_that_print_alike_and_of_nans(folder):
    nan = torch.tensor([float("nan"), 1.0])
    with pytest.warns(tensorkeep.HealthWarning, match="norm/held"), tensorkeep.Run(folder) as run:
        run.save(1, state={"x": {1: torch.ones(2), "1": torch.ones(2)}})
        run.save(2, state={"x": {1: torch.zeros(2), "1": torch.ones(2)}, "norm": _holding(nan)})
        run.save(3, state={"norm": _holding(nan * 2)})
    found = cli("diff", f"{folder}@1", f"{folder}@2", "--json", status=1)
    assert (found["changed"], found["unchanged"]) == ({"x/1": 1.0}, 1)
    assert list(found["first_nan"].values()) == [{"tensor": "norm/held", "index": [0]}]
    assert cli("diff", f"{folder}@2", f"{folder}@3", "--json", status=1)["changed"] == {"norm/held": 1.0}


def _holding(buffer):
    module = torch.nn.Module()
    module.register_buffer("held", buffer)
    return module
