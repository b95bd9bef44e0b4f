"""Lightning with tensorkeep: kill it, start it again, and it ends as an unbroken run would.

python examples/with_lightning.py runs/lightning
"""

import signal
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep
from tensorkeep.integrations.lightning import ExactResume, TensorkeepCheckpointIO


class Regression(lightning.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(width, 1)
        )

    def training_step(self, inputs):
        return (self.net(inputs)[:, 0] - inputs.sin().sum(1)).square().mean()

    def validation_step(self, inputs):
        self.log("val_loss", self.training_step(inputs), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def train_dataloader(self):
        rows = torch.randn(160, 8, generator=torch.Generator().manual_seed(0))
        sampler = DistributedSampler(rows, self.trainer.world_size, self.global_rank)
        return tensorkeep.ResumableLoader(DataLoader(rows, 16, sampler=sampler))

    def val_dataloader(self):
        return DataLoader(torch.randn(32, 8, generator=torch.Generator().manual_seed(1)), 16)


def train(folder, **options):
    lightning.seed_everything(0)
    saving = ModelCheckpoint(folder, every_n_train_steps=4, save_last=True)
    plugin = TensorkeepCheckpointIO(signals=[signal.SIGTERM])
    trainer = lightning.Trainer(
        max_epochs=3, logger=False, plugins=[plugin], callbacks=[saving, ExactResume()], **options
    )
    model = Regression()
    trainer.fit(model, ckpt_path="last")
    return model


if __name__ == "__main__":
    tensorkeep.save(train(sys.argv[1]), f"{sys.argv[1]}/final.safetensors")
