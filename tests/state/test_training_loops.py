"""Loops that accumulate, thaw and add parameters in less usual ways resume exactly, also in the same process."""

import functools
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from support import assert_same, bytes_in
from support.ranks import on_ranks
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import tensorkeep


def layers():
    return nn.ModuleList(nn.Linear(3, 3) for _ in range(6))


def backward(layer, factor=1):
    (layer(torch.randn(4, 3)) * factor).square().mean().backward()


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


# Each of these returns the parts and a step.


def experts_take_turns():
    optimizer = optim.Adam((model := layers()).parameters(), 0.1)

    def step(number):
        backward(model[1 + number % 2])
        if number % 3 == 0:
            update(optimizer)

    return {"model": model, "optimizer": optimizer}, step


def update_comes_first():
    optimizer = optim.Adam((model := layers()).parameters(), 0.1)
    return {"model": model, "optimizer": optimizer}, lambda _: (update(optimizer), backward(model[0]))


def weights_are_clamped():
    optimizer = optim.SGD((model := layers()).parameters(), 0.1)

    def step(number):
        backward(model[0])
        if number % 4 == 0:
            update(optimizer)
        for weight in model.parameters():
            weight.detach().clamp_(-0.5, 0.5)

    return {"model": model, "optimizer": optimizer}, step


def lazy_layer():
    optimizer = optim.Adam((model := nn.LazyLinear(3)).parameters(), 0.1)
    return {"model": model, "optimizer": optimizer}, lambda _: (backward(model), update(optimizer))


def another_layer_takes_over():
    (model := layers())[0].requires_grad_(False)
    optimizer = optim.Adam(model.parameters(), 0.1)

    def step(number):
        if number == 4:
            model[0].requires_grad_(True)
        backward(nn.Sequential(*model))
        if number % 2 == 0:
            update(optimizer)

    return {"model": model, "optimizer": optimizer}, step


def groups_grow_and_multiply():
    optimizer = optim.Adam((model := layers())[0].parameters(), 0.1)

    def step(number):
        if number == 2:
            optimizer.param_groups[0]["params"].extend(model[1].parameters())
        if number == 4:
            optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})
        model.zero_grad()
        backward(nn.Sequential(*model))
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, step


def loose_parameters_are_frozen():
    model, (tracked, first, second) = layers(), (nn.Parameter(torch.ones(1) * n) for n in (1, 2, 3))
    optimizer = optim.SGD([*model.parameters(), tracked, first, second], 0.01)

    def step(number):
        if number == 2:
            tracked.requires_grad_(False)
            first.requires_grad_(False)
        backward(model[0], tracked * first + second)
        update(optimizer)

    return {"model": model, "optimizer": optimizer, "tracked": tracked}, step


PLACES = ["module", "dict", "attributes", "the optimizer alone"]


class Points:
    pass


def points_multiply(kept_in, width=1):
    """As in Gaussian splatting: a larger parameter takes the place of the old one, and inherits its moments."""
    model, helper, losses = nn.ParameterDict({"scale": torch.ones(1)}), Points(), []
    owner = model if kept_in == "module" else vars(helper)
    owner["points"] = nn.Parameter(torch.randn(2, width))
    optimizer = optim.Adam([model["scale"], owner["points"]], 0.1)

    def step(number):
        losses.append((owner["points"] * model["scale"] - 1).square().sum())  # Their graphs stay alive.
        losses[-1].backward()
        update(optimizer)
        if number in (3, 4):
            state = optimizer.state.pop(old := owner["points"])
            owner["points"] = optimizer.param_groups[0]["params"][1] = nn.Parameter(torch.cat([old, old[:1] / 2]))
            grown = {name: torch.cat([value, value[:1]]) for name, value in state.items() if name != "step"}
            optimizer.state[owner["points"]] = state | grown

    holders = {"dict": {"owner": owner}, "attributes": {"owner": tensorkeep.Attributes(helper)}}
    return {"optimizer": optimizer, "model": model, **holders.get(kept_in, {})}, step


