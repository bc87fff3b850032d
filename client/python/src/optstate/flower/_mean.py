"""From the replies of a training round to one gradient."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import fsum
from typing import NamedTuple

import numpy as np

from optstate._arrays import Array
from optstate.errors import InvalidArgument, NotFinite
from optstate.flower._arrays import read_values
from optstate.flower._replies import Contribution, Replies, Sent

# Small enough to stay in the cache, and large enough that the threads seldom wait for the interpreter.
_BLOCK = 1 << 17


class Update(NamedTuple):
    gradients: dict[str, Array]
    buffers: dict[str, Array]


def weighted_mean(replies: Replies, sent: Sent) -> Update:
    """Combines the replies as the server combines the contributions of workers."""
    with suppress(InvalidArgument):
        return _combine(replies.contributions, sent)
    replies.check_parameters()
    return _combine(replies.contributions, sent)


def _combine(contributions: Sequence[Contribution], sent: Sent) -> Update:
    heaviest = max(contribution.weight for contribution in contributions)
    scaled = [contribution.weight / heaviest for contribution in contributions]
    total = fsum(scaled)
    shares = [weight / total for weight in scaled]

    def replied(name: str, like: Array) -> list[Array]:
        return [read_values(name, contribution.record, like) for contribution in contributions]

    def fill(name: str, start: int) -> None:
        block = slice(start, start + _BLOCK)
        out = gradients[name].reshape(-1)[block]
        _mean_difference(out, sent.parameters[name].reshape(-1)[block], [v[block] for v in values[name]], shares)
        if not np.isfinite(out).all():
            raise NotFinite(f"the mean of array {name!r} is not finite")

    values = {name: [array.reshape(-1) for array in replied(name, like)] for name, like in sent.parameters.items()}
    gradients = {name: np.empty(like.shape, like.dtype) for name, like in sent.parameters.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        blocks = [pool.submit(fill, name, at) for name, out in gradients.items() for at in range(0, out.size, _BLOCK)]
    for block in blocks:
        block.result()
    return Update(gradients, {name: _buffer(replied(name, like), shares) for name, like in sent.buffers.items()})


def _mean_difference(out: Array, sent: Array, values: Sequence[Array], shares: Sequence[float]) -> None:
    """Sums differences rather than values, so that the result is exactly zero where no node has moved."""
    out.fill(0)
    term = np.empty_like(out)
    with np.errstate(all="ignore"):
        for share, replied in zip(shares, values, strict=True):
            np.subtract(sent, replied, out=term)
            term *= share
            out += term


def _buffer(values: Sequence[Array], shares: Sequence[float]) -> Array:
    """Returns the mean of floats, in which identical values pass unchanged, or the maximum of integers."""
    total, lowest, highest = np.zeros(values[0].shape), values[0], values[0]
    for share, replied in zip(shares, values, strict=True):
        total += share * replied.astype(np.float64)
        lowest, highest = np.minimum(lowest, replied), np.maximum(highest, replied)
    dtype = values[0].dtype
    return np.asarray(np.clip(total, lowest, highest) if dtype.kind == "f" else highest, dtype)
