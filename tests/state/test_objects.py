import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from support import assert_same, network, resumed

import tensorkeep


def draws(generators):
    ours = [
        torch.rand(1, generator=generators["torch"]).item(),
        generators["numpy"].normal(),
        generators["old"].normal(),
    ]
    spawned = generators["numpy"].spawn(1)[0].random()
    return [
        *ours,
        spawned,
        generators["python"].gauss(0, 1),
        torch.rand(1).item(),
        np.random.normal(),
        random.gauss(0, 1),
    ]


def generators(seed):
    return {
        "torch": torch.Generator().manual_seed(seed),
        "numpy": np.random.default_rng(seed),
        "old": np.random.RandomState(seed),
        "python": random.Random(seed),
    }


def test_generators_go_on_where_they_were_and_saving_draws_nothing(folder):
    saved, fresh = generators(0), generators(1)
    draws(saved)
    with tensorkeep.Run(folder) as run:
        run.track(**saved)
        run.save(1)
    expected = draws(saved)
    run = tensorkeep.Run(folder)
    run.track(**fresh)
    run.resume()
    assert draws(fresh) == expected


@pytest.mark.filterwarnings("ignore:stats was saved without 'stale':tensorkeep.StateWarning")
def test_containers_are_restored_in_place_with_the_checkpoints_structure(folder):
    saved = {
        "tensor": torch.ones(2),
        "array": np.arange(4.0).reshape(2, 2),
        "stats": {"best": 0.5, "seen": torch.ones(3), "grown": torch.ones(5), "nets": [network(0)]},
        "losses": [1.0, 2.0],
        "recent": collections.deque([1, 2], 3),
    }
    fresh = {
        "tensor": torch.zeros(2),
        "array": np.zeros((2, 2), order="F"),
        "stats": {"stale": 1, "seen": (seen := torch.zeros(3)), "grown": torch.zeros(0), "nets": [net := network(1)]},
        "losses": [9.0, 9.0, 9.0],
        "recent": collections.deque(maxlen=3),
    }
    resumed(folder, saved, fresh)
    assert fresh["stats"].pop("nets")[0] is net and fresh["stats"]["seen"] is seen
    assert_same(net.state_dict(), saved["stats"].pop("nets")[0].state_dict())
    assert_same(fresh, saved)


def test_names_that_begin_as_one_object_can_part(folder):
    zeros, empty = torch.zeros(2), []
    saved = {"state": {"a": torch.ones(2), "b": torch.full((2,), 2.0), "c": [1], "d": [2]}}
    fresh = {"state": {"a": zeros, "b": zeros, "c": empty, "d": empty}}
    resumed(folder, saved, fresh)
    assert_same(fresh, saved)


def test_names_that_were_one_object_are_one_again(folder):
    ones, shared, empty = torch.ones(2), [1], []
    fresh = {"a": torch.zeros(2), "b": torch.zeros(2), "c": empty, "d": empty}
    resumed(folder, {"state": {"a": ones, "b": ones, "c": shared, "d": shared}}, {"state": fresh})
    assert fresh["a"] is fresh["b"] and fresh["c"] is fresh["d"] and fresh["c"] == [1] and fresh["a"].sum() == 2


@pytest.mark.parametrize("value", [0.1, "text", None, (1, 2), type("Agent", (), {})()])
def test_what_could_not_be_restored_cannot_be_tracked(folder, value):
    with pytest.raises(tensorkeep.UnsupportedValueError, match="Cannot track epsilon"):
        tensorkeep.Run(folder).track(epsilon=value)


def test_a_part_that_the_checkpoint_lacks(folder):
    with pytest.raises(tensorkeep.MismatchError, match=r"missing_ok=\['ema'\]"):
        resumed(folder, {"model": network(0)}, {"model": network(1), "ema": network(1)})
    run = tensorkeep.Run(folder)
    run.track(model=(model := network(1)), ema=network(1))
    assert run.resume(missing_ok=["ema"]) == 1 and run.resumed_from == run.latest
    assert_same(model.state_dict(), network(0).state_dict())


@pytest.mark.parametrize("live", [{}, {"net": None}, {"net": network(1), "extra": network(1)}])
def test_a_nested_network_must_be_on_both_sides(folder, live):
    with pytest.raises(tensorkeep.MismatchError, match="not there|extra is live, not saved"):
        resumed(folder, {"nets": {"net": network(0)}}, {"nets": live})


@dataclasses.dataclass
class Progress:
    best: object = None


Score = collections.namedtuple("Score", "value")


@pytest.mark.filterwarnings("ignore:.*was not resumed:tensorkeep.UsageWarning")
def test_an_opaque_never_enters_a_live_object(folder):
    resumed(folder, {"progress": Progress([Score(1), Score(2)])}, {"progress": (fresh := Progress(Score(0)))})
    assert_same(fresh, Progress([Score(1), Score(2)]))
    with pytest.raises(tensorkeep.MismatchError, match=r"tensorkeep.register\(Score\)"):
        resumed(folder, {"progress": Progress(Score(1))}, {"progress": (untouched := Progress())})
    assert untouched == Progress()


def test_the_state_of_another_sort_of_scheduler_is_announced(folder):
    saved, fresh = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in range(2))
    schedulers = torch.optim.lr_scheduler
    with pytest.warns(UserWarning, match="is a ReduceLROnPlateau, and takes the state of a StepLR"):
        resumed(folder, {"s": schedulers.StepLR(saved, 2)}, {"s": schedulers.ReduceLROnPlateau(fresh)})
