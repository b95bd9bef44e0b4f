import runpy
import shutil
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from support import KILLED_IN_A_SAVE, ROOT, assert_same, cli, flip_bit, largest_file, run_python, steps_of
from support.ranks import on_ranks
from support.servers import free_port
from transformers.trainer_utils import get_last_checkpoint

import tensorkeep
from tensorkeep.format.pointer import write_pointer
from tensorkeep.integrations.accelerate import track_accelerator

pytestmark = pytest.mark.filterwarnings("ignore")


def example(name):
    return runpy.run_path(str(ROOT / f"examples/with_{name}.py"))


def kill_and_damage(name, folder, run, doomed, damaged, *arguments):
    run_python(
        KILLED_IN_A_SAVE, doomed, ROOT / f"examples/with_{name}.py", folder, *arguments, status=-9, frameworks=True
    )
    assert tensorkeep.Checkpoint(run).source.endswith(f"#{doomed - 1}")
    flip_bit(largest_file(run, damaged))


def accelerate_ddp(rank, folder):
    train = example("accelerate")["train"]
    train(folder, cpu=True)
    unbroken = tensorkeep.load(folder)
    torch.distributed.barrier()
    if rank == 0:
        tensorkeep.Checkpoint(folder).delete()
    torch.distributed.barrier()
    train(folder, cpu=True)
    assert_same(
        tensorkeep.load(folder, only=["model", "optimizer"]), {name: unbroken[name] for name in ("model", "optimizer")}
    )
    assert tensorkeep.Checkpoint(folder).provenance.world_size == 2


@pytest.mark.parametrize("function", [accelerate_ddp])
def test_on_two_processes(folder, function, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    on_ranks(2, function, folder, frameworks=True)


@pytest.mark.parametrize("lora", [[], ["lora"]])
def test_transformers_killed_and_damaged(tmp_path, folder, lora):
    kill_and_damage("transformers", folder, folder / "tensorkeep", 5, 4, *lora)
    train = example("transformers")["train"]
    with pytest.warns(UserWarning, match="Resuming from an earlier"):
        resumed = train(folder, bool(lora))
    stock = train(tmp_path / "stock", bool(lora), transformers.Trainer, resume=False)
    assert_same(dict(resumed.model.state_dict()), dict(stock.model.state_dict()))
    ours, theirs = (
        sorted(path.name for path in Path(t.args.output_dir).glob("checkpoint-*")) for t in (resumed, stock)
    )
    assert ours == theirs and sorted(f"checkpoint-{step}" for step in steps_of(folder / "tensorkeep")) == ours
    assert tensorkeep.Checkpoint(folder / ours[-1]).step == 24 and list(folder.glob("*model.safetensors"))
    assert cli("import", tmp_path / "stock", tmp_path / "imported", "--json")["imported"] == steps_of(
        folder / "tensorkeep"
    )
    assert {"model", "optimizer", "scheduler"} < set(tensorkeep.Checkpoint(tmp_path / "imported").parts)


def test_transformers_over_a_stock_trainers_folder(folder, tmp_path):
    train = example("transformers")["train"]
    stock = train(folder, trainer_class=transformers.Trainer, resume=False)
    with pytest.raises(tensorkeep.ConflictError, match="holds checkpoints"):
        train(folder, resume=False)
    shutil.copytree(folder / "checkpoint-20", tmp_path / "shorter" / "checkpoint-20")
    train(tmp_path / "shorter")
    assert steps_of(tmp_path / "shorter" / "tensorkeep") == [24]
    with pytest.warns(UserWarning, match="checkpoint-24 held another training's files"):
        resumed = train(folder, resume=str(folder / "checkpoint-20"))
    assert_same(dict(resumed.model.state_dict()), dict(stock.model.state_dict()))
    assert (folder / "checkpoint-24/model.safetensors").stat().st_nlink == 2
    assert len(list(folder.glob("replaced-*-checkpoint-24/model.safetensors"))) == 1


def test_transformers_after_a_killed_save_and_with_a_copied_folder(folder):
    run_python(KILLED_IN_A_SAVE, 2, ROOT / "examples/with_transformers.py", folder, status=-9, frameworks=True)
    for name in ("checkpoint-4-kept", "checkpoint-8"):
        shutil.copytree(folder / "checkpoint-4", folder / name, dirs_exist_ok=True)
    write_pointer(folder / "checkpoint-8/checkpoint.tensorkeep", "../tensorkeep", "8")  # the kill may have come first
    with pytest.warns(UserWarning, match="checkpoint-8 never finished"):
        example("transformers")["train"](folder, resume=get_last_checkpoint(folder))
    assert [tensorkeep.Checkpoint(folder / name).step for name in ("checkpoint-4-kept", "checkpoint-24")] == [4, 24]


def test_accelerate_killed_and_damaged(tmp_path, folder):
    kill_and_damage("accelerate", folder, folder, 5, 4)
    train = example("accelerate")["train"]
    with pytest.warns(UserWarning, match="Resuming from an earlier"):
        train(folder)
    train(tmp_path / "unbroken")
    assert_same(
        *(tensorkeep.load(run, only=["model", "optimizer", "scheduler"]) for run in (folder, tmp_path / "unbroken"))
    )


def test_what_is_not_supported_is_refused_by_name(folder):
    with pytest.raises(tensorkeep.CheckpointError, match="MEGATRON_LM"):
        track_accelerator(tensorkeep.Run(folder), mock.Mock(distributed_type=accelerate.DistributedType.MEGATRON_LM))
