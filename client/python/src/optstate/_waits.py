"""Says in the log whom a worker waits for, so that no wait is silent."""

import logging
import time

from optstate._round_records import Round

_log = logging.getLogger("optstate")
_FIRST_WARNING_SECONDS = 9.0  # The server speaks at least every ten.
_WARNING_SECONDS = 60.0


class WaitLog:
    """Hears the rounds of one wait. An ordinary, short wait is logged at INFO, and any other at WARNING."""

    def __init__(self, worker: str, fragments: int) -> None:
        self._worker, self._fragments = worker, fragments
        self._warn_at = time.monotonic() + _FIRST_WARNING_SECONDS
        self._known_gone: set[str] = set()

    def __call__(self, round: Round) -> None:
        gone = {worker.name for worker in round.absent if worker.state in ("silent", "left")}
        is_short = len(round.contributed) + len(set(round.missing) - gone) < round.quorum
        level, now = logging.INFO, time.monotonic()
        if now >= self._warn_at or (is_short and gone - self._known_gone):
            level, self._warn_at = logging.WARNING, now + _WARNING_SECONDS
            self._known_gone |= gone
        awaited = [*round.missing, *([f"{round.unnamed} more to join"] if round.unnamed else [])]
        number = round.step // self._fragments + 1
        message = "worker %r waits in round %d for %s. %s"
        _log.log(level, message, self._worker, number, ", ".join(awaited) or "its quorum", round.advice)
