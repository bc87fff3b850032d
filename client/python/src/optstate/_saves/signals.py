"""Holds back the signals with which schedulers end a job, until the iteration has ended and its save is durable."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util  # Its handler at exit ends the workers, and must be registered before ours to run after it.
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_holding: weakref.WeakSet["Signals"] = weakref.WeakSet()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Signals:
    """Only the main thread can have handlers. On any other, signals act as they would without this.

    Args:
        patience: Returns how long a signal that comes now may wait, or None if an iteration's end is sure to follow.
        finish: Waits for the save in flight.
    """

    def __init__(self, patience: Callable[[], float | None], finish: Callable[[], object]) -> None:
        self.pending: dict[int, FrameType | None] = {}
        self.is_holding = False
        self._patience = patience
        self._finish = finish
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()
        self._timer: threading.Timer | None = None
        self._is_overdue = False

    def hold(self) -> None:
        if self.is_holding or not _on_main_thread():
            return
        self.is_holding = True
        _holding.add(self)
        _workers_flag().value = True
        for number in SIGNALS:
            current = signal.getsignal(number)
            # None is a handler from outside Python, which could not be put back.
            if current is not None and number not in self._previous:
                self._previous[number] = current
                signal.signal(number, self._receive)

    def release(self) -> None:
        """Lets signals act at once again, and first those that were held."""
        if not self.is_holding or os.getpid() != self._pid:
            return
        self.is_holding = False
        _holding.discard(self)
        _workers_flag().value = bool(_holding)
        if not _on_main_thread():
            self._send_again()
            return
        for number in list(self._previous):
            if signal.getsignal(number) == self._receive:  # A handler that the script has set since then stays.
                signal.signal(number, self._previous.pop(number))
        self.deliver()

    def fatal(self) -> int:
        """Returns a pending signal that will end the process, or 0."""
        return max((number for number in list(self.pending) if self._previous[number] is signal.SIG_DFL), default=0)

    def deliver(self) -> None:
        """Does what the held signals would have done."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._is_overdue = None, False
        while self.pending:
            number = next(iter(self.pending))
            self._pass_on(number, self.pending.pop(number))

    def limit_wait(self) -> None:
        """Sees to it that the held signals act although no iteration may end."""
        seconds = self._patience()
        if self.pending and seconds is not None and not self._timer:
            self._timer = threading.Timer(seconds, self._give_up)
            self._timer.daemon = True
            self._timer.start()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            self._pass_on(number, frame)
            return
        self.pending[number] = frame
        if self._is_overdue or not self.is_holding:
            self.deliver()
        else:
            self.limit_wait()

    def _give_up(self) -> None:
        self._finish()
        if self._timer is threading.current_thread():
            self._is_overdue = True
            self._send_again()

    def _send_again(self) -> None:
        """Has the main thread run the handler, which only it can pass on."""
        for number in list(self.pending)[:1]:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        current = signal.getsignal(number)
        previous = self._previous.get(number, current)
        if callable(previous):
            previous(number, frame)
        elif previous is signal.SIG_DFL:
            signal.signal(number, previous)
            signal.raise_signal(number)
            signal.signal(number, current)  # The first process of a container outlives such a signal.


@atexit.register
def _release_all() -> None:
    for signals in list(_holding):
        signals.release()


@cache
def _workers_flag() -> Any:
    """Tells worker processes whether their parent is holding signals back."""
    return multiprocessing.RawValue(ctypes.c_bool)


@contextmanager
def starting_workers(initialize: Callable[[int], object] | None) -> Iterator[Callable[[int], None]]:
    """Surrounds the start of a data loader's processes, and gives the function that each must call first.

    A scheduler signals them too, and the loop needs them until its save. They inherit the blocked signals, so there
    is no moment at which one could end them.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield partial(_start_worker, _workers_flag(), mask, initialize)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(parent_holds: Any, mask: set[int], initialize: Callable[[int], object] | None, worker: int) -> None:
    def receive(number: int, frame: FrameType | None) -> None:
        if not parent_holds.value:
            os._exit(0)  # As a worker of PyTorch does when its parent ends it.

    for number in SIGNALS:
        signal.signal(number, receive)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if initialize:
        initialize(worker)
