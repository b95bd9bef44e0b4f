"""`show --part` and `diff --part`."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import MIB, cli, network, noise, train_step

import tensorkeep


def statistics(file, value):
    tensorkeep.save({"x": value}, file)
    return cli("show", file, "--part", "x", "--json")["statistics"]


def test_show_describes_a_tensor(file):
    tensorkeep.save({"x": torch.tensor([1, 2, torch.nan, 6, torch.inf])}, file)
    text = " ".join(cli("show", file, "--part", "x").split())
    assert "first values 1, 2, nan, 6, inf range 1 to 6 mean 3 deviation 2.64575 NaN 1 of 5 infinite 1 of 5" in text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([-2, 4], dtype=torch.bfloat16), {"first": [-2, 4], "mean": 1}),
        (torch.tensor([-2.0, 4]).to(torch.float8_e4m3fn), {"min": -2, "max": 4}),
        (torch.tensor([2**62 + 1, 0]), {"max": 2**62 + 1}),
        (torch.tensor([True, False]), {"mean": 0.5}),
        (torch.tensor([3 + 4j]), {"first": ["(3+4j)"], "max": 5}),
        (torch.tensor(7.0), {"count": 1, "mean": 7, "std": None}),
        (torch.full([3], torch.nan), {"nan": 3, "min": None, "mean": None}),
        (np.array([1, 3], ">i2"), {"mean": 2}),
        (torch.empty(0, 3), None),
        (np.array(["a"]), None),
        ([torch.ones(1)], None),
    ],
)
def test_statistics_of_each_kind(file, value, expected):
    found = statistics(file, value)
    assert (found and {name: found[name] for name in expected}) == expected
    cli("show", file, "--part", "x")


def test_statistics_stream_and_keep_a_small_deviation(file):
    values = 1e9 + noise(48, 0).double().cumsum(0) / 1e7
    tensorkeep.save({"x": values}, file)
    tracemalloc.start()
    found = cli("show", file, "--part", "x", "--json")["statistics"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 * MIB < values.nbytes
    assert found["std"] == pytest.approx((values - 1e9).std().item(), rel=1e-4)
    assert (found["min"], found["max"]) == (values.min().item(), values.max().item())


@pytest.fixture
def trained(folder):
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters())
    with tensorkeep.Run(folder) as run:
        run.track(adam=optimizer, model=model, fixed={"x": torch.ones(1)})
        for step in (1, 2):
            train_step(model, optimizer)
            run.save(step, state={"late": torch.ones(1)} if step == 2 else None)
    return f"{folder}@1", f"{folder}@2"


def test_show_gives_a_submodule_under_its_stored_paths(trained):
    shown = cli("show", trained[0], "--part", "model/3", "--json")
    assert [tensor["path"] for tensor in shown["tensors"]] == ["model/3.weight", "model/3.bias"]
    assert "module, 2 tensors" in cli("show", trained[0], "--part", "model/3")


def test_diff_of_a_part(trained):
    found = cli("diff", *trained, "--part", "model/3", "--json", status=1)
    assert list(found["changed"]) == ["model/3.weight", "model/3.bias"] and not found["added"]
    assert cli("diff", *trained, "--part", "fixed").strip() == "0 tensors changed, 1 the same."
    assert cli("diff", *trained, "--part", "late", "--json", status=1)["added"] == ["late"]


def test_diff_lists_weights_before_optimizer_state(trained):
    text = cli("diff", *trained, "--all", status=1)
    assert text.rindex("model/") < text.index("adam/state")
    parts = [name.partition("/")[0] for name in cli("diff", *trained, "--json", status=1)["changed"]]
    assert parts == sorted(parts, reverse=True)
