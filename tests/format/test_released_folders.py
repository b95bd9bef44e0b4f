"""Folders and files that the first release stored still resume, and still end as an unbroken run does."""

import json
import pickle
import shutil

import pytest
import torch
from fixtures import trainings
from fixtures.write_format_1 import FOLDER, values
from fixtures.write_ranks import FIXTURES, LAYOUTS
from support import assert_same, cli, steps_of
from support.layouts import Layout
from support.ranks import on_ranks

import tensorkeep


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "stored")


@pytest.fixture
def unbroken(tmp_path):
    return trainings.plain_loop(tmp_path / "unbroken", 10)[1].state_dict()


@pytest.mark.parametrize("disk_is_lost", [False, True])
def test_a_run_and_its_mirror_in_the_middle_of_an_epoch(stored, unbroken, disk_is_lost):
    assert tensorkeep.load(stored / "mirrored")["data"]["batches"] == 4
    if disk_is_lost:
        shutil.rmtree(stored / "mirrored")
    run, net = trainings.plain_loop(stored / "mirrored", 10, mirror=stored / "mirror")
    assert run.resumed_from.step == 4
    assert_same(net.state_dict(), unbroken)
    # To another folder, the copies of that version may as well be an archive's.
    assert (steps_of(stored / "mirrored"), steps_of(stored / "mirror")) == (
        [2, 10],
        [2, 4, 10] if disk_is_lost else [2, 10],
    )


def test_a_run_that_shares_a_base_which_is_gone(stored, unbroken):
    assert list((stored / "based").glob("data/*-b000.safetensors"))
    shutil.rmtree(stored / "mirrored")
    run, net = trainings.plain_loop(stored / "based", 10, base=stored / "mirrored")
    assert run.resumed_from.step == 4 and not cli("verify", stored / "based", "--json")["damage"]
    assert_same(net.state_dict(), unbroken)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_frameworks_folder(stored, tmp_path, framework):
    train = getattr(trainings, f"with_{framework}")
    resumed, unbroken = train(stored / framework, 10), train(tmp_path / "unbroken", 10)
    assert (resumed.calls, unbroken.calls) == (6, 10)
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_a_users_own_pickle_of_our_values():
    loaded = pickle.loads((FOLDER / "values.pickle").read_bytes())
    expected = trainings.pickled_values()
    assert loaded.pop("report").loaded == expected.pop("report").loaded  # It lacks the fields that were added since.
    assert_same(loaded, expected)


def test_our_own_classes_are_stored_under_the_same_names(file):
    tensorkeep.save({}, file, config=trainings.own_classes())
    assert tensorkeep.Checkpoint(file).config == tensorkeep.Checkpoint(FOLDER / "classes.safetensors").config


@pytest.mark.filterwarnings("ignore:.*quantiz.*")
def test_the_same_values_are_stored_as_the_same_bytes(file, monkeypatch):
    released = FOLDER / "values.safetensors"
    moment = cli("show", released, "--json")["time"]
    monkeypatch.setattr("time.time", lambda: moment)
    tensorkeep.save(values(), file, config={"lr": 0.5}, metrics={"loss": 0.25})
    (index, data), (released_index, released_data) = map(index_and_data, (file, released))
    assert data == released_data and extends(index, released_index)


def index_and_data(path):
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    return json.loads(header["__metadata__"]["tensorkeep.index"]), path.read_bytes()[8 + length :]


def extends(new, old):
    """Equal, except that a node may have gained fields at its end."""
    if isinstance(old, dict):
        return all(extends(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(extends, new, old))
    return new == old


def test_a_loaders_position_is_stored_under_the_same_names(tmp_path):
    trainings.plain_loop(tmp_path / "run", 4)
    assert_same(tensorkeep.load(tmp_path / "run"), tensorkeep.load(FOLDER / "mirrored"))


def go_on_from_stored_ranks(rank, folder):
    for fixture, names in LAYOUTS.items():
        for name in names:
            if name == "fsdp" and torch.__version__ < "2.8":
                continue  # On gloo, that torch sums the ranks' gradients. The fixture's torch averaged them.
            resumed = Layout(name, 1).train(f"{folder}/{fixture}/{name.replace(' ', '-')}", 4)
            unbroken = Layout(name, 0).train(f"{folder}/unbroken/{fixture}/{name}", 4)
            torch.testing.assert_close(resumed.state(), unbroken.state())  # Other processors round otherwise.


def test_what_two_ranks_stored_resumes(tmp_path):
    for fixture in LAYOUTS:
        shutil.copytree(FIXTURES / fixture, tmp_path / fixture)
    on_ranks(2, go_on_from_stored_ranks, tmp_path)
    assert len(tensorkeep.load(FIXTURES / "union/stages")["model"]) == 8
    with pytest.warns(tensorkeep.StateWarning, match="only rank 0's are read:\n  model\n"):
        assert len(tensorkeep.load(FIXTURES / "format-1/ranks/stages")["model"]) == 4
