"""A tiny module for Lightning, on any number of ranks."""

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Noisy(lightning.LightningModule):
    """Three batches are an epoch."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Dropout(0.2), torch.nn.Linear(12, 2))

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, inputs):
        self.log("loss", loss := self.net(inputs).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        ranks = self.trainer.world_size
        rows = torch.randn(12 * ranks, 8, generator=torch.Generator().manual_seed(0))
        sampler = DistributedSampler(rows, ranks, self.global_rank)
        return tensorkeep.ResumableLoader(DataLoader(rows, 4, sampler=sampler))


def shards_of(module):
    """This rank's part of each parameter, under FSDP2 and ZeRO-3 too."""
    shards = {name: getattr(value, "ds_tensor", value) for name, value in module.named_parameters()}
    return {name: getattr(value, "_local_tensor", value).detach().clone() for name, value in shards.items()}
