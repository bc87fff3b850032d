"""FSDP2 over Gloo: Run, and the distributed checkpoint's storage, against stock PyTorch."""

import multiprocessing
import os
import random
import uuid
from multiprocessing.connection import wait

import pytest
import safetensors.torch
import sharded_scripts as scripts
import torch
import torch.distributed.checkpoint as dcp

import optstate
import optstate.torch

LONG = os.environ.get("OPTSTATE_LONG") == "1"
FORKS = multiprocessing.get_context("forkserver")


@pytest.fixture
def job(tmp_path):
    """Runs a script on some ranks, and reports whether all succeeded. As under torchrun, one failure ends all."""
    FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "optstate.torch", "pytest"])

    def run(size, script, *arguments):
        rendezvous = tmp_path / uuid.uuid4().hex
        ranks = [
            FORKS.Process(target=scripts.as_rank, args=(script, rank, size, rendezvous, *arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                assert wait(running, 300), "the ranks hang"
            return all(process.exitcode == 0 for process in ranks)
        finally:
            for process in ranks:
                process.kill()
                process.join()

    return run


def longer(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(not LONG, reason="OPTSTATE_LONG=1 runs it"))


@pytest.mark.parametrize(
    ("size", "other_size", "options"),
    [(2, 3, {"accumulate": 2}), longer(2, 4, {}), longer(4, 2, {}), longer(4, 1, {"replicas": 2})],
)
def test_killed_ranks_resume_to_the_bit_and_reshard(
    job, shared_server, client, name, tmp_path, size, other_size, options
):
    address, path, generator = shared_server.address, tmp_path / "stock.pt", random.Random(size + other_size)
    iterations = scripts.EPOCHS * scripts.ROWS // (scripts.BATCH * size)
    for iteration in sorted(generator.sample(range(4, iterations - 2), 3 if LONG else 1)):
        if iteration > (client.info(name).step if client.sessions(name) else 0):
            victim, delay = generator.randrange(size), generator.uniform(0, 0.02)
            assert not job(size, scripts.killed, address, name, options, victim, iteration, delay)
    assert 0 < client.info(name).step < iterations
    assert job(size, scripts.finished, address, name, options, path)

    client.open(name).export(tmp_path / "weights.safetensors", weights="model")
    stock = {key: value for key, value in torch.load(path).items() if " " not in key}
    scripts.assert_same(safetensors.torch.load_file(tmp_path / "weights.safetensors"), stock)
    assert job(other_size, scripts.resharded, address, name, path)
    if LONG:  # Out of the shards, and into them again.
        assert job(1 + (other_size == 1), scripts.resharded, address, name, path, False)
        assert job(3, scripts.resharded, address, name, path)


def test_the_best_has_the_shards_that_were_evaluated(job, shared_server, name):
    assert job(2, scripts.best_is_what_was_evaluated, shared_server.address, name)


def test_the_distributed_checkpoint_saves_whole_and_loads_on_other_ranks(job, shared_server, client, name, tmp_path):
    assert not job(2, scripts.checkpointed, shared_server.address, name, tmp_path / "stock", LONG)
    assert client.info(name).step == 30
    assert job(3, scripts.loaded, shared_server.address, name, tmp_path / "stock")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_distributed_checkpoint_in_one_process(name, tmp_path):
    with optstate.local(tmp_path / "runs") as client:
        first = {"model": {"w": torch.arange(6.0).view(2, 3).t(), "half": torch.ones(2, dtype=torch.bfloat16)}, "n": 1}
        dcp.save(first, storage_writer=optstate.torch.StorageWriter(client, name), checkpoint_id="out/first")
        writer = optstate.torch.StorageWriter(client, name, step=50, metrics={"loss": 0.5})
        dcp.save({"model": {"w": torch.zeros(3, 2)}, "n": 2}, storage_writer=writer)
        with pytest.raises(dcp.CheckpointException, match="rewind it"):
            dcp.save(first, storage_writer=optstate.torch.StorageWriter(client, name, step=49))

        state = {"model": {"w": torch.empty(3, 2), "half": torch.empty(2)}, "n": 0}
        dcp.load(state, storage_reader=optstate.torch.StorageReader(client, name, checkpoint="first"))
        scripts.assert_same(state, {"model": {"w": first["model"]["w"], "half": torch.ones(2)}, "n": 1})
        session = client.open(name)
        assert session.history()[-1].metrics == {"loss": 0.5}
        session.export(tmp_path / "first.safetensors", checkpoint="first", weights="model")
        scripts.assert_same(safetensors.torch.load_file(tmp_path / "first.safetensors"), first["model"])
