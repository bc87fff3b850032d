"""What a suite reports."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from bench.timing import Outcome

Unit = Literal["seconds", "bytes", "steps/s", "nats"]


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: Unit = "seconds"
    p99: float | None = None
    median: float | None = None

    @classmethod
    def of_steps(cls, label: str, outcome: Outcome) -> Self:
        median, p99 = map(float, np.percentile(outcome.seconds, [50, 99]))
        return cls(label, float(np.mean(outcome.seconds)), "seconds", p99, median)

    @classmethod
    def of_rate(cls, label: str, outcome: Outcome) -> Self:
        rate = len(outcome.seconds) / outcome.elapsed
        return cls(label, rate, "steps/s", float(np.percentile(outcome.seconds, 99)))


@dataclass(frozen=True)
class Row:
    case: str
    ours: Figure
    other: Figure | None = None
    target: float | None = None
    bound: bool = False
    """`other` is a baseline or a limit, and the ratio is ours ÷ other. Otherwise it is a peer, and the ratio says
    how many times as fast we are."""

    @property
    def ratio(self) -> float | None:
        if not self.other:
            return None
        ratio = self.ours.value / self.other.value
        return ratio if self.bound or self.ours.unit == "steps/s" else 1 / ratio

    @property
    def verdict(self) -> Literal["met", "missed", "slower", ""]:
        if self.ratio is None:
            return ""
        if self.target is None:
            return "slower" if self.ratio < 1 and not self.bound else ""
        return "met" if (self.ratio <= self.target if self.bound else self.ratio >= self.target) else "missed"
