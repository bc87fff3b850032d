"""The channel to a server: calls, their retries and their errors."""

import ctypes
import logging
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from optstate import errors
from optstate._access import Access
from optstate._fleet import Fleet, NodeLeft
from optstate._local import LocalServer
from optstate.v1 import service_pb2, session_pb2

T = TypeVar("T")

_log = logging.getLogger("optstate")

_SERVICE = "/optstate.v1.OptimizerService/"
_OPTIONS = [
    ("grpc.enable_retries", 0),  # Ours carry request ids, and need no copy of the stream.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.max_receive_message_length", 64 << 20),  # A session's description grows with its tensors.
]
_ROTATION_SECONDS = 5.0  # How long a token file and the server may disagree. They never change at once.
_QUIET_SECONDS = 5.0  # A longer outage is logged.
_MAX_HOPS = 4  # How often a try is sent on to another node before that counts as an outage.
# How a dying server or a proxy ends a stream.
_BROKEN = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED}
# The reasons that do not say whether a try was applied. A failure of the transport has none.
_LEAVE_DOUBT = {"", "OUTCOME_UNKNOWN", "INTERNAL", "REVOKED"}
# These prove that no earlier try was applied: the server would have found its receipt, or refused it in the same way.
_END_DOUBT = {
    "BELOW_QUORUM",
    "CHECKPOINT_EXISTS",
    "CHECKPOINT_NOT_FOUND",
    "INVALID",
    "NOT_FINITE",
    "REQUEST_REUSED",
    "RESUME_MISMATCH",
    "ROUND_DISCARDED",
    "SESSION_EXISTS",
    "STALE_STEP",
    "STEP_NOT_KEPT",
    "TIMELINE_CHANGED",
}


_parents_only: weakref.WeakSet[Any] = weakref.WeakSet()


def parents_only(handle: T) -> T:
    """Has a forked child leak a channel, stream or mapping. Freeing it there would write to the parent's sockets,
    wait for threads that the child does not have, or unmap what has taken its place."""
    _parents_only.add(handle)
    return handle


def _leak_handles() -> None:
    for handle in _parents_only:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


os.register_at_fork(after_in_child=_leak_handles)


class StreamEnded(Exception):
    """A stream ended without an error, but before its answer was whole."""


