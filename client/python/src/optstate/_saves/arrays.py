"""What a Session needs to save NumPy arrays, and to read them back."""

import operator
from collections.abc import Callable, Mapping

from optstate._arrays import Array, as_array, frozen
from optstate._connection import Connection, Writer
from optstate._saves.staging import Staging
from optstate._saves.streams import Notes, SaveStream, Stored, load
from optstate._state import Tensors, named, read_metrics
from optstate.errors import TimelineChanged, blame
from optstate.v1.session_pb2 import Point, Position


class ArraySaves:
    def __init__(self, connection: Connection, session: str, writer: Writer) -> None:
        self._connection = connection
        self._session = session
        self._staging = Staging()
        self._stream = SaveStream(connection, session, writer)

    def stage(
        self, arrays: Tensors, step: int, extra: bytes, metrics: Mapping[str, float]
    ) -> Callable[[int, str], Position]:
        """Checks and copies a state. Returns the call that sends it, given the step and timeline that it follows."""
        with blame("step"):
            step = Position(step=operator.index(step)).step
        notes = Notes(step, extra, {name: {step: value} for name, value in read_metrics(metrics).items()})
        self._staging.write_arrays({name: as_array(name, values) for name, values in named("arrays", arrays).items()})
        return lambda after, timeline: self._stream.send(Position(step=after, timeline=timeline), self._staging, notes)

    def describe(self) -> Stored:
        return load(self._connection, self._session, None, Staging(), lambda stored: ())

    def read(self, step: int, timeline: str) -> dict[str, Array]:
        """Returns the arrays of the state that a handle is at, although other writers may have gone on."""
        current = self.describe().position
        if current.timeline != timeline:
            raise TimelineChanged(f"session {self._session!r} has been rewound or replaced; call refresh()")
        staging = Staging()
        stored = load(self._connection, self._session, Point(step=step), staging)
        # They are copied, since the staging is shared memory that a forked child could not read.
        arrays = {spec.name: frozen(staging.array(index).copy()) for index, spec in enumerate(stored.specs)}
        staging.release()
        return arrays

    def close(self) -> None:
        self._stream.close()
        self._staging.abandon()
