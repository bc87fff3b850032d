"""Everything but a step."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeVar

import torch

import optstate
from bench.arena import Arena
from bench.contestants.owner import Owner
from bench.contestants.tuning import TUNED
from bench.models import K1, M25, Model
from bench.paths import OPTSTATE
from bench.processes import TCP, fresh_server, isolated, scratch, serving
from bench.rows import Figure, Row
from bench.workload import Job, WrongResult, compare, expected, fold, inputs

T = TypeVar("T")

_STEPS = 6
_EARLIER = 3


def _mean(repeats: int, call: Callable[[], T], check: Callable[[T], object], label: str = "NumPy") -> Figure:
    """Times a call after one that warms up, and checks each result off the clock."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        check(result)
        del result
    return Figure(label, statistics.mean(seconds[1:]))


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise WrongResult(complaint)


def operations(arena: Arena) -> Iterator[Row]:
    """Other operations, over loopback TCP"""
    for model in arena.models(K1, M25):
        job, repeats = Job(model, 0, _STEPS), arena.count(20 if model.name == "1k" else 2)
        yield _checkpoint(model, arena.count(5))
        with scratch() as directory:
            for name, figure in _on_a_session(job, repeats, directory):
                yield Row(f"{model.name}, {name}", figure)
    yield from _start_up(1 if arena.quick else 5)


def _save(model: Model, repeats: int, path: Path) -> Figure:
    TUNED.apply()
    owner = Owner(Job(model, 0, 0, durable=False), path)
    owner.step([torch.ones_like(parameter) for parameter in owner.parameters])
    return _mean(
        repeats, owner.save, lambda _: compare(fold(owner.saved()), fold(owner.parameters)), "`torch.save`, fsync"
    )


def _checkpoint(model: Model, repeats: int) -> Row:
    """Names the state after each step, as a training loop would."""
    with scratch() as directory:
        peer = isolated(_save, model, repeats, directory / "state.pt")
    job, (initial, gradients) = Job(model, 0, 1), inputs(model)
    with fresh_server(TCP) as server, optstate.connect(server.address) as client:
        session = client.create("s0", initial, rule=job.rule, **job.hyperparameters)

        def step(_: object = None) -> None:
            session.step(gradients[session.step_count % 2])

        step()
        ours = _mean(repeats, lambda: session.checkpoint(f"at{session.step_count}"), step)
        for steps in (1, 1 + repeats):
            kept = session.state(checkpoint=f"at{steps}")
            compare(fold(kept.parameters.values()), expected(replace(job, steps=steps)))
    large = model.name == "25M"
    return Row(f"{model.name}, named checkpoint", ours, peer, 20 if large else None)


def _on_a_session(job: Job, repeats: int, directory: Path) -> Iterator[tuple[str, Figure]]:
    initial, gradients = inputs(job.model)
    data, file = directory / "data", directory / "run.safetensors"
    names = (f"s{number}" for number in count(1))

    def at(steps: int) -> Callable[[optstate.Session | optstate.State], None]:
        return lambda result: compare(fold(result.parameters.values()), expected(replace(job, steps=steps)))

    def create(name: str) -> optstate.Session:
        return client.create(name, initial, rule=job.rule, **job.hyperparameters)

    def rewind() -> optstate.Session:
        session.rewind(step=_EARLIER)
        return session

    def step_to_the_end() -> None:
        while session.step_count < _STEPS:
            session.step(gradients[session.step_count % 2])

    def after_rewind(result: optstate.Session) -> None:
        at(_EARLIER)(result)
        step_to_the_end()

    with serving(data, TCP) as server, optstate.connect(server.address) as client:
        yield "create", _mean(repeats, lambda: create(next(names)), at(0))
        session = create("s0")
        step_to_the_end()
        yield "open", _mean(repeats, lambda: client.open("s0"), at(_STEPS))
        yield "download the state", _mean(repeats, session.state, at(_STEPS))
        yield "download an earlier state", _mean(repeats, lambda: session.state(step=_EARLIER), at(_EARLIER))
        # The imports check what the exports wrote.
        yield "export", _mean(repeats, lambda: session.export(file, replace=True), lambda _: None)
        yield "import", _mean(repeats, lambda: client.import_file(next(names), file), at(_STEPS))
        yield "fork", _mean(repeats, lambda: session.fork(next(names)), at(_STEPS))
        copy = client.import_file(next(names), file).digest()
        yield "digest", _mean(repeats, session.digest, lambda d: _require(d == copy, "a copy has another digest"))
        yield (
            "verify",
            _mean(
                repeats,
                lambda: client.verify("s0"),
                lambda v: _require(v.current and not v.problems, "verify found damage"),
            ),
        )
        yield "rewind", _mean(repeats, rewind, after_rewind)
        doomed = [info.name for info in client.sessions() if info.name != "s0"]
        yield "delete", _mean(repeats, lambda: client.delete(doomed.pop()), lambda _: None)
        _require(len(client.sessions()) == 1 + len(doomed), "a deleted session is still listed")

    def recover() -> optstate.Session:
        with serving(data, TCP) as server, optstate.connect(server.address) as client:
            return client.open("s0")

    yield "start after `kill -9`, and open", _mean(repeats, recover, at(_STEPS))


def _start_up(repeats: int) -> Iterator[Row]:
    def command(label: str, *words: str | Path) -> Figure:
        return _mean(repeats, lambda: subprocess.run(words, capture_output=True), lambda r: r.check_returncode(), label)

    def python(statement: str) -> Figure:
        return command(f"`{statement}`", sys.executable, "-c", statement)

    yield Row("A new Python process", python("import optstate"), python("pass"), bound=True)
    yield Row("A new Python process", python("from optstate import connect"), python("import numpy, grpc"), bound=True)
    yield Row("The command line", command("`optstate version`", OPTSTATE, "version"))
    with fresh_server(TCP) as server:
        yield Row("The command line", command("`optstate sessions`", OPTSTATE, "sessions", "--server", server.address))
