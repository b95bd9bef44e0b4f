"""`rename` as a function, in `load_into` and `export`."""

import pytest
import torch
from support import assert_same, network
from torch import nn

import tensorkeep


def norm_first(key):
    return f"0{key[1:]}" if key.startswith("1.") else None


@pytest.fixture
def model(file):
    model = network(0)
    model(torch.randn(6, 4))
    tensorkeep.save(model, file)
    return model


class Insistent(nn.Sequential):
    def load_state_dict(self, state):
        return super().load_state_dict(state)


@pytest.mark.parametrize("kind", [nn.Sequential, Insistent])
def test_keys_are_renamed_and_dropped(model, file, kind):
    target = kind(nn.BatchNorm1d(8))
    report = tensorkeep.load_into(target, file, rename=norm_first)
    assert_same(target[0].state_dict(), model[1].state_dict())
    assert report.skipped == ["3.weight", "3.bias"] and report.renamed["1.bias"] == "0.bias"


def test_the_function_sees_each_key_once_and_without_wrappers(model):
    wrapped, seen = {f"module._orig_mod.{key}": value for key, value in model.state_dict().items()}, []
    tensorkeep.load_into(network(1), wrapped, rename=lambda key: seen.append(key) or key, skip="3")
    assert seen == list(model.state_dict())


def test_a_dropped_key_that_the_target_has_is_missing(model, file):
    with pytest.raises(tensorkeep.MismatchError, match=r"3\.bias   live, not saved"):
        tensorkeep.load_into(network(1), file, rename=lambda key: None if key == "3.bias" else key)


def test_export_moves_the_versions_of_submodules_too(model, file, tmp_path):
    for name in ("out.safetensors", "out.pt"):
        tensorkeep.export(file, tmp_path / name, rename=norm_first)
        target = nn.Sequential(nn.BatchNorm1d(8))
        target.load_state_dict(tensorkeep.load(tmp_path / name))
        assert_same(target[0].state_dict(), model[1].state_dict())
    assert torch.load(tmp_path / "out.pt")._metadata["0"] == {"version": 2}


@pytest.mark.parametrize(
    ("rename", "error", "message"),
    [
        (lambda key: key.startswith("0."), TypeError, "rename gave True for the key '0.weight'"),
        ("0.", TypeError, "must be a dict"),
        (lambda key: "same", tensorkeep.MismatchError, "same"),
        (lambda key: None, tensorkeep.MismatchError, "rename"),
    ],
)
def test_a_bad_function_is_refused(model, file, tmp_path, rename, error, message):
    with pytest.raises(error, match=message):
        tensorkeep.load_into(network(1), file, rename=rename, strict=False)
    with pytest.raises(error, match=message):
        tensorkeep.export(file, tmp_path / "out.safetensors", rename=rename)
    assert not (tmp_path / "out.safetensors").exists()
