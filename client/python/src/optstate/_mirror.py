"""A handle's copy of its session, and how that is brought up to date when a call was broken off."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from optstate import _extra, errors
from optstate._arrays import HALF, Array, code_of, dtype_named
from optstate._connection import Connection, Writer
from optstate._history import History
from optstate._options import Wire, read_wire
from optstate._saves import NO_RULE
from optstate._saves.arrays import ArraySaves
from optstate._state import (
    Download,
    Hyperparameters,
    read_group,
)
from optstate._stream import StepStream
from optstate.v1 import state_pb2, step_pb2
from optstate.v1.state_pb2 import SLOT_PARAMETERS, SLOT_PROBE

NOT_LOADED: dict[str, Array] = {}


class View(NamedTuple):
    """The session as this handle knows it. Replaced whole, so that Ctrl-C cannot leave half of a step."""

    rule: str
    step: int
    timeline: str
    groups: Sequence[state_pb2.Hyperparameters]
    parameters: dict[str, Array]
    probe: dict[str, Array]
    buffers: dict[str, Array]
    extra: bytes
    in_doubt: step_pb2.StepHeader | None = None
    """A request that was broken off, and may have been applied."""

    @classmethod
    def of(cls, download: Download, extra: bytes) -> "View":
        head, values = download.head, download.values.slot(SLOT_PARAMETERS)
        return cls(
            head.rule,
            download.position.step,
            download.position.timeline,
            head.groups,
            {tensor.name: values[tensor.name] for tensor in head.tensors if not tensor.buffer},
            download.values.slot(SLOT_PROBE),
            {tensor.name: values[tensor.name] for tensor in head.tensors if tensor.buffer},
            extra,
        )


class Mirror(History):
    """The part of a Session that shows the state as of its last call."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        writer: Writer,
        wire: Wire = None,
        *,
        lazy: bool = False,
    ) -> None:
        super().__init__(connection, name, writer)
        self._send_as, self._receive_as = (dtype_named(kind) if kind in HALF else None for kind in read_wire(wire))
        self._format = None if self._receive_as is None else state_pb2.Format(encoding=code_of(self._receive_as))
        self._stream = StepStream(connection)
        self._saves = ArraySaves(connection, name, writer)
        self._lazy = lazy  # A saved state may be large, and is then downloaded only if it is looked at.
        self._closed = False
        self._begin()

    @property
    def parameters(self) -> Mapping[str, Array]:
        return MappingProxyType(self._loaded().parameters)

    @property
    def probe(self) -> Mapping[str, Array]:
        """Where to take the next gradient: the look-ahead point under `nesterov`, else the parameters."""
        view = self._loaded()
        return MappingProxyType(view.probe or view.parameters)

    @property
    def buffers(self) -> Mapping[str, Array]:
        return MappingProxyType(self._current().buffers)

    @property
    def step_count(self) -> int:
        return self._current().step

    @property
    def timeline(self) -> str:
        return self._current().timeline

    @property
    def rule(self) -> str:
        return self._current().rule

    @property
    def groups(self) -> list[Hyperparameters]:
        """The hyperparameters of each group."""
        return [read_group(group) for group in self._current().groups]

    @property
    def extra(self) -> Any:
        """A copy of the harness state, which for a worker is its own. None if there is none."""
        return _extra.decode(self._current().extra)

    def refresh(self) -> None:
        """Catches up with what other writers have done, as is needed after StaleStep or TimelineChanged."""
        with self._lock:
            if self._view.in_doubt:
                self._settle()
            else:
                self._load()

    def _current(self) -> View:
        if self._view.in_doubt:
            self._settle()
        return self._view

    def _loaded(self) -> View:
        if self._current().parameters is NOT_LOADED:
            with self._lock:
                view = self._current()
                self._view = view._replace(parameters=self._saves.read(view.step, view.timeline))
        return self._view

    @contextmanager
    def _doubting(self) -> Iterator[None]:
        """Surrounds a call that gives the session another state. If it is broken off, the next reading finds out."""
        before = self._view
        self._view = before._replace(in_doubt=step_pb2.StepHeader(amend=True))
        try:
            yield
        except errors.Error as error:
            if not isinstance(error, errors.OutcomeUnknown):
                self._view = before
            raise

    @contextmanager
    def _replacing(self, done: str) -> Iterator[None]:
        with self._lock:
            self._settle()
            with self._doubting():
                yield
            with errors.after_change(f"session {self.name!r} was {done}"):
                self._load()

    def _begin(self) -> None:
        self._load()

    def _load(self) -> None:
        if self._lazy:
            stored = self._saves.describe()
            at, head = stored.position, stored.head
            self._view = View(head.rule, at.step, at.timeline, head.groups, NOT_LOADED, {}, {}, head.extra)
            return
        download = self._download_view(omit_worker_extra=True)
        self._view = View.of(download, download.head.extra)

    def _download_view(self, *, omit_worker_extra: bool) -> Download:
        return self._download([SLOT_PARAMETERS, SLOT_PROBE], format=self._format, omit_worker_extra=omit_worker_extra)

    def _settle(self) -> None:
        with self._lock:
            if self._view.in_doubt:
                self._resolve(self._view)

    def _resolve(self, view: View) -> None:
        """Makes sure that the request in doubt can no longer be applied, and loads whichever state resulted."""
        if view.rule != NO_RULE:
            # A newer request of this writer, applied or refused, comes after the broken one for good.
            fence = step_pb2.StepHeader(amend=True, id=self._writer.next_id())
            with suppress(errors.StaleStep, errors.TimelineChanged):
                self._stream.exchange(self._place(fence, view), [], {}, None)
        self._load()

    def _place(self, header: step_pb2.StepHeader, view: View) -> step_pb2.StepRequest:
        header.session, header.step, header.timeline = self.name, view.step, view.timeline
        if self._format:
            header.reply_format.CopyFrom(self._format)
        return step_pb2.StepRequest(header=header)
