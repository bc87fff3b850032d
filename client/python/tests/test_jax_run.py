import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optstate.jax

CHAIN = optax.chain(
    optax.add_noise(0.01, 0.5, key=1),
    optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.inject_hyperparams(optax.adamw, "mu_dtype")(optax.cosine_decay_schedule(0.1, 8), mu_dtype=jnp.bfloat16),
        optax.ema(0.5),
    ),
)


class Killed(Exception):
    pass


def start(optimizer=CHAIN, width=4):
    parameters = {"hidden": (jnp.ones((2, width)), jnp.zeros(width)), "scale": jnp.asarray(0.5, jnp.float32)}
    return {"parameters": parameters, "optimizer": optimizer.init(parameters), "key": jax.random.key(0), "seen": 0}


@jax.jit(donate_argnums=0)
def train(state):
    key, draw = jax.random.split(state["key"])

    def loss(p):
        return jnp.mean(p["scale"] * (jax.random.normal(draw, (3, 2)) @ p["hidden"][0] + p["hidden"][1] - 1) ** 2)

    updates, optimizer = CHAIN.update(jax.grad(loss)(state["parameters"]), state["optimizer"], state["parameters"])
    parameters = optax.apply_updates(state["parameters"], updates)
    return {"parameters": parameters, "optimizer": optimizer, "key": key, "seen": state["seen"] + 3}


def bits(tree):
    def of(leaf):
        if not hasattr(leaf, "dtype"):
            return leaf
        data = jax.random.key_data(leaf) if str(leaf.dtype).startswith("key") else leaf
        return type(leaf), leaf.dtype, leaf.shape, getattr(leaf, "weak_type", None), np.asarray(data).tobytes()

    return jax.tree.structure(tree), [of(leaf) for leaf in jax.tree.leaves(tree)]


def fresh():
    return jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "copy") else leaf, start())


def test_an_optax_chain_killed_in_every_iteration_ends_with_the_same_bits(client, name):
    expected = fresh()
    for _ in range(7):
        expected = train(expected)
    for kill in range(8):
        try:
            with optstate.jax.Run(client, name, fresh(), every=2) as run:
                assert run.step_count == max(kill - 1, 0) // 2 * 2
                for step in run.steps(7):
                    run.state = train(run.state)
                    run.log(step=jnp.float32(step))
                    if step == kill:
                        raise Killed
        except Killed:
            pass
    assert bits(run.state) == bits(expected)
    assert bits(optstate.jax.Run(client, name, fresh()).state) == bits(expected)
    assert [(each.step, each.metrics["step"]) for each in run.session.history()] == [(k + 1, k) for k in range(7)]


def test_any_leaf_comes_back_as_it_was(client, name):
    def tree(value):
        arrays = [jnp.full(3, value, kind) for kind in (jnp.int4, jnp.bool_, jnp.float8_e4m3fn, jnp.complex64, None)]
        hosted = np.full((2, 0), value), np.full(2, value, np.complex128), np.float16(value)
        return arrays, hosted, {1: value, 2: str(value), 3: None}, jax.random.key(int(value), impl="rbg")

    with optstate.jax.Run(client, name, tree(0.0)) as run:
        run.commit(tree(2.0))
    assert bits(optstate.jax.Run(client, name, tree(0.0)).state) == bits(tree(2.0))


def test_a_script_that_differs_is_refused_unless_it_overrides(client, name):
    def state(rate=0.1, **more):
        return start(optax.inject_hyperparams(optax.sgd)(rate), **more)

    with optstate.jax.Run(client, name, state(), config={"batch": 3}) as run:
        run.commit(run.state | {"seen": 3})
    for tree, config, cause in [
        (state(0.5), {"batch": 3}, "learning_rate was 0.1 and is 0.5"),
        (state(width=5), {"batch": 3}, r"hidden/0 was float32\[2, 4\] and is float32\[2, 5\]"),
        (state(), {"batch": 4}, "batch.* was 3 and is 4"),
        (state() | {"more": 1}, {"batch": 3}, "more was absent"),
    ]:
        with pytest.raises(optstate.ResumeMismatch, match=cause):
            optstate.jax.Run(client, name, tree, config=config)
    optstate.jax.Run(client, name, state(0.5), override=True).close()
    resumed = optstate.jax.Run(client, name, state(0.5)).state
    assert (resumed["seen"], resumed["optimizer"].hyperparams["learning_rate"]) == (3, 0.5)


def test_checkpoints_break_and_reload(client, name):
    with optstate.jax.Run(client, name, {"n": 0}, every=100) as run:
        for step in run.steps(10):
            if step == 2:
                run.checkpoint("third")
            run.state = {"n": step + 1}
            if step == 5:
                break
        run.commit()
        assert run.durable_step == 6
        run.reload(checkpoint="third")
        assert (run.step_count, run.state) == (3, {"n": 3})
        assert list(run.steps(5)) == [3, 4]
        run.state = {"n": "half done"}
    assert optstate.jax.Run(client, name, {"n": 0}).state == {"n": 3}
