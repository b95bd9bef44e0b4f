import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    assert_same,
    cli,
    files_in,
    flip_tensor,
    full_disk,
    network,
    noise,
    printed_command,
    run_python,
    train_step,
)
from support.ranks import on_ranks
from torch import nn

import tensorkeep
from tensorkeep.storage.local import LocalFolder


def plain_average(states, coefficients=None, dtype=None):
    """The last state is the newest."""
    coefficients = coefficients or [1] * len(states)
    averaged = dict(states[-1])
    for key, newest in states[-1].items():
        if newest.is_floating_point():
            total = sum(state[key].double() * factor for state, factor in zip(states, coefficients, strict=True))
            averaged[key] = (total / sum(coefficients)).to(dtype or newest.dtype)
    return averaged


def assert_holds(file, expected):
    got = safetensors.torch.load_file(file) if Path(file).suffix == ".safetensors" else torch.load(file)
    torch.testing.assert_close(dict(got), expected, rtol=0, atol=0)


def train(location, losses=(3, 1, 2, 5, 4), **options):
    """Returns the model's state at each step."""
    model, states = network(0), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with tensorkeep.Run(location, **options) as run:
        run.track(model=model, optimizer=optimizer)
        for step, loss in enumerate(losses, 1):
            train_step(model, optimizer)
            run.save(step, metrics={"loss": loss}, state={"epoch": step})
            states[step] = {key: value.clone() for key, value in model.state_dict().items()}
    return states


def saved(folder, *states, save=torch.save):
    files = [folder / f"{number}.pt" for number in range(len(states))]
    for state, file in zip(states, files, strict=True):
        save(state, file)
    return files


@pytest.mark.parametrize("coefficients", [None, [1, 2, 5], [0.5, 0.25, 0.25], [-1, 1, 1], [0, 1, 0]])
def test_the_model_is_averaged_and_its_counters_are_the_newest(folder, file, coefficients):
    states = train(folder)
    tensorkeep.average(tensorkeep.Run(folder).checkpoints()[-3:], file, coefficients=coefficients)
    assert_holds(file, plain_average([states[3], states[4], states[5]], coefficients))


def test_the_newest_need_not_be_named_last(folder, file):
    states = train(folder)
    tensorkeep.average([f"{folder}@5", f"{folder}@1"], file)
    assert_holds(file, plain_average([states[1], states[5]]))


def test_a_torch_file_is_the_newest_checkpoint_with_averaged_weights(folder, tmp_path):
    states = train(folder)
    sources = [f"{folder}@4", f"{folder}@5"]
    tensorkeep.average(sources, tmp_path / "whole.pt")
    whole, newest = torch.load(tmp_path / "whole.pt"), tensorkeep.load(folder)
    newest["model"].update(plain_average([states[4], states[5]]))
    assert_same(whole, newest)
    tensorkeep.average(sources, tmp_path / "model.pt", part="model", dtype="bf16")
    assert_holds(tmp_path / "model.pt", plain_average([states[4], states[5]], dtype=torch.bfloat16))


def test_other_weights_do_not_pass_for_averaged(tmp_path):
    states = [{"model": {"w": noise(0.01, n)}, "ema": {"w": noise(0.01, 9 + n)}} for n in range(2)]
    files = saved(tmp_path, *states)
    with pytest.warns(tensorkeep.StateWarning, match="Only model is averaged.*'ema'"):
        tensorkeep.average(files, tmp_path / "out.pt")
    tensorkeep.average(files, tmp_path / "out.pt", part="ema")
    assert_holds(tmp_path / "out.pt", plain_average([state["ema"] for state in states]))


def test_sources_of_every_kind_together(place, tmp_path):
    states = [{"w": noise(4.5, 0) + step / 1000, "same": noise(0.1, 0), "empty": torch.ones(0, 2)} for step in range(7)]
    with tensorkeep.Run(f"{place}/run", delta=["model"], compress=True) as run:
        for step in range(3):
            run.save(step, state={"model": states[step]})
    tensorkeep.save(states[3], f"{place}/own.safetensors")
    safetensors.torch.save_file(states[4], tmp_path / "plain.safetensors")
    torch.save({"state_dict": states[5], "epoch": 5}, tmp_path / "old.ckpt")
    np.savez_compressed(tmp_path / "arrays.npz", **{key: value.numpy() for key, value in states[6].items()})
    files = [tmp_path / name for name in ("plain.safetensors", "old.ckpt", "arrays.npz")]
    tensorkeep.average([*run.checkpoints(), f"{place}/own.safetensors", *files], f"{place}/out")
    assert_same(tensorkeep.load(f"{place}/out/model.safetensors"), plain_average(states))


