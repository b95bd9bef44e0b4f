"""An image classifier trained by epochs, with augmentation in two loader workers. Needs scikit-learn.

python examples/digits.py runs/digits
"""

import random
import sys

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import tensorkeep

EPOCHS = 6


class Augmented(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        shifted = self.images[index].roll(random.choice([-1, 0, 0, 1]), dims=-1)
        return shifted * np.random.uniform(0.8, 1.2) + 0.05 * torch.randn_like(shifted), self.labels[index]


def train(location):
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
    loader = DataLoader(Augmented(images[:1500], labels[:1500]), batch_size=32, shuffle=True, num_workers=2)
    data = tensorkeep.ResumableLoader(loader)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1152, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    with tensorkeep.Run(location, save_every=20, keep_last=2, best="accuracy:max") as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, data=data)
        step = run.resume()
        for epoch in data.epochs(EPOCHS):
            model.train()
            for inputs, targets in data:
                loss = nn.functional.cross_entropy(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                run.log(step, loss=loss)
                run.end_step(step)
            scheduler.step()
            with torch.no_grad():
                accuracy = (model.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean()
            run.save(step, metrics={"accuracy": accuracy})
            print(f"epoch {epoch}: accuracy {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
