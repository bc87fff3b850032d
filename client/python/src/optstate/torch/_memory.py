"""Copies and compares plain memory. Every step does both to the whole model, and NumPy compares slowly, while
PyTorch's threads would afterwards spin on the cores that the next step needs."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import Any

import numpy as np
import torch

from optstate._arrays import Array

Span = tuple[int, int, int]
"""Two addresses and a number of bytes."""
Pair = tuple[Array, Array]
"""A model's tensor whose rows each lie together in another order, as under channels_last, and a row-major array."""

_BYTES_PER_THREAD = 4 << 20
_BLOCK_BYTES = 256 << 10
_MAX_THREADS = 8  # More would only wait for the memory.
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def copy(spans: Sequence[Span]) -> None:
    """Copies to each first address from the second."""
    _spread(ctypes.memmove, spans)


def differ(spans: Sequence[Span]) -> bool:
    return _spread(_memcmp, spans)


def copy_reordered(pairs: Sequence[Pair]) -> None:
    """Copies to each first array from the second."""
    _spread_pairs(np.copyto, pairs)


def differ_reordered(pairs: Sequence[Pair]) -> bool:
    return _spread_pairs(_block_differs, pairs)


def _block_differs(block: Array, row_major: Array) -> int:
    reordered = np.empty_like(block)
    np.copyto(reordered, row_major)
    differs: int = _memcmp(block.ctypes.data, reordered.ctypes.data, block.nbytes)
    return differs


def _threads_for(size: int) -> int:
    return max(1, min(size // _BYTES_PER_THREAD, torch.get_num_threads(), _MAX_THREADS))


def _spread(function: Callable[[int, int, int], object], spans: Sequence[Span]) -> bool:
    total = sum([span[2] for span in spans])
    if total < 2 * _BYTES_PER_THREAD:
        return any(list(starmap(function, spans)))
    return _run_shares(function, _divide(spans, -(-total // _threads_for(total))))


def _spread_pairs(function: Callable[[Array, Array], object], pairs: Sequence[Pair]) -> bool:
    """Works on blocks of rows that fit the cache."""
    if not pairs:
        return False
    blocks = []
    for first, second in pairs:
        rows = max(1, _BLOCK_BYTES * len(first) // first.nbytes)
        blocks += [(first[at : at + rows], second[at : at + rows]) for at in range(0, len(first), rows)]
    threads = _threads_for(sum(first.nbytes for first, _ in pairs))
    return _run_shares(function, [blocks[thread::threads] for thread in range(threads)])


def _run_shares(function: Callable[..., object], shares: Sequence[Sequence[tuple[Any, ...]]]) -> bool:
    """Gives each share a thread, and reports whether any call was true. The function must release the GIL."""

    def run(share: Sequence[tuple[Any, ...]]) -> bool:
        return any(list(starmap(function, share)))

    own, *others = shares
    if not others:
        return run(own)
    with ThreadPoolExecutor(len(others)) as helpers:  # Not kept, since a forked child would wait for them forever.
        results = helpers.map(run, others)
        return any([run(own), *results])


def _divide(spans: Sequence[Span], share_bytes: int) -> list[list[Span]]:
    shares: list[list[Span]] = [[]]
    room = share_bytes
    for first, second, size in spans:
        while size > room:
            shares[-1].append((first, second, room))
            shares.append([])
            first, second, size, room = first + room, second + room, size - room, share_bytes
        shares[-1].append((first, second, size))
        room -= size
    return shares
