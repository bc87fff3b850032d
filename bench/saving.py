"""The loop that is saved, and the clock for what a save costs it."""

import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from bench.contestants.savers import Saver, skip_checksums
from bench.contestants.tuning import Tuning
from bench.models import Model

_LEAST_QUIET_SECONDS = 0.05
_AFTERMATH = 0.25
"""The share of a save's time for which the loop is still watched once it is durable, for work that was put off."""


class Cost(NamedTuple):
    lost: float
    """The loop's extra time, background work included."""
    durable: float
    """From the iteration's end until its save is synced."""


@dataclass(frozen=True)
class Trial:
    model: Model
    ranks: int = 1
    rank: int = 0
    rendezvous: str = ""
    sharded: bool = False


def tune() -> None:
    """Gives every contestant huge pages and a heap that is kept, and spares torch.save its checksums."""
    Tuning(huge_pages=True, keep_heap=True).apply()
    skip_checksums()
    logging.getLogger("optstate").setLevel(logging.ERROR)


def build(model: Model, sharded: bool = False) -> tuple[nn.ParameterList, torch.optim.Optimizer]:
    """Returns parameters with gradients, and a fused AdamW that has no state yet."""
    torch.manual_seed(0)
    noise = torch.randn(max(torch.Size(shape).numel() for shape in model.shapes))
    parameters = nn.ParameterList(torch.empty(shape) for shape in model.shapes)
    for index, parameter in enumerate(parameters):
        values = noise[: parameter.numel()].view_as(parameter)
        # No two tensors may be equal, since we would store them once.
        torch.add(values, index, out=parameter.data)
        parameter.grad = values * (1 + index / 64)
    if sharded:
        gradients, mesh = [each.grad for each in parameters], init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(parameters, mesh=mesh)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = distribute_tensor(gradient, mesh, [Shard(0)], src_data_rank=None)
    return parameters, torch.optim.AdamW(parameters.parameters(), fused=True)


def measure(saver: Saver, iterate: Callable[[bool], bool], model: Model) -> Cost:
    """Alternates stretches of the loop with and without a save, and returns the median costs.

    `iterate` is told whether this rank could stop, and returns whether all can.
    """

    def run_until(is_over: Callable[[], bool]) -> int:
        iterations = 1
        while not iterate(is_over()):
            iterations += 1
        return iterations

    def quiet_pace(seconds: float) -> float:
        iterate(True)
        start = time.monotonic()
        iterations = run_until(lambda: time.monotonic() > start + seconds)
        return (time.monotonic() - start) / iterations

    iterate(True)
    saver.save()
    saver.check()
    costs, pace = [], quiet_pace(_LEAST_QUIET_SECONDS)
    for _ in range(model.warmup + model.steps):
        start = time.monotonic()
        saver.save()

        def is_over(start: float = start) -> bool:
            durable_at = saver.durable_at()
            return durable_at is not None and time.monotonic() > durable_at + _AFTERMATH * (durable_at - start)

        iterations = run_until(is_over)
        elapsed, durable = time.monotonic() - start, (saver.durable_at() or start) - start
        saver.tidy()
        before, pace = pace, quiet_pace(min(max(_LEAST_QUIET_SECONDS, elapsed / 2), 0.4))
        costs.append(Cost(elapsed - iterations * (before + pace) / 2, durable))
    return Cost(*map(statistics.median, zip(*costs[model.warmup :], strict=True)))


def torch_trial(trial: Trial, make: Callable[[Any, Any, str], Saver], place: str) -> Cost:
    """Times a saver in a loop whose matrix product and step keep every core busy.

    Several ranks hold the same state, as under DistributedDataParallel, or FSDP2's shards of it. They meet at each
    iteration's end.
    """
    tune()
    if trial.ranks > 1:
        torch.set_num_threads(max(torch.get_num_threads() // trial.ranks, 1))
        dist.init_process_group("gloo", f"file://{trial.rendezvous}", rank=trial.rank, world_size=trial.ranks)
    model, optimizer = build(trial.model, trial.sharded)
    square = torch.randn(512, 512)

    def iterate(could_stop: bool) -> bool:
        torch.mm(square, square)
        optimizer.step()
        if trial.ranks == 1:
            return could_stop
        flag = torch.tensor([int(could_stop)])
        dist.all_reduce(flag, dist.ReduceOp.MIN)
        return bool(flag)

    return measure(make(model, optimizer, place), iterate, trial.model)
