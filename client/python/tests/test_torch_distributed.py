"""Three ranks under DistributedDataParallel."""

import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
from models import assert_same, maker, reference
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import optstate

RANKS = 3


def train(rank, make, seed, die_at=None):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))
    model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    torch.manual_seed(seed + rank)
    rows = torch.linspace(-1, 1, 36 * 4).reshape(36, 4).sin()
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, 4, sampler=sampler)
    optimizer = make(model, resume=True) if make else reference(model)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    if make:
        optimizer.attach(model, scheduler)
    for epoch in optimizer.epochs(3) if make else range(3):
        sampler.set_epoch(epoch)
        for batch in optimizer.batches(loader) if make else loader:
            optimizer.zero_grad()
            (model(batch) - 1).square().mean().backward()
            optimizer.step()
            if die_at and optimizer.step_count == die_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            scheduler.step()
    return module, optimizer


def run_rank(rank, store, address, name, resuming):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    make = maker(optstate.connect(address) if rank == 0 else None, name)
    if not resuming:
        train(rank, make, seed=0, die_at=5)
    model, optimizer = train(rank, make, seed=50)
    expected, original = train(rank, None, seed=0)
    assert_same(model, expected)
    assert optimizer.step_count == 9

    if rank == 2:
        assert_same(*(o.state_dict()["state"][0]["momentum_buffer"] for o in (optimizer, original)))
    optimizer.load_state_dict(optimizer.state_dict())
    model[0].bias.grad[0] = torch.nan
    with pytest.raises(optstate.NotFinite, match=r"0\.bias"):
        optimizer.step()
    assert_same(model, expected)
    with pytest.raises(optstate.InvalidArgument, match="distributed=False"):
        make(model, session=f"{name}-{rank}")
    dist.destroy_process_group()


def test_three_ranks_step_once_and_resume_with_the_same_bits(shared_server, client, name, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "pytest"])  # Six processes then share one slow import.
    for resuming, step in ((False, 5), (True, 9)):
        arguments = (tmp_path / f"store-{resuming}", shared_server.address, name, resuming)
        ranks = [context.Process(target=run_rank, args=(rank, *arguments), daemon=True) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode == 0 for process in ranks] == [resuming] * RANKS
        assert client.info(name).step == step
    assert list(client.open(name).parameters)[:2] == ["0.weight", "0.bias"]
