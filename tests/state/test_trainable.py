import contextlib
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from support import MIB, assert_same, bytes_in, resumed
from support.layouts import Stack
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import tensorkeep
from tensorkeep import Trainable


def adapted(base_seed, seed, width=512):
    torch.manual_seed(base_seed)
    base = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).requires_grad_(False)
    torch.manual_seed(seed)
    base[1].running_mean.normal_()
    return nn.ModuleDict({"base": base, "adapter": nn.Linear(width, 2)})


def test_the_base_takes_no_room_and_is_checked(folder, file):
    saved, fresh = adapted(0, 1), adapted(0, 2)
    resumed(folder, {"model": Trainable(saved)}, {"model": Trainable(fresh)})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert bytes_in(folder) < 0.05 * MIB
    plain = adapted(0, 3)
    assert tensorkeep.load_into(plain, folder).missing == []
    assert_same(plain.state_dict(), saved.state_dict())
    with pytest.warns(tensorkeep.StateWarning, match="base of model is absent"):
        tensorkeep.export(folder, file)


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.neg_,
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.copy_(w.T.clone()),
        lambda w: w[3, 5].mul_(1 + 2**-22),
    ],
)
def test_another_base_is_refused_or_announced(folder, change):
    saved, other = adapted(0, 1), adapted(0, 2)
    change(other.base[0].weight)
    with pytest.raises(tensorkeep.MismatchError, match="nothing was changed.\n  base.0.weight   has other values\n"):
        resumed(folder, {"model": Trainable(saved)}, {"model": Trainable(other)})
    with pytest.raises(tensorkeep.MismatchError, match="strict=False"):
        tensorkeep.load_into(other, folder)
    run = tensorkeep.Run(folder)
    run.track(model=Trainable(other))
    for load in (lambda: tensorkeep.load_into(other, folder, strict=False), lambda: run.resume(missing_ok="model")):
        nn.init.zeros_(other.adapter.weight)
        with pytest.warns(tensorkeep.StateWarning, match="other frozen weights.*\n  base.0.weight"):
            load()
        assert_same(other.adapter.weight, saved.adapter.weight)


def test_an_adapter_goes_from_a_quantized_base_onto_the_plain_one(folder):
    import bitsandbytes

    def build(layer):
        return nn.ModuleDict({"base": layer.requires_grad_(False), "adapter": nn.Linear(64, 2)})

    quantized, plain = build(bitsandbytes.nn.Linear4bit(64, 64).to("cpu")), build(nn.Linear(64, 64))
    resumed(folder, {"model": Trainable(quantized)}, {"model": Trainable(quantized)})
    assert list(tensorkeep.load(folder)["model"]) == ["adapter.weight", "adapter.bias"]
    with pytest.warns(tensorkeep.StateWarning, match="base.weight.absmax   saved, not live"):
        tensorkeep.load_into(plain, folder, strict=False)
    assert_same(plain.adapter.weight, quantized.adapter.weight)


def test_what_has_trained_or_changed_is_stored_from_then_on(folder):
    model = adapted(0, 1)
    with tensorkeep.Run(folder) as run, pytest.warns(tensorkeep.StateWarning, match="now on:\n  base.0.weight$"):
        run.track(model=Trainable(model))
        for step in run.steps(3):
            model.base[0].bias.requires_grad_(step == 2)
            if step == 2:
                model.base[0].bias.data += 1
                model.base[0].weight.data += 1  # No version counter sees this.
    for step in (4, 5):
        with tensorkeep.Run(folder) as run:
            run.track(model=Trainable(fresh := adapted(0, 2)))
            run.resume()
            run.save(step)
        assert_same(fresh.state_dict(), model.state_dict())
    assert "base.1.weight" not in tensorkeep.load(folder)["model"]


def test_every_frozen_weight_of_a_large_base_is_read_in_turn(folder):
    model = nn.ParameterList([nn.Parameter(torch.zeros(4 * MIB), False) for _ in range(3)] + [torch.zeros(1)])
    with tensorkeep.Run(folder) as run, pytest.warns(tensorkeep.StateWarning, match="now on:\n  1$"):
        run.track(model=Trainable(model))
        run.resume()
        model[1].data[7] = 1  # No sample is taken there.
        for step in (1, 2, 3):
            run.save(step)
    assert tensorkeep.load(folder)["model"]["1"][7] == 1


