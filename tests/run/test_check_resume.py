import os
import time

import pytest
import torch
from support import network, train_step
from torch.utils.data import DataLoader

import tensorkeep


class Average:
    def __init__(self):
        self.updates, self.weight = 0, torch.zeros(8, 4)

    def update(self, weight):
        self.updates += 1
        self.weight += (weight.detach() - self.weight) / self.updates


def trainer(*, exclude=(), seed=lambda: 0):
    def train(location):
        model, average = network(seed()), Average()
        optimizer = torch.optim.Adam(model.parameters())
        data = tensorkeep.ResumableLoader(DataLoader(range(3), shuffle=True))
        with tensorkeep.Run(location) as run:
            run.track(model=model, optimizer=optimizer, data=data, ema=tensorkeep.Attributes(average, exclude=exclude))
            for step in run.steps(1000):
                run.log(step, loss=train_step(model, optimizer), sample=next(data), clock=time.time())
                average.update(model[0].weight)

    return train


def test_an_exact_script_passes():
    assert tensorkeep.check_resume(trainer()) is None


def test_a_forgotten_counter_is_found():
    with pytest.raises(tensorkeep.MismatchError, match=r"interrupted.*after step 4, in:\n  ema/weight\n"):
        tensorkeep.check_resume(trainer(exclude=["updates"]))


def test_nondeterminism_is_not_blamed_on_the_resume():
    with pytest.raises(
        tensorkeep.MismatchError, match=r"Two unbroken runs first differ after step 1, in:\n  model/0.weight"
    ):
        tensorkeep.check_resume(trainer(seed=lambda: int.from_bytes(os.urandom(4), "big")))


def test_a_check_that_saw_nothing_does_not_pass():
    with pytest.raises(tensorkeep.CheckpointError, match="nothing to interrupt"):
        tensorkeep.check_resume(lambda location: None)
