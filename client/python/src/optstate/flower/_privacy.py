"""Differential privacy in which the noise comes before the step, so that nothing without it is ever stored."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf, prod, sqrt
from typing import Any, Self

import numpy as np
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from optstate._arrays import Array
from optstate.errors import InvalidArgument, ResumeMismatch, Unsupported
from optstate.flower._arrays import read_values
from optstate.flower._mean import Update
from optstate.flower._replies import Contribution, Replies, Sent

_WRAPPERS = (DifferentialPrivacyFixedClippingBase, DifferentialPrivacyAdaptiveBase)


@dataclass(frozen=True)
class Privacy:
    noise_multiplier: float
    clipping_norm: float

    @classmethod
    def read(cls, noise_multiplier: float | None, clipping_norm: float | None, durability: Any) -> Self | None:
        """Returns what a strategy's arguments ask for, which may be no privacy."""
        if noise_multiplier is None and clipping_norm is None:
            return None
        if noise_multiplier is None or clipping_norm is None:
            raise InvalidArgument("a private run needs both noise_multiplier and clipping_norm")
        for name, value in (("noise_multiplier", noise_multiplier), ("clipping_norm", clipping_norm)):
            if not 0 < value < inf:
                raise InvalidArgument(f"{name} is {value!r}, but must be a finite number above 0")
        if durability == "checkpoint":
            raise Unsupported(
                'a private run cannot have durability="checkpoint": a crash would lose the count of rounds that '
                "the nodes have seen"
            )
        return cls(float(noise_multiplier), float(clipping_norm))

    def noised_mean(self, replies: Replies, sent: Sent, variances: Collection[str]) -> Update:
        """Clips each node's change, takes the mean with equal weights, and adds Gaussian noise."""
        replies.check_parameters()
        floats = {**sent.parameters, **{name: a for name, a in sent.buffers.items() if a.dtype.kind == "f"}}
        totals = {name: self.noise_multiplier * self.clipping_norm * _gaussian(a.shape) for name, a in floats.items()}
        for contribution in replies.contributions:
            for name, difference in self._clipped(contribution, floats).items():
                totals[name] += difference
        # A refused reply counts as no change, so the divisor does not depend on any node's data.
        means = {name: total / replies.answered for name, total in totals.items()}
        buffers = {name: floats[name] - mean for name, mean in means.items() if name in sent.buffers}
        buffers |= {name: np.maximum(buffers[name], 0) for name in variances if name in buffers}
        return Update({name: means[name] for name in sent.parameters}, buffers)

    def _clipped(self, contribution: Contribution, sent: Mapping[str, Array]) -> dict[str, Array]:
        differences = {}
        with np.errstate(over="ignore", invalid="ignore"):
            for name, like in sent.items():
                difference = np.subtract(like, read_values(name, contribution.record, like), dtype=np.float64)
                differences[name] = np.where(np.isfinite(difference), difference, 0)  # A mask may hold infinities.
            norm = sqrt(sum(float(np.vdot(difference, difference)) for difference in differences.values()))
        scale = self.clipping_norm / max(norm, self.clipping_norm)
        return {name: scale * difference for name, difference in differences.items()}


def _gaussian(shape: tuple[int, ...]) -> Array:
    """Box and Muller's transform of system entropy. A generator's seed could be repeated, or its state worked out."""
    count = prod(shape)
    words = np.frombuffer(os.urandom(16 * -(-count // 2)), np.uint64).reshape(2, -1)
    uniform = ((words >> np.uint64(11)) + 1) * 2.0**-53
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count].reshape(shape)


def check_resume(session: str, stored: Privacy | None, wanted: Privacy | None, *, override: bool) -> None:
    """A session is private for all its life or for none of it."""
    if stored and not wanted:
        raise ResumeMismatch(
            f"session {session!r} is private, and this strategy would store weights without noise in it; give "
            f"noise_multiplier={stored.noise_multiplier} and clipping_norm={stored.clipping_norm}"
        )
    if wanted and not stored:
        raise ResumeMismatch(
            f"session {session!r} was not created private, so it cannot become so; choose another name"
        )
    if stored != wanted and not override:
        raise ResumeMismatch(f"session {session!r} has {stored}, not {wanted}; give override=True to change that")


def refuse_wrappers() -> None:
    """Flower's wrappers do not announce themselves to the strategy inside, so only the callers can tell."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(wrapper := frame.f_locals.get("self"), _WRAPPERS):
            raise Unsupported(
                f"{type(wrapper).__name__} adds its noise after the step, so the session would keep the weights and "
                f"moments without it; remove the wrapper, and give the strategy noise_multiplier="
                f"{wrapper.noise_multiplier:g} and clipping_norm={wrapper.clipping_norm:g}"
            )
        frame = frame.f_back
