import contextlib
import copy
import errno
import os
import random
import runpy
import shutil
import signal
import threading
import time
from unittest import mock

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from support import (
    KILLED_IN_A_SAVE,
    ROOT,
    assert_same,
    bytes_in,
    cli,
    flip_bit,
    largest_file,
    noise,
    run_python,
    steps_of,
)
from support.accelerators import StandInGpus
from support.ranks import on_ranks
from support.servers import free_port
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep
from tensorkeep.format.names import RECORD_NAME
from tensorkeep.integrations.lightning import (
    ExactResume,
    TensorkeepCheckpointIO,
    load_from_checkpoint,
    with_tensorkeep,
)

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def example():
    return runpy.run_path(str(ROOT / "examples/with_lightning.py"))


def test_killed_and_damaged(tmp_path, folder):
    run_python(KILLED_IN_A_SAVE, 9, ROOT / "examples/with_lightning.py", folder, status=-9, frameworks=True)
    assert tensorkeep.Checkpoint(folder / "tensorkeep").source.endswith("#8")
    flip_bit(largest_file(folder / "tensorkeep", 7))
    train = example()["train"]
    with pytest.warns(UserWarning, match="Using the checkpoint of step 12"):
        resumed = train(folder)
    assert_same(resumed.state_dict(), train(tmp_path / "unbroken").state_dict())


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 5}, {"monitor": "val_loss"}])
def test_resumes_exactly_from_every_checkpoint(tmp_path, saving):
    def fit(folder, start=None):
        lightning.seed_everything(int(start is not None))
        callbacks = [ModelCheckpoint(tmp_path / folder, save_top_k=-1, **saving), ExactResume()]
        trainer = lightning.Trainer(max_epochs=3, plugins=[TensorkeepCheckpointIO()], callbacks=callbacks, **QUIET)
        trainer.fit(model := example()["Regression"](), ckpt_path=start)
        return model.state_dict()

    unbroken, starts = fit("unbroken"), sorted((tmp_path / "unbroken").glob("epoch=[01]*.ckpt"))
    assert len(starts) >= 2
    for start in starts:
        assert_same(fit(start.name, start), unbroken, start.name)


@pytest.mark.parametrize("broken", [None, "gain", "center"])
def test_parameters_and_buffers_are_told_from_masks_in_lightnings_dict(tmp_path, broken):
    class Masked(example()["Regression"]):
        def on_train_batch_end(self, *_):
            if broken:
                getattr(self, broken).data.fill_(-torch.inf)

    (model := Masked()).gain = torch.nn.Parameter(torch.ones(1))
    model.register_buffer("center", torch.zeros(1))
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.nan]))
    callbacks = [ModelCheckpoint(tmp_path, every_n_train_steps=2)]
    lightning.Trainer(max_steps=2, plugins=[TensorkeepCheckpointIO()], callbacks=callbacks, **QUIET).fit(model)
    assert tensorkeep.Checkpoint(tmp_path).healthy == (broken is None)


@pytest.mark.parametrize(("top_k", "since", "best"), [(1, 4, 2), (-1, 4, 2), (1, 2, None)])
def test_an_unhealthy_state_is_never_lightnings_best(tmp_path, top_k, since, best):
    class Improving(example()["Regression"]):
        def training_step(self, inputs):
            self.log("score", float(self.global_step))
            self.center.fill_(torch.nan if self.global_step + 1 >= since else 0)
            return super().training_step(inputs)

    (model := Improving()).register_buffer("center", torch.zeros(1))
    saving = ModelCheckpoint(tmp_path, "{step}", "score", mode="max", every_n_train_steps=2, save_top_k=top_k)
    lightning.Trainer(max_steps=6, plugins=[TensorkeepCheckpointIO()], callbacks=[saving], **QUIET).fit(model)
    assert saving.best_model_path == (str(tmp_path / f"step={best}.ckpt") if best else "")
    assert not best or tensorkeep.Checkpoint(saving.best_model_path) == tensorkeep.Checkpoint(f"{tmp_path}@best")


def test_overlap_defers_all_but_the_first_save_and_the_last(tmp_path, late_overlap):
    for name, overlap in (("plain", False), ("overlapped", True)):
        lightning.seed_everything(0)
        callbacks = [ModelCheckpoint(tmp_path / name, every_n_train_steps=2)]
        plugins = [TensorkeepCheckpointIO(keep_last=9, overlap=overlap, delta=["state_dict"] * overlap)]
        lightning.Trainer(max_steps=8, plugins=plugins, callbacks=callbacks, **QUIET).fit(example()["Regression"]())
    assert len(late_overlap) == 2
    for step in (2, 4, 6, 8):
        sources = [f"{tmp_path}/{name}@{step}" for name in ("overlapped", "plain")]
        assert_same(*(tensorkeep.load(source, only=["state_dict", "optimizer_states"]) for source in sources))


