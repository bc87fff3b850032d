"""Frames tensor bytes as standard protobuf by hand, which saves two copies each way."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optstate._arrays import Array, code_of, dtype_of
from optstate.v1 import state_pb2, step_pb2

MESSAGE_BYTES = (512 << 10) - (1 << 10)  # With its framing, a message fits one of the server's 512 KiB buffers.
_CHUNK_OVERHEAD = 32
_ALIGNMENT = 64  # Elements. Whole cache lines keep the server's kernels aligned.

# Keys on the wire: a field's number, then its wire type in three bits.
STEP_CHUNKS, STATE_CHUNKS, STATE = b"\x12", b"\x2a", b"\x12"
_MORE = step_pb2.StepRequest(more=True).SerializeToString()
_REPLY_CHUNKS, _TENSOR, _SLOT, _OFFSET, _DATA, _ENCODING = 0x0A, 0x0A, 0x10, 0x18, 0x22, 0x30


class Run(NamedTuple):
    """One slot of one tensor, on its way to the server."""

    tensor: str
    slot: int
    values: Array
    narrow_to: np.dtype[Any] | None = None


@lru_cache(maxsize=1 << 12)
def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(maxsize=1 << 14)
def _chunk_head(key: bytes, tensor: str, slot: Any, offset: int, encoding: Any, size: int) -> bytes:
    """Returns all of a chunk that comes before its `size` bytes of data."""
    fields = state_pb2.Chunk(tensor=tensor, slot=slot, offset=offset, encoding=encoding).SerializeToString()
    fields += bytes([_DATA]) + _varint(size)
    return key + _varint(len(fields) + size) + fields


def _narrow(values: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds to half precision, unless that would overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        half = values.astype(dtype)
    infinity = np.array(np.inf, dtype).view(np.uint16)
    return half if (half.view(np.uint16) & 0x7FFF).max(initial=0) < infinity else values


def _pack(key: bytes, runs: Iterable[Run], used: int) -> Iterator[tuple[list[Any], bool]]:
    """Cuts runs into messages. Yields each one's pieces, and whether more follow."""
    pieces: list[Any] = []
    for tensor, slot, values, narrow_to in runs:
        flat, offset = values.ravel(), 0
        while True:
            room = (MESSAGE_BYTES - used) // flat.itemsize // _ALIGNMENT * _ALIGNMENT
            if room <= 0:
                yield pieces, True
                pieces, used = [], 0
                continue
            part, encoding = flat[offset : offset + room], 0
            if narrow_to is not None and (part := _narrow(part, narrow_to)).dtype == narrow_to:
                encoding = code_of(narrow_to)
            pieces += _chunk_head(key, tensor, slot, offset, encoding, part.nbytes), part.view(np.uint8)
            used += part.nbytes + len(tensor) + _CHUNK_OVERHEAD
            offset += part.size
            if offset == flat.size:
                break
    yield pieces, False


def step_messages(header: bytes, runs: Iterable[Run]) -> Iterator[bytes]:
    """Yields a step's StepRequests. `header` is one that holds only its header."""
    for pieces, more in _pack(STEP_CHUNKS, runs, len(header)):
        yield b"".join([header, *pieces, _MORE if more else b""])
        header = b""


def state_messages(first: bytes, runs: Iterable[Run]) -> Iterator[bytes]:
    """Yields CreateSessionRequests or UploadStateRequests. `first` is one that lacks only the chunks."""
    for pieces, _ in _pack(STATE_CHUNKS, runs, len(first)):
        yield b"".join([first, STATE, _varint(sum(map(len, pieces))), *pieces])
        first = b""


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1


class Spares:
    """Memory for replies. Fresh pages cost more than the copy into them, so memory is used again, but only
    once no array of the caller's refers to it."""

    _SMALLEST = 16 << 10

    def __init__(self) -> None:
        self._kept: dict[tuple[int, str], list[Array]] = {}
        self._unused = self._references([np.empty(0)], 0)

    @staticmethod
    def _references(arrays: list[Array], index: int) -> int:
        return sys.getrefcount(arrays[index])  # Every view, however derived, refers to the array that owns it.

    def take(self, key: tuple[int, str], size: int) -> Array:
        if size < self._SMALLEST:
            return np.empty(size, np.uint8)
        kept = self._kept.setdefault(key, [])
        for index in range(len(kept)):
            if self._references(kept, index) == self._unused and kept[index].size == size:
                return kept[index]
        kept[:] = *kept[-1:], np.empty(size, np.uint8)
        return kept[-1]


class Assembler:
    """Gathers the chunks of one answer into arrays shaped like those in `tensors`."""

    def __init__(self, tensors: Mapping[str, Array], spares: Spares | None = None) -> None:
        self._tensors = tensors
        self._spares = spares or Spares()
        self._memory: dict[tuple[int, str], Array] = {}

    def add(self, tensor: str, slot: int, offset: int, encoding: int, data: bytes | memoryview) -> None:
        like = self._tensors.get(tensor)
        if like is None:  # Another writer added it, which the commit will show.
            return
        key = (slot or state_pb2.SLOT_PARAMETERS, tensor)
        memory = self._memory.get(key)
        if memory is None:
            memory = self._memory[key] = self._spares.take(key, like.nbytes)
        if encoding:
            values = np.frombuffer(data, dtype_of(encoding))
            memory.view(like.dtype)[offset : offset + values.size] = values
        else:
            start = offset * like.itemsize
            memory[start : start + len(data)] = np.frombuffer(data, np.uint8)

    def add_reply(self, message: bytes) -> step_pb2.StepResponse | None:
        """Takes the chunks of a StepResponse, and returns the rest of it, if there is any."""
        view, at, rest = memoryview(message), 0, b""
        while at < len(message):
            start = at
            key, at = _read_varint(message, at)
            value, at = _read_varint(message, at)
            end = at + value if key & 7 == 2 else at
            if key != _REPLY_CHUNKS:
                rest += message[start:end]
            else:
                fields: dict[int, Any] = {}
                while at < end:
                    key = message[at]
                    value, at = _read_varint(message, at + 1)
                    if key & 7 == 2:
                        fields[key] = view[at : at + value]
                        at += value
                    else:
                        fields[key] = value
                get = fields.get
                self.add(
                    str(fields[_TENSOR], "utf-8"), get(_SLOT, 0), get(_OFFSET, 0), get(_ENCODING, 0), get(_DATA, b"")
                )
            at = end
        return step_pb2.StepResponse.FromString(rest) if rest else None

    def slot(self, slot: int) -> dict[str, Array]:
        """Returns the read-only arrays that arrived for a slot."""
        arrays = {}
        for (found, name), memory in self._memory.items():
            if found == slot:
                like = self._tensors[name]
                array = arrays[name] = np.ndarray(like.shape, like.dtype, memory)
                array.setflags(write=False)
        return arrays
