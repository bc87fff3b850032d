"""A handle on one run: the calls that move its parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from optstate import _extra, errors
from optstate._arrays import Array, fit, frozen
from optstate._connection import Writer
from optstate._half import as_received
from optstate._mirror import NOT_LOADED, Mirror, View
from optstate._options import take_settings, write_changes, write_wait
from optstate._records import StepResult, Takeover
from optstate._round_records import Round
from optstate._saves import NO_RULE
from optstate._state import (
    Hyperparameters,
    State,
    Tensors,
    named,
    read_metrics,
    write_group,
    write_point,
    write_state,
    write_tensors,
)
from optstate._wire import Run, state_messages
from optstate.v1 import service_pb2, step_pb2
from optstate.v1.state_pb2 import SLOT_GRADIENT, SLOT_PARAMETERS, SLOT_PROBE

_UNCHANGED: Any = object()


def _write_removals(header: step_pb2.StepHeader, names: Iterable[str]) -> None:
    with errors.blame("remove"):
        header.remove_tensors.extend([names] if isinstance(names, str) else names)


class Session(Mirror):
    """One run on the server. Get one from `Client.create` or `Client.open`.

    Arrays that it returns are read-only, and stay as they are however many steps follow.
    """

    resumed = True
    """False if this handle created the session."""
    worker: str | None = None
    """The name under which this handle contributes to rounds."""
    takeover: Takeover | None = None
    """For a worker, what became of the work of its name's previous holder."""

    @property
    def fragments(self) -> list[list[str]]:
        """For a worker, the names of the tensors in each fragment. Step s takes fragment s mod their number."""
        raise self._no_worker()

    @property
    def residuals(self) -> Mapping[str, Array]:
        """For a worker with a quantized wire, what rounding has left out so far. Its next contribution adds them."""
        raise self._no_worker()

    @residuals.setter
    def residuals(self, values: Mapping[str, Any]) -> None:
        raise self._no_worker()

    def step(
        self,
        gradients: Tensors,
        *,
        parameters: Tensors | None = None,
        buffers: Tensors | None = None,
        add: Tensors | State | None = None,
        remove: Iterable[str] = (),
        groups: Sequence[Hyperparameters] = (),
        extra: Any = _UNCHANGED,
        metrics: Mapping[str, float] | None = None,
        restart: bool = False,
        unfinished: bool = False,
        noised: bool = False,
        weight: float | None = None,
        inner_steps: int = 0,
        wait_for: float | None = None,
        on_wait: Callable[[Round], object] | None = None,
        **hyperparameters: Any,
    ) -> StepResult:
        """Applies gradients once, all or nothing. A tensor that is left out does not move.

        Args:
            parameters: Values that replace a tensor's own before the update.
            buffers: New values of buffers.
            add: New tensors, as arrays or as a State that also gives their groups, slots and buffers.
            remove: The names of tensors to drop first. One that is also in `add` starts afresh, in any shape or type.
            groups: Changes to the hyperparameters of each group. An entry past the last adds a group.
            extra: Harness state that commits with the step.
            metrics: Numbers to record with the step, such as the loss.
            restart: Zero the velocity after the update.
            unfinished: A later step or amendment ends this iteration. No checkpoint, export, fork or rewind
                names the state in between.
            noised: The gradients have noise for differential privacy. `info().noised_steps` counts such steps, and
                no rewind lowers it.
            weight: A worker's weight in its round's mean.
            inner_steps: How many steps of its own a worker took for this contribution. It is only recorded.
            wait_for: Seconds after which the round closes, or raises BelowQuorum if it lacks its quorum.
            on_wait: Called with the round while a worker waits, in place of the log.
            hyperparameters: Changes to every group, such as `lr`. Like those in `groups`, they persist.
        """
        header = step_pb2.StepHeader()
        if metrics or restart or inner_steps or weight is not None:
            numbers = read_metrics(metrics or {})
            with errors.blame("restart, weight or inner_steps"):
                header = step_pb2.StepHeader(metrics=numbers, restart=restart, weight=weight, inner_steps=inner_steps)
        if wait_for is not None:
            header.MergeFrom(step_pb2.StepHeader(wait_for=write_wait(wait_for)))
        if unfinished:
            header.unfinished = True
        if noised:
            header.noised = True
        if remove:
            _write_removals(header, remove)
        return self._send(header, gradients, parameters, buffers, add, groups, extra, hyperparameters, on_wait)

    def amend(
        self,
        *,
        parameters: Tensors | None = None,
        buffers: Tensors | None = None,
        add: Tensors | State | None = None,
        remove: Iterable[str] = (),
        groups: Sequence[Hyperparameters] = (),
        extra: Any = _UNCHANGED,
        metrics: Mapping[str, float] | None = None,
        restart: bool = False,
        unfinished: bool = False,
        **hyperparameters: Any,
    ) -> None:
        """Commits changes between steps. The arguments are those of `step`, and the step count stays."""
        if self.worker and extra is not _UNCHANGED:
            raise errors.InvalidArgument("a worker's harness state commits with its contribution; give it to step()")
        header = step_pb2.StepHeader(amend=True, restart=bool(restart), unfinished=bool(unfinished))
        if metrics:
            header.metrics.update(read_metrics(metrics))
        _write_removals(header, remove)
        self._send(header, {}, parameters, buffers, add, groups, extra, hyperparameters)

    def save(
        self,
        arrays: Tensors,
        *,
        extra: Any = _UNCHANGED,
        metrics: Mapping[str, float] | None = None,
        step: int | None = None,
    ) -> None:
        """Replaces the state of a session without a rule, all or nothing, and returns once that is durable.

        Args:
            arrays: The whole state. Names, types and shapes may differ from those of the last save.
            extra: Harness state that commits with the save.
            metrics: Numbers to record with it, such as the loss.
            step: The state's step number, which must not be below the session's. By default it is the next.
        """
        self._check_open()
        with self._lock:
            before = self._current()
            if before.rule != NO_RULE:
                raise errors.InvalidArgument(
                    f"session {self.name!r} has the rule {before.rule}, so it advances by step(); "
                    "create one without a rule to save to"
                )
            encoded = before.extra if extra is _UNCHANGED else _extra.encode(extra)
            send = self._saves.stage(arrays, before.step + 1 if step is None else step, encoded, metrics or {})
            with self._doubting():
                position = send(before.step, before.timeline)
            self._view = View(NO_RULE, position.step, position.timeline, [], NOT_LOADED, {}, {}, encoded)

    def rewind(self, *, step: int | None = None, checkpoint: str | None = None, whole: bool = False) -> None:
        """Returns to a kept step, a checkpoint, or with `whole` the last state that ended an iteration.

        The state that it leaves stays as an automatic checkpoint.
        """
        if step is None and checkpoint is None and not whole:
            raise errors.InvalidArgument("rewind needs a step or a checkpoint")
        point = write_point(step, checkpoint, whole)
        with self._replacing("rewound"):
            self._call("Rewind", id=self._writer.next_id(), to=point)

    def upload(self, state: State, *, if_different: bool = False, unfinished: bool = False) -> None:
        """Replaces the whole state. The old one stays as an automatic checkpoint. `unfinished` is as in `step`."""
        message, runs = write_state(state)
        with self._replacing("replaced"):
            first = service_pb2.UploadStateRequest(
                session=self.name,
                state=message,
                id=self._writer.next_id(),
                if_different=if_different,
                unfinished=unfinished,
            )
            self._connection.upload("UploadState", self.name, lambda: state_messages(first.SerializeToString(), runs))

    def fork(
        self,
        name: str,
        *,
        step: int | None = None,
        checkpoint: str | None = None,
        rule: str | None = None,
        velocity: str = "keep",
        groups: Sequence[Hyperparameters] = (),
        **options: Any,
    ) -> "Session":
        """Copies a kept state into a new session, with any changes to hyperparameters and settings.

        Another `rule` needs `velocity="convert"` or `"zero"`.
        """
        settings = take_settings(options, self._describe().settings)
        changes, writer = write_changes(rule, velocity, groups, options), Writer()
        at = write_point(step, checkpoint)
        self._call("Fork", at=at, new_session=name, id=writer.next_id(), changes=changes, settings=settings)
        with errors.after_change(f"session {name!r} was forked"):
            fork = Session(self._connection, name, writer, lazy=self._lazy)
        fork.resumed = False
        return fork

    def leave(self, worker: str | None = None) -> None:
        """Gives up this worker's name, or frees that of another, so that a quorum no longer waits for it."""
        if worker is None:
            raise self._no_worker()
        self._mutate("Leave", worker=worker, force=True)

    def close(self) -> None:
        """Ends the stream, and a worker leaves. The session stays on the server."""
        self._stream.close()
        self._saves.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<optstate.Session {self.name!r}: {self._view.rule}, step {self._view.step}>"

    def _check_open(self) -> None:
        if self._closed:
            raise errors.Error(f"this handle on session {self.name!r} is closed; open the session again")

    def _no_worker(self) -> errors.Error:
        return errors.InvalidArgument(f"this handle on session {self.name!r} is no worker; open it with worker=NAME")

    def _send(
        self,
        header: step_pb2.StepHeader,
        gradients: Tensors,
        parameters: Tensors | None,
        buffers: Tensors | None,
        add: Tensors | State | None,
        groups: Sequence[Hyperparameters],
        extra: Any,
        hyperparameters: Hyperparameters,
        on_wait: Callable[[Round], object] | None = None,
    ) -> StepResult:
        self._check_open()
        if self._view.rule == NO_RULE:
            raise errors.InvalidArgument(
                f"session {self.name!r} has no rule, so it advances by save(); create one with rule= to send gradients"
            )
        if hyperparameters:
            header.hyperparameters.CopyFrom(write_group(hyperparameters))
        if groups:
            header.groups.extend(map(write_group, groups))
        if extra is not _UNCHANGED:
            header.extra = _extra.encode(extra)
        with self._lock:
            if self._view.in_doubt and (header.amend or self._view.in_doubt.amend):
                self._settle()
            view = self._view
            trained, untrained = dict(view.parameters), dict(view.buffers)
            for name in header.remove_tensors:
                trained.pop(name, None)
                untrained.pop(name, None)
            runs: list[Run] = []
            if add:
                new = add if isinstance(add, State) else State(named("add", add))
                tensors, runs = write_tensors(new)
                header.add_tensors.extend(tensors)
                for run in runs:
                    if run.slot == SLOT_PARAMETERS:
                        is_buffer = run.tensor in new.buffers
                        (untrained if is_buffer else trained)[run.tensor] = self._echo(run.values, is_buffer)
            for argument, given, known in (("parameters", parameters, trained), ("buffers", buffers, untrained)):
                if given is not None:
                    for name, array in self._fit(argument, given, known):
                        known[name] = self._echo(array, known is untrained)
                        runs.append(Run(name, SLOT_PARAMETERS, array))
            for name, values in self._named("gradients", gradients, trained).items():
                runs.append(self._gradient_run(name, values, trained[name]))
            return self._commit(header, runs, view._replace(parameters=trained, buffers=untrained), on_wait)

    def _echo(self, values: Array, is_buffer: bool) -> Array:
        """The server does not send back what a request sets, so the handle keeps what a download would give."""
        return frozen(as_received(values, None if is_buffer else self._receive_as))

    def _gradient_run(self, name: str, values: Any, like: Array) -> Run:
        return Run(name, SLOT_GRADIENT, fit(name, values, like), self._send_as)

    def _named(self, argument: str, given: Tensors, known: Mapping[str, Array]) -> dict[str, Any]:
        arrays = named(argument, given)
        for name in arrays.keys() - known.keys():
            kind = "buffer" if argument == "buffers" else "parameter"
            raise errors.InvalidArgument(f"{argument} names {name!r}, which is no {kind} of session {self.name!r}")
        return arrays

    def _fit(self, argument: str, given: Tensors, known: Mapping[str, Array]) -> list[tuple[str, Array]]:
        return [(name, fit(name, values, known[name])) for name, values in self._named(argument, given, known).items()]

    def _commit(
        self, header: step_pb2.StepHeader, runs: list[Run], sent: View, on_wait: Callable[[Round], object] | None
    ) -> StepResult:
        """Sends a request. `sent` is the view with the values that the request itself sets."""
        before = self._view
        # A step that follows a broken one unseen is its retry, so that the two cannot both count.
        header.id.CopyFrom(before.in_doubt.id if before.in_doubt else self._writer.next_id())
        request = self._place(header, before)
        self._view = before._replace(in_doubt=header)
        notify = (lambda round: on_wait(Round.read(round))) if on_wait else None
        try:
            tensors = sent.parameters | sent.buffers
            commit, answer = self._stream.exchange(request, runs, tensors, notify, in_doubt=bool(before.in_doubt))
        except errors.RequestReused as error:
            self._settle()
            raise errors.StaleStep(
                f"the step that was interrupted had been applied, and session {self.name!r} is at step "
                f"{self._view.step}; compute the gradient at its parameters"
            ) from error
        except errors.Error as error:
            if error.reason and not isinstance(error, errors.OutcomeUnknown):
                self._view = before
            raise
        self._check_timeline(commit, commit.position.step, commit.position.timeline, before)
        extra = header.extra if header.HasField("extra") and not commit.late else before.extra
        others_stepped = (
            commit.repeated and not self.worker and commit.position.step != before.step + (not header.amend)
        )
        if others_stepped or commit.tensor_count != len(sent.parameters) + len(sent.buffers):
            with errors.after_change("the step was applied"):
                self._load()
            self._check_timeline(commit, self._view.step, self._view.timeline, before)
            return StepResult(commit)
        for name, array in answer.slot(SLOT_PARAMETERS).items():
            (sent.buffers if name in sent.buffers else sent.parameters)[name] = array
        position, probe = commit.position, dict(before.probe)
        for name in header.remove_tensors:
            probe.pop(name, None)
        probe |= answer.slot(SLOT_PROBE)
        self._view = View(
            before.rule, position.step, position.timeline, commit.groups, sent.parameters, probe, sent.buffers, extra
        )
        return StepResult(commit)

    def _check_timeline(self, commit: step_pb2.Commit, step: int, timeline: str, before: View) -> None:
        """Refuses to follow the session to another timeline than the step's, which would hide a rewind."""
        if timeline != (commit.summary.position.timeline or commit.position.timeline):
            self._view = before
            message = f"session {self.name!r} has been rewound or replaced"
            error = errors.TimelineChanged(message, {"step": str(step), "timeline": timeline})
            raise errors.in_doubt(error, "the step had been applied before that")