def large_base():
    """A periodic save reads only the first two in full."""
    frozen = [torch.zeros(4 * MIB), torch.zeros(4 * MIB), torch.zeros(300, 64).bfloat16().T, torch.zeros(200, 128)]
    return nn.ParameterList([*(nn.Parameter(weight, False) for weight in frozen), torch.zeros(1)])


@pytest.mark.parametrize("number", [2, 3])
def test_a_merge_through_data_is_in_the_next_save(folder, number):
    model = large_base()
    with tensorkeep.Run(folder) as run:
        run.track(model=Trainable(model))
        run.resume()
        model[number].data[:, 40:80] += 1
        with pytest.warns(tensorkeep.StateWarning, match=f"now on:\n  {number}$"):
            run.save(1)
    assert_same(tensorkeep.load(folder)["model"][str(number)], model[number].data)


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_save_that_ends_the_job_finds_one_changed_element(folder, is_signalled):
    model = large_base()
    ending = pytest.raises(tensorkeep.Preempted) if is_signalled else contextlib.nullcontext()
    with pytest.warns(tensorkeep.StateWarning, match="now on:\n  3$"), ending, tensorkeep.Run(folder) as run:
        run.track(model=Trainable(model))
        for _ in run.steps(5 if is_signalled else 1):
            model[3].data[0, 7] = 1
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)
    assert tensorkeep.load(folder)["model"]["3"][0, 7] == 1


def test_a_whole_checkpoint_resumes_and_its_base_is_not_stored_again(folder):
    run = resumed(folder, {"model": adapted(0, 1)}, {"model": Trainable(adapted(0, 2))})
    run.save(2, block=True)
    assert "base.0.weight" not in tensorkeep.load(folder)["model"]


def frozen_stack(seed, numbers=range(4)):
    model = Stack(seed, numbers)
    for layer in model.layers.values():
        layer.weight.requires_grad_(False)
    return model


def resume_sharded(rank, folder):
    warnings.simplefilter("ignore", tensorkeep.StateWarning)
    mesh = init_device_mesh("cpu", (2,))
    for seed in (1, 0):
        by_rows, by_columns = frozen_stack(seed), frozen_stack(seed)
        fully_shard(by_rows, mesh=mesh)
        fully_shard(by_columns, mesh=mesh, shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))
        for model in (by_rows, by_columns, frozen_stack(seed, [[0], [1, 2, 3]][rank])):
            with tensorkeep.Run(folder) as run:
                run.track(model=Trainable(model))
                if seed:
                    with pytest.raises(tensorkeep.MismatchError, match="has other values"):
                        run.resume()
                else:
                    run.save(run.resume() + 1)
            dist.barrier()


def test_fingerprints_do_not_depend_on_the_sharding(folder):
    resumed(folder, {"model": Trainable(frozen_stack(0))}, {"model": frozen_stack(0)})
    on_ranks(2, resume_sharded, folder)
    assert tensorkeep.Checkpoint(folder).step == 4 and len(tensorkeep.load(folder)["model"]) == 4
    assert tensorkeep.load_into(frozen_stack(0), folder).missing == []


def test_a_fingerprint_is_what_the_format_says(file):
    def weight(dimension, position):
        mixed = (position + 1 + (dimension << 48)) * 0x9E3779B97F4A7C15 % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        return mixed ^ mixed >> 31 | 1

    model = nn.ParameterDict({"frozen": nn.Parameter(torch.tensor([[1, -2, 3], [4, 5, -6]], dtype=torch.int16), False)})
    total = sum(int(model.frozen[row, at]) * weight(0, row) * weight(1, at) for row in range(2) for at in range(3))
    tensorkeep.save(Trainable(model), file)
    assert f"int16 (2, 3) {total % 2**64:016x}".encode() in file.read_bytes()


class Encoded(nn.Linear):
    pass


def test_a_module_that_is_registered_with_encode_resumes_and_spares_the_next_module(folder):
    tensorkeep.register(Encoded, encode=lambda module: module.in_features, decode=lambda width: Encoded(width, 2))

    def modules(seed):
        torch.manual_seed(0)
        first = Encoded(2, 2)
        first.weight.requires_grad_(False)
        torch.manual_seed(seed)
        nn.init.normal_(first.bias)
        return first, nn.Linear(2, 2)

    saved, fresh = modules(1), modules(2)
    resumed(folder, *({"first": Trainable(first), "second": second} for first, second in (saved, fresh)))
    assert_same([module.state_dict() for module in fresh], [module.state_dict() for module in saved])
