import collections
import types
import warnings

import pytest
import torch
from support import assert_same, resumed

import tensorkeep


class Pair(tensorkeep.Bundle):
    def build(self, config):
        self.encoder, self.heads = torch.nn.Linear(config.sizes.width, 2), [torch.nn.Dropout(config.dropout)]
        self.temperature, self.fixed = torch.nn.Parameter(torch.rand(())), torch.rand(2)
        self.optimizer = torch.optim.Adam([*self.encoder.parameters(), self.temperature])
        self.label = f"dropout {config.dropout}"


CONFIG = {"sizes": {"width": 3, "unused": 1}, "dropout": 0.1}


@pytest.fixture
def trained():
    pair = Pair(CONFIG)
    (pair.encoder(torch.ones(3)).sum() * pair.temperature).backward()
    pair.optimizer.step()
    return pair


def assert_alike(got, expected):
    for name in ("encoder", "optimizer"):
        assert_same(getattr(got, name).state_dict(), getattr(expected, name).state_dict())
    assert_same([got.temperature, got.fixed], [expected.temperature, expected.fixed])


def test_from_a_file_or_a_run(trained, file, folder):
    tensorkeep.save(trained, file)
    assert tensorkeep.Checkpoint(file).config == CONFIG
    assert list(tensorkeep.load(file)) == ["encoder", "heads", "temperature", "fixed", "optimizer"]
    assert_alike(Pair.from_checkpoint(file), trained)
    resumed(folder, {"pair": trained, "other": [1]}, {"pair": (fresh := Pair(CONFIG))})
    assert_alike(fresh, trained)
    assert_alike(Pair.from_checkpoint(folder), trained)


def test_an_overriding_config(trained, file):
    trained.save(file)
    rebuilt = Pair.from_checkpoint(file, config={"dropout": 0.5, "sizes": {"unused": 2}})
    assert (rebuilt.label, rebuilt.config.sizes) == ("dropout 0.5", {"width": 3, "unused": 2})
    assert_alike(rebuilt, trained)


def test_some_members(trained, file):
    trained.save(file, only=["encoder"])
    with pytest.raises(tensorkeep.MismatchError, match=r"only=\['encoder'\]"):
        Pair.from_checkpoint(file)
    assert_same(Pair.from_checkpoint(file, only="encoder").encoder.state_dict(), trained.encoder.state_dict())


def test_a_resume_with_another_config_warns(trained, folder):
    with pytest.warns(tensorkeep.ConfigChanged, match="dropout: saved 0.1, now 0.3"):
        resumed(folder, {"pair": trained}, {"pair": Pair(CONFIG | {"dropout": 0.3})})


def test_to_train_and_eval(trained):
    assert trained.eval() is trained and not trained.heads[0].training
    assert trained.train() is trained and trained.heads[0].training
    assert trained.to("meta") is trained and trained.fixed.is_meta
    for parameter in (trained.encoder.weight, trained.temperature):
        state = trained.optimizer.state[parameter]
        assert parameter.is_meta and state["exp_avg"].is_meta and state["step"].is_cpu


class Average:
    def __init__(self, owner):
        self.owner, self.network, self.decay, self.updates = owner, torch.nn.Linear(2, 2), torch.rand(()), 0


class Nested(tensorkeep.Bundle):
    def build(self, config):
        self.average, self.wrapped = Average(self), tensorkeep.Attributes(Average(None))
        self.nets, self.pool = types.SimpleNamespace(critic=torch.nn.Linear(2, 2)), collections.deque([torch.rand(2)])
        self.data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(3)))

    def tensors(self):
        modules = [self.average.network, self.wrapped.obj.network, self.nets.critic]
        return [*(module.weight for module in modules), self.average.decay, self.wrapped.obj.decay, *self.pool]


def test_networks_inside_helper_objects_are_members(file):
    saved = Nested()
    saved.average.updates = 3
    saved.save(file)
    assert list(saved.members()) == ["average", "wrapped", "nets", "pool"]
    rebuilt = Nested.from_checkpoint(file)
    assert_same(rebuilt.tensors(), saved.tensors())
    assert rebuilt.average.updates == 3 and not rebuilt.eval().wrapped.obj.network.training
    assert all(tensor.is_meta for tensor in rebuilt.to("meta").tensors())


def test_building_from_a_setting_that_was_not_stored_warns(file):
    Pair(CONFIG | {"hub": {"token": "abc"}, "table": torch.ones(5000)}).save(file)
    with pytest.warns(UserWarning, match="'hub.token', 'table'.*config="):
        Pair.from_checkpoint(file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Pair.from_checkpoint(file, config={"hub": {"token": "abc"}, "table": None})


def test_its_plain_attributes_too(folder):
    pair, fresh = (Pair(CONFIG | {"api_key": "hunter2"}) for _ in range(2))
    pair.label = "changed"
    resumed(folder, {"pair": tensorkeep.Attributes(pair)}, {"pair": tensorkeep.Attributes(fresh)})
    assert (fresh.label, fresh.config.api_key) == ("changed", "hunter2")
    assert not any(b"hunter2" in path.read_bytes() for path in folder.glob("*/*"))
    assert Pair.from_checkpoint(folder, config={"api_key": ""}).label == "changed"
