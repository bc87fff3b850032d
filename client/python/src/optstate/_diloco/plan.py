"""When a worker contributes, and how it takes the result."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

from optstate.errors import InvalidArgument

NOT_GIVEN: Any = object()


@dataclass
class Plan:
    every: int | None
    seconds: float | None
    fragments: int
    overlap: int
    mix: float
    weight: float

    @classmethod
    def read(cls, every: Any, seconds: Any, fragments: Any, overlap: Any, mix: Any, weight: Any) -> "Plan":
        if every is NOT_GIVEN and seconds is None:
            raise InvalidArgument("give every=STEPS or seconds=SECONDS, or every=None to end each round with sync()")
        every = None if every is NOT_GIVEN else every
        if every is not None and seconds is not None:
            raise InvalidArgument("give every or seconds, not both")
        if every is not None and not _is_whole(every, 1):
            raise InvalidArgument(f"every is {every!r}; give a whole number of steps above 0, or None")
        for name, value in (("seconds", 1 if seconds is None else seconds), ("weight", weight)):
            if not (isinstance(value, Real) and 0 < float(value) < inf):
                raise InvalidArgument(f"{name} is {value!r}, but must be a finite number above 0")
        for name, value, least in (("fragments", fragments, 1), ("overlap", overlap, 0)):
            if not _is_whole(value, least):
                raise InvalidArgument(f"{name} is {value!r}; give a whole number, {least} or more")
        if mix is None:
            mix = 0.5 if overlap else 0
        if not (isinstance(mix, Real) and 0 <= float(mix) < 1):
            raise InvalidArgument(f"mix is {mix!r}; give the share of its own weights that a worker keeps, below 1")
        plan = cls(every and int(every), seconds and float(seconds), int(fragments), int(overlap), float(mix), weight)
        plan._check_room()
        return plan

    def _check_room(self) -> None:
        if self.every is None:
            if self.overlap and self.seconds is None:
                raise InvalidArgument("overlap needs every or seconds, since sync() waits for its result")
        elif self.fragments > self.every:
            raise InvalidArgument(f"fragments is {self.fragments}, but a round has only every={self.every} steps")
        elif self.overlap >= self.every // self.fragments:
            raise InvalidArgument(
                f"overlap is {self.overlap}, but a fragment must arrive before the next one leaves; "
                f"give at most {self.every // self.fragments - 1}, which is every // fragments - 1"
            )

    def steps_before(self, fragment: int) -> int:
        """Returns how far into a round the fragment before this one leaves."""
        return fragment * (self.every or 0) // self.fragments

    def is_due(self, fragment: int, steps: int, seconds: float) -> bool:
        """Whether a fragment leaves, this many steps and seconds of training after the one before."""
        if self.seconds:
            return seconds >= self.seconds / self.fragments
        return bool(self.every) and steps >= self.steps_before(fragment + 1) - self.steps_before(fragment)

    def weight_of(self, steps: int) -> float:
        """Workers that go by the clock take unequal numbers of steps, and count by them."""
        return self.weight * max(steps, 1) if self.seconds else self.weight


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least
