import pytest
from support import MIB, assert_same, bytes_in, cli, flip_tensor, noise, steps_of

import tensorkeep


@pytest.fixture
def source(tmp_path):
    with tensorkeep.Run(tmp_path / "source", best="loss:min") as run:
        for step in (1, 2, 3):
            run.save(
                step,
                state={"frozen": noise(3, 0), "head": noise(1.5, step)},
                metrics={"loss": -step},
                pin="first" if step == 1 else None,
            )
    return tmp_path / "source"


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_all_there_and_back(source, place, tmp_path, options):
    assert cli("cp", source, place, "--all", "--json", *options)["copied"] == [1, 2, 3]
    assert cli("cp", source, place, "--all", "--json", *options) == {"copied": [], "already_there": [1, 2, 3]}
    cli("cp", place, tmp_path / "back", "--all")
    assert bytes_in(tmp_path / "back") < (6.9 if options else 7.6) * MIB
    for at in ("first", "2", "best"):
        assert_same(tensorkeep.load(f"{tmp_path}/back@{at}"), tensorkeep.load(f"{source}@{at}"))


def test_one_part_by_hard_link(source, folder):
    cli("cp", f"{source}@2", folder, "--part", "head")
    assert_same(tensorkeep.load(folder), {"head": noise(1.5, 2)})
    assert bytes_in(folder) < 1.6 * MIB and all(
        path.stat().st_nlink == 2 for path in folder.glob("data/*") if path.suffix != ".spare"
    )
    assert "0 damaged" in cli("verify", folder) and "'frozen', 'head'" in cli(
        "cp", source, folder, "--part", "x", status=1
    )


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_a_copy_within_a_run_is_a_rollback(source, options):
    cli("cp", f"{source}@2", source, *options)
    run = tensorkeep.Run(source)
    assert (run.resume(), steps_of(source), run.best.step) == (2, [1, 2, 3, 2], 2)


def test_all_but_the_damage_is_copied(source, place):
    flip_tensor(source, 2, "head")
    assert "head" in cli("cp", source, place, "--all", status=1) and steps_of(place) == [1, 3]


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_a_lower_step_abandons_the_targets_own_and_keeps_its_policy(source, folder, options):
    with tensorkeep.Run(folder, best="loss:max") as run:
        run.save(9, state={"x": 1}, metrics={"loss": 5})
    cli("cp", f"{source}@2", folder, *options)
    cli("cp", f"{source}@3", folder, *options)
    assert [row["marks"] for row in cli("ls", folder, "--json")["checkpoints"]] == [["abandoned"], ["best"], ["latest"]]


@pytest.mark.parametrize("options", [[], ["--compress"]])
@pytest.mark.filterwarnings("ignore:.*is not tracked now:tensorkeep.StateWarning")
def test_a_whole_run_keeps_its_rollbacks(source, folder, options):
    with tensorkeep.Run(source) as run:
        run.resume(at=1)
        run.save(4, state={"head": noise(1.5, 4)})
    cli("cp", source, folder, "--all", *options)
    marks = [[row["marks"] for row in cli("ls", run, "--json")["checkpoints"]] for run in (source, folder)]
    assert marks[0] == marks[1] == [["best", "pinned"], ["abandoned"], ["abandoned"], ["latest"]]


def test_mistaken_places(source, tmp_path):
    assert "tensorkeep export" in cli("cp", source, tmp_path / "best.pt", status=2)
    assert "one of the runs in it: 'source'" in cli("show", tmp_path, status=1)
    with tensorkeep.Run(tmp_path / "emptied") as run:
        run.save(1, state={"x": 1})
    run.latest.delete()
    assert "no part 'x'" in cli("cp", tmp_path / "emptied", tmp_path / "to", "--all", "--part", "x", status=1)
