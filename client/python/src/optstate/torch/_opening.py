"""Opens the session of an optimizer, and refuses one that the script does not fit. A refusal changes nothing."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from optstate import _extra, errors
from optstate._arrays import Array
from optstate._client import Client
from optstate._options import take_settings
from optstate._session import Session
from optstate._state import Hyperparameters, State, read_group, write_point
from optstate.torch._recording.keeper import Terms
from optstate.v1.state_pb2 import SLOT_PARAMETERS, SLOT_PROBE

COMMITTED_AT = "committed_at"
"""The key of the harness state that holds the step count of the last whole iteration."""
DECLARED = "declared"
"""The key that holds the rule, tensors and hyperparameters which the last script made its optimizer with."""

_opened: "weakref.WeakValueDictionary[tuple[str, str], Tensor]" = weakref.WeakValueDictionary()
"""A parameter of each session that a harness has opened in this process."""


@dataclass
class Earlier:
    """The last whole state of a session that has gone on past it. It reads as a Session does."""

    point: dict[str, Any]
    """The arguments that name it."""
    step_count: int
    groups: list[Hyperparameters]
    parameters: dict[str, Array]
    probe: dict[str, Array]
    buffers: dict[str, Array]
    extra: Any


@dataclass
class Opening:
    session: Session
    earlier: Earlier | None = None
    overrides: dict[tuple[int, str], Any] = field(default_factory=dict)
    """The hyperparameters that the script declares anew, by group and name, if no loop's record sees to that."""
    is_reshaped: bool = False
    """The script's rule or tensors are to replace the session's."""


def committed(view: Session | Earlier) -> dict[str, Any]:
    """Returns what the last whole iteration recorded, if anything."""
    extra = view.extra
    return extra if isinstance(extra, dict) and COMMITTED_AT in extra else {}


def declaration(state: State) -> dict[str, Any]:
    return {"rule": state.rule, "groups": list(state.groups), "tensors": dict(state.group_of)}


def last_whole(session: Session) -> Earlier | None:
    """Returns the state at which the last iteration ended, unless that is the current one."""
    step = committed(session).get(COMMITTED_AT, session.step_count)
    point: dict[str, Any] = {"whole": True}
    if session.info().whole_step is None:
        if step == session.step_count:
            return None
        point = {"step": step}  # A client of release 0.1.0 did not mark its steps as unfinished.
    try:
        at = write_point(point.get("step"), None, "whole" in point)
        download = session._download([SLOT_PARAMETERS, SLOT_PROBE], at=at)
    except errors.StepNotKept as error:
        raise errors.StepNotKept(
            f"session {session.name!r} last committed a whole iteration at step {step}, which is no longer "
            f"kept; rewind it to a step that is ({error})",
            error.metadata,
        ) from error
    head, values = download.head, download.values.slot(SLOT_PARAMETERS)
    parameters = {tensor.name: values[tensor.name] for tensor in head.tensors if not tensor.buffer}
    return Earlier(
        point,
        download.position.step,
        [read_group(group) for group in head.groups],
        parameters,
        download.values.slot(SLOT_PROBE) or parameters,
        {tensor.name: values[tensor.name] for tensor in head.tensors if tensor.buffer},
        _extra.decode(head.extra),
    )


def open_session(
    client: Client, name: str, state: State, resume: bool | str, options: Mapping[str, Any], first: Tensor
) -> Opening:
    """Creates the session or opens it. `first` is one of the optimizer's parameters."""
    take_settings(dict(options))
    session = _existing(client, name) if resume else None
    if session is None:
        extra = None if resume == "harness" else {DECLARED: declaration(state)}
        session = client.create(name, state, resume=bool(resume), extra=extra, **options)
        if not session.resumed:
            _opened[client.address, name] = first
            return Opening(session)
    if resume == "harness":
        # Lightning's lr_find makes an optimizer for its search, and then another with the rate that it found.
        if _opened.get((client.address, name)) is not first:
            session = _ask_server(client, session, state, options)
        _opened[client.address, name] = first
        return Opening(session)
    if session.rule == "none":
        raise errors.ResumeMismatch(f"session {name!r} holds the saves of a Run; resume it with optstate.torch.Run")
    opening, terms = Opening(session, last_whole(session)), Terms(name, bool(options.get("override")))
    view = opening.earlier or session
    extra = view.extra
    if isinstance(extra, dict) and DECLARED in extra:
        opening.is_reshaped = _compare_tensors(view, session.rule, extra[DECLARED]["tensors"], state, terms)
        if COMMITTED_AT not in extra:
            opening.overrides = _compare_groups(extra[DECLARED]["groups"], view.groups, state.groups, terms)
    elif view.step_count == 0 and not extra:
        _adopt_weights(opening, state, terms)
    else:
        _resume_undeclared(client, opening, state, options)
    return opening


