"""Half precision on the wire. Each element is rounded on its own, so no result depends on how a tensor is cut."""

from functools import cache
from typing import Any

import numpy as np

from optstate._arrays import Array

_FLOAT16_OVERFLOW = np.float32(65520).view(np.uint32)


def narrow(values: Array, half: np.dtype[Any]) -> Array:
    """Rounds to half precision. If some elements would overflow, they stay, and the result has the type of `values`."""
    if half == np.float16 and values.dtype == np.float32 and (quick := _to_float16(values)) is not None:
        return quick
    with np.errstate(over="ignore", invalid="ignore"):
        # NumPy takes float64 to bfloat16 by way of float32, which would round twice.
        rounds_twice = values.dtype == np.float64 and half != np.float16
        rounded = (_round_to_odd(values) if rounds_twice else values).astype(half)
    magnitudes = rounded.view(np.uint16) & 0x7FFF
    infinity = np.array(np.inf, half).view(np.uint16)
    if magnitudes.max(initial=0) < infinity:
        return rounded
    return np.where(magnitudes < infinity, rounded.astype(values.dtype), values)


def widen(out: Array, values: Array) -> None:
    """Copies values into an array of their own or a wider type."""
    if values.dtype == np.float16 and out.dtype == np.float32:  # NumPy's own conversion takes four times as long.
        _float16_values().take(values.view(np.uint16), out=out, mode="wrap")
    else:
        out[...] = values


@cache
def _float16_values() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _to_float16(values: Array) -> Array | None:
    """Rounds float32 as `astype` does, five times as fast. None if any result would not be finite.

    Adding 2¹³ times its own power of two rounds a magnitude to float16's precision, and leaves it in the sum's lowest
    bits. The addend's lowest bits hold float16's exponent, so the sum's lowest 16 are the whole result but its sign.
    """
    bits = values.view(np.uint32)
    magnitudes = bits & 0x7FFFFFFF
    if magnitudes.max(initial=0) >= _FLOAT16_OVERFLOW:
        return None
    lowest_exponent = 127 - 14  # Subnormal results share it.
    addends = magnitudes >> 23
    addends.clip(np.uint32(lowest_exponent), np.uint32(255), out=addends)
    addends *= (1 << 23) + (1 << 10)
    addends += (13 << 23) - (lowest_exponent << 10)
    sums = magnitudes.view(np.float32)
    sums += addends.view(np.float32)
    result = sums.view(np.uint32).astype(np.uint16)
    result |= np.signbit(values) * np.uint16(0x8000)
    return result.view(np.float16)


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
