"""An output is whole and right, or it is refused and nothing changes."""

import json
import os
import signal
import sys

import pytest
import safetensors.torch
import torch
from support import assert_same, cli, run_python

import tensorkeep

OUTPUTS = ["new/out.safetensors", "new/out.pt", "new/folder"]
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links or SIGKILL")


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(folder, error, message, write, *arguments, **options):
    before = everything_in(folder)
    with pytest.raises(error, match=message):
        write(*arguments, **options)
    assert everything_in(folder) == before


def average_of_one(source, out, **options):
    tensorkeep.average([source], out, **options)


@pytest.mark.parametrize("write", [tensorkeep.export, average_of_one])
@pytest.mark.parametrize("out", OUTPUTS)
@pytest.mark.parametrize(
    ("value", "stored", "dtype"),
    [
        (-65520.0, torch.float32, "fp16"),
        (1e5, torch.bfloat16, "fp16"),
        (1e39, torch.float64, "fp32"),
        (500.0, torch.float16, "float8_e4m3fn"),
        (-torch.inf, torch.float32, "float8_e4m3fn"),
        (1024.0, torch.float8_e5m2, "float8_e4m3fnuz"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold(tmp_path, file, write, out, value, stored, dtype):
    tensorkeep.save({"a": torch.ones(2), "large": torch.tensor([1.0, value], dtype=torch.float64).to(stored)}, file)
    error = tensorkeep.UnsupportedValueError
    assert_refused(tmp_path, error, "large.* has the value.*wider", write, file, tmp_path / out, dtype=dtype)


def test_rounding_and_what_was_not_finite_are_no_overflow(tmp_path, file):
    values = torch.tensor([65519.0, -torch.inf, torch.nan, 1e-30])
    tensorkeep.save({"w": values}, file)
    tensorkeep.export(file, tmp_path / "out.pt", dtype="fp16")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt")["w"], values.half(), equal_nan=True)


def test_an_extrapolation_past_the_sources_dtype(tmp_path):
    sources = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for source, value in zip(sources, (6e4, 0.0), strict=True):
        torch.save({"w": torch.tensor([value]).half()}, source)
    error, out = tensorkeep.UnsupportedValueError, tmp_path / "out.pt"
    assert_refused(tmp_path, error, "average of w", tensorkeep.average, sources, out, coefficients=[2, -1])


@needs_posix
@pytest.mark.parametrize("write", [tensorkeep.export, average_of_one])
@pytest.mark.parametrize("save", [tensorkeep.save, safetensors.torch.save_file])
@pytest.mark.parametrize("source", ["a", "a/model.safetensors", "soft.safetensors"])
@pytest.mark.parametrize(
    "out", ["a", "linked/", "linked/../a/model.safetensors", "soft.safetensors", "hard.safetensors"]
)
def test_a_source_by_any_name(tmp_path, monkeypatch, write, save, source, out):
    monkeypatch.chdir(tmp_path)
    os.mkdir("a")
    save({"w": torch.rand(3)}, "a/model.safetensors")
    os.symlink("a", "linked")
    os.symlink("a/model.safetensors", "soft.safetensors")
    os.link("a/model.safetensors", "hard.safetensors")
    assert_refused(tmp_path, tensorkeep.ConflictError, "Choose another name", write, source, out, dtype="fp16")


@pytest.mark.filterwarnings("ignore::tensorkeep.errors.StateWarning")
@pytest.mark.parametrize(
    ("more", "about", "options", "loss"),
    [
        ({}, {}, {"part": "a"}, "all but a"),
        ({}, {}, {"trim": {"a": 1}}, "trim"),
        ({}, {}, {"rename": {"a": "a"}.get}, "drops"),
        ({"epoch": 3}, {}, {}, "no tensors"),
        ({}, {"config": {"lr": 1}}, {}, "config"),
    ],
)
def test_what_a_source_would_lose_is_named(tmp_path, file, more, about, options, loss):
    tensorkeep.save({"a": torch.ones(2), "b": torch.ones(2)} | more, file, **about)
    assert_refused(tmp_path, tensorkeep.ConflictError, loss, tensorkeep.export, file, file, **options)


def test_a_runs_own_file(tmp_path, folder):
    tensorkeep.Run(folder).save(1, state={"model": {"w": torch.ones(9999)}}, block=True)
    out = next(folder.glob("data/*.safetensors"))
    assert "belongs to a checkpoint" in cli("export", folder, out, status=1)
    tensorkeep.Checkpoint(folder).verify()


def model_folder(folder, width, **config):
    folder.mkdir()
    safetensors.torch.save_file({"w": torch.rand(width)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"width": width} | config))
    return folder


@pytest.mark.parametrize("write", [tensorkeep.export, average_of_one])
@pytest.mark.parametrize("name", ["", "model.safetensors", "pytorch_model.bin"])
def test_another_models_folder(tmp_path, write, name):
    ours, theirs = model_folder(tmp_path / "ours", 2), model_folder(tmp_path / "theirs", 3)
    assert_refused(tmp_path, tensorkeep.ConflictError, "holds another model", write, ours, theirs / name)


@pytest.mark.parametrize("write", [tensorkeep.export, average_of_one])
def test_the_same_models_folder_takes_new_weights(tmp_path, write):
    new, old = model_folder(tmp_path / "new", 2), model_folder(tmp_path / "old", 2, transformers_version="4")
    write(new, old)
    assert_same(tensorkeep.load(old), tensorkeep.load(new))


@needs_posix
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}])
def test_the_next_export_clears_the_shards_of_a_killed_one(file, folder, options):
    tensorkeep.save(state := {name: torch.rand(2) for name in "abc"}, file)
    code = """
        import os, sys, tensorkeep
        replace = os.replace
        os.replace = lambda old, new: os.kill(os.getpid(), 9) if "00002-of" in new else replace(old, new)
        tensorkeep.export(*sys.argv[1:], max_shard_size=8)
    """
    run_python(code, file, folder, status=-signal.SIGKILL)
    tensorkeep.export(file, folder, **options)
    assert len(os.listdir(folder)) == (4 if options else 1)
    assert_same(tensorkeep.load(folder), state)


