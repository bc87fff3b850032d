"""The processes that share one optimizer under DistributedDataParallel. Only the first talks to the server."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optstate.errors import Error

T = TypeVar("T")


class Ranks:
    """Every method but `locate` is collective. With a single process they do nothing of their own.

    NCCL moves only tensors that are on the rank's own device, and sends objects through the current device, which a
    script need not have set. So whatever the backend cannot move travels through the device of the model.
    """

    def __init__(self, distributed: "bool | dist.ProcessGroup") -> None:
        self._group = None if isinstance(distributed, bool) else distributed
        together = distributed is not False and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size(self._group) if together else 1
        self.rank = dist.get_rank(self._group) if together else 0
        self._is_alone = self.size == 1
        self._leader = dist.get_global_rank(self._group, 0) if self._group else 0
        config = dist.get_backend_config(self._group) if together else "cpu:"
        self._device_types = [pair.partition(":")[0] for pair in config.split(",")]
        self._device: torch.device | None = None

    def locate(self, *devices: torch.device) -> None:
        """Learns where this rank's model is."""
        usable = (device for device in devices if device.type != "cpu" and device.type in self._device_types)
        self._device = self._device or next(usable, None)

    def lead(self, action: Callable[[], T]) -> T:
        """Runs an action on the first rank, and gives all ranks its result or its error."""
        if self._is_alone:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error if isinstance(error, Error) else Error(f"rank 0 failed: {error!r}")
                self._broadcast_objects(outcome)
                raise
        self._broadcast_objects(outcome)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on the first, and nothing on the others."""
        if self._is_alone:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        with self._on_device():
            dist.gather_object(value, values, self._leader, self._group)
        return values or []

    def highest(self, values: list[int]) -> list[int]:
        """Returns the greatest of all ranks' values, place by place."""
        if self._is_alone:
            return values
        tensor = torch.tensor(values, dtype=torch.int64, device=self._carrier(torch.device("cpu")))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Gives all ranks the first one's values."""
        if self._is_alone:
            return
        works: list[Any] = []
        for tensor in (tensor.detach() for tensor in tensors if tensor.numel()):
            packed = tensor.to(self._carrier(tensor.device)).contiguous()
            # As bytes, since each backend lacks some types.
            work: Any = dist.broadcast(packed.view(-1).view(torch.uint8), self._leader, self._group, async_op=True)
            if packed is tensor:
                works.append(work)
            else:
                work.wait()
                if self.rank:
                    tensor.copy_(packed)
        for work in works:
            work.wait()

    def hand_out(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Gives all ranks the first one's tensors, on the CPU."""
        if self._is_alone:
            return tensors
        described = self.lead(lambda: {name: t if t.is_sparse else (t.shape, t.dtype) for name, t in tensors.items()})
        if self.rank:
            tensors = {
                name: like if isinstance(like, Tensor) else torch.empty(like[0], dtype=like[1], device="cpu")
                for name, like in described.items()
            }
        self.share(tensors[name] for name, like in described.items() if not isinstance(like, Tensor))
        return tensors

    def _carrier(self, device: torch.device) -> torch.device:
        """Returns the device through which a tensor on some device travels."""
        if device.type == "cpu" and "cpu" in self._device_types:
            return device
        if self._device is not None:
            return self._device
        return device if device.type in self._device_types else torch.device(self._device_types[0])

    def _on_device(self) -> AbstractContextManager[Any]:
        if self._device is None or "cpu" in self._device_types:
            return nullcontext()
        context: AbstractContextManager[Any] = torch.get_device_module(self._device).device(self._device)
        return context

    def _broadcast_objects(self, objects: list[Any]) -> None:
        with self._on_device():
            dist.broadcast_object_list(objects, self._leader, self._group)
