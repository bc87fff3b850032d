"""Flower's place in a run, which the session stores as its harness state."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result

from optstate import _extra
from optstate._session import Session
from optstate.errors import ResumeMismatch
from optstate.flower._privacy import Privacy

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Progress:
    round: int = 0
    """The last round that was trained. It is past the session's step if some rounds had no replies."""
    evaluated: bool = False
    """That round's evaluation is done too."""
    metrics: dict[int, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """By round, and then by the field of Flower's Result that they belong in."""
    forgotten: int = 0
    """The metrics of the rounds before this one had to make room."""
    privacy: Privacy | None = None

    @classmethod
    def of(cls, session: Session) -> Self:
        extra = session.extra
        if extra is None:
            return cls(session.step_count)
        if not (isinstance(extra, dict) and extra.keys() == {"flower"}):
            raise ResumeMismatch(f"session {session.name!r} holds the state of another harness; choose another name")
        privacy = extra["flower"].pop("privacy", None)
        return cls(**extra["flower"], privacy=privacy and Privacy(**privacy))

    def after(self, round: int, *, evaluated: bool, **records: MetricRecord | None) -> Self:
        """Returns the progress once a round's training or evaluation has given these metrics."""
        new = {kind: dict(record) for kind, record in records.items() if record is not None}
        if self.privacy:  # The nodes' own metrics have no noise.
            new = {kind: values for kind, values in new.items() if kind == "evaluate_metrics_serverapp"}
        metrics = self.metrics | {round: self.metrics.get(round, {}) | new} if new else dict(self.metrics)
        progress = replace(self, round=round, evaluated=evaluated, metrics=metrics)
        while len(_extra.encode(progress.extra())) > _MAX_BYTES:
            oldest = min(metrics)
            del metrics[oldest]
            progress = replace(progress, forgotten=oldest + 1)
        return progress

    def extra(self) -> dict[str, Any]:
        return {"flower": vars(self) | {"privacy": self.privacy and vars(self.privacy)}}

    def result(self, arrays: ArrayRecord) -> Result:
        result = Result(arrays)
        for round, records in self.metrics.items():
            for kind, values in records.items():
                getattr(result, kind)[round] = MetricRecord(values)
        return result