class Writer:
    """Numbers the mutations of one sequential user, so that the server applies each once."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.number = 0

    def next_id(self) -> session_pb2.RequestId:
        self.number += 1
        return session_pb2.RequestId(writer=self.name, number=self.number)


@dataclass(slots=True)
class _Tries:
    """What the tries of one request have learned."""

    seconds: float
    """How long the server may stay away."""
    in_doubt: bool
    """Some try may have been applied."""
    quiet: bool
    """An outage has been logged, or need not be."""
    away_since: float | None = None
    pause: float = 0.0
    hops: int = 0


class Connection:
    def __init__(self, address: str, retry_for: float, access: Access, server: LocalServer | None = None) -> None:
        self.address = address
        self.server = server
        self.waited_at = 0.0
        """When a server last had a worker wait for its round. An outage after that is a new one."""
        self._retry_for = retry_for
        self._access = access
        self._pid = os.getpid()
        self._closed = False
        self._fleet = Fleet(address, lambda node: parents_only(access.channel(node, _OPTIONS)), single=bool(server))
        if server:
            server.closers.append(self._fleet.close)

    @property
    def usable(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    def close(self) -> None:
        if self.usable:
            self._closed = True
            self._fleet.close()
            if self.server:
                self.server.release()

    def call(self, method: str, *, within: float | None = None, **fields: Any) -> Any:
        """Makes a unary call with a request of these fields. `within` bounds each try and all retries, in seconds."""
        with errors.blame(f"an argument of {method}"):
            data = getattr(service_pb2, method + "Request")(**fields).SerializeToString()
        session = fields.get("session") or ""
        reply = self.retry(
            lambda: self._fleet.channel(session, within).unary_unary(_SERVICE + method)(data, timeout=within),
            session,
            mutates=not method.startswith(("Get", "List", "Inspect", "Verify", "Locate", "Heartbeat")),
            retry_for=within,
        )
        return _parse(method, reply)

    def ask(self, method: str, session: str, request: bytes) -> bytes:
        """Makes a unary call that changes nothing, with messages that are encoded."""
        reply: bytes = self.retry(
            lambda: self._fleet.channel(session).unary_unary(_SERVICE + method)(request), session, mutates=False
        )
        return reply

    def recipe(self) -> tuple[str, float, Access]:
        """Returns the arguments with which another process connects in the same way."""
        return self.address, self._retry_for, self._access

    def upload(self, method: str, session: str, messages: Callable[[], Iterator[bytes]]) -> Any:
        """Makes a client-streaming call. Each try takes its messages anew."""

        def attempt() -> bytes:
            call = self._fleet.channel(session).stream_unary(_SERVICE + method).future(messages())
            try:
                reply: bytes = call.result()
                return reply
            finally:
                call.cancel()

        return _parse(method, self.retry(attempt, session, mutates=True))

    def download(self, method: str, request: Any, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Makes a server-streaming call. Each try hands `consume` the encoded replies from the first."""

        def attempt() -> T:
            call = self._fleet.channel(request.session).unary_stream(_SERVICE + method)(request.SerializeToString())
            try:
                return consume(call)
            finally:
                call.cancel()

        return self.retry(attempt, request.session, mutates=False)

    def open_stream(self, method: str, session: str, messages: Iterator[bytes]) -> Any:
        return parents_only(self._fleet.channel(session).stream_stream(_SERVICE + method)(messages))

    def retry(
        self,
        attempt: Callable[[], T],
        session: str,
        *,
        mutates: bool,
        retry_for: float | None = None,
        in_doubt: bool = False,
    ) -> T:
        """Repeats an attempt while the server is away, and turns what else goes wrong into an optstate.Error.

        `in_doubt` says that an earlier call may have applied the same request.
        """
        tries = _Tries(self._retry_for if retry_for is None else retry_for, in_doubt, quiet=retry_for is not None)
        try:
            while True:
                self._check_usable()
                try:
                    result = self._fleet.watched(attempt)
                    self._access.was_accepted = True
                    return result
                except (grpc.RpcError, StreamEnded, NodeLeft) as failure:
                    error, again = _translate(failure)
                tries.in_doubt |= mutates and error.reason in _LEAVE_DOUBT
                if not again and not (isinstance(error, errors.Unauthenticated) and self._access.may_be_rotating):
                    raise error
                self._prepare_retry(session, error, tries)
        except errors.Error as error:
            if tries.in_doubt and error.reason not in _END_DOUBT:
                raise errors.in_doubt(error) from None
            raise

    def _check_usable(self) -> None:
        if self._closed:
            raise errors.Error("the client is closed")
        if not self.usable:
            raise errors.Error("a client does not survive fork; connect again")

    def _prepare_retry(self, session: str, error: errors.Error, tries: _Tries) -> None:
        """Returns when it is time for the next try, or raises Unavailable."""
        owner = error.metadata["node"] if error.reason == "NOT_OWNER" else None
        self._fleet.failed(session, owner)
        if owner and tries.hops < _MAX_HOPS:
            tries.hops += 1
            return
        now = time.monotonic()
        if tries.away_since is None or self.waited_at > tries.away_since:
            tries.away_since, tries.pause = now, 0.0
        away = now - tries.away_since
        if isinstance(error, errors.Unauthenticated) and away >= min(tries.seconds, _ROTATION_SECONDS):
            raise error
        if away >= tries.seconds:
            raise errors.Unavailable(f"no answer from a server at {self.address} for {tries.seconds:g} s ({error})")
        if away >= _QUIET_SECONDS and not tries.quiet:
            tries.quiet = True
            _log.warning("waiting up to %g s for the server at %s (%s)", tries.seconds, self.address, error)
        if self.server:
            self.server.ensure_running()
        if tries.pause:
            time.sleep(tries.pause)
            self._await_server(tries.pause)
        tries.pause = min(2 * tries.pause + 0.01, 0.25)

    def _await_server(self, seconds: float) -> None:
        """Older releases of gRPC reconnect only while some call is waiting for that."""
        probe = "/grpc.health.v1.Health/Check"  # Any other call would use up the turn that a busy server gives.
        with suppress(grpc.RpcError, ValueError, NodeLeft):  # The latter if another thread has closed the channel.
            self._fleet.contact().unary_unary(probe)(b"", timeout=seconds, wait_for_ready=True)


def _parse(method: str, reply: bytes) -> Any:
    return getattr(service_pb2, method + "Response").FromString(reply)


def _translate(failure: Any) -> tuple[errors.Error, bool]:
    """Returns a failed try's error, and whether to try again."""
    from google.rpc import error_details_pb2, status_pb2

    if isinstance(failure, StreamEnded | NodeLeft):
        return errors.Error("the stream ended early"), True
    code, message = failure.code(), failure.details() or ""
    for key, value in failure.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                info = error_details_pb2.ErrorInfo()
                if detail.Unpack(info) and info.domain == "optstate":
                    return errors.from_reason(info.reason, message, info.metadata), code == grpc.StatusCode.UNAVAILABLE
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.LimitExceeded(message), False
    return errors.Error(f"{code.name}: {message}"), code in _BROKEN or code == grpc.StatusCode.DEADLINE_EXCEEDED
