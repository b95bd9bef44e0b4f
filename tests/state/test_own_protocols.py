"""If `state_dict` and `load_state_dict` take an object through a file, so does a run."""

import threading
import warnings

import pytest
import torch
from support import assert_same, network, resumed, train_step
from torch import nn

import tensorkeep


class Growing(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, 2))

    def load_state_dict(self, state):
        self.table.data = torch.empty(state["table"].shape)
        super().load_state_dict(state)


class GrowingByCount(nn.Module):
    """It cannot be copied, and needs a stored value to know its size."""

    def __init__(self, rows):
        super().__init__()
        self.lock, self.layers = threading.Lock(), nn.ModuleList(nn.Linear(2, 2) for _ in range(rows))
        self.register_buffer("count", torch.tensor(rows))

    def load_state_dict(self, state, strict=True):
        while len(self.layers) < int(state["count"]):
            self.layers.append(nn.Linear(2, 2))
        return super().load_state_dict(state, strict)


class GrowingInside(nn.Sequential):
    def __init__(self, rows):
        super().__init__(nn.Linear(2, 2), nn.Module())
        self[1].register_buffer("seen", torch.randn(rows))
        self[1].register_load_state_dict_pre_hook(self.resize)

    @staticmethod
    def resize(module, state, prefix, *_):
        module.seen = torch.tensor(state[f"{prefix}seen"].tolist())


class Resetting(nn.Linear):
    def __init__(self, _):
        super().__init__(2, 2)

    def load_state_dict(self, state, strict=True):
        self.reset_parameters()
        return super().load_state_dict(state, strict)


class Listed(nn.Linear):
    def __init__(self, _):
        super().__init__(2, 2)

    def state_dict(self):
        return [self.weight.detach(), self.bias.detach()]

    def load_state_dict(self, state):
        self.weight.data, self.bias.data = state


class Unlisting(nn.Linear):
    def __init__(self, _):
        super().__init__(2, 2)

    def named_parameters(self, recurse=True):
        return super().named_parameters(recurse=recurse)


