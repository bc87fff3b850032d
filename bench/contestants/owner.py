"""What a peer's server holds: parameters, and a fused PyTorch optimizer."""

import os
from pathlib import Path

import torch

from bench.workload import Job, patterns, tile, torch_optimizer


class Owner:
    def __init__(self, job: Job, path: Path) -> None:
        self.parameters = tile(patterns(job.model)[0], job.model, torch.empty)
        self._optimizer = torch_optimizer(job, self.parameters, fused=True)
        self._durable, self._path = job.durable, path

    def step(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._durable:
            self.save()
        return self.parameters

    def save(self) -> None:
        """Replaces the checkpoint so that a power loss leaves the old one or the new one, and after that the new."""
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save({"parameters": self.parameters, "optimizer": self._optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)
        directory = os.open(self._path.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)

    def saved(self) -> list[torch.Tensor]:
        parameters: list[torch.Tensor] = torch.load(self._path)["parameters"]
        return parameters
