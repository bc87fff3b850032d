"""Runs contestants, and lets no time through whose result is wrong."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench.contestants import go, python, ray_actor, rpc, tuning
from bench.models import Model
from bench.processes import Route, fresh_server, isolated
from bench.rows import Figure
from bench.timing import Outcome
from bench.workload import Job, compare, expected, patterns

CLIENTS = {"go": "Go", "numpy": "NumPy", "torch": "optstate.torch"}
_QUICK_ELEMENTS = 250_000


def check_ours(job: Job, outcome: Outcome) -> Outcome:
    compare(outcome.parameters, expected(job), exact=job.rule == "sgd")
    return outcome


def _check_echo(job: Job, outcome: Outcome) -> Outcome:
    compare(outcome.parameters, patterns(job.model)[1 + job.turn(0, job.warmup + job.steps - 1)])
    return outcome


def _fastest(job: Job, outcomes: Sequence[Outcome]) -> Outcome:
    for outcome in outcomes:
        compare(outcome.parameters, expected(job), exact=False)
    return min(outcomes, key=lambda outcome: outcome.elapsed)


def _figure(label: str, job: Job, outcome: Outcome) -> Figure:
    return (Figure.of_rate if job.sessions > 1 else Figure.of_steps)(label, outcome)


@dataclass(frozen=True)
class Arena:
    """The command line's choices, and the contestants under them."""

    quick: bool
    only_clients: Sequence[str]
    only_models: Sequence[str]

    def clients(self, *among: str) -> list[str]:
        return [client for client in among or CLIENTS if not self.only_clients or client in self.only_clients]

    def models(self, *among: Model) -> list[Model]:
        return [self.sized(model) for model in among if not self.only_models or model.name in self.only_models]

    def sized(self, model: Model) -> Model:
        if not self.quick:
            return model
        shrink = math.ceil(model.size / _QUICK_ELEMENTS)
        return Model(model.name, tuple((math.ceil(math.prod(s) / shrink),) for s in model.shapes[:100]), 1, 2, 2)

    def count(self, full: int) -> int:
        """Returns a number of sessions, workers or repeats."""
        return min(full, 3) if self.quick else full

    def job(self, model: Model, **options: Any) -> Job:
        """Returns a job for one of our clients, long enough to hold its share of snapshots."""
        job = Job(model, model.warmup, model.steps, **options)
        if not job.durable:
            return job
        # Half as much state again makes the interval between snapshots half as long again.
        return replace(job, steps=model.durable_steps * (3 if job.rule == "adamw" else 2) // 2)

    def peer_job(self, model: Model, **options: Any) -> Job:
        return Job(model, model.warmup, model.steps, **options)

    def run(self, client: str, job: Job, address: str) -> Outcome:
        if client == "go":
            return check_ours(job, go.drive(job, address))
        contestant = {"numpy": python.numpy_client, "torch": python.torch_client}[client]
        return check_ours(job, isolated(contestant, job, address))

    def ours(self, client: str, job: Job, route: Route) -> Figure:
        with fresh_server(route) as server:
            return _figure(CLIENTS[client], job, self.run(client, job, server.address))

    def rpc(self, job: Job, route: Route) -> Figure:
        tunings = tuning.candidates(job, route)[: 1 if self.quick else None]
        outcome = _fastest(job, [rpc.pytorch_rpc(job, route, each) for each in tunings])
        return _figure("RPC, saving" if job.durable else "RPC, not saving", job, outcome)

    def ray(self, jobs: list[Job]) -> list[Figure]:
        outcomes = zip(jobs, isolated(ray_actor.ray_actor, jobs), strict=True)
        return [Figure.of_steps("Ray actor, not saving", _fastest(job, [outcome])) for job, outcome in outcomes]

    def raw_tcp(self, job: Job, route: Route) -> Figure:
        return Figure.of_steps("raw TCP echo", _check_echo(job, go.raw_tcp(job, route)))

    def in_turn(self, first: Callable[[], Figure], second: Callable[[], Figure]) -> tuple[Figure, Figure]:
        """Returns the pair with the median ratio, for sides so close that the machine's drift would decide."""
        pairs = [(first(), second()) for _ in range(1 if self.quick else 5)]
        return sorted(pairs, key=lambda pair: pair[0].value / pair[1].value)[len(pairs) // 2]

    def package(self, job: Job) -> Figure:
        return Figure.of_steps("`optimizer`", check_ours(job, go.drive(job, mode="in-process")))

    def pytorch(self, job: Job, *, fused: bool) -> Figure:
        counts = {1, len(os.sched_getaffinity(0))}
        outcome = _fastest(job, [isolated(python.torch_in_process, job, fused, threads) for threads in counts])
        return Figure.of_steps("PyTorch, fused" if fused else "PyTorch, default", outcome)