def test_exact_resume_sets_no_generator_of_a_gpu_that_has_not_moved(tmp_path, monkeypatch):
    """That would reseed the dropout of cuDNN's recurrent layers, so that a save changed the training."""
    gpus = StandInGpus(monkeypatch, "xpu")
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)

    class Recurrent(example()["Regression"]):
        def on_before_backward(self, loss):
            gpus.draw(0)

    (model := Recurrent()).memory = torch.nn.GRU(2, 2, 2, dropout=0.1)
    callbacks = [ModelCheckpoint(tmp_path, every_n_train_steps=3), ExactResume()]
    trainer = lightning.Trainer(max_epochs=2, plugins=[TensorkeepCheckpointIO()], callbacks=callbacks, **QUIET)
    with pytest.warns(UserWarning, match="Recurrent.memory, a GRU"):
        trainer.fit(model)
    assert gpus.times_set == 0


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("own_generator", [False, True])
def test_resumes_exactly_after_an_exception_and_at_an_epochs_end(tmp_path, reload, own_generator):
    class Shuffled(example()["Regression"]):
        failing = None

        def training_step(self, inputs):
            if self.global_step == self.failing:
                raise KeyError
            return super().training_step(inputs)

        def train_dataloader(self):
            rows = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
            generator = torch.Generator().manual_seed(self.current_epoch * reload) if own_generator else None
            return tensorkeep.ResumableLoader(DataLoader(rows, 16, shuffle=True, generator=generator))

    def fit(folder, start=None, failing=None):
        lightning.seed_everything(int(start is not None))
        saving = ModelCheckpoint(tmp_path / folder, save_top_k=-1, save_last=True, save_on_exception=True)
        options = {"reload_dataloaders_every_n_epochs": reload, "callbacks": [saving, ExactResume()], **QUIET}
        (model := Shuffled()).failing = failing
        lightning.Trainer(max_epochs=3, plugins=[TensorkeepCheckpointIO()], **options).fit(model, ckpt_path=start)
        return model.state_dict()

    unbroken = fit("unbroken")
    assert_same(fit("boundary", tmp_path / "unbroken" / "epoch=0-step=4.ckpt"), unbroken)
    with pytest.raises(KeyError):
        fit("failed", failing=6)
    assert_same(fit("failed", tmp_path / "failed" / "last.ckpt"), unbroken)


def test_around_a_fit(folder, tmp_path):
    class Slashed(example()["Regression"]):
        lr = 0.01

        def validation_step(self, inputs):
            self.log("val/loss", -float(self.current_epoch))
            if self.current_epoch == 2 and not (folder / "kept.ckpt").exists():
                self.trainer.strategy.checkpoint_io.load_checkpoint(folder / "last.ckpt")  # waits for it
                shutil.copy(folder / "last.ckpt", folder / "kept.ckpt")

    saving = ModelCheckpoint(folder, "{epoch}-{val/loss:.0f}", monitor="val/loss", save_last=True)
    plugins, callbacks = [TensorkeepCheckpointIO(keep_last=1)], [saving, ExactResume()]
    trainer = lightning.Trainer(max_epochs=5, plugins=plugins, callbacks=callbacks, default_root_dir=tmp_path, **QUIET)
    Tuner(trainer).lr_find(model := Slashed(), num_training=3, update_attr=False)
    trainer.fit(model)
    assert steps_of(folder / "tensorkeep") == [20, 50, 50] and list(folder.rglob("tensorkeep")) == [
        folder / "tensorkeep"
    ]
    assert [tensorkeep.Checkpoint(path).step for path in (folder / "kept.ckpt", saving.best_model_path)] == [20, 50]
    assert "3 checkpoints whole" in cli("verify", folder)
    trainer.save_checkpoint(tmp_path / "release" / "final.ckpt")
    shutil.copytree(tmp_path / "release", tmp_path / "copy")
    assert_same(tensorkeep.load(tmp_path / "copy" / "final.ckpt")["state_dict"], model.state_dict())


def test_top_k_best_loading_and_export(folder, tmp_path):
    regression = example()["Regression"]

    class Odd(regression):
        def __init__(self, settings, activation, lock):
            super().__init__(settings.width)
            self.save_hyperparameters()

    saving = ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=6, plugins=[TensorkeepCheckpointIO()], callbacks=[saving, ExactResume()], **QUIET
    )
    model = Odd(OmegaConf.create({"width": 8}), torch.nn.ReLU, threading.Event)
    trainer.fit(model)
    files = sorted(map(str, folder.glob("*.ckpt")))
    assert files == sorted([*saving.best_k_models, saving.last_model_path]) and all(
        os.path.getsize(f) < 500 for f in files
    )
    assert len(steps_of(folder / "tensorkeep")) <= 5 and "optimizer state  yes" in cli("show", saving.best_model_path)
    assert trainer.validate(ckpt_path="best")[0]["val_loss"] == pytest.approx(float(saving.best_model_score))
    with pytest.warns(UserWarning, match="'activation', 'lock' are stand-ins"):
        assert_same(load_from_checkpoint(Odd, saving.best_model_path).state_dict(), model.state_dict())
    tensorkeep.export(saving.best_model_path, plain := tmp_path / "plain.ckpt")
    assert_same(regression.load_from_checkpoint(plain, width=8).state_dict(), model.state_dict())
    flip_bit(
        largest_file(folder / "tensorkeep", int(tensorkeep.Checkpoint(saving.best_model_path).source.split("#")[1]))
    )
    with pytest.raises(tensorkeep.DamagedError):
        trainer.validate(ckpt_path="best")
    later = lightning.Trainer(
        max_epochs=7, plugins=[TensorkeepCheckpointIO()], callbacks=[ExactResume()], default_root_dir=tmp_path, **QUIET
    )
    later.fit(regression(8), ckpt_path=plain)
    assert later.global_step == 70


