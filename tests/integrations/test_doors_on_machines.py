"""The frameworks on machines that share no disk. Each rank changes into its machine's folder, and `OUT` lies there."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support import assert_same, flip_bit, sharding_tools, slow, steps_of
from support.fits import QUIET, Noisy, shards_of
from support.ranks import on_ranks
from support.trainer_layouts import LAYOUTS, patches_for
from support.trainers import SignalAt, plain, trained
from transformers.trainer_utils import get_last_checkpoint

import tensorkeep
from tensorkeep import FallbackWarning, Preempted
from tensorkeep.blocks.fetch import Fetcher
from tensorkeep.integrations import lightning as lightning_door
from tensorkeep.integrations.transformers import with_tensorkeep

OUT = "/proc/self/cwd/out"
"""Lightning gives all ranks the absolute path of rank 0."""


def move_to(home, machine):
    """A machine that is new has an empty folder."""
    torch.distributed.barrier()
    (place := Path(home, machine)).mkdir(parents=True, exist_ok=True)
    os.chdir(place)


def train(layout="ddp", resume=True, options=None, callbacks=None, **changes):
    sharding_tools.reset_accelerate()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    cls = with_tensorkeep(transformers.Trainer, timeout="30s", **options or {})
    trainer = plain(cls, "out", callbacks=callbacks, ddp_backend="gloo", **LAYOUTS[layout] | {"max_steps": 6} | changes)
    return trained(trainer, resume)


def folders():
    return sorted(int(path.name.partition("-")[2]) for path in Path("out").glob("checkpoint-*"))


def trainer_changes_machines(rank, home, layout):
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    arguments = {"options": {"copies": 2}, "save_total_limit": 2, "load_best_model_at_end": True, **best}
    with patches_for(layout):
        move_to(home, "shared")
        unbroken = train(layout, **arguments | {"options": {}})
        expected, kept, last = shards_of(unbroken.model), folders(), tensorkeep.load("out@6", only="model")

        move_to(home, "ab"[rank])
        with pytest.raises(Preempted):
            train(layout, callbacks=[SignalAt(3)], **arguments)
        assert folders() == [2, 3]
        move_to(home, "cb"[rank])  # Rank 0 is on a new machine, and its script finds no folder.
        with pytest.raises(Preempted):
            train(
                layout,
                get_last_checkpoint("out") if os.path.isdir("out") else None,
                callbacks=[SignalAt(5)],
                **arguments,
            )
        move_to(home, "ba"[rank])  # The first machine is back.
        resumed = train(layout, "out/checkpoint-5", **arguments)
    assert_same((shards_of(resumed.model), folders()), (expected, kept))
    assert_same(tensorkeep.load("out@6", only="model"), last)
    has_weights = [Path(f"out/checkpoint-{step}/model.safetensors").exists() for step in kept]
    assert rank or layout != "ddp" or all(has_weights)


def trainer_saves_on_each_node(rank, home):
    os.environ["LOCAL_RANK"] = "0"
    move_to(home, "unbroken")  # Two nodes may share a disk too.
    expected = shards_of(train(save_on_each_node=True).model)
    move_to(home, "xy"[rank])
    with pytest.raises(Preempted):
        train(save_on_each_node=True, save_total_limit=2, callbacks=[SignalAt(3)])
    check, checked = Fetcher.check, []
    with mock.patch.object(Fetcher, "check", lambda self, blocks: checked.extend(blocks) or check(self, blocks)):
        assert_same(shards_of(train(save_on_each_node=True, save_total_limit=2).model), expected)
    shares = [None, None]
    torch.distributed.all_gather_object(shares, sum(block.length for block in checked))
    assert 0.4 < shares[0] / sum(shares) < 0.6 and sum(shares) < 1.1 * sum(
        file.stat().st_size for file in Path("out/tensorkeep/data").glob("00000004-*")
    )
    assert folders() == [4, 6] and Path("out/checkpoint-6/model.safetensors").stat().st_nlink == 2
    assert_same(shards_of(transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-6")), expected)


def trainers(rank, home):
    trainer_changes_machines(rank, home, "ddp")
    trainer_saves_on_each_node(rank, home)


def test_a_trainer_goes_on_whichever_machines_it_gets_and_saves_on_each_node(tmp_path):
    on_ranks(2, trainers, tmp_path, frameworks=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
def test_a_sharded_trainer_goes_on_whichever_machines_it_gets(tmp_path, layout):
    on_ranks(2, trainer_changes_machines, tmp_path, layout, frameworks=True)


class Crash(Exception):
    pass


def fit(kind, crash_at=None, total=8, **options):
    """Returns the module, and the first step that it trained."""
    lightning.seed_everything(0)
    steps, options = [], {"timeout": "30s", **options}

    def note(trainer, *_):
        steps.append(trainer.global_step)
        if trainer.global_step == crash_at:
            raise Crash(f"trained from {steps[0]}")

    saving = ModelCheckpoint(OUT, every_n_train_steps=2, save_last="link" if kind == "link" else True)
    saving.dirpath = OUT  # It has been resolved.
    if kind == "sharded":
        arguments = {"strategy": lightning_door.with_tensorkeep(ModelParallelStrategy, **options)(2, 1)}
    else:
        arguments = {"strategy": "ddp", "plugins": lightning_door.TensorkeepCheckpointIO(**options)}
    callbacks = [LambdaCallback(on_train_batch_end=note), saving, lightning_door.ExactResume()]
    trainer = lightning.Trainer(max_steps=total, devices=2, callbacks=callbacks, **arguments, **QUIET)
    trainer.fit(module := Noisy(), ckpt_path="last")
    return module, steps[0]


def fit_changes_machines(rank, home, kind):
    move_to(home, "shared")
    expected, files = shards_of(fit(kind)[0]), sorted(os.listdir("out"))
    options = {"copies": 2, "mirror": f"{home}/mirror", "mirror_every": "1h"}
    for machines, crash_at in (("ab", 3), ("cb", 5), ("ab", 7)):  # The first machine comes back with old files.
        move_to(home, machines[rank])
        with pytest.raises(Crash, match=f"trained from {crash_at - 2}"):
            fit(kind, crash_at, **options)
    move_to(home, "ab"[rank])
    if rank == 1:  # The first save of step 6.
        for file in Path("out/tensorkeep/data").glob(f"{3 if kind == 'link' else 5:08d}-*.safetensors"):
            flip_bit(file)
    with pytest.warns(FallbackWarning, match="other machines' copies") if rank == 0 else contextlib.nullcontext():
        module, first = fit(kind, **options)
    assert_same((first, shards_of(module)), (7, expected))
    assert kind == "link" or sorted(os.listdir("out")) == files
    assert tensorkeep.Checkpoint(module.trainer.checkpoint_callback.best_model_path).step == 8
    assert steps_of(f"{home}/mirror")[-1] == 8

    move_to(home, "de"[rank])  # Only the mirror is left.
    assert fit(kind, total=10, **options)[1] == 9


@pytest.mark.parametrize("kind", ["ddp", slow("link"), slow("sharded")])
def test_a_fit_goes_on_whichever_machines_it_gets(tmp_path, kind):
    on_ranks(2, fit_changes_machines, tmp_path, kind, frameworks=True)
