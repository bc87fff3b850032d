"""The Save and Load streams, which move a state between the staging and a server."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import xxhash

from optstate._connection import Connection, Writer
from optstate._duplex import Duplex
from optstate._saves.region import Region
from optstate._saves.staging import Place, Spec, Staging
from optstate._wire import MESSAGE_BYTES, bytes_field, split
from optstate.errors import Error, OutcomeUnknown, blame
from optstate.v1 import save_pb2, session_pb2, state_pb2

_TENSORS_PER_MESSAGE = 500  # With the longest names, these fit in a message.
_VALUES_PER_MESSAGE = 20_000
_READ_BYTES = 32 << 20
_CHECKSUM_BYTES = 4 << 20
_SAVE_DATA = _LOAD_DATA = b"\x2a"

Series = dict[int, float]
"""A metric's values by step, in ascending order."""


@dataclass
class Notes:
    """All of a save but its tensors."""

    step: int
    extra: bytes = b""
    metrics: Mapping[str, Series] = field(default_factory=dict)
    checkpoints: Mapping[str, bool] = field(default_factory=dict)
    """The names to give the state, and whether each may replace an older checkpoint."""


@lru_cache(maxsize=1 << 14)
def _listing(spec: Spec, offset: int, unchanged: bool, checksums: bytes = b"") -> bytes:
    """Returns a SaveRequest that lists one tensor. Messages that are joined are merged."""
    tensor = save_pb2.SavedTensor(
        name=spec.name, dtype=spec.dtype, shape=spec.shape, offset=offset, unchanged=unchanged, checksums=checksums
    )
    if spec.place:
        tensor.shape[:] = spec.place.whole
        tensor.shard.CopyFrom(_box(spec.place))
    return save_pb2.SaveRequest(tensors=[tensor]).SerializeToString()


def _box(place: Place) -> save_pb2.Box:
    return save_pb2.Box(offsets=place.offsets, sizes=place.sizes)


def _batches(count: int) -> list[range]:
    return [range(at, min(at + _TENSORS_PER_MESSAGE, count)) for at in range(0, count, _TENSORS_PER_MESSAGE)]


def _ending(notes: Notes, contributions: Sequence[str]) -> Iterator[bytes]:
    for name, series in notes.metrics.items():
        steps, values = list(series), list(series.values())
        for at in range(0, len(steps), _VALUES_PER_MESSAGE):
            part = slice(at, at + _VALUES_PER_MESSAGE)
            metric = save_pb2.MetricSeries(name=name, steps=steps[part], values=values[part])
            yield save_pb2.SaveRequest(metrics=[metric]).SerializeToString()
    checkpoints = [save_pb2.NewCheckpoint(name=name, replace=replace) for name, replace in notes.checkpoints.items()]
    commit = save_pb2.SaveCommit(extra=notes.extra, checkpoints=checkpoints, contributions=contributions)
    yield save_pb2.SaveRequest(commit=commit).SerializeToString()


def _merged(messages: Iterable[Any]) -> Iterator[bytes]:
    """Joins neighbours while they fit in one message."""
    parts: list[Any] = []
    size = 0
    for message in messages:
        if parts and size + len(message) > MESSAGE_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
        parts.append(message)
        size += len(message)
    if parts:
        yield b"".join(parts)


class SaveStream:
    """Stays open between saves, and so does the server's view of the staging."""

    def __init__(self, connection: Connection, session: str, writer: Writer, route: str | None = None) -> None:
        """`route` says which node to go to, if not the session's."""
        self._connection = connection
        self._session = session
        self._route = route or session
        self._writer = writer
        self._call: Duplex | None = None
        self._offered: weakref.ref[Region] | None = None
        self._is_shared = False

    def send(self, after: session_pb2.Position, staging: Staging, notes: Notes) -> session_pb2.Position:
        """Sends a save, again if need be, until it is committed or refused. Returns the position that it led to."""
        header = save_pb2.SaveHeader(
            session=self._session, after=after, step=notes.step, id=self._writer.next_id(), previous=staging.previous
        )
        saved = self.exchange(header, staging, notes).saved
        staging.settle(saved.content)
        return saved.position

    def exchange(
        self, header: save_pb2.SaveHeader, staging: Staging, notes: Notes, contributions: Sequence[str] = ()
    ) -> save_pb2.SaveResponse:
        with blame("the name of a tensor, metric or checkpoint"):
            ending = list(_ending(notes, contributions))
            listings = list(map(_listing, staging.specs, staging.offsets, staging.unchanged))

        def attempt() -> save_pb2.SaveResponse:
            try:
                call = self._call = self._call or Duplex(self._connection, "Save", self._route)
                header.shared = self._share(call, staging)
                first = save_pb2.SaveRequest(header=header).SerializeToString()
                if header.shared:
                    call.send(list(_merged([first, *listings, *ending])))
                else:
                    call.send([first])
                    for batch in _batches(len(staging.specs)):
                        _send_wanted(call, staging, batch)
                    call.send(_merged(ending))
                return save_pb2.SaveResponse.FromString(call.receive())
            except BaseException:
                self.close()
                raise

        try:
            return self._connection.retry(attempt, self._route, mutates=not header.contribute)
        except BaseException as error:
            if isinstance(error, OutcomeUnknown) or not isinstance(error, Error):
                staging.abandon()  # The save may yet commit, and must not take in the values of the next.
            raise

    def close(self) -> None:
        call, self._call, self._offered = self._call, None, None
        if call:
            call.close()

    def _share(self, call: Duplex, staging: Staging) -> bool:
        if not call.same_host or not staging.region:
            return False
        if not self._offered or self._offered() is not staging.region:
            call.send([save_pb2.SaveRequest(share=True).SerializeToString()])
            self._is_shared = staging.region.hand_over(save_pb2.SaveResponse.FromString(call.receive()).socket.name)
            self._offered = weakref.ref(staging.region)
        return self._is_shared


