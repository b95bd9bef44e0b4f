import math
import statistics
import sys
from pathlib import Path

import pytest
import torch
from support import cli, flip_bit
from support.ranks import on_ranks

import tensorkeep

PNG = b"\x89PNG"


def train(location, losses, start=1, best="loss:min", **config):
    """Each checkpoint's weight is its loss."""
    with tensorkeep.Run(location, best=best, config=config or None) as run:
        for step, loss in enumerate(losses, start):
            weight = torch.tensor([[loss if math.isfinite(loss) else 0.0]])
            run.save(step, state={"model": {"weight": weight}}, metrics={"loss": loss})


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("sweep/trial-10", [4.0, 1.0, 2.0], lr=0.1, width=8)
    train("sweep/trial-2", [5.0, 3.0], lr=0.2, width=8)
    return tensorkeep.Sweep(Path("sweep"))


def test_the_runs_and_their_table(sweep):
    assert sweep.runs == ["sweep/trial-2", "sweep/trial-10"]
    first, second = sweep.table(sort="loss")
    expected = {"run": "sweep/trial-10", "step": 3, "best_step": 2, "source": "sweep/trial-10@#2", "loss": 1, "lr": 0.1}
    assert first.items() >= expected.items() and "width" not in first and second["loss"] == 3
    train("sweep/new", [0.5])
    assert sweep.best.source == "sweep/new@#1" and len(sweep.runs) == 3


def test_the_best_of_a_folder_is_a_source(place, tmp_path):
    train(f"{place}/a", [3.0, 2.0])
    train(f"{place}/deep/b", [math.nan, 1.0, 4.0])
    train(f"{place}/tie", [1.0])
    source = f"{place}@best"
    assert tensorkeep.Checkpoint(source) == tensorkeep.Sweep(place).best == tensorkeep.Checkpoint(f"{place}/deep/b@2")
    assert tensorkeep.load(source)["model"]["weight"].item() == 1
    model = torch.nn.Linear(1, 1, bias=False)
    with tensorkeep.Run(tmp_path / "branch") as run:
        run.track(model=model)
        assert run.resume(start_from=source) == 2 and model.weight.item() == 1


def branch_as_the_best_moves(rank, folder):
    """The ranks see sweeps with different winners, as if a trial had ended between their looks."""
    model = torch.nn.Linear(1, 1, bias=False)
    with tensorkeep.Run(f"{folder}/branch") as run:
        run.track(model=model)
        run.resume(start_from=f"{folder}/seen-by-{rank}@best")
    assert model.weight.item() == 1


def test_all_ranks_branch_from_the_same_run(tmp_path):
    train(tmp_path / "seen-by-0/a", [1.0])
    train(tmp_path / "seen-by-1/b", [0.5])
    on_ranks(2, branch_as_the_best_moves, tmp_path)


@pytest.mark.filterwarnings("ignore:.*never given")
@pytest.mark.parametrize("other", ["loss:max", "accuracy:max"])
def test_runs_that_rank_in_different_ways_have_no_best(sweep, other):
    train("sweep/other", [9.0], best=other)
    with pytest.raises(tensorkeep.CheckpointError, match=f"different ways(.|\n)*{other}, as sweep/other does"):
        sweep.best  # noqa: B018
    assert len(sweep.table()) == 3 and "sweep/other" in str(sweep)


def test_a_run_without_a_rule_competes_by_that_of_the_others(sweep):
    train("sweep/plain", [0.5, 7.0], best=None)
    assert sweep.best.source == "sweep/plain@#1"


def test_damage_that_may_hide_the_best_raises_and_the_table_warns(sweep):
    flip_bit("sweep/trial-10/checkpoints/00000002.json")
    with pytest.raises(tensorkeep.DamagedError, match="sweep/trial-10 is unknown"):
        tensorkeep.load("sweep@best")
    with pytest.warns(tensorkeep.FallbackWarning, match="sweep/trial-10: #2 is damaged"):
        assert [row["loss"] for row in sweep.table()] == [3, 2]


def test_folders_without_runs_or_scores(tmp_path):
    empty = tensorkeep.Sweep(tmp_path)
    assert (empty.runs, empty.best, empty.table()) == ([], None, []) and "no runs" in str(empty)
    train(tmp_path / "sweep/a", [1.0], best=None)
    assert empty.best is None
    with pytest.raises(tensorkeep.NotFoundError, match=r"Run\(best=...\). Its metrics: 'loss'"):
        tensorkeep.load(f"{tmp_path}/sweep@best")
    with pytest.raises(tensorkeep.NotFoundError, match="Did you mean '.*sweep'"):
        tensorkeep.Sweep(tmp_path / "swep").best  # noqa: B018


