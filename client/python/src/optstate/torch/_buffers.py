"""Finds which of a record's tensors differ from a session's buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from optstate._arrays import Array
from optstate.errors import Unsupported
from optstate.torch._recording.packing import is_plain
from optstate.torch._tensors import borrow, same_bits

_LARGE_BYTES = 1 << 16


class Buffers:
    def __init__(self) -> None:
        self._marks: dict[str, tuple[Array, tuple[int, int, int]]] = {}
        """For large tensors on an accelerator: the array that each last equalled, and how it looked then."""

    def compare(
        self, tensors: Mapping[str, Tensor], kept: Mapping[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns the values of the tensors that are new or have another shape or type, and of those that changed."""
        added, changed = {}, {}
        for name, tensor in tensors.items():
            if not is_plain(tensor):
                raise Unsupported(f"{name!r} is a {type(tensor).__name__}, which cannot be stored; use exclude=")
            old, mark = kept.get(name), _mark(tensor)
            if mark and name in self._marks and self._marks[name][0] is old and self._marks[name][1] == mark:
                continue
            array = borrow(tensor)
            if old is None or (old.shape, old.dtype) != (array.shape, array.dtype):
                added[name] = array
            elif not _same(array, old):
                changed[name] = array
            elif mark:
                self._marks[name] = old, mark
        return added, changed


def _same(first: Array, second: Array) -> bool:
    return first.tobytes() == second.tobytes() if first.nbytes < _LARGE_BYTES else same_bits(first, second)


def _mark(tensor: Tensor) -> tuple[int, int, int] | None:
    """Spares a frozen tensor the way to the host. The sum of its bits notices an edit through `.data`."""
    if tensor.is_cpu or tensor.nbytes < _LARGE_BYTES or tensor.nbytes % 8 or not tensor.is_contiguous():
        return None
    if tensor.data_ptr() % 8 or tensor.is_inference():
        return None
    return tensor.data_ptr(), tensor._version, int(tensor.detach().reshape(-1).view(torch.int64).sum())
