"""A list that is packed for storage behaves as one that is not."""

import collections
import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same, cli, flip_bit

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.errors.StateWarning")

Move = collections.namedtuple("Move", ["state", "reward"])
SHARED = torch.ones(2)


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    label: str


ITEMS = {
    "numbers": lambda n: n / 2 if n else float("inf"),
    "tensors": lambda n: torch.full((2 + n % 2,), float(n)),
    "transitions": lambda n: (np.full(3, float(n)), n, np.float32(n), None if n % 3 else [True]),
    "dicts": lambda n: {"step": torch.tensor(float(n)), "shared": SHARED, "empty": torch.ones(0)},
    "namedtuples": lambda n: Move(torch.tensor([n]), n),
    "dataclasses": lambda n: Sample(torch.tensor([n / 4]), f"class {n % 7}"),
}


def saved_both_ways(folder, state):
    with mock.patch("tensorkeep.values.rows.MIN_ROWS", 10**9):
        tensorkeep.save(state, folder / "plain.safetensors")
    tensorkeep.save(state, folder / "packed.safetensors")
    assert b"column" in (folder / "packed.safetensors").read_bytes()
    return folder / "plain.safetensors", folder / "packed.safetensors"


@pytest.fixture(params=ITEMS)
def twins(request, tmp_path):
    items = list(map(ITEMS[request.param], range(1000)))
    return saved_both_ways(tmp_path, {"agent": {"w": torch.ones(1), "memory": [collections.deque(items, 2000)]}})


def test_paths(twins):
    plain, packed = map(tensorkeep.Checkpoint, twins)
    assert packed.tensors() == plain.tensors()
    for path in ["agent/memory/0/0", "agent/memory/0/999", *list(plain.tensors())[-3:]]:
        assert path in packed
        assert repr(packed[path]) == repr(plain[path])
    assert len(tensorkeep.load(packed, only="agent/memory/0/5")["agent"]["memory"][0]) == 1000
    for name in ("1000", "pools", "column", "count"):
        with pytest.raises(tensorkeep.NotFoundError, match="agent/memory/0/999"):
            packed[f"agent/memory/0/{name}"]


@pytest.mark.parametrize("options", [[], ["--all"], ["--part", "agent/memory/0"], ["--part", "agent/memory/0/7"]])
def test_show(twins, options):
    plain, packed = (cli("show", file, *options, "--json") for file in twins)
    assert (packed["tensors"], packed["values"]) == (plain["tensors"], plain["values"])
    # The sizes are those of what is stored, and the tie is known only once both of its items have been seen.
    plain, packed = (
        re.sub(r"[\d.]+ k?B|, tied", "", cli("show", file, *options).partition("CONTENT")[2]).split() for file in twins
    )
    assert packed == plain


def test_diff_finds_them_equal(twins):
    assert " 0 tensors changed" in " " + cli("diff", *twins).replace("\n", " ")


def test_exports(twins, tmp_path):
    results = []
    for file in twins:
        tensorkeep.export(file, tmp_path / "out.safetensors", part="agent", dtype="bf16")
        tensorkeep.export(file, tmp_path / "out.pt", dtype="bf16", rename={"": "new."})
        flat = safetensors.torch.load((tmp_path / "out.safetensors").read_bytes())
        results.append([dict(sorted(flat.items())), torch.load(tmp_path / "out.pt", weights_only=False)])
    assert_same(*results)


def test_diff_names_the_item(tmp_path):
    items = [(torch.tensor([float(n)]), n) for n in range(1000)]
    torch.save(items, a := tmp_path / "a.pt")
    items[700] = torch.tensor([1400.0]), -1
    tensorkeep.save(items, b := tmp_path / "b.safetensors")
    for options in ([], ["--part", "700"]):
        found = cli("diff", a, b, *options, "--json", status=1)
        assert (found["changed"], found["values"]) == ({"700/0": 1.0}, {"700/1": ["700", "-1"]})
    assert tensorkeep.Checkpoint(b).parts == []


def test_load_into_takes_an_item(folder):
    state = {"population": [dict(torch.nn.Linear(2, 200).state_dict()) for _ in range(1000)]}
    tensorkeep.Run(folder).save(1, state=state, block=True)
    for source in (folder, state):
        tensorkeep.load_into(model := torch.nn.Linear(2, 200), source, part="population/998")
        assert_same(dict(model.state_dict()), state["population"][998])


@pytest.mark.parametrize("out", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("part", ["shadow", "shadow/3"])
def test_an_average_includes_the_items(tmp_path, out, part):
    sources = [tmp_path / "1.safetensors", tmp_path / "3.safetensors"]
    for source in sources:
        tensorkeep.save({"shadow": [{"w": torch.tensor([float(source.stem) * n])} for n in range(1000)]}, source)
    tensorkeep.average(sources, tmp_path / out, part=part)
    name = "w" if part == "shadow/3" else "3/w" if out == "out.pt" else "3.w"
    assert_same(tensorkeep.Checkpoint(tmp_path / out)[name], torch.tensor([6.0]))


def test_damage_names_the_list(file):
    tensorkeep.save({"buffer": [torch.ones(4) for _ in range(1000)]}, file)
    flip_bit(file)
    checkpoint = tensorkeep.Checkpoint(file)
    for read in (checkpoint.verify, lambda: checkpoint["buffer/999"]):
        with pytest.raises(tensorkeep.DamagedError, match="\n  buffer:"):
            read()
