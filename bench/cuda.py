"""Times saves from one CUDA device, and prints a table. It needs only the installed package and PyTorch.

python -m bench.cuda [DIRECTORY]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.staging import StagingOptions

import optstate
from bench.contestants import savers

_SIZES = {"23M": (512, 7, 65536), "250M": (1024, 20, 16384)}
"""The width, the layers and the tokens of a batch."""
_SAVES = 4


class PinnedStager(savers.AsyncThreads):
    staging = StagingOptions(True, False, False, True)


def trial(size: str, make: Callable[..., savers.Saver], place: str) -> str:
    width, depth, tokens = _SIZES[size]
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, device="cuda") for _ in range(depth)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = torch.randn(tokens // 512, 512, width, device="cuda")

    def iterate() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.current_stream().synchronize()

    def pace() -> float:
        start = time.monotonic()
        for _ in range(8):
            iterate()
        return (time.monotonic() - start) / 8

    saver, costs = make(model, optimizer, place), []
    pace()
    for _ in range(1 + _SAVES):
        quiet, start, iterations = pace(), time.monotonic(), 0
        saver.save()
        pause = time.monotonic() - start
        while iterations < 2 or (durable_at := saver.durable_at()) is None:
            iterate()
            iterations += 1
        costs.append((quiet, pause, time.monotonic() - start - iterations * quiet, durable_at - start))
        saver.tidy()
    saver.save()
    saver.check()
    figures = [*map(statistics.median, zip(*costs[1:], strict=True)), costs[0][2]]
    return " | ".join(f"{1e3 * seconds:,.0f} ms" for seconds in figures)


def main() -> None:
    savers.skip_checksums()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Parameters | Saver | Iteration | The call | Lost per save | Durable after | Lost in the first save |")
    print("|---|---|---|---|---|---|---|")
    peers: dict[str, Any] = {"`torch.save`, fsync": savers.TorchSave, "`async_save`, pinned stager": PinnedStager}
    for size in _SIZES:
        for label, make in ({"`Run`": savers.Ours} | peers).items():
            with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or ["."])[0]) as directory:
                with optstate.local(Path(directory, "runs")) as client:
                    row = trial(size, make, directory if label in peers else client.address)
                print(f"| {size} | {label} | {row} |", flush=True)


if __name__ == "__main__":
    main()
