"""The wire's int8 and int4 encodings, which state.proto defines: blocks of 128 elements, each with its own scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optstate._arrays import Array
from optstate.v1 import state_pb2

BLOCK = 128
ENCODINGS = {"int8": state_pb2.D_TYPE_BLOCK_INT8, "int4": state_pb2.D_TYPE_BLOCK_INT4}
_LIMITS = {state_pb2.D_TYPE_BLOCK_INT8: 127, state_pb2.D_TYPE_BLOCK_INT4: 7}
_SCALE_BYTES = 4
_SCALE_MASK = -256  # Without its lowest eight bits, a scale times a code is exact.
_SMALLEST_SCALE = 2.0**-100
BLOCK_BYTES: dict[int, int] = {
    state_pb2.D_TYPE_BLOCK_INT8: _SCALE_BYTES + BLOCK,
    state_pb2.D_TYPE_BLOCK_INT4: _SCALE_BYTES + BLOCK // 2,
}


class Blocks(NamedTuple):
    """A tensor's values as they travel."""

    encoding: int
    data: Array
    """The bytes, with one row for each block."""


def quantize(
    values: Any, encoding: state_pb2.DType, xp: Any = np, to_host: Callable[[Any], Array] = np.asarray
) -> tuple[Blocks, Any]:
    """Encodes float32 values, and returns what the rounding left out too.

    `xp` is the module of the values' kind, NumPy or PyTorch. The work is done where they are, and only the encoded
    bytes go through `to_host`. A value that is not finite spoils its block's scale, which the server refuses.
    """
    flat, limit = values.reshape(-1), _LIMITS[encoding]
    size = flat.shape[0]
    if size % BLOCK:
        flat = xp.concatenate([flat, xp.broadcast_to(xp.zeros_like(flat[:1]), (-size % BLOCK,))])
    blocks = flat.reshape(flat.shape[0] // BLOCK, BLOCK)
    with np.errstate(invalid="ignore"):
        scales = xp.amax(xp.abs(blocks), 1)[:, None] * float(np.float32(1) / np.float32(limit))
        scales = (scales.view(xp.int32) & _SCALE_MASK).view(xp.float32)
        is_zero = scales < _SMALLEST_SCALE
        scales *= ~is_zero
        codes = blocks / (scales + is_zero)
        xp.round(codes, out=codes)
        packed = xp.asarray(codes, dtype=xp.int8).view(xp.uint8)
        codes *= scales
        residual = xp.subtract(blocks, codes, out=codes)
    if encoding == state_pb2.D_TYPE_BLOCK_INT4:
        packed += 8
        packed = packed[:, : BLOCK // 2] | packed[:, BLOCK // 2 :] << 4
    data = np.concatenate([to_host(scales).view(np.uint8), to_host(packed)], axis=1)
    return Blocks(encoding, data), residual.reshape(-1)[:size].reshape(values.shape)


def decode(encoding: int, data: Array) -> Array:
    """Returns the float32 elements of whole blocks, with the zeros that fill up the last."""
    rows = data.reshape(-1, BLOCK_BYTES[encoding])
    scales, codes = rows[:, :_SCALE_BYTES].copy().view(np.float32), rows[:, _SCALE_BYTES:]
    if encoding == state_pb2.D_TYPE_BLOCK_INT4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=1)
        codes -= 8
    values: Array = codes.view(np.int8).astype(np.float32)
    values *= scales
    return values.ravel()