def test_another_tools_best_is_not_hidden_by_its_import(tmp_path):
    for name in ("model.pth.tar", "model_best.pth.tar"):
        torch.save({"state_dict": {"w": torch.ones(1)}, "epoch": 1 + (name == "model.pth.tar")}, tmp_path / name)
    train(tmp_path / "imported", [1.0])
    assert tensorkeep.Checkpoint(f"{tmp_path}@best").pins == ["imported-best"]


@pytest.mark.filterwarnings("ignore::tensorkeep.ConfigChanged")
def test_a_score_stands_beside_the_settings_that_earned_it(sweep):
    train("sweep/trial-10", [6.0], start=4, lr=0.9, width=8)
    train("sweep/unranked", [0.1], best=None, lr=0.3)
    with tensorkeep.Run("sweep/unranked", config={"lr": 0.4}) as run:
        run.save(2, state={"model": 1}, metrics={"speed": 2})
    rows = {row["run"]: row for row in sweep.table()}
    assert [rows["sweep/trial-10"][key] for key in ("step", "loss", "lr")] == [4, 1, 0.1]
    assert rows["sweep/unranked"]["lr"] == 0.4 and "loss" not in rows["sweep/unranked"]


def test_means_over_the_seed(tmp_path):
    losses = {0.1: [3.0, 4.0, 8.0], 0.2: [1.0, 2.0], 0.3: [1.0, math.nan], 0.4: [9.0]}
    for lr, by_seed in losses.items():
        for seed, loss in enumerate(by_seed):
            folder = tmp_path / f"{lr}-{seed}"
            train(folder, [loss], lr=lr, seed=seed, logs=folder / "logs")
    train(tmp_path / "without-a-config", [20.0])
    rows = tensorkeep.Sweep(tmp_path).table(mean_over="seed", sort="loss")
    assert [(row.get("lr"), row["loss count"]) for row in rows] == [(0.2, 2), (0.1, 3), (0.4, 1), (None, 1), (0.3, 2)]
    assert (rows[1]["loss"], rows[1]["loss std"]) == (5, pytest.approx(statistics.stdev(losses[0.1])))
    assert rows[2]["loss std"] is None and math.isnan(rows[4]["loss"]) and "seed" not in rows[0]


def test_names_that_collide_keep_their_own_columns(tmp_path):
    train(tmp_path / "a", [1.0], loss="l1", step=10)
    train(tmp_path / "b", [2.0], loss="l2", step=20)
    row = tensorkeep.Sweep(tmp_path).table()[1]
    assert [row[key] for key in ("step", "setting step", "loss", "setting loss")] == [1, 20, 2, "l2"]


def test_a_notebook_shows_the_table_of_ls_with_the_best_first(sweep):
    train("sweep/z", [9.0], lr="<b>")
    html = sweep._repr_html_()
    assert html.index("trial-10") < html.index("trial-2") and "<td>&lt;b&gt;</td>" in html
    assert str(sweep).splitlines()[1].split() == cli("ls", "sweep").splitlines()[0].split()


def lines_in(figure):
    (axes,) = figure.axes
    return [line.get_ydata().tolist() for line in axes.lines if line.get_linestyle() == "-"]


def test_the_figure_of_a_sweep(sweep):
    figure = sweep.plot("loss", log=True)
    assert lines_in(figure) == [[5, 3], [4, 1, 2]] and figure.axes[0].get_yscale() == "log"
    assert figure._repr_png_().startswith(PNG)
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        sweep.plot("los")


def test_the_figure_of_a_run_has_what_is_not_saved_yet(folder):
    with tensorkeep.Run(folder, best="loss:min") as run:
        with pytest.raises(tensorkeep.NotFoundError, match="Nothing is logged"):
            run.plot()
        run.save(1, state={"x": 1}, metrics={"loss": 2.0})
        run.log(2, loss=3.0)
        figure = run.plot()
    assert lines_in(figure) == [[2, 3]] and "best loss 2 at step 1" in figure.legends[0].texts[0].get_text()


def test_without_matplotlib_the_extra_is_named(sweep, monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorkeep.viewing.figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(tensorkeep.CheckpointError, match="needs matplotlib. Install tensorkeep's `plot` extra"):
        sweep.plot()
