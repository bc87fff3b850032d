"""One DiLoCo worker. Started again under the same name, it continues where the run is."""

import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import optstate
import optstate.torch

WORKERS, ROUNDS, STEPS, BATCH = 3, 20, 15, 32


def load_digits() -> tuple[Tensor, Tensor]:
    """Returns the rows to train on and those that are held out. The last column is the label."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).parent.parent / "digits/digits.csv.gz", int, delimiter=","))
    held_out = torch.arange(len(rows)) % 5 == 0
    return rows[~held_out], rows[held_out]


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def train(address: str, session: str, index: int, die_in_round: int | None = None) -> None:
    torch.set_num_threads(1)
    shard = load_digits()[0][index::WORKERS]
    model = network()
    inner = torch.optim.AdamW(model.parameters(), lr=0.002)
    loader = DataLoader(TensorDataset(shard[:, :-1] / 16, shard[:, -1]), BATCH, shuffle=True, drop_last=True)
    rounds: dict[str, Any] = {
        "session": session,
        "worker": index,
        "workers": WORKERS,
        "every": STEPS,
        "weight": len(shard),
    }
    with (
        optstate.connect(address) as client,
        # At a site of its own, a worker would keep its run nearby, with optstate.local("runs").
        optstate.torch.Run(client, f"{session}-worker-{index}", model=model, optimizer=inner) as run,
        optstate.torch.DiLoCo(model, inner, client=client, run=run, **rounds) as opt,
    ):
        for images, labels in run.cycle(loader, steps=ROUNDS * STEPS):
            opt.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            opt.log(loss=loss)
            opt.step()
            if opt.round + 1 == die_in_round and opt.local_steps == STEPS // 2:
                os.kill(os.getpid(), signal.SIGKILL)
