"""What the server reports, as plain values."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np

from optstate._arrays import Array, frozen
from optstate._options import read_round_settings
from optstate._round_records import Contribution, Round, outcome_name
from optstate._state import Hyperparameters, read_group
from optstate.v1 import service_pb2, session_pb2, step_pb2


@dataclass(frozen=True)
class StepSummary:
    """What the server records about a step beside its values."""

    step: int
    time: datetime
    lr: float
    gradient_norm: float
    velocity_norm: float
    displacement_norm: float
    metrics: dict[str, float]
    contributors: dict[str, float]
    """The weight of each worker that took part."""
    contributions: list[Contribution] = field(default_factory=list)
    """The records of those, and then of the contributions since the step before that did not count."""

    @classmethod
    def read(cls, summary: session_pb2.StepSummary) -> Self:
        return cls(
            summary.position.step,
            summary.time.ToDatetime(UTC),
            summary.lr,
            summary.gradient_norm,
            summary.velocity_norm,
            summary.displacement_norm,
            dict(summary.metrics),
            {contributor.worker: contributor.weight for contributor in summary.contributors},
            [Contribution.read(record) for record in (*summary.contributors, *summary.left_out)],
        )


class StepResult:
    """The acknowledgement of a step."""

    def __init__(self, commit: step_pb2.Commit) -> None:
        self._commit = commit

    @property
    def step(self) -> int:
        """The session's step count now."""
        return self._commit.position.step

    @property
    def late(self) -> bool:
        """The worker's contribution did not count, and `outcome` says why."""
        return self._commit.late

    @property
    def outcome(self) -> str:
        """What became of a contribution: counted, late, outlier or rewound."""
        return outcome_name(self._commit.outcome or (session_pb2.OUTCOME_LATE if self.late else 0))

    @property
    def notice(self) -> str:
        """Why a contribution did not count, in a sentence."""
        return self._commit.notice

    @property
    def repeated(self) -> bool:
        """An earlier try, whose reply was lost, had been applied."""
        return self._commit.repeated

    @property
    def summary(self) -> StepSummary | None:
        """The step that applied the request, or left it out as an outlier. Otherwise None."""
        return StepSummary.read(self._commit.summary) if self._commit.HasField("summary") else None

    def __repr__(self) -> str:
        return f"StepResult(step={self.step}, late={self.late}, repeated={self.repeated})"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int
    time: datetime
    automatic: bool
    """Made by a rewind or upload, of the state that it left."""
    value: float | None = None
    """The metric's value, if `keep_best` made the checkpoint."""

    @classmethod
    def read(cls, checkpoint: session_pb2.Checkpoint) -> Self:
        time, value = checkpoint.create_time.ToDatetime(UTC), checkpoint.value if checkpoint.HasField("value") else None
        return cls(checkpoint.name, checkpoint.step, time, checkpoint.automatic, value)


@dataclass(frozen=True)
class Takeover:
    """What became of the work of a name's previous holder."""

    counted_step: int | None
    """The step that its last counted contribution led to. None if none has counted."""
    dropped: bool
    """It had a contribution in the open round, which will not count."""


@dataclass(frozen=True)
class SessionInfo:
    """A session without its values. `Client.sessions` leaves the fields after `damage` empty."""

    name: str
    rule: str
    step: int
    timeline: str
    tensor_count: int
    parameter_count: int
    state_bytes: int
    created: datetime
    updated: datetime
    durability: str
    workers: int | None
    parent: tuple[str, int] | None
    node: str
    """The node that serves the session, in a fleet."""
    damage: str
    timeline_cause: str
    groups: list[Hyperparameters]
    kept: list[range]
    """The steps that can be read, forked or rewound to."""
    checkpoints: list[Checkpoint]
    stored_bytes: int
    round: Round | None
    whole_step: int | None
    """While the current state is unfinished, the step of the last one that ended an iteration."""
    rounds: dict[str, Any]
    """The round settings that are set, such as `quorum`."""
    noised_steps: int
    """How many steps with `noised=True` the session and its ancestors have ever taken."""

    @classmethod
    def read(cls, session: session_pb2.Session) -> Self:
        return cls(
            session.name,
            session.rule,
            session.position.step,
            session.position.timeline,
            session.tensor_count,
            session.parameter_count,
            session.state_bytes,
            session.create_time.ToDatetime(UTC),
            session.update_time.ToDatetime(UTC),
            "checkpoint" if session.settings.durability == session_pb2.DURABILITY_CHECKPOINT else "step",
            session.settings.rounds.workers or None,
            (session.parent.session, session.parent.step) if session.HasField("parent") else None,
            session.node,
            session.damage,
            session.timeline_cause,
            [read_group(group) for group in session.groups],
            [range(kept.first, kept.last + 1) for kept in session.kept],
            [Checkpoint.read(checkpoint) for checkpoint in session.checkpoints],
            session.stored_bytes,
            Round.read(session.round) if session.HasField("round") else None,
            session.whole_step if session.HasField("whole_step") else None,
            read_round_settings(session.settings.rounds),
            session.noised_steps,
        )


@dataclass(frozen=True)
class StepDetail:
    """What one step did to a slice of one tensor."""

    tensor: str
    offset: int
    hyperparameters: Hyperparameters
    momentum: float
    summary: StepSummary
    previous_parameters: Array
    previous_velocity: Array
    gradient: Array
    carry: Array
    velocity: Array
    displacement: Array
    parameters: Array

    @classmethod
    def read(cls, reply: service_pb2.InspectStepResponse) -> Self:
        names = [name for name, kind in cls.__annotations__.items() if kind is Array]
        columns: dict[str, Any] = {name: frozen(np.array(getattr(reply, name), np.float64)) for name in names}
        group, summary = read_group(reply.hyperparameters), StepSummary.read(reply.summary)
        return cls(reply.tensor, reply.offset, group, reply.momentum, summary, **columns)


@dataclass(frozen=True)
class Verdict:
    """The result of checking a session's files."""

    problems: list[str]
    last_good_step: int | None
    current: bool
    """The last good step is the last that was committed, so recovery loses nothing."""

    @classmethod
    def read(cls, reply: service_pb2.VerifySessionResponse) -> Self:
        step = reply.last_good_step if reply.HasField("last_good_step") else None
        return cls(list(reply.problems), step, reply.current)
