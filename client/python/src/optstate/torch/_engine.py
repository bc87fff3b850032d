"""What an optimizer does on every rank: the first works through its Link, and the others follow."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optstate import errors
from optstate._client import Client, connect
from optstate._connection import Writer
from optstate._history import History
from optstate._session import Session
from optstate._state import Hyperparameters, State
from optstate.torch._dialect import Dialect, Entries, Group
from optstate.torch._lazy_state import LazyState
from optstate.torch._link import Link
from optstate.torch._names import Names
from optstate.torch._opening import DECLARED, committed, declaration, open_session
from optstate.torch._ranks import Ranks
from optstate.torch._recording.script import two_sessions
from optstate.torch._recording.settings import assign
from optstate.torch._tensors import differing

_thread = threading.local()


class Engine:
    def __init__(self, dialect: Dialect, groups: Callable[[], list[Group]], ranks: Ranks) -> None:
        self.dialect = dialect
        self.groups = groups
        self.ranks = ranks
        self.names = Names()
        self.state = LazyState(self._download, lambda: self.step_count > 0, dialect.state_keys)
        self.link: Link | None = None
        self.name = ""
        self.step_count = 0
        self.steps_made = 0
        """By this process."""
        self.resumes = False
        """The caller gave resume=True."""
        self.has_record = False
        """A loop marks the ends of iterations, so a step alone leaves its iteration unfinished."""
        self.is_reshaped = False
        """The script's rule or tensors have yet to replace the session's."""
        self._adopted_at_start = False
        self._first_step = 0
        self._stored_names: set[str] = set()
        self._stored_groups: Sequence[Group] = ()
        """The session's, unless a loop's record has them."""
        self._overrides: dict[tuple[int, str], Any] = {}
        self._declaration: dict[str, Any] = {}
        self._is_declared = True
        self._holds_true_parameters = False

    @property
    def just_resumed(self) -> bool:
        """The model holds what the server had, and no step has followed."""
        return self._adopted_at_start and not self.steps_made

    def open(self, client: Client | None, name: str, resume: bool | str, options: Mapping[str, Any]) -> None:
        if resume not in (False, True, "harness"):
            raise errors.InvalidArgument(f"resume is {resume!r}; it must be False, True or 'harness'")
        groups, parameters = self.hyperparameters(), self.names.parameters
        self.ranks.locate(*(parameter.device for parameter in parameters.values()))
        sessions = self.ranks.gather(name)

        def start() -> tuple[str, bool, bool, dict[tuple[int, str], Any]]:
            if not isinstance(client, Client):
                raise errors.InvalidArgument(f"client is {client!r}; give optstate.connect(...) or optstate.local(...)")
            if len(set(sessions)) > 1:
                raise errors.InvalidArgument("the ranks name different sessions; to step apart, pass distributed=False")
            state = self.dialect.state({}, parameters)
            state.groups, state.group_of = groups, self.names.group_of
            opening = open_session(client, name, state, resume, options, next(iter(parameters.values())))
            session = opening.session
            adopt = not (resume == "harness" and session.resumed)
            self.link = Link(session, opening.earlier, self.names, adopt=adopt, probes=self.dialect.probes)
            if resume != "harness":
                self._declaration, extra = {DECLARED: declaration(state)}, self.link.view.extra
                is_ours = extra is None or (isinstance(extra, dict) and extra.keys() == {DECLARED})
                self._is_declared = not is_ours or extra == self._declaration
            return client.address, session.resumed, opening.is_reshaped, opening.overrides

        self._address, resumed, self.is_reshaped, self._overrides = self.ranks.lead(start)
        self._client, self.name, self.resumes = client, name, resume is True
        if resumed and resume == "harness":
            self.state.replace({})
        elif resumed:
            self.adopt(keeps_shape=True)
            self._adopted_at_start, self._first_step = True, self.step_count

    def leader(self) -> Link:
        assert self.link
        return self.link

    def session(self) -> Session:
        """Returns the session, at the state that the model is at."""
        link = self.leader()
        link.return_to_whole()
        return link.session

    def hyperparameters(self) -> list[Hyperparameters]:
        self.names.update(self.groups())
        return [self.dialect.hyperparameters(group) for group in self.groups()]

    def trained(self) -> dict[str, Tensor]:
        """Returns the parameters that the session has, or will have with the next change."""
        names = self.names
        names.update(self.groups())
        return {
            name: parameter
            for name, parameter in names.parameters.items()
            if (name in names.in_groups or name in self._stored_names) and not is_lazy(parameter)
        }

    def stored_parameters(self) -> set[str]:
        """Returns the names of the session's parameters that the script trains, or may come to."""
        stored = set(self.leader().view.parameters)
        return stored & self.names.parameters.keys() if self.is_reshaped else stored

    def adopt(self, *, keeps_shape: bool = False) -> None:
        """Gives the model the state that the link has taken. The groups are left to a loop's record, if it has them."""

        def describe() -> tuple[int, bool, list[Group], set[str]]:
            view = self.leader().view
            record, groups = committed(view), [dict(group) for group in view.groups]
            for (index, key), value in self._overrides.items():
                groups += [{}] * (index + 1 - len(groups))
                groups[index] = groups[index] | {key: value}
            is_recorded = "format" in record or record.get("groups")
            torch_groups = [] if is_recorded else [self.dialect.group(group) for group in groups]
            return view.step_count, bool(record), torch_groups, set(view.parameters)

        if not keeps_shape:
            self.is_reshaped, self._overrides = False, {}
        self.step_count, self.has_record, self._stored_groups, self._stored_names = self.ranks.lead(describe)
        self._write_model()
        for group, stored in zip(self.groups(), self._stored_groups, strict=False):
            for key, value in stored.items():
                if value != (None, None):
                    assign(group, key, value)

    def put_back(self) -> None:
        """Returns the model and the state to the end of the last iteration, whatever the script has done since."""
        if self.ranks.lead(lambda: self.leader().is_ahead):
            self.ranks.lead(lambda: self.leader().reload(None, None))
            self.step_count = self.ranks.lead(lambda: self.leader().step_count)
        self._write_model()

    def adopt_parameters(self) -> None:
        """Restores the parameters that were just added, if the run that is being resumed had added them too."""
        known = len(self.names.parameters)
        self.names.update(self.groups())
        if self._stored_names.intersection(list(self.names.parameters)[known:]) and not self.is_reshaped:
            self._run(Link.show)
            if (index := len(self.groups()) - 1) < len(self._stored_groups):
                self.groups()[index].update(self._stored_groups[index])

    def step(self, metrics: Mapping[str, float], buffers: Mapping[str, Tensor]) -> None:
        def send(link: Link, groups: list[Hyperparameters]) -> list[str]:
            return link.step(groups, buffers, metrics=metrics, unfinished=self.has_record, **self._extra())

        if self.resumes:
            self._check_partner()
        self._send(send, unfinished=self.has_record, has_gradients=True)
        self.steps_made += 1

    def sync(self, *, unfinished: bool) -> None:
        self._send(
            lambda link, groups: link.amend(groups, None, unfinished=unfinished, **self._extra()), unfinished=True
        )

    def commit(self, buffers: Mapping[str, Tensor], record: dict[str, Any], metrics: Mapping[str, float]) -> None:
        extra = record | self._declaration
        self._send(lambda link, groups: link.amend(groups, buffers, extra=extra, metrics=metrics), unfinished=True)
        self.has_record = True
        if self.link:
            self.link.is_ahead, self.link.has_past = False, True

    def load(self, entries: Entries, step: int) -> None:
        """Takes a state that the next step will upload, when the model's own load is surely done."""
        if self.just_resumed and not self.is_reshaped and not self.state.is_stored(entries):
            raise errors.ResumeMismatch(
                f"resume=True has put the weights of step {self.step_count} into the model, and this is the optimizer "
                'state of another step; a script or harness that loads its own checkpoints needs resume="harness"'
            )
        if not self.just_resumed:
            self.step_count = step
        self.state.replace(entries)

    @contextmanager
    def true_parameters(self) -> Iterator[None]:
        if not self.dialect.probes or self._holds_true_parameters:
            yield
            return
        swapped = []
        self._holds_true_parameters = True
        try:
            masks = self.link.edits() if self.link and self.state.changes() is None else {}
            for name, parameter in self.names.parameters.items():
                if (master := self.state.get(parameter, {}).get("master")) is not None:
                    probe, true = parameter.detach().to("cpu", copy=True), master.to("cpu", parameter.dtype)
                    if (mask := masks.get(name)) is not None:
                        true = torch.where(mask, probe, true)
                    swapped.append((parameter.detach(), probe, true))
                    parameter.detach().copy_(true)
            yield
        finally:
            self._holds_true_parameters = False
            for parameter, probe, true in swapped:
                now = parameter.cpu()
                parameter.copy_(torch.where(differing(now, true), now, probe))

    def _extra(self) -> dict[str, Any]:
        return {} if self._is_declared or self.has_record else {"extra": self._declaration}

    def _check_partner(self) -> None:
        """Refuses to take turns with an optimizer that has resumed at another step."""
        recent = getattr(_thread, "recent", [])
        if recent and recent[-1]() is self:
            return
        partner = recent[-1]() if len(recent) == 2 and recent[0]() is self else None
        if partner and partner.name != self.name and partner._first_step != self._first_step:
            raise two_sessions()
        _thread.recent = [*recent[-1:], weakref.ref(self)]

    def _run(self, action: Callable[[Link], Sequence[str]]) -> None:
        """Runs an action that writes some parameters on the first rank, and passes them on."""
        parameters = self.names.parameters
        shapes = self.ranks.lead(lambda: {name: parameters[name].shape for name in action(self.leader())})
        for name, shape in shapes.items():
            if is_lazy(parameters[name]):
                parameters[name].materialize(shape)  # type: ignore[attr-defined]
        self.ranks.share(parameters[name] for name in shapes)

    def _write_model(self) -> None:
        self.names.update(self.groups())
        self._run(lambda link: link.show_all(fitting=self.is_reshaped))
        self.state.forget()
        if self.is_reshaped:
            self.state.replace(self._fitting_entries() if self.link else {})

    def _fitting_entries(self) -> Entries:
        """Returns as much of the session's state as fits the script's rule and tensors."""
        state = self.leader().state()
        fitting = {
            name: parameter
            for name, parameter in self.trained().items()
            if name in state.parameters and state.parameters[name].shape == parameter.shape
        }
        return self.dialect.entries(state, fitting) if state.rule == self.dialect.rule else {}

    def _send(
        self,
        action: Callable[[Link, list[Hyperparameters]], list[str]],
        *,
        unfinished: bool,
        has_gradients: bool = False,
    ) -> None:
        """Sends what the caller has loaded or edited, then runs an action. `unfinished` is for the former."""
        if self._holds_true_parameters:
            raise errors.Error("the model holds the true parameters; leave true_parameters() first")
        groups = self.hyperparameters()

        def lead() -> tuple[list[str], int, bool]:
            link = self.leader()
            if (entries := self.state.changes()) is None:
                link.settle()
                off_probe = link.prepare(unfinished=unfinished)
            else:
                link.return_to_whole()
                off_probe = link.upload(self._whole_state(entries), groups, unfinished=unfinished or self.is_reshaped)
            self.state.forget()
            names = [] if off_probe and has_gradients else action(link, groups)
            return list(self.names.parameters) if off_probe else names, link.session.step_count, off_probe

        try:
            names, self.step_count, off_probe = self.ranks.lead(lead)
        except KeyboardInterrupt:
            if self.link and self.state.changes() is None:
                self.step_count = self.link.step_count
            raise
        self.state.forget()
        self.is_reshaped, self._is_declared = False, True
        if len(self._stored_names) != len(self.names.in_groups):
            self._stored_names.update(self.names.in_groups)
        self.ranks.share(self.names.parameters[name] for name in names)
        if off_probe and has_gradients:
            raise errors.StaleStep(
                "the gradient was not taken at the Nesterov probe, which the model holds only now; "
                "after loading true parameters or changing the state, call the optimizer's sync()"
            )

    def _whole_state(self, entries: Entries) -> State:
        lazy = {name: parameter for name, parameter in self.names.in_groups.items() if is_lazy(parameter)}
        state = self.dialect.state(entries, self.trained() | lazy)
        state.step = self.step_count
        return state

    def _download(self) -> Entries:
        """Not collective, since harnesses save on one rank or on all."""
        self.names.update(self.groups())
        if self.link:
            state = self.link.state()
        else:
            self._client = self._client or connect(self._address)
            state = History(self._client._connection, self.name, Writer()).state(whole=self.just_resumed)
        if state.step != self.step_count:
            raise errors.StaleStep(f"the model is at step {self.step_count}, but session {self.name!r} at {state.step}")
        return self.dialect.entries(state, self.names.parameters | self.names.retired)
