"""The transport of steps: one long-lived stream, on which sending and receiving overlap."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from optstate._arrays import Array
from optstate._connection import Connection, StreamEnded
from optstate._wire import Assembler, Run, Spares, step_messages
from optstate.v1 import session_pb2, step_pb2

_Outbox = SimpleQueue[Iterator[bytes] | None]


def _drain(outbox: _Outbox) -> Iterator[bytes]:
    """Runs on gRPC's sending thread, so a chunk is framed while the caller's thread reads earlier replies."""
    while (messages := outbox.get()) is not None:
        yield from messages


def _hang_up(call: Any, outbox: _Outbox, pid: int) -> None:
    if os.getpid() == pid:
        call.cancel()
        outbox.put(None)


class StepStream:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._spares = Spares()
        self._open: tuple[Any, _Outbox, Callable[[], object]] | None = None

    def exchange(
        self,
        request: step_pb2.StepRequest,
        runs: Sequence[Run],
        tensors: Mapping[str, Array],
        on_wait: Callable[[session_pb2.Round], object] | None,
    ) -> tuple[step_pb2.Commit, Assembler]:
        """Sends a step, again if need be, until it is committed or refused."""
        header = request.SerializeToString()

        def attempt() -> tuple[step_pb2.Commit, Assembler]:
            try:
                call, outbox, _ = self._open or self._connect()
                outbox.put(step_messages(header, runs))
                answer = Assembler(tensors, self._spares)
                for message in call:
                    reply = answer.add_reply(message)
                    if reply is None:
                        continue
                    if reply.HasField("commit"):
                        return reply.commit, answer
                    self._connection.waited_at = time.monotonic()
                    if on_wait:
                        on_wait(reply.waiting)
                raise StreamEnded
            except BaseException:
                self.close()
                raise

        return self._connection.retry(attempt, mutates=True)

    def _connect(self) -> tuple[Any, _Outbox, Callable[[], object]]:
        outbox: _Outbox = SimpleQueue()
        call = self._connection.open_steps(_drain(outbox))
        self._open = call, outbox, weakref.finalize(self, _hang_up, call, outbox, os.getpid())
        return self._open

    def close(self) -> None:
        stream, self._open = self._open, None
        if stream:
            stream[2]()