@pytest.mark.parametrize("cls", [Growing, GrowingByCount, GrowingInside, Resetting, Listed, Unlisting])
def test_a_module_loads_in_its_own_way(folder, cls):
    saved, fresh = cls(3), cls(1)
    resumed(folder, {"model": saved}, {"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("cls", [Growing, Unlisting])
def test_the_optimizer_follows_such_a_module(folder, cls):
    saved, fresh = ({"model": (model := cls(rows)), "adam": torch.optim.Adam(model.parameters())} for rows in (3, 1))
    sum(parameter.sum() for parameter in saved["model"].parameters()).backward()
    saved["adam"].step()
    resumed(folder, saved, fresh)
    assert_same(fresh["adam"].state_dict(), saved["adam"].state_dict())


def test_an_override_that_does_not_help_changes_nothing(file):
    class Passing(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    tensorkeep.save(Passing(2, 3), file)
    with pytest.raises(tensorkeep.MismatchError, match="nothing was changed"):
        tensorkeep.load_into(Passing(3, 3), file)
    before = (live := Passing(3, 3)).weight.clone()
    tensorkeep.load_into(live, file, skip="weight")
    assert torch.equal(live.weight, before) and torch.equal(live.bias, tensorkeep.load(file)["bias"])


def test_a_key_that_the_module_refuses_is_not_called_loaded(file):
    import bitsandbytes

    saved, other = (bitsandbytes.nn.Linear4bit(64, 64).to("cpu") for _ in range(2))
    tensorkeep.save(saved, file)
    assert not tensorkeep.load_into(saved, file).unexpected
    with pytest.raises(tensorkeep.MismatchError, match="weight.quant_state"):
        tensorkeep.load_into(other, file)


def test_a_refused_key_is_reported_without_strict(file):
    def scaled(scale):
        layer = nn.Linear(2, 2)
        layer.register_state_dict_post_hook(lambda _, state, *rest: state.update(scale=torch.tensor(scale)))
        return layer

    tensorkeep.save(scaled(2.0), file)
    with pytest.raises(tensorkeep.MismatchError, match=r"does not take(.|\n)*scale(.|\n)*partly filled"):
        tensorkeep.load_into(scaled(1.0), file)
    report = tensorkeep.load_into(scaled(1.0), file, strict=False)
    assert (report.loaded, report.unexpected) == (["weight", "bias"], ["scale"])


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, size, stride):
        return Scaled(tensors["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            if Scaled.copies_scale:
                args[0].scale = args[1].scale
            return args[0]
        return Scaled(function(args[0].codes, *args[1:], **kwargs or {}), args[0].scale)


def holding(seed, scale):
    module = nn.Module()
    module.register_buffer("weight", Scaled(torch.full((3,), seed, dtype=torch.int8), scale))
    return module


def test_a_tensor_subclass_needs_no_registration(folder, file):
    Scaled.copies_scale = True
    for scale in (0.5, 2.0):
        fresh = {"module": holding(2, scale), "plain": {"weight": None}}
        resumed(folder / str(scale), {"module": holding(1, 0.5), "plain": {"weight": holding(3, 0.5).weight}}, fresh)
        for tensor, code in ((fresh["module"].weight, 1), (fresh["plain"]["weight"], 3)):
            assert (type(tensor), tensor.codes.tolist(), tensor.scale) == (Scaled, [code] * 3, 0.5)
    tensorkeep.save(holding(1, 0.5), file)
    assert tensorkeep.load(file)["weight"].codes.tolist() == [1] * 3
    Scaled.copies_scale = False
    with pytest.raises(tensorkeep.MismatchError, match="its own values differ"):
        tensorkeep.load_into(holding(2, 2.0), file)


def test_quantized_weights_load_without_their_metadata():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saved, live = (torch.ao.quantization.quantize_dynamic(network(seed).eval(), {nn.Linear}) for seed in (0, 1))
        tensorkeep.load_into(live, dict(saved.state_dict()))
    assert torch.equal(live(torch.ones(2, 4)), saved(torch.ones(2, 4)))


class Wrapper(torch.optim.Optimizer):
    """It shares the groups of the optimizer inside it, and forgets them in a load."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper])
def test_what_a_script_holds_of_an_optimizer_stays_in_use(folder, wrap):
    def build(seed, rate):
        model = network(seed)
        inner = torch.optim.Adam(model.parameters(), lr=torch.tensor(rate))
        train_step(model, inner)
        return {"model": model, "optimizer": wrap(inner)}, inner

    (saved, _), (fresh, inner) = build(0, 0.25), build(1, 0.5)
    weight, groups = fresh["model"][0].weight, inner.param_groups
    held = groups, groups[0], groups[0]["lr"], inner.state, inner.state[weight]["exp_avg"], weight.grad
    resumed(folder, saved, fresh)
    for optimizer in (inner, fresh["optimizer"]):
        groups = optimizer.param_groups
        now = groups, groups[0], groups[0]["lr"], optimizer.state, optimizer.state[weight]["exp_avg"], weight.grad
        assert list(map(id, now)) == list(map(id, held))
    assert groups[0]["lr"] == 0.25 and not weight.grad.any()
    assert_same(inner.state_dict(), saved["optimizer"].state_dict())


@pytest.mark.parametrize(("saved", "live"), [(torch.device("cuda:1"), torch.device("cpu")), ("cuda", "cpu")])
def test_the_live_device_stays(folder, saved, live):
    fresh = {"device": live, "label": "cpu"}
    resumed(folder, {"args": {"device": saved, "label": "cuda"}}, {"args": fresh})
    assert fresh == {"device": live, "label": "cuda"}


@pytest.mark.parametrize(("saved", "live"), [("_orig_mod.", ""), ("", "module._orig_mod.")])
def test_a_dict_keeps_its_spelling_of_parameter_names(folder, saved, live):
    fresh = {f"{live}head.weight": torch.zeros(2)}
    resumed(folder, {"average": {f"{saved}head.weight": torch.ones(2)}}, {"average": fresh})
    assert_same(fresh, {f"{live}head.weight": torch.ones(2)})


def test_a_dict_that_is_keyed_by_parameters_gets_the_live_ones(folder):
    saved, fresh, average = network(0), network(1), {}
    resumed(folder, {"average": {saved[0].bias: 3}, "model": saved}, {"average": average, "model": fresh})
    assert average[fresh[0].bias] == 3


def test_a_matrix_lies_in_memory_as_it_did(folder):
    fresh = {"made late": None, "replaced": torch.zeros(3, 3)}
    resumed(folder, {"bases": {key: torch.randn(3, 3).mT for key in fresh}}, {"bases": fresh})
    assert [matrix.stride() for matrix in fresh.values()] == [(1, 3), (1, 3)]
