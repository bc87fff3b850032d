"""Notices batches that a script reads past its loop, whose place no record would hold."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler

from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._recording.discovery import Census
from optstate.torch._recording.loaders import arrays_in

_REMEDY = "Take the batches from batches(loader) or cycle(loader, steps=n)"
_UNKNOWN = -1


class OwnIterators:
    """Follows DataLoader iterators that the script advances from one iteration to the next."""

    def __init__(self, is_recorded: Callable[[Any], bool]) -> None:
        self._is_recorded = is_recorded
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._before_loop: weakref.WeakSet[Any] = weakref.WeakSet()
        self._iterations = 0
        self._is_confirmed = False

    @property
    def is_undecided(self) -> bool:
        return self._iterations < 2

    def notice(self, census: Census) -> None:
        if not self._iterations:
            self._counts.update(self._started(census, since=-1))
            self._before_loop.update(census.iterators)

    def end_iteration(self, *, may_have_any: bool) -> None:
        """Suspects those that moved in the first iteration, and clears those that did not move in the second."""
        self._iterations += 1
        if self._iterations == 1:
            started = self._started(Census.take()) if may_have_any else {}
            self._counts = weakref.WeakKeyDictionary({it: n for it, n in started.items() if self._counts.get(it) != n})
        else:
            self._counts = weakref.WeakKeyDictionary({it: n for it, n in self._counts.items() if it._num_yielded > n})
            self._is_confirmed = bool(self._counts)
            if self._is_confirmed:
                warnings.warn(
                    f"the loop reads a DataLoader whose place is not recorded, so it cannot resume within a pass. "
                    f"{_REMEDY}",
                    stacklevel=1,
                )

    def capture(self) -> list[int]:
        """Returns how many batches each has given, or 0 for one that is at its end."""
        if not self._iterations:
            return []
        if self._is_confirmed and not self._counts:
            self._counts.update(self._started(Census.take()))
            if not self._counts:
                return [_UNKNOWN]
        return [0 if _is_at_end(iterator) else iterator._num_yielded for iterator in self._counts]

    def check(self, recorded: list[int]) -> None:
        """Refuses a resume, just before its first step, unless the script has found its place by itself."""
        started = {it: n for it, n in self._started(Census.take()).items() if self._counts.get(it) != n}
        resting = [n for iterator, n in self._counts.items() if iterator._num_yielded == n and not started]
        for count in [count for count in recorded if count not in resting]:
            if count == 0 and not any(iterator in self._before_loop and _shuffles(iterator) for iterator in started):
                continue
            if count <= 0 or not any(n > count and not _shuffles(iterator) for iterator, n in started.items()):
                raise ResumeMismatch(
                    "the run stopped within a pass over a DataLoader that the script iterates over by itself, so its "
                    f"batches would repeat. {_REMEDY}; to start that pass over, resume once with override=True"
                )

    def _started(self, census: Census, since: int = 0) -> dict[Any, int]:
        return {
            iterator: iterator._num_yielded
            for iterator in census.iterators
            if getattr(iterator, "_num_yielded", since) > since and not self._is_recorded(iterator)
        }


def _is_at_end(iterator: Any) -> bool:
    try:
        return bool(iterator._num_yielded >= len(iterator))
    except TypeError:
        return False


def _shuffles(iterator: Any) -> bool:
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    return isinstance(sampler, RandomSampler) or hasattr(sampler, "generator")


class Lookahead:
    """Notices a script that takes each batch from the loop before it has trained on the one before.

    Its first batch sees no backward pass. That is also so if the script skips the batch, but then it stays in its
    `for` loop and drops the batch.
    """

    def __init__(self, batch: Any, parameters: Iterable[Tensor], loader: Any) -> None:
        self.is_suspect = self.is_cleared = False
        first = next(arrays_in(batch), None)
        is_collated = isinstance(first, Tensor) and getattr(loader, "batch_sampler", None) is not None
        self._first = weakref.ref(first) if is_collated else None
        self._caller = _caller()
        self._iterations = 0
        self._has_gradient = self._is_held = False
        trained = [p for p in parameters if p.requires_grad and p.is_leaf and not torch.nn.parameter.is_lazy(p)]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._note_gradient) for parameter in trained]

    def note_step(self) -> None:
        self._is_held |= self._first is not None and self._first() is not None

    def end_iteration(self, stepped: bool) -> bool:
        """Returns whether every batch that the script has taken is surely done."""
        self._iterations += 1
        if self._iterations == 1:
            self.is_cleared = stepped or self._has_gradient or not self._hooks
            self.is_suspect = not self.is_cleared
            self._is_held = self._caller != _caller()
            self.close()
            return self.is_cleared
        self.is_suspect &= stepped and self._is_held
        if self.is_suspect and self._iterations == 3:
            raise Unsupported(
                "the script fetches a batch ahead, so that batch would count as done before it was trained on. "
                "Give batches() the object that prefetches, and loop over what it returns"
            )
        return stepped and not self.is_suspect

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_gradient(self, _: Tensor) -> None:
        self._has_gradient = True


def _caller() -> tuple[Any, int] | None:
    """Returns the instruction, outside this package, that asked for a batch."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("optstate."):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)
