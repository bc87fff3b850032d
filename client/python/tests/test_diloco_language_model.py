"""Six worker processes train a small language model through every kind of trouble at once."""

import math
import multiprocessing
import os
import signal
from collections import Counter
from pydoc_data.topics import topics

import pytest
import torch
from diloco_workers import start
from servers import wait_until
from torch import nn

import optstate.torch

pytestmark = pytest.mark.skipif(os.environ.get("OPTSTATE_LONG") != "1", reason="it takes a minute")

WORKERS, EVERY, CONTEXT, BATCH = 6, 20, 8, 64
BUDGET = WORKERS * EVERY * 60  # Counted inner steps, and so tokens.


def windows():
    """Returns runs of characters from Python's language reference: some to train on, and some from held-out pages."""
    text = " ".join(" ".join(sorted(set(topics.values()))).split()).encode("ascii", "ignore")
    pages = torch.tensor(list(text[: len(text) // 1000 * 1000])).view(-1, 1000)
    held_out = torch.arange(len(pages)) % 10 == 0
    return [pages[chosen].unfold(1, CONTEXT + 1, 1).flatten(0, 1) for chosen in (~held_out, held_out)]


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(128, 12), nn.Flatten(), nn.Linear(12 * CONTEXT, 96), nn.GELU(), nn.Linear(96, 128)
    )


def loss_of(model, rows):
    return nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1])


def work(address, session, worker, mishaps, ready=None):
    model, rows = language_model(), windows()[0]
    inner = torch.optim.AdamW(model.parameters())
    options = {"session": session, "worker": worker, "quorum": 3, "worker_timeout": 3, "every": None}
    with optstate.connect(address) as client, optstate.torch.DiLoCo(model, inner, client=client, **options) as opt:
        if ready:
            ready.wait()
        while (progress := sum(info.inner_steps for info in opt.session.workers()) / BUDGET) < 1:
            inner.param_groups[0]["lr"] = 0.005 * (1 - progress)
            order = torch.Generator().manual_seed(100 * opt.round + worker)
            for batch in rows[torch.randint(len(rows), (EVERY, BATCH), generator=order)]:
                opt.zero_grad()
                loss_of(model, batch).backward()
                opt.step()
            mishap = mishaps.pop(opt.round, None)
            if isinstance(mishap, signal.Signals):
                os.kill(os.getpid(), mishap)
            elif mishap is not None:
                model[2].weight.data += mishap * torch.randn_like(model[2].weight)
            try:
                opt.sync()
            except optstate.NotFinite:
                opt.reload()


def begin(address, session, mishaps):
    ready = multiprocessing.get_context("forkserver").Barrier(WORKERS)
    return [start(work, address, session, worker, mishaps.get(worker, {}), ready) for worker in range(WORKERS)], ready


def final_loss(client, session, processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0
    model = language_model()
    model.load_state_dict({name: torch.tensor(array) for name, array in client.open(session).parameters.items()})
    return loss_of(model, windows()[1]).item()


def test_the_loss_is_that_of_an_undisturbed_run_with_as_many_tokens(server, direct):
    processes, _barrier = begin(server.address, "calm", {})
    calm = final_loss(direct, "calm", processes)

    mishaps = {1: {6: signal.SIGKILL}, 2: {14: signal.SIGSTOP}, 3: {24: 1e6, 28: math.nan}, 4: {44: signal.SIGKILL}}
    processes, _barrier = begin(server.address, "rough", mishaps)
    processes[1].join()
    wait_until(lambda: direct.info("rough").step >= 17, 120)  # Rounds have gone on without the frozen one.
    os.kill(processes[2].pid, signal.SIGCONT)
    processes += [start(work, server.address, "rough", worker, {}) for worker in (1, WORKERS)]
    wait_until(lambda: direct.info("rough").step >= 34, 120)
    server.restart()
    processes[4].join()
    assert [processes[index].exitcode for index in (1, 4)] == [-signal.SIGKILL] * 2
    rough = final_loss(direct, "rough", [p for index, p in enumerate(processes) if index not in (1, 4)])

    records = [record for step in direct.open("rough").history() for record in step.contributions]
    outcomes = Counter((record.worker, record.outcome) for record in records)
    tokens = sum(record.inner_steps for record in records if record.outcome == "counted") / BUDGET
    print(f"held-out loss {calm:.4f} undisturbed, {rough:.4f} disturbed with {tokens:.3f} times the tokens", outcomes)
    assert all(outcomes[key] for key in (("2", "late"), ("3", "outlier"), ("3", "refused"), ("6", "counted")))
    assert (direct.verify("rough").problems, tokens) == ([], pytest.approx(1, abs=0.02))
    assert calm < math.log(128) / 2
    assert rough == pytest.approx(calm, rel=0.02)
