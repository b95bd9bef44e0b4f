import os
import runpy
import shutil
import threading
import time
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from ranks import on_ranks
from servers import free_port
from support import ROOT, assert_same, cli, flip_bit, largest_file, run_python, steps_of
from torch.utils.data import DataLoader

import tensorkeep
from tensorkeep.integrations.lightning import ExactResume, TensorkeepCheckpointIO, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
KILLED_IN_A_SAVE = """
    import os, runpy, signal, sys
    sync, doomed = os.fsync, sys.argv[1]
    def fsync(descriptor):
        if f"/data/{int(doomed):08d}-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)
    os.fsync, sys.argv = fsync, sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def example(name):
    return runpy.run_path(str(ROOT / f"examples/with_{name}.py"))


def kill_and_damage(name, folder, run, doomed, damaged, *arguments):
    run_python(KILLED_IN_A_SAVE, doomed, ROOT / f"examples/with_{name}.py", folder, *arguments, status=-9)
    assert tensorkeep.Checkpoint(run).source.endswith(f"#{doomed - 1}")
    flip_bit(largest_file(run, damaged))


def test_lightning_killed_and_damaged(tmp_path, folder):
    kill_and_damage("lightning", folder, folder / "tensorkeep", 9, 7)
    train = example("lightning")["train"]
    with pytest.warns(UserWarning, match="Using the checkpoint of step 12"):
        resumed = train(folder)
    assert_same(resumed.state_dict(), train(tmp_path / "unbroken").state_dict())


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 5}, {"monitor": "val_loss"}])
def test_lightning_resumes_exactly_from_every_checkpoint(tmp_path, saving):
    def fit(folder, start=None):
        lightning.seed_everything(int(start is not None))
        callbacks = [ModelCheckpoint(tmp_path / folder, save_top_k=-1, **saving), ExactResume()]
        trainer = lightning.Trainer(max_epochs=3, plugins=[TensorkeepCheckpointIO()], callbacks=callbacks, **QUIET)
        trainer.fit(model := example("lightning")["Regression"](), ckpt_path=start)
        return model.state_dict()

    unbroken, starts = fit("unbroken"), sorted((tmp_path / "unbroken").glob("epoch=[01]*.ckpt"))
    assert len(starts) >= 2
    for start in starts:
        assert_same(fit(start.name, start), unbroken, start.name)


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("own_generator", [False, True])
def test_lightning_resumes_exactly_after_an_exception_and_at_an_epochs_end(tmp_path, reload, own_generator):
    class Shuffled(example("lightning")["Regression"]):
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


def test_lightning_around_a_fit(folder, tmp_path):
    class Slashed(example("lightning")["Regression"]):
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
    assert "one of the runs in it: 'tensorkeep'" in cli("verify", folder, status=1)
    trainer.save_checkpoint(tmp_path / "release" / "final.ckpt")
    shutil.copytree(tmp_path / "release", tmp_path / "copy")
    assert_same(tensorkeep.load(tmp_path / "copy" / "final.ckpt")["state_dict"], model.state_dict())


def test_lightning_top_k_best_loading_and_export(folder, tmp_path):
    regression = example("lightning")["Regression"]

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
    with mock.patch("os.link", side_effect=OSError(5, "Input/output error")), pytest.raises(tensorkeep.CheckpointError):
        plugin.save_checkpoint({"w": 2}, folder / "last.ckpt")
        plugin.remove_checkpoint(folder / "a.ckpt")
        plugin.teardown()
    assert tensorkeep.load(folder / "a.ckpt") == {"w": 1} and not (folder / "last.ckpt").exists()


def test_lightning_stores_the_fields_of_an_object_or_says_that_it_does_not(folder):
    class Scale:
        pass

    scale = Scale()
    scale.mean = 3.5
    with pytest.warns(tensorkeep.StateWarning, match=r"scale loads as an Opaque.*\n.*guard is a .*only the name"):
        TensorkeepCheckpointIO().save_checkpoint({"scale": scale, "guard": threading.Lock()}, folder / "a.ckpt")
    assert tensorkeep.load(folder / "a.ckpt")["scale"].mean == 3.5
    tensorkeep.register(Scale)
    assert type(tensorkeep.load(folder / "a.ckpt")["scale"]) is Scale


def lightning_ddp(rank, folder):
    train, sync = example("lightning")["train"], os.fsync
    os.fsync = lambda descriptor: time.sleep(0.02) or sync(descriptor)  # so that rank 0 ends well after rank 1
    unbroken = train(f"{folder}/run", devices=2, strategy="ddp", accelerator="cpu", limit_train_batches=5).state_dict()
    assert tensorkeep.load(f"{folder}/run/last.ckpt")["global_step"] == 12
    assert_same(train(f"{folder}/run", devices=2, strategy="ddp", accelerator="cpu").state_dict(), unbroken)


def test_on_two_processes(folder, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    on_ranks(2, lightning_ddp, folder)


def test_an_unserved_strategy_is_refused_by_name():
    trainer = lightning.Trainer(
        strategy=lightning.pytorch.strategies.ModelParallelStrategy(), plugins=[TensorkeepCheckpointIO()], **QUIET
    )
    with pytest.raises(tensorkeep.CheckpointError, match="ModelParallelStrategy"):
        trainer.fit(example("lightning")["Regression"]())
