"""What the server reports about rounds and workers, as plain values."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from optstate.v1 import session_pb2


def outcome_name(outcome: int) -> str:
    """Steps of release 0.1.0 record no outcome, and all their contributions counted."""
    return _word(session_pb2.Outcome, outcome or session_pb2.OUTCOME_COUNTED)


def _word(enum: Any, number: int) -> str:
    value = enum.DESCRIPTOR.values_by_number.get(number)
    return str(value.name).rpartition("_")[2].lower() if value else "unknown"


def _time(message: Any, name: str) -> datetime | None:
    return getattr(message, name).ToDatetime(UTC) if message.HasField(name) else None


@dataclass(frozen=True)
class Contribution:
    """The record of one worker's part in a round."""

    worker: str
    outcome: str
    """One of counted, late, outlier, rewound, refused and withdrawn."""
    reason: str
    """Why it did not count, or how it was bounded."""
    step: int
    """The step at which it was computed."""
    weight: float
    inner_steps: int
    norm: float
    lateness: float
    """Seconds from the first contribution to its round until it was complete."""
    metrics: dict[str, float]

    @classmethod
    def read(cls, record: session_pb2.Contributor) -> Self:
        return cls(
            record.worker,
            outcome_name(record.outcome),
            record.reason,
            record.step,
            record.weight,
            record.inner_steps,
            record.norm,
            record.lateness.ToNanoseconds() / 1e9,
            dict(record.metrics),
        )


@dataclass(frozen=True)
class WorkerInfo:
    """What a session knows of one worker's name."""

    name: str
    state: str
    """One of working, sending, waiting, silent and left."""
    since: datetime | None
    """When it came into that state. For a silent worker, that is when it was last heard."""
    heard: datetime | None
    counted: int
    left_out: int
    inner_steps: int
    last: Contribution | None

    @classmethod
    def read(cls, worker: session_pb2.Worker) -> Self:
        return cls(
            worker.name,
            _word(session_pb2.WorkerState, worker.state),
            _time(worker, "since"),
            _time(worker, "heard_time"),
            worker.counted,
            worker.left_out,
            worker.inner_steps,
            Contribution.read(worker.last) if worker.HasField("last") else None,
        )


@dataclass(frozen=True)
class Round:
    """The step that workers are contributing to."""

    step: int
    contributed: list[str]
    missing: list[str]
    """The workers that have joined and not yet contributed."""
    unnamed: int
    """How many more are expected that have not joined."""
    deadline: datetime | None
    quorum: int = 0
    opened: datetime | None = None
    """When the first contribution came."""
    absent: list[WorkerInfo] = field(default_factory=list)
    """Up to 16 of the missing workers and, if the round needs them, of those that have left."""
    advice: str = ""
    """Whom the round waits for, since when, and what to do about it."""

    @classmethod
    def read(cls, round: session_pb2.Round) -> Self:
        return cls(
            round.step,
            list(round.contributed),
            list(round.missing),
            round.unnamed,
            _time(round, "deadline"),
            round.quorum,
            _time(round, "open_time"),
            [WorkerInfo.read(worker) for worker in round.absent],
            round.advice,
        )
