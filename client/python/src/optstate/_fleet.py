"""Which node each call goes to. A single server is a fleet that lists no nodes."""

import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from optstate.v1 import service_pb2

T = TypeVar("T")

_LOCATE = "/optstate.v1.OptimizerService/LocateSession"
# A try that lasts this long has the client ask whether its node is still in the fleet, and again as often. A machine
# that has vanished closes no connection, and gRPC's pings take much longer to tell.
_WATCH_SECONDS = 1.0
_REFRESH_SECONDS = 5.0  # How soon an idle client hears of new nodes.
_LOCATE_SECONDS = 2.0
_MAX_ROUTES = 1 << 14
_NO_ANSWER = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}
_ANY_NODE = "\0"


def any_node(rank: int) -> str:
    """Stands in for a session's name where any node will do. It spreads the ranks of a job over the fleet."""
    return f"{_ANY_NODE}{rank}"


class NodeLeft(Exception):
    """A call could not begin, since its channel had just been closed."""


class Fleet:
    def __init__(self, address: str, dial: Callable[[str], Any], *, single: bool) -> None:
        several = [] if address.startswith("unix") else [part.strip() for part in address.split(",")]
        self._given = [part for part in several if part] or [address]
        self._dial = dial
        self._lock = threading.RLock()
        self._channels = {address: dial(address) for address in self._given}
        self._contacts = list(self._given)
        """Whom to ask, in order: the fleet's nodes, and the addresses that the user gave."""
        self._nodes: Sequence[str] = ()
        self._routes: dict[str, str] = {}
        self._tries: dict[object, float] = {}
        self._departures = self._detours = 0
        self._looked = time.monotonic()
        self._closed = threading.Event()
        self.single = self._channels[self._given[0]] if single else None
        """The server's channel, once it is known to be alone."""

    def channel(self, session: str, timeout: float | None = None) -> Any:
        """Returns the channel to a session's node, or to any node if the name is empty."""
        if self.single:
            return self.single
        if session.startswith(_ANY_NODE):
            return self._any_channel(session, timeout)
        owner = self._routes.get(session)
        if not owner and (session or not self._nodes):
            owner = self._locate(session, timeout)
        return self._open(owner) if owner else self.contact()

    def contact(self) -> Any:
        with self._lock:
            return self.single or self._open(self._contacts[0])

    def failed(self, session: str, owner: str | None) -> None:
        """Notes a try that is to be repeated, and where, if its answer said so."""
        with self._lock:
            if session.startswith(_ANY_NODE):
                self._detours += 1
            elif owner:
                self.single, self._routes[session] = None, owner
            else:
                self._demote(self._routes.pop(session, "") or self._contacts[0])

    def watched(self, attempt: Callable[[], T]) -> T:
        """Makes a try, which is broken off if its node leaves the fleet."""
        if self.single:
            return attempt()
        token, departures = object(), self._departures
        self._tries[token] = time.monotonic()
        try:
            return attempt()
        except ValueError:
            if self._departures != departures:
                raise NodeLeft from None
            raise
        finally:
            del self._tries[token]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            channels = list(self._channels.values())
        for channel in channels:
            channel.close()

    def _any_channel(self, route: str, timeout: float | None) -> Any:
        if not self._nodes:
            self._locate("", timeout)
        if not (nodes := sorted(self._nodes)):
            return self.contact()
        return self._open(nodes[(int(route.removeprefix(_ANY_NODE)) + self._detours) % len(nodes)])

    def _open(self, address: str) -> Any:
        with self._lock:
            if self._closed.is_set():
                raise NodeLeft
            if address not in self._channels:
                self._channels[address] = self._dial(address)
            return self._channels[address]

    def _demote(self, address: str) -> None:
        with self._lock:
            self._contacts.sort(key=address.__eq__)

    def _locate(self, session: str, timeout: float | None) -> str:
        """Asks one contact after another for the nodes, and for a session's owner if it is given a name."""
        channel, answer = self._ask(session, timeout)
        if not answer.nodes:
            self.single = channel
            return ""
        with self._lock:
            self._learn(list(dict.fromkeys([*answer.nodes, *(self._nodes if answer.outdated else ())])))
            if answer.node:
                self._routes[session] = answer.node
        return answer.node

    def _ask(self, session: str, timeout: float | None) -> tuple[Any, service_pb2.LocateSessionResponse]:
        """Returns the first answer and its channel, but that of a node without etcd only if there is no other."""
        request = service_pb2.LocateSessionRequest(session=session, accept_outdated=True).SerializeToString()
        with self._lock:
            contacts = list(self._contacts)
        if len(contacts) > 1:
            timeout = min(timeout or _LOCATE_SECONDS, _LOCATE_SECONDS)
        outdated: list[tuple[Any, service_pb2.LocateSessionResponse]] = []
        for address in contacts:
            channel = self._open(address)
            try:
                reply = channel.unary_unary(_LOCATE)(request, timeout=timeout)
            except grpc.RpcError as failure:
                if failure.code() not in _NO_ANSWER or (address == contacts[-1] and not outdated):
                    raise
            else:
                answer = service_pb2.LocateSessionResponse.FromString(reply)
                if not answer.outdated:
                    return channel, answer
                outdated.append((channel, answer))
            self._demote(address)
        return outdated[0]

    def _learn(self, nodes: Sequence[str]) -> None:
        """Takes in the fleet's nodes, and ends the calls to those that have left it."""
        if not self._nodes:
            threading.Thread(target=_watch, args=(weakref.ref(self), self._closed), daemon=True).start()
        for address in {*self._nodes, *self._routes.values()}.difference(nodes):
            if channel := self._channels.pop(address, None):
                self._departures += 1
                threading.Thread(target=channel.close, daemon=True).start()  # It waits for a peer that does not read.
        kept = [address for address in self._contacts if address in nodes]
        self._contacts = list(dict.fromkeys([*kept, *random.Random().sample(nodes, len(nodes)), *self._given]))
        routes = self._routes.items() if len(self._routes) < _MAX_ROUTES else ()
        self._nodes, self._routes = nodes, {session: owner for session, owner in routes if owner in nodes}

    def look_if_due(self) -> None:
        now = time.monotonic()
        waited = now - min(self._tries.copy().values(), default=now)
        if waited >= _WATCH_SECONDS or now - self._looked >= _REFRESH_SECONDS:
            self._looked = now
            with suppress(grpc.RpcError, ValueError, NodeLeft):  # While no node answers, one can only wait.
                self._locate("", _LOCATE_SECONDS)


def _watch(reference: Callable[[], Fleet | None], closed: threading.Event) -> None:
    while not closed.wait(_WATCH_SECONDS) and (fleet := reference()):
        fleet.look_if_due()
        del fleet
