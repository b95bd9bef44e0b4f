"""Sweep three learning rates, branch the best into a decay phase, and average that phase's last checkpoints.

python examples/sweep.py runs/sweep    # Kill it at any time, and run it again.
"""

import json
import subprocess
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


def command(*arguments: object) -> str:
    words = [sys.executable, "-m", "tensorkeep", *map(str, arguments)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(folder: Path) -> None:
    for rate in RATES:
        train(folder / "rates" / f"lr-{rate:g}", rate)
    print(command("ls", folder / "rates", "--sort", "val_loss"))
    best = json.loads(command("ls", folder / "rates", "--sort", "val_loss", "--json"))["runs"][0]["run"]

    train(folder / "decay", tensorkeep.Checkpoint(best).config.lr, start_from=best)

    averaged = folder / "averaged.safetensors"
    tensorkeep.average(tensorkeep.Run(folder / "decay").checkpoints()[-3:], averaged, part="model")
    for name, source in (("best of the sweep", best), ("after the decay", folder / "decay"), ("averaged", averaged)):
        model = new_model()
        tensorkeep.load_into(model, source)
        print(f"{name}: {score(model):.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
