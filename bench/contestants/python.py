"""Our Python clients with their default settings, and PyTorch in process."""

from typing import Any

import torch

import optstate
import optstate.torch
from bench.timing import Lane, Outcome, race
from bench.workload import Job, by_name, inputs, torch_inputs, torch_optimizer


def _settings(job: Job) -> dict[str, Any]:
    return job.hyperparameters | {"durability": "step" if job.durable else "checkpoint"}


def numpy_client(job: Job, address: str) -> Outcome:
    initial, gradients = inputs(job.model)

    def lane(index: int) -> Lane:
        client = optstate.connect(address)
        if job.workers:
            session, weight = client.open("s0", worker=f"w{index:04}", wire=job.wire), index + 1
        else:
            session, weight = client.create(f"s{index}", initial, rule=job.rule, wire=job.wire, **_settings(job)), None
        return Lane(lambda turn: session.step(gradients[turn], weight=weight), lambda: session.parameters.values())

    if job.workers:
        with optstate.connect(address) as client:
            client.create("s0", initial, rule=job.rule, workers=job.workers, **_settings(job))
    return race(job, [lane(index) for index in range(job.lanes)])


def torch_client(job: Job, address: str) -> Outcome:
    initial, gradients = torch_inputs(job.model)
    if job.channels_last:
        initial, *gradients = ([_channels_last(tensor) for tensor in tensors] for tensors in (initial, *gradients))
    parameters: list[torch.Tensor] = [torch.nn.Parameter(tensor) for tensor in initial]
    kind = {"sgd": optstate.torch.SGD, "adamw": optstate.torch.AdamW}[job.rule]
    with optstate.connect(address) as client:
        optimizer = kind(by_name(parameters).items(), client=client, session="s0", **_settings(job))
        return race(job, [_optimizer_lane(optimizer, parameters, gradients)])


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def torch_in_process(job: Job, fused: bool, threads: int) -> Outcome:
    torch.set_num_threads(threads)
    parameters, gradients = torch_inputs(job.model)
    optimizer = torch_optimizer(job, parameters, fused=fused)
    return race(job, [_optimizer_lane(optimizer, parameters, gradients)], exact=False)


def _optimizer_lane(
    optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor], gradients: list[list[torch.Tensor]]
) -> Lane:
    def step(turn: int) -> None:
        for parameter, gradient in zip(parameters, gradients[turn], strict=True):
            parameter.grad = gradient
        optimizer.step()

    return Lane(step, lambda: [parameter.detach() for parameter in parameters])
