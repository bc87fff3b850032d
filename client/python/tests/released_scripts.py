"""Scripts as the docs of release 0.1.0 show them. data/sessions-0.1.0.tar.xz holds what that release left of each.

To make it again, run this file with that release installed: python released_scripts.py ARCHIVE
"""

import random
import sys
import tarfile
import tempfile
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import optstate.torch

ROWS = torch.linspace(-2, 2, 8 * 4).reshape(8, 4).sin()

STOPS = {"within": (1, 2), "first": (1, 1), "between": None, "own": (0, 3), "plain": (0, 3)}
"""The epoch and batch after whose step each session's script was killed."""


class Killed(Exception):
    pass


def script(client, name, stop=None, epochs=2, lr=0.1, length=8, **options):
    """Without a client, it uses stock PyTorch."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    layers = [] if name == "plain" else [nn.BatchNorm1d(4), nn.Dropout(0.2)]
    model, rng, totals = nn.Sequential(nn.Linear(4, 4), *layers), np.random.default_rng(0), {"loss": 0.0}
    average = torch.optim.swa_utils.AveragedModel(model)
    options |= {"client": client, "session": name, "resume": True} if client else {}
    optimizer = (optstate.torch if client else torch.optim).SGD(model.named_parameters(), lr, 0.9, **options)
    scheduler = name != "plain" and torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    if client and scheduler:
        optimizer.attach(model, scheduler, average=average, rng=rng, totals=totals)

    def iterate(batch, place):
        optimizer.zero_grad()
        loss = (model(batch + (rng.normal() + random.random() if scheduler else 0)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        if place == stop:
            raise Killed
        if scheduler:
            scheduler.step()
            average.update_parameters(model)
            totals["loss"] += loss.item()

    if name in ("own", "plain"):
        for step in range(optimizer.step_count if client else 0, 6):
            iterate(ROWS, (0, step))
            if client and scheduler:
                optimizer.commit()
    else:
        loader = DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
        for epoch in optimizer.epochs(epochs) if client else range(epochs):
            for number, batch in enumerate(optimizer.batches(loader) if client else loader, 1):
                iterate(batch, (epoch, number))
    return [model.state_dict(), average.state_dict(), totals, optimizer.param_groups[0]["lr"]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        with optstate.local(directory) as client:
            for name, stop in STOPS.items():
                with suppress(Killed):
                    script(client, name, stop, epochs=2 if stop else 1)
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            anonymous = {"uid": 0, "gid": 0, "uname": "", "gname": "", "mtime": 0}
            archive.add(f"{directory}/v1", "v1", filter=lambda entry: entry.replace(**anonymous, deep=False))
