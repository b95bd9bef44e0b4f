import os

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same, cli, flip_bit, network, noise

import tensorkeep


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_part_dtype_rename_and_trim(folder, tmp_path, name):
    words = noise(5, 0).view(-1, 8)
    state = {"model": {"old.words": words, "old.count": torch.tensor(3)}, "ema": {"w": words}}
    tensorkeep.Run(folder).save(1, state=state, block=True)
    cli(
        "export",
        folder,
        tmp_path / name,
        "--part",
        "model",
        "--dtype",
        "bf16",
        "--rename",
        "old.=new.",
        "--trim",
        "*words=150000",
    )
    expected = {"new.count": torch.tensor(3), "new.words": words[:150_000].bfloat16()}
    read = torch.load if name.endswith(".pt") else safetensors.torch.load_file
    assert_same(dict(sorted(read(tmp_path / name).items())), expected)
    assert "matches no tensor" in cli("export", folder, tmp_path / name, "--trim", "typo=1", status=1)


def test_converting_in_place_never_loses_the_source(file):
    tensorkeep.save({"a": noise(9, 0)}, file)
    flip_bit(file)
    before = file.read_bytes()
    with pytest.raises(tensorkeep.DamagedError):
        tensorkeep.export(file, file, dtype=torch.half)
    assert file.read_bytes() == before and os.listdir(file.parent) == [file.name]
    flip_bit(file)
    tensorkeep.export(file, file, dtype=torch.half)
    assert_same(safetensors.torch.load_file(file), {"a": noise(9, 0).half()})


def test_a_torch_file_needs_none_of_our_classes(file, tmp_path):
    tensorkeep.save(
        {"net": network(0), "config": tensorkeep.Config(a={"b": 1}), "gone": tensorkeep.Opaque("x.Y", {"c": 2})}, file
    )
    tensorkeep.export(file, tmp_path / "out.pt")
    assert_same(
        torch.load(tmp_path / "out.pt"), {"net": network(0).state_dict(), "config": {"a": {"b": 1}}, "gone": {"c": 2}}
    )


def test_an_ambiguous_export_lists_the_parts(file, tmp_path):
    tensorkeep.save({"generator": network(0), "ema": network(1)}, file)
    assert "'generator', 'ema'" in cli("export", file, tmp_path / "out.safetensors", status=1)


def test_transformers_loads_an_exported_fine_tune(folder, tmp_path):
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    (optimizer := torch.optim.SGD(model.parameters(), lr=0.01)).step()
    tensorkeep.Run(folder).save(1, state={"model": model, "optimizer": optimizer}, block=True)
    model.config.save_pretrained(out := tmp_path / "release")
    tensorkeep.export(folder, out)
    tensorkeep.export(out, out, max_shard_size="200MB")
    assert len(list(out.glob("*.safetensors"))) == 3
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(out)(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_one_file_replaces_shards(file, folder, name):
    tensorkeep.save({"a": noise(1, 0), "b": noise(1, 1)}, file)
    tensorkeep.export(file, folder, max_shard_size="1MiB")
    tensorkeep.export(file, folder / name)
    assert os.listdir(folder) == ["model.safetensors"]


@pytest.mark.parametrize(("name", "key"), [("out.safetensors", "state.step"), ("out.pt", "state/step")])
def test_a_step_counter_is_not_cast(file, tmp_path, name, key):
    tensorkeep.save({"w": torch.ones(2), "b": torch.ones(2), "state": {"step": torch.tensor(1001.0)}}, file)
    tensorkeep.export(file, tmp_path / name, dtype="bf16")
    found = tensorkeep.Checkpoint(tmp_path / name).tensors()
    assert (found["w"].dtype, found[key].dtype) == ("bfloat16", "float32")


def test_a_folder_whose_library_would_pass_over_the_export(file, folder):
    tensorkeep.save({"a": torch.ones(1)}, file)
    tensorkeep.Config().to_json(folder / "adapter_config.json")
    with pytest.raises(tensorkeep.ConflictError, match="adapter_config.json.*save_pretrained"):
        tensorkeep.export(file, folder)
