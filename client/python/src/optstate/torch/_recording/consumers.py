"""The built-in iterators that a script wraps around a loop. They count what they are given, and a resumed loop
gives only the rest, so `enumerate` would call the hundredth batch the first."""

import ctypes
import gc
import sys
from collections.abc import Container, Iterator
from itertools import compress, islice
from types import FrameType, GeneratorType
from typing import Any

from optstate.errors import ResumeMismatch

_COUNTING = frozenset({enumerate, islice, zip})
_PASSING_ON = ("optstate", "tqdm", "rich", "fastprogress", "alive_progress", "click")
"""The packages whose generators yield once for each item that they take."""
_REMEDIES = {
    "islice": "leave the loop with `break` instead, as in `if run.batch > 100: break`",
    "zip": "count with enumerate, or give the loop one object whose __iter__ returns the zip",
}


def count_from(skipped: int, own_starts: Container[int]) -> None:
    """Moves each `enumerate` that is waiting for the calling generator's first item past the skipped ones.

    Args:
        own_starts: The numbers that an `enumerate` starts from if the script has allowed for the skipped items.
    """
    consumers = [consumer for consumer in _waiting() if not _group_size(consumer)]
    for name in [type(consumer).__name__ for consumer in consumers if type(consumer) is not enumerate][:1]:
        raise ResumeMismatch(
            f"the run resumes after {skipped} items of a loop, but the {name}() around that loop would start over; "
            + _REMEDIES[name]
        )
    for consumer in consumers:
        start = consumer.__reduce__()[1][1]
        if start not in own_starts:
            group = max([1, *map(_group_size, _sources(consumer))])
            _set_count(consumer, start, start + skipped // group)


def _group_size(consumer: Any) -> int:
    """Returns how many items `zip(batches, batches)` takes at a time, which counts nothing. 0 for anything else."""
    sources = consumer.__reduce__()[1] if type(consumer) is zip else ()
    return len(sources) if len(set(map(id, sources))) == 1 else 0


def _waiting() -> Iterator[Any]:
    """Yields those that read from the calling generator, or from a progress bar around it."""
    frames = set()  # Of ids, since a frame that held itself would keep every object alive.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSING_ON:
        frames.add(id(frame))
        frame = frame.f_back
    objects = gc.get_objects()
    for consumer in compress(objects, map(_COUNTING.__contains__, map(type, objects))):
        if any(type(source) is GeneratorType and id(source.gi_frame) in frames for source in _sources(consumer)):
            yield consumer


def _sources(consumer: Any) -> Iterator[Any]:
    """Yields the iterators that a built-in one reads, directly or through others."""
    for source in consumer.__reduce__()[1] if type(consumer) is zip else gc.get_referents(consumer):
        yield source
        if type(source) in _COUNTING or type(source) is map:
            yield from _sources(source)


def _set_count(counter: Any, old: int, new: int) -> None:
    """Python has no call for this. The count follows the object's header, and is read after the item is fetched."""
    count = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if count.value != old:
        raise ResumeMismatch("the enumerate() around a resumed loop would start over; count with `run.batch` instead")
    count.value = new
