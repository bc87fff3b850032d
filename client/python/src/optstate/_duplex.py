"""A long-lived call on which requests and answers flow at the same time."""

import os
import weakref
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from optstate._connection import Connection, StreamEnded

_Outbox = SimpleQueue[Iterable[bytes] | None]


def _drain(outbox: _Outbox) -> Iterator[bytes]:
    """Runs on gRPC's sending thread, so a message is framed while the caller's thread reads earlier replies."""
    while (messages := outbox.get()) is not None:
        yield from messages


def _hang_up(call: Any, outbox: _Outbox, pid: int) -> None:
    if os.getpid() == pid:
        call.cancel()
        outbox.put(None)


class Duplex:
    def __init__(self, connection: Connection, method: str, session: str) -> None:
        self._outbox: _Outbox = SimpleQueue()
        self._replies = connection.open_stream(method, session, _drain(self._outbox))
        self.same_host = connection.address.startswith("unix")
        self.close = weakref.finalize(self, _hang_up, self._replies, self._outbox, os.getpid())

    def send(self, messages: Iterable[bytes]) -> None:
        self._outbox.put(messages)

    def receive(self) -> bytes:
        message: bytes | None = next(self._replies, None)
        if message is None:
            raise StreamEnded
        return message
