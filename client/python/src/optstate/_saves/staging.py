"""The client's one copy of the state: where each tensor lies in it, and which ones a save left as they were."""

import ctypes
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from threading import Thread
from typing import NamedTuple, Self, TypeVar

import numpy as np

from optstate._arrays import Array, as_bytes, code_of, dtype_of, pack, packed_bits, unpack
from optstate._saves.region import HUGE_PAGE, Region
from optstate.v1 import state_pb2

T = TypeVar("T")

_ALIGNMENT = 64
_PIECE_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10  # Below this, giving up the interpreter's lock costs more than the copy.
_MAX_THREADS = 8  # More would only wait for the memory.


def _comparer_and_copier(library: ctypes.CDLL) -> Callable[[int, int, int], bool]:
    compare, copy = library.memcmp, library.memcpy
    compare.argtypes = copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

    def update(target: int, source: int, size: int) -> bool:
        # Values that were trained differ within their first bytes, so the comparison costs them nothing.
        if not compare(target, source, size):
            return False
        copy(target, source, size)
        return True

    return update


_update = _comparer_and_copier(ctypes.CDLL(None))
_update_small = _comparer_and_copier(ctypes.PyDLL(None))


def spread(work: Callable[[T], object], items: Sequence[T], size: int) -> None:
    """Does work that releases the interpreter's lock, and touches `size` bytes, on as many threads as will help."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    remaining = iter(items)

    def drain() -> None:
        for item in remaining:
            work(item)

    # Not kept, since a forked child would wait for them forever.
    helpers = [Thread(target=drain) for _ in range(min(size // (2 * _PIECE_BYTES), cores, _MAX_THREADS) - 1)]
    for helper in helpers:
        helper.start()
    try:
        drain()
    finally:
        for helper in helpers:
            helper.join()


class Place(NamedTuple):
    """Where a shard lies in its tensor."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Spec(NamedTuple):
    """A tensor, or a shard of one, without its values."""

    name: str
    dtype: state_pb2.DType
    shape: tuple[int, ...]
    size: int
    """In bytes."""
    place: Place | None = None

    @classmethod
    def of(cls, name: str, dtype: state_pb2.DType, shape: Iterable[int]) -> Self:
        element, shape = dtype_of(dtype), tuple(shape)
        return cls(name, dtype, shape, math.prod(shape) * (packed_bits(element) or 8 * element.itemsize) // 8)


class Staging:
    """`arrange` begins a save or a load, and `settle` says that the server holds what is here."""

    def __init__(self) -> None:
        self.region: Region | None = None
        self.specs: Sequence[Spec] = ()
        self.offsets: list[int] = []
        self.unchanged: list[bool] = []
        """For each tensor, whether it is as it was in `previous`."""
        self.previous = ""
        self._content = ""
        self._populated = 0

    def arrange(self, specs: Sequence[Spec], *, populate: bool = True) -> Region:
        """Gives each tensor its place. One that keeps its place counts as unchanged until it is written.

        Without `populate`, the caller must call that for each place before anything is written there.
        """
        self.previous, self._content = self._content, ""
        if self.region and specs == self.specs:
            self.unchanged = [bool(self.previous)] * len(specs)
            return self.region
        kept = set(zip(self.specs, self.offsets, strict=True)) if self.previous else set()
        offsets, end = [], 0
        for spec in specs:
            offsets.append(end)
            end += spec.size + -spec.size % _ALIGNMENT
        if not self.region or not end <= self.region.size <= 2 * end + HUGE_PAGE:
            kept = set()
            self.region = self._replace_region(end)
        self.specs, self.offsets = specs, offsets
        self.unchanged = [place in kept for place in zip(specs, offsets, strict=True)]
        if populate:
            self.populate(end)
        return self.region

    def populate(self, end: int) -> None:
        """Backs the region with memory up to an offset."""
        region, start = self.region, self._populated
        if region and end > start:
            end = self._populated = end + -end % HUGE_PAGE
            starts = range(start, end, _PIECE_BYTES)
            spread(lambda at: region.populate(at, min(at + _PIECE_BYTES, end)), starts, end - start)

    def settle(self, content: str) -> None:
        self._content = content

    def abandon(self) -> None:
        """Leaves the memory to a server that may still be reading it."""
        self.region, self._content = None, ""

    def release(self) -> None:
        if self.region:
            self.region.discard()
        self.abandon()

    def bytes_of(self, index: int) -> Array:
        assert self.region
        start = self.offsets[index]
        return self.region.bytes[start : start + self.specs[index].size]

    def array(self, index: int) -> Array:
        """Returns a tensor's values, which last until the next `arrange`."""
        spec, data = self.specs[index], self.bytes_of(index)
        dtype = dtype_of(spec.dtype)
        if packed_bits(dtype):
            return unpack(data, np.broadcast_to(np.zeros((), dtype), spec.shape))
        return data.view(dtype).reshape(spec.shape)

    def write(self, sources: Iterable[tuple[int, int]]) -> None:
        """Copies tensors in, given the index of each and the address of its bytes."""
        assert self.region
        base, unchanged = self.region.address, self.unchanged
        pieces, total = [], 0
        for index, source in sources:
            size, target = self.specs[index].size, base + self.offsets[index]
            if size >= _SMALL_BYTES:
                total += size
                starts = range(0, size, _PIECE_BYTES)
                pieces += [(index, target + at, source + at, min(size - at, _PIECE_BYTES)) for at in starts]
            elif size and _update_small(target, source, size):
                unchanged[index] = False

        def update(piece: tuple[int, int, int, int]) -> None:
            if _update(*piece[1:]):
                unchanged[piece[0]] = False

        spread(update, pieces, total)

    def write_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Arranges and copies a whole state."""
        self.arrange([Spec.of(name, code_of(array.dtype), array.shape) for name, array in arrays.items()])
        plain = []
        for index, array in enumerate(arrays.values()):
            if array.flags.c_contiguous and not packed_bits(array.dtype):
                plain.append((index, array.ctypes.data))
            else:
                data = pack(array) if packed_bits(array.dtype) else as_bytes(array)
                self.write([(index, data.ctypes.data)])
        self.write(plain)

    def _replace_region(self, needed: int) -> Region:
        # A state that has grown once, as the history of L-BFGS does, will grow again.
        slack = needed // 16 if self.region and needed > self.region.size else 0
        self.release()
        self._populated = 0
        return Region(needed + slack)
