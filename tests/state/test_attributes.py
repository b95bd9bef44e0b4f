import collections
import threading

import numpy as np
import pytest
import torch
from support import assert_same, network, resumed, train_step

import tensorkeep
from tensorkeep import Attributes


class Normalizer:
    def __init__(self, owner):
        self.owner, self.mean, self.count, self.rng = owner, np.zeros(4), 0, None

    def __call__(self, state):
        self.mean += state
        self.count, self.rng = self.count + 1, np.random.default_rng(self.count)


class Agent:
    def __init__(self, seed):
        self.policy_net, self.target_net = network(seed), network(seed + 10)
        self.optimizer = torch.optim.Adam(self.policy_net.parameters())
        self.epsilon, self.sizes, self.memory = 1.0, (np.int64(4), None), collections.deque(maxlen=1_000_000)
        self.normalizer, self.activation, self.hooks = Normalizer(self), torch.relu, [lambda: seed]


def test_an_agent_with_a_million_transitions_is_restored_in_place(folder):
    saved, fresh = Agent(0), Agent(1)
    train_step(saved.policy_net, saved.optimizer)
    saved.normalizer(np.ones(4))
    states = list(np.random.rand(1_000_001, 4).astype("f4"))
    saved.memory.extend((states[n], n % 2, 0.5, states[n + 1], n % 50 == 0) for n in range(1_000_000))
    saved.epsilon, saved.added_later = 0.1, "yes"
    before = dict(vars(fresh))
    resumed(folder, {"agent": Attributes(saved)}, {"agent": Attributes(fresh)})
    assert all(getattr(fresh, name) is before[name] for name in ("policy_net", "optimizer", "memory", "normalizer"))
    assert (fresh.epsilon, fresh.added_later, fresh.hooks[0](), fresh.normalizer.owner) == (0.1, "yes", 1, fresh)
    assert (fresh.normalizer.count, fresh.normalizer.mean.sum(), fresh.normalizer.rng.random()) == (
        1,
        4,
        saved.normalizer.rng.random(),
    )
    for name in ("policy_net", "target_net", "optimizer"):
        assert_same(getattr(fresh, name).state_dict(), getattr(saved, name).state_dict())
    assert_same(list(fresh.memory)[::9999], list(saved.memory)[::9999])
    assert len(fresh.memory) == 1_000_000


def test_what_cannot_be_stored_names_the_exclude_that_fixes_it(folder):
    saved, fresh = Agent(0), Agent(1)
    saved.normalizer.locks, saved.epsilon = [threading.Lock()], 0.5
    with pytest.raises(
        tensorkeep.UnsupportedValueError, match=r"agent/normalizer/locks/0.*exclude=\['normalizer.locks'\]"
    ):
        resumed(folder, {"agent": Attributes(saved)}, {})
    resumed(folder, {"agent": Attributes(saved, exclude=["normalizer.locks"])}, {"agent": Attributes(fresh)})
    assert fresh.epsilon == 0.5


def test_only(file):
    tensorkeep.save(Attributes(Agent(0), only=["epsilon", "normalizer.count"]), file)
    assert tensorkeep.load(file) == {"epsilon": 1.0, "normalizer": {"count": 0}}
    with pytest.raises(tensorkeep.UnsupportedValueError, match="'epsilom'.*'epsilon'"):
        tensorkeep.save(Attributes(Agent(0), only=["epsilom"]), file)


def test_a_modules_plain_attributes(folder):
    saved, fresh = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    saved(torch.randn(3, 2))
    saved.weight.data += 1
    saved.momentum = 0.5
    resumed(folder, {"norm": Attributes(saved)}, {"norm": Attributes(fresh)})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert fresh.momentum == 0.5


def test_an_attribute_that_the_checkpoint_lacks_is_announced(folder):
    fresh = Agent(1)
    fresh.new = 3
    with pytest.warns(UserWarning, match=r"saved without \['new'\]"):
        resumed(folder, {"agent": Attributes(Agent(0))}, {"agent": Attributes(fresh)})
