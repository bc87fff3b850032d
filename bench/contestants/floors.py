"""Programs that do only a part of a step, and so show what the machine and the libraries allow."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from bench.contestants import go
from bench.paths import DRIVER
from bench.processes import Route, scratch, started
from bench.timing import Lane, Outcome, race
from bench.workload import Job, WrongResult, inputs
from optstate._connection import _OPTIONS
from optstate._shared import fetch_region
from optstate._wire import MESSAGE_BYTES
from optstate.torch import _memory

Bytes = NDArray[np.uint8]

_EXTENTS = 4


@contextmanager
def server(route: Route, name: str, *arguments: Path) -> Iterator[str]:
    """Gives the address of one of the driver's gRPC servers."""
    with tempfile.TemporaryDirectory() as short:
        listen = f"unix:{short}/socket" if route.same_host else f"{route.host}:0"
        with started(route.command(DRIVER, name, listen, *arguments)) as (_, address):
            yield address


@contextmanager
def bare_server(job: Job, route: Route) -> Iterator[str]:
    with scratch() as directory:
        (directory / "job.json").write_bytes(go.encode(job, ""))
        with server(route, "bare", directory) as address:
            yield address


class _Call:
    """A grpcio stream of plain bytes."""

    def __init__(self, address: str) -> None:
        self.outbox: SimpleQueue[Iterable[bytes]] = SimpleQueue()
        self._channel = grpc.insecure_channel(address, _OPTIONS)  # The call ends with it.
        call: Any = self._channel.stream_stream("/bench/Call")
        self.replies: Iterator[bytes] = call(chain.from_iterable(iter(self.outbox.get, None)))

    def exchange_inline(self, answer: Bytes, gradient: Bytes, chunk: int) -> None:
        source, target, starts = gradient.data, answer.data, range(0, gradient.size, chunk)
        self.outbox.put(bytes(source[at : at + chunk]) for at in starts)
        for at in starts:
            target[at : at + chunk] = next(self.replies)

    def exchange_shared(self, answer: Bytes, gradient: Bytes, chunk: int, ring: Bytes) -> None:
        for at in range(0, gradient.size + ring.size, chunk):
            extent = ring[at % ring.size :]
            if at >= ring.size:
                next(self.replies)
                piece = answer[at - ring.size :][:chunk]
                piece[:] = extent[: piece.size]
            if (piece := gradient[at : at + chunk]).size:
                extent[: piece.size] = piece
                self.outbox.put([b""])


def _bytes(job: Job) -> tuple[Bytes, list[Bytes]]:
    initial, gradients = inputs(job.model)
    first, *others = (next(iter(tensors.values())).view(np.uint8) for tensors in (initial, *gradients))
    return first, others


def grpcio_echo(job: Job, address: str) -> Outcome:
    """Has each worker's gradient echoed, and ends with the last one in place of the parameters."""
    initial, sent = _bytes(job)

    def lane() -> Lane:
        call, echoed = _Call(address), initial.copy()
        return Lane(
            lambda turn: call.exchange_inline(echoed, sent[turn], MESSAGE_BYTES), lambda: [echoed.view(np.float32)]
        )

    return race(replace(job, workers=0), [lane() for _ in range(job.lanes)])


def grpcio_bare(job: Job, address: str, into_model: bool) -> Outcome:
    """Calls the bare pipeline of driver/bareserver.go. A model is compared before a step, and written after it."""
    model, sent = _bytes(job)
    call, turns = _Call(address), [model.copy(), model.copy()]
    spans = [[(model.ctypes.data, array.ctypes.data, model.size)] for array in turns]
    call.outbox.put([b"\0"])
    region = fetch_region(next(call.replies).decode(), _EXTENTS * job.chunk_bytes)
    ring = None if region is None else np.frombuffer(region, np.uint8)

    def step(turn: int) -> None:
        if into_model and _memory.differ(spans[0]):
            raise WrongResult("the model is not what was written to it")
        turns.reverse()
        spans.reverse()
        if ring is None:
            call.exchange_inline(turns[0], sent[turn], job.chunk_bytes)
        else:
            call.exchange_shared(turns[0], sent[turn], job.chunk_bytes, ring)
        if job.durable:
            next(call.replies)
        if into_model:
            _memory.copy(spans[0])

    return race(job, [Lane(step, lambda: [(model if into_model else turns[0]).view(np.float32)])])
