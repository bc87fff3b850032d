"""Copies and compares plain memory. Every step does both to the whole model, and NumPy compares slowly, while
PyTorch's threads would afterwards spin on the cores that the next step needs."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

import torch

Span = tuple[int, int, int]
"""Two addresses and a number of bytes."""

_BYTES_PER_THREAD = 4 << 20
_MAX_THREADS = 8  # More would only wait for the memory.
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def copy(spans: Sequence[Span]) -> None:
    """Copies to each first address from the second."""
    _spread(ctypes.memmove, spans)


def differ(spans: Sequence[Span]) -> bool:
    return _spread(_memcmp, spans)


def _spread(function: Callable[[int, int, int], object], spans: Sequence[Span]) -> bool:
    """Calls a function that releases the interpreter's lock on all of the spans. Reports whether any call was true."""

    def run(share: Sequence[Span]) -> bool:
        return any(list(starmap(function, share)))

    total = sum([span[2] for span in spans])
    threads = min(total // _BYTES_PER_THREAD, torch.get_num_threads(), _MAX_THREADS)
    if threads < 2:
        return run(spans)
    own, *others = _divide(spans, -(-total // threads))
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
