"""A run's whole state, and its way to and from the wire."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from optstate import _extra
from optstate._arrays import Array, as_array, as_parameters, code_of, dtype_of, fit
from optstate._connection import StreamEnded
from optstate._saves import NO_RULE
from optstate._wire import Assembler, Run
from optstate.errors import InvalidArgument, blame
from optstate.v1 import service_pb2, session_pb2, state_pb2

Tensors: TypeAlias = Mapping[str, ArrayLike]
Hyperparameters: TypeAlias = Mapping[str, Any]

_IS_FLAG = {field.name: field.type == field.TYPE_BOOL for field in state_pb2.Hyperparameters.DESCRIPTOR.fields}


@dataclass
class State:
    """Everything that a run needs to continue. `Client.create` and `Session.upload` accept it unchanged.

    The dictionaries are keyed by tensor name. A tensor that is absent from `velocity` has none yet.
    """

    parameters: dict[str, Array] = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)
    rule: str = ""
    step: int = 0
    groups: list[Hyperparameters] = field(default_factory=list)
    group_of: dict[str, int] = field(default_factory=dict)
    velocity: dict[str, Array] = field(default_factory=dict)
    second_moment: dict[str, Array] = field(default_factory=dict)
    max_second_moment: dict[str, Array] = field(default_factory=dict)
    updates: dict[str, int] = field(default_factory=dict)
    probe_momentum: dict[str, float] = field(default_factory=dict)
    extra: Any = None
    worker_extra: dict[str, Any] = field(default_factory=dict)
    mean_gradient: dict[str, Array] = field(default_factory=dict)
    held: dict[str, Array] = field(default_factory=dict)


SLOTS = {
    attribute: slot
    for name, slot in state_pb2.Slot.items()
    if (attribute := name.removeprefix("SLOT_").lower()) in State.__annotations__ and attribute != "parameters"
}
"""The attributes of State that hold a parameter's other arrays. Each is named after its slot."""


def named(argument: str, tensors: Any) -> dict[str, Any]:
    """Checks that an argument maps names to values."""
    if not hasattr(tensors, "keys"):
        raise InvalidArgument(f"{argument} must map tensor names to arrays, but is a {type(tensors).__name__}")
    return dict(tensors)


def read_group(group: state_pb2.Hyperparameters) -> dict[str, Any]:
    return {field.name: value for field, value in group.ListFields()}


def write_group(group: Hyperparameters) -> state_pb2.Hyperparameters:
    message = state_pb2.Hyperparameters()
    for name, value in group.items():
        if name not in _IS_FLAG:
            raise InvalidArgument(f"{name!r} is neither an option nor a hyperparameter ({', '.join(_IS_FLAG)})")
        if value is None:
            continue
        try:
            if _IS_FLAG[name] and value not in (False, True):
                raise TypeError("it must be True or False")
            setattr(message, name, bool(value) if _IS_FLAG[name] else float(value))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name} is {value!r}: {error}") from error
    return message


def write_point(step: int | None, checkpoint: str | None, whole: bool = False) -> session_pb2.Point:
    if (step is not None) + (checkpoint is not None) + bool(whole) > 1:
        raise InvalidArgument("give a step or a checkpoint, not both" if not whole else "give `whole` alone")
    if whole:
        return session_pb2.Point(whole=True)
    with blame("step" if checkpoint is None else "checkpoint"):
        return session_pb2.Point(step=step, checkpoint=checkpoint)


def write_tensors(state: State) -> tuple[list[state_pb2.Tensor], list[Run]]:
    """Returns the descriptions and the values of a state's tensors."""
    for attribute in (*SLOTS, "group_of", "updates", "probe_momentum"):
        for name in getattr(state, attribute):
            if name not in state.parameters:
                raise InvalidArgument(f"{attribute} names {name!r}, which is not among the parameters")
    tensors, runs = [], []
    for buffer, arrays in ((False, state.parameters), (True, state.buffers)):
        for name, values in arrays.items():
            array = as_array(name, values) if buffer or state.rule == NO_RULE else as_parameters(name, values)
            with blame(f"tensor {name!r}"):
                tensor = state_pb2.Tensor(
                    name=name,
                    dtype=code_of(array.dtype),
                    shape=array.shape,
                    buffer=buffer,
                    group=state.group_of.get(name),
                    updates=state.updates.get(name),
                    probe_momentum=state.probe_momentum.get(name),
                )
            tensors.append(tensor)
            runs.append(Run(name, state_pb2.SLOT_PARAMETERS, array))
            for attribute, slot in SLOTS.items():
                if name in (given := getattr(state, attribute)):
                    runs.append(Run(name, slot, fit(name, given[name], array)))
    return tensors, runs


def write_state(state: State) -> tuple[state_pb2.State, list[Run]]:
    """Returns a state as a message without chunks, and the values that go in them."""
    tensors, runs = write_tensors(state)
    with blame("state"):
        message = state_pb2.State(
            rule=state.rule,
            step=state.step,
            groups=[write_group(group) for group in state.groups],
            tensors=tensors,
            extra=_extra.encode(state.extra),
            worker_extra={worker: _extra.encode(extra) for worker, extra in state.worker_extra.items()},
        )
    return message, runs


@dataclass
class Download:
    """A whole answer of DownloadState."""

    position: session_pb2.Position
    head: state_pb2.State
    values: Assembler

    @classmethod
    def receive(cls, replies: Iterator[bytes]) -> "Download":
        if (encoded := next(replies, None)) is None:
            raise StreamEnded
        first = service_pb2.DownloadStateResponse.FromString(encoded)
        head = first.state
        if head.rule == NO_RULE:  # The server calls them buffers, since no rule moves them.
            for tensor in head.tensors:
                tensor.buffer = False
        likes = {t.name: np.broadcast_to(np.zeros((), dtype_of(t.dtype)), tuple(t.shape)) for t in head.tensors}
        values = Assembler(likes)
        for reply in chain([encoded], replies):
            head.worker_extra.update(values.add_download(reply).worker_extra)
        return cls(first.position, head, values)

    def state(self) -> State:
        head, values = self.head, self.values.slot(state_pb2.SLOT_PARAMETERS)
        trained: Sequence[state_pb2.Tensor] = [tensor for tensor in head.tensors if not tensor.buffer]
        slots: dict[str, Any] = {attribute: self.values.slot(slot) for attribute, slot in SLOTS.items()}
        return State(
            parameters={tensor.name: values[tensor.name] for tensor in trained},
            buffers={tensor.name: values[tensor.name] for tensor in head.tensors if tensor.buffer},
            rule=head.rule,
            step=head.step,
            groups=[read_group(group) for group in head.groups],
            group_of={tensor.name: tensor.group for tensor in trained},
            updates={tensor.name: tensor.updates for tensor in trained},
            probe_momentum={t.name: t.probe_momentum for t in trained if t.HasField("probe_momentum")},
            extra=_extra.decode(head.extra),
            worker_extra={worker: _extra.decode(extra) for worker, extra in head.worker_extra.items()},
            **slots,
        )


def read_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Takes each value as a number, and names the metric that is not one."""
    if not hasattr(metrics, "items"):
        raise InvalidArgument(f"metrics must map names to numbers, but is a {type(metrics).__name__}")
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise InvalidArgument(f"in metrics, {name!r} needs a string for its name")
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InvalidArgument(f"in metrics, {name!r} is not one number: {error}") from error
    return numbers
