"""Sweep three learning rates, branch the best into a decay phase, and average that phase's last checkpoints.

python examples/sweep.py runs/sweep    # Kill it at any time, and run it again.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import tensorkeep

RATES = (1e-4, 1e-2, 1.0)
STEPS, DECAY_STEPS = 120, 60


def problem(count: int, generator: torch.Generator | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(count, 8, generator=generator)
    return inputs, (inputs[:, :1] * inputs[:, 1:2]).tanh()


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))


@torch.no_grad()
def score(model: nn.Module) -> float:
    inputs, targets = problem(1000, torch.Generator().manual_seed(1))
    return nn.functional.mse_loss(model(inputs), targets).item()


def train(location: Path, rate: float, start_from: str | None = None) -> None:
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0 if start_from else 1.0, DECAY_STEPS)
    with tensorkeep.Run(location, config={"lr": rate}, save_every=10, keep_last=3, best="val_loss:min") as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        if start_from:
            run.resume(start_from=start_from, fresh="scheduler")
        for step in run.steps(STEPS + DECAY_STEPS if start_from else STEPS):
            inputs, targets = problem(64)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
            if step % 10 == 0:
                run.log(step, val_loss=score(model))


def main(folder: Path) -> None:
    for rate in RATES:
        train(folder / "rates" / f"lr-{rate:g}", rate)
    sweep = tensorkeep.Sweep(folder / "rates")
    print(sweep)
    best = sweep.table(sort="val_loss")[0]

    train(folder / "decay", best["lr"], start_from=best["run"])

    averaged = folder / "averaged.safetensors"
    tensorkeep.average(tensorkeep.Run(folder / "decay").checkpoints()[-3:], averaged, part="model")
    sources = {"best of the sweep": best["run"], "after the decay": folder / "decay", "averaged": averaged}
    for name, source in sources.items():
        model = new_model()
        tensorkeep.load_into(model, source)
        print(f"{name}: {score(model):.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
