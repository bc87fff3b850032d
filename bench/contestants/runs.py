"""Whole loops under Run: its default pacing, a frozen base, and a resume."""

import os
import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from unittest import mock

import torch

import optstate.torch
from bench.contestants.savers import state_of
from bench.models import Model
from bench.processes import Server
from bench.saving import build, tune

_TURN_SECONDS = 0.1
_LORA_RANK = 16


def paced(model: Model, seconds: float, address: str) -> tuple[float, float]:
    """Returns an iteration's mean time under Run and without it, once the memory for saves is set up.

    The machine's speed drifts by more than the difference, so the two loops take short turns. The clock that paces
    the saves stands still during those of the plain loop, and a turn under Run lasts until its save is written.
    """
    tune()
    parameters, optimizer = build(model)
    batches = [torch.randn(448, 448)] * 1000
    run = optstate.torch.Run(optstate.connect(address), "bench", model=parameters, optimizer=optimizer)
    under_run, plain = run.cycle(batches, steps=1 << 40), repeat(batches[0])
    spent, counts = [0.0, 0.0], [0, 0]

    def turn(side: int, is_busy: Callable[[], bool]) -> None:
        start = time.perf_counter()
        for batch in (under_run, plain)[side]:
            torch.mm(batch, batch)
            optimizer.step()
            counts[side] += 1
            if time.perf_counter() > start + _TURN_SECONDS and not is_busy():
                break
        spent[side] += time.perf_counter() - start

    with mock.patch("time.monotonic", lambda: time.perf_counter() - spent[1]):
        turn(0, lambda: run.durable_step == 0)
        run.checkpoint("warm")  # The first save would set the pace for much of the trial.
        turn(0, lambda: False)
        first = run.durable_step
        spent[0] = counts[0] = 0
        while spent[0] < seconds:
            turn(1, lambda: False)
            turn(0, lambda: run._saver.writer.written_at is None)
    if seconds > 1 and run.durable_step == first:
        raise AssertionError("the loop was too short to hold a save")
    return spent[0] / counts[0], spent[1] / counts[1]


def adapters(model: Model, saves: int, server: Server) -> tuple[float, int]:
    """Returns the bytes that the server writes for each save after the first, and those of the trained state."""
    base, _ = build(model)
    base.requires_grad_(False)
    matrices = [shape for shape in model.shapes if len(shape) == 2] or [(64, 64)]
    thin = [shape for rows, columns in matrices for shape in ((rows, _LORA_RANK), (_LORA_RANK, columns))]
    lora, optimizer = build(Model("LoRA", tuple(thin), 0, 0, 0))
    client = optstate.connect(server.address)
    with optstate.torch.Run(client, "bench", model=base, lora=lora, optimizer=optimizer, every=1) as run:
        before = 0
        for save in range(1 + saves):
            optimizer.step()
            run.commit()
            run.flush()
            if save == 0:
                before = server.bytes_written()
    return (server.bytes_written() - before) / saves, 3 * sum(parameter.nbytes for parameter in lora)


def train_and_save(model: Model, address: str, file: Path) -> float:
    """Saves after a step, through a server and to a file. Returns the sum of the weights after another step."""
    tune()
    parameters, optimizer = build(model)
    with optstate.torch.Run(optstate.connect(address), "bench", model=parameters, optimizer=optimizer, every=1) as run:
        for _ in run.steps(3):
            optimizer.step()
    torch.save(state_of(parameters, optimizer), file)
    os.sync()
    optimizer.step()
    return _sum(parameters)


def resume(model: Model, address: str | None, file: Path, mapped: bool) -> tuple[float, float]:
    """Returns the time until the first resumed step has been taken, and the sum of the weights then.

    The step counts because a mapped file is not read until then.
    """
    tune()
    parameters, optimizer = build(model)
    client = optstate.connect(address) if address else None
    gradients = [parameter.grad for parameter in parameters.parameters()]
    start = time.perf_counter()
    if client:
        steps = optstate.torch.Run(client, "bench", model=parameters, optimizer=optimizer).steps(4)
        next(steps)
    else:
        state = torch.load(file, mmap=mapped)
        parameters.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for parameter, gradient in zip(parameters.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    return time.perf_counter() - start, _sum(parameters)


def added_memory(model: Model, address: str) -> tuple[int, int]:
    """Returns how far saves raise the client's peak memory, and the size of the state."""
    parameters, optimizer = build(model)
    optimizer.step()
    client = optstate.connect(address)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    own = Server(address, os.getpid(), Path())
    before = own.peak_memory()
    with optstate.torch.Run(client, "bench", model=parameters, optimizer=optimizer, every=1) as run:
        for _ in run.steps(2):
            optimizer.step()
    return own.peak_memory() - before, 3 * sum(parameter.nbytes for parameter in parameters)


def _sum(parameters: torch.nn.Module) -> float:
    return sum(float(parameter.detach().sum()) for parameter in parameters.parameters())
