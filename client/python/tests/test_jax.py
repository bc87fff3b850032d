from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optstate
import optstate.jax


class Layer(NamedTuple):
    kernel: jax.Array
    bias: jax.Array


def gradient(tree):
    return jax.tree.map(lambda leaf: np.sin(3 * np.asarray(leaf)), tree)


@pytest.mark.parametrize(
    ("reference", "options"),
    [
        (optax.sgd(0.1, momentum=0.9), {"rule": "sgd", "momentum": 0.9}),
        (optax.sgd(0.1, momentum=0.9, nesterov=True), {"rule": "sgd", "momentum": 0.9, "nesterov": True}),
        (optax.adam(0.1, b1=0.8), {"rule": "adam", "beta1": 0.8}),
        (optax.adamw(0.1, weight_decay=0.1), {"rule": "adamw", "weight_decay": 0.1}),
        (optax.adagrad(0.1), {"rule": "adagrad", "initial_accumulator": 0.1, "eps": 0}),
    ],
)
def test_agrees_with_optax_across_a_resume(client, name, reference, options):
    start = expected = {"layer": Layer(jnp.linspace(-1, 1, 6).reshape(2, 3), jnp.ones(3))}
    state = reference.init(start)
    for _ in range(2):
        optimizer = optstate.jax.Optimizer(start, client=client, session=name, resume=True, lr=0.1, **options)
        for _ in range(4):
            optimizer.step(gradient(optimizer.probe))
            updates, state = reference.update(gradient(expected), state, expected)
            expected = optax.apply_updates(expected, updates)
    assert optimizer.step_count == 8
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), optimizer.parameters, expected)


def test_structure_shapes_and_types_come_back(client, name):
    tree = {
        "layers": (Layer(jnp.ones((2, 3)), jnp.ones(3, jnp.bfloat16)), [np.ones(2), None]),
        "scalars": {1: jnp.float32(1), 2: 1.0, 3: np.float32(1)},
        "count": jnp.int32(7),
    }
    optimizer = optstate.jax.Optimizer(tree, client=client, session=name, rule="sgd", lr=0.5)
    stepped = optimizer.step(tree)
    assert jax.tree.structure(stepped) == jax.tree.structure(tree)
    for new, old in zip(jax.tree.leaves(stepped), jax.tree.leaves(tree), strict=True):
        assert (type(new), np.shape(new), np.asarray(new).dtype) == (type(old), np.shape(old), np.asarray(old).dtype)
        assert np.all(new == (7 if old is tree["count"] else 0.5))
    assert optimizer.session.parameters["layers/0/bias"].dtype == np.float32
    assert optimizer.step({"scalars": {1: None, 2: 1.0}})["scalars"] == {1: 0.5, 2: 0, 3: 0.5}


def test_leaves_of_one_path_are_refused(client, name):
    with pytest.raises(optstate.InvalidArgument, match="a/b"):
        optstate.jax.Optimizer({"a/b": 1.0, "a": {"b": 1.0}}, client=client, session=name, rule="sgd")
