"""Frames tensor bytes as standard protobuf by hand, which saves two copies each way."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optstate._arrays import Array, code_of, dtype_of, flatten, frozen, pack, packed_bits, unpack
from optstate._blocks import BLOCK, BLOCK_BYTES, decode
from optstate._half import narrow, widen
from optstate.v1 import state_pb2, step_pb2

MESSAGE_BYTES = (512 << 10) - (1 << 10)  # With its framing, a message fits one of the server's 512 KiB buffers.
BLOCK_MESSAGE_BYTES = 64 << 10  # Blocks are for slow links, where the answer follows a message behind.
_CHUNK_OVERHEAD = 160  # Framing and padding. It also keeps a message within the server's limit on chunks.
_SMALLEST_SPARE = 16 << 10
_PARSED_BYTES = 64 << 10
_NO_REGION = memoryview(b"")
_ALIGNMENT = 64  # Elements. Whole cache lines keep the server's kernels aligned.

# Keys on the wire: a field's number, then its wire type in three bits.
STEP_CHUNKS, STATE_CHUNKS, STATE = b"\x12", b"\x2a", b"\x12"
_MORE = step_pb2.StepRequest(more=True).SerializeToString()
_REPLY_CHUNKS, _DOWNLOAD_STATE, EXPORT_DATA, _IMPORT_DATA = b"\x0a", b"\x0a", b"\x0a", b"\x12"
_TENSOR, _SLOT, _OFFSET, _DATA, _ENCODING = 0x0A, 0x10, 0x18, 0x22, 0x30
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type. Proto3 has no others.


class Run(NamedTuple):
    """One slot of one tensor, on its way to the server."""

    tensor: str
    slot: int
    values: Array
    narrow_to: np.dtype[Any] | None = None
    encoding: int = 0
    """Set if `values` are encoded already, as the data of Blocks."""


_Piece = tuple[tuple[str, int, int, int], Array]
"""A chunk's tensor, slot, offset and encoding, and its bytes."""


@lru_cache(maxsize=1 << 12)
def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(maxsize=1 << 14)
def _chunk_head(key: bytes, label: tuple[str, Any, int, Any], size: int, shared_at: int | None = None) -> bytes:
    """Returns all of a chunk but its `size` bytes of data, which follow it or lie in shared memory."""
    tensor, slot, offset, encoding = label
    shared = None if shared_at is None else state_pb2.Extent(offset=shared_at, length=size)
    fields = state_pb2.Chunk(
        tensor=tensor, slot=slot, offset=offset, encoding=encoding, shared=shared
    ).SerializeToString()
    if shared is not None:
        return key + _varint(len(fields)) + fields
    fields += bytes([_DATA]) + _varint(size)
    return key + _varint(len(fields) + size) + fields


