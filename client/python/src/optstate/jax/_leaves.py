"""The leaves of a pytree as arrays and plain notes, and the way back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optstate._arrays import Array, as_bytes, dtype_named, is_storable, packed_bits
from optstate.errors import Unsupported


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def describe(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else type(leaf).__name__


def split(leaves: dict[str, Any]) -> tuple[dict[str, Array], dict[str, dict[str, Any]]]:
    """Returns the leaves' values on the host, and for each what else it takes to make it again."""
    values, notes = {}, {}
    for name, leaf in leaves.items():
        if not is_array(leaf):
            notes[name] = {"value": leaf}
            continue
        note: dict[str, Any] = {"kind": "scalar" if isinstance(leaf, np.generic) else "numpy"}
        if isinstance(leaf, jax.Array):
            if not leaf.is_fully_addressable:
                raise Unsupported(f"the leaf {name!r} is spread over several processes, which is not supported")
            if _is_key(leaf):
                note, leaf = {"kind": "key", "impl": str(jax.random.key_impl(leaf))}, jax.random.key_data(leaf)
            else:
                note = {"kind": "weak" if leaf.weak_type else "jax"}
            leaf.copy_to_host_async()
        values[name], notes[name] = leaf, note
    return {name: _storable(name, np.asarray(leaf), notes[name]) for name, leaf in values.items()}, notes


def _storable(name: str, array: Array, note: dict[str, Any]) -> Array:
    if is_storable(array.dtype) and not packed_bits(array.dtype):
        return array
    if array.dtype.kind not in "cV" or array.dtype.names:
        raise Unsupported(f"the leaf {name!r} holds {array.dtype}, which cannot be stored; use numbers")
    note["form"] = array.dtype.name, array.shape  # Such as complex128 and int4, which safetensors lacks.
    return as_bytes(array)


def join(note: dict[str, Any], array: Array | None, like: Any) -> Any:
    """Returns a leaf in memory of its own, on the devices of `like`."""
    if array is None:
        return note["value"]
    if "form" in note:
        dtype, shape = note["form"]
        array = array.view(dtype_named(dtype)).reshape(shape)
    array, kind = array.copy(), note["kind"]
    if kind in ("numpy", "scalar"):
        return array if kind == "numpy" else array[()]
    leaf: Any = array
    if kind == "key":
        leaf = jax.random.wrap_key_data(jnp.asarray(array), impl=note["impl"])
    elif kind == "weak":  # A weak type changes the types of results, and so their bits.
        leaf = jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)
    return jax.device_put(leaf, like.sharding if isinstance(like, jax.Array) and like.committed else None)
