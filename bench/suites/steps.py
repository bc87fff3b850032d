"""One step, beside the peers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.arena import Arena
from bench.models import DISTILGPT2, K1, M1, M5, M25, M25_SPLIT, RESNET18
from bench.processes import SAME_HOST, TCP, gigabit_link
from bench.rows import Figure, Row


def _tail(case: str, ours: Figure) -> Row:
    """Asks whether snapshots show in the slowest steps."""
    assert ours.p99 and ours.median
    return Row(case, Figure(f"{ours.label}, p99", ours.p99), Figure("its median", ours.median), 2, bound=True)


def tcp(arena: Arena) -> Iterator[Row]:
    """Loopback TCP, durable"""
    for model in arena.models(K1, M1, M25):
        case = f"{model.name}, loopback TCP"
        saving = arena.rpc(arena.peer_job(model), TCP)
        for client in arena.clients():
            ours = arena.ours(client, arena.job(model), TCP)
            target = {"1k": 5, "1M": 2.5, "25M": 3}[model.name] if client == "go" else 2
            bare = partial(arena.bare, client, arena.peer_job(model), TCP)
            yield arena.with_floor(Row(case, ours, saving, target, headline=True), bare)
            if client == "go":
                yield Row(case, ours, arena.rpc(arena.peer_job(model, durable=False), TCP, untuned_too=False))
                yield Row(case, ours, arena.raw_tcp(arena.peer_job(model), TCP))
                yield _tail(case, ours)


def host(arena: Arena) -> Iterator[Row]:
    """Same host: shared memory for all"""
    against_ray = {}
    for durable, targets in ((True, {"1M": 4, "25M": 4}), (False, {"1k": 2, "1M": 3, "25M": 3})):
        for model in arena.models(K1, M1, M25):
            case = f"{model.name}, same host, {'durable' if durable else '`checkpoint` durability'}"
            peer_job, target = arena.peer_job(model, durable=durable), targets.get(model.name)
            peer = arena.rpc(peer_job, SAME_HOST)
            for client in arena.clients():
                ours = arena.ours(client, arena.job(model, durable=durable), SAME_HOST)
                floors = partial(arena.passes, client, peer_job), partial(arena.bare, client, peer_job, SAME_HOST)
                yield arena.with_floor(Row(case, ours, peer, target, headline=target is not None), *floors)
                if client == "go" and durable:
                    yield _tail(case, ours)
                if client == "numpy" and not durable:
                    against_ray[peer_job] = Row(case, ours)
    if against_ray:
        for row, ray in zip(against_ray.values(), arena.ray(list(against_ray)), strict=True):
            yield replace(row, other=ray)


def link(arena: Arena) -> Iterator[Row]:
    """A 1 Gbit/s link, durable"""
    for model in arena.models(M5):
        with gigabit_link() as route:
            case, peer_job = f"{model.name}, {route.name}", arena.peer_job(model, durable=False)
            peer = arena.rpc(peer_job, route, untuned_too=False)
            for client in arena.clients():
                ours = arena.ours(client, arena.job(model), route)
                yield Row(case, ours, peer, 1.9, headline=True)
                if client == "go":
                    yield Row(case, ours, arena.raw_tcp(peer_job, route))
            for client in arena.clients("go", "numpy"):
                ours = arena.ours(client, arena.job(model, bfloat16=True), route)
                yield Row(f"{case}, bfloat16 both ways", ours, peer, 3.7, headline=True)
            for client in arena.clients("go"):
                for kibibytes in (64, 256, 1024):
                    ours = arena.ours(client, arena.job(model, chunk_bytes=kibibytes << 10), route)
                    yield Row(f"{case}, {kibibytes:,} KiB chunks", ours, peer)


def adamw(arena: Arena) -> Iterator[Row]:
    """AdamW, durable"""
    for model in arena.models(M1, M25):
        for route in (TCP, SAME_HOST):
            peer = arena.rpc(arena.peer_job(model, rule="adamw"), route, untuned_too=False)
            for client in arena.clients("go", "torch"):
                yield Row(
                    f"{model.name}, {route.name}", arena.ours(client, arena.job(model, rule="adamw"), route), peer
                )


def real_models(arena: Arena) -> Iterator[Row]:
    """The tensors of real models, durable"""
    for model in arena.models(RESNET18, DISTILGPT2):
        for route in (TCP, SAME_HOST):
            peer = arena.rpc(arena.peer_job(model), route, untuned_too=False)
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


def many_sessions(arena: Arena) -> Iterator[Row]:
    """64 sessions of 1k at once, durable"""
    for model in arena.models(K1):
        job = arena.peer_job(model, sessions=arena.count(64))
        short = replace(job, warmup=arena.count(5), steps=arena.count(30))
        peer = arena.rpc(short, TCP)
        for client in arena.clients("go", "numpy"):
            # Go is fast enough for each session to reach its first snapshot.
            steps = model.durable_steps if client == "go" else arena.count(200)
            ours = arena.ours(client, replace(short, steps=steps), TCP)
            # One Python process cannot load the server: its 64 threads share one interpreter lock.
            yield Row("64 sessions of 1k", ours, peer, 10 if client == "go" else None, headline=client == "go")


def in_process(arena: Arena) -> Iterator[Row]:
    """The `optimizer` package, in place"""
    for model in arena.models(M1, M25):
        for rule, name in (("sgd", "SGD"), ("adamw", "AdamW")):
            job, case = arena.peer_job(model, rule=rule), f"{model.name}, {name} in process"
            longer = replace(job, steps=5 * job.steps)
            ours, fused = arena.in_turn(partial(arena.package, longer), partial(arena.pytorch, longer, fused=True))
            yield Row(case, ours, arena.pytorch(job, fused=False), 4 if model.name == "25M" else None)
            yield Row(case, ours, fused, 1 / 1.15)
