"""The processes that share one optimizer under DistributedDataParallel. Only the first talks to the server."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optstate.errors import Error

T = TypeVar("T")


class Ranks:
    """Every method is collective. With a single process they do nothing of their own."""

    def __init__(self, distributed: "bool | dist.ProcessGroup") -> None:
        self._group = None if isinstance(distributed, bool) else distributed
        together = distributed is not False and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size(self._group) if together else 1
        self.rank = dist.get_rank(self._group) if together else 0
        self._leader = dist.get_global_rank(self._group, 0) if self._group else 0

    def lead(self, action: Callable[[], T]) -> T:
        """Runs an action on the first rank, and gives all ranks its result or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error if isinstance(error, Error) else Error(f"rank 0 failed: {error!r}")
                dist.broadcast_object_list(outcome, self._leader, self._group)
                raise
        dist.broadcast_object_list(outcome, self._leader, self._group)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on the first, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, self._leader, self._group)
        return values or []

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives all ranks the first one's values."""
        if self.size == 1:
            return
        pairs = [(tensor.detach(), tensor.detach().contiguous()) for tensor in tensors]
        works: list[Any] = [dist.broadcast(packed, self._leader, self._group, async_op=True) for _, packed in pairs]
        for work in works:
            work.wait()
        for tensor, packed in pairs:
            if not tensor.is_contiguous():
                tensor.copy_(packed)
