"""Keeps a model's parameters and a session in agreement. It exists on the first rank only."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from optstate import errors
from optstate._arrays import Array
from optstate._client import Client
from optstate._session import Session
from optstate._state import Hyperparameters, State
from optstate.torch._names import Names
from optstate.torch._tensors import edits, merge, same_bits, suspects, to_array, to_state, with_edits, write

T = TypeVar("T")

COMMITTED_AT = "committed_at"
"""The key of the harness state that holds the step count of the last whole iteration."""


def committed(session: Session) -> dict[str, Any]:
    """Returns what the last whole iteration recorded, if anything."""
    extra = session.extra
    return extra if isinstance(extra, dict) and COMMITTED_AT in extra else {}


def _return_to_commit(session: Session) -> None:
    step = committed(session).get(COMMITTED_AT, session.step_count)
    if session.step_count > step + 1:
        warnings.warn(
            f"session {session.name!r} is at step {session.step_count}, and returns to step {step}, the last that "
            "batches() or commit() recorded; the later steps stay as an automatic checkpoint",
            stacklevel=1,
        )
    if step != session.step_count:
        try:
            session.rewind(step=step)
        except errors.StepNotKept as error:
            raise errors.StepNotKept(
                f"session {session.name!r} last committed a whole iteration at step {step}, which is no longer "
                f"kept; commit more often or raise keep_bytes ({error})",
                error.metadata,
            ) from error


def open_session(client: Client, name: str, state: State, resume: bool | str, options: Mapping[str, Any]) -> Session:
    """Creates the session, or with `resume=True` returns it to its last whole iteration."""
    earlier = None
    if resume is True and options.get("override") and any(found.name == name for found in client.sessions(name)):
        earlier = client.open(name)
        _return_to_commit(earlier)
    session = client.create(name, state, resume=bool(resume), **options)
    if earlier and earlier.timeline != session.timeline:
        # The new hyperparameters stand in place of the recorded ones, and the attached buffers carry over.
        buffers = {key: array for key, array in earlier.buffers.items() if key not in session.buffers}
        if record := committed(session):
            session.amend(add=State(buffers=buffers), extra={**record, "groups": None})
    elif resume is True:
        _return_to_commit(session)
    return session


class Link:
    def __init__(self, session: Session, names: Names, *, adopt: bool) -> None:
        """With `adopt`, the session is the truth about the model. Otherwise nothing is until an upload."""
        self.session = session
        self.adopted = adopt
        self._names = names
        self._written: dict[str, Array] = {}
        if not session.resumed:
            self._assume_written()
        self._position = session.step_count, session.timeline
        self._interrupted = False

    @property
    def step_count(self) -> int:
        """The step that the model is at."""
        return self._position[0]

    def show(self) -> list[str]:
        """Writes to the model what has changed in the session, and returns the names."""
        probe, written = self.session.probe, self._written
        values = [
            (name, parameter, array)
            for name, parameter in self._names.parameters.items()
            if (array := probe.get(name)) is not None and array is not written.get(name)
        ]
        write(values)
        written.update({name: array for name, _, array in values})
        return [value[0] for value in values]

    def reload(self, step: int | None, checkpoint: str | None) -> None:
        """Takes a kept state, or the server's current one, as the truth."""
        if step is None and checkpoint is None:
            self.session.refresh()
        else:
            self.session.rewind(step=step, checkpoint=checkpoint)
        self._position = self.session.step_count, self.session.timeline
        self._written, self._interrupted, self.adopted = {}, False, True

    def edits(self) -> dict[str, Tensor]:
        """Marks the elements that the caller has changed, in the parameters that have any."""
        return self._edited(edits)

    def _edited(self, find: Callable[[str, Tensor, Array], T | None]) -> dict[str, T]:
        written, parameters = self._written, self._names.parameters
        values = suspects([(name, tensor, written[name]) for name, tensor in parameters.items() if name in written])
        return {value[0]: found for value in values if (found := find(*value)) is not None}

    def settle(self) -> None:
        """Makes sure that the session is where the model is, undoing a step that never reached the model."""
        session, step = self.session, self.step_count
        if self._interrupted:
            session.refresh()
            if session.step_count == step + 1:
                session.rewind(step=step)
            if session.step_count == step:
                self._position = step, session.timeline
            self._interrupted = False
        if (session.step_count, session.timeline) != self._position:
            raise errors.StaleStep(
                f"the model is at step {step}, but session {session.name!r} was moved to step {session.step_count}; "
                "call the optimizer's reload() to continue from there"
            )

    def upload(self, state: State, groups: Sequence[Hyperparameters]) -> bool:
        """Replaces the session's tensors. Returns whether the model held a point that is no longer the probe."""
        session = self.session
        # The step brings the current hyperparameters, so a state that differs only in those is not another.
        count = max(len(groups), max(self._names.group_of.values()) + 1)
        state = replace(
            state,
            group_of=self._names.group_of,
            groups=[*session.groups, *groups[len(session.groups) :]][:count],
        )
        if self.adopted:
            record = committed(session)
            state.buffers = dict(session.buffers)
            state.extra = {**record, COMMITTED_AT: state.step} if record else session.extra
        earlier = self._written
        self._move(lambda: session.upload(state, if_different=True), self._assume_written)
        self.adopted = True
        return self._rest_edits(earlier)

    def prepare(self) -> bool:
        """Under nesterov, sends the caller's edits. Returns whether the model held a point that is not the probe."""
        return self._rest_edits({})

    def _rest_edits(self, earlier: Mapping[str, Array]) -> bool:
        """An edited element of the probe becomes a parameter at rest, which is its own probe."""
        session, parameters = self.session, self._names.parameters
        if session.rule != "nesterov":
            return False
        masks = self.edits()
        stale = [
            name
            for name in masks
            if any(
                name in known and edits(name, parameters[name], known[name]) is None
                for known in (session.parameters, earlier)
            )
        ]
        write((name, parameters[name], session.probe[name]) for name in stale)
        for name in stale:
            del masks[name]
        if masks:
            state = session.state()
            for name, mask in masks.items():
                state.parameters[name] = merge(mask, parameters[name], state.parameters[name])
                if name in state.velocity:
                    state.velocity[name] = np.where(mask.numpy(), 0, state.velocity[name])
            self._move(lambda: session.upload(state), self._assume_written)
        return bool(stale)

    def step(self, groups: Sequence[Hyperparameters], metrics: Mapping[str, float]) -> list[str]:
        """Applies the model's gradients, and returns the names of the parameters that it wrote."""
        gradients = {}
        for name, parameter in self._names.in_groups.items():
            if (gradient := parameter.grad) is not None:
                if gradient.layout != torch.strided:
                    raise errors.Unsupported(
                        f"parameter {name!r} has a sparse gradient; build its layer with sparse=False"
                    )
                gradients[name] = to_state(gradient, parameter)
        changes = self._changes(groups, {})
        return self._move(lambda: self.session.step(gradients, metrics=metrics, **changes), self.show)

    def amend(self, groups: Sequence[Hyperparameters], buffers: Mapping[str, Tensor], **extra: Any) -> list[str]:
        """Commits the model as it is, and returns the names of the parameters that it wrote."""
        changes = self._changes(groups, {name: to_array(buffer) for name, buffer in buffers.items()})
        return self._move(lambda: self.session.amend(**changes, **extra), self.show)

    def _changes(self, groups: Sequence[Hyperparameters], buffers: Mapping[str, Array]) -> dict[str, Any]:
        """Returns the arguments of a step that bring the session up to date with the caller."""
        stored, parameters = self.session.parameters, self._names.parameters
        for name in stored.keys() - self._written.keys():
            raise errors.ResumeMismatch(
                f"session {self.session.name!r} also trains {name!r}; call add_param_group as the earlier run did"
            )
        added = State()
        for name, parameter in parameters.items():
            if name not in stored:
                added.parameters[name] = to_state(parameter, parameter)
                added.group_of[name] = self._names.group_of[name]
        edited = {} if self.session.rule == "nesterov" else self._edited(with_edits)
        edited = {name: values for name, values in edited.items() if name in stored}
        kept, changed = self.session.buffers, {}
        for name, array in buffers.items():
            if name not in kept:
                added.buffers[name] = array
            elif not same_bits(array, kept[name]):
                changed[name] = array
        return {
            "groups": groups,
            "parameters": edited or None,
            "buffers": changed or None,
            "add": added if added.parameters or added.buffers else None,
        }

    def _move(self, request: Callable[[], object], then: Callable[[], T]) -> T:
        """Makes a request and follows it up. Ctrl-C gives both or, once `settle` has undone the request, neither."""
        self._interrupted = True
        try:
            request()
            self._position, self._interrupted = (self.session.step_count, self.session.timeline), False
            return then()
        except errors.Error as error:
            self._interrupted = isinstance(error, errors.OutcomeUnknown)
            raise
        except KeyboardInterrupt:
            if not self._interrupted:
                then()
            raise

    def _assume_written(self) -> None:
        self._written = dict(self.session.probe)