def cut(runs: Iterable[Run], capacity: int, used: int) -> Iterator[tuple[list[_Piece], bool]]:
    """Cuts runs into messages, of which the first starts `used` bytes full. Yields each, and whether more follow."""
    pieces: list[_Piece] = []
    for tensor, slot, values, narrow_to, encoding in runs:
        if encoding:
            rows = BLOCK_MESSAGE_BYTES // BLOCK_BYTES[encoding]
            for first in range(0, len(values), rows):
                data = values[first : first + rows].ravel()
                if used + data.size > BLOCK_MESSAGE_BYTES and (pieces or used > capacity // 2):
                    yield pieces, True
                    pieces, used = [], 0
                pieces.append(((tensor, slot, first * BLOCK, encoding), data))
                used += data.size + len(tensor) + _CHUNK_OVERHEAD
            continue
        flat, offset = pack(values) if packed_bits(values.dtype) else flatten(values), 0
        while True:
            room = min(capacity - used, MESSAGE_BYTES) // flat.itemsize // _ALIGNMENT * _ALIGNMENT
            if room <= 0:
                yield pieces, True
                pieces, used = [], 0
                continue
            part, encoding = flat[offset : offset + room], 0
            if narrow_to is not None and (part := narrow(part, narrow_to)).dtype == narrow_to:
                encoding = code_of(narrow_to)
            pieces.append(((tensor, slot, offset, encoding), part.view(np.uint8)))
            used += part.size * flat.itemsize + len(tensor) + _CHUNK_OVERHEAD
            offset += part.size
            if offset == flat.size:
                break
    yield pieces, False


def _frame(key: bytes, pieces: list[_Piece]) -> list[Any]:
    return [part for label, data in pieces for part in (_chunk_head(key, label, data.size), data)]


def step_messages(header: bytes, runs: Iterable[Run]) -> Iterator[bytes]:
    """Yields a step's StepRequests. `header` is one that holds only its header."""
    for pieces, more in cut(runs, MESSAGE_BYTES, len(header)):
        yield b"".join([header, *_frame(STEP_CHUNKS, pieces), _MORE if more else b""])
        header = b""


def shared_step_message(pieces: list[_Piece], more: bool, region: memoryview, start: int) -> bytes:
    """Copies chunks into shared memory from `start` on, and returns a StepRequest that points to them."""
    heads = []
    for label, data in pieces:
        region[start : start + data.size] = data.data
        heads.append(_chunk_head(STEP_CHUNKS, label, data.size, start))
        start += data.size + -data.size % _ALIGNMENT
    return b"".join(heads) + (_MORE if more else b"")


def state_messages(first: bytes, runs: Iterable[Run]) -> Iterator[bytes]:
    """Yields CreateSessionRequests or UploadStateRequests. `first` is one that lacks only the chunks."""
    for pieces, _ in cut(runs, MESSAGE_BYTES, len(first)):
        parts = _frame(STATE_CHUNKS, pieces)
        yield b"".join([first, STATE, _varint(sum(map(len, parts))), *parts])
        first = b""


def bytes_field(key: bytes, data: bytes) -> bytes:
    """Returns a message that holds only one field of bytes."""
    return b"".join([key, _varint(len(data)), data])


def import_message(data: bytes) -> bytes:
    """Returns an ImportRequest that holds only data."""
    return bytes_field(_IMPORT_DATA, data)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1


def _read_field(data: memoryview, at: int) -> tuple[int, int | memoryview, int]:
    """Returns a field's key, its value as a number or as bytes, and where it ends."""
    key, at = _read_varint(data, at)
    wire_type = key & 7
    if wire_type == _VARINT:
        return key, *_read_varint(data, at)
    if wire_type == _DELIMITED:
        size, at = _read_varint(data, at)
    else:
        size = _FIXED_SIZES[wire_type]
    return key, data[at : at + size], at + size


def split(message: bytes | memoryview, key: bytes) -> tuple[list[memoryview], bytes]:
    """Returns the values of one length-delimited field without copying them, and the rest of the message."""
    view = memoryview(message)
    values: list[Any] = []
    rest, start = [], 0
    while start < len(view):
        found, value, end = _read_field(view, start)
        if found == key[0]:
            values.append(value)
        else:
            rest.append(view[start:end])
        start = end
    return values, b"".join(rest)


class Spares:
    """Memory for replies. Fresh pages cost more than the copy into them, so memory is used again, but only
    once no array of the caller's refers to it."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, str], list[Array]] = {}
        unused = [np.empty(0)]
        self._references_if_unused = sys.getrefcount(unused[0])

    def take(self, key: tuple[int, str], like: Array) -> Array:
        if like.nbytes < _SMALLEST_SPARE:
            return np.empty(like.shape, like.dtype)
        kept = self._kept.setdefault(key, [])
        kept.reverse()  # Two arrays take turns.
        # Every view, however derived, refers to the array that owns its memory.
        if not (
            kept
            and sys.getrefcount(kept[0]) == self._references_if_unused
            and (kept[0].shape, kept[0].dtype) == (like.shape, like.dtype)
        ):
            kept[:] = np.empty(like.shape, like.dtype), *kept[-1:]
        return kept[0]


class Assembler:
    """Gathers the chunks of one answer into arrays shaped like those in `tensors`."""

    def __init__(self, tensors: Mapping[str, Array], spares: Spares | None = None) -> None:
        self._tensors = tensors
        self._spares = spares or Spares()
        self._arrays: dict[tuple[int, str], Array] = {}
        self._packed: set[str] = set()

    def add(self, tensor: str, slot: int, offset: int, encoding: int, data: bytes | memoryview) -> None:
        key = (slot or state_pb2.SLOT_PARAMETERS, tensor)
        array = self._arrays.get(key)
        if array is None:
            if tensor not in self._tensors:  # Another writer added it, which the commit will show.
                return
            like = self._tensors[tensor]
            if bits := packed_bits(like.dtype):
                self._packed.add(tensor)
                like = np.empty(like.size * bits // 8, np.uint8)
            array = self._arrays[key] = self._spares.take(key, like)
        if encoding in BLOCK_BYTES:  # A difference from what this client holds.
            values = decode(encoding, np.frombuffer(data, np.uint8))[: array.size - offset]
            place = slice(offset, offset + values.size)
            np.add(self._tensors[tensor].ravel()[place], values, out=array.ravel()[place])
        elif encoding:
            values = np.frombuffer(data, dtype_of(encoding))
            widen(array.ravel()[offset : offset + values.size], values)
        else:
            values = np.frombuffer(data, array.dtype)
            array.ravel()[offset : offset + values.size] = values

    def discard(self) -> None:
        """Forgets the chunks so far."""
        self._arrays.clear()

    def add_reply(self, message: bytes) -> step_pb2.StepResponse | None:
        """Takes the chunks of a StepResponse, and returns the rest of it, if there is any."""
        if len(message) < _PARSED_BYTES:
            return self.add_parsed_reply(message, _NO_REGION)
        rest = self._add_chunks(message, _REPLY_CHUNKS)
        return step_pb2.StepResponse.FromString(rest) if rest else None

    def add_download(self, message: bytes) -> state_pb2.State:
        """Takes the chunks of a DownloadStateResponse, and returns the rest of its state."""
        states, _ = split(message, _DOWNLOAD_STATE)
        return state_pb2.State.FromString(b"".join(self._add_chunks(state, STATE_CHUNKS) for state in states))

    def _add_chunks(self, message: bytes | memoryview, key: bytes) -> bytes:
        chunks, rest = split(message, key)
        for chunk in chunks:
            fields: dict[int, Any] = {}
            at, end, get = 0, len(chunk), fields.get
            while at < end:
                field, value, at = _read_field(chunk, at)
                fields[field] = value
            self.add(str(fields[_TENSOR], "utf-8"), get(_SLOT, 0), get(_OFFSET, 0), get(_ENCODING, 0), get(_DATA, b""))
        return rest

    def add_parsed_reply(self, message: bytes, region: memoryview) -> step_pb2.StepResponse:
        """Takes the chunks of a StepResponse that is cheap to copy: it is small, or its values lie in shared memory."""
        reply = step_pb2.StepResponse.FromString(message)
        for chunk in reply.chunks:
            extent = chunk.shared
            start, length = extent.offset, extent.length
            data = region[start : start + length] if length else chunk.data
            self.add(chunk.tensor, chunk.slot, chunk.offset, chunk.encoding, data)
        return reply

    def slot(self, slot: int) -> dict[str, Array]:
        """Returns the read-only arrays that arrived for a slot."""
        arrays = {name: frozen(array) for (found, name), array in self._arrays.items() if found == slot}
        for name in self._packed.intersection(arrays):
            arrays[name] = frozen(unpack(arrays[name], self._tensors[name]))
        return arrays
