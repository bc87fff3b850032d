"""A run's link to its session: one save at a time, written while the loop goes on."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import main_thread
from typing import Any, Protocol, TypeAlias

from optstate._client import Client
from optstate._connection import Connection, Writer
from optstate._history import History
from optstate._options import take_settings
from optstate._records import Checkpoint
from optstate._saves import NO_RULE
from optstate._saves.staging import Spec, Staging
from optstate._saves.streams import Notes, SaveStream, Series, Stored, load
from optstate._session import Session
from optstate._state import write_point
from optstate.errors import InvalidArgument, blame
from optstate.v1 import service_pb2, session_pb2, state_pb2

Stage: TypeAlias = Callable[[Staging], Callable[[], bool] | None]
"""Copies a state into the staging. If the copy goes on in the background, it returns a function that waits for that,
and reports whether the copy is good."""

log = logging.getLogger("optstate")


class Stream(Protocol):
    def send(self, after: session_pb2.Position, staging: Staging, notes: Notes) -> session_pb2.Position: ...

    def close(self) -> None: ...


def create(connection: Connection, name: str, writer: Writer, resume: bool, settings: Mapping[str, Any]) -> None:
    with blame("the session's name"):
        request = service_pb2.CreateSessionRequest(
            session=name,
            state=state_pb2.State(rule=NO_RULE),
            settings=take_settings(dict(settings)),
            id=writer.next_id(),
            resume=resume,
        ).SerializeToString()
    connection.upload("CreateSession", name, lambda: iter([request]))


class BackgroundWriter:
    def __init__(self, client: Client | None, name: str, resume: bool | None, settings: Mapping[str, Any]) -> None:
        """With `resume` None, another rank has made or opened the session."""
        if not isinstance(client, Client):
            raise InvalidArgument(f"client is {client!r}; give what optstate.local() or optstate.connect() returns")
        self._client = client
        self._name = name
        self._connection, self._writer = client._connection, Writer()
        self._history = History(self._connection, name, self._writer)
        self.stream: Stream = SaveStream(self._connection, name, self._writer)
        # The interpreter waits for this thread when it exits, so the save in flight is finished however a script ends.
        self._thread = ThreadPoolExecutor(1, "optstate-save")
        self._position = session_pb2.Position()
        self._unsent: dict[str, Series] = {}
        self.staging = Staging()
        self.flight: Future[bool] | None = None
        """The last save, until `finish` has seen its outcome: True if it is durable, False if it was dropped."""
        self.written_at: float | None = 0.0
        if resume is not None:
            create(self._connection, name, self._writer, resume, settings)

    @property
    def durable_step(self) -> int:
        return self._position.step

    def session(self) -> Session:
        return Session(self._connection, self._name, Writer(), lazy=True)

    def read(
        self,
        choose: Callable[[Stored], Sequence[Spec]] = lambda stored: stored.specs,
        on_arrival: Callable[[range], object] = lambda indexes: None,
    ) -> Stored:
        """Loads the session's state into the staging. The next save follows it."""
        self.finish()
        stored = load(self._connection, self._name, None, self.staging, choose, on_arrival)
        self._position, self._unsent = stored.position, {}
        return stored

    def start(self, stage: Stage, notes: Notes) -> None:
        """Returns once the state may change again."""
        self.wait()
        for name, series in notes.metrics.items():
            self._unsent.setdefault(name, {}).update(series)
        self.finish()
        copied = stage(self.staging)
        notes.metrics = self._unsent
        self.written_at = None
        self.flight = self._thread.submit(self._write, copied, notes)

    def finish(self) -> bool:
        """Waits for the save in flight, and raises its error, once. False if it was dropped."""
        flight = self.flight
        if not flight:
            return True
        self.wait()
        self.flight = None
        return flight.result()

    def wait(self) -> None:
        wait([flight] if (flight := self.flight) else [])

    def checkpoint(self, name: str, replace: bool) -> Checkpoint:
        """Names the last save."""
        self.finish()
        return self._history.checkpoint(name, replace=replace)

    def checkpoints(self) -> list[Checkpoint]:
        return self._history.checkpoints()

    def forget(self) -> None:
        """Waits for the save in flight, whose failure no longer matters or has been raised on another rank."""
        self.wait()
        self.flight = None

    def rewind(self, step: int | None, checkpoint: str | None) -> None:
        self.forget()
        if step is not None or checkpoint is not None:
            self._history._mutate("Rewind", to=write_point(step, checkpoint))

    def close(self) -> None:
        self._thread.shutdown()
        if self.flight and (error := self.flight.exception()):
            log.error("optstate: the last save of session %r failed", self._name, exc_info=error)
        self.stream.close()
        self.staging.release()

    def _write(self, copied: Callable[[], bool] | None, notes: Notes) -> bool:
        try:
            if copied and not copied():
                return False
            self._position = self.stream.send(self._position, self.staging, notes)
            self._unsent = {}
            return True
        except Exception as error:
            error.add_note(f"The save of step {notes.step} failed; step {self.durable_step} is the last that is kept.")
            if not main_thread().is_alive():  # No commit is left to raise it.
                log.exception("optstate: the last save of session %r failed", self._name)
            raise
        finally:
            self.written_at = time.monotonic()
