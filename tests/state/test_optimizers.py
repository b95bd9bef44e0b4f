import inspect

import pytest
import torch
from support import assert_same, resumed
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import tensorkeep

OPTIMIZERS = [cls for cls in vars(optim).values() if inspect.isclass(cls) and issubclass(cls, optim.Optimizer)]
OPTIMIZERS.remove(optim.Optimizer)


class WarmUp:
    """As people write them: it holds another scheduler, a lambda and a bound method."""

    def __init__(self, optimizer):
        self.optimizer, self.after, self.count = optimizer, schedulers.ExponentialLR(optimizer, 0.5), 0
        self.ramp, self.finish = lambda count: 0.01 * count, self.after.step

    def step(self):
        self.count += 1
        if self.count < 2:
            self.optimizer.param_groups[0]["lr"] = self.ramp(self.count)
        else:
            self.finish()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def pair(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=2), schedulers.ExponentialLR(optimizer, 0.7)]


SCHEDULERS = {
    schedulers.LambdaLR: lambda o: [lambda n: 0.9**n],
    schedulers.MultiplicativeLR: lambda o: [lambda n: 0.9],
    schedulers.StepLR: lambda o: [2],
    schedulers.MultiStepLR: lambda o: [[2, 5]],
    schedulers.ConstantLR: lambda o: [],
    schedulers.LinearLR: lambda o: [],
    schedulers.ExponentialLR: lambda o: [0.9],
    schedulers.PolynomialLR: lambda o: [],
    schedulers.CosineAnnealingLR: lambda o: [8],
    schedulers.CosineAnnealingWarmRestarts: lambda o: [2, 2],
    schedulers.CyclicLR: lambda o: [0.01, 0.1, 2],
    schedulers.OneCycleLR: lambda o: [0.1, 10],
    schedulers.ReduceLROnPlateau: lambda o: ["min", 0.5, 1],
    schedulers.SequentialLR: lambda o: [pair(o), [2]],
    schedulers.ChainedScheduler: None,
    optim.swa_utils.SWALR: lambda o: [0.01],
    WarmUp: lambda o: [],
}


def test_every_scheduler_of_torch_is_tried():
    assert {getattr(schedulers, name) for name in schedulers.__all__} - set(SCHEDULERS) == {schedulers.LRScheduler}


def build(seed, optimizer_class, scheduler_class=None):
    torch.manual_seed(seed)
    model = nn.Embedding(5, 3, sparse=optimizer_class is optim.SparseAdam)
    model.unused = nn.Embedding(2, 2)
    parts = {
        "optimizer": optimizer_class(
            model.parameters(), lr=0.1, **({"momentum": 0.9} if optimizer_class is optim.SGD else {})
        )
    }
    if scheduler_class is schedulers.ChainedScheduler:
        parts["scheduler"] = scheduler_class(pair(parts["optimizer"]))
    elif scheduler_class:
        parts["scheduler"] = scheduler_class(parts["optimizer"], *SCHEDULERS[scheduler_class](parts["optimizer"]))
    return parts | {"model": model}


def train(parts, steps):
    def loss():
        parts["optimizer"].zero_grad()
        value = (parts["model"](torch.tensor([0, 2, 2])) - 1).pow(4).sum()
        value.backward()
        return value.detach()

    for _ in range(steps):
        parts["optimizer"].step(loss)
        if scheduler := parts.get("scheduler"):
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize(
    "classes", [(cls,) for cls in OPTIMIZERS] + [(optim.SGD, cls) for cls in SCHEDULERS], ids=lambda c: c[-1].__name__
)
def test_training_goes_on_as_if_unbroken(folder, classes, before):
    saved, fresh = build(0, *classes), build(1, *classes)
    train(saved, before)
    resumed(folder, saved, fresh)
    for parts in (saved, fresh):
        train(parts, 4)
    for name in ("model", "optimizer"):
        assert_same(fresh[name].state_dict(), saved[name].state_dict())


def layers(*names):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    return {"model": model, "optimizer": optim.Adam(model.parameters())}


def step_once(parts):
    for parameter in parts["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    parts["optimizer"].step()
    return parts


def test_state_follows_parameter_names(folder):
    saved, fresh = step_once(layers("a", "b")), layers("b", "a")
    resumed(folder, saved, fresh)
    for name, parameter in fresh["model"].named_parameters():
        assert_same(fresh["optimizer"].state[parameter], saved["optimizer"].state[saved["model"].get_parameter(name)])
    assert_same(tensorkeep.load(folder)["optimizer"], saved["optimizer"].state_dict())


def test_state_for_other_parameters_is_refused(folder):
    saved, fresh = step_once(layers("a", "b")), layers("a", "b")
    saved["optimizer"], fresh["optimizer"] = (
        optim.Adam(saved["model"].a.parameters()),
        optim.Adam(fresh["model"].b.parameters()),
    )
    with pytest.raises(tensorkeep.MismatchError, match="model/b.weight is live, not saved"):
        resumed(folder, saved, fresh)


def test_another_optimizer_is_refused(folder):
    fresh = layers("a")
    fresh["optimizer"] = optim.SGD(fresh["model"].parameters())
    with pytest.raises(tensorkeep.MismatchError, match="saved Adam, live SGD"):
        resumed(folder, step_once(layers("a")), fresh)


def test_fp32_moments_of_bf16_parameters_stay_fp32(folder):
    saved, fresh = step_once(layers("a")), layers("a")
    for parts in (saved, fresh):
        parts["model"].bfloat16()
    resumed(folder, saved, fresh)
    assert_same(fresh["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert fresh["optimizer"].state[fresh["model"].a.weight]["exp_avg"].dtype == torch.float32


def test_used_objects_lose_their_stale_gradients_and_half_used_scaler(folder):
    saved, used = (
        step_once(layers("a")) | {"scaler": torch.amp.GradScaler("cpu", init_scale=scale)} for scale in (8.0, 2.0)
    )
    used["scaler"].scale(used["model"].a.weight.sum()).backward()
    used["scaler"].unscale_(used["optimizer"])
    resumed(folder, saved, used)
    assert not used["model"].a.weight.grad.any() and used["scaler"].get_scale() == 8
    assert_same(used["optimizer"].state_dict(), saved["optimizer"].state_dict())
    used["scaler"].scale(used["model"].a.weight.sum()).backward()
    used["scaler"].unscale_(used["optimizer"])  # raises if the scaler remembers the first


def test_an_edited_learning_rate_is_announced(folder):
    saved, fresh = layers("a"), layers("a")
    fresh["optimizer"] = optim.Adam(fresh["model"].parameters(), lr=0.5)
    with pytest.warns(tensorkeep.ConfigChanged, match=r"optimizer: lr: saved 0.001, now 0.5"):
        resumed(folder, saved, fresh)
    assert fresh["optimizer"].param_groups[0]["lr"] == 0.5
