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
