"""Harness state as bytes: MessagePack, with extensions that keep Python's types. Decoding runs no code."""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from optstate._arrays import Array, as_array, as_bytes, dtype_named
from optstate.errors import Damaged, InvalidArgument

_MAGIC = b"\x93optstate\x01"


def _split(array: Any) -> list[Any]:
    array = as_array("extra", array)
    return [array.dtype.name, list(array.shape), as_bytes(array).tobytes()]


def _join(parts: list[Any]) -> Array:
    dtype, shape, data = parts
    return np.frombuffer(data, dtype_named(dtype)).reshape(shape)


def _split_tensor(tensor: Any) -> list[Any]:
    from optstate.torch._tensors import to_array

    return _split(to_array(tensor))


def _join_tensor(parts: list[Any]) -> Any:
    if "torch" not in sys.modules:  # A reader without PyTorch gets an array.
        return _join(parts)
    from optstate.torch._tensors import as_tensor

    return as_tensor(_join(parts)).clone()


def _pairs(mapping: Any) -> list[Any]:
    return [list(pair) for pair in mapping.items()]


# The extensions: which values each takes, how it makes them plain, and the way back. The index is the
# extension's code in stored data, so add at the end.
_KINDS: list[tuple[Callable[[Any], bool], Callable[[Any], Any], Callable[[Any], Any]]] = [
    (lambda value: type(value) is tuple, list, tuple),
    (lambda value: type(value) is int, hex, lambda digits: int(digits, 16)),
    (lambda value: type(value) is np.ndarray, _split, _join),
    (lambda value: isinstance(value, np.number | np.bool_), _split, lambda parts: _join(parts)[()]),
    (lambda value: type(value) is set, list, set),
    (lambda value: type(value) is frozenset, list, frozenset),
    (lambda value: type(value) is Counter, _pairs, lambda pairs: Counter(dict(pairs))),
    (lambda value: type(value) is OrderedDict, _pairs, OrderedDict),
    (lambda value: type(value) is deque, lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    (
        lambda value: "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor),
        _split_tensor,
        _join_tensor,
    ),
]


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_extension, strict_types=True)
    return packed


def _pack_extension(value: Any) -> Any:
    for code, (takes, simplify, _) in enumerate(_KINDS):
        if takes(value):
            return msgpack.ExtType(code, _pack(simplify(value)))
    raise TypeError(
        f"it holds a {type(value).__qualname__}; use numbers, strings, bytes, lists, tuples, sets, dicts and arrays"
    )


def _unpack(data: bytes, depth: int = 0) -> Any:
    if depth > 32:  # Each level takes much of the C stack.
        raise ValueError("it is nested too deeply")
    return msgpack.unpackb(
        data, strict_map_key=False, ext_hook=lambda code, inner: _KINDS[code][2](_unpack(inner, depth + 1))
    )


def encode(value: Any, subject: str = "extra") -> bytes:
    """Plain bytes are stored as they are, so that clients in other languages can share them."""
    if value is None:
        return b""
    if type(value) is bytes and value and not value.startswith(_MAGIC):
        return value
    try:
        packed = _pack(value)
        _unpack(packed)  # What cannot be read back must fail now, not on resume.
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{subject} cannot be stored: {error}") from error
    return _MAGIC + packed


def decode(data: bytes) -> Any:
    if not data.startswith(_MAGIC):
        return data or None
    try:
        return _unpack(data[len(_MAGIC) :])
    except (TypeError, ValueError, IndexError) as error:
        raise Damaged(f"the session's harness state cannot be read: {error}") from error
