"""The clock that all Python contestants share. driver/race.go is its twin."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from bench.workload import Floats, Job, compare, fold


class Lane(NamedTuple):
    """One caller."""

    step: Callable[[int], object]
    """Sends gradient 0 or 1, and returns once the new parameters can be read."""
    parameters: Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Outcome:
    seconds: list[float]
    """The time of each timed step of each lane."""
    elapsed: float
    """From the first timed step's start to the last one's end."""
    parameters: Floats
    """One period of what every lane ended with."""


def race(job: Job, lanes: Sequence[Lane], *, exact: bool = True) -> Outcome:
    """Runs the lanes at once. The timed steps begin when all have warmed up."""
    warm = threading.Barrier(len(lanes), timeout=120)

    def run(index: int) -> list[float]:
        marks = []
        for step in range(job.warmup + job.steps):
            if step == job.warmup:
                warm.wait()
                marks.append(time.perf_counter())
            lanes[index].step(job.turn(index, step))
            if marks:
                marks.append(time.perf_counter())
        return marks

    if len(lanes) == 1:
        marks = [run(0)]
    else:
        with ThreadPoolExecutor(len(lanes)) as threads:
            marks = list(threads.map(run, range(len(lanes))))
    first, *others = (fold(lane.parameters(), exact=exact) for lane in lanes)
    for other in others:
        compare(other, first, exact=exact)
    seconds = [end - start for lane in marks for start, end in pairwise(lane)]
    return Outcome(seconds, max(lane[-1] for lane in marks) - min(lane[0] for lane in marks), first)
