"""What the DiLoCo tests share, and what their worker processes run."""

import multiprocessing
import os
import signal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import optstate.torch

ROUNDS, EVERY, WEIGHTS = 20, 3, {"a": 600, "b": 250, "c": 150}
PLAIN = {"lr": 1, "momentum": 0}  # With one worker, a round then changes nothing but rounding.


def joiner(client, session):
    """Returns a function that makes a worker, by default the only one, around SGD with lr 0.1."""

    def join(model, worker="a", inner=None, **options):
        defaults = {"client": client, "session": session, "workers": 1, "every": 2}
        inner = inner or torch.optim.SGD(model.parameters(), lr=0.1)
        return optstate.torch.DiLoCo(model, inner, worker=worker, **defaults | options)

    return join


def scalar(value=0.0, dtype=torch.float32):
    return nn.ParameterDict({"w": nn.Parameter(torch.tensor(value, dtype=dtype))})


def push(model, opt, gradient):
    model["w"].grad = torch.full_like(model["w"], gradient)
    opt.step()
    return model["w"].item()


def start(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optstate.torch", "torch._dynamo"])  # The first optimizer would import it.
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def normalized(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def local_step(model, optimizer, worker, step):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(1000 * ord(worker) + step))
    optimizer.zero_grad()
    (model(inputs) - inputs[:, :1] * inputs[:, 1:2]).square().mean().backward()
    optimizer.step()


def work(address, worker, directory, seed=0, die_at=None):
    model = normalized(seed)
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    with optstate.connect(address) as client:
        opt = optstate.torch.DiLoCo(
            model, inner, client=client, session="run", worker=worker, workers=3, every=EVERY, weight=WEIGHTS[worker]
        )
        if opt.round:
            opt.load_state_dict(torch.load(directory / f"{worker}-inner.pt"))
        for step in range(opt.round * EVERY, ROUNDS * EVERY):
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            local_step(model, opt, worker, step)
            if not opt.local_steps:
                torch.save(opt.state_dict(), directory / f"{worker}-inner.pt")
    torch.save(model.state_dict(), directory / f"{worker}.pt")


def work_as_rank(address, session, rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    model = normalized(seed=1)
    wrapped = DistributedDataParallel(model)
    client = None if rank else optstate.connect(address)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    opt = optstate.torch.DiLoCo(wrapped, inner, client=client, session=session, worker="pair", workers=1, every=EVERY)
    while opt.round < 2:
        local_step(wrapped, opt, "ab"[rank], opt.round * EVERY + opt.local_steps)
    torch.save(model.state_dict(), directory / f"{rank}.pt")
    opt.weight = -1
    try:
        opt.sync()
    except optstate.InvalidArgument as error:
        (directory / f"{rank}.txt").write_text(str(error))
    opt.close()
    torch.distributed.destroy_process_group()


def work_in_run(address, session, worker, plan, directory, die_at=None):
    """Three epochs of four shuffled batches. It dies in the iteration numbered `die_at`."""
    torch.manual_seed(0)  # Either worker may be the one whose model the session begins with.
    model = nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 1))
    torch.manual_seed(ord(worker))
    loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8, shuffle=True)
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    with (
        optstate.connect(address) as client,
        optstate.torch.Run(
            client, f"{session}-{worker}", model=model, inner=inner, scheduler=scheduler, every=5
        ) as run,
        optstate.torch.DiLoCo(
            model, inner, run=run, client=client, session=session, worker=worker, workers=2, **plan
        ) as opt,
    ):
        for _ in run.epochs(3):
            for inputs in run.batches(loader):
                opt.zero_grad()
                (model(inputs) - inputs[:, :1]).square().mean().backward()
                opt.step()
                scheduler.step()
                if run.step_count == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
    torch.save(model.state_dict(), directory / f"{session}-{worker}.pt")
