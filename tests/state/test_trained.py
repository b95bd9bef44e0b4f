"""Whatever an optimizer trains resumes, and what will not is said while it trains."""

import random

import pytest
import torch
from support import assert_same, bytes_in, noise
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import tensorkeep

STEPS = 12
OPTIMIZERS = [
    lambda groups: optim.SGD(groups, 0.05),
    lambda groups: optim.SGD(groups, 0.05, momentum=0.9),
    lambda groups: optim.AdamW(groups, 0.05),
    lambda groups: optim.Adam(groups, 0.05, fused=True),
    lambda groups: optim.Adagrad(groups, 0.05),
]


def train(folder, seed, stop):
    """The seed chooses the ingredients. Returns all that was trained."""
    choose = random.Random(seed)
    accumulation, zeroes_first, to_none = choose.choice([1, 1, 3, 4]), choose.random() < 0.5, choose.random() < 0.5
    thaw_at, freeze_at, cut_at = (choose.randrange(1, 2 * STEPS) for _ in range(3))
    adds_group, is_wrapped, has_schedule = (choose.random() < 0.5 for _ in range(3))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Dropout(0.2), nn.Linear(4, 4), nn.Linear(4, 1))
    temperature = nn.Parameter(torch.ones(1))
    trained = [*model[2:].parameters()] if adds_group else [*model.parameters()]
    optimizer = choose.choice(OPTIMIZERS)([{"params": trained}, {"params": [temperature], "lr": 0.01}])
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    rows = torch.utils.data.DataLoader(torch.randn(10, 3), batch_size=2, shuffle=True)
    data = tensorkeep.ResumableLoader(rows)
    with tensorkeep.Run(folder, save_every=choose.choice([None, 1, 5])) as run:
        run.track(model=tensorkeep.Trainable(model) if is_wrapped else model, optimizer=optimizer, data=data)
        run.track(scheduler=scheduler)
        for step in run.steps(stop):
            if step == thaw_at:
                model[0].requires_grad_(True)
                if adds_group:
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})
            if step == freeze_at:
                model[2].requires_grad_(False)
                model[2].zero_grad()
            if step == cut_at:
                optimizer.param_groups[0]["lr"] /= 3
            if zeroes_first and (step - 1) % accumulation == 0:
                optimizer.zero_grad(to_none)
            (model(next(data)) * temperature - 1).square().mean().backward()
            if step % accumulation == 0:
                optimizer.step()
                if has_schedule:
                    scheduler.step()
                if not zeroes_first:
                    optimizer.zero_grad(to_none)
    return model.state_dict(), temperature.detach(), [group["lr"] for group in optimizer.param_groups]


@pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
@pytest.mark.parametrize("seed", range(40))
def test_a_training_that_is_stopped_at_random_equals_its_unbroken_twin(tmp_path, seed):
    for stop in sorted(random.Random(-seed).sample(range(1, STEPS), 3)):
        train(tmp_path / "broken", seed, stop)
    assert_same(train(tmp_path / "broken", seed, STEPS), train(tmp_path / "whole", seed, STEPS))


@pytest.mark.parametrize("make", OPTIMIZERS[:1] + OPTIMIZERS[2:4])
def test_gradients_that_are_left_over_cost_no_bytes(tmp_path, make):
    for keeps_gradients in (False, True):
        weight = nn.Parameter(noise(1, 0))
        with tensorkeep.Run(tmp_path / str(keeps_gradients), save_every=1) as run:
            run.track(weight=weight, optimizer=(optimizer := make([weight])))
            for _ in run.steps(3):
                optimizer.zero_grad()
                weight.square().sum().backward()
                optimizer.step()
                if not keeps_gradients:
                    optimizer.zero_grad()
            run.save(3)
    assert bytes_in(tmp_path / "True") < bytes_in(tmp_path / "False") + 10_000


def loop(run, model, optimizer, total, change=lambda step: None):
    for step in run.steps(total):
        change(step)
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def tracked_run(folder, make=OPTIMIZERS[0], **options):
    run, model = tensorkeep.Run(folder, **options), nn.Sequential(nn.Linear(2, 2))
    run.track(model=model, optimizer=(optimizer := make(model.parameters())))
    return run, model, optimizer


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda model: prune.l1_unstructured(model[0], "weight", 0.5), "0.weight_mask"),
        (lambda model: model[0].register_buffer("average", torch.ones(2)), "0.average"),
    ],
)
def test_structure_that_appears_later_is_announced(folder, change, key):
    run, model, optimizer = tracked_run(folder, save_every=2)
    with run, pytest.warns(tensorkeep.StateWarning, match=f"(?s)fresh model would fail.*model/{key}") as caught:
        loop(run, model, optimizer, 8, lambda step: step == 3 and change(model))
    assert len(caught) == 1


def test_objects_that_nothing_trains_any_more_are_announced(folder):
    run, model, optimizer = tracked_run(folder)
    loop(run, model, optimizer, 6)
    model = nn.Linear(2, 2)
    with run, pytest.warns(tensorkeep.StateWarning, match="trained nothing in this loop"):
        loop(run, model, optim.SGD(model.parameters(), 0.1), 14)


def test_an_optimizer_that_is_not_torchs_is_announced(folder):
    run, model, optimizer = tracked_run(folder)
    model.optimizer = type("Adam", (type("BaseOptimizer", (), {}),), {})()
    with run, pytest.warns(tensorkeep.StateWarning, match="(?s)not torch's.*model.optimizer"):
        loop(run, model, optimizer, 1)


def test_a_schedule_free_best_is_announced(folder):
    import schedulefree

    run, model, optimizer = tracked_run(folder, schedulefree.AdamWScheduleFree, best="loss:min")
    optimizer.train()
    with run, pytest.warns(tensorkeep.StateWarning, match="other weights than those that you score"):
        loop(run, model, optimizer, 1)
