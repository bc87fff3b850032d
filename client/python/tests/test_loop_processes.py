"""The loop in real processes: killed with SIGKILL, and on ranks whose number changes."""

import multiprocessing
import os
import random
import signal
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from recipes import cook, draw
from scripts import ROWS, WAYS, Stock, assert_same, network, run, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import optstate

SEEDS = range(100, 110 if os.environ.get("OPTSTATE_LONG") == "1" else 101)


def start(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "pytest"])  # All processes then share one slow import.
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def exit_codes(*processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def run_until_killed(kind, address, name, recipe, place):
    warnings.simplefilter("ignore")
    way = kind(optstate.connect(address), name)
    way.may_die = lambda *here: here == place and os.kill(os.getpid(), signal.SIGKILL)
    run(cook, way, recipe=recipe)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", WAYS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_that_gets_sigkill_ends_the_same(client, name, kind, seed):
    recipe, stock = draw(seed) | {"loader": "own noise"}, Stock()
    expected = run(cook, stock, recipe=recipe)
    for place in sorted(random.Random(seed).sample(stock.places, 2), key=stock.places.index):
        assert exit_codes(start(run_until_killed, kind, client.address, name, recipe, place)) == [-signal.SIGKILL]
    assert_same(run(cook, kind(client, name), recipe=recipe), expected)


def sharded(way, steps):
    """Returns the samples that this rank trains on."""
    module, seen = network(nn.BatchNorm1d(6)), []
    model = nn.parallel.DistributedDataParallel(module) if dist.is_initialized() else module
    ranks = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    optimizer, loader = way.sgd(model), DataLoader(range(24), 2, sampler=DistributedSampler(range(24), *ranks))
    for indices in way.keep(optimizer, model=model).cycle(loader, steps=steps):
        train(model, optimizer, ROWS[indices % 12])
        seen += indices.tolist()
    return seen


def run_rank(rank, directory, address, name):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    client, seen = optstate.connect(address) if rank == 0 else None, {}
    for kind in WAYS:
        session = name + kind.__name__
        with pytest.raises(optstate.ResumeMismatch, match="had 1 ranks, not 2"):
            run(sharded, kind(client, session), steps=3)
        seen[kind.__name__] = run(sharded, kind(client, session, override=True), steps=3)
        seen[kind.__name__] += run(sharded, kind(client, session), steps=4)
    torch.save(seen, Path(directory, str(rank)))
    dist.destroy_process_group()


def test_another_number_of_ranks_goes_on_from_the_same_sample(client, name, tmp_path):
    first = {kind: run(sharded, kind(client, name + kind.__name__), steps=2) for kind in WAYS}
    assert exit_codes(*(start(run_rank, rank, tmp_path, client.address, name) for rank in range(2))) == [0, 0]
    order = list(DistributedSampler(range(24), 1, 0))
    for kind in WAYS:
        zero, one = (torch.load(tmp_path / str(rank))[kind.__name__] for rank in range(2))
        last = run(sharded, kind(client, name + kind.__name__, override=True), steps=6)
        assert (first[kind], zero, one, last) == (order[:4], order[4:12:2], order[5:12:2], order[12:16])
