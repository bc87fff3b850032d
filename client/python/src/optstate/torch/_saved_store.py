"""Keeps a loop's records as saves, in a session without a rule."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optstate import _extra
from optstate._records import Checkpoint
from optstate._saves.saver import Saver
from optstate._saves.staging import Spec
from optstate._saves.streams import Stored
from optstate._saves.writer import Stage
from optstate._state import Hyperparameters, read_group
from optstate.errors import ResumeMismatch
from optstate.torch._loop import Loop
from optstate.torch._recording.optimizers import innermost
from optstate.torch._recording.packing import is_plain
from optstate.torch._staging import Stager
from optstate.torch._store import Record, Store
from optstate.v1 import state_pb2

Choose = Callable[[Stored], Sequence[Spec]]

MOVED = "after the best/"
"""Where a save keeps the weights that moved between a new best and the end of its iteration. Their own names then hold
the weights that were evaluated, which is what an export of the best must give."""


class SavedStore(Store):
    takes_any_tensor = True

    def __init__(self, saver: Saver) -> None:
        self.name = saver.name
        self._saver = saver
        self._stager = Stager()
        self._modules: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._evaluated: list[tuple[Tensor, Tensor]] = []
        self._is_attaching = self._reads_best = False
        self._due_at: float | None = None

    def follow(self, loop: Loop) -> None:
        self._loop: Loop = weakref.proxy(loop)
        self._saver.start_from(loop.iterations)

    @contextmanager
    def attaching(self, objects: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds the loop's `attach`, which is the end of no iteration."""
        self._modules += [each for each in objects.values() if isinstance(each, nn.Module)]
        self._optimizers += [innermost(each) for each in objects.values() if isinstance(each, Optimizer)]
        self._is_attaching = True
        try:
            yield
        finally:
            self._is_attaching = False

    def hold_for(self, numbers: Mapping[str, Any], is_best: bool) -> None:
        """Follows the logging of some numbers."""
        if is_best:
            self.hold_evaluated()

    def hold_evaluated(self) -> None:
        """Copies the weights that may move before the iteration ends. A frozen base under trained ones will not."""
        self._evaluated = []
        for module in self._modules:
            parameters = [each for each in module.parameters() if each.requires_grad] or list(module.parameters())
            for tensor in filter(is_plain, (*parameters, *module.buffers())):
                self._evaluated.append((tensor, tensor.detach().to("cpu", copy=True)))

    def read(self) -> Record | None:
        stored, tensors = self._load()
        if not stored.specs and not stored.head.extra:
            return None
        plain = _extra.decode(stored.head.extra)
        if plain is not None and (not isinstance(plain, dict) or "leaves" in plain):
            raise ResumeMismatch(f"session {self.name!r} was not saved by optstate.torch.Run; choose another name")
        moved = {name.removeprefix(MOVED): tensors.pop(name) for name in list(tensors) if name.startswith(MOVED)}
        if not self._reads_best:
            tensors |= moved
        return Record(tensors, plain, stored.position.step, changes=_changes(stored.head.groups))

    def due(self) -> bool:
        if self._is_attaching:
            return False
        loop = self._loop
        if loop.metrics:
            self._saver.log(loop.iterations, loop.metrics)
            loop.metrics = {}
        is_due = self._saver.due(loop.iterations)
        self._due_at = time.monotonic() if is_due else None
        return is_due

    def write(self, record: Record) -> None:
        saver, due_at, self._due_at = self._saver, self._due_at, None
        saver.log(record.iterations, record.metrics)
        tensors = self._with_evaluated(record.tensors)
        # A copy that hides behind the next iteration may be dropped, which a save that is waited for must not be.
        may_hide = due_at is not None and not saver.is_urgent and not self._loop.is_forced
        optimizers = self._optimizers if may_hide else ()
        extra = _extra.encode(record.plain, "the script's state")
        began = time.monotonic() if due_at is None else due_at
        saver.write(record.iterations, self._stage(tensors, optimizers), extra, began)

    def flush(self) -> None:
        self._saver.flush()

    def durable(self) -> Callable[[], object]:
        return self._saver.durable()

    def checkpoint(self, name: str, replace: bool) -> Checkpoint:
        return self._saver.writer.checkpoint(name, replace)

    def checkpoints(self) -> Sequence[Checkpoint]:
        return self._saver.writer.checkpoints()

    def rewind(self, step: int | None, checkpoint: str | None) -> None:
        self._saver.writer.rewind(step, checkpoint)
        self._reads_best, self._evaluated = (checkpoint or "").startswith("best."), []

    def close(self) -> None:
        self._saver.wait()
        self._stager.close()
        if self._saver.leads:
            self._stager.take_back(self._saver.writer.staging)
        self._saver.close()

    def _load(self, choose: Choose | None = None) -> tuple[Stored, dict[str, Tensor]]:
        writer = self._saver.writer
        self._stager.take_back(writer.staging)
        stored = writer.read(choose or (lambda stored: stored.specs))
        return stored, self._stager.lend(writer.staging) if stored.specs else {}

    def _stage(self, tensors: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> Stage:
        return lambda staging: self._stager.stage(staging, tensors, optimizers)

    def _with_evaluated(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        held, self._evaluated = self._evaluated, []
        if not held:
            return tensors
        moved = {id(live): copy for live, copy in held if not torch.equal(live.detach().cpu(), copy)}
        aside = {MOVED + name: tensor for name, tensor in tensors.items() if id(tensor) in moved}
        return {name: moved.get(id(tensor), tensor) for name, tensor in tensors.items()} | aside


def _changes(groups: Sequence[state_pb2.Hyperparameters]) -> list[Hyperparameters]:
    """A fork's first entry is for every group, and the others for one each."""
    if not groups:
        return []
    every, *each = map(read_group, groups)
    return [every | group for group in (*each, {})] if each or every else []
