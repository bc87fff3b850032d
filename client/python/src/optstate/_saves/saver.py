"""What every framework's Run does at the end of an iteration: decide whether to save, save, and obey signals."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Protocol, Self, TypeVar

from optstate._client import Client
from optstate._saves.journal import Journal
from optstate._saves.pacing import Meetings, Pacer
from optstate._saves.signals import Signals
from optstate._saves.streams import Notes
from optstate._saves.writer import BackgroundWriter, Stage, log
from optstate._session import Session
from optstate.errors import Error, InvalidArgument

T = TypeVar("T")

_DEFAULT_OVERHEAD = 0.02
_LEAST_PATIENCE_SECONDS = 1.0
_PATIENCE_ITERATIONS = 5


class Together(Protocol):
    """The processes of one run. Only the first talks to the server. Both methods are collective."""

    size: int
    rank: int

    def lead(self, action: Callable[[], T]) -> T:
        """Runs an action on the first rank, and gives all ranks its result or its error."""

    def highest(self, values: list[int]) -> list[int]:
        """Returns the largest that any rank has at each index."""


class Alone:
    size, rank = 1, 0

    def lead(self, action: Callable[[], T]) -> T:
        return action()

    def highest(self, values: list[int]) -> list[int]:
        return values


@dataclass(frozen=True)
class Policy:
    """The keywords that every Run has."""

    resume: bool = True
    overhead: float | None = None
    every: int | None = None
    keep_bytes: int | None = None
    keep_snapshots: int | None = None
    keep_every: int | None = None
    keep_best: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if self.resume not in (False, True):
            raise InvalidArgument(f"resume is {self.resume!r}; here it must be True or False")
        if self.overhead is not None and self.every is not None:
            raise InvalidArgument("give overhead or every, not both")
        if self.overhead is not None and not (isinstance(self.overhead, Real) and 0 < self.overhead <= 1):
            raise InvalidArgument(f"overhead is {self.overhead!r}; give a share above 0 and at most 1, such as 0.02")
        if self.every is not None and not (isinstance(self.every, Integral) and self.every > 0):
            raise InvalidArgument(f"every is {self.every!r}; give a whole number of iterations above 0")

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Removes its own from some keywords."""
        return cls(**{field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords})

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.startswith("keep_") and value is not None}


def announce(name: str, step: int) -> None:
    # With logging not set up, Python shows warnings and hides the rest.
    log.warning("optstate: resuming %r at step %d", name, step)


