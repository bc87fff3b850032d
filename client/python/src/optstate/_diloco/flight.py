"""One contribution on its way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from optstate._arrays import Array
from optstate._blocks import Blocks

T = TypeVar("T")


@dataclass
class Parcel:
    """A contribution. It shares no memory with the model, which may train on while it travels."""

    gradients: dict[str, Array | Blocks]
    buffers: dict[str, Array]
    residuals: dict[str, Any]
    """What the worker's residuals become if this counts."""
    weight: float
    inner_steps: int
    metrics: dict[str, float]
    extra: Any
    changes: dict[str, Any]
    """Of the outer hyperparameters."""


class Flight(Generic[T]):
    """An exchange that runs on a thread from now on, or else on the caller's when its result is asked for."""

    def __init__(self, exchange: Callable[[], T], *, background: bool) -> None:
        self._exchange = exchange
        self._future: Future[T] | None = Future() if background else None
        if self._future:
            # Not an executor's thread: the interpreter would wait for that at exit, and the round may never close.
            threading.Thread(target=self._run, args=[self._future], name="optstate-flight", daemon=True).start()

    def result(self) -> T:
        return self._future.result() if self._future else self._exchange()

    @property
    def can_succeed(self) -> bool:
        """Whether an exception out of `result` left the exchange itself unharmed, as Ctrl-C does a thread's."""
        return self._future is not None and not (self._future.done() and self._future.exception())

    def abandon(self, interrupt: Callable[[], None]) -> None:
        """Returns once the exchange has ended, however it did."""
        if self._future and not self._future.done():
            interrupt()
            self._future.exception()

    def _run(self, future: Future[T]) -> None:
        try:
            future.set_result(self._exchange())
        except BaseException as error:
            future.set_exception(error)
