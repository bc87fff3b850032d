"""Memory against its bounds, and large sizes."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import optstate
from bench.arena import Arena, check_ours
from bench.contestants import go
from bench.models import HUGE, K1, M1, M25, M250, Model
from bench.processes import SAME_HOST, TCP, Server, fresh_server, scratch, serving
from bench.rows import Figure, Row
from bench.workload import Job, WrongResult, compare, expected, fold, inputs

PROCESS_BYTES = 64 << 20
"""What the server may use beside its sessions."""

_STEPS_BEFORE_A_SNAPSHOT = 7
"""Of a large `sgd` session, under the server's defaults."""
_CROWD_BUDGET_BYTES = 128 << 20


def _peak(server: Server) -> Figure:
    return Figure("the server's peak", server.peak_memory(), "bytes")


def _within(case: str, server: Server, job: Job, states: int) -> Row:
    state_bytes = 4 * job.model.size * (1 + job.momentum)
    limit = Figure(f"{states} × state + 64 MiB", states * state_bytes + PROCESS_BYTES, "bytes")
    return Row(case, _peak(server), limit, 1, bound=True)


def _tenfold(case: str, large: Figure, small: Figure, label: str) -> Row:
    return Row(case, large, replace(small, label=label), 11, bound=True)


def memory(arena: Arena) -> Iterator[Row]:
    """Memory, disk use and restart"""
    for model in arena.models(M25):
        before_a_snapshot = Job(model, 0, _STEPS_BEFORE_A_SNAPSHOT)
        for route in (TCP, SAME_HOST):
            for job, states, what in ((before_a_snapshot, 2, "steps"), (arena.job(model), 3, "steps and snapshots")):
                with fresh_server(route) as server:
                    arena.run("go", job, server.address)
                    yield _within(f"{model.name}, {what}, {route.name}", server, job, states)
        yield _downloads(model)
        yield _restart(arena, before_a_snapshot)
    for model in arena.models(M1):
        yield _disk_use(model)


def _downloads(model: Model) -> Row:
    job, (initial, gradients) = Job(model, 0, model.durable_steps // 2), inputs(model)
    with fresh_server(TCP) as server, optstate.connect(server.address) as client, ThreadPoolExecutor(1) as thread:
        session = client.create("s0", initial, rule=job.rule, **job.hyperparameters)
        reader = client.open("s0")
        stepping = thread.submit(lambda: [session.step(gradients[step % 2]) for step in range(job.steps)])
        while not stepping.done():
            state = reader.state()
            compare(fold(state.parameters.values()), expected(replace(job, steps=state.step)))
        stepping.result()
        return _within(f"{model.name}, steps, snapshots and downloads", server, job, 3)


def _restart(arena: Arena, job: Job) -> Row:
    """Kills the server when its log is longest."""
    with scratch() as data:
        with serving(data, TCP) as server:
            arena.run("go", job, server.address)
        start = time.perf_counter()
        with serving(data, TCP) as server, optstate.connect(server.address) as client:
            parameters = client.open("s0").parameters
            ours = Figure("from start to downloaded", time.perf_counter() - start)
    compare(fold(parameters.values()), expected(job))
    return Row(f"{job.model.name}, restart after `kill -9`", ours, Figure("the limit", 3), 1, bound=True)


def _disk_use(model: Model) -> Row:
    job, (initial, gradients) = Job(model, 0, 2 * model.durable_steps), inputs(model)
    used = []
    with fresh_server(SAME_HOST) as server, optstate.connect(server.address) as client:
        session = client.create("s0", initial, rule=job.rule, **job.hyperparameters)
        for step in range(job.steps):
            session.step(gradients[step % 2])
            used.append(server.disk_use())
        compare(fold(session.parameters.values()), expected(job))
    half = job.steps // 2
    early = Figure(f"in the first {half}", max(used[:half]), "bytes")
    late = Figure(f"peak in the next {half} steps", max(used[half:]), "bytes")
    return Row(f"{model.name}, disk use", late, early, 1.1, bound=True)


def scale(arena: Arena) -> Iterator[Row]:
    """Large sizes, durable, from the Go client over loopback TCP"""
    for model in arena.models(M250):
        yield from _many_parameters(arena, model)
    for model in arena.models(HUGE):
        # Without momentum, so that server and client fit in 16 GiB.
        job = arena.job(model, momentum=False)
        with fresh_server(TCP, "--memory-budget=8GiB") as server:
            yield Row(f"{model.name}, a step", Figure.of_steps("Go", arena.run("go", job, server.address)))
            yield _within(f"{model.name}, memory", server, job, 2)
    for model in arena.models(K1):
        yield from _many_sessions(arena, model)


def _many_parameters(arena: Arena, large: Model) -> Iterator[Row]:
    job = arena.job(large)
    with fresh_server(TCP) as server:
        small_step = Figure.of_steps("Go", arena.run("go", replace(job, model=arena.sized(M25)), server.address))
        small_peak = _peak(server)
    with fresh_server(TCP, "--memory-budget=8GiB") as server:
        step = Figure.of_steps("Go", arena.run("go", job, server.address))
        yield _tenfold(f"{large.name}, a step", step, small_step, M25.name)
        yield _tenfold(f"{large.name}, memory", _peak(server), small_peak, M25.name)
        yield _within(f"{large.name}, memory", server, job, 3)


def _many_sessions(arena: Arena, model: Model) -> Iterator[Row]:
    tenth, whole = (_crowd(Job(model, 0, 2, sessions=n * arena.count(1000))) for n in (1, 10))
    for what in whole:
        yield _tenfold(f"10,000 sessions of {model.name}, {what}", whole[what], tenth[what], "1,000 sessions")
    limit = Figure("its budget + 64 MiB", _CROWD_BUDGET_BYTES + PROCESS_BYTES, "bytes")
    yield Row(f"10,000 sessions of {model.name}, memory", whole["memory"], limit, 1, bound=True)


def _crowd(job: Job) -> dict[str, Figure]:
    def listing(server: Server, start: float) -> Figure:
        with optstate.connect(server.address) as client:
            steps = [info.step for info in client.sessions()]
            seconds = time.perf_counter() - start
        if steps != [job.steps] * job.sessions:
            raise WrongResult(f"the list holds {len(steps)} sessions, at steps {sorted(set(steps))}")
        return Figure("NumPy", seconds)

    flags = (f"--memory-budget={_CROWD_BUDGET_BYTES}",)
    with scratch() as data:
        with serving(data, TCP, *flags) as server:
            outcome = check_ours(job, go.drive(job, server.address, "crowd"))
            figures = {"create and two steps": Figure("Go", outcome.elapsed)}
            figures["list"] = listing(server, time.perf_counter())
            figures["memory"] = _peak(server)
        start = time.perf_counter()
        with serving(data, TCP, *flags) as server:
            figures["restart and list"] = listing(server, start)
    return figures
