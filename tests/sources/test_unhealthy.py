"""An unhealthy checkpoint is never the best, and whatever reads it says so."""

import math
import warnings

import pytest
import torch
from support import cli, steps_of

import tensorkeep

AILMENT = "NaN or infinity in model/weight"


def save_run(folder, broken="model", since=3, **options):
    """The scores get better with each of four steps."""
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tensorkeep.HealthWarning)
        with tensorkeep.Run(folder, best="loss:min", **options) as run:
            run.track(model=model, optimizer=optimizer)
            for step in range(1, 5):
                if step == since:
                    (model.weight.data if broken == "model" else optimizer.state[model.weight]["exp_avg"])[0] = math.nan
                run.save(step, metrics={"loss": 1 / step})
    return run


def test_it_is_never_the_best(tmp_path, folder):
    run = save_run(folder, keep_last=1, keep_best=2)
    assert (run.best.step, tensorkeep.Checkpoint(f"{folder}@best").step, steps_of(folder)) == (2, 2, [1, 2, 4])
    cli("average", folder, "--best", 2, "-o", tmp_path / "mean.safetensors")
    assert tensorkeep.Checkpoint(tmp_path / "mean.safetensors").healthy
    assert save_run(tmp_path / "never", since=1).best is None
    with pytest.raises(tensorkeep.NotFoundError, match=f"no healthy one has a score.*step 1 has {AILMENT}"):
        tensorkeep.load(f"{tmp_path}/never@best")


READERS = {
    "load": lambda source, _: tensorkeep.load(source, only="model"),
    "part": lambda source, _: tensorkeep.Checkpoint(source)["model"],
    "load_into": lambda source, _: tensorkeep.load_into(torch.nn.Linear(2, 2), source),
    "export": lambda source, out: tensorkeep.export(source, out),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_reader_warns_only_if_its_part_is_unhealthy(tmp_path, folder, file, read):
    save_run(folder)
    save_run(tmp_path / "moments", broken="optimizer")
    with pytest.warns(tensorkeep.HealthWarning, match=f"@#4 is unhealthy: it has {AILMENT}"):
        read(folder, file)
    read(f"{folder}@2", file)
    read(tmp_path / "moments", file)


@pytest.mark.filterwarnings("ignore:All sources have NaN")
def test_so_do_those_of_the_whole(folder, file):
    run = save_run(folder)
    with pytest.warns(tensorkeep.HealthWarning, match=AILMENT) as caught:
        assert len(list(tensorkeep.follow(folder, latest_only=False, timeout=0))) == 4
    assert len(caught) == 2
    for read in (run.latest.verify, lambda: tensorkeep.average(run.checkpoints()[2:], file)):
        with pytest.warns(tensorkeep.HealthWarning, match=AILMENT):
            read()
    assert "healthy=False" in repr(run.latest) and "healthy" not in repr(run.best)


def test_the_commands_name_the_tensors(tmp_path):
    save_run(bad := tmp_path / "bad")
    save_run(tmp_path / "good", since=None)
    assert f"#3, has {AILMENT}" in cli("ls", bad) and "non-finite" in cli("ls", f"{bad}@4")
    assert AILMENT in cli("show", bad) and cli("show", f"{bad}@2", "--json")["unhealthy"] is None
    assert "4 checkpoints whole, 0 damaged, 2 unhealthy" in cli("verify", bad)
    assert cli("verify", bad, "--json")["unhealthy"] == {f"{bad}@#3": AILMENT, f"{bad}@#4": AILMENT}
    assert [row["unhealthy"] for row in cli("ls", tmp_path, "--json")["runs"]] == [AILMENT, None]
    assert cli("ls", tmp_path).count("non-finite") == 1