def test_a_failed_lightning_save_removes_nothing(folder):
    plugin = TensorkeepCheckpointIO()
    plugin.save_checkpoint({"w": 1}, folder / "a.ckpt")
    plugin.teardown()
    with (
        mock.patch("os.fsync", side_effect=OSError(5, "Input/output error")),
        pytest.raises(tensorkeep.CheckpointError),
    ):
        plugin.save_checkpoint({"w": 2}, folder / "last.ckpt")
        plugin.remove_checkpoint(folder / "a.ckpt")
        plugin.teardown()
    assert tensorkeep.load(folder / "a.ckpt") == {"w": 1} and not (folder / "last.ckpt").exists()


def test_stores_the_fields_of_an_object_or_says_that_it_does_not(folder):
    class Scale:
        pass

    scale = Scale()
    scale.mean = 3.5
    with pytest.warns(tensorkeep.StateWarning, match=r"scale loads as an Opaque.*\n.*guard is a .*only the name"):
        TensorkeepCheckpointIO().save_checkpoint({"scale": scale, "guard": threading.Lock()}, folder / "a.ckpt")
    assert tensorkeep.load(folder / "a.ckpt")["scale"].mean == 3.5
    tensorkeep.register(Scale)
    assert type(tensorkeep.load(folder / "a.ckpt")["scale"]) is Scale


class Noisy(lightning.LightningModule):
    """It draws from every generator, has a buffer that differs between ranks, and logs. Eight batches are an epoch."""

    def __init__(self, signal_at=None):
        super().__init__()
        layers = torch.nn.Linear(8, 12), torch.nn.BatchNorm1d(12), torch.nn.Dropout(0.2), torch.nn.Linear(12, 1)
        self.net, self.signal_at, self.batches = torch.nn.Sequential(*layers), signal_at, 0

    def training_step(self, inputs):
        self.batches += 1
        if self.batches == self.signal_at and self.global_rank == self.trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)
        loss = (self.net(inputs) - random.random() - np.random.rand()).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, inputs):
        self.log("val_loss", abs(self.current_epoch - 1) + 0 * np.random.rand() * torch.rand(()))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        ranks = self.trainer.world_size
        rows = torch.randn(32 * ranks, 8, generator=torch.Generator().manual_seed(0))
        return tensorkeep.ResumableLoader(
            DataLoader(rows, 4, sampler=DistributedSampler(rows, ranks, self.global_rank))
        )

    def val_dataloader(self):
        return DataLoader(torch.ones(8, 8), 4)


def fit(folder, module=None, *, saving=None, start="last", options=None, callbacks=(), **arguments):
    lightning.seed_everything(0)
    module = module() if module else Noisy()
    callbacks = [ModelCheckpoint(folder, **(saving or {"save_last": True})), ExactResume(), *callbacks]
    if not isinstance(arguments.get("strategy"), (ModelParallelStrategy, FSDPStrategy)):
        arguments["plugins"] = [TensorkeepCheckpointIO(**(options or {}))]
    arguments = {"max_epochs": 3, "accelerator": "cpu", **QUIET, **arguments}
    lightning.Trainer(callbacks=callbacks, **arguments).fit(module, ckpt_path=start)
    return module


def files_of(folder):
    return {str(path.relative_to(folder)): tensorkeep.Checkpoint(path).step for path in folder.rglob("*.ckpt")}


def after_batch(step, action):
    return lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: action(trainer) if trainer.global_step == step else None
    )


