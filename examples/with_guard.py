"""One row of the data is poisoned, and turns the weights to NaN. The guard goes back, drops its batch and finishes.

python examples/with_guard.py runs/guarded
torchrun --nproc-per-node 2 examples/with_guard.py runs/guarded
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep

STEPS, POISONED = 120, 1401


def train(location):
    torch.manual_seed(0)
    rows = torch.randn(4000, 8)
    rows[POISONED, 0] = float("inf")
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
    distributed = torch.distributed.is_initialized()
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    sampler = DistributedSampler(rows, shuffle=False) if distributed else None
    data = tensorkeep.ResumableLoader(DataLoader(rows, 16, sampler=sampler))

    with tensorkeep.Run(location, save_every=10, keep_last=2, guard=tensorkeep.Guard("loss", spike=True)) as run:
        run.track(model=model, optimizer=optimizer, data=data)
        for step in run.steps(STEPS):
            batch = next(data)
            loss = (model(batch)[:, 0] - batch.sin().sum(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(step, loss=loss)
    print(f"step {STEPS}: loss {run.history()['loss'][1][-1]:.3f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    train(sys.argv[1])
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
