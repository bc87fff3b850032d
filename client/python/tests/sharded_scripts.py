"""Training scripts under FSDP2, each run by every rank of a job."""

import os
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler

import optstate
import optstate.torch

EPOCHS, ROWS, BATCH = 3, 48, 4


def as_rank(script, rank, size, rendezvous, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    script(*arguments)
    dist.destroy_process_group()


def build(seed=0, replicas=1, shard=True):
    """Its last layer has fewer rows than there are ranks, so some shards are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 1))
    if shard:
        shape, names = (replicas, dist.get_world_size() // replicas), ("replicate", "shard")
        mesh = (
            init_device_mesh("cpu", shape, mesh_dim_names=names) if replicas > 1 else init_device_mesh("cpu", shape[1:])
        )
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    torch.manual_seed(seed + dist.get_rank())
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def whole(model, optimizer):
    """Returns the weights and the moments, put together."""
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        tensors |= {f"{name} {key}": value for key, value in optimizer.state[parameter].items()}
    return {name: each.full_tensor() if isinstance(each, DTensor) else each.clone() for name, each in tensors.items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def train(make=None, seed=0, replicas=1, accumulate=1, on_batch=lambda run: None):
    model, optimizer = build(seed, replicas)
    rows = torch.linspace(-1, 1, ROWS * 4).reshape(ROWS, 4).sin()
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, BATCH, sampler=sampler)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    run = make and make(model=model, optimizer=optimizer, scheduler=scheduler)
    with run or nullcontext():
        for epoch in run.epochs(EPOCHS) if run else range(EPOCHS):
            sampler.set_epoch(epoch)
            for index, batch in enumerate(run.batches(loader) if run else loader):
                steps = ((run.batch if run else index + 1) % accumulate) == 0
                model.set_requires_gradient_sync(steps)
                (model(batch) - 1).square().mean().backward()
                if steps:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                on_batch(run)
    return whole(model, optimizer)


def maker(address, name, **options):
    return lambda **objects: optstate.torch.Run(optstate.connect(address), name, every=1, **options, **objects)


def killed(address, name, options, victim, iteration, delay):
    """One rank dies a moment into an iteration, while the last save may be in flight."""

    def on_batch(run):
        if run.step_count == iteration and dist.get_rank() == victim:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if run.step_count == iteration + 2 and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    train(maker(address, name), on_batch=on_batch, **options)


def finished(address, name, options, path):
    resumed, stock = train(maker(address, name), seed=50, **options), train(**options)
    assert_same(resumed, stock)
    if dist.get_rank() == 0:
        torch.save(stock, path)


def resharded(address, name, path, shard=True):
    def resume(**options):
        model, optimizer = build(seed=9, shard=shard)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        run = maker(address, name, **options)(model=model, optimizer=optimizer, scheduler=scheduler)
        return run, model, optimizer

    with pytest.raises(optstate.ResumeMismatch, match="rank"):
        run, *_ = resume()
        next(run.epochs(EPOCHS + 1))
    run, model, optimizer = resume(override=True)
    with run:
        for _ in run.epochs(EPOCHS + 1):
            got, want = whole(model, optimizer), torch.load(path)
            if dist.get_rank():  # Each rank has running statistics of its own.
                got, want = ({k: v for k, v in each.items() if "running" not in k} for each in (got, want))
            assert_same(got, want)
            run.commit()
            break


def best_is_what_was_evaluated(address, name):
    model, optimizer = build()
    run = maker(address, name, keep_best={"loss": "min"})(model=model, optimizer=optimizer)
    for step in run.steps(4):
        if step == 2:
            evaluated = model[0].weight.full_tensor()
        run.log(loss=abs(step - 2))
        model(torch.randn(BATCH, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    last = whole(model, optimizer)
    run.checkpoint("last")
    run.reload(checkpoint="best.loss")
    assert_same(model[0].weight.full_tensor(), evaluated)
    run.reload(checkpoint="last")
    assert_same(whole(model, optimizer), last)
    run.close()


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "trainer": {"note": "", "seen": 0}}


def checkpointed(address, name, path, with_process):
    """Saves as torchtitan does, in each of its modes, and has a rank die in the last save."""
    client, (model, optimizer) = optstate.connect(address), build()
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    third = AsyncCheckpointerType.PROCESS if with_process else None  # Its process is slow to start.
    for step, mode in enumerate([None, AsyncCheckpointerType.THREAD, third, "dying"], 1):
        model(torch.randn(BATCH, 4)).square().mean().backward()
        optimizer.step()
        state = state_of(model, optimizer) | {"trainer": {"note": "é", "seen": step}}
        options = {"storage_writer": optstate.torch.StorageWriter(client, name), "planner": planner}
        if mode == "dying" and dist.get_rank():
            planner.resolve_data = lambda item: os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(mode, AsyncCheckpointerType):
            dcp.async_save(
                state, checkpoint_id=f"out/step-{10 * step}", async_checkpointer_type=mode, **options
            ).result()
        else:
            dcp.save(state, checkpoint_id=f"out/step-{10 * step}", **options)
        tensors = whole(model, optimizer)
        if dist.get_rank() == 0:
            torch.save(tensors, f"{path}-{step}")


def loaded(address, name, path):
    client, (model, optimizer) = optstate.connect(address), build(seed=9)
    for step, where in ((3, {}), (1, {"checkpoint_id": "out/step-10"})):
        state = state_of(model, optimizer)
        dcp.load(state, storage_reader=optstate.torch.StorageReader(client, name), **where)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        got, want = whole(model, optimizer), torch.load(f"{path}-{step}")
        assert_same(*({k: v for k, v in each.items() if "running" not in k} for each in (got, want)))
        assert state["trainer"] == {"note": "é", "seen": step}
