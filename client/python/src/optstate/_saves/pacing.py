"""When to save: as often as fits in a share of the loop's time, at iterations on which all ranks agree.

Both classes take the time as an argument, and do no I/O.
"""

import math
import statistics
from collections import deque

LONGEST_GAP_SECONDS = 600.0
_AIM = 0.75  # The rest of the share is for what cannot be seen, such as cold caches and the checks in each iteration.
_ENOUGH_SAMPLES = 3
_MEETING_SECONDS = 0.2
_MOST_BETWEEN_MEETINGS = 64


class Pacer:
    """After each save, waits until what it cost the loop is the allowed share of the time since it began.

    The cost is the pause in which the state is copied, and what iterations lose while it is written. That is all of
    the writing time if they need every core, and nothing if they wait for an accelerator.
    """

    def __init__(self, overhead: float) -> None:
        self._overhead = _AIM * overhead
        self._quiet: deque[float] = deque(maxlen=32)  # The lengths of iterations that no save disturbed.
        self._last_end: float | None = None
        self._began = self._resumed = 0.0
        self._disturbed: int | None = None  # The iterations since a save began, until its cost is known.
        self._next = -math.inf

    def end_iteration(self, now: float, written_at: float | None) -> bool:
        """Reports whether a save is due. `written_at` is when the last one ended, or None while it is in flight."""
        last, self._last_end = self._last_end, now
        if last is None:
            return now >= self._next
        if self._disturbed is None:
            self._quiet.append(now - last)
            return now >= self._next
        self._disturbed += 1
        if written_at is not None:
            cost = self._resumed - self._began + self._slowdown(now, written_at, self._disturbed)
            self._next = self._began + min(cost / self._overhead, LONGEST_GAP_SECONDS)
            self._disturbed = None
        return now >= self._next

    def paused(self, began: float, resumed: float) -> None:
        """Takes note of the pause in which a save was started."""
        self._began, self._resumed, self._last_end = began, resumed, resumed
        self._disturbed, self._next = 0, math.inf

    def _slowdown(self, now: float, written_at: float, iterations: int) -> float:
        writing = max(written_at - self._resumed, 0.0)
        if len(self._quiet) < _ENOUGH_SAMPLES:
            return writing
        excess = now - self._resumed - iterations * statistics.median(self._quiet)
        return min(max(excess, 0.0), writing)


class Meetings:
    """Counts down to the iteration at which the ranks next tell one another whether to save.

    They do so several times a second, which in a fast loop is far cheaper than doing it at every iteration.
    """

    def __init__(self) -> None:
        self._gap = self._left = 1
        self._last = -math.inf

    def is_now(self) -> bool:
        self._left -= 1
        return self._left <= 0

    def propose(self, now: float) -> int:
        """Returns the number of iterations until the next meeting, as this rank's clock would have it."""
        fitting = _MEETING_SECONDS * self._gap / max(now - self._last, 1e-9)
        return max(int(min(fitting, 2 * self._gap, _MOST_BETWEEN_MEETINGS)), 1)

    def adjourn(self, now: float, gap: int) -> None:
        self._gap = self._left = gap
        self._last = now
