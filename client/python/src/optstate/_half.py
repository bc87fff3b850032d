"""Half precision on the wire. Each element is rounded on its own, so no result depends on how a tensor is cut."""

from typing import Any

import numpy as np

from optstate._arrays import Array


def narrow(values: Array, half: np.dtype[Any]) -> Array:
    """Rounds to half precision. If some elements would overflow, they stay, and the result has the type of `values`."""
    with np.errstate(over="ignore", invalid="ignore"):
        # NumPy takes float64 to bfloat16 by way of float32, which would round twice.
        rounds_twice = values.dtype == np.float64 and half != np.float16
        rounded = (_round_to_odd(values) if rounds_twice else values).astype(half)
    magnitudes = rounded.view(np.uint16) & 0x7FFF
    infinity = np.array(np.inf, half).view(np.uint16)
    if magnitudes.max(initial=0) < infinity:
        return rounded
    return np.where(magnitudes < infinity, rounded.astype(values.dtype), values)


def as_received(values: Array, half: np.dtype[Any] | None) -> Array:
    """Returns a copy of parameters as the server would send them."""
    if half is None:
        return values.copy()
    return narrow(values.ravel(), half).astype(values.dtype).reshape(values.shape)


def _round_to_odd(values: Array) -> Array:
    """Returns float32 values that round to any narrower type as these float64 ones would."""
    nearest = values.astype(np.float32)
    bits = nearest.view(np.uint32)
    bits -= np.abs(nearest) > np.abs(values)
    bits |= nearest != values
    return nearest
