"""DiLoCo across slow links, beside torchft's, which stores nothing."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import mean

import numpy as np

from bench.arena import Arena
from bench.contestants import diloco
from bench.contestants.diloco import Contestant, Outcome, Setup
from bench.processes import FORKS, Route, fresh_server
from bench.rows import Figure, Row
from bench.sites import HUB, shaped_sites


def sites(arena: Arena) -> Iterator[Row]:
    """What a DiLoCo round adds to training, on links of 100 Mbit/s"""
    os.environ["RUST_LOG"] = "error"  # torchft's coordinator.
    for workers in (4, 8)[: 1 if arena.quick else None]:
        plain = Setup(workers, 1, width=64) if arena.quick else Setup(workers, 2)
        streaming = replace(plain, rounds=arena.count(4), fragments=4, overlap=9)
        with shaped_sites(workers, 0) as hosts:
            unsynced = _race(diloco.alone, replace(plain, rounds=1), hosts, "").round_seconds
        for round_trip in (0, 0.1):
            with shaped_sites(workers, round_trip) as hosts:
                yield from _rows(plain, streaming, hosts, unsynced, round_trip)


def _rows(plain: Setup, streaming: Setup, hosts: Sequence[Route], unsynced: float, round_trip: float) -> Iterator[Row]:
    def waited(label: str, outcome: Outcome) -> Figure:
        return Figure(label, outcome.round_seconds - unsynced)

    case = f"{plain.workers} workers" + (f", {1000 * round_trip:.0f} ms apart" if round_trip else "")
    ours, theirs = _ours(plain, hosts), _theirs(plain, hosts)
    np.testing.assert_allclose(ours.first_bias, theirs.first_bias, atol=1e-5)
    yield Row(case, waited("float32", ours), waited("torchft", theirs), 1.4)
    best = _ours(replace(streaming, wire="int4"), hosts)
    yield Row(case, waited("int4, streaming", best), waited("torchft, streaming", _theirs(streaming, hosts)), 2)
    if plain.workers == 4 and not round_trip:
        for way, few, many in (("sends", best.sent, ours.sent), ("receives", best.received, ours.received)):
            yield Row(f"What a worker {way}", Figure("int4", few, "bytes"), Figure("float32", many, "bytes"), 7)


def _ours(setup: Setup, hosts: Sequence[Route]) -> Outcome:
    with fresh_server(HUB, "--insecure") as server:
        return _race(diloco.ours, setup, hosts, server.address)


def _theirs(setup: Setup, hosts: Sequence[Route]) -> Outcome:
    with diloco.lighthouse(HUB.host, setup.workers) as address:
        return _race(diloco.theirs, setup, hosts, address)


def _race(contestant: Contestant, setup: Setup, hosts: Sequence[Route], address: str) -> Outcome:
    """Returns the first worker's outcome, with the mean of all workers' times."""
    with FORKS.Manager() as manager, ProcessPoolExecutor(setup.workers, FORKS) as pool:
        ready = manager.Barrier(setup.workers, timeout=120)
        running = [pool.submit(diloco.work, contestant, setup, *seat, address, ready) for seat in enumerate(hosts)]
        outcomes = [worker.result() for worker in running]
    return outcomes[0]._replace(round_seconds=mean(outcome.round_seconds for outcome in outcomes))
