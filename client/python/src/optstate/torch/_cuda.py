"""Copies from CUDA devices into the staging, which is pinned once and then reused.

No copy blocks the script's thread. Weights are copied on the device's current stream, ahead of whatever changes them.
The state of a torch.optim class is not written before its next step, so it follows on a side stream, behind the next
forward and backward pass. A script can still edit it, so it is summed on the device before and after, and if the sums
differ the save is dropped.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optstate._saves.region import Region

Copy = tuple[Tensor, Tensor]
"""A place in the staging, and a tensor on a device."""

_SMALLEST_HIDDEN = 1 << 20  # Below this, the two sums take longer to launch than the copy takes.
_ROW, _SHORTEST_ROW = 1024, 64


def _unpin(address: int, memory: object) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def _rows(tensor: Tensor) -> Tensor | None:
    """Returns a tensor's memory as rows of integers. The sums of many rows also show values that changed places."""
    row_bytes = math.gcd(tensor.nbytes, 8 * _ROW)
    if tensor.nbytes < _SMALLEST_HIDDEN or row_bytes < 8 * _SHORTEST_ROW or tensor.data_ptr() % 8:
        return None
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not in_memory_order.is_contiguous():
        return None
    return in_memory_order.view(-1).view(torch.int64).view(-1, row_bytes // 8)


def _sums(rows: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.sum(1) for part in rows])


class CudaCopier:
    def __init__(self) -> None:
        self._pinned: weakref.ref[Region] | None = None
        self._unpin: Callable[[], object] = lambda: None
        self._streams: dict[torch.device, Any] = {}
        self._hooks: dict[Optimizer, Any] = {}
        self._ahead_of_step: list[tuple[torch.device, Any]] = []
        self._may_hide = True

    def start(self, region: Region, copies: Sequence[Copy], optimizers: Sequence[Optimizer]) -> Callable[[], bool]:
        """Starts the copies, and hides those of these optimizers' state. Returns the function that waits for them."""
        self._pin(region)
        self._ahead_of_step.clear()
        stock = [each for each in optimizers if self._may_hide and type(each).__module__.startswith("torch.optim.")]
        values = (value for optimizer in stock for state in optimizer.state.values() for value in state.values())
        quiet = {value.data_ptr() for value in values if isinstance(value, Tensor) and value.layout == torch.strided}
        for optimizer in set(stock) - self._hooks.keys():
            self._hooks[optimizer] = optimizer.register_step_pre_hook(self._before_step)
        waits = []
        for device in {source.device for _, source in copies}:
            with torch.cuda.device(device):
                waits.append(self._start_on(device, [c for c in copies if c[1].device == device], quiet))

        def wait() -> bool:
            is_good = all([each() for each in waits])  # noqa: C419  Every device must be waited for.
            self._may_hide &= is_good  # A script that did it once will do it again.
            return is_good

        return wait

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._unpin()

    def _start_on(self, device: torch.device, copies: Sequence[Copy], quiet: set[int]) -> Callable[[], bool]:
        hidden: list[Copy] = []
        rows: list[Tensor] = []
        for target, source in copies:
            if source.data_ptr() in quiet and (part := _rows(source)) is not None:
                hidden.append((target, source))
                rows.append(part)
            else:
                target.copy_(source, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # The other kind would spin on a core.
        is_same = torch.ones((), dtype=torch.bool, pin_memory=bool(hidden))
        before = None
        if hidden:
            before = _sums(rows)
            side = self._streams[device] = self._streams.get(device) or torch.cuda.Stream(device)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for target, source in hidden:
                    target.copy_(source, non_blocking=True)
                is_same.copy_((_sums(rows) == before).all(), non_blocking=True)
                copied.record()
            self._ahead_of_step.append((device, copied))
        else:
            copied.record()
        in_use = [hidden, before]  # Their memory must not be handed out again while the side stream reads it.

        def wait() -> bool:
            copied.synchronize()
            in_use.clear()
            return bool(is_same)

        return wait

    def _pin(self, region: Region) -> None:
        if self._pinned and self._pinned() is region:
            return
        self._unpin()
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(region.address, region.size, 1))  # All devices.
        self._pinned = weakref.ref(region)
        finalizer = weakref.finalize(region, _unpin, region.address, region.bytes)
        finalizer.atexit = False
        self._unpin = finalizer

    def _before_step(self, *arguments: object) -> None:
        if torch.compiler.is_compiling():  # A compiled step cannot wait. The sums show if it came too early.
            return
        while self._ahead_of_step:
            device, copied = self._ahead_of_step.pop()
            torch.cuda.current_stream(device).wait_event(copied)