def _existing(client: Client, name: str) -> Session | None:
    try:
        return client.open(name)
    except errors.SessionNotFound:
        return None


def _ask_server(client: Client, session: Session, state: State, options: Mapping[str, Any]) -> Session:
    """Has the server compare the script with the session's creation. With an override, it changes the session."""
    buffers = {name: array for name, array in session.buffers.items() if name not in state.parameters}
    session.close()
    return client.create(session.name, replace(state, buffers=buffers), resume=True, **options)


def _resume_undeclared(client: Client, opening: Opening, state: State, options: Mapping[str, Any]) -> None:
    """Resumes a session of release 0.1.0, or of another client. Only the server knows how those began."""
    try:
        opening.session = _ask_server(client, opening.session, state, {**options, "override": False})
    except errors.ResumeMismatch:
        if not options.get("override"):
            raise
        session = client.open(opening.session.name)
        if opening.earlier:
            session.rewind(**opening.earlier.point)
        opening.session, opening.earlier = _ask_server(client, session, state, options), None


def _adopt_weights(opening: Opening, state: State, terms: Terms) -> None:
    """Takes up a session that holds only weights, as an import does. The script says which of them train."""
    session = opening.session
    stored = {**session.buffers, **session.parameters}
    if not any(name in stored for name in state.parameters) and not terms.override:
        raise errors.ResumeMismatch(
            f"session {session.name!r} has tensors such as {next(iter(stored))!r}, and none of the optimizer's, such "
            f"as {next(iter(state.parameters))!r}; give the optimizer the named_parameters() of the same model"
        )
    if session.rule != state.rule:
        terms.differs(f"its rule is {session.rule}, not {state.rule}")
    for name, array in state.parameters.items():
        if name not in stored:
            terms.differs(f"it has no tensor {name!r}")
        elif array.size and stored[name].shape != array.shape:
            terms.differs(f"{name!r} has shape {stored[name].shape}, not {array.shape}")
    if len(state.groups) == len(session.groups):
        _compare_groups(session.groups, session.groups, state.groups, terms)
    elif all(group["lr"] != session.groups[0]["lr"] for group in state.groups):
        terms.differs(f"lr was {session.groups[0]['lr']}, not {state.groups[0]['lr']}")
    opening.overrides = {
        (index, key): value for index, group in enumerate(state.groups) for key, value in group.items()
    }
    opening.is_reshaped = True


def _compare_tensors(
    view: Session | Earlier, rule: str, declared: Mapping[str, int], state: State, terms: Terms
) -> bool:
    """Returns whether the script's rule or tensors differ, under an override."""
    stored = view.parameters
    found = [f"its rule is {rule}, not {state.rule}"] if rule != state.rule else []
    for name, array in state.parameters.items():
        if name not in stored:
            found.append(f"it has no tensor {name!r}")
        elif (
            array.size and stored[name].size and (stored[name].shape, stored[name].dtype) != (array.shape, array.dtype)
        ):
            was, now = (f"{values.dtype} of shape {values.shape}" for values in (stored[name], array))
            found.append(f"{name!r} was {was} when the run stopped, not {now} (a grown one must be built at that size)")
        elif declared.get(name, state.group_of[name]) != state.group_of[name]:
            found.append(f"{name!r} was in group {declared[name]}, not {state.group_of[name]}")
    found += [f"its tensor {name!r} is missing" for name in declared if name not in state.parameters]
    if found:
        terms.differs("; ".join(found[:3]))
    return bool(found)


def _compare_groups(
    declared: Sequence[Hyperparameters],
    current: Sequence[Hyperparameters],
    wanted: Sequence[Hyperparameters],
    terms: Terms,
) -> dict[tuple[int, str], Any]:
    changed = {}
    for index, (old, now, new) in enumerate(zip(declared, current, wanted, strict=False)):
        for key, value in new.items():
            if old.get(key, value) != value and now.get(key) != value:
                terms.differs(f"{key}{f' of group {index}' * (len(wanted) > 1)} was {old[key]!r}, not {value!r}")
                changed[index, key] = value
    return changed
