"""Keeps a model's parameters and a session in agreement. It exists on the first rank only."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optstate import errors
from optstate._arrays import Array
from optstate._session import Session
from optstate._state import Hyperparameters, State
from optstate.torch._binding import Binding
from optstate.torch._buffers import Buffers
from optstate.torch._names import Names
from optstate.torch._opening import COMMITTED_AT, DECLARED, Earlier, committed, last_whole
from optstate.torch._tensors import edits, initial_values, merge, to_state, write

T = TypeVar("T")


class Link:
    def __init__(self, session: Session, earlier: Earlier | None, names: Names, *, adopt: bool, probes: bool) -> None:
        """With `adopt`, the session is the truth about the model. Otherwise nothing is until an upload."""
        self.session = session
        self.adopted = adopt
        self.has_past = session.resumed
        """The session's state is not just what this process has sent."""
        self.is_ahead = False
        """This process has changed the session since it took its state."""
        self._earlier, self._probes = earlier, probes
        self._names, self._binding, self._buffers = names, Binding(names.parameters), Buffers()
        if not session.resumed:
            self._assume_written()
        self._position = session.step_count, session.timeline
        self._interrupted = False

    @property
    def view(self) -> Session | Earlier:
        """The state that the model is at. After a kill the session is past it, until `settle` returns it there."""
        return self._earlier or self.session

    @property
    def step_count(self) -> int:
        """The step that the model is at."""
        return self._earlier.step_count if self._earlier else self._position[0]

    def state(self) -> State:
        if self._earlier:
            return self.session.state(**self._earlier.point)
        self.settle()
        return self.session.state()

    def show(self) -> list[str]:
        """Writes to the model what has changed in the session, and returns the names."""
        return self._binding.show(self.view.probe)

    def show_all(self, *, fitting: bool = False) -> list[str]:
        """Writes the whole model, whatever the script has done to it. With `fitting`, where the shapes allow."""
        arrays, parameters = self.view.probe, self._names.parameters
        if fitting:
            arrays = {**self.view.buffers, **arrays}
            arrays = {
                n: arrays[n]
                for n, p in parameters.items()
                if n in arrays and (is_lazy(p) or p.shape == arrays[n].shape)
            }
        self._binding.written = {}
        self._names.retired.clear()
        return self._binding.show(arrays)

    def reload(self, step: int | None, checkpoint: str | None) -> None:
        """Takes a kept state, or the server's last whole one, as the truth."""
        if step is None and checkpoint is None:
            self.session.refresh()
        else:
            self.session.rewind(step=step, checkpoint=checkpoint)
        self._earlier, self._position = last_whole(self.session), (self.session.step_count, self.session.timeline)
        self._interrupted, self.is_ahead, self.adopted, self.has_past = False, False, True, True

    def return_to_whole(self) -> None:
        """Undoes the steps of an iteration that has not ended."""
        if earlier := self._earlier:
            session = self.session
            if session.step_count > earlier.step_count + 1 and not committed(earlier).get("in a loop"):
                warnings.warn(
                    f"session {session.name!r} is at step {session.step_count}, and returns to step "
                    f"{earlier.step_count}, the last that commit() recorded; the later steps stay as the "
                    f"automatic checkpoint 'before-rewind-unfinished-{session.step_count}'",
                    stacklevel=1,
                )
            session.rewind(**earlier.point)
            self._earlier, self._position = None, (session.step_count, session.timeline)
            self._binding.assume({name: session.probe[name] for name in self._binding.written.keys() & session.probe})

    def edits(self) -> dict[str, Tensor]:
        """Marks the elements that the caller has changed, in the parameters that have any."""
        return self._binding.edits()

    def settle(self) -> None:
        """Makes sure that the session is where the model is, undoing a step that never reached the model."""
        self.return_to_whole()
        session, step = self.session, self.step_count
        if self._interrupted:
            session.refresh()
            if session.step_count == step + 1:
                self._undo(step)
            if session.step_count == step:
                self._position = step, session.timeline
            self._interrupted = False
        if (session.step_count, session.timeline) != self._position:
            raise errors.StaleStep(
                f"the model is at step {step}, but session {session.name!r} was moved to step {session.step_count}; "
                "call the optimizer's reload() to continue from there"
            )

    def upload(self, state: State, groups: Sequence[Hyperparameters], *, unfinished: bool) -> bool:
        """Replaces the session's tensors. Returns whether the model held a point that is no longer the probe."""
        session = self.session
        # The step brings the current hyperparameters, so a state that differs only in those is not another.
        group_of = {name: self._names.group_of[name] for name in state.parameters}
        count = max(len(groups), max(group_of.values()) + 1)
        kept = session.groups if session.rule == state.rule else []
        state = replace(state, group_of=group_of, groups=[*kept, *groups[len(kept) :]][:count])
        extra = session.extra
        if self.adopted:
            record = committed(session)
            # What the script no longer trains may be a part of its model still.
            others = {**session.buffers, **(session.parameters if not session.step_count else {})}
            state.buffers = {name: array for name, array in others.items() if name not in state.parameters}
            state.extra = {**record, COMMITTED_AT: state.step} if record else extra
        elif isinstance(extra, dict) and extra.keys() == {DECLARED}:
            state.extra = extra
        earlier = self._binding.written
        self._move(lambda: session.upload(state, if_different=True, unfinished=unfinished), self._assume_written)
        self._names.retired.clear()
        self.adopted = True
        return self._rest_edits(earlier, unfinished=unfinished)

    def prepare(self, *, unfinished: bool) -> bool:
        """Under a rule with a probe, sends the caller's edits. Returns whether the model held another point."""
        return self._rest_edits({}, unfinished=unfinished)

    def _rest_edits(self, earlier: Mapping[str, Array], *, unfinished: bool) -> bool:
        """An edited element of the probe becomes a parameter at rest, which is its own probe."""
        session, parameters = self.session, self._names.parameters
        if not self._probes:
            return False
        for name in self._names.retired:
            self._binding.written.pop(name, None)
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
            self._move(lambda: session.upload(state, unfinished=unfinished), self._assume_written)
        return bool(stale)

    def step(self, groups: Sequence[Hyperparameters], buffers: Mapping[str, Tensor], **options: Any) -> list[str]:
        """Applies the model's gradients, and returns the names of the parameters that it wrote."""
        gradients = {}
        for name, parameter in self._names.in_groups.items():
            if (gradient := parameter.grad) is not None:
                if gradient.layout != torch.strided:
                    raise errors.Unsupported(
                        f"parameter {name!r} has a sparse gradient; build its layer with sparse=False"
                    )
                gradients[name] = to_state(gradient, parameter)
        changes = self._changes(groups, buffers, are_all=False)
        return self._move(lambda: self.session.step(gradients, **changes, **options), self._show_sent)

    def amend(
        self, groups: Sequence[Hyperparameters], buffers: Mapping[str, Tensor] | None, **options: Any
    ) -> list[str]:
        """Commits the model as it is, and returns the names of the parameters that it wrote.

        `buffers` are all that the session is to have. With None, they stay.
        """
        changes = self._changes(groups, buffers or {}, are_all=buffers is not None)
        return self._move(lambda: self.session.amend(**changes, **options), self._show_sent)

    def _show_sent(self) -> list[str]:
        self._names.retired.clear()
        return self.show()

    def _changes(
        self, groups: Sequence[Hyperparameters], buffers: Mapping[str, Tensor], *, are_all: bool
    ) -> dict[str, Any]:
        """Returns the arguments of a step that bring the session up to date with the caller."""
        session, names, written = self.session, self._names, self._binding.written
        stored, kept = session.parameters, session.buffers
        added, removed = State(), []
        for name in stored.keys() - written.keys() - names.retired.keys():
            if stored[name].size or name not in names.parameters:
                raise errors.ResumeMismatch(
                    f"session {session.name!r} also trains {name!r}; call add_param_group as the earlier run did"
                )
        for name, parameter in names.in_groups.items():
            array = stored.get(name)
            is_new = array is None or name in names.retired
            if is_new or (not array.size and not is_lazy(parameter) and parameter.shape != array.shape):  # type: ignore[union-attr]
                added.parameters[name] = initial_values(parameter)
                added.group_of[name] = names.group_of[name]
                removed += [name] * (array is not None or name in kept)
                written.pop(name, None)
        edited = {} if self._probes else self._binding.edited()
        changed: dict[str, Array] = {}
        if buffers or are_all:
            added.buffers, changed = self._buffers.compare(buffers, kept)
            removed += [name for name in added.buffers if name in kept or name in stored]
            if are_all:
                removed += sorted(kept.keys() - buffers.keys() - added.parameters.keys())
        return {
            "groups": groups,
            "parameters": {name: values for name, values in edited.items() if name in stored} or None,
            "buffers": changed or None,
            "add": added if added.parameters or added.buffers else None,
            "remove": removed,
        }

    def _undo(self, step: int) -> None:
        try:
            self.session.rewind(step=step)
        except errors.StepNotKept as error:  # It was not the first step of its iteration.
            raise errors.StaleStep(
                f"a step of session {self.session.name!r} was broken off within an iteration; call the optimizer's "
                "reload() to return to the end of the last one"
            ) from error

    def _move(self, request: Callable[[], object], then: Callable[[], T]) -> T:
        """Makes a request and follows it up. Ctrl-C gives both or, once `settle` has undone the request, neither."""
        self._interrupted = self.is_ahead = True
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
        self._binding.assume(self.session.probe)
