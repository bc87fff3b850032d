"""DiLoCo workers whose state a Run keeps, killed at every point of a round."""

import os
import signal
import threading
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from diloco_workers import PLAIN, push, scalar, start, work_in_run
from models import assert_same
from servers import wait_until

import optstate
import optstate.jax
import optstate.torch

LONG = os.environ.get("OPTSTATE_LONG") == "1"
STEPS = 12
PLANS = [
    {"every": 4},
    {"every": 6, "fragments": 2, "overlap": 2, "wire": "int4"},
]


class Killed(BaseException):
    pass


def in_jax(client, session, worker, plan, after_step):
    def fresh():
        parameters = {"v": jnp.linspace(-1, 1, 130), "w": jnp.ones(3)}
        return {"a key": jax.random.key(ord(worker)), "parameters": parameters, "z": ADAM.init(parameters)}

    with (
        optstate.jax.Run(client, f"{session}-{worker}", fresh(), every=5) as run,
        optstate.jax.DiLoCo(
            run.state["parameters"], run=run, client=client, session=session, worker=worker, workers=2, **plan
        ) as diloco,
    ):
        for step in run.steps(STEPS):
            run.state = jax_step(run.state)
            diloco.step()
            after_step(step)
    return jax.device_get(run.state["parameters"])


ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, STEPS))


@jax.jit(donate_argnums=0)
def jax_step(state):
    key, draw = jax.random.split(state["a key"])
    gradient = jax.tree.map(lambda leaf: leaf + jax.random.normal(draw, leaf.shape), state["parameters"])
    updates, moments = ADAM.update(gradient, state["z"])
    return {"a key": key, "parameters": optax.apply_updates(state["parameters"], updates), "z": moments}


def no_trouble(step):
    pass


@pytest.mark.parametrize("plan", PLANS, ids=["plain", "streaming"])
def test_in_jax_a_kill_in_any_iteration_changes_no_bit(client, name, background, plan):
    def run(session, kills):
        def kill(step):
            if step in kills:
                kills.remove(step)
                raise Killed

        other = background(in_jax, client, session, "b", plan, no_trouble)
        while True:
            with suppress(Killed):
                return in_jax(client, session, "a", plan, kill), other.result(), client.open(session).digest()

    np.testing.assert_equal(run(name + "-killed", set(range(STEPS))), run(name, set()))


@pytest.mark.parametrize("plan", PLANS, ids=["plain", "streaming"])
def test_a_worker_that_is_replaced_while_its_contribution_waits_changes_no_bit(client, name, background, plan):
    other = background(in_jax, client, name, "b", plan, no_trouble)
    expected = in_jax(client, name, "a", plan, no_trouble), other.result()

    session, replaced = name + "-replaced", threading.Event()
    other = background(in_jax, client, session, "b", plan, lambda step: replaced.wait())
    first = background(in_jax, client, session, "a", plan, no_trouble)
    wait_until(lambda: client.sessions(session + "-a") and client.sessions(session)[0].name == session)
    wait_until(lambda: client.info(session).round.contributed)
    client.open(session, worker="a")
    with pytest.raises(optstate.Displaced):
        first.result()
    replaced.set()
    np.testing.assert_equal((in_jax(client, session, "a", plan, no_trouble), other.result()), expected)


def test_a_jax_script_that_does_not_read_the_runs_state_is_told(client, name):
    run = optstate.jax.Run(client, name + "-a", {"parameters": [jnp.zeros(1)]})
    options = {"run": run, "client": client, "session": name, "worker": "a", "workers": 1, "every": 1}
    with pytest.raises(optstate.InvalidArgument, match=r"part of run\.state"):
        optstate.jax.DiLoCo([jnp.zeros(1)], **options)
    diloco = optstate.jax.DiLoCo(run.state["parameters"], **options)
    state = run.state
    with pytest.raises(optstate.InvalidArgument, match=r"read run\.state anew"):
        for _ in run.steps(2):
            run.state = state = jax.tree.map(lambda leaf: leaf + 1, state)
            diloco.step()
    assert diloco.round == 1


@pytest.mark.parametrize(
    "plan", PLANS if LONG else PLANS[1:], ids=lambda plan: "streaming" if "wire" in plan else "plain"
)
def test_in_pytorch_killed_processes_change_no_bit(server, direct, tmp_path, plan):
    def finish(session, processes):
        for process in processes:
            process.join()
            assert process.exitcode == 0
        return [torch.load(tmp_path / f"{session}-{worker}.pt") for worker in "ab"], direct.open(session).digest()

    def begin(session, worker, die_at=None):
        return start(work_in_run, server.address, session, worker, plan, tmp_path, die_at)

    expected, digest = finish("calm", [begin("calm", worker) for worker in "ab"])
    other = begin("killed", "b")
    # With a fragment in flight, and in an iteration that is to send one. Both begin an epoch.
    for die_at in range(STEPS) if LONG else (4, 8):
        doomed = begin("killed", "a", die_at)
        doomed.join()
        assert doomed.exitcode == -signal.SIGKILL
        if die_at == 4:
            server.restart()
    found = finish("killed", [other, begin("killed", "a")])
    assert_same(found[0], expected)
    assert found[1] == digest


@pytest.fixture
def kept(client, name, join):
    """Starts a script whose Run is told of nothing, so that DiLoCo must attach the model and the inner optimizer."""

    def kept(**options):
        model = scalar()
        inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        run = optstate.torch.Run(client, name + "-a")
        return model, run, join(model, inner=inner, run=run, **PLAIN | options)

    return kept


def test_a_worker_that_was_away_keeps_its_inner_optimizer_and_joins_the_current_round(kept, join):
    model, run, opt = kept(workers=2, quorum=1, every=1)
    with run, opt:
        push(model, opt, 10)
        assert opt.round == 0
        run.commit()
        assert (opt.round, run.durable_step) == (1, 1)
    other = scalar()
    push(other, join(other, "b", workers=2, quorum=1, every=1, **PLAIN), 40)

    model, run, opt = kept(workers=2, quorum=1, every=1)
    with run, opt:
        assert (opt.round, model["w"].item()) == (2, -5)
        assert push(model, opt, 10) == -6.5


def test_sync_in_an_iteration_takes_effect_at_its_end(kept):
    model, run, opt = kept(every=None, lr=0.5)
    with run, opt:
        for _ in run.steps(1):
            push(model, opt, 10)
            opt.sync()
            assert opt.round == 0
        assert (opt.round, model["w"].item()) == (1, -0.5)


def test_steps_that_the_run_never_hears_of_are_refused(kept):
    model, run, opt = kept(every=1)
    with pytest.raises(optstate.Unsupported, match="commit"), run, opt:
        for _ in range(2):
            push(model, opt, 10)


def test_a_worker_that_restarts_without_its_moments_is_told(join, caplog):
    for warned in (False, True):
        model = scalar()
        push(model, join(model, inner=torch.optim.Adam(model.parameters()), every=1), 1)
        assert ("starts afresh in round 2" in caplog.text) == warned
