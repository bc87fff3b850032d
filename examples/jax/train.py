"""Fits a curve with JAX. Kill it at any moment and run it again: it continues at the same step.

python examples/jax/train.py
"""

from typing import Any

import jax
import jax.numpy as jnp

import optstate.jax


def loss(parameters: Any, key: jax.Array) -> jax.Array:
    inputs = jax.random.uniform(key, (32, 1), minval=-3, maxval=3)
    weights, bias = parameters["hidden"]
    return jnp.mean((jnp.tanh(inputs @ weights + bias) @ parameters["output"] - jnp.sin(inputs)) ** 2)


def main() -> None:
    key = jax.random.key(0)
    start = {"hidden": (jax.random.normal(key, (1, 32)), jnp.zeros(32)), "output": jnp.zeros((32, 1))}
    loss_and_gradient = jax.jit(jax.value_and_grad(loss))

    with optstate.local("optstate-data") as client:
        optimizer = optstate.jax.Optimizer(start, client=client, session="jax", rule="adam", lr=0.03, resume=True)
        parameters = optimizer.probe
        for step in range(optimizer.step_count, 500):
            value, gradient = loss_and_gradient(parameters, jax.random.fold_in(key, step))
            parameters = optimizer.step(gradient, metrics={"loss": value})
        print(f"step {optimizer.step_count}: loss {loss(parameters, key):.4f}")


if __name__ == "__main__":
    main()
