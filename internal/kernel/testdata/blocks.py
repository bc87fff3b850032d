"""Prints the digests in blocks_test.go, from one implementation run in NumPy, PyTorch and compiled JAX.

python internal/kernel/testdata/blocks.py
"""

import hashlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

COUNT = 5000


def encode(xp: Any, limit: int, x: Any) -> tuple[Any, Any, Any]:
    """Returns the scales, the codes, and x plus its decoding, for x in rows of 128."""
    scale = xp.amax(abs(x), 1)[:, None] * float(np.float32(1) / np.float32(limit))
    scale = (scale.view(xp.int32) & -256).view(xp.float32)
    scale = xp.where(scale < 2.0**-100, 0, scale)
    codes = xp.where(scale == 0, 0, xp.round(x / xp.where(scale == 0, 1, scale)))
    return scale, codes, x + codes * scale


def digest(bits: int, *results: Any) -> str:
    scale, codes, total = (np.asarray(result) for result in results)
    packed = codes.astype(np.int8)
    if bits == 4:
        packed = (packed[:, :64] + 8) | (packed[:, 64:] + 8) << 4
    blocks = np.hstack([scale.view(np.int8), packed])
    return hashlib.sha256(blocks.tobytes() + total.ravel()[:COUNT].tobytes()).hexdigest()[:16]


i = np.arange(COUNT)
values = np.ldexp(i * i % 2039 - 1019, i // 128 * 6 - 126).astype(np.float32)
values = np.pad(values, (0, -COUNT % 128)).reshape(-1, 128)
for bits, limit in ((8, 127), (4, 7)):
    runs = encode(np, limit, values), encode(torch, limit, torch.from_numpy(values))
    print(bits, *(digest(bits, *run) for run in (*runs, jax.jit(partial(encode, jnp, limit))(values))))