class Saver:
    """Every rank makes the same calls, but for `log` and `session`."""

    def __init__(self, client: Client | None, name: str, policy: Policy, ranks: Together) -> None:
        self.name = name
        self.is_closed = False
        self._ranks = ranks
        self._every = policy.every
        self._pacer = Pacer(policy.overhead or _DEFAULT_OVERHEAD)
        self._meetings = Meetings()
        # Only the first rank knows of a new best, and the others must hear of it before the weights move.
        self._always_meet = bool(policy.keep_best)
        self._signals = Signals(self._patience, self.wait)
        self._writer: BackgroundWriter | None = None
        self._durable_step = self._saved_step = 0
        self._loops = self._ends = 0
        self._longest_iteration = 0.0
        self._last_end = time.monotonic()
        self._is_wanted = self._is_signalled = False
        self._fatal_signal = 0

        def connect() -> None:
            self._writer = BackgroundWriter(client, name, policy.resume, policy.settings())

        ranks.lead(connect)
        self._journal = Journal(policy.keep_best or {})

    @property
    def leads(self) -> bool:
        return self._writer is not None

    @property
    def writer(self) -> BackgroundWriter:
        if not self._writer:
            raise Error("only rank 0 talks to the server; use the session there")
        return self._writer

    @property
    def durable_step(self) -> int:
        return self._writer.durable_step if self._writer else self._durable_step

    @property
    def is_looping(self) -> bool:
        return self._loops > 0

    def session(self) -> Session:
        return self.writer.session()

    def start_from(self, step: int) -> None:
        """Takes note that the script now has the session's state."""
        self._durable_step = self._saved_step = step
        self._is_wanted = False
        self._journal.clear()

    @contextmanager
    def looping(self) -> Iterator[None]:
        """Surrounds a loop, in which the end of an iteration is sure to come."""
        self.check_open()
        self._loops += 1
        self._signals.hold()
        ended, thread = False, threading.get_ident()
        try:
            yield
            ended = True
        finally:
            self._loops -= 1
            # The garbage collector may close an abandoned loop on the writer's thread, which would wait for itself.
            if not self._loops and threading.get_ident() == thread:
                self.wait()
                if ended or not self._signals.pending:
                    self._signals.release()
                else:  # This may be a `break`, with a commit to follow.
                    self._last_end = time.monotonic()
                    self._signals.limit_wait()

    def expect_loop(self) -> None:
        """Takes note that a loop of the script's own may be about to begin."""
        if not self._ends and not self.is_closed:
            self._signals.hold()

    def log(self, step: int, numbers: Mapping[str, Any]) -> None:
        if self._writer and numbers:
            self._journal.add(step, numbers)

    def is_new_best(self, numbers: Mapping[str, Any]) -> bool:
        """Reports whether some numbers are the best so far under `keep_best`. If so, a save is due."""
        is_best = self._always_meet and self.leads and self._journal.has_new_best(numbers)
        self._is_wanted |= is_best
        return is_best

    def due(self, step: int) -> bool:
        """Reports whether to save the iteration that has just ended. Raises the error of a save that failed."""
        if not self._signals.is_holding:  # A loop of the script's own.
            self.check_open()
            self._signals.hold()
        now = time.monotonic()
        self._ends += 1
        if self._ends <= 2 or now - self._last_end > self._longest_iteration:  # The first includes the setting up.
            self._longest_iteration = now - self._last_end
        self._last_end = now
        writer, landed = self._writer, False
        if writer:
            paced = self._pacer.end_iteration(now, writer.written_at)
            self._is_wanted |= paced and not self._every and step > self._saved_step
            landed = writer.flight is not None and writer.flight.done()
        if self._ranks.size > 1:
            wanted = (self._meetings.is_now() or self._always_meet) and self._meet(now, landed)
        else:
            if landed:
                self._finish()
            self._is_signalled = bool(self._signals.pending)
            wanted = self._is_wanted or self._is_signalled
        return wanted or (self._every is not None and step // self._every > self._saved_step // self._every)

    @property
    def is_urgent(self) -> bool:
        """The save that is due must not be dropped."""
        return self._is_signalled or self._always_meet

    def write(self, step: int, stage: Stage, extra: bytes, began: float) -> None:
        """Starts a save for which the loop has paused since `began`, and returns once the state may change again.

        After a signal it waits until the save is durable, and then lets the signal act.
        """
        self.check_open()
        try:
            self._start(stage, lambda: Notes(step, extra, self._journal.take()))
        except Exception:
            if self._is_signalled:
                log.exception("optstate: session %r could not be saved before the signal acted", self.name)
            raise
        finally:
            self._obey_signals()
        self._saved_step, self._is_wanted = step, False
        self._last_end = time.monotonic()
        self._pacer.paused(began, self._last_end)

    def durable(self) -> Callable[[], object]:
        """Returns a function with which any thread can wait for the save that was last started."""
        flight = self._writer.flight if self._writer else None
        return flight.result if flight else lambda: None

    def flush(self) -> None:
        """Returns once the save in flight is durable."""
        self._durable_step = self._ranks.lead(self._finish)

    def rest(self) -> None:
        """Takes note that the script has flushed. Outside a loop, signals then have nothing to wait for."""
        if not self._loops:
            self._signals.release()

    def close(self) -> None:
        self.is_closed = True
        if self._writer:
            self._writer.close()
        self._signals.release()

    def _start(self, stage: Stage, notes: Callable[[], Notes]) -> None:
        def start() -> None:
            self.writer.start(stage, notes())
            if self._is_signalled:
                self._finish()

        self._ranks.lead(start)

    def _meet(self, now: float, landed: bool) -> bool:
        flight = self._writer.flight if self._writer and landed else None
        has_failed = bool(flight and flight.exception())
        if flight and not has_failed:
            self._finish()
        signals, gap = self._signals, self._meetings.propose(now)
        own: list[int] = [self._is_wanted, has_failed, bool(signals.pending), signals.fatal(), -gap, self._led_step()]
        wanted, failed, signalled, self._fatal_signal, minus_gap, self._durable_step = self._ranks.highest(own)
        self._meetings.adjourn(time.monotonic(), -minus_gap)
        self._is_signalled = bool(signalled)
        if failed:
            self.flush()
        return bool(wanted or signalled)

    def _led_step(self) -> int:
        return self._writer.durable_step if self._writer else 0

    def _finish(self) -> int:
        if not self.writer.finish():
            self._is_wanted = True
        return self.writer.durable_step

    def wait(self) -> None:
        """Waits on this rank for the save in flight, and leaves its error to the next commit."""
        if self._writer:
            self._writer.wait()

    def _obey_signals(self) -> None:
        if not self._is_signalled:
            return
        self._is_signalled = False
        if self._fatal_signal:  # It ends one rank, and the others could not go on without it.
            self._signals.pending.setdefault(self._fatal_signal, None)
        self._signals.deliver()

    def _patience(self) -> float | None:
        """A loop of the script's own does not say when it has ended, so one that is long overdue counts as ended."""
        if self._loops:
            return None
        usual = max(_PATIENCE_ITERATIONS * self._longest_iteration, _LEAST_PATIENCE_SECONDS)
        return max(self._last_end + usual - time.monotonic(), 0.0)

    def check_open(self) -> None:
        if self.is_closed:
            raise Error(f"the run {self.name!r} is closed; make a new Run to go on")
