"""Connecting to a server, and the calls that concern no open session."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from optstate._access import Access, File
from optstate._blocks import ENCODINGS
from optstate._connection import Connection, Writer
from optstate._files import Model
from optstate._local import LocalServer
from optstate._options import Wire, read_wire, take_settings, take_settings_and_wire, write_changes
from optstate._records import SessionInfo, Verdict
from optstate._saves import NO_RULE
from optstate._session import Session
from optstate._state import Hyperparameters, State, Tensors, named, write_state
from optstate._wire import MESSAGE_BYTES, import_message, state_messages
from optstate._worker import Membership, Worker
from optstate.errors import Damaged, InvalidArgument, LimitExceeded, SessionNotFound, after_change, blame
from optstate.v1 import service_pb2 as pb
from optstate.v1 import session_pb2


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    token_file: File = None,
    tls: bool | None = None,
    ca: File = None,
    cert: File = None,
    key: File = None,
    timeout: float = 5.0,
    retry_for: float = 60.0,
) -> "Client":
    """Connects to a server at HOST:PORT or unix:PATH. Any node of a fleet will do, or several with commas between.

    What is left out comes from OPTSTATE_SERVER (or is 127.0.0.1:7420), OPTSTATE_TOKEN or OPTSTATE_TOKEN_FILE,
    OPTSTATE_TLS, OPTSTATE_CA, OPTSTATE_CERT and OPTSTATE_KEY.

    Args:
        token: A bearer token. Beyond loopback it needs TLS.
        token_file: A file that holds one. It is read for each call, so the token can be replaced in mid-run.
        tls: Use TLS, and trust the system's authorities. Each of the next three implies it.
        ca: A PEM file with the certificates to trust instead.
        cert: A PEM file with a client certificate, for mutual TLS.
        key: A PEM file with its key.
        timeout: Seconds to wait for the server now.
        retry_for: Seconds for which a later call waits for a server that has gone away.
    """
    if address is None:
        address = os.environ.get("OPTSTATE_SERVER") or "127.0.0.1:7420"
    if not isinstance(address, str) or not address.strip() or address.strip().startswith(("http://", "https://")):
        raise InvalidArgument(f"the address is {address!r}; give HOST:PORT or unix:PATH")
    connection = Connection(address.strip(), retry_for, Access.read(token, tls, ca, cert, key, token_file))
    try:
        connection.call("LocateSession", within=timeout)  # Every role may.
    except BaseException:
        connection.close()
        raise
    return Client(connection)


def local(directory: str | os.PathLike[str], *, retry_for: float = 60.0) -> "Client":
    """Connects to the server that keeps its sessions in `directory`, and starts it if there is none.

    It listens on a private Unix socket, is started again if it dies, and ends when its last client has left.
    """
    with blame(f"cannot serve {directory}"):
        server = LocalServer.acquire(Path(directory).expanduser().resolve())
    return Client(Connection(server.address, retry_for, Access(), server))


class Client:
    """A connection to a server. Threads may share it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()

    @property
    def address(self) -> str:
        """Where another process can `connect` to this server."""
        return self._connection.address

    def create(
        self,
        name: str,
        parameters: Tensors | State,
        *,
        rule: str | None = None,
        buffers: Tensors | None = None,
        velocity: Tensors | None = None,
        groups: Sequence[Hyperparameters] = (),
        group_of: Mapping[str, int] | None = None,
        extra: Any = None,
        resume: bool = False,
        override: bool = False,
        worker: str | None = None,
        wire: Wire = None,
        wait_for: float | None = None,
        follow_rewinds: bool = False,
        **options: Any,
    ) -> Session:
        """Starts a session from arrays by name, or from a whole State.

        Args:
            rule: A name from docs/rules.md, such as "sgd" or "adamw". With none, the session advances
                by `save`, and its arrays keep their types.
            buffers: Tensors that are stored as sent, and never pass through the rule.
            velocity: The starting velocity of some parameters.
            groups: The hyperparameters in which each group differs from those in `options`.
            group_of: The group of each parameter that is not in the first.
            extra: Harness state.
            resume: Open the session if it exists. It must have been created with these arguments.
            override: With `resume`, adopt a rule, tensors or hyperparameters that differ.
            worker: As in `open`, like `wire`, `wait_for` and `follow_rewinds`.
            options: Hyperparameters, such as lr and momentum, and the settings durability, keep_bytes,
                keep_snapshots, keep_every and keep_best, and for rounds workers, quorum, deadline, max_staleness,
                worker_timeout, aggregate, trim, clip, max_weight, outlier and fragments.
        """
        settings = take_settings_and_wire(options, wire)
        rounds = (settings or session_pb2.Settings()).rounds
        if rounds.wire and not (rounds.workers or rounds.quorum):
            raise InvalidArgument(f"wire is {wire!r}, which only rounds can use; give workers= or quorum= too")
        if rounds.wire and worker is None:
            wire = None  # It is the session's setting, and this handle is not among those that it concerns.
        membership = _membership(worker, wire, wait_for, follow_rewinds, rounds, override)
        state = parameters if isinstance(parameters, State) else State(named("parameters", parameters))
        if rule and state.rule and rule != state.rule:
            raise InvalidArgument(f"the state is of rule {state.rule}, not {rule}; fork its session to convert it")
        if not rule and not state.rule and (options or groups):
            given = next(iter(options), "groups")
            raise InvalidArgument(f"{given} is given, but no rule; name one, such as rule='adamw'")
        state = replace(
            state,
            rule=rule or state.rule or NO_RULE,
            buffers=state.buffers | named("buffers", buffers or {}),
            velocity=state.velocity | named("velocity", velocity or {}),
            group_of=state.group_of | dict(group_of or {}),
            groups=[{**options, **group} for group in groups]
            or [{**group, **options} for group in state.groups or [{}]],
            extra=state.extra if extra is None else extra,
        )
        writer = Writer()
        resumed = self._create(name, state, settings, writer, resume=resume, override=override)
        unchanged = resumed and not override
        with nullcontext() if unchanged else after_change(f"session {name!r} was made, which `resume=True` opens"):
            return self._open(name, writer, wire, membership, resumed=resumed)

    def open(
        self,
        name: str,
        *,
        worker: str | None = None,
        wire: Wire = None,
        wait_for: float | None = None,
        follow_rewinds: bool = False,
    ) -> Session:
        """Opens a session at its current step. That displaces nobody, unless it takes a worker's name.

        Args:
            worker: The name under which to contribute to rounds.
            wire: "bfloat16" or "float16" to halve the traffic, or a pair (gradients, replies). The server's state
                keeps its precision. A worker takes "int8" or "int4" from a session that was created with it.
            wait_for: Seconds after which a round in which the worker waits closes, or raises BelowQuorum if it lacks
                its quorum. By default 1800 in an elastic session, and no limit in any other.
            follow_rewinds: After a rewind, the worker's step returns as a late one does, with the current
                parameters, and does not raise TimelineChanged.
        """
        rounds = (take_settings_and_wire({}, wire) or session_pb2.Settings()).rounds
        membership = _membership(worker, wire, wait_for, follow_rewinds, rounds, override=False)
        return self._open(name, Writer(), wire, membership, resumed=True)

    def import_file(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        rule: str | None = None,
        velocity: str = "keep",
        buffers: Sequence[str] = (),
        groups: Sequence[Hyperparameters] = (),
        **options: Any,
    ) -> Session:
        """Starts a session from an exported file, with the changes that `Session.fork` takes.

        A plain safetensors file of weights needs a `rule` and `velocity="zero"`. `buffers` names more of its
        tensors to treat as buffers, by patterns in which * stands for any text. For a model that was saved in shards,
        `path` is its folder or its index file.
        """
        settings, writer = take_settings(options), Writer()
        changes = write_changes(rule, velocity, groups, options)
        patterns = [buffers] if isinstance(buffers, str) else buffers
        with blame(f"cannot import {path}"):
            model = Model(Path(path).expanduser())
            first = pb.ImportRequest(
                session=name, id=writer.next_id(), changes=changes, settings=settings, buffers=patterns
            )

            def messages() -> Iterator[bytes]:
                yield first.SerializeToString()
                yield from map(import_message, model.pieces(MESSAGE_BYTES))

            self._connection.upload("Import", name, messages)
        with after_change(f"session {name!r} was imported"):
            return self._open(name, writer, None, None, resumed=False)

    def sessions(self, prefix: str = "") -> list[SessionInfo]:
        """Lists the sessions whose names begin with `prefix`, in name order."""
        found: list[SessionInfo] = []
        token = ""
        while True:
            page = self._connection.call("ListSessions", prefix=prefix, page_token=token)
            found += map(SessionInfo.read, page.sessions)
            if not (token := page.next_page_token):
                return found

    def info(self, name: str) -> SessionInfo:
        """Describes a session without downloading it."""
        return SessionInfo.read(self._connection.call("GetSession", session=name).session)

    def delete(self, name: str) -> None:
        """Removes a session with its history and checkpoints."""
        identity = ""  # It keeps a retry from deleting a newer session of the same name.
        with suppress(Damaged, LimitExceeded):  # One that cannot be loaded can still be deleted.
            identity = self._connection.call("GetSession", session=name).session.id
        with suppress(SessionNotFound):  # A try whose reply was lost has deleted it.
            self._connection.call("DeleteSession", session=name, session_id=identity)

    def verify(self, name: str) -> Verdict:
        """Checks a session's files, and changes nothing."""
        return Verdict.read(self._connection.call("VerifySession", session=name))

    def recover(self, name: str, *, step: int) -> Session:
        """Puts a damaged session back in service at the `last_good_step` that `verify` gave."""
        self._connection.call("RecoverSession", session=name, step=step)
        with after_change(f"session {name!r} was recovered"):
            return self.open(name)

    def close(self) -> None:
        """Closes the client's handles and its connection, and stops a local server that has no other."""
        if self._connection.usable:
            for session in list(self._sessions):
                session.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<optstate.Client of {self.address}>"

    def _create(
        self,
        name: str,
        state: State,
        settings: session_pb2.Settings | None,
        writer: Writer,
        *,
        resume: bool,
        override: bool,
    ) -> bool:
        """Returns whether the session existed."""
        if resume not in (False, True):
            raise InvalidArgument(f"resume is {resume!r}; here it must be True or False")
        message, runs = write_state(state)
        with blame("the session's name"):
            first = pb.CreateSessionRequest(
                session=name, state=message, settings=settings, id=writer.next_id(), resume=resume, override=override
            ).SerializeToString()
        resumed: bool = self._connection.upload("CreateSession", name, lambda: state_messages(first, runs)).resumed
        return resumed

    def _open(self, name: str, writer: Writer, wire: Wire, membership: Membership | None, *, resumed: bool) -> Session:
        if membership:
            session: Session = Worker(self._connection, name, writer, wire, membership)
        else:
            session = Session(self._connection, name, writer, wire)
        session.resumed = resumed
        self._sessions.add(session)
        return session


def _membership(
    worker: str | None,
    wire: Wire,
    wait_for: float | None,
    follow_rewinds: bool,
    rounds: session_pb2.Rounds,
    override: bool,
) -> Membership | None:
    if worker is not None:
        if not isinstance(worker, str):
            raise InvalidArgument(f"worker is {worker!r}: it must be a name, such as {str(worker)!r}")
        return Membership(worker, wait_for, follow_rewinds, rounds, override)
    if wait_for is not None or follow_rewinds or ENCODINGS.keys() & read_wire(wire):
        raise InvalidArgument("wait_for, follow_rewinds and an int8 or int4 wire are a worker's; give worker=NAME too")
    return None
