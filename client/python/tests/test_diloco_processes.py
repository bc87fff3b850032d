import signal

import torch
from diloco_workers import EVERY, ROUNDS, WEIGHTS, local_step, normalized, start, work, work_as_rank
from models import assert_same
from servers import wait_until

import optstate.torch


def plain_diloco():
    """The algorithm in one process, with PyTorch alone."""
    shared, replicas = normalized(), {worker: normalized() for worker in WEIGHTS}
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = {worker: torch.optim.AdamW(model.parameters(), lr=0.01) for worker, model in replicas.items()}

    def mean(values):
        return sum(weight * value.double() for weight, value in zip(WEIGHTS.values(), values, strict=True)) / 1000

    for round in range(ROUNDS):
        for worker, model in replicas.items():
            model.load_state_dict(shared.state_dict())
            for step in range(EVERY):
                local_step(model, inners[worker], worker, round * EVERY + step)
        with torch.no_grad():
            for name, parameter in shared.named_parameters():
                parameter.grad = mean(parameter - model.get_parameter(name) for model in replicas.values()).float()
            for name, buffer in shared.named_buffers():
                buffer.copy_(mean(model.get_buffer(name) for model in replicas.values()))
        outer.step()
    return shared, {name: outer.state[parameter]["momentum_buffer"] for name, parameter in shared.named_parameters()}


def test_workers_match_a_plain_loop_though_one_and_the_server_are_killed(server, direct, tmp_path):
    survivors = [start(work, server.address, worker, tmp_path) for worker in "ab"]
    doomed = start(work, server.address, "c", tmp_path, 0, 10 * EVERY + 1)
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL
    wait_until(lambda: direct.info("run").round.contributed == ["a", "b"])
    assert (direct.info("run").step, direct.info("run").round.missing) == (10, ["c"])
    server.restart()
    for process in [*survivors, start(work, server.address, "c", tmp_path, 99)]:
        process.join()
        assert process.exitcode == 0

    expected, momentum = plain_diloco()
    session = direct.open("run")
    assert [step.contributors for step in session.history()] == [WEIGHTS] * ROUNDS
    assert_same({name: torch.tensor(array) for name, array in session.state().velocity.items()}, momentum, 1e-6)
    for worker in WEIGHTS:
        assert_same(torch.load(tmp_path / f"{worker}.pt"), expected, 1e-6)


def test_the_ranks_of_a_wrapped_model_are_one_worker(client, name, tmp_path):
    alone = normalized()
    inner = torch.optim.SGD(alone.parameters(), lr=0.1)
    optstate.torch.DiLoCo(alone, inner, client=client, session=name, worker="first", workers=1, every=EVERY).close()
    for process in [start(work_as_rank, client.address, name, rank, tmp_path) for rank in range(2)]:
        process.join()
        assert process.exitcode == 0
    session = client.open(name)
    assert [step.contributors for step in session.history()] == [{"pair": 1}] * 2
    stored = {key: torch.tensor(array) for key, array in {**session.parameters, **session.buffers}.items()}
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"{rank}.pt"), stored)
        assert "weight is -1" in (tmp_path / f"{rank}.txt").read_text()
