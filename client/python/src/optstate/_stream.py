"""The transport of steps: one long-lived stream, on which sending and receiving overlap. On a Unix socket the
values of a large step pass through shared memory, and the stream says where they are."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from optstate._arrays import Array
from optstate._connection import Connection
from optstate._duplex import Duplex
from optstate._shared import fetch_region
from optstate._wire import Assembler, Run, Spares, cut, shared_step_message, step_messages
from optstate.errors import Error
from optstate.v1 import session_pb2, state_pb2, step_pb2

_SHARED_FROM = 64 << 10
_EXTENTS, _EXTENT_BYTES = 3, 4 << 20  # Few and large, since Python pays for each message.
_EXTENT_SLACK = 16 << 10  # So that the answer to an extent's chunks fits in it too.
_LEND = {
    start: step_pb2.StepRequest(lend=state_pb2.Extent(offset=start, length=_EXTENT_BYTES)).SerializeToString()
    for start in range(0, _EXTENTS * _EXTENT_BYTES, _EXTENT_BYTES)
}

# Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise it would return each message's
# memory to the system, and a third of a large step would go to page faults. The block is never touched.
np.empty(30 << 20, np.uint8)


class _Call(Duplex):
    """One Step call, with its shared memory."""

    def __init__(self, connection: Connection, session: str) -> None:
        super().__init__(connection, "Step", session)
        self._may_share = self.same_host
        self._region: memoryview | None = None

    def replies(self, header: bytes, runs: Sequence[Run], answer: Assembler) -> Iterator[step_pb2.StepResponse]:
        """Sends a step. Its replies' chunks go to `answer`, and the rest of each is yielded."""
        is_large = any(size >= _SHARED_FROM for size in accumulate(run.values.nbytes for run in runs))
        if is_large and self._may_share:
            self._share()
        if is_large and self._region is not None:
            return self._replies_shared(header, runs, answer, self._region)
        self.send(step_messages(header, runs))
        return self._replies_inline(answer)

    def _replies_inline(self, answer: Assembler) -> Iterator[step_pb2.StepResponse]:
        while True:
            if reply := answer.add_reply(self.receive()):
                yield reply

    def _replies_shared(
        self, header: bytes, runs: Sequence[Run], answer: Assembler, region: memoryview
    ) -> Iterator[step_pb2.StepResponse]:
        free = list(_LEND)

        def receive() -> step_pb2.StepResponse:
            reply = answer.add_parsed_reply(self.receive(), region)
            if reply.HasField("returned"):
                free.append(reply.returned.offset)
            return reply

        for pieces, more in cut(runs, _EXTENT_BYTES - _EXTENT_SLACK, len(header)):
            while not free:
                yield receive()
            start = free.pop()
            self.send([header + _LEND[start] + shared_step_message(pieces, more, region, start)])
            header = b""
        while True:
            yield (reply := receive())
            while reply.wants_more and free:
                self.send([_LEND[free.pop()]])

    def _share(self) -> None:
        self._may_share = False
        self.send([step_pb2.StepRequest(share=True).SerializeToString()])
        offer = step_pb2.StepResponse.FromString(self.receive()).offer
        self._region = fetch_region(offer.socket, _EXTENTS * _EXTENT_BYTES)


class StepStream:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._spares = Spares()
        self._call: _Call | None = None
        self._interrupted = False

    def exchange(
        self,
        request: step_pb2.StepRequest,
        runs: Sequence[Run],
        tensors: Mapping[str, Array],
        on_wait: Callable[[session_pb2.Round], object] | None,
        *,
        in_doubt: bool = False,
    ) -> tuple[step_pb2.Commit, Assembler]:
        """Sends a step, again if need be, until it is committed or refused. `in_doubt` is that of `retry`."""
        header = request.SerializeToString()

        def attempt() -> tuple[step_pb2.Commit, Assembler]:
            try:
                call = self._call = self._call or _Call(self._connection, request.header.session)
                if self._interrupted:
                    raise Error("the step was broken off, because its handle was closed")
                answer = Assembler(tensors, self._spares)
                replies = call.replies(header, runs, answer)
                while not (reply := next(replies)).HasField("commit"):
                    if reply.discard:
                        answer.discard()
                    elif reply.HasField("waiting"):
                        self._connection.waited_at = time.monotonic()
                        if on_wait:
                            on_wait(reply.waiting)
                return reply.commit, answer
            except BaseException:
                self.close()
                raise

        return self._connection.retry(attempt, request.header.session, mutates=True, in_doubt=in_doubt)

    def interrupt(self) -> None:
        """Fails the step in progress and all later ones, until `resume`. Any thread may call it."""
        self._interrupted = True
        self.close()

    def resume(self) -> None:
        self._interrupted = False

    def close(self) -> None:
        call, self._call = self._call, None
        if call:
            call.close()
