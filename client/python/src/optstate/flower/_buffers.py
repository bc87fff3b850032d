"""Which arrays of a Flower model are statistics and counters. Flower itself does not tell them from weights."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

from optstate._arrays import Array
from optstate.errors import InvalidArgument

Patterns: TypeAlias = str | Iterable[str | int] | None

# The names in PyTorch, Keras and Flax.
_STATISTICS = ("*running_mean*", "*running_var*", "*moving_mean*", "*moving_variance*", "*batch_stats*")


def choose_buffers(arrays: Mapping[str, Array], patterns: Patterns) -> set[str]:
    """Returns the arrays that match the patterns, or by default the running statistics, and all integer ones."""
    chosen = {name for name, array in arrays.items() if array.dtype.kind in "iub"}
    if patterns is None:
        named = {name for name in arrays for pattern in _STATISTICS if fnmatchcase(name, pattern)}
        return chosen | named | _unnamed_statistics(arrays)
    for pattern in map(str, [patterns] if isinstance(patterns, str) else patterns):
        matches = {name for name in arrays if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InvalidArgument(f"buffers has {pattern!r}, which matches none of the arrays ({list(arrays)[:5]}...)")
        chosen |= matches
    return chosen


def _unnamed_statistics(arrays: Mapping[str, Array]) -> set[str]:
    """In a record made from a list, PyTorch's BatchNorm shows as two vectors of one length before a counter."""
    found: set[str] = set()
    names = [name for name in arrays if name.isdecimal()]
    for triple in zip(names, names[1:], names[2:], strict=False):
        mean, variance, counter = (arrays[name] for name in triple)
        if counter.dtype.kind == "i" and counter.ndim == 0 and mean.ndim == 1 and mean.shape == variance.shape:
            found.update(triple)
    return found
