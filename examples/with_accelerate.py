"""An Accelerate loop with tensorkeep, on one process or under `accelerate launch`.

python examples/with_accelerate.py runs/accelerate
"""

import sys

import accelerate
import torch
from torch.utils.data import DataLoader

import tensorkeep
from tensorkeep.integrations.accelerate import track_accelerator


def train(folder, **options):
    accelerator = accelerate.Accelerator(**options)
    accelerate.utils.set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    loader = DataLoader(torch.randn(160, 8), 16, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    with tensorkeep.Run(folder, save_every=4, keep_last=3) as run:
        track_accelerator(run, accelerator)
        step = run.resume()
        for _ in loader.epochs(3):
            for inputs in loader:
                accelerator.backward((model(inputs)[:, 0] - inputs.sin().sum(1)).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
                run.end_step(step)
        run.save(step)


if __name__ == "__main__":
    train(sys.argv[1])