def _save_shards(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    with tensorkeep.Run(folder) as run:
        for step in (1, 2):
            weight = distribute_tensor(noise(5, step).view(-1, 5), mesh, [Shard(step - 1)])
            run.save(step, state={"model": {"w": weight}})


def test_sharded_checkpoints(folder, file):
    on_ranks(2, _save_shards, folder)
    tensorkeep.average([f"{folder}@1", f"{folder}@2"], file)
    assert_holds(file, plain_average([{"w": noise(5, step).view(-1, 5)} for step in (1, 2)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_short_floats_are_summed_in_long_ones(tmp_path, file, dtype):
    states = [{"w": (noise(0.01, seed) * torch.finfo(dtype).max).to(dtype)} for seed in range(9)]
    files = saved(tmp_path, *states)
    for wanted in (None, torch.float32):
        tensorkeep.average(files, file, dtype=wanted)
        assert_same(safetensors.torch.load_file(file), plain_average(states, dtype=wanted))


def test_mixed_dtypes_give_one_that_holds_both(tmp_path, file):
    states = [{"w": noise(0.01, 0)}, {"w": noise(0.01, 1).bfloat16()}]
    tensorkeep.average(saved(tmp_path, *states), file)
    assert_holds(file, plain_average(states, dtype=torch.float32))


@pytest.mark.parametrize("save", [torch.save, lambda state, file: tensorkeep.save(state, file.with_suffix(""))])
def test_ties_are_kept_where_all_sources_have_them(tmp_path, save):
    one, two, count = noise(0.01, 1), noise(0.01, 2), torch.tensor([3])
    states = [{"a": one, "b": one, "c": -one}, {"a": two, "b": two, "c": two}]
    states = [state | {"n": count, "m": count} for state in states]
    saved(tmp_path, *states, save=save)
    tensorkeep.average(sorted(tmp_path.iterdir()), tmp_path / "out.pt")
    assert_holds(tmp_path / "out.pt", plain_average(states))
    got = torch.load(tmp_path / "out.pt")
    assert got["a"].data_ptr() == got["b"].data_ptr() and got["n"].data_ptr() == got["m"].data_ptr()


def test_what_is_no_dense_float_comes_from_the_newest(tmp_path):
    def state(n):
        dense = {"w": nn.Parameter(torch.tensor(float(n))), "z": torch.tensor([n * 1j]), "on": torch.tensor([n > 1])}
        return dense | {"graph": torch.eye(2).to_sparse(), "rate": n / 10}

    tensorkeep.average(saved(tmp_path, state(1), state(3)), tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), state(3) | {key: state(2)[key] for key in "wz"})


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_source_with_nan_is_named(tmp_path, position, bad):
    states = [{"w": noise(0.01, seed)} for seed in range(3)]
    states[position]["w"][7] = bad
    with pytest.raises(tensorkeep.CheckpointError, match=f"{position}.pt has NaN or infinity in w"):
        tensorkeep.average(saved(tmp_path, *states), tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


def test_infinities_and_nans_that_all_sources_have_stay(tmp_path, file):
    files = saved(
        tmp_path, *[{"mask": torch.tensor([n, -torch.inf]), "unset": torch.tensor(torch.nan)} for n in (1, 2)]
    )
    with pytest.warns(tensorkeep.StateWarning, match="All sources have NaN in 'unset',"):
        tensorkeep.average(files, file, coefficients=[-1, 2])
    assert tensorkeep.load(file)["mask"].tolist() == [3, -torch.inf]


@pytest.mark.parametrize(
    ("other", "line"),
    [
        ({"w": torch.ones(2), "b": torch.ones(1)}, "b   only in the second"),
        ({"v": torch.ones(2)}, "w   only in the first"),
        ({"w": torch.ones(2, 1)}, r"w   \(2,\) and \(2, 1\)"),
        ({"w": torch.ones(2, dtype=torch.int8)}, "w   float32 and int8"),
    ],
)
def test_sources_that_differ_are_refused(tmp_path, file, other, line):
    with pytest.raises(tensorkeep.MismatchError, match=f"(?s)0.pt and .*1.pt.*{line}"):
        tensorkeep.average(saved(tmp_path, {"w": torch.ones(2)}, other), file)
    assert not file.exists()


@pytest.mark.parametrize("part", [None, "model"])
def test_frozen_bases_must_agree(tmp_path, file, part):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        model = network(seed)
        model[0].requires_grad_(False)
        with tensorkeep.Run(tmp_path / name) as run:
            run.track(model=tensorkeep.Trainable(model))
            run.save(1)
    with pytest.warns(tensorkeep.StateWarning, match="base of model is absent"):
        tensorkeep.average([tmp_path / "a", tmp_path / "b"], file, part=part)
    with pytest.raises(tensorkeep.MismatchError, match="frozen bases differ:\n  0.weight"):
        tensorkeep.average([tmp_path / "a", tmp_path / "c"], file, part=part)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sources": "run"}, TypeError, "list of sources"),
        ({"sources": []}, ValueError, "nothing to average"),
        ({"sources": ["run", "run@9"]}, tensorkeep.NotFoundError, "Its steps: 1, 2"),
        ({"coefficients": [1]}, ValueError, "one for each source"),
        ({"coefficients": [1, -1]}, ValueError, "positive sum"),
        ({"coefficients": [1, float("nan")]}, ValueError, "finite"),
        ({"part": "modle"}, tensorkeep.NotFoundError, "'model'"),
        ({"part": "epoch"}, tensorkeep.CheckpointError, "no floating tensors.*'model'"),
        ({"dtype": "int8"}, ValueError, "bfloat16"),
        ({"out": "out.txt"}, ValueError, "Name a folder"),
        ({"out": "run"}, tensorkeep.ConflictError, "Choose another name"),
    ],
)
def test_bad_input(folder, monkeypatch, changes, error, message):
    train(folder, losses=[1, 2])
    monkeypatch.chdir(folder.parent)
    before = files_in(".")
    with pytest.raises(error, match=message):
        tensorkeep.average(**{"sources": ["run@1", "run@2"], "out": "out.pt"} | changes)
    assert files_in(".") == before


def test_two_models_need_a_part_and_no_source_is_replaced(tmp_path, file):
    files = saved(tmp_path, *[{"g": {"w": torch.ones(1)}, "d": {"w": torch.ones(1)}}] * 2)
    with pytest.raises(tensorkeep.CheckpointError, match="which part .* to average: 'g', 'd'"):
        tensorkeep.average(files, file)
    with pytest.raises(tensorkeep.ConflictError):
        tensorkeep.average(files, files[0], part="g")


@contextlib.contextmanager
def after_the_first_large_read(monkeypatch, action):
    read, pending = LocalFolder.read_into, [action]

    def read_into(self, name, offset, buffers):
        read(self, name, offset, buffers)
        if sum(map(len, buffers)) > 1 << 19:
            with contextlib.suppress(IndexError):
                pending.pop()()

    monkeypatch.setattr(LocalFolder, "read_into", read_into)
    yield
    assert not pending


@pytest.fixture
def large(folder):
    with tensorkeep.Run(folder) as run:
        for step in (1, 2, 3):
            run.save(step, state={"model": {"a": noise(5, step), "b": noise(1, 9 + step)}})
    return [f"{folder}@{step}" for step in (1, 2, 3)]


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt", "out"])
def test_a_pruned_source_is_gone_and_leaves_no_output(large, folder, tmp_path, monkeypatch, name):
    with (
        after_the_first_large_read(monkeypatch, lambda: cli("prune", folder, "--keep-last", "1")),
        pytest.raises(tensorkeep.NotFoundError, match="@#[12] is gone"),
    ):
        tensorkeep.average(large, tmp_path / name)
    assert os.listdir(tmp_path) == ["run"]


def test_another_tools_file_that_is_deleted_is_gone(tmp_path, file, monkeypatch):
    files = saved(tmp_path, {"w": noise(5, 0)}, {"w": noise(5, 1)})
    with (
        after_the_first_large_read(monkeypatch, files[1].unlink),
        pytest.raises(tensorkeep.NotFoundError, match="1.pt is gone"),
    ):
        tensorkeep.average(files, file)
    assert os.listdir(tmp_path) == ["0.pt"]


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_damage_and_a_full_disk_leave_the_earlier_output(large, folder, tmp_path, name):
    (tmp_path / name).write_text("earlier")
    for room in (50_000, (6 << 20) + 200):
        with (
            full_disk(room) if name == "out.pt" else full_disk(),
            pytest.raises(tensorkeep.CheckpointError, match="too large"),
        ):
            tensorkeep.average(large, tmp_path / name)
    flip_tensor(folder, 2, "model/b")
    with pytest.raises(tensorkeep.DamagedError, match="@#2 is damaged"):
        tensorkeep.average(large, tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == [name, "run"] and (tmp_path / name).read_text() == "earlier"


MEASURED = """
    import re, sys, tensorkeep, torch
    def status(name):
        return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
    before = status("VmRSS")
    tensorkeep.average(sys.argv[2:], sys.argv[1])
    print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_sources(tmp_path, file):
    """A transposed tensor is the worst case, since it is held whole while it is read."""
    states = [{"t": noise(12, seed).view(1024, -1).T, "small": noise(0.01, seed)} for seed in range(3)]
    files = saved(tmp_path, *states)
    assert int(run_python(MEASURED, file, *files * 12, fresh=True)) <= 256 + 12
    torch.testing.assert_close(tensorkeep.load(file), plain_average(states), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_a_torch_file(folder, tmp_path):
    with tensorkeep.Run(folder) as run:
        weights = noise(8, 0)
        run.save(1, state={"model": {str(number): weights.clone() for number in range(40)}})
    assert int(run_python(MEASURED, tmp_path / "out.pt", *[folder] * 12, fresh=True)) <= 256 + 8
    assert torch.equal(torch.load(tmp_path / "out.pt", mmap=True)["model"]["39"], weights)


@pytest.mark.parametrize(
    ("options", "steps", "coefficients"),
    [
        (["--last", "2"], [4, 5], None),
        (["--last", "3", "--coefficients", "1,2,4"], [3, 4, 5], [1, 2, 4]),
        (["--best", "2", "--coefficients", "3,1"], [2, 3], [3, 1]),
        (["--best", "2", "--by", "loss:max"], [4, 5], None),
    ],
)
def test_the_last_or_the_best_of_a_run(folder, file, options, steps, coefficients):
    states = train(folder, best="loss:min", keep_last=5)
    printed = cli("average", folder, "-o", file, "--json", *options)
    assert [source["step"] for source in printed["sources"]] == steps
    assert_holds(file, plain_average([states[step] for step in steps], coefficients))


def test_the_best_of_each_run(tmp_path, file):
    first, second = train(tmp_path / "a", [1, 2], best="loss:min"), train(tmp_path / "b", [2, 1], best="loss:min")
    assert "2 checkpoints, of steps 1, 2" in cli("average", tmp_path / "a", tmp_path / "b", "--best", 1, "-o", file)
    assert_holds(file, plain_average([first[1], second[2]]))


def test_what_a_rollback_has_abandoned_is_passed_over(folder, file):
    states, model = train(folder), network(1)
    with tensorkeep.Run(folder) as run:
        run.track(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.1))
        run.resume(at=2)
        nn.init.zeros_(model[0].weight)
        run.save(3, state={"epoch": 3})
    cli("average", folder, "--last", 3, "-o", file)
    assert_holds(file, plain_average([states[1], states[2], model.state_dict()]))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "--last", "3"], 1, "too few checkpoints: 2 of 3"),
        (["run", "--last", "0"], 2, "--last"),
        (["run", "--last", "1", "--best", "1"], 2, "not both"),
        (["run@1", "--last", "1"], 2, "whole run"),
        (["run", "--best", "1"], 2, "Pass --by"),
        (["run", "--best", "1", "--by", "los:min"], 2, "Its metrics: 'loss'"),
        (["run", "--last", "1", "--by", "loss:min"], 2, "--best K too"),
        (["run", "--last", "2", "--coefficients", "1;2"], 2, "between commas"),
        (["nowhere\x1b[2J", "--last", "2"], 1, r"nowhere\x1b[2J does not exist"),
    ],
)
def test_bad_usage(folder, monkeypatch, arguments, status, message):
    train(folder, losses=[1, 2])
    monkeypatch.chdir(folder.parent)
    assert message in cli("average", *arguments, "-o", "out.pt", status=status)


def test_one_run_alone_is_told_the_command(folder, file):
    train(folder)
    cli(*printed_command(cli("average", folder, "-o", file, status=2), "average"))
    assert file.exists()
