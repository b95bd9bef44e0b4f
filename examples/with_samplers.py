"""A trainer publishes its weights at every step, and samplers keep up with it by fetching only what has changed.

python examples/with_samplers.py train s3://bucket/policy
python examples/with_samplers.py sample s3://bucket/policy    # any number, begun before or after the trainer
"""

import copy
import hashlib
import sys

import torch
from torch import nn

import tensorkeep

STEPS = 60


def new_policy() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


def report(step: int | None, policy: nn.Module) -> None:
    weights = torch.cat([parameter.detach().flatten() for parameter in policy.parameters()])
    print(step, hashlib.sha256(weights.view(torch.uint8).numpy()).hexdigest(), flush=True)


def train(location: str, steps: int = STEPS, after_step=report) -> None:
    master = new_policy()
    optimizer = torch.optim.AdamW(master.parameters(), lr=1e-6)
    policy = copy.deepcopy(master).bfloat16()
    with tensorkeep.Run(location, delta="model", save_every=1, keep_last=3) as run:
        run.track(model=policy)
        for step in run.steps(steps):
            optimizer.zero_grad()
            master(torch.randn(32, 256)).square().mean().backward()
            optimizer.step()
            policy.load_state_dict(master.state_dict())
            after_step(step, policy)


def sample(location: str, steps: int = STEPS) -> None:
    policy = new_policy().bfloat16()
    for checkpoint in tensorkeep.follow(location, timeout="5min"):
        try:
            tensorkeep.load_into(policy, checkpoint)
        except tensorkeep.NotFoundError:  # It has been pruned meanwhile, so a newer one is waiting.
            continue
        report(checkpoint.step, policy)
        if checkpoint.step == steps:
            return


if __name__ == "__main__":
    {"train": train, "sample": sample}[sys.argv[1]](sys.argv[2])
