"""Tells the server that a worker is alive. A thread goes on while the worker computes, and stops if it is frozen."""

import threading
import weakref
from contextlib import suppress

from optstate import errors
from optstate._connection import Connection


class Heartbeat:
    def __init__(self, connection: Connection, session: str, worker: str, writer: str) -> None:
        self.interval = 0.0
        """Seconds between beats, as the server last asked. With 0 it wants none."""
        self._connection = connection
        self._request = {"session": session, "worker": worker, "writer": writer}
        self._stopped = threading.Event()
        self._stopped.set()

    def start(self) -> None:
        if self.interval and self._stopped.is_set():
            self._stopped = threading.Event()
            # The thread must not keep a worker alive that the program has dropped.
            arguments = (weakref.ref(self), self._stopped, self.interval)
            threading.Thread(target=_keep_beating, args=arguments, name="optstate-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def beat(self) -> bool:
        """Returns whether to go on."""
        with suppress(errors.Error, ValueError):  # The worker's next call will meet the same trouble, and report it.
            try:
                reply = self._connection.call("Heartbeat", within=max(self.interval, 1.0), **self._request)
            except (errors.Displaced, errors.SessionNotFound):
                return False
            self.interval = reply.interval.ToNanoseconds() / 1e9 or self.interval
        return self._connection.usable


def _keep_beating(reference: "weakref.ref[Heartbeat]", stopped: threading.Event, interval: float) -> None:
    while not stopped.wait(interval):
        heartbeat = reference()
        if heartbeat is None or not heartbeat.beat():
            break
        interval = heartbeat.interval
        del heartbeat
    stopped.set()
