"""A Ray actor that holds the optimizer. It takes and returns NumPy arrays, which Ray maps without a copy."""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.contestants.owner import Owner
from bench.contestants.tuning import TUNED
from bench.timing import Lane, Outcome, race
from bench.workload import Floats, Job, inputs


class _Actor:
    def load(self, job: Job, path: Path) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        replace(TUNED, torch_threads=len(os.sched_getaffinity(0))).apply()  # Ray would allow one.
        self._owner = Owner(job, path)

    def step(self, gradients: list[Floats]) -> list[Floats]:
        return [tensor.numpy() for tensor in self._owner.step([torch.from_numpy(array) for array in gradients])]


def _race(actor: Any, get: Callable[[Any], list[Floats]], job: Job, path: Path) -> Outcome:
    get(actor.load.remote(job, path))
    gradients = [list(gradient.values()) for gradient in inputs(job.model)[1]]
    parameters: list[Floats] = []

    def step(turn: int) -> None:
        parameters[:] = get(actor.step.remote(gradients[turn]))

    return race(job, [Lane(step, lambda: parameters)], exact=False)


def ray_actor(jobs: list[Job]) -> list[Outcome]:
    """Takes several jobs, since Ray needs seconds to start."""
    import ray  # Only this contestant should pay for the import.

    with tempfile.TemporaryDirectory() as short:
        os.environ["HOME"] = short  # Ray would leave a token in the user's.
        ray.init(
            address="local",
            num_cpus=1,
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=1 << 30,
            _node_ip_address="127.0.0.1",
            _temp_dir=short,
        )
        try:
            actor = ray.remote(_Actor).remote()
            return [_race(actor, ray.get, job, Path(short, "saved.pt")) for job in jobs]
        finally:
            ray.shutdown()
