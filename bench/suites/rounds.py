"""Rounds: several workers' gradients become one durable step."""

from collections.abc import Iterator
from dataclasses import replace

from bench.arena import Arena
from bench.models import M1, M10, M25
from bench.processes import SAME_HOST, TCP, fresh_server
from bench.rows import Figure, Row
from bench.suites.scale import PROCESS_BYTES
from bench.workload import Job

_BUDGET_BYTES = 1 << 30


def rounds(arena: Arena) -> Iterator[Row]:
    """Rounds of workers, durable"""
    yield from _beside_the_peer(arena)
    yield from _against_the_count(arena)


def _beside_the_peer(arena: Arena) -> Iterator[Row]:
    for model in arena.models(M1, M25):
        # One interval between snapshots for us.
        warmup, steps, peer_steps = map(arena.count, (5, 67, 30) if model.name == "1M" else (3, 8, 3))
        job = Job(model, warmup, steps, workers=arena.count(8))
        for route, clients in ((TCP, ("go", "numpy")), (SAME_HOST, ("go",))):
            peer = arena.rpc(replace(job, steps=peer_steps), route)
            for client in arena.clients(*clients):
                case = f"8 workers at {model.name}, {route.name}"
                yield Row(case, arena.ours(client, job, route), peer)


def _against_the_count(arena: Arena) -> Iterator[Row]:
    for model in arena.models(M1):
        base = None
        for workers in (4, 8, 16, 32, 64):
            job = Job(model, arena.count(3), arena.count(12), workers=arena.count(workers))
            ours = arena.ours("go", job, TCP)
            case = f"{workers} workers at {model.name}, {TCP.name}"
            yield Row(case, ours, base, 1.1 * workers / 4 if base else None, bound=True)
            base = base or replace(ours, label="4 workers")


def within_the_budget(arena: Arena) -> Iterator[Row]:
    """100 workers under a memory budget of 1 GiB"""
    for model in arena.models(M10):
        case = f"100 workers at {model.name}, {TCP.name}"
        with fresh_server(TCP, f"--memory-budget={_BUDGET_BYTES}") as server:
            job = arena.peer_job(model, workers=arena.count(100))
            yield Row(case, Figure.of_steps("Go", arena.run("go", job, server.address)))
            peak = Figure("the server's peak", server.peak_memory(), "bytes")
        yield Row(case, peak, Figure("its budget + 64 MiB", _BUDGET_BYTES + PROCESS_BYTES, "bytes"), 1, bound=True)
