"""What every contestant is given, and what it must end with.

Laid end to end, a model's values repeat with a prime period. So PyTorch can compute the right answer for any size in
no time, every element is still checked, and a chunk that lands at another chunk's offset is still noticed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from bench.models import Model, Shape

Floats = NDArray[np.float32]
T = TypeVar("T")

PERIOD = 100_003
HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.01, "momentum": 0.9, "nesterov": True},
    "adamw": {"lr": 0.001, "weight_decay": 0.01},
}


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Job:
    model: Model
    warmup: int
    steps: int
    rule: Literal["sgd", "adamw"] = "sgd"
    durable: bool = True
    """Durability `step` for us, and torch.save with fsync for a peer."""
    sessions: int = 1
    workers: int = 0
    wire: Literal["bfloat16", "float16"] | None = None
    channels_last: bool = False
    chunk_bytes: int = 0
    momentum: bool = True

    @property
    def lanes(self) -> int:
        """How many callers step at once."""
        return self.workers or self.sessions

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return HYPERPARAMETERS[self.rule] if self.momentum else {"lr": HYPERPARAMETERS[self.rule]["lr"]}

    def turn(self, lane: int, step: int) -> int:
        """Says which of the two gradients a lane sends. Worker number i has the weight i + 1."""
        return (step + (lane if self.workers else 0)) % 2


def patterns(model: Model) -> Floats:
    """Returns one period of the initial parameters and of each gradient, as three rows."""
    return np.random.default_rng(0).standard_normal((3, min(PERIOD, model.size)), dtype=np.float32)


def _periods(tensors: Iterable[Any]) -> Iterator[tuple[Floats, slice]]:
    """Cuts tensors where a period ends, and gives each piece's place in its period."""
    offset = 0
    for tensor in tensors:
        rest = np.asarray(tensor, np.float32).reshape(-1)
        while len(rest):
            length = min(len(rest), PERIOD - offset)
            yield rest[:length], slice(offset, offset + length)
            rest, offset = rest[length:], (offset + length) % PERIOD


def tile(pattern: Floats, model: Model, allocate: Callable[[Shape], T]) -> list[T]:
    tensors = [allocate(shape) for shape in model.shapes]
    for piece, place in _periods(tensors):
        piece[:] = pattern[place]
    return tensors


def inputs(model: Model) -> tuple[dict[str, Floats], list[dict[str, Floats]]]:
    """Returns the initial parameters and the two gradients."""

    def allocate(shape: Shape) -> Floats:
        return np.empty(shape, np.float32)

    initial, *gradients = (by_name(tile(pattern, model, allocate)) for pattern in patterns(model))
    return initial, gradients


def torch_inputs(model: Model) -> tuple[list[torch.Tensor], list[list[torch.Tensor]]]:
    initial, *gradients = (tile(pattern, model, torch.empty) for pattern in patterns(model))
    return initial, gradients


def by_name(tensors: Iterable[T]) -> dict[str, T]:
    return {f"t{index:04}": tensor for index, tensor in enumerate(tensors)}


def torch_optimizer(job: Job, parameters: list[torch.Tensor], *, fused: bool) -> torch.optim.Optimizer:
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[job.rule]
    optimizer: torch.optim.Optimizer = kind(parameters, fused=fused or None, **job.hyperparameters)
    return optimizer


def fold(tensors: Iterable[Any], *, exact: bool = True) -> Floats:
    """Returns the first period of some tensors, having checked that the rest repeats it."""
    period, length = np.empty(PERIOD, np.float32), 0
    for piece, place in _periods(tensors):
        if length < PERIOD:
            period[place], length = piece, place.stop
        else:
            compare(piece, period[place], exact=exact)
    return period[:length]


@cache
def expected(job: Job) -> Floats:
    """Returns one period of the parameters that PyTorch's default optimizer ends with."""

    def on_the_wire(values: torch.Tensor) -> torch.Tensor:
        return values.to(getattr(torch, job.wire)).float() if job.wire else values

    parameters, *sent = map(torch.tensor, patterns(job.model))
    sent = [on_the_wire(gradient) for gradient in sent]
    weights = range(1, max(job.workers, 1) + 1)
    means = [
        torch.stack([weight * sent[job.turn(lane, step)].double() for lane, weight in enumerate(weights)])
        .sum(0)
        .div(sum(weights))
        .float()
        for step in range(2)
    ]
    optimizer = torch_optimizer(job, [parameters], fused=False)
    for step in range(job.warmup + job.steps):
        parameters.grad = means[step % 2]
        optimizer.step()
    return on_the_wire(parameters).numpy()


def compare(found: Floats, wanted: Floats, *, exact: bool = True) -> None:
    """Demands the same bits, or with `exact=False` the same values to accumulated rounding."""
    if found.shape != wanted.shape:
        raise WrongResult(f"the result has shape {found.shape}, not {wanted.shape}")
    same = found.view(np.uint32) == wanted.view(np.uint32)
    if not exact and not same.all():
        same = np.isclose(found, wanted, rtol=1e-4, atol=1e-5)
    if not same.all():
        first = int(np.argmin(same))
        raise WrongResult(f"{(~same).sum()} elements are wrong: number {first} is {found[first]}, not {wanted[first]}")
