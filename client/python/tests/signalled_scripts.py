"""Scripts that send themselves signals. Run as a program, it is the one that torchrun starts."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import optstate.torch


def signal_everyone(number):
    """Does as Slurm does, but to the workers first, and twice."""
    for _ in range(2):
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, number)
        os.kill(os.getpid(), number)


def train(make_run, on_iteration=lambda run: None, workers=2, epochs=3):
    """Returns the model after epochs of six iterations. Without `make_run` it does not use optstate."""
    torch.manual_seed(0)
    model, ranks = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1)), 1
    if dist.is_initialized():
        model, ranks = nn.parallel.DistributedDataParallel(model), dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    dataset = TensorDataset(torch.randn(12 * ranks, 4))
    sampler = DistributedSampler(dataset, ranks, dist.get_rank() if ranks > 1 else 0)
    loader = DataLoader(
        dataset, 2, sampler=sampler, num_workers=workers, multiprocessing_context=(workers and "fork") or None
    )
    run = make_run and make_run(model=model, optimizer=optimizer)
    for epoch in run.epochs(epochs) if run else range(epochs):
        sampler.set_epoch(epoch)
        for (inputs,) in run.batches(loader) if run else loader:
            model(inputs).square().mean().backward()
            if run:
                on_iteration(run)
            optimizer.step()
            optimizer.zero_grad()
    return getattr(model, "module", model)


def maker(address, name, **options):
    client = optstate.connect(address) if not dist.is_initialized() or dist.get_rank() == 0 else None
    return lambda **objects: optstate.torch.Run(client, name, **{"every": 1000} | options, **objects)


def signalled_in_an_iteration(address, name, number):
    train(maker(address, name), lambda run: run.step_count == 7 and signal_everyone(number))


def with_a_handler(address, name):
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(optstate.connect(address).info(name).step))
    train(maker(address, name), lambda run: run.step_count in (1, 7) and signal_everyone(signal.SIGUSR1))
    assert seen == [2, 8]
    signal.raise_signal(signal.SIGUSR1)
    assert seen == [2, 8, 18]


def signalled_while_evaluating(address, name):
    run = maker(address, name)(totals={})
    for epoch in run.epochs(3):
        for _ in run.batches(range(2)):
            pass
        for batch in DataLoader(range(8), num_workers=1, multiprocessing_context="fork"):
            if (epoch, batch) == (1, 0):
                signal_everyone(signal.SIGTERM)


def own_loop(address, name, signal_at):
    run = maker(address, name)(totals={})
    for step in range(run.step_count, 5):
        if step == signal_at:
            signal.raise_signal(signal.SIGTERM)
        run.commit()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


def breaks_after_a_signal(address, name, commits):
    run = maker(address, name)(totals={})
    for step in run.steps(5):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
            break
    if commits:
        run.commit()
    time.sleep(60)


def one_rank(address, name, rank, folder, signal_at):
    """Rank 1 alone gets the signal. Each rank notes the iterations that it has begun."""
    dist.init_process_group("gloo", f"file://{folder}/ranks-{signal_at}", rank=rank, world_size=2)

    def on_iteration(run):
        Path(folder, f"begun-{rank}").write_text(str(run.step_count + 1))
        if (rank, run.step_count) == (1, signal_at):
            signal.raise_signal(signal.SIGTERM)

    model = train(maker(address, name), on_iteration, workers=0, epochs=10)
    torch.testing.assert_close(model.state_dict(), train(None, workers=0, epochs=10).state_dict(), rtol=0, atol=0)
    dist.destroy_process_group()


def under_torchrun(folder):
    dist.init_process_group("gloo")
    client = optstate.local(folder / "runs")

    def on_iteration(run):
        with open(folder / f"begun-{dist.get_rank()}", "a") as log:
            print(run.step_count, file=log)
        time.sleep(0.02)

    model = train(lambda **objects: optstate.torch.Run(client, "run", every=1000, **objects), on_iteration, epochs=20)
    torch.testing.assert_close(model.state_dict(), train(None, epochs=20).state_dict(), rtol=0, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    under_torchrun(Path(sys.argv[1]))
