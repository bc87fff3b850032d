"""One step, beside the peers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.arena import Arena
from bench.models import DISTILGPT2, K1, M1, M5, M25, M25_SPLIT, RESNET18
from bench.processes import SAME_HOST, TCP, Route, gigabit_link
from bench.rows import Figure, Row
from bench.workload import Job

# For 1k, 1M and 25M parameters.
_TARGETS: dict[tuple[Route, str], tuple[float | None, float, float]] = {
    (TCP, "go"): (5, 3, 2.5),
    (TCP, "numpy"): (2, 2.5, 2.2),
    (TCP, "torch"): (2, 2.2, 2),
    (SAME_HOST, "go"): (None, 4, 4),
    (SAME_HOST, "numpy"): (None, 4, 4),
    (SAME_HOST, "torch"): (None, 4, 3.5),
}


def steps(arena: Arena) -> Iterator[Row]:
    """Durable steps, beside a PyTorch RPC server that saves"""
    for route in (TCP, SAME_HOST):
        for size, unsized in enumerate((K1, M1, M25)):
            for model in arena.models(unsized):
                peer = arena.rpc(arena.peer_job(model), route)
                for client in arena.clients():
                    ours = arena.ours(client, arena.job(model), route)
                    yield Row(f"{model.name}, {route.name}", ours, peer, _TARGETS[route, client][size])
    yield from _many_sessions(arena)
    yield from _other_forms(arena)


def _many_sessions(arena: Arena) -> Iterator[Row]:
    for model in arena.models(K1):
        job = replace(arena.peer_job(model, sessions=arena.count(64)), warmup=arena.count(5), steps=arena.count(30))
        peer = arena.rpc(job, TCP)
        for client in arena.clients("go", "numpy"):
            # Go is fast enough for each session to reach its first snapshot.
            count = model.durable_steps if client == "go" else arena.count(200)
            ours = arena.ours(client, replace(job, steps=count), TCP)
            # One Python process cannot load the server: its 64 threads share one interpreter lock.
            yield Row("64 sessions of 1k", ours, peer, 10 if client == "go" else None)


def _other_forms(arena: Arena) -> Iterator[Row]:
    def beside(label: str, client: str, route: Route, usual: Job, other: Job) -> tuple[Figure, Figure]:
        ours, base = arena.in_turn(*(partial(arena.ours, client, job, route) for job in (other, usual)))
        return ours, replace(base, label=label)

    for model in arena.models(RESNET18):
        job = arena.peer_job(model)
        for client in arena.clients("torch"):
            sides = beside("contiguous", client, SAME_HOST, job, replace(job, channels_last=True))
            yield Row(f"{model.name} in `channels_last`, same host", *sides, 1.15, bound=True)
    for model in arena.models(M5):
        job = replace(arena.job(model), wire="bfloat16")
        for client in arena.clients("numpy"):
            sides = beside("bfloat16", client, TCP, job, replace(job, wire="float16"))
            yield Row(f"{model.name} as float16, loopback TCP", *sides, 1.05, bound=True)


def baselines(arena: Arena) -> Iterator[Row]:
    """The Go client's durable step, beside programs that store nothing and beside its own median"""
    for model in arena.models(K1, M1, M25):
        for route in (TCP, SAME_HOST):
            case, ours = f"{model.name}, {route.name}", arena.ours("go", arena.job(model), route)
            if route is TCP:
                yield Row(case, ours, arena.rpc(arena.peer_job(model, durable=False), TCP))
                yield Row(case, ours, arena.raw_tcp(arena.peer_job(model), TCP))
            yield _tail(case, ours)


def _tail(case: str, ours: Figure) -> Row:
    """Asks whether snapshots show in the slowest steps."""
    assert ours.p99 and ours.median
    return Row(case, Figure(f"{ours.label}, p99", ours.p99), Figure("its median", ours.median), 2, bound=True)


def unsaved(arena: Arena) -> Iterator[Row]:
    """Steps on the same host under `checkpoint` durability"""
    against_ray = {}
    for model in arena.models(K1, M1, M25):
        case, job = f"{model.name}, same host", arena.peer_job(model, durable=False)
        peer = arena.rpc(job, SAME_HOST)
        for client in arena.clients():
            row = Row(case, arena.ours(client, job, SAME_HOST), peer)
            yield row
            if client == "numpy":
                against_ray[job] = row
    if against_ray:
        for row, ray in zip(against_ray.values(), arena.ray(list(against_ray)), strict=True):
            yield replace(row, other=ray)


def link(arena: Arena) -> Iterator[Row]:
    """A 1 Gbit/s link, durable"""
    for model in arena.models(M5):
        with gigabit_link() as route:
            case, peer_job = f"{model.name}, {route.name}", arena.peer_job(model, durable=False)
            peer = arena.rpc(peer_job, route)
            for client in arena.clients():
                ours = arena.ours(client, arena.job(model), route)
                yield Row(case, ours, peer, 1.9)
                if client == "go":
                    yield Row(case, ours, arena.raw_tcp(peer_job, route))
            for client in arena.clients("go", "numpy"):
                ours = arena.ours(client, arena.job(model, wire="bfloat16"), route)
                yield Row(f"{case}, bfloat16 both ways", ours, peer, 3.7)
            for client in arena.clients("go"):
                for kibibytes in (64, 256, 1024):
                    ours = arena.ours(client, arena.job(model, chunk_bytes=kibibytes << 10), route)
                    yield Row(f"{case}, {kibibytes:,} KiB chunks", ours, peer)


def adamw(arena: Arena) -> Iterator[Row]:
    """AdamW, durable"""
    for model in arena.models(M1, M25):
        for route in (TCP, SAME_HOST):
            peer = arena.rpc(arena.peer_job(model, rule="adamw"), route)
            for client in arena.clients("go", "torch"):
                yield Row(
                    f"{model.name}, {route.name}", arena.ours(client, arena.job(model, rule="adamw"), route), peer
                )


def real_models(arena: Arena) -> Iterator[Row]:
    """The tensors of real models, durable"""
    for model in arena.models(RESNET18, DISTILGPT2):
        for route in (TCP, SAME_HOST):
            peer = arena.rpc(arena.peer_job(model), route)
            for client in arena.clients("torch"):
                yield Row(f"{model.name}, {route.name}", arena.ours(client, arena.job(model), route), peer)


def many_tensors(arena: Arena) -> Iterator[Row]:
    """25M parameters as 1,000 tensors, durable"""
    for split in arena.models(M25_SPLIT):
        for route in (TCP, SAME_HOST):
            for client in arena.clients():
                # Both sides write the same snapshots, so one interval of them is enough.
                sides = (partial(arena.ours, client, arena.peer_job(m), route) for m in (arena.sized(M25), split))
                whole, ours = arena.in_turn(*sides)
                yield Row(f"1,000 tensors, {route.name}", ours, replace(whole, label="one tensor"), 1.25, bound=True)


def in_process(arena: Arena) -> Iterator[Row]:
    """The `optimizer` package, in place"""
    for model in arena.models(M1, M25):
        for rule, name in (("sgd", "SGD"), ("adamw", "AdamW")):
            job, case = arena.peer_job(model, rule=rule), f"{model.name}, {name} in process"
            longer = replace(job, steps=5 * job.steps)
            ours, fused = arena.in_turn(partial(arena.package, longer), partial(arena.pytorch, longer, fused=True))
            yield Row(case, ours, arena.pytorch(job, fused=False), 4 if model.name == "25M" else None)
            yield Row(case, ours, fused, 1 / 1.15)
