"""A handle that contributes to a session's rounds under a name."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from optstate import errors
from optstate._arrays import Array, fit, frozen
from optstate._blocks import BLOCK, ENCODINGS, Blocks, decode, quantize
from optstate._connection import Connection, Writer
from optstate._heartbeat import Heartbeat
from optstate._mirror import View
from optstate._options import Wire, read_wire, write_wait
from optstate._records import StepResult, Takeover
from optstate._round_records import Round
from optstate._session import Session
from optstate._state import Download
from optstate._waits import WaitLog
from optstate._wire import BLOCK_MESSAGE_BYTES, Run
from optstate.v1 import service_pb2, session_pb2, state_pb2, step_pb2
from optstate.v1.state_pb2 import SLOT_GRADIENT

_log = logging.getLogger("optstate")
_LEAVE_SECONDS = 1.0


@dataclass(frozen=True)
class Membership:
    """What a worker brings to a session."""

    name: str
    wait_for: float | None = None
    follow_rewinds: bool = False
    expected: session_pb2.Rounds = field(default_factory=session_pb2.Rounds)
    """The settings that it was given, which the session must have."""
    override: bool = False
    """If the session has others, it is to take these."""

    def __post_init__(self) -> None:
        write_wait(self.wait_for)  # A bad one is refused before anything is created.


class Worker(Session):
    worker: str

    def __init__(self, connection: Connection, name: str, writer: Writer, wire: Wire, membership: Membership) -> None:
        self.worker, self._membership = membership.name, membership
        self._wait_for = write_wait(membership.wait_for)
        self._wire = wire
        self._heartbeat = Heartbeat(connection, name, self.worker, writer.name)
        self._residuals: dict[str, Array] = {}
        self._residuals_if_counted: dict[str, Array] = {}
        self._order: dict[str, int] = {}
        self.counted_step = 0
        """The step that this name's last counted contribution led to, as far as the handle knows."""
        super().__init__(connection, name, writer, wire)

    @property
    def fragments(self) -> list[list[str]]:
        return [list(names) for names in self._fragments] or [list(self._order)]

    @property
    def residuals(self) -> Mapping[str, Array]:
        self._current()
        return MappingProxyType(self._residuals)

    @residuals.setter
    def residuals(self, values: Mapping[str, Any]) -> None:
        known = self._current().parameters
        self._residuals = {name: frozen(array.copy()) for name, array in self._fit("residuals", values, known)}

    def leave(self, worker: str | None = None) -> None:
        if worker is not None:
            return super().leave(worker)
        self._heartbeat.stop()
        self._mutate("Leave", worker=self.worker)
        return None

    def close(self) -> None:
        was_open = not self._closed
        self._heartbeat.stop()
        self.interrupt()
        super().close()
        if was_open:
            with suppress(errors.Error):  # A worker that cannot say so is treated like one that crashed.
                self._call("Leave", within=_LEAVE_SECONDS, worker=self.worker, id=self._writer.next_id())

    def interrupt(self) -> None:
        """Ends, with an error, a contribution that another thread is making or about to make, until `refresh`."""
        self._stream.interrupt()

    def refresh(self) -> None:
        with self._lock:
            if not self._closed:
                self._stream.resume()
            super().refresh()

    def _begin(self) -> None:
        extra = self._join_as_declared()
        with errors.after_change(f"the name {self.worker!r} was taken"):
            try:
                self._load(extra)
            except BaseException:
                self._heartbeat.stop()
                raise

    def _join_as_declared(self) -> bytes:
        expected = self._membership.expected
        try:
            reply = self._join(expected)
        except errors.ResumeMismatch:
            if not self._membership.override:
                raise
            names = [field.name for field, _ in expected.ListFields()]
            self._call("UpdateSession", id=self._writer.next_id(), rounds=expected, round_fields=names, redeclare=True)
            reply = self._join(expected)
        for warning in reply.warnings:
            _log.warning("session %r: %s", self.name, warning)
        self._take_wire(reply.rounds.wire)
        return bytes(reply.extra)

    def _join(self, expected: session_pb2.Rounds | None = None) -> service_pb2.JoinResponse:
        """Takes the worker's name. A contribution of its that is still in the round is dropped."""
        reply: service_pb2.JoinResponse = self._call(
            "Join", worker=self.worker, id=self._writer.next_id(), expected=expected
        )
        self.takeover = Takeover(reply.counted_step if reply.HasField("counted_step") else None, reply.dropped)
        self.counted_step = reply.counted_step
        self._fragments = [fragment.tensors for fragment in reply.fragments]
        self._states_norm = bool(reply.rounds.clip or reply.rounds.outlier)
        self._heartbeat.interval = reply.heartbeat_interval.ToNanoseconds() / 1e9
        self._heartbeat.start()
        return reply

    def _take_wire(self, sessions: state_pb2.DType) -> None:
        """Quantized answers belong to the session, so a worker that names no `wire` takes the session's."""
        gradients, _ = read_wire(self._wire)
        self.quantized_as = ENCODINGS.get(gradients or "") if self._wire else sessions or None
        """The encoding of the gradients, if they travel as blocks."""
        if sessions:
            self._format = state_pb2.Format(encoding=sessions, chunk_bytes=BLOCK_MESSAGE_BYTES)
            self._receive_as = None

    def _resolve(self, view: View) -> None:
        if self._closed:  # It must not join again, and leaving has withdrawn its contribution.
            return self._load()
        extra = self._join().extra
        if self.counted_step > view.step:
            self._residuals = self._residuals | self._residuals_if_counted
        return self._load(extra)

    def _load(self, extra: bytes | None = None) -> None:
        """A worker that knows its harness state is spared that of all the others."""
        download = self._download_view(omit_worker_extra=extra is not None)
        order = {tensor.name: index for index, tensor in enumerate(download.head.tensors)}
        if self._fragments and self._order and order != self._order:
            self._join()  # The fragments have changed with the tensors.
        if self._order and download.position.timeline != self._view.timeline:
            self._forget_timeline()
        self._order = order
        self._view = View.of(download, self._own_extra(download) if extra is None else extra)
        self._drop_unfit_residuals()

    def _forget_timeline(self) -> None:
        self._residuals, self.counted_step = {}, 0

    def _own_extra(self, download: Download) -> bytes:
        return download.head.worker_extra.get(self.worker, b"")

    def _drop_unfit_residuals(self) -> None:
        shapes = {name: array.shape for name, array in self._view.parameters.items()}
        self._residuals = {name: array for name, array in self._residuals.items() if shapes.get(name) == array.shape}

    def _gradient_run(self, name: str, values: Any, like: Array) -> Run:
        if self.quantized_as and like.dtype == np.float32 and like.size and not isinstance(values, Blocks):
            values = fit(name, values, like)
            if name in self._residuals:
                values = values + self._residuals[name]
            values, residual = quantize(np.asarray(values), self.quantized_as)
            self._residuals_if_counted[name] = frozen(residual)
        if isinstance(values, Blocks):
            return Run(name, SLOT_GRADIENT, values.data, encoding=values.encoding)
        return super()._gradient_run(name, values, like)

    def _send(self, header: step_pb2.StepHeader, *arguments: Any) -> StepResult:
        with self._lock:
            if not self._view.in_doubt:
                self._residuals_if_counted = {}
            return super()._send(header, *arguments)

    def _commit(
        self, header: step_pb2.StepHeader, runs: list[Run], sent: View, on_wait: Callable[[Round], object] | None
    ) -> StepResult:
        if header.amend:
            return super()._commit(header, runs, sent, on_wait)
        self._describe_contribution(header, runs)
        runs.sort(key=lambda run: self._order.get(run.tensor, 0))  # An early answer needs one order from all.
        self._heartbeat.start()
        waits = on_wait or WaitLog(self.worker, len(self._fragments) or 1)
        result = super()._commit(header, runs, sent, waits)
        if self._view.timeline != sent.timeline:
            self._forget_timeline()
            self._view = self._view._replace(extra=self._own_extra(self._download(omit_values=True)))
        elif not result.late:
            self._residuals = self._residuals | self._residuals_if_counted
            self.counted_step = result.summary.step if result.summary else result.step
        if result.outcome in ("outlier", "rewound"):
            _log.warning("session %r: %s", self.name, result.notice)
        return result

    def _describe_contribution(self, header: step_pb2.StepHeader, runs: list[Run]) -> None:
        header.worker, header.follow_rewinds = self.worker, self._membership.follow_rewinds
        header.pipelined = not self._connection.address.startswith("unix")  # On one host there is nothing to hide.
        if self._wait_for and not header.HasField("wait_for"):
            header.wait_for.CopyFrom(self._wait_for)
        if header.pipelined and self._states_norm:
            norm = math.sqrt(sum(_sum_of_squares(run) for run in runs if run.slot == SLOT_GRADIENT))
            if math.isfinite(norm):
                header.norm = norm

    def _check_timeline(self, commit: step_pb2.Commit, step: int, timeline: str, before: View) -> None:
        if not self._membership.follow_rewinds:
            super()._check_timeline(commit, step, timeline, before)


def _sum_of_squares(run: Run) -> float:
    """Sums in short pieces, which keeps float32 accurate enough and the work on one thread."""
    values = decode(run.encoding, run.values) if run.encoding else run.values.ravel()
    whole = values.size - values.size % BLOCK
    rows, rest = values[:whole].reshape(-1, BLOCK), values[whole:]
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64) + np.square(rest).sum())
