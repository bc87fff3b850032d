"""A Ray actor that holds the optimizer. It takes and returns NumPy arrays, which Ray maps without a copy."""

import logging
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.contestants.owner import Owner
from bench.contestants.tuning import TUNED
from bench.timing import Lane, Outcome, race
from bench.workload import Floats, Job, inputs


class _Actor:
    def __init__(self, job: Job, path: Path) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        replace(TUNED, torch_threads=len(os.sched_getaffinity(0))).apply()  # Ray would allow one.
        self._owner = Owner(job, path)

    def step(self, gradients: list[Floats]) -> list[Floats]:
        return [tensor.numpy() for tensor in self._owner.step([torch.from_numpy(array) for array in gradients])]


def ray_actor(job: Job) -> Outcome:
    import ray  # Only this contestant should pay for the import.

    gradients = [list(gradient.values()) for gradient in inputs(job.model)[1]]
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
            actor: Any = ray.remote(_Actor).remote(job, Path(short, "unused"))
            parameters: list[Floats] = []

            def step(turn: int) -> None:
                parameters[:] = ray.get(actor.step.remote(gradients[turn]))

            return race(job, [Lane(step, lambda: parameters)], exact=False)
        finally:
            ray.shutdown()
