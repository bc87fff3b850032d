"""Trains a network on handwritten digits with two stock optimizers. Kill it at any moment and run it again: the loss
that it prints at the end is always the same.

    python examples/run/train.py
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optstate.torch

DIGITS = Path(__file__).parent.parent / "digits" / "digits.csv.gz"


def main() -> None:
    torch.manual_seed(0)
    table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.int64))
    images, labels, held = table[:, :64] / 16, table[:, 64], torch.arange(len(table)) % 5 == 0
    loader = DataLoader(TensorDataset(images[~held], labels[~held]), batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    matrices = torch.optim.RAdam([p for p in model.parameters() if p.dim() == 2], lr=0.02)
    biases = torch.optim.SGD([p for p in model.parameters() if p.dim() == 1], lr=0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(matrices, T_max=20)

    @torch.no_grad()
    def evaluate() -> float:
        return nn.functional.cross_entropy(model.eval()(images[held]), labels[held]).item()

    run = optstate.torch.Run(
        optstate.local("optstate-data"),
        "run",
        model=model,
        matrices=matrices,
        biases=biases,
        scheduler=scheduler,
        keep_best={"val_loss": "min"},
    )
    for _ in run.epochs(20):
        model.train()
        for inputs, targets in run.batches(loader):
            model.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            matrices.step()
            biases.step()
            run.log(loss=loss)
        scheduler.step()
        run.log(val_loss=evaluate())
    print(f"step {run.step_count}: held-out loss {evaluate():.8f}")


if __name__ == "__main__":
    main()
