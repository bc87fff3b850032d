"""Keyword options that several calls share."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from google.protobuf.duration_pb2 import Duration

from optstate._arrays import HALF
from optstate._blocks import ENCODINGS
from optstate._state import Hyperparameters, write_group
from optstate.errors import InvalidArgument, blame
from optstate.v1 import service_pb2, session_pb2

Wire: TypeAlias = str | tuple[str | None, str | None] | None
"""The narrow type in which values travel: one for both directions, or (gradients, replies)."""

_DURABILITY = {"step": session_pb2.DURABILITY_STEP, "checkpoint": session_pb2.DURABILITY_CHECKPOINT}
_AGGREGATES = {
    "mean": session_pb2.AGGREGATE_MEAN,
    "median": session_pb2.AGGREGATE_MEDIAN,
    "trimmed": session_pb2.AGGREGATE_TRIMMED,
}
_RETENTION = {"keep_bytes": "bytes", "keep_snapshots": "snapshots", "keep_every": "keep_every"}
_DURATIONS = ("deadline", "worker_timeout")
ROUND_SETTINGS = (
    *("workers", "quorum", "max_staleness", *_DURATIONS),
    *("aggregate", "trim", "clip", "max_weight", "outlier", "fragments"),
)
_FOR_EVER = timedelta(days=100 * 365)


def read_wire(wire: Wire) -> tuple[str | None, str | None]:
    """Returns the types of gradients and of replies."""
    gradients, replies = wire if isinstance(wire, tuple) and len(wire) == 2 else (wire, wire)
    if any(name not in (None, *HALF, *ENCODINGS) for name in (gradients, replies)):
        raise InvalidArgument(
            f"wire is {wire!r}; give 'bfloat16', 'float16', 'int8', 'int4' or None, or a pair (gradients, replies)"
        )
    return gradients, replies


def _duration(seconds: float | timedelta) -> Duration:
    if not isinstance(seconds, timedelta):
        seconds = timedelta(seconds=min(float(seconds + 0), _FOR_EVER.total_seconds()))
    duration = Duration()
    duration.FromTimedelta(seconds)
    return duration


def write_wait(wait_for: float | timedelta | None) -> Duration | None:
    if wait_for is None:
        return None
    with blame(f"wait_for is {wait_for!r}"):
        duration = _duration(wait_for)
        if duration.ToNanoseconds() <= 0:
            raise ValueError("it must be a number of seconds above 0, or math.inf")
    return duration


def _choose(value: Any, choices: Mapping[str, Any]) -> Any:
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"it must be {', '.join(others)} or {last}")
    return choices[value]


def _replace_best(retention: session_pb2.Retention, wanted: Any) -> None:
    if not isinstance(wanted, Mapping):
        raise ValueError("it must map metrics to 'min' or 'max', as {'val_loss': 'min'} does")
    retention.keep_best.update(dict.fromkeys(retention.keep_best, "off") | dict(wanted))


def take_settings(options: dict[str, Any], base: session_pb2.Settings | None = None) -> session_pb2.Settings | None:
    """Removes the settings from keyword options, and lays them over `base`. Returns None if there are none."""
    taken = {name: options.pop(name, None) for name in ("durability", "keep_best", *_RETENTION, *ROUND_SETTINGS)}
    given = {name: value for name, value in taken.items() if value is not None}
    if not given:
        return None
    settings = session_pb2.Settings()
    if base:
        settings.CopyFrom(base)
    for name, value in given.items():
        with blame(f"{name} is {value!r}"):
            if name == "durability":
                settings.durability = _choose(value, _DURABILITY)
            elif name == "keep_best":
                _replace_best(settings.retention, value)
            elif name in _RETENTION:
                setattr(settings.retention, _RETENTION[name], value)
            elif name in _DURATIONS:
                getattr(settings.rounds, name).CopyFrom(_duration(value))
            else:
                setattr(settings.rounds, name, _choose(value, _AGGREGATES) if name == "aggregate" else value)
    return settings


def take_settings_and_wire(options: dict[str, Any], wire: Wire) -> session_pb2.Settings | None:
    """Is `take_settings`, with the `wire` as one more if it quantizes the replies."""
    settings, (_, replies) = take_settings(options), read_wire(wire)
    if replies in ENCODINGS:
        settings = settings or session_pb2.Settings()
        settings.rounds.wire = ENCODINGS[replies]
    return settings


def read_round_settings(rounds: session_pb2.Rounds) -> dict[str, Any]:
    """Returns those that are set, as the keywords that would set them."""
    words: dict[str, Mapping[str, int]] = {"aggregate": _AGGREGATES, "wire": ENCODINGS}
    settings: dict[str, Any] = {}
    for field, value in rounds.ListFields():
        if field.name in words:
            settings[field.name] = next((word for word, code in words[field.name].items() if code == value), value)
        elif field.name in ROUND_SETTINGS:
            settings[field.name] = value.ToNanoseconds() / 1e9 if field.name in _DURATIONS else value
    return settings


def write_changes(
    rule: str | None, velocity: str, groups: Sequence[Hyperparameters], hyperparameters: Mapping[str, Any]
) -> service_pb2.Changes:
    if velocity not in ("keep", "convert", "zero"):
        raise InvalidArgument(f"velocity is {velocity!r}; it must be 'keep', 'convert' or 'zero'")
    return service_pb2.Changes(
        rule=rule,
        convert_velocity=velocity == "convert",
        zero_velocity=velocity == "zero",
        hyperparameters=write_group(hyperparameters) if hyperparameters else None,
        groups=[write_group(group) for group in groups],
    )
