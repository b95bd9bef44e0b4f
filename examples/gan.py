"""A GAN that learns a ring of points, with an averaged generator, kept together as a Bundle.

python examples/gan.py runs/gan
"""

import math
import sys

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tensorkeep


def perceptron(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Gan(tensorkeep.Bundle):
    def build(self, config):
        self.generator = perceptron(config.latent, config.width, 2)
        self.critic = perceptron(2, config.width, 1)
        self.average = AveragedModel(self.generator, multi_avg_fn=get_ema_multi_avg_fn(0.98))
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), config.lr / 10, betas=(0.5, 0.999))
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), config.lr, betas=(0.5, 0.999))
        self.probe = torch.randn(500, config.latent)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def train(location):
    torch.manual_seed(0)
    gan = Gan({"latent": 4, "width": 64, "lr": 3e-3})
    with tensorkeep.Run(location, save_every=100, keep_last=2, config=gan.config) as run:
        run.track(gan=gan)
        for step in run.steps(800):
            angles = 2 * math.pi * torch.rand(128)
            real = torch.stack([angles.cos(), angles.sin()], 1)
            fake = gan.generator(torch.randn(128, gan.config.latent))
            critic_loss = softplus(-gan.critic(real)).mean() + softplus(gan.critic(fake.detach())).mean()
            run.log(step, critic_loss=descend(gan.critic_optimizer, critic_loss))
            run.log(step, generator_loss=descend(gan.generator_optimizer, softplus(-gan.critic(fake)).mean()))
            gan.average.update_parameters(gan.generator)
            if step % 100 == 0:
                print(f"step {step}: critic_loss {critic_loss.item():.3f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
    trained = Gan.from_checkpoint(sys.argv[1], only=["average", "probe"]).eval()
    print(f"mean radius of the samples: {trained.average(trained.probe).norm(dim=1).mean():.2f}, of the data: 1.00")
