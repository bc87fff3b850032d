"""Run on a CUDA device. `torch.cuda._sleep` holds a stream back, so that a missing wait would show."""

import os

import pytest
import torch
import torch.distributed as dist
from models import assert_same
from test_run import Killed, Plain, assert_resumes
from torch import nn

import optstate
from optstate.torch import Run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
A_TENTH_OF_A_SECOND = 200_000_000


@pytest.fixture(params=["shared memory", "tcp"])
def either(request, tmp_path):
    if request.param == "tcp":
        yield request.getfixturevalue("client")
        return
    with optstate.local(tmp_path) as client:
        yield client


def script_with(make_optimizer, wrap=lambda model: model, dtype=torch.float32):
    def script(make, tick):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.2), nn.Linear(1024, 512))
        model.cuda().to(dtype)
        wrapped, optimizer = wrap(model), make_optimizer(model.parameters())
        scaler = torch.amp.GradScaler(growth_interval=2, enabled=dtype is torch.float32)
        with make(model=wrapped, optimizer=optimizer, scaler=scaler) as run:
            for _ in run.steps(5):
                with torch.autocast("cuda", enabled=dtype is torch.float32):
                    loss = wrapped(torch.randn(8, 1024, device="cuda", dtype=dtype)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                tick()
        return model

    return script


@pytest.mark.parametrize(
    "script",
    [
        script_with(lambda parameters: torch.optim.AdamW(parameters, fused=True)),
        script_with(lambda parameters: torch.optim.Adam(parameters, capturable=True)),
        script_with(lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9), dtype=torch.bfloat16),
    ],
)
def test_a_killed_script_ends_with_the_same_bits(either, name, script):
    assert_resumes(script, either, name, 5)


def test_one_rank_under_nccl(client, name):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        script = script_with(torch.optim.AdamW, nn.parallel.DistributedDataParallel)
        assert_same(script(lambda **objects: Run(client, name, **objects), lambda: None), script(Plain, lambda: None))
    finally:
        dist.destroy_process_group()


def counting(client, name, memory_format=torch.contiguous_format):
    """After n calls of `step`, the momentum is n and the weights are -n(n+1)/2."""
    weights = nn.Parameter(torch.zeros(256, 256, 16, 16, device="cuda").contiguous(memory_format=memory_format))
    optimizer = torch.optim.SGD([weights], lr=1, momentum=1)

    def step():
        weights.grad = torch.ones_like(weights)
        optimizer.step()

    run = Run(client, name, model=nn.ParameterDict({"w": weights}), optimizer=optimizer, every=1)
    return run, step, weights, lambda: optimizer.state[weights]["momentum_buffer"]


def saved(client, name):
    run, _, weights, momentum = counting(client, name)
    return run.step_count, weights.unique().tolist(), momentum().unique().tolist()


def hold_back_the_side_stream(run):
    (side,) = run._store._stager._cuda._streams.values()
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_TENTH_OF_A_SECOND)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_next_step_waits_for_the_hidden_copy_and_weights_may_change_at_once(either, name, memory_format):
    run, step, weights, _ = counting(either, name, memory_format)
    with pytest.raises(Killed), run:
        step()
        run.commit()
        hold_back_the_side_stream(run)
        step()
        run.commit()
        weights.data.fill_(7)
        step()
        raise Killed
    assert saved(either, name) == (2, [-3], [2])


@pytest.mark.parametrize("edit", [lambda state: state.zero_(), lambda state: state.data.neg_()])
def test_a_save_is_dropped_if_the_script_edits_the_state_under_it(either, name, edit):
    run, step, _, momentum = counting(either, name)
    step()
    run.commit()
    run._saver.wait()
    hold_back_the_side_stream(run)
    step()
    run.commit()
    edit(momentum())
    run._saver.wait()
    assert saved(either, name) == (1, [-1], [1])
    momentum().fill_(2)
    step()
    run.commit()
    edit(momentum())
    run._saver.wait()
    assert saved(either, name) == (3, [-6], [3])


def test_a_commit_does_not_wait_for_the_device(either, name):
    run, step, _, _ = counting(either, name)
    for _ in range(3):
        step()
        run._saver.wait()
        torch.cuda._sleep(5 * A_TENTH_OF_A_SECOND)
        busy = torch.cuda.current_stream().record_event()
        run.log(loss=torch.ones((), device="cuda"))
        run.commit()
    assert not busy.query()
    run.close()
    assert saved(either, name) == (3, [-6], [3])
