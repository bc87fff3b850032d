"""Resume on one GPU. Every test skips without one."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from scripts import ROWS, WAYS, Killed, Server, Stock, assert_same, check, network, run, shuffled, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import optstate
from optstate.torch._ranks import Ranks
from optstate.torch._recording import randomness

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(way):
    model = network(nn.BatchNorm1d(6)).cuda()
    model.register_buffer("table", torch.zeros(1 << 15, device="cuda"))
    optimizer = way.sgd(list(model.named_parameters())[:-2])
    second = torch.optim.Adam(model[-1].parameters(), 0.01, fused=True)
    scaler, generator = torch.amp.GradScaler("cuda", growth_interval=2), torch.Generator("cuda").manual_seed(1)
    totals = {"loss": torch.zeros((), device="cuda"), "outputs": torch.zeros(64, device="cuda")}
    held = totals["loss"]
    loop = way.keep(optimizer, model=model, second=second, scaler=scaler, totals=totals, generator=generator)
    loader = shuffled()
    for epoch in loop.epochs(3):
        for batch in loop.batches(loader):
            model.zero_grad()
            loss = model(batch.cuda() + torch.randn(4, device="cuda", generator=generator)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            way.may_die(epoch, loop.batch)
            scaler.step(second)
            scaler.update()
            totals["loss"] += loss.detach()
            totals["outputs"] = totals["outputs"] + loss.detach()
            if loop.batch == 2:
                model.table.data[epoch] += 1
    assert held is totals["loss"] and totals["outputs"].is_cuda
    assert all(value.is_cuda for entry in second.state.values() for value in entry.values())
    return [model, totals, torch.rand((), device="cuda")]


@pytest.mark.parametrize("kind", WAYS)
def test_a_killed_script_ends_the_same_with_its_tensors_on_the_device(client, name, kind):
    if kind is Server:  # Its arithmetic is that of a CPU, so the uninterrupted run is the server's too.
        stock = Stock()
        run(on_gpu, stock)
        expected, kills = run(on_gpu, Server(client, name + "-whole")), dict.fromkeys(stock.places, 1)
        for _ in stock.places:
            with pytest.raises(Killed):
                run(on_gpu, Server(client, name, kills))
        assert_same(run(on_gpu, Server(client, name)), expected)
    else:
        check(on_gpu, kind, client, name)


def test_a_generator_goes_by_the_devices_order_and_not_its_index():
    states = randomness.capture({}, [torch.device("cuda", 0)])
    expected = torch.rand(3, device="cuda")
    randomness.restore(states, {}, [torch.device("cuda")])
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_nccl_moves_tensors_of_the_host_and_objects(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ranks = Ranks(True)
        ranks._is_alone = False  # NCCL refuses two ranks on one GPU, so one makes the calls of many.
        ranks.locate(torch.device("cuda", 0))
        tensors = {"host": torch.arange(6).reshape(2, 3).T, "flag": torch.tensor(True), "none": torch.zeros(0)}
        ranks.share([*tensors.values(), torch.ones(2, dtype=torch.int16, device="cuda")])
        assert ranks.hand_out(tensors)["host"].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert (ranks.lead(lambda: "result"), ranks.gather(b"part"), ranks.highest([3])) == ("result", [b"part"], [3])
    finally:
        dist.destroy_process_group()


def in_parallel(way, rank):
    module = network(nn.BatchNorm1d(6)).cuda()
    model = nn.parallel.DistributedDataParallel(module)
    torch.manual_seed(rank)
    optimizer, sampler = way.sgd(model), DistributedSampler(ROWS)
    loop, loader = way.keep(optimizer, model=model), DataLoader(ROWS, 3, sampler=sampler)
    for epoch in loop.epochs(3):
        sampler.set_epoch(epoch)
        for batch in loop.batches(loader):
            train(model, optimizer, batch.cuda())
            way.may_die(epoch, loop.batch)
    return module


def run_rank(rank, store, address, name):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    client = optstate.connect(address) if rank == 0 else None
    for kind in WAYS:
        session = f"{name}-{kind.__name__}"
        with pytest.raises(Killed):
            run(in_parallel, kind(client, session, {(1, 2): 1}), rank=rank)
        resumed = run(in_parallel, kind(client, session), rank=rank)
        assert_same(resumed, run(in_parallel, kind(client, session + "-whole"), rank=rank))
    dist.destroy_process_group()


def test_two_ranks_on_the_gpu_resume_with_the_same_bits(shared_server, name, tmp_path):
    arguments = (tmp_path / "store", shared_server.address, name)
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run_rank, args=(rank, *arguments), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0]