QUANTIZED = {
    "int8": lambda n: {"fc.weight": torch.full((2, 2), n, dtype=torch.int8), "fc.SCB": torch.ones(2) / n},
    "packed": lambda n: {"fc.codes": torch.full((2,), n, dtype=torch.int32), "fc.scales": torch.ones(2) / n},
    "nested": lambda n: {"fc.q": torch.full((2,), n, dtype=torch.uint8), "fc.q.absmax": torch.ones(2) / n},
    "float8": lambda n: {"weight": torch.full((2,), n).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1) / n},
    "sparse": lambda n: {"weight": (torch.eye(2) * n).to_sparse()},
}


@pytest.mark.parametrize("weights", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_weights_are_averaged_only_as_a_frozen_base(tmp_path, weights):
    for name, (base, adapter) in {"a": (1, 1), "b": (1, 3), "c": (2, 3)}.items():
        own = {"lora": torch.tensor([float(adapter)]), "fc.steps": torch.tensor([adapter])}
        tensorkeep.save(weights(base) | own, tmp_path / f"{name}.safetensors")
    a, b, c = sorted(tmp_path.iterdir())
    out = tmp_path / "out.pt"
    assert_refused(tmp_path, tensorkeep.MismatchError, "quantized or sparse", tensorkeep.average, [a, b, c], out)
    tensorkeep.average([a, b], out)
    assert_same(torch.load(out), weights(1) | {"lora": torch.tensor([2.0]), "fc.steps": torch.tensor([3])})


def test_a_deeper_model_does_not_take_a_shallower_ones_folder(tmp_path, file):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "config.json").write_text("{}")
    tensorkeep.save({"layers.0.weight": torch.ones(2)}, theirs / "model.safetensors")
    tensorkeep.save({f"layers.{layer}.weight": torch.zeros(2) for layer in range(2)}, file)
    assert_refused(tmp_path, tensorkeep.ConflictError, "layers.1.weight", tensorkeep.export, file, theirs)
