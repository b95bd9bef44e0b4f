"""What a save leaves out, or a resume could not put back, is said early and by name."""

import dataclasses
import threading
import warnings

import pytest
import torch
import torchmetrics
from support import assert_same, network, resumed, train_step
from torch import nn

import tensorkeep


class Owner:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass
class Transition:
    reward: float


def policy(seed):
    model = network(seed)
    model.optimizer, model.score = (
        torch.optim.Adam(model.parameters()),
        nn.ModuleDict({"mean": torchmetrics.MeanMetric()}),
    )
    model.forward = model[:4].forward
    model[0].noise = torch.Generator().manual_seed(seed)
    return model


def trained(model):
    train_step(model, model.optimizer)
    model.score.mean.update(3.0)
    return model


def warned_by_the_second_step(folder, parts, step):
    with warnings.catch_warnings(record=True) as caught, tensorkeep.Run(folder) as run:
        warnings.simplefilter("always")
        run.track(**parts)
        run.resume()
        for number in (1, 2):
            step()
            run.end_step(number)
    assert not run.checkpoints() and all(warning.category is tensorkeep.StateWarning for warning in caught)
    return "\n".join(str(warning.message) for warning in caught)


def test_the_first_step_names_all_that_a_module_holds_and_does_not_save(folder):
    model = policy(0)
    model.hidden, model.teacher = [nn.Linear(2, 2)], [network(1).requires_grad_(False)]
    parts = {"model": model, "other": torch.optim.SGD(model.hidden[0].parameters())}
    said = warned_by_the_second_step(folder, parts, lambda: trained(model))
    assert sorted(said.splitlines()[1:]) == [
        "  model.0.noise, a Generator",
        "  model.hidden.0, a Linear",
        "  model.optimizer, a Adam",
        "  model.score, a ModuleDict",
    ]


def test_nothing_is_said_of_what_is_saved_elsewhere_or_excluded(folder):
    model = policy(0)
    parts = {"model": model, "optimizer": model.optimizer, "score": model.score, "noise": model[0].noise}
    assert not warned_by_the_second_step(folder, parts, lambda: trained(model))
    parts = {"agent": tensorkeep.Attributes(Owner(policy=model), exclude=["policy.optimizer"])}
    assert not warned_by_the_second_step(folder, parts, lambda: trained(model))


class Sharp(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, momentum=0.9)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.detach().clone()
        self.inner.step()


@pytest.mark.parametrize("wrap", [tensorkeep.Attributes, lambda sharp: tensorkeep.Attributes(Owner(sharp=sharp))])
def test_an_optimizer_inside_an_optimizer_is_named_or_taken(folder, wrap):
    (model, sharp), (fresh, fresh_sharp) = ((net, Sharp(net.parameters())) for net in (network(0), network(1)))
    said = warned_by_the_second_step(folder, {"model": model, "sharp": sharp}, lambda: train_step(model, sharp))
    assert "sharp.inner, a SGD" in said
    resumed(folder, {"model": model, "sharp": wrap(sharp)}, {"model": fresh, "sharp": wrap(fresh_sharp)})
    assert_same(fresh_sharp.inner.state_dict(), sharp.inner.state_dict())
    assert_same(fresh_sharp.state_dict()["state"], sharp.state_dict()["state"])


class Team(tensorkeep.Bundle):
    def build(self, config):
        self.policies = [policy(config.seed)]


@pytest.mark.filterwarnings("error::tensorkeep.StateWarning", "ignore::tensorkeep.ConfigChanged")
@pytest.mark.parametrize("wrap", [lambda team: team, lambda team: tensorkeep.Attributes(Owner(all=team.policies))])
def test_attributes_and_bundles_take_what_a_module_holds(folder, wrap):
    saved, fresh = Team({"seed": 0}), Team({"seed": 1})
    model, restored = trained(saved.policies[0]), fresh.policies[0]
    resumed(folder, {"team": wrap(saved)}, {"team": wrap(fresh)})
    assert_same(restored.optimizer.state_dict(), model.optimizer.state_dict())
    assert restored.score.mean.compute() == 3 and restored[0].noise.initial_seed() == 0
    weights = next(iter(tensorkeep.load(folder)["team"].values()))[0]
    assert list(weights) == list(model.state_dict())


def test_a_checkpoint_without_them_resumes_with_a_warning(folder):
    model, fresh = trained(policy(0)), policy(1)
    before = {"agent": {"policy": model.state_dict()}, "mean": model.score.mean.state_dict()}
    now = {"agent": tensorkeep.Attributes(Owner(policy=fresh)), "mean": torchmetrics.MeanMetric()}
    with pytest.warns(tensorkeep.StateWarning) as caught:
        resumed(folder, before, now)
    said = " ".join(str(warning.message) for warning in caught)
    assert "agent was saved without policy.optimizer" in said and "mean was saved without the running state" in said
    assert_same(fresh.state_dict(), model.state_dict())


def test_the_first_step_names_all_that_cannot_be_stored_or_put_back(folder):
    agent = Owner(lock=threading.Lock(), inner=Owner(log=iter(())), replay=[], target=None, scale=None)

    def step():
        agent.replay.append(Transition(1.0))
        agent.target, agent.scale = network(0), Transition(2.0)

    said = warned_by_the_second_step(folder, {"agent": tensorkeep.Attributes(agent)}, step)
    for words in ("exclude=['lock']", "exclude=['inner.log']", "register(Transition)", "agent/target is a Sequential"):
        assert said.count(words) == 1, said


def test_a_helper_in_an_optimizer_resumes_once_it_is_registered(folder):
    class Projector:
        pass

    saved, fresh = (torch.optim.SGD([nn.Parameter(torch.ones(2))]) for _ in range(2))
    projector = saved.state[saved.param_groups[0]["params"][0]]["projector"] = Projector()
    projector.basis = torch.randn(2)
    with pytest.warns(tensorkeep.StateWarning, match="register.Projector"), pytest.raises(tensorkeep.MismatchError):
        resumed(folder, {"optimizer": saved}, {"optimizer": fresh})
    tensorkeep.register(Projector)
    tensorkeep.load_into(fresh, folder)
    restored = fresh.state_dict()["state"][0]["projector"]
    assert type(restored) is Projector and torch.equal(restored.basis, projector.basis)


def test_a_plain_part_that_nobody_tracks_is_named(folder):
    run = resumed(folder, {"model": network(0), "exploration": {"epsilon": 0.1}}, {"model": network(1)})
    with pytest.warns(tensorkeep.StateWarning, match="'exploration', which is not tracked"):
        run.save(2, block=True)


@pytest.mark.parametrize("as_saved", [lambda scheduler: scheduler, lambda scheduler: {"it": scheduler.state_dict()}])
def test_a_scheduler_that_takes_the_state_of_another_class_warns(file, as_saved):
    optimizer = torch.optim.SGD(network(0).parameters())
    tensorkeep.save(as_saved(torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)), file)
    with pytest.warns(tensorkeep.StateWarning, match="ExponentialLR"):
        tensorkeep.load_into(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), file)
