"""Flower's arrays, which are NumPy files in memory, read without a copy and written with one."""

from collections.abc import Mapping
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord
from flwr.common.constant import SType

from optstate._arrays import Array, as_bytes, fit
from optstate.errors import InvalidArgument, blame


@cache
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    file = BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()


def read_values(name: str, record: ArrayRecord, like: Array) -> Array:
    """Returns one array of a record, in the type and shape of the session's. It may be read-only."""
    array, header = record[name], _header(like.dtype, like.shape)
    if len(array.data) == len(header) + like.nbytes and array.data.startswith(header):
        return np.ndarray(like.shape, like.dtype, array.data, len(header))
    with blame(f"array {name!r}"):
        try:
            return fit(name, array.numpy(), like)
        except EOFError as error:
            raise ValueError(error) from error


def write_values(values: Array) -> FlowerArray:
    data = b"".join([_header(values.dtype, values.shape), as_bytes(values).data])
    return FlowerArray(dtype=str(values.dtype), shape=values.shape, stype=SType.NUMPY, data=data)


def check_names(record: ArrayRecord, names: Mapping[str, object]) -> None:
    for name in sorted(record.keys() ^ names.keys()):
        raise InvalidArgument(f"array {name!r} is " + ("missing" if name in names else "not one of the model's"))
