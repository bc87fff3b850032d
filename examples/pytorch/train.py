"""Trains a convolutional network on handwritten digits. Kill it at any moment and run it again: the digest that it
prints at the end is always the same.

    python examples/pytorch/train.py [--server HOST:PORT]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optstate.torch

DIGITS = Path(__file__).parent.parent / "digits" / "digits.csv.gz"


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    """Returns the rows to train on, and those held out."""
    table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.int64))
    images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64]
    held = torch.arange(len(table)) % 5 == 0
    return TensorDataset(images[~held], labels[~held]), TensorDataset(images[held], labels[held])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", help="a running server; without one, the run is kept in ./optstate-data")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    training, held_out = load_digits()
    model, loader = build_model(), DataLoader(training, batch_size=64, shuffle=True)

    client = optstate.connect(arguments.server) if arguments.server else optstate.local("optstate-data")
    optimizer = optstate.torch.SGD(
        model.named_parameters(),
        lr=0.05,
        momentum=0.9,
        nesterov=True,
        weight_decay=1e-4,
        client=client,
        session="pytorch-digits",
        resume=True,
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)
    optimizer.attach(model, scheduler)
    print(f"starting at step {optimizer.step_count}")

    for epoch in optimizer.epochs(arguments.epochs):
        model.train()
        for images, labels in optimizer.batches(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.log(loss=loss)
            optimizer.step()
        scheduler.step()

        model.eval()
        images, labels = held_out.tensors
        print(f"epoch {epoch}: accuracy {(model(images).argmax(1) == labels).float().mean():.3f}")
    print(f"digest {optimizer.session.digest()}")


if __name__ == "__main__":
    main()