def _send_wanted(call: Duplex, staging: Staging, batch: range) -> None:
    """Lists some tensors, and sends the values of those that the server does not have."""
    listings = []
    for index in batch:
        data = staging.bytes_of(index).data
        starts = range(0, 0 if staging.unchanged[index] else len(data), _CHECKSUM_BYTES)
        checksums = b"".join(xxhash.xxh3_128_digest(data[at : at + _CHECKSUM_BYTES]) for at in starts)
        listings.append(_listing.__wrapped__(staging.specs[index], 0, staging.unchanged[index], checksums))
    call.send([b"".join(listings) + save_pb2.SaveRequest(ask=True).SerializeToString()])
    wanted = [
        staging.bytes_of(batch[at]).data for at in save_pb2.SaveResponse.FromString(call.receive()).wanted.tensors
    ]
    pieces = (data[at : at + MESSAGE_BYTES] for data in wanted for at in range(0, len(data), MESSAGE_BYTES))
    call.send(bytes_field(_SAVE_DATA, data) for data in _merged(pieces))


@dataclass
class Stored:
    """A saved state without its values."""

    position: session_pb2.Position
    content: str
    head: state_pb2.State
    specs: list[Spec]


def load(
    connection: Connection,
    session: str,
    at: session_pb2.Point | None,
    staging: Staging,
    choose: Callable[[Stored], Sequence[Spec]] = lambda stored: stored.specs,
    on_arrival: Callable[[range], object] = lambda indexes: None,
    *,
    ticket: str = "",
    route: str | None = None,
) -> Stored:
    """Reads the tensors that `choose` returns into the staging. After a failure both callbacks are called anew."""

    def attempt() -> Stored:
        call = Duplex(connection, "Load", route or session)
        try:
            call.send([save_pb2.LoadRequest(session=session, at=at, ticket=ticket).SerializeToString()])
            stored = _read_description(call)
            if specs := choose(stored):
                _read_values(call, staging, specs, on_arrival)
                staging.settle(stored.content)
            return stored
        except BaseException:
            staging.abandon()
            raise
        finally:
            call.close()

    return connection.retry(attempt, route or session, mutates=False)


def _read_description(call: Duplex) -> Stored:
    whole = save_pb2.LoadResponse()
    while not whole.HasField("position"):
        whole.MergeFromString(call.receive())
    specs = [Spec.of(tensor.name, tensor.dtype, tensor.shape) for tensor in whole.state.tensors]
    return Stored(whole.position, whole.content, whole.state, specs)


def _read(spec: Spec, offset: int) -> save_pb2.Read:
    return save_pb2.Read(tensor=spec.name, offset=offset, box=_box(spec.place) if spec.place else None)


def _read_batches(staging: Staging) -> Iterator[range]:
    start = 0
    for index, offset in enumerate(staging.offsets):
        if index - start == _TENSORS_PER_MESSAGE or offset - staging.offsets[start] >= _READ_BYTES:
            yield range(start, index)
            start = index
    yield range(start, len(staging.offsets))


def _read_values(call: Duplex, staging: Staging, specs: Sequence[Spec], on_arrival: Callable[[range], object]) -> None:
    region, shared = staging.arrange(specs, populate=False), False
    if call.same_host:
        call.send([save_pb2.LoadRequest(share=True).SerializeToString()])
        shared = region.hand_over(save_pb2.LoadResponse.FromString(call.receive()).socket.name)
    batches = list(_read_batches(staging))
    for batch in batches:  # The server reads each while the memory for the next is made ready.
        staging.populate(staging.offsets[batch[-1]] + specs[batch[-1]].size)
        reads = [_read(specs[index], staging.offsets[index]) for index in batch]
        call.send([save_pb2.LoadRequest(reads=reads, shared=shared).SerializeToString()])
    unfilled = (staging.bytes_of(index).data for index in range(len(specs)))
    room = memoryview(b"")
    for batch in batches:
        done = 0
        while done < len(batch):
            values, rest = split(call.receive(), _LOAD_DATA)
            for data in values:
                while data:
                    room = room or next(unfilled)
                    size = min(len(room), len(data))
                    room[:size] = data[:size]
                    room, data = room[size:], data[size:]
            arrived = save_pb2.LoadResponse.FromString(rest).done
            if arrived > done:
                on_arrival(batch[done:arrived])
                done = arrived
