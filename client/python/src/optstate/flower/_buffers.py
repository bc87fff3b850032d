"""Which arrays of a Flower model are statistics and counters. Flower itself does not tell them from weights."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from optstate._arrays import Array
from optstate.errors import InvalidArgument

Patterns: TypeAlias = str | Iterable[str | int] | None

# The names in PyTorch, Keras and Flax.
_VARIANCES = ("*running_var*", "*moving_variance*", "*batch_stats*var")
_STATISTICS = ("*running_mean*", "*moving_mean*", "*batch_stats*", *_VARIANCES)


def choose_buffers(arrays: Mapping[str, Array], patterns: Patterns) -> set[str]:
    """Returns the arrays that match the patterns, or by default the running statistics, and all integer ones."""
    chosen = {name for name, array in arrays.items() if array.dtype.kind in "iub"}
    if patterns is None:
        return chosen.union(_matching(arrays, _STATISTICS), *_unnamed_batch_norms(arrays))
    for pattern in map(str, [patterns] if isinstance(patterns, str) else patterns):
        matches = {name for name in arrays if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InvalidArgument(f"buffers has {pattern!r}, which matches none of the arrays ({list(arrays)[:5]}...)")
        chosen |= matches
    return chosen


def find_variances(arrays: Mapping[str, Array]) -> set[str]:
    """Returns the running statistics that cannot be negative."""
    return _matching(arrays, _VARIANCES) | {variance for _, variance, _ in _unnamed_batch_norms(arrays)}


def _matching(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}


def _unnamed_batch_norms(arrays: Mapping[str, Array]) -> list[tuple[str, str, str]]:
    """In a record made from a list, PyTorch's BatchNorm shows as two vectors of one length before a counter."""
    found = []
    names = [name for name in arrays if name.isdecimal()]
    for triple in zip(names, names[1:], names[2:], strict=False):
        mean, variance, counter = (arrays[name] for name in triple)
        if counter.dtype.kind == "i" and counter.ndim == 0 and mean.ndim == 1 and mean.shape == variance.shape:
            found.append(triple)
    return found
