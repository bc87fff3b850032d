"""Keyword options that several calls share."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np

from optstate._arrays import HALF, dtype_named
from optstate._state import Hyperparameters, write_group
from optstate.errors import InvalidArgument, blame
from optstate.v1 import service_pb2, session_pb2

Wire: TypeAlias = str | tuple[str | None, str | None] | None
"""The half-precision type in which values travel: one for both directions, or (gradients, replies)."""

_DURABILITY = {"step": session_pb2.DURABILITY_STEP, "checkpoint": session_pb2.DURABILITY_CHECKPOINT}
_RETENTION = {"keep_bytes": "bytes", "keep_snapshots": "snapshots"}
_ROUNDS = ("workers", "quorum", "deadline", "max_staleness")


def read_wire(wire: Wire) -> list[np.dtype[Any] | None]:
    """Returns the types of gradients and of replies."""
    pair = wire if isinstance(wire, tuple) and len(wire) == 2 else (wire, wire)
    if any(name is not None and name not in HALF for name in pair):
        raise InvalidArgument(f"wire is {wire!r}; give 'bfloat16', 'float16' or None, or a pair (gradients, replies)")
    return [None if name is None else dtype_named(str(name)) for name in pair]


def take_settings(options: dict[str, Any], base: session_pb2.Settings | None = None) -> session_pb2.Settings | None:
    """Removes the settings from keyword options, and lays them over `base`. Returns None if there are none."""
    taken = {name: options.pop(name, None) for name in ("durability", *_RETENTION, *_ROUNDS)}
    given = {name: value for name, value in taken.items() if value is not None}
    if not given:
        return None
    settings = session_pb2.Settings()
    if base:
        settings.CopyFrom(base)
    for name, value in given.items():
        with blame(f"{name} is {value!r}"):
            if name == "durability":
                if value not in _DURABILITY:
                    raise ValueError("it must be 'step' or 'checkpoint'")
                settings.durability = _DURABILITY[value]
            elif name == "deadline":
                settings.rounds.deadline.FromTimedelta(
                    value if isinstance(value, timedelta) else timedelta(seconds=value)
                )
            elif name in _RETENTION:
                setattr(settings.retention, _RETENTION[name], value)
            else:
                setattr(settings.rounds, name, value)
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
