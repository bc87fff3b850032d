"""The calls that read a session's past, or keep it."""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from optstate._connection import Connection, StreamEnded, Writer
from optstate._files import appearing_whole
from optstate._options import ROUND_SETTINGS, take_settings
from optstate._records import Checkpoint, SessionInfo, StepDetail, StepSummary
from optstate._round_records import WorkerInfo
from optstate._state import Download, State, write_point
from optstate._wire import EXPORT_DATA, split
from optstate.errors import InvalidArgument, blame
from optstate.v1 import service_pb2 as pb
from optstate.v1 import session_pb2, state_pb2


class History:
    """The part of a Session that needs no copy of the parameters.

    Methods that take `step` or `checkpoint` read that kept state, and with neither the server's current one.
    `whole=True` reads the last state that ended an iteration, as an export and a fork do by default.
    """

    def __init__(self, connection: Connection, name: str, writer: Writer) -> None:
        self.name = name
        self._connection = connection
        self._writer = writer
        self._lock = threading.RLock()

    def info(self) -> SessionInfo:
        """Describes the session as it is on the server now."""
        return SessionInfo.read(self._describe())

    def state(self, *, step: int | None = None, checkpoint: str | None = None, whole: bool = False) -> State:
        """Downloads parameters, velocity and all else, at full precision."""
        return self._download(at=write_point(step, checkpoint, whole)).state()

    def digest(self, *, step: int | None = None, checkpoint: str | None = None, whole: bool = False) -> str:
        """Returns the SHA-256 of a state's names, types, shapes, values and counts."""
        digest: str = self._call("GetDigest", at=write_point(step, checkpoint, whole)).digest
        return digest

    def checkpoint(self, name: str, *, replace: bool = False) -> Checkpoint:
        """Keeps the current state under a name until it is deleted."""
        return Checkpoint.read(self._mutate("CreateCheckpoint", name=name, replace=replace).checkpoint)

    def checkpoints(self) -> list[Checkpoint]:
        """Lists the checkpoints, oldest first."""
        return [Checkpoint.read(checkpoint) for checkpoint in self._call("ListCheckpoints").checkpoints]

    def delete_checkpoint(self, name: str) -> None:
        self._mutate("DeleteCheckpoint", name=name)

    def history(self, *, after: int = 0) -> list[StepSummary]:
        """Returns the summaries of the steps above `after` that led to the current state, in order.

        They stay for the session's life. With `after=-1`, metrics from before the first step come too, as step 0.
        """
        summaries: list[StepSummary] = []
        start: dict[str, Any] = {"from_start": True} if after == -1 else {"after": after}
        while page := self._call("ListSteps", **start).steps:
            summaries += map(StepSummary.read, page)
            start = {"after": summaries[-1].step}
        return summaries

    def inspect(self, step: int, tensor: str = "", *, offset: int = 0, count: int = 16) -> StepDetail:
        """Shows what a kept step did to some elements of a tensor."""
        return StepDetail.read(self._call("InspectStep", step=step, tensor=tensor, offset=offset, count=count))

    def workers(self) -> list[WorkerInfo]:
        """Describes every worker that has joined, in name order."""
        return [WorkerInfo.read(worker) for worker in self._call("ListWorkers").workers]

    def configure(self, **settings: Any) -> None:
        """Changes the retention or round settings that are given, such as keep_bytes or quorum. The others stay."""
        if "durability" in settings:
            raise InvalidArgument("a session's durability is fixed; fork it to change that")
        round_fields = [name for name in ROUND_SETTINGS if settings.get(name) is not None]
        changed = take_settings(settings, self._describe().settings)
        if settings:
            raise InvalidArgument(f"{next(iter(settings))!r} is not a setting; hyperparameters change with a step")
        if changed:
            rounds = changed.rounds if round_fields else None
            self._mutate("UpdateSession", retention=changed.retention, rounds=rounds, round_fields=round_fields)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        step: int | None = None,
        checkpoint: str | None = None,
        weights: str | None = None,
        replace: bool = False,
    ) -> None:
        """Writes a state as one safetensors file, which appears whole or not at all.

        With `weights`, such as "model", the file holds only that attached module, as its `state_dict()` has it.
        """
        with blame(f"weights is {weights!r}"):
            request = pb.ExportRequest(session=self.name, at=write_point(step, checkpoint), weights=weights)
        with blame(f"cannot export to {path}"):
            target = Path(path).expanduser()
            if target.exists() and not replace:
                raise InvalidArgument(f"{target} exists; pass replace=True to overwrite it")
            with appearing_whole(target) as file:
                self._connection.download("Export", request, lambda replies: _save(replies, file))

    def _settle(self) -> None:
        """Makes sure that no earlier request of this writer can still be applied."""

    def _describe(self) -> session_pb2.Session:
        session: session_pb2.Session = self._call("GetSession").session
        return session

    def _call(self, method: str, **fields: Any) -> Any:
        return self._connection.call(method, session=self.name, **fields)

    def _mutate(self, method: str, **fields: Any) -> Any:
        with self._lock:
            self._settle()
            return self._call(method, id=self._writer.next_id(), **fields)

    def _download(self, slots: Sequence[state_pb2.Slot] = (), **fields: Any) -> Download:
        with blame("session"):
            request = pb.DownloadStateRequest(session=self.name, slots=slots, **fields)
        return self._connection.download("DownloadState", request, Download.receive)


def _save(replies: Iterator[bytes], file: BinaryIO) -> None:
    file.seek(0)
    file.truncate()  # An earlier try may have written to it.
    if (first := next(replies, None)) is None:
        raise StreamEnded
    for reply in chain([first], replies):
        file.writelines(split(reply, EXPORT_DATA)[0])
    if file.tell() != pb.ExportResponse.FromString(first).total_bytes:
        raise StreamEnded
