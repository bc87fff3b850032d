"""Keeps a loop's records in the session of an optimizer whose steps the server takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optstate._records import Checkpoint
from optstate._session import Session
from optstate.torch._dialect import Group
from optstate.torch._engine import Engine
from optstate.torch._opening import COMMITTED_AT, committed
from optstate.torch._recording.schedules import plain_value
from optstate.torch._store import Record, Store
from optstate.torch._tensors import as_tensor

_SENT = "sent"
"""The key of the harness state that holds the hyperparameters as they were committed, to tell a fork's changes by."""


class SessionStore(Store):
    """Every iteration is recorded, as an amendment that finishes its steps."""

    def __init__(self, engine: Engine) -> None:
        self.name = engine.name
        self._engine = engine

    @property
    def unrecorded_steps(self) -> int:  # type: ignore[override]
        engine = self._engine
        return engine.step_count if engine.just_resumed and not engine.has_record else 0

    @property
    def is_outdated(self) -> bool:  # type: ignore[override]
        return self._engine.is_reshaped and self._engine.has_record

    def read(self) -> Record | None:
        engine = self._engine
        link = engine.leader()
        if not link.adopted or not link.has_past:
            return None
        view = link.view
        plain, trained = committed(view), engine.stored_parameters()
        others = view.buffers.keys() | (view.parameters.keys() - trained if engine.is_reshaped else ())
        if not plain and (not others or (engine.is_reshaped and view.step_count and not view.buffers)):
            return None
        tensors = {name: as_tensor(array) for name, array in {**view.buffers, **view.probe}.items()}
        iterations = plain.get(COMMITTED_AT, view.step_count)
        return Record(tensors, plain or None, iterations, changes=self._changes(plain, view.groups), trained=trained)

    def due(self) -> bool:
        return True

    def write(self, record: Record) -> None:
        engine = self._engine
        extra = (record.plain or {}) | {COMMITTED_AT: engine.step_count, _SENT: engine.hyperparameters()}
        engine.commit(record.tensors, extra, record.metrics)

    def checkpoint(self, name: str, replace: bool) -> Checkpoint:
        return Session.checkpoint(self._engine.session(), name, replace=replace)

    def checkpoints(self) -> Sequence[Checkpoint]:
        return self._engine.leader().session.checkpoints()

    def rewind(self, step: int | None, checkpoint: str | None) -> None:
        self._engine.leader().reload(step, checkpoint)

    def follow_rewind(self) -> None:
        self._engine.adopt()

    def step_of(self, iterations: int) -> int:
        return self._engine.step_count

    def trained(self) -> Mapping[str, Tensor]:
        return self._engine.trained()

    def put_back(self) -> None:
        self._engine.put_back()

    def _changes(self, plain: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> list[Group]:
        dialect = self._engine.dialect
        last = [dialect.group(group) for group in plain[_SENT]] if _SENT in plain else plain.get("groups") or ()
        now = [dialect.group(group) for group in groups]
        changes = [
            {key: value for key, value in new.items() if key in old and plain_value(old[key]) != value}
            for old, new in zip(last, now, strict=False)
        ]
        if any("lr" in changed for changed in changes) and len({group["lr"] for group in now}) == 1:
            changes = [changed | {"lr": now[0]["lr"]} for changed in changes]  # A group may have had that rate already.
        return [*changes, {}] if any(changes) else []
