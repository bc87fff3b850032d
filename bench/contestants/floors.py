"""Programs that do only a part of a step that no implementation can leave out. None can be faster than they are."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np

from bench.paths import DRIVER
from bench.processes import Route, scratch, started
from bench.timing import Lane, Outcome, race
from bench.workload import Job, inputs
from optstate._connection import _OPTIONS
from optstate._wire import MESSAGE_BYTES

_BLOCK_BYTES, _HUGE_PAGE_BYTES = 4 << 10, 2 << 20


@contextmanager
def grpc_echo(route: Route) -> Iterator[str]:
    """Gives the address of a grpc-go server that returns each message untouched."""
    with tempfile.TemporaryDirectory() as short:
        listen = f"unix:{short}/socket" if route.same_host else f"{route.host}:0"
        with started(route.command(DRIVER, "grpc-echo", listen)) as (_, address):
            yield address


def grpcio_echo(job: Job, address: str) -> Outcome:
    """Has each worker's gradient echoed, and ends with the last one in place of the parameters."""
    initial, gradients = inputs(job.model)
    sent = [next(iter(gradient.values())).view(np.uint8).data for gradient in gradients]

    def lane() -> Lane:
        turns: SimpleQueue[memoryview] = SimpleQueue()
        starts = range(0, len(sent[0]), MESSAGE_BYTES)
        messages = (bytes(data[at : at + MESSAGE_BYTES]) for data in iter(turns.get, None) for at in starts)
        channel: Any = grpc.insecure_channel(address, _OPTIONS)
        replies = channel.stream_stream("/bench/Echo")(messages)
        echoed = next(iter(initial.values())).copy()
        memory = echoed.view(np.uint8).data

        def step(turn: int) -> None:
            turns.put(sent[turn])
            for at in starts:
                memory[at : at + MESSAGE_BYTES] = next(replies)

        return Lane(step, lambda: [echoed] if channel else [])  # The call ends with its channel.

    return race(replace(job, workers=0), [lane() for _ in range(job.lanes)])


def write_and_sync(job: Job) -> Outcome:
    """Writes each gradient from huge pages straight to the disk, over blocks that were written before."""
    values = next(iter(inputs(job.model)[1][0].values()))
    size = values.nbytes + -values.nbytes % _BLOCK_BYTES
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(values.data)
    with scratch() as directory:
        log = os.open(directory / "log", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)

        def step(_: int) -> None:
            os.pwrite(log, memoryview(memory)[:size], 0)
            os.fdatasync(log)

        try:
            return race(job, [Lane(step, lambda: [np.fromfile(directory / "log", np.float32, values.size)])])
        finally:
            os.close(log)