@pytest.mark.parametrize(
    ("arguments", "saving", "steps"),
    [
        ({}, {"save_last": True}, {3: 3, 8: 8, 9: 9, 24: 24}),
        ({"val_check_interval": 3}, {"save_last": "link", "monitor": "val_loss"}, {3: 3, 4: 4, 16: 16}),
        ({"accumulate_grad_batches": 3}, {"save_weights_only": True}, {1: 1, 7: 3, 10: 4}),
    ],
)
def test_a_signal_saves_and_the_same_command_ends_as_an_unbroken_run(tmp_path, arguments, saving, steps):
    unbroken, handler = fit(tmp_path / "unbroken", saving=saving, **arguments), signal.getsignal(signal.SIGTERM)
    for batch, step in steps.items():
        folder, options = tmp_path / str(batch), {"signals": [signal.SIGTERM]}
        with pytest.raises(tensorkeep.Preempted) as ended:
            fit(folder, lambda batch=batch: Noisy(batch), saving=saving, options=options, **arguments)
        assert (ended.value.code, ended.value.step, signal.getsignal(signal.SIGTERM)) == (143, step, handler)
        resumed = fit(folder, saving=saving, options=options, **arguments)
        assert_same(resumed.state_dict(), unbroken.state_dict(), f"batch {batch}")
        assert resumed.batches <= 24 - batch


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_mirror_alone_brings_back_the_files(folder, tmp_path, url, save_last):
    saving = {"filename": "{step}-{a/b}", "monitor": "val_loss", "save_top_k": 2, "save_last": save_last}
    options = {"mirror": url, "compress": True}
    fit(folder, saving=saving, options=options, max_epochs=2)
    before = files_of(folder)
    shutil.rmtree(folder)
    assert fit(folder, saving=saving, options=options, max_epochs=2).batches == 0
    assert files_of(folder) == before and len(before) == 3
    shutil.rmtree(folder)
    resumed = fit(folder, saving=saving, options=options)
    assert_same(resumed.state_dict(), fit(tmp_path / "unbroken", saving=saving).state_dict())
    assert (resumed.batches, tensorkeep.Checkpoint(f"{url}@best").step) == (8, 16)


def test_a_mirror_makes_up_for_damage_a_stale_folder_and_a_purge(folder, tmp_path):
    arguments = {"saving": {"save_top_k": -1, "save_last": True}, "options": {"mirror": tmp_path / "mirror"}}
    fit(folder, max_epochs=1, **arguments)
    shutil.copytree(folder, tmp_path / "stale")
    for data in folder.glob("tensorkeep/data/*.safetensors"):
        flip_bit(data)
    with pytest.warns(tensorkeep.FallbackWarning, match="in the mirror"):
        assert fit(folder, max_epochs=2, **arguments).batches == 8
    cli("verify", f"{folder}/last.ckpt")
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "stale", folder)
    assert fit(folder, callbacks=[after_batch(20, lambda _: shutil.rmtree(folder))], **arguments).batches == 8
    assert sorted(files_of(folder).values()) == [8, 16, 24, 24]


def test_metrics_go_into_the_run_and_survive_a_resume(folder):
    saving, run = {"monitor": "val_loss", "save_top_k": 4, "save_last": True}, folder / "tensorkeep"
    fit(folder, saving=saving, max_epochs=2, log_every_n_steps=5)
    module = fit(folder, saving=saving, max_epochs=4, log_every_n_steps=5)
    curves = tensorkeep.Run(run).history()
    assert curves["val_loss"] == ([8, 16, 24, 32], [1, 0, 1, 2])
    assert set(range(5, 32, 5)) <= set(curves["loss_step"][0]) and curves["loss_epoch"][0] == [8, 16, 24, 32]
    best = module.trainer.checkpoint_callback.best_model_path
    assert tensorkeep.Checkpoint(f"{run}@best") == tensorkeep.Checkpoint(best)
    assert "val_loss" in cli("ls", run) and "loss_step" in str(cli("plot", run, "--json"))


def test_a_score_is_not_carried_over_to_later_checkpoints(folder):
    fit(folder, saving={"every_n_train_steps": 2, "save_top_k": -1}, max_epochs=2)
    saved = tensorkeep.Run(folder / "tensorkeep").checkpoints()
    assert [checkpoint.step for checkpoint in saved if "val_loss" in checkpoint.metrics] == [8, 16]
    assert all("loss_step" in checkpoint.metrics for checkpoint in saved)


def test_a_file_that_is_deleted_by_hand_frees_its_room(folder):
    arguments = {"saving": {"monitor": "val_loss", "save_top_k": -1, "save_last": True}, "options": {"keep_last": 1}}
    fit(folder, **arguments)
    (folder / "epoch=1-step=16.ckpt").unlink()
    (folder / "epoch=0-step=8.ckpt").rename(folder / "first")
    flip_bit(folder / "epoch=2-step=24.ckpt", -5)
    fit(folder, max_epochs=4, **arguments)
    assert steps_of(folder / "tensorkeep") == [8, 24, 32, 32]


@contextlib.contextmanager
def held_saves():
    """No save is committed until the block ends."""
    go, link = threading.Event(), os.link

    def held_link(source, target, **options):
        if threading.current_thread() is not threading.main_thread():
            assert go.wait(60)
        link(source, target, **options)

    with mock.patch("os.link", held_link):
        try:
            yield
        finally:
            go.set()


