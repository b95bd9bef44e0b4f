"""Every tensor of another tool's file is in the result, or a warning names it and no export replaces the file."""

import json
import pickle
import re
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, cli, needs_torchscript, network
from support.other_tools import exported, frozen, npy, quantized_network, saved, scripted
from torch import nn
from torch.ao import quantization

import tensorkeep
from tensorkeep.errors import StateWarning

pytestmark = pytest.mark.filterwarnings("ignore", "error::tensorkeep.errors.StateWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.pt"


def dynamically_quantized(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 5), nn.Linear(5, 3, bias=False))
    settings = {
        "0": quantization.float_qparams_weight_only_qconfig,
        "1": quantization.default_dynamic_qconfig,
        "2": quantization.float16_dynamic_qconfig,
    }
    return quantization.quantize_dynamic(model, settings)


@pytest.mark.parametrize("dumps", [saved, pytest.param(scripted, marks=needs_torchscript)])
@pytest.mark.parametrize(
    ("make", "inputs"), [(quantized_network, torch.randn(3, 2, 2, 2)), (dynamically_quantized, torch.arange(8))]
)
def test_a_quantized_module_gives_a_state_dict_that_restores_it(path, folder, dumps, make, inputs):
    model, other = make(0), make(1)
    path.write_bytes(dumps(model))
    state = tensorkeep.load(path)
    assert list(state) == list(model.state_dict())
    other.load_state_dict(state)
    assert_same(other(inputs), model(inputs))
    cli("import", path, folder)
    assert tensorkeep.Checkpoint(folder).parts == ["model"]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_quantized_recurrent_layer_gives_what_its_state_dict_would(path, tmp_path, layer):
    model = quantization.quantize_dynamic(nn.Sequential(layer(3, 4)))
    torch.save(model, path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert tensorkeep.Checkpoint(path).tensors() == tensorkeep.Checkpoint(tmp_path / "state.pt").tensors() != {}


@needs_torchscript
@pytest.mark.parametrize("lite", [False, True])
def test_a_frozen_module_gives_its_constants(path, lite):
    model = quantization.quantize_dynamic(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 5)).eval(), {nn.Linear})
    module = torch.jit.freeze(torch.jit.script(model))
    (module._save_for_lite_interpreter if lite else module.save)(str(path))
    expected = {
        "CONSTANTS.c0": model[0].weight.detach(),
        "CONSTANTS.c1.0": model[1].weight(),
        "CONSTANTS.c1.1": model[1].bias().detach(),
    }
    assert_same(dict(tensorkeep.load(path)), expected)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mask = nn.Linear(2, 2), torch.ones(2)

    def forward(self, inputs):
        return self.layer(inputs) * self.mask


def traced(model):
    return torch.jit.trace(model, torch.ones(2)).save_to_buffer()


@pytest.mark.parametrize(
    ("dumps", "name"),
    [
        (saved, "0.mask"),
        (lambda model: saved({"net": model}, _use_new_zipfile_serialization=False), "net.0.mask"),
        (pickle.dumps, "0.mask"),
        (lambda model: exported(model, torch.ones(2)), "0.mask"),
        pytest.param(scripted, "0.mask", marks=needs_torchscript),
        pytest.param(traced, "constants.pkl", marks=needs_torchscript),
    ],
)
def test_a_tensor_outside_the_state_dict_is_named_and_keeps_its_file(path, tmp_path, folder, dumps, name):
    content = dumps(nn.Sequential(Masked()))
    path.write_bytes(content)
    (link := tmp_path / "link.pt").symlink_to(path)
    omission = rf"8 B of the 32 B of tensor data in \S*theirs.pt \('{name}'\)"
    with pytest.warns(StateWarning, match=omission):
        tensorkeep.load(path)
    with pytest.warns(StateWarning, match=omission):
        tensorkeep.export(path, tmp_path / "other.pt")
    for out in (path, link):
        with pytest.raises(tensorkeep.ConflictError, match=omission):
            tensorkeep.export(path, out)
    assert path.read_bytes() == content
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert re.search(f"(?s)warning: .*{omission}", cli("import", path, folder))
        assert name in cli("import", path, folder, "--json")["not_carried"][0]


@pytest.mark.parametrize("dumps", [pickle.dumps, npy])
def test_a_second_value_in_one_file_is_not_passed_over_in_silence(path, dumps):
    path.write_bytes(dumps(np.ones(2)) + dumps(np.zeros(2)))
    with pytest.warns(StateWarning, match="what follows the first"):
        assert_same(tensorkeep.load(path), np.ones(2))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1GB"}])
def test_a_shard_with_more_than_its_index_lists_is_not_replaced(tmp_path, options):
    safetensors.torch.save_file({"a": torch.ones(1), "b": torch.ones(1)}, tmp_path / "1.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "1.safetensors"}}))
    with pytest.raises(tensorkeep.ConflictError, match="'b'"):
        tensorkeep.export(tmp_path, tmp_path, **options)
    assert (tmp_path / "1.safetensors").exists()


@needs_torchscript
@pytest.mark.parametrize("content", [lambda: frozen(network(0)), lambda: scripted(quantized_network(0))])
def test_a_frozen_or_quantized_program_is_not_replaced_by_its_tensors(path, content):
    path.write_bytes(content())
    with pytest.raises(tensorkeep.ConflictError, match="lose the code"):
        tensorkeep.export(path, path)
    assert isinstance(torch.jit.load(path), torch.jit.ScriptModule)


def test_a_slice_of_a_larger_storage_leaves_nothing_out(path):
    torch.save({"words": torch.arange(16.0)[:13], "model": nn.LSTM(2, 2)}, path)
    tensorkeep.export(path, path)
    assert_same(torch.load(path)["words"], torch.arange(13.0))
