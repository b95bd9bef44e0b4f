import math
import warnings

import pytest
import torch
from support import cli, flip_bit, flip_tensor, noise
from support.ranks import on_ranks
from torch import nn

import tensorkeep
from tensorkeep.blocks.reader import BlockContents

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")


def train(folder, *, every, fault=None, optimizer=torch.optim.SGD):
    """Biases and the last layer begin at zero, and the learning rate warms up."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8))
    model.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    for parameter in (model[0].bias, model[2].bias, *model[4].parameters()):
        nn.init.zeros_(parameter)
    stepper = optimizer([{"params": layer.parameters()} for layer in model[::2]], lr=0.02)
    with tensorkeep.Run(folder, keep_last=None) as run:
        run.track(model=model, optimizer=stepper)
        for step in range(1, 61):
            for group in stepper.param_groups:
                group["lr"] = 0.02 * min(1, step / 20)
            stepper.zero_grad()
            inputs = torch.randn(16, 8)
            nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
            stepper.step()
            if fault and step > 40:
                fault(model)
            if step == 1 or step % every == 0:
                run.save(step)


def inflate(model):
    model[2].weight.data *= 1.8


def save_all(folder, states, **options):
    with tensorkeep.Run(folder, **{"keep_last": None} | options) as run:
        for step, state in states.items():
            run.save(step, state=state)


def layers(**scales):
    return {"model": {f"{name}.weight": scale * torch.ones(4, 4) for name, scale in scales.items()}}


def onsets(line):
    return [(found["tensor"], found["step"]) for found in line["tensors"]]


def line_of(folder, *arguments, status=1):
    (line,) = cli("diff", folder, "--json", *arguments, status=status)["lines"]
    return line


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_sound_training_has_no_findings(folder, optimizer):
    train(folder, every=6, optimizer=optimizer)
    line = line_of(folder, status=0)
    assert (line["tensors"], line["never_finite"], len(line["steps"])) == ([], ["model/mask"], 11)


def test_the_layer_that_grew_first_is_named_though_all_end_as_nan(folder):
    train(folder, every=2, fault=inflate)
    line = line_of(folder)
    assert onsets(line)[0] == ("model/2.weight", 42) and len(line["tensors"]) == 6
    assert all(found["not_finite"] for found in line["tensors"])
    assert "model/2 went first, between steps 40 and 42" in cli("diff", folder, status=1)
    narrowed = line_of(folder, "--part", "model/4")
    assert {name for name, _ in onsets(narrowed)} == {"model/4.weight", "model/4.bias"}
    assert "Did you mean 'model'" in cli("diff", folder, "--part", "modle", status=1)


def test_sparse_checkpoints_name_no_culprit(folder):
    train(folder, every=20, fault=inflate)
    said = cli("diff", folder, status=1)
    assert "too sparse to tell which of 3 layers" in said and f"{folder}@#3" in said


def test_moments_are_named_after_their_parameter(folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    with tensorkeep.Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        for step, gradient in ((1, 1.0), (2, 1e30)):
            model(torch.ones(2)).sum().backward()
            model[1].bias.grad.fill_(gradient)
            optimizer.step()
            run.save(step)
    line = line_of(folder)
    assert line["first"] == ["model/1"] and {found["parameter"] for found in line["tensors"]} == {"model/1.bias"}


@pytest.mark.parametrize(
    ("values", "step"),
    [
        ([-math.inf, -math.inf, -math.inf], None),
        ([math.inf, 1, 1], None),
        ([math.inf, 1, math.inf], 102),
        ([-math.inf, -math.inf, math.nan], 102),
        ([math.nan, math.nan, math.nan], 100),
        ([0, 0, 1], None),
        ([1, 0.001, 1], None),
        ([1, 2, 1], None),
        ([1, 2, 8], 101),
        ([1, 2, math.nan], 101),
        ([1e200, 1e200, 1e300], 102),
    ],
)
def test_what_counts_as_going_wrong(folder, values, step):
    states = [{"w": torch.tensor([value, 0], dtype=torch.float64)} for value in values]
    save_all(folder, dict(enumerate(states, 100)))
    assert onsets(line_of(folder, status=1 if step else 0)) == ([("w", step)] if step else [])


def test_a_line_that_a_rollback_left_behind_is_shown_if_it_was_unhealthy(folder):
    for scales in ({10: 1, 11: 1, 12: 50, 13: math.nan}, {12: 70}, {12: 1, 13: 1}):
        state = layers(a=1, b=1)["model"]
        with tensorkeep.Run(folder, keep_last=None) as run:
            run.track(model=state)
            run.resume(None if 10 in scales else 11)
            for step, scale in scales.items():
                state["b.weight"].fill_(scale)
                run.save(step)
    left, current = cli("diff", folder, "--json", status=1)["lines"]
    assert (left["left_behind"], left["numbers"], onsets(left)) == (True, [1, 2, 3, 4], [("model/b.weight", 12)])
    assert (current["left_behind"], current["numbers"], current["tensors"]) == (False, [1, 2, 6, 7], [])


def test_damage_costs_only_what_it_has_hit_and_makes_the_order_uncertain(folder):
    scales = [(1, 1.1), (1.01, 1.11), (1.02, 1.12), (1.03, 90), (80, 91)]
    save_all(folder, {step: layers(a=a, b=b) for step, (a, b) in enumerate(scales, 100)})
    assert line_of(folder)["first"] == ["model/b"]
    flip_tensor(folder, 4, "model/a.weight")
    flip_bit(next(folder.glob("data/00000002-*.index")))
    flip_bit(folder / "checkpoints" / "00000001.json")
    found = cli("diff", folder, "--json", status=1)
    assert sorted(found["damaged"]) == [f"{folder}@#{number}" for number in (1, 2, 4)]
    assert onsets(found["lines"][0]) == [("model/b.weight", 103), ("model/a.weight", 104)]
    assert found["lines"][0]["first"] == ["model/b", "model/a"]


def test_thinned_checkpoints_still_tell_of_what_they_have(folder):
    states = {step: layers(a=1, b=b) | {"extra": torch.ones(2) * step} for step, b in enumerate([1, 9, 9, 9, 9], 10)}
    save_all(folder, states, thin_to=["model"])
    assert onsets(line_of(folder)) == [("model/b.weight", 11)]
    assert line_of(folder, "--part", "extra", status=0)["steps"] == [13, 14]


def test_a_checkpoint_may_be_removed_while_the_run_is_read(folder, monkeypatch):
    save_all(folder, {10: layers(a=1), 11: layers(a=1.1), 12: layers(a=99)})
    read = BlockContents.read

    def remove_and_read(contents, requests):
        monkeypatch.undo()
        cli("rm", f"{folder}@11")
        read(contents, requests)

    monkeypatch.setattr(BlockContents, "read", remove_and_read)
    found = cli("diff", folder, "--json", status=1)
    assert (found["removed"], found["damaged"], found["lines"][0]["steps"]) == ([f"{folder}@#2"], {}, [10, 12])


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a tensor."""
    sizes, read = [], BlockContents.read

    def counting(contents, requests):
        sizes.extend(len(request.target) for request in requests)
        read(contents, requests)

    monkeypatch.setattr(BlockContents, "read", counting)
    return sizes


