"""DiLoCo workers whose state a Run keeps, killed at every point of a round."""

import threading
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from servers import wait_until

import optstate
import optstate.jax

STEPS = 12
PLANS = [
    {"every": 4},
    {"every": 6, "fragments": 2, "overlap": 2, "wire": "int4"},
]


class Killed(BaseException):
    pass


def in_jax(client, session, worker, plan, after_step):
    def start():
        parameters = {"v": jnp.linspace(-1, 1, 130), "w": jnp.ones(3)}
        return {"a key": jax.random.key(ord(worker)), "parameters": parameters, "z": ADAM.init(parameters)}

    with (
        optstate.jax.Run(client, f"{session}-{worker}", start(), every=5) as run,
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


@pytest.mark.parametrize("script", [in_jax])
@pytest.mark.parametrize("plan", PLANS, ids=["plain", "streaming"])
def test_a_kill_in_any_iteration_changes_no_bit(client, name, background, script, plan):
    def run(session, kills):
        def kill(step):
            if step in kills:
                kills.remove(step)
                raise Killed

        other = background(script, client, session, "b", plan, no_trouble)
        while True:
            with suppress(Killed):
                return script(client, session, "a", plan, kill), other.result(), client.open(session).digest()

    np.testing.assert_equal(run(name + "-killed", set(range(STEPS))), run(name, set()))


@pytest.mark.parametrize("script", [in_jax])
@pytest.mark.parametrize("plan", PLANS, ids=["plain", "streaming"])
def test_a_worker_that_is_replaced_while_its_contribution_waits_changes_no_bit(client, name, background, script, plan):
    other = background(script, client, name, "b", plan, no_trouble)
    expected = script(client, name, "a", plan, no_trouble), other.result()

    session, replaced = name + "-replaced", threading.Event()
    other = background(script, client, session, "b", plan, lambda step: replaced.wait())
    first = background(script, client, session, "a", plan, no_trouble)
    wait_until(lambda: client.sessions(session + "-a") and client.sessions(session)[0].name == session)
    wait_until(lambda: client.info(session).round.contributed)
    client.open(session, worker="a")
    with pytest.raises(optstate.Displaced):
        first.result()
    replaced.set()
    np.testing.assert_equal((script(client, session, "a", plan, no_trouble), other.result()), expected)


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
