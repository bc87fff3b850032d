"""Fits a curve with Lightning, which keeps its own checkpoints. A second run continues from the last one.

python examples/lightning/train.py
"""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import optstate.torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.network(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        client = optstate.local("optstate-data") if self.global_rank == 0 else None
        return optstate.torch.SGD(
            self.named_parameters(), lr=0.03, momentum=0.9, client=client, session="lightning", resume="harness"
        )


def main() -> None:
    lightning.seed_everything(0)
    inputs = torch.rand(256, 1) * 6 - 3
    checkpoints = ModelCheckpoint("checkpoints", save_last=True)
    last = Path("checkpoints/last.ckpt")
    trainer = lightning.Trainer(max_epochs=20, callbacks=[checkpoints], logger=False)
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32)
    trainer.fit(Regression(), loader, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
