"""optstate for JAX. Every class takes any pytree, and stores each leaf under its path, such as "dense/kernel"."""

from optstate.jax._diloco import DiLoCo
from optstate.jax._optimizer import Optimizer
from optstate.jax._run import Run

__all__ = ["DiLoCo", "Optimizer", "Run"]
