"""Between pytrees and tensors by name."""

from typing import Any

import jax
import numpy as np

from optstate.errors import InvalidArgument


def flatten(tree: Any, *, none_is_leaf: bool = False) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree, lambda leaf: none_is_leaf and leaf is None)
    leaves = {}
    for path, leaf in pairs:
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "parameters"
        if name in leaves:
            raise InvalidArgument(f"two leaves of the tree have the path {name!r}; rename one")
        leaves[name] = leaf
    return leaves, structure


def form_of(leaf: Any) -> Any:
    """Returns a function that gives an array a leaf's type, without keeping the leaf alive."""
    kind, dtype = type(leaf), getattr(leaf, "dtype", None)
    if isinstance(leaf, jax.Array):
        sharding = leaf.sharding if leaf.committed else None
        return lambda array: jax.device_put(array.astype(dtype, copy=False), sharding)
    if isinstance(leaf, np.ndarray):
        return lambda array: array.astype(dtype, copy=False)
    return lambda array: kind(array.item())
