"""Saves that several processes write: each sends its own tensors to any node, and the first commits them all."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from optstate._client import Client
from optstate._connection import Connection, Writer
from optstate._fleet import any_node
from optstate._saves.saver import Policy, Saver, Together
from optstate._saves.staging import Staging
from optstate._saves.streams import Notes, SaveStream
from optstate._saves.writer import BackgroundWriter, Stage
from optstate.errors import Error, InvalidArgument
from optstate.v1 import save_pb2, session_pb2

T = TypeVar("T")


class Team(Together, Protocol):
    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on the first, and nothing on the others."""


def get_ticket(connection: Connection, session: str) -> save_pb2.GetTicketResponse:
    request = save_pb2.GetTicketRequest(session=session).SerializeToString()
    return save_pb2.GetTicketResponse.FromString(connection.ask("GetTicket", session, request))


class Contributor:
    """One process's streams. They stay open between saves."""

    def __init__(self, connection: Connection, session: str, writer: Writer, rank: int) -> None:
        self._session = session
        self._writer = writer
        self._values = SaveStream(connection, session, writer, route=any_node(rank))
        self._commits = SaveStream(connection, session, writer)

    def contribute(self, ticket: str, staging: Staging) -> str:
        """Stores the tensors in the staging, and returns the name by which a commit finds them."""
        header = save_pb2.SaveHeader(session=self._session, ticket=ticket, contribute=True, previous=staging.previous)
        return self._values.exchange(header, staging, Notes(0)).contribution

    def commit(
        self,
        ticket: str,
        after: session_pb2.Position,
        contributions: Sequence[str],
        notes: Notes,
        more: Staging | None = None,
    ) -> save_pb2.Saved:
        """Makes one save of the contributions, and of any more tensors."""
        header = save_pb2.SaveHeader(
            session=self._session, ticket=ticket, after=after, step=notes.step, id=self._writer.next_id()
        )
        return self._commits.exchange(header, more or Staging(), notes, contributions).saved

    def close(self) -> None:
        self._values.close()
        self._commits.close()


class TeamStream:
    """Stands in for a SaveStream on every rank. `send` is collective, and fails on all ranks or on none."""

    def __init__(self, connection: Connection, session: str, writer: Writer, team: Team) -> None:
        self._ask_for_ticket = lambda: get_ticket(connection, session).ticket
        self._own = Contributor(connection, session, writer, team.rank)
        self._team = team

    def close(self) -> None:
        self._own.close()

    def send(self, after: session_pb2.Position, staging: Staging, notes: Notes) -> session_pb2.Position:
        team = self._team
        ticket = team.lead(self._ask_for_ticket)
        outcome: str | Error
        try:
            outcome = self._own.contribute(ticket, staging)
        except Exception as error:
            outcome = error if isinstance(error, Error) else Error(repr(error))
            outcome.add_note(f"That was on rank {team.rank}.")
        outcomes = team.gather(outcome)

        def commit() -> tuple[int, str, str]:
            for failure in (each for each in outcomes if isinstance(each, Error)):
                raise failure
            saved = self._own.commit(ticket, after, list(map(str, outcomes)), notes)
            return saved.position.step, saved.position.timeline, saved.content

        step, timeline, content = team.lead(commit)
        staging.settle(content)
        return session_pb2.Position(step=step, timeline=timeline)


class ShardedSaver(Saver):
    """A Saver whose every rank copies and writes its own tensors. They meet in the background, through `team`."""

    def __init__(self, client: Client | None, name: str, policy: Policy, ranks: Together, team: Team) -> None:
        if ranks.highest([not isinstance(client, Client)])[0]:
            raise InvalidArgument("every rank writes its own shards, so every rank needs a client")
        super().__init__(client, name, policy, ranks)
        assert client
        self.own = self._writer or BackgroundWriter(client, name, None, {})
        """This rank's writer."""
        self.own.stream = TeamStream(client._connection, name, Writer(), team)

    def wait(self) -> None:
        self.own.wait()

    def close(self) -> None:
        if not self.leads:
            self.own.forget()
            self.own.close()
        super().close()

    def _start(self, stage: Stage, notes: Callable[[], Notes]) -> None:
        # No rank may begin a save that another does not, or it would wait for that one for ever.
        self.flush()
        self.own.forget()
        failure: Exception | None = None
        try:
            copied = stage(self.own.staging)
        except Exception as error:
            failure = error
        if self._ranks.highest([failure is not None])[0]:
            raise failure or Error(f"another rank could not copy its state for session {self.name!r}")
        self.own.start(lambda staging: copied, notes())
        if self._is_signalled:
            self.flush()