def train(folder, built, total, at=None):
    parts, step = built
    with tensorkeep.Run(folder, save_every=1, keep_last=9) as run:
        run.track(**parts)
        run.resume(at=at)
        for number in run.steps(total):
            step(number)
    return {name: weight.clone() for name, weight in parts["model"].state_dict().items()}


def fresh(loop):
    torch.manual_seed(0)
    return loop()


@pytest.mark.parametrize(
    "loop",
    [
        experts_take_turns,
        update_comes_first,
        weights_are_clamped,
        lazy_layer,
        another_layer_takes_over,
        groups_grow_and_multiply,
        loose_parameters_are_frozen,
        *(functools.partial(points_multiply, place) for place in PLACES),
    ],
)
def test_a_loop_resumes_exactly_and_rolls_back_exactly(tmp_path, loop):
    whole = train(tmp_path / "whole", fresh(loop), 6)
    for stop in (1, 3, 5):
        train(tmp_path / "broken", fresh(loop), stop)
    assert_same(train(tmp_path / "broken", built := fresh(loop), 6), whole)
    assert_same(train(tmp_path / "broken", built, 6, at=2), whole)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("stop", [1, 3])
def test_a_shape_that_the_script_has_changed_is_refused_though_training_resizes(folder, place, stop):
    train(folder, points_multiply(place), stop)
    with pytest.raises(tensorkeep.MismatchError, match=r"saved \([23], 1\), live \(2, 2\)"):
        train(folder, points_multiply(place, width=2), 6)


def test_a_stored_run_with_a_resized_parameter_resumes(folder):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "resized" / "run", folder)
    points = nn.Parameter(torch.zeros(2))
    with tensorkeep.Run(folder) as run:
        run.track(points=points, optimizer=optim.SGD([points]))
        assert run.resume() == 1 and points.tolist() == [1, 2, 3]


def test_what_is_thawed_or_added_between_two_runs_of_a_cell_stays(folder):
    (model := layers())[0].requires_grad_(False)
    optimizer = optim.Adam(model[:2].parameters(), 0.1)
    built = {"model": model, "optimizer": optimizer}, lambda _: (backward(nn.Sequential(*model)), update(optimizer))
    before = train(folder, built, 1)
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[2].parameters()})
    after = train(folder, built, 2)
    assert [not torch.equal(before[f"{n}.bias"], after[f"{n}.bias"]) for n in range(4)] == [True, True, True, False]


def test_an_added_group_that_no_resume_would_find_is_announced(folder):
    parts, _ = lazy_layer()
    built = parts, lambda _: (backward(parts["model"]), parts["optimizer"].add_param_group({"params": [torch.ones(1)]}))
    with pytest.warns(tensorkeep.StateWarning, match="(?s)would not find them.*group 1 of optimizer"):
        train(folder, built, 1)


@pytest.mark.parametrize("then", ["another loss adds to them", "they are zeroed in place"])
def test_gradients_that_change_after_their_update_cost_no_bytes(folder, then):
    optimizer = optim.SGD((model := nn.Linear(3, 20_000)).parameters(), 0.1)

    def step(_):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
        if then == "another loss adds to them":
            backward(model)
        else:
            optimizer.zero_grad(set_to_none=False)
            model.zero_grad(set_to_none=False)

    weights = train(folder, ({"model": model, "optimizer": optimizer}, step), 1)
    assert bytes_in(folder) < 1.2 * sum(weight.nbytes for weight in weights.values())


def save_replicas(rank, folder):
    def job(place, **options):
        with tensorkeep.Run(place, **options) as run:
            run.track(model=model)
            for _ in run.steps(1):
                backward(model)

    model = DistributedDataParallel(nn.Linear(3, 3))
    with pytest.warns(tensorkeep.StateWarning, match="(?s)this run is one rank's.*model"):
        job(f"{folder}/{rank}", group=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tensorkeep.StateWarning)
        job(f"{folder}/shared")


def test_a_ddp_model_in_a_run_of_one_rank_is_announced(folder):
    on_ranks(2, save_replicas, folder)
    assert [tensorkeep.Checkpoint(folder / name).step for name in ("0", "1", "shared")] == [1, 1, 1]
