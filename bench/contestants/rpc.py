"""A torch.distributed.rpc parameter server and its caller."""

import os
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed import rpc

from bench.contestants.owner import Owner
from bench.contestants.tuning import Tuning
from bench.processes import FORKS, Route, isolated, scratch
from bench.timing import Lane, Outcome, race
from bench.workload import Job, compare, fold, torch_inputs

Tensors = list[torch.Tensor]


class _Round:
    """Sums the workers' gradients as they arrive, and steps when it has all."""

    def __init__(self, owner: Owner, workers: int) -> None:
        self._owner, self._workers = owner, workers
        self._sums = [torch.empty_like(parameter) for parameter in owner.parameters]
        self._lock = threading.Lock()
        self._arrived = 0
        self._result: torch.futures.Future[Tensors] = torch.futures.Future()

    def contribute(self, gradients: Tensors, share: float) -> torch.futures.Future[Tensors]:
        with self._lock:
            for total, gradient in zip(self._sums, gradients, strict=True):
                if self._arrived:
                    total.add_(gradient, alpha=share)
                else:
                    torch.mul(gradient, share, out=total)
            result, self._arrived = self._result, (self._arrived + 1) % self._workers
            if not self._arrived:
                self._result = torch.futures.Future()
                result.set_result(self._owner.step(self._sums))
        return result


_owners: list[Owner] = []
_rounds: list[_Round] = []


def _step(session: int, gradients: Tensors) -> Tensors:
    return _owners[session].step(gradients)


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def _contribute(gradients: Tensors, share: float) -> torch.futures.Future[Tensors]:
    return _rounds[0].contribute(gradients, share)


def _saved() -> Tensors:
    return _owners[0].saved()


def _join(name: str, rank: int, route: Route, tuning: Tuning, directory: Path) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = route.interface
    warnings.filterwarnings("ignore", "torch.distributed.rpc is deprecated|You are using a Backend")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{directory}/rendezvous",
        num_worker_threads=tuning.rpc_threads,
        _transports=list(tuning.transports) or None,
        _channels=list(tuning.channels) or None,
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(job: Job, route: Route, tuning: Tuning, directory: Path) -> None:
    route.enter()
    tuning.apply()
    _owners.extend(Owner(job, directory / f"s{index}.pt") for index in range(job.sessions))
    if job.workers:
        _rounds.append(_Round(_owners[0], job.workers))
    _join("server", 0, route, tuning, directory)
    threading.Event().wait()


def _call(job: Job, route: Route, tuning: Tuning, directory: Path) -> Outcome:
    tuning.apply()
    initial, gradients = torch_inputs(job.model)
    _join("caller", 1, route, tuning, directory)

    def lane(index: int) -> Lane:
        parameters = [tensor.detach() for tensor in initial]
        share = (index + 1) / sum(range(job.lanes + 1))

        def step(turn: int) -> None:
            call: Any = (_contribute, (gradients[turn], share)) if job.workers else (_step, (index, gradients[turn]))
            for parameter, values in zip(parameters, rpc.rpc_sync("server", *call), strict=True):
                parameter.data = values  # Cheaper than a copy.

        return Lane(step, lambda: parameters)

    outcome = race(job, [lane(index) for index in range(job.lanes)], exact=False)
    if job.durable:
        compare(fold(rpc.rpc_sync("server", _saved), exact=False), outcome.parameters)
    return outcome


def pytorch_rpc(job: Job, route: Route, tuning: Tuning) -> Outcome:
    with scratch() as directory:
        server = FORKS.Process(target=_serve, args=(job, route, tuning, directory))
        server.start()
        try:
            return isolated(_call, job, route, tuning, directory)
        finally:
            server.kill()
            server.join()
