"""One DiLoCo worker, ours or torchft's, whose inner step is mostly a wait for its accelerator."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from threading import Barrier
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._distributed_c10d import TCPStore

import optstate.torch
from bench.processes import Route

EVERY = 40
_ACCELERATOR_SECONDS = 0.05
_LAYERS = 8
_OUTER: dict[str, Any] = {"lr": 0.7, "momentum": 0.9, "nesterov": True}


@dataclass(frozen=True)
class Setup:
    workers: int
    rounds: int
    """Timed ones, which follow one that is not."""
    width: int = 698  # 3.9M parameters.
    fragments: int = 1
    overlap: int = 0
    wire: str | None = None
    buckets: bool = True
    """Whether torchft sends a fragment as one tensor."""


class Outcome(NamedTuple):
    round_seconds: float
    sent: int
    received: int
    first_bias: list[float]


class Seat(NamedTuple):
    """Who a worker is, and where it finds the others."""

    number: int
    site: Route
    address: str
    model: nn.Sequential
    inner: torch.optim.Optimizer


Contestant = Callable[[Setup, Seat], AbstractContextManager[torch.optim.Optimizer]]


@contextmanager
def alone(setup: Setup, seat: Seat) -> Iterator[torch.optim.Optimizer]:
    yield seat.inner


@contextmanager
def ours(setup: Setup, seat: Seat) -> Iterator[torch.optim.Optimizer]:
    options: dict[str, Any] = {"fragments": setup.fragments, "overlap": setup.overlap, "wire": setup.wire, **_OUTER}
    options |= {"session": "run", "worker": seat.number, "workers": setup.workers, "every": EVERY}
    with (
        optstate.connect(seat.address) as client,
        optstate.torch.DiLoCo(seat.model, seat.inner, client=client, **options) as optimizer,
    ):
        yield optimizer
    assert (optimizer.round, optimizer.counted) == (1 + setup.rounds, True)


@contextmanager
def theirs(setup: Setup, seat: Seat) -> Iterator[torch.optim.Optimizer]:
    import torchft
    from torchft.local_sgd import DiLoCo

    os.environ["GLOO_SOCKET_IFNAME"] = seat.site.interface
    store = TCPStore(seat.site.host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(minutes=2)),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=setup.workers,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=seat.site.host,
        store_port=store.port,
        lighthouse_addr=seat.address,
        replica_id=f"site{seat.number}",
        hostname=seat.site.host,
        init_sync=False,
    )
    size = _LAYERS // setup.fragments
    fragments = [seat.model[start : start + size] for start in range(0, _LAYERS, size)]
    outer = [torch.optim.SGD(fragment.parameters(), fused=True, **_OUTER) for fragment in fragments]
    streaming = {"fragment_sync_delay": setup.overlap, "fragment_update_alpha": 0.5 if setup.overlap else 0}
    with DiLoCo(
        manager, fragments, seat.inner, outer, EVERY, pin_memory=False, use_bucketization=setup.buckets, **streaming
    ):
        yield seat.inner
    assert manager.current_step() == (1 + setup.rounds) * setup.fragments
    manager.shutdown(wait=False)


@contextmanager
def lighthouse(host: str, workers: int) -> Iterator[str]:
    """Runs torchft's coordinator, and gives its address."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(bind=f"{host}:0", min_replicas=workers, quorum_tick_ms=10)
    try:
        yield f"http://{host}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


def work(contestant: Contestant, setup: Setup, index: int, site: Route, address: str, ready: Barrier) -> Outcome:
    site.enter()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(setup.width, setup.width) for _ in range(_LAYERS)))
    torch.manual_seed(1 + index)
    gradients = {parameter: torch.randn_like(parameter) for parameter in model.parameters()}
    inner = torch.optim.SGD(model.parameters(), lr=1e-4, fused=True)
    marks = []
    with contestant(setup, Seat(index, site, address, model, inner)) as optimizer:
        ready.wait()
        for step in range(1, (1 + setup.rounds) * EVERY + 1):
            time.sleep(_ACCELERATOR_SECONDS)
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            optimizer.step()
            if step % EVERY == 0:
                marks.append((time.perf_counter(), *_traffic(site.interface)))
    ready.wait()
    seconds, sent, received = ((last - first) / setup.rounds for first, last in zip(marks[0], marks[-1], strict=True))
    return Outcome(seconds, int(sent), int(received), model.get_parameter("0.bias").tolist())


def _traffic(interface: str) -> tuple[int, int]:
    counters = re.findall(rf"{interface}:(.*)", Path("/proc/thread-self/net/dev").read_text())[0].split()
    return int(counters[8]), int(counters[0])
