"""One DiLoCo worker. Started again under the same name, it continues where the run is."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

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


def train(address: str, session: str, index: int, directory: Path, die_in_round: int | None = None) -> None:
    torch.set_num_threads(1)
    shard = load_digits()[0][index::WORKERS]
    model = network()
    inner = torch.optim.AdamW(model.parameters(), lr=0.002)

    def checkpoint(round: int) -> Path:
        return directory / f"{session}-{index}-{round}.pt"

    with optstate.connect(address) as client:
        opt = optstate.torch.DiLoCo(
            model, inner, client=client, session=session, worker=index, workers=WORKERS, every=None, weight=len(shard)
        )
        if opt.round:  # The weights and the outer momentum came from the server. AdamW's moments are ours to keep.
            opt.load_state_dict(torch.load(checkpoint(opt.round)))
        while opt.round < ROUNDS:
            order = torch.Generator().manual_seed(opt.round * WORKERS + index)
            for batch in shard[torch.randint(len(shard), (STEPS, BATCH), generator=order)]:
                opt.zero_grad()
                loss = nn.functional.cross_entropy(model(batch[:, :-1] / 16), batch[:, -1])
                loss.backward()
                opt.step()
            if opt.round + 1 == die_in_round:
                os.kill(os.getpid(), signal.SIGKILL)
            opt.log(loss=loss)
            # Saved before contributing, so that the file exists for whichever round a replacement finds.
            torch.save(opt.state_dict(), checkpoint(opt.round + 1))
            opt.sync()
            checkpoint(opt.round - 1).unlink(missing_ok=True)