def test_two_names_for_a_step_share_a_snapshot_but_not_what_has_changed(folder):
    class Large(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("large", noise(16, 0))

    def save_twice(trainer):
        allocate = tensorkeep.saving.snapshots.buffer.allocate_pages
        with (
            held_saves(),
            mock.patch("tensorkeep.saving.snapshots.buffer.allocate_pages", side_effect=allocate) as allocated,
        ):
            trainer.save_checkpoint(folder / "one.ckpt")
            trainer.lightning_module.net[0].bias.data.fill_(7)
            trainer.save_checkpoint(folder / "two.ckpt")
        assert 16 << 20 < sum(call.args[0] for call in allocated.call_args_list) < 18 << 20
        trainer.lightning_module.large.zero_()

    fit(folder, Large, callbacks=[after_batch(2, save_twice)], max_epochs=1)
    one, two = (tensorkeep.load(folder / f"{name}.ckpt")["state_dict"] for name in ("one", "two"))
    assert (two["net.0.bias"] == 7).all() and not (one["net.0.bias"] == 7).any()
    assert torch.equal(one["large"], noise(16, 0)) and torch.equal(two["large"], noise(16, 0))
    assert bytes_in(folder) < 35 << 20


@contextlib.contextmanager
def failing_commits(*attempts):
    link, count = os.link, iter(range(1, 1000))

    def failing_link(source, target, **options):
        if RECORD_NAME.fullmatch(os.path.basename(target)) and next(count) in attempts:
            raise OSError(errno.EIO, "Input/output error")
        link(source, target, **options)

    with mock.patch("os.link", failing_link), mock.patch("tensorkeep.saving.failure._PAUSE", 0):
        yield


@pytest.mark.parametrize(
    ("attempts", "options", "outcome"),
    [
        ([3], {}, "A second attempt succeeded"),
        ([6], {}, "A second attempt succeeded"),
        ([3], {"retry_for": "1h"}, "Training goes on"),
    ],
)
def test_a_failed_save_is_made_up_for(folder, caplog, attempts, options, outcome):
    with failing_commits(*attempts):
        fit(folder, options=options)
    assert outcome in caplog.text
    assert files_of(folder) == {"epoch=2-step=24.ckpt": 24, "last.ckpt": 24}


def test_another_runs_file_is_refused_and_nothing_stands_in_for_it(folder, tmp_path):
    fit(folder, max_epochs=1)
    fit(tmp_path / "theirs", max_epochs=1)
    shutil.copy(tmp_path / "theirs/last.ckpt", folder / "copied.ckpt")
    with pytest.raises(tensorkeep.NotFoundError, match="copied without its run"):
        fit(folder, start=folder / "copied.ckpt")
    with pytest.raises(tensorkeep.NotFoundError, match="copied without its run"):
        tensorkeep.load(folder / "copied.ckpt")
    cli("cp", tmp_path / "theirs", tmp_path / "moved/tensorkeep", "--all")
    shutil.copy(tmp_path / "theirs/last.ckpt", tmp_path / "moved")
    assert tensorkeep.Checkpoint(tmp_path / "moved/last.ckpt").step == 8


def test_a_save_that_fails_twice_ends_the_training(folder):
    with failing_commits(*range(3, 9)), pytest.raises(tensorkeep.CheckpointError, match="Input/output error"):
        fit(folder)
    assert fit(folder).batches == 16


def test_an_exception_in_a_batch_leaves_that_batch_to_come(tmp_path):
    def fail(*_):
        raise KeyError

    saving = {"save_last": True, "save_on_exception": True}
    unbroken = fit(tmp_path / "unbroken", saving=saving)
    for step in (2, 10):
        failing = lightning.pytorch.callbacks.LambdaCallback(
            on_after_backward=lambda trainer, _, step=step: trainer.global_step == step and fail()
        )
        with pytest.raises(KeyError):
            fit(tmp_path / str(step), saving=saving, callbacks=[failing])
        # The batch's forward pass has changed the buffers already.
        assert_same(*(dict(m.named_parameters()) for m in (fit(tmp_path / str(step), saving=saving), unbroken)))


def test_exact_resume_leaves_loader_and_generators_alone_between_batches(folder):
    def calls(batches):
        state_dict = tensorkeep.ResumableLoader.state_dict
        with (
            mock.patch.object(tensorkeep.ResumableLoader, "state_dict", autospec=True, side_effect=state_dict) as read,
            mock.patch("tensorkeep.state.kinds.generators.set_global_state") as reset,
        ):
            fit(folder / str(batches), max_epochs=1, limit_train_batches=batches)
        return read.call_count, reset.call_count

    assert calls(2) == calls(8)


def test_the_package_pytorch_lightning(folder):
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))

        def training_step(self, inputs):
            return self.net(inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def train(name, steps):
        pytorch_lightning.seed_everything(0)
        saving = pytorch_lightning.callbacks.ModelCheckpoint(folder / name, every_n_train_steps=3, save_last=True)
        plugin = TensorkeepCheckpointIO(mirror=folder / f"{name}-mirror")
        trainer = pytorch_lightning.Trainer(max_steps=steps, plugins=plugin, callbacks=[saving, ExactResume()], **QUIET)
        data = tensorkeep.ResumableLoader(DataLoader(torch.randn(16, 8), 4, shuffle=True))
        trainer.fit(module := Old(), data, ckpt_path="last")
        return module.state_dict()

    train("broken", 3)
    shutil.rmtree(folder / "broken")
    assert_same(train("broken", 9), unbroken := train("unbroken", 9))
    assert steps_of(folder / "broken-mirror")[-1] == 9
    assert_same(load_from_checkpoint(Old, folder / "broken/last.ckpt").state_dict(), unbroken)


def test_fabric_with_the_plugin(folder, tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        fabric = lightning.Fabric(accelerator="cpu", plugins=TensorkeepCheckpointIO(mirror=tmp_path / "mirror"))
        return fabric, {"model": fabric.setup(torch.nn.Linear(4, 4)), "step": seed}

    (fabric, saved), (later, fresh) = state(5), state(0)
    fabric.save(folder / "state.ckpt", saved)
    with pytest.warns(tensorkeep.UsageWarning, match="is not mirrored"):
        fabric.save(tmp_path / "elsewhere/state.ckpt", saved)
    shutil.rmtree(folder)
    later.load(folder / "state.ckpt", fresh)
    assert_same(fresh["model"].state_dict(), saved["model"].state_dict())
    assert fresh["step"] == tensorkeep.Checkpoint(folder / "state.ckpt").step == 5


def test_fabric_restores_nested_objects_in_place(folder):
    fabric = lightning.Fabric(accelerator="cpu", plugins=TensorkeepCheckpointIO())

    def make(seed):
        torch.manual_seed(seed)
        net, optimizer = fabric.setup(net := torch.nn.Linear(8, 1), torch.optim.Adam(net.parameters()))
        critic = {"model": net, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
        critic["step"] = 0
        for _ in range(seed):
            fabric_step(fabric, critic)
        return {"critic": critic, "more": [(torch.nn.Linear(2, 2), seed)], "noise": torch.Generator().manual_seed(seed)}

    saved, state = make(2), make(0)
    critic, net, noise = state["critic"], state["critic"]["model"], state["noise"]
    fabric.save(folder / "a.ckpt", saved)
    with pytest.raises(tensorkeep.MismatchError, match="has no 'critic/target'"):
        fabric.load(folder / "a.ckpt", {"critic": {"target": net}})
    fabric.load(folder / "a.ckpt", {"critic": {"target": net}, "actor": [net]}, strict=False)
    fabric.load(folder / "a.ckpt", state)
    assert state["critic"] is critic and critic["model"] is net and state["noise"] is noise
    for name, trained in (("b", saved), ("c", state)):
        fabric_step(fabric, trained["critic"])
        fabric.save(folder / f"{name}.ckpt", trained)
    assert_same(tensorkeep.load(folder / "c.ckpt"), tensorkeep.load(folder / "b.ckpt"))


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_tuner_leaves_nothing_and_its_checkpoint_is_never_the_latest(folder, tmp_path, search):
    class Tunable(Noisy):
        lr, batch_size = 0.01, 4

    def tune():
        plugin = TensorkeepCheckpointIO(mirror=tmp_path / "mirror", delta="state_dict", on_save=reports.append)
        callbacks = [ModelCheckpoint(folder, save_last=True), ExactResume()]
        trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, plugins=plugin, callbacks=callbacks, **QUIET)
        before = copy.deepcopy((module := Tunable()).state_dict())
        getattr(Tuner(trainer), search)(module, **{"num_training" if search == "lr_find" else "max_trials": 2})
        assert_same(module.state_dict(), before)

    reports = []
    tune()
    assert not list(folder.glob("*")) and not (tmp_path / "mirror").exists()
    fit(folder, max_epochs=1)
    files = set(folder.rglob("*"))
    tune()
    assert set(folder.rglob("*")) == files and tensorkeep.Checkpoint(folder).step == 8 and not reports


def test_what_cannot_work_is_refused_with_the_fix(folder):
    trainer = lightning.Trainer(strategy=ModelParallelStrategy(), plugins=[TensorkeepCheckpointIO()], **QUIET)
    with pytest.raises(tensorkeep.CheckpointError, match=r"support ModelParallelStrategy.*with_tensorkeep"):
        trainer.fit(Noisy())
    with pytest.raises(TypeError, match="monitor="):
        TensorkeepCheckpointIO(best="val_loss:min")
    with pytest.raises(TypeError, match="mirorr"):
        TensorkeepCheckpointIO(mirorr="elsewhere")
    with pytest.raises(TypeError, match="TensorkeepCheckpointIO"):
        with_tensorkeep(DDPStrategy)
    with pytest.raises(ValueError, match="export"):
        with_tensorkeep(FSDPStrategy)(state_dict_type="full")
    with pytest.raises(TypeError, match="needs a Trainer"):
        with_tensorkeep(lightning.fabric.strategies.FSDPStrategy, signals=[signal.SIGTERM])
    with pytest.raises(tensorkeep.CheckpointError, match="one dirpath"):
        fit(folder, options={"mirror": folder / "mirror"}, callbacks=[ModelCheckpoint(folder / "b", monitor="loss")])
    plugin = TensorkeepCheckpointIO(signals=[signal.SIGTERM])
    with pytest.raises(tensorkeep.CheckpointError, match="needs a ModelCheckpoint"):
        lightning.Trainer(plugins=plugin, enable_checkpointing=False, **QUIET).fit(Noisy())
    spawning = lightning.Trainer(plugins=plugin, strategy="ddp_spawn", accelerator="cpu", devices=2, **QUIET)
    with (
        mock.patch.object(spawning.strategy.launcher, "launch", lambda run, *args, trainer: run(*args)),
        pytest.raises(tensorkeep.CheckpointError, match="Use strategy='ddp'"),
    ):
        spawning.fit(Noisy())


# On several ranks. Starting them is slow, so each start goes through many cases.


class Fsdp2(Noisy):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def on_the_cpu(strategy):
    class OnTheCpu(strategy):
        def barrier(self, *_, **__):
            torch.distributed.barrier()

        def _setup_model(self, module):
            return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)

        setup_module = _setup_model

    return OnTheCpu


def fit_on_ranks(kind, folder, signal_at=None, *, options=None, is_stock=False, **arguments):
    ranks, options = torch.distributed.get_world_size(), options or {}
    strategy, module = "ddp", Fsdp2 if kind == "fsdp2" else Noisy
    if kind != "ddp":
        cls = ModelParallelStrategy if kind == "fsdp2" else on_the_cpu(FSDPStrategy)
        settings = {"data_parallel_size": ranks, "tensor_parallel_size": 1} if kind == "fsdp2" else {}
        strategy = (cls if is_stock else with_tensorkeep(cls, **options))(**settings)
    return fit(folder, lambda: module(signal_at), options=options, strategy=strategy, devices=ranks, **arguments)


def local_state(module):
    optimizer = module.trainer.optimizers[0]
    tensors = [
        *module.parameters(),
        *module.buffers(),
        *(t for state in optimizer.state.values() for t in state.values()),
    ]
    return [(tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone() for tensor in tensors]


def on_rank_0(action, *arguments):
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        action(*arguments)
    torch.distributed.barrier()


def fabric_state(kind, seed, **options):
    torch.manual_seed(seed)
    ranks, strategies = torch.distributed.get_world_size(), lightning.fabric.strategies
    if kind == "fsdp2":
        cls = with_tensorkeep(strategies.ModelParallelStrategy, **options)
        strategy = cls(lambda module, mesh: fully_shard(module, mesh=mesh["data_parallel"]), ranks, 1)
    else:
        strategy = with_tensorkeep(on_the_cpu(strategies.FSDPStrategy), **options)()
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks, strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(torch.nn.Sequential(torch.nn.Linear(8, 7), torch.nn.Linear(7, 1)))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return fabric, {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def fabric_step(fabric, state):
    fabric.backward(state["model"](torch.full((2, 8), 1.0 + fabric.global_rank)).square().mean())
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["schedule"].step()
    state["step"] += 1


def two_ranks(rank, root):
    assert not hasattr(lightning.pytorch.strategies.Strategy.connect, "__wrapped__"), "importing has patched Lightning"
    sync = os.fsync
    os.fsync = lambda descriptor: time.sleep(0.002) or sync(descriptor)  # so that rank 0 ends well after rank 1
    for kind in ("ddp", "fsdp2", "fsdp1"):
        folder, options = f"{root}/{kind}", {"mirror": f"{root}/{kind}-mirror", "signals": [signal.SIGTERM]}
        unbroken = fit_on_ranks(kind, f"{folder}-unbroken", max_epochs=2)
        assert tensorkeep.load(f"{folder}-unbroken/last.ckpt")["global_step"] == 16
        with pytest.raises(tensorkeep.Preempted):
            fit_on_ranks(kind, folder, 11, options=options, max_epochs=2)
        on_rank_0(shutil.rmtree, folder)
        resumed = fit_on_ranks(kind, folder, options=options, max_epochs=2)
        assert_same(local_state(resumed), local_state(unbroken), kind)
        assert resumed.batches == 5
        saved = tensorkeep.Checkpoint(f"{folder}/last.ckpt")
        assert (saved.metrics["val_loss"], saved.provenance.world_size) == (0, 1 if kind == "ddp" else 2)

    folder = f"{root}/stock"
    fit_on_ranks("fsdp2", folder, is_stock=True, max_epochs=1)
    with failing_commits(1):
        assert fit_on_ranks("fsdp2", folder, max_epochs=2).batches == 8
    assert os.listdir(f"{folder}/last.ckpt") == ["checkpoint.tensorkeep"]
    assert fit_on_ranks("fsdp2", folder).batches == 8

    for kind in ("fsdp2", "fsdp1"):
        folder, saving = f"{root}/{kind}-damaged", {"save_top_k": -1, "every_n_train_steps": 3}
        unbroken = fit_on_ranks(kind, folder, saving=saving, max_epochs=1)
        on_rank_0(flip_bit, largest_file(f"{folder}/tensorkeep", 2))
        resumed = fit_on_ranks(kind, folder, saving=saving, max_epochs=1, start=f"{folder}/epoch=0-step=6.ckpt")
        assert_same((resumed.batches, local_state(resumed)), (5, local_state(unbroken)), kind)

        folder, mirror = f"{root}/{kind}-fabric", f"{root}/{kind}-fabric-mirror"
        (fabric, state), (later, fresh) = fabric_state(kind, 0, mirror=mirror), fabric_state(kind, 1, mirror=mirror)
        fabric_step(fabric, state)
        with held_saves():
            fabric.save(f"{folder}/1.ckpt", state | {"rank": rank})
            fabric_step(fabric, state)
            assert not os.path.exists(f"{folder}/1.ckpt")
        fabric.save(f"{folder}/2.ckpt", state)
        fabric.strategy.finish_saves()
        on_rank_0(shutil.rmtree, folder)
        with pytest.raises(tensorkeep.MismatchError, match="has no 'more'"):
            later.load(f"{folder}/1.ckpt", fresh | {"more": 0})
        assert later.load(f"{folder}/1.ckpt", {"model": fresh["model"]}).keys() == {"schedule", "step", "rank"}
        assert later.load(f"{folder}/1.ckpt", fresh) == {"rank": rank}
        fabric_step(later, fresh)
        later.save(f"{folder}/again.ckpt", fresh)
        later.strategy.finish_saves()
        assert_same(tensorkeep.load(f"{folder}/again.ckpt"), tensorkeep.load(f"{folder}/2.ckpt"))

        fabric.save(f"{folder}/nested.ckpt", {"agent": state, "all": [state["model"], 7]})
        fabric.strategy.finish_saves()
        later, fresh = fabric_state(kind, 2)
        nested, model = {"agent": fresh}, fresh["model"]
        later.load(f"{folder}/nested.ckpt", nested)
        assert nested["agent"] is fresh and fresh["model"] is model
        later.save(f"{folder}/flat.ckpt", fresh)
        later.strategy.finish_saves()
        assert_same(tensorkeep.load(f"{folder}/flat.ckpt"), tensorkeep.load(f"{folder}/2.ckpt"))
    fit_on_ranks("fsdp2", f"{root}/ended", 2, options={"signals": [signal.SIGTERM]})


def three_ranks(rank, root):
    parts = ["state_dict", "optimizer_states", "lr_schedulers"]
    for kind in ("fsdp2", "fsdp1"):
        module = fit_on_ranks(kind, f"{root}/{kind}", max_epochs=2)
        module.trainer.save_checkpoint(f"{root}/{kind}/three.ckpt")
        assert module.batches == 0 and tensorkeep.Checkpoint(f"{root}/{kind}/three.ckpt").provenance.world_size == 3
        assert_same(*(tensorkeep.load(f"{root}/{kind}/{name}.ckpt", only=parts) for name in ("three", "last")))
        assert fit_on_ranks(kind, f"{root}/{kind}").batches == 8

        folder = f"{root}/{kind}-fabric"
        fabric, state = fabric_state(kind, 2)
        fabric.load(f"{folder}/2.ckpt", state)
        fabric.save(f"{folder}/three.ckpt", state)
        fabric.strategy.finish_saves()
        assert_same(tensorkeep.load(f"{folder}/three.ckpt"), tensorkeep.load(f"{folder}/2.ckpt"))


def test_on_two_ranks_and_then_on_three_and_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    on_ranks(2, two_ranks, tmp_path, statuses=[143, 143], frameworks=True)
    on_ranks(3, three_ranks, tmp_path, frameworks=True)
    assert fit(tmp_path / "fsdp2", max_epochs=4).batches == 8


class Tempered(lightning.LightningModule):
    """Its optimizer also trains a temperature that is none of its parameters, and later gets a second group."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1)
        self.outside = [torch.nn.Parameter(torch.ones(1))]

    def on_train_batch_start(self, *_):
        if self.global_step == 1 and not self.body.weight.requires_grad:
            self.trainer.optimizers[0].add_param_group({"params": self.body.requires_grad_(True).parameters()})

    def training_step(self, rows):
        return (self.head(self.body(rows)) * self.outside[0] - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([*self.head.parameters(), *self.outside], 0.1)


def test_what_an_optimizer_trains_beyond_the_module_resumes(tmp_path):
    def fit(folder, start=None):
        lightning.seed_everything(0)
        callbacks = [ModelCheckpoint(tmp_path / folder, every_n_train_steps=2, save_top_k=-1), ExactResume()]
        options = {"max_epochs": 1, "accumulate_grad_batches": 2, "callbacks": callbacks, **QUIET}
        data = tensorkeep.ResumableLoader(DataLoader(torch.randn(16, 2), 2))
        lightning.Trainer(plugins=[TensorkeepCheckpointIO()], **options).fit(model := Tempered(), data, ckpt_path=start)
        return model.state_dict(), model.outside[0].item()

    unbroken = fit("unbroken")
    assert_same(fit("resumed", tmp_path / "unbroken" / "epoch=0-step=2.ckpt"), unbroken)
    assert unbroken[1] != 1
