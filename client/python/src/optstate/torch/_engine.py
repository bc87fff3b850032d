"""What an optimizer does on every rank: the first works through its Link, and the others follow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optstate import errors
from optstate._client import Client, connect
from optstate._connection import Writer
from optstate._history import History
from optstate._state import Hyperparameters
from optstate.torch._dialect import Dialect, Entries, Group
from optstate.torch._lazy_state import LazyState
from optstate.torch._link import COMMITTED_AT, Link, committed, open_session
from optstate.torch._names import Names
from optstate.torch._ranks import Ranks
from optstate.torch._tensors import differing, write


class Engine:
    def __init__(self, dialect: Dialect, groups: Callable[[], list[Group]], ranks: Ranks) -> None:
        self.dialect = dialect
        self.groups = groups
        self.ranks = ranks
        self.names = Names()
        self.state = LazyState(self._download, lambda: self.step_count > 0)
        self.link: Link | None = None
        self.step_count = 0
        self.metrics: dict[str, float] = {}
        self.steps_made = 0
        """By this process."""
        self.resumes = False
        """The caller gave resume=True."""
        self._adopted_at_start = False
        self.record: dict[str, Any] = {}
        """What the iteration that was resumed had recorded."""
        self._stored_groups: Sequence[Group] = ()
        self._holds_true_parameters = False

    @property
    def just_resumed(self) -> bool:
        """The model holds what the server had, and no step has followed."""
        return self._adopted_at_start and not self.steps_made

    def open(self, client: Client | None, name: str, resume: bool | str, options: Mapping[str, Any]) -> None:
        if resume not in (False, True, "harness"):
            raise errors.InvalidArgument(f"resume is {resume!r}; it must be False, True or 'harness'")
        groups = self._hyperparameters()
        sessions = self.ranks.gather(name)

        def start() -> tuple[str, bool]:
            if not isinstance(client, Client):
                raise errors.InvalidArgument(f"client is {client!r}; give optstate.connect(...) or optstate.local(...)")
            if len(set(sessions)) > 1:
                raise errors.InvalidArgument("the ranks name different sessions; to step apart, pass distributed=False")
            state = self.dialect.state({}, self.names.parameters)
            state.groups, state.group_of = groups, self.names.group_of
            session = open_session(client, name, state, resume, options)
            self.link = Link(session, self.names, adopt=not (resume == "harness" and session.resumed))
            return client.address, session.resumed

        self._address, resumed = self.ranks.lead(start)
        self._client, self._name, self.resumes = client, name, resume is True
        if resumed and resume == "harness":
            self.state.replace({})
        elif resumed:
            self._adopt()
            self._adopted_at_start = True

    def reload(self, step: int | None = None, checkpoint: str | None = None) -> None:
        self.ranks.lead(lambda: self._leader().reload(step, checkpoint))
        self.state.forget()
        self._adopt()

    def adopt_group(self) -> None:
        """Restores the group that was just added, if the run that is being resumed had added it too."""
        self.names.update(self.groups())
        index = len(self.groups()) - 1
        if index < len(self._stored_groups):
            self._run(Link.show)
            self.groups()[index].update(self._stored_groups[index])

    def restore_groups(self) -> None:
        for group, stored in zip(self.groups(), self._stored_groups, strict=False):
            group.update({key: value.clone() if isinstance(value, Tensor) else value for key, value in stored.items()})

    def restore_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        def restore() -> None:
            stored = self._leader().session.buffers
            for name, buffer in buffers.items():
                if name not in stored:
                    raise errors.ResumeMismatch(f"the attached model has a buffer {name!r}, but the session does not")
                write([(name, buffer, stored[name])])

        self.ranks.lead(restore)
        self.ranks.share(buffers.values())

    def step(self) -> None:
        metrics, self.metrics = self.metrics, {}
        self._send(lambda link, groups: link.step(groups, metrics), has_gradients=True)
        self.steps_made += 1

    def sync(self) -> None:
        self._send(lambda link, groups: link.amend(groups, {}))

    def commit(self, buffers: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        self._send(lambda link, groups: link.amend(groups, buffers, extra={**record, COMMITTED_AT: self.step_count}))

    def load(self, entries: Entries, step: int) -> None:
        """Takes a state that the next step will upload, when the model's own load is surely done."""
        if self.just_resumed and not self.state.is_stored(entries):
            raise errors.ResumeMismatch(
                f"resume=True has put the weights of step {self.step_count} into the model, and this is the optimizer "
                'state of another step; a script or harness that loads its own checkpoints needs resume="harness"'
            )
        if not self.just_resumed:
            self.step_count = step
        self.state.replace(entries)

    @contextmanager
    def true_parameters(self) -> Iterator[None]:
        if self.dialect.rule != "nesterov" or self._holds_true_parameters:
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

    def _leader(self) -> Link:
        assert self.link
        return self.link

    def _hyperparameters(self) -> list[Hyperparameters]:
        self.names.update(self.groups())
        return [self.dialect.hyperparameters(group) for group in self.groups()]

    def _run(self, action: Callable[[Link], Sequence[str]]) -> None:
        """Runs an action that writes some parameters on the first rank, and passes them on."""
        names = self.ranks.lead(lambda: action(self._leader()))
        self.ranks.share(self.names.parameters[name] for name in names)

    def _adopt(self) -> None:
        def describe() -> tuple[int, dict[str, Any], list[Group]]:
            session = self._leader().session
            return session.step_count, committed(session), [self.dialect.group(group) for group in session.groups]

        self._run(Link.show)
        self.step_count, self.record, groups = self.ranks.lead(describe)
        self._stored_groups = self.record.get("groups") or groups
        self.restore_groups()

    def _send(self, action: Callable[[Link, list[Hyperparameters]], list[str]], *, has_gradients: bool = False) -> None:
        """Sends what the caller has loaded or edited, then runs an action."""
        if self._holds_true_parameters:
            raise errors.Error("the model holds the true parameters; leave true_parameters() first")
        groups = self._hyperparameters()

        def lead() -> tuple[list[str], int, bool]:
            link = self._leader()
            if (entries := self.state.changes()) is None:
                link.settle()
                off_probe = link.prepare()
            else:
                state = self.dialect.state(entries, self.names.parameters)
                state.step = self.step_count
                off_probe = link.upload(state, groups)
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
        self.ranks.share(self.names.parameters[name] for name in names)
        if off_probe and has_gradients:
            raise errors.StaleStep(
                "the gradient was not taken at the Nesterov probe, which the model holds only now; "
                "after loading true parameters or changing the state, call the optimizer's sync()"
            )

    def _download(self) -> Entries:
        """Not collective, since harnesses save on one rank or on all."""
        self.names.update(self.groups())
        if self.link:
            self.link.settle()
            state = self.link.session.state()
        else:
            self._client = self._client or connect(self._address)
            state = History(self._client._connection, self._name, Writer()).state()
        if state.step != self.step_count:
            raise errors.StaleStep(
                f"the model is at step {self.step_count}, but session {self._name!r} at {state.step}"
            )
        return self.dialect.entries(state, self.names.parameters)
