"""The doors treat SIGHUP, secrets and odd names as a `Run` does."""

import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from support import cli

import tensorkeep
from tensorkeep.integrations.lightning import TensorkeepCheckpointIO, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

MADE_UP = "n0tReal"
METRIC = "caf\udce9"


class Module(lightning.LightningModule):
    def __init__(self, settings=None, hang_up_at=None, **more):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, inputs):
        if self.global_step == self.hparams.hang_up_at:
            signal.raise_signal(signal.SIGHUP)
        self.log(METRIC, 1.0)
        return self.net(inputs).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(folder, module, **options):
    saving = ModelCheckpoint(folder, "best", monitor=METRIC, every_n_train_steps=2, save_last=True)
    plugins = [TensorkeepCheckpointIO(**options)]
    trainer = lightning.Trainer(
        max_steps=6, plugins=plugins, callbacks=[saving], logger=False, enable_progress_bar=False
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(9, 1)))
    return trainer


def test_lightnings_hyperparameters(folder, monkeypatch):
    monkeypatch.setenv("PLAIN", "from-" + MADE_UP)
    config = OmegaConf.create({"root": "${oc.env:PLAIN}", "model": {"data": "${root}/a"}})
    with pytest.warns(tensorkeep.UsageWarning, match="hyper_parameters/api_key") as caught:
        fit(folder, Module(config.model, api_key=MADE_UP))
    assert sum("look like secrets" in str(warning.message) for warning in caught) == 1
    assert MADE_UP not in cli("show", folder, "--json")
    monkeypatch.setenv("PLAIN", "elsewhere")
    loaded = load_from_checkpoint(Module, folder / "last.ckpt").hparams
    assert (loaded.settings.data, loaded.api_key) == ("elsewhere/a", MADE_UP)


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="This system has no SIGHUP.")
def test_lightning_saves_at_a_hangup_unless_it_is_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(tmp_path / "nohup", Module(hang_up_at=2), signals=[signal.SIGHUP]).global_step == 6
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with pytest.raises(tensorkeep.Preempted) as ended:
            fit(tmp_path / "terminal", Module(hang_up_at=2), signals=[signal.SIGHUP])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert ended.value.step == tensorkeep.Checkpoint(tmp_path / "terminal").step == 3