def test_a_tensor_is_read_in_pieces_and_not_again_while_it_is_unchanged(folder, reads):
    frozen = noise(9, 0)
    save_all(folder, {step: {"frozen": frozen} for step in (1, 2, 3)})
    reads.clear()
    assert line_of(folder, status=0)["steps"] == [1, 2, 3]
    assert sum(reads) == frozen.nbytes and max(reads) < frozen.nbytes / 2


def save_shards(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    warnings.simplefilter("ignore", tensorkeep.CheckpointWarning)
    mesh = init_device_mesh("cpu", (2,))
    for_step = {10: 1.0, 11: 1.0, 12: 30.0 if rank else 1.0, 13: math.nan if rank else 1.0}
    shards = {step: DTensor.from_local(torch.full((4, 2), value), mesh, [Shard(1)]) for step, value in for_step.items()}
    save_all(folder, {step: {"w": shard} for step, shard in shards.items()})


def test_a_sharded_tensor_is_measured_whole(folder, reads):
    on_ranks(2, save_shards, folder)
    (found,) = line_of(folder)["tensors"]
    assert (found["before"]["norm"], found["grew"]["step"], found["not_finite"]["nan"]) == (4, 12, 8)
    assert reads == [64] * 3


def test_an_infinite_parameter_is_no_mask_even_in_the_first_checkpoint(folder):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([-math.inf]))
    nn.init.constant_(model.bias, math.inf)
    save_all(folder, {1: {"model": model}})
    line = line_of(folder)
    assert (onsets(line), line["never_finite"]) == ([("model/bias", 1)], ["model/mask"])
    assert "too sparse" in cli("diff", folder, status=1)


def test_one_checkpoint_is_not_enough(folder):
    save_all(folder, {1: layers(a=1)})
    assert "One checkpoint cannot show growth" in cli("diff", folder)
    assert "one run, or two checkpoints" in cli("diff", f"{folder}@1", status=1)


def test_two_checkpoints_list_every_tensor_that_is_not_finite(folder):
    save_all(folder, {1: layers(mask=-math.inf, a=1, b=1, c=1), 2: layers(mask=-math.inf, a=math.inf, b=1, c=math.nan)})
    said = cli("diff", f"{folder}@1", f"{folder}@2", status=1)
    rows = [" ".join(row.split()) for row in said.partition("NOT FINITE")[2].splitlines()[1:4]]
    assert rows == [
        "model/a.weight finite 16 infinite of 16",
        "model/c.weight finite 16 NaN of 16",
        "model/mask.weight 16 infinite of 16 16 infinite of 16",
    ]
