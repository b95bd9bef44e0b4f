"""What a `Run` and a `Checkpoint` show of themselves."""

import shutil
import threading
import time
from xml.etree import ElementTree

import pytest
import torch
from support import assert_same, flip_bit, network

import tensorkeep
from tensorkeep import Checkpoint, Run
from tensorkeep.storage.local import LocalFolder


@pytest.fixture
def run(folder):
    with Run(folder, best="loss:min", save_every=1, config={"lr": 0.25}) as run:
        run.track(model=network(0))
        assert run.last_step == 0
        for step in run.steps(3):
            assert run.last_step == step - 1
            run.log(step, loss=abs(step - 2), time=7)
    return run


def texts(shown):
    return list(ElementTree.fromstring(shown._repr_html_()).itertext())


def test_the_table_and_the_last_step(run, folder):
    run.best.pin("paper")
    rows = Run(folder).table()
    assert [(row["step"], row["loss"], row["marks"]) for row in rows] == [
        (1, 1, []),
        (2, 0, ["best"]),
        (3, 1, ["latest"]),
    ]
    assert rows[1]["pins"] == ["paper"] and Checkpoint(rows[1]["source"]) == run.best
    assert rows[0]["metric time"] == 7 and abs(rows[0]["time"].timestamp() - time.time()) < 600
    again = Run(folder)
    again.track(model=network(1))
    assert again.resume(at=2) == again.last_step == 2 and run.last_step == 3


def test_a_run_is_a_source(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    relative, model = Run(folder.name), network(1)
    monkeypatch.chdir(folder)
    tensorkeep.load_into(model, relative)
    assert_same(model.state_dict(), network(0).state_dict())
    assert_same(tensorkeep.load(relative)["model"], model.state_dict())
    assert Checkpoint(relative) == run.latest
    with pytest.raises(tensorkeep.NotFoundError, match="new does not exist"):
        tensorkeep.load(Run(tmp_path / "new"))


def test_what_is_printed(run, folder):
    lines = str(run).splitlines()
    assert lines[0] == repr(run) == f"Run('{folder}', last_step=3)"
    assert lines[3].startswith("#2") and lines[3].endswith("best") and "best" in texts(run)
    assert "step=2, metrics={'loss': 0, 'time': 7}, parts=['model']" in repr(run.best)
    assert {"model", "loss", "lr", "0.25"} <= set(texts(run.best))


def test_a_long_run_loses_its_middle(folder):
    with Run(folder) as run:
        for step in range(1, 24):
            run.save(step, state={"x": step})
    assert {"#10", "(3 more)", "#14", "#23"} <= set(texts(run)) and "#11" not in texts(run)


def test_users_text_stays_text(tmp_path):
    name = "<img src=x onerror='f()'>&$x$"
    with Run(tmp_path / name, config={name: name}, best=f"{name}:min") as run:
        run.save(1, state={name: torch.ones(1)}, metrics={name: 1, "\x1b[2J\n": 2})
    torch.save({name: torch.ones(1)}, tmp_path / "old.pt")
    for shown in (run, run.latest, Checkpoint(tmp_path / "old.pt")):
        assert name in texts(shown) and "<img" not in shown._repr_html_()
        assert "\x1b" not in str(shown)


def test_a_missing_or_damaged_run_says_so(run, folder):
    first, second, _ = run.checkpoints()
    first.delete()
    assert "has been removed" in texts(first)[-1] and "step=1" in repr(first)
    flip_bit(folder / "checkpoints/00000003.json")
    assert "#3 is damaged" in str(run) and "#2" in texts(run)
    shutil.rmtree(folder)
    assert "It has no checkpoints." in texts(run) and run.table() == [] and not folder.exists()
    assert "cannot be read" in texts(second)[-1]
    folder.write_text("a file")
    assert len(str(run).splitlines()) == 2


def test_a_disk_that_hangs_does_not_hang_the_notebook(run, monkeypatch):
    checkpoint, released = run.latest, threading.Event()
    monkeypatch.setattr("tensorkeep.sources.display.PATIENCE", 0.05)
    for method in ("names", "size"):
        monkeypatch.setattr(LocalFolder, method, lambda *_: released.wait(30) and [])
    try:
        assert "within 0.05 s" in str(run) and "within 0.05 s" in texts(checkpoint)[-1]
    finally:
        released.set()


def test_a_run_in_a_store_that_stops_answering(url, proxy, monkeypatch):
    with Run(url) as run:
        run.save(1, state={"x": torch.ones(1)})
    checkpoint = run.latest
    assert "#1" in texts(run) and "x" in texts(checkpoint) and tensorkeep.load(run)["x"] == 1
    monkeypatch.setattr("tensorkeep.sources.display.PATIENCE", 0.2)
    released, answered = threading.Event(), []
    proxy.fault = lambda method, path: answered.append(released.wait(30)) or "503"
    try:
        assert "be read" in str(run) and "be read" in texts(checkpoint)[-1]
        assert not answered
    finally:
        released.set()
