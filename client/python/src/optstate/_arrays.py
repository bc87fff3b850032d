"""Element types, and the checks that only the client can make: the wire carries neither shapes nor casts."""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optstate.errors import InvalidArgument, Unsupported, blame
from optstate.v1 import state_pb2

Array: TypeAlias = NDArray[Any]

_CODES = {name.removeprefix("D_TYPE_").lower(): code for name, code in state_pb2.DType.items() if code}
_NAMES = {code: name for name, code in _CODES.items()}
HALF = ("bfloat16", "float16")
_PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or "_" in name:
        import_module("ml_dtypes")  # It teaches NumPy the name.
    return np.dtype(name)


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _NAMES:
        raise Unsupported(f"the server has a tensor of type number {code}, which this client predates; upgrade it")
    return dtype_named(_NAMES[code])


def code_of(dtype: np.dtype[Any]) -> state_pb2.DType:
    return _CODES[dtype.name]  # type: ignore[return-value]


def is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _CODES


def as_array(name: str, values: ArrayLike) -> Array:
    """Returns values as an array of a type that the wire carries."""
    with blame(f"tensor {name!r}"):
        if hasattr(values, "mask") and np.ma.is_masked(values):
            raise ValueError("it has masked elements; fill them first")
        try:
            array = np.asarray(values)
        except RuntimeError as error:  # A PyTorch tensor that requires grad.
            raise ValueError(error) from error
    if not is_storable(array.dtype):
        raise InvalidArgument(f"tensor {name!r} holds {array.dtype}, not real numbers of a supported type")
    return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array


def as_parameters(name: str, values: ArrayLike) -> Array:
    """Returns a new tensor's values in the type of its state."""
    array = as_array(name, values)
    if array.dtype.name in HALF:
        return array.astype(np.float32)
    if not hasattr(values, "dtype"):  # Python's numbers, where 4 means 4.0.
        return array.astype(np.float64)
    return array


def fit(name: str, values: ArrayLike, like: Array) -> Array:
    """Returns values in the type of a tensor whose shape they must have."""
    array = values if type(values) is np.ndarray and values.dtype == like.dtype else as_array(name, values)
    if array.shape != like.shape:
        raise InvalidArgument(f"tensor {name!r} has shape {like.shape}, but the values have shape {array.shape}")
    if array.dtype == like.dtype:
        return array
    if array.dtype.kind == "c":
        raise InvalidArgument(f"tensor {name!r} holds {like.dtype}, but the values are {array.dtype}, not real numbers")
    with np.errstate(over="ignore", invalid="ignore"):  # The server refuses what overflows.
        cast = array.astype(like.dtype)
    if like.dtype.kind in "iub" and not np.array_equal(cast, array):
        raise InvalidArgument(f"tensor {name!r} holds {like.dtype}, and the values do not fit that type")
    return cast


def flatten(array: Array) -> Array:
    """Returns an array's elements in row-major order, without a copy if it is contiguous."""
    if array.flags.c_contiguous or array.ndim < 3 or array.dtype != np.float32:
        return array.ravel()
    # ravel() would loop over the last axis, which under channels_last is short. This loops in the source's order.
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    flat = np.empty(array.shape, array.dtype)
    np.positive(array.view(np.uint32).transpose(order), out=flat.view(np.uint32).transpose(order), order="C")
    return flat.ravel()


def as_bytes(array: Array) -> Array:
    """Returns an array's bytes in row-major order, without a copy if it is contiguous."""
    return array.ravel().view(np.uint8)


def packed_bits(dtype: np.dtype[Any]) -> int:
    """Returns the width of a type that NumPy keeps one number to a byte, and the wire packs. 0 for any other."""
    return _PACKED_BITS.get(dtype.name, 0) if dtype.kind == "V" else 0


def pack(array: Array) -> Array:
    """Returns the bytes of numbers that are narrower than one, with the first number in the lowest bits."""
    bits = np.unpackbits(as_bytes(array)[:, None], axis=1, count=packed_bits(array.dtype), bitorder="little")
    return np.packbits(bits, bitorder="little")


def unpack(data: Array, like: Array) -> Array:
    bits = np.unpackbits(data, bitorder="little").reshape(like.size, packed_bits(like.dtype))
    return np.packbits(bits, axis=1, bitorder="little").view(like.dtype).reshape(like.shape)


def frozen(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view
