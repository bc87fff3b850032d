"""The loops that a training script runs in. They record it at the ends of iterations, and on resume yield only what
is not done. They do not know who takes the step.

A resumed script runs from its first line. Its record is *pending* until the script *arrives* at the place where the
record was made: `attach` for a loop of its own, the start of `epochs`, `steps` or `cycle`, or the start of `batches`
within an epoch. The record is put back once more on arrival, so nothing that ran again on the way counts twice, and
nothing is written before.
"""

import atexit
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from numbers import Integral
from typing import Any, TypeVar

from torch import Tensor

from optstate._records import Checkpoint
from optstate.errors import Error, InvalidArgument, ResumeMismatch, StepNotKept, Unsupported, blame
from optstate.torch._ranks import Ranks
from optstate.torch._recording.breaks import Decisions
from optstate.torch._recording.checkpoints import Checkpoints
from optstate.torch._recording.iterators import Lookahead
from optstate.torch._recording.journal import Journal, Place
from optstate.torch._recording.loaders import check_replayable
from optstate.torch._recording.modules import KeptModule
from optstate.torch._recording.optimizers import OWN, parameters_of
from optstate.torch._recording.passes import END, Pass
from optstate.torch._recording.schedules import KeptSchedule
from optstate.torch._recording.stepping import Steps
from optstate.torch._store import Store

T = TypeVar("T")


class Stage(Enum):
    """Which of the script's lines run, or ran when it broke out of the loop."""

    OUTSIDE = auto()
    OPENING = auto()
    """Those of an epoch before its batches, or all of an epoch that has none."""
    ITERATION = auto()
    CLOSING = auto()


class Course:
    """A script's way through its iterations: its boundaries, and its way back to a record."""

    def __init__(self, store: Store, ranks: Ranks, *, override: bool = False) -> None:
        self.metrics: dict[str, float | Tensor] = {}
        """Those that wait for the next record."""
        self._store, self._ranks = store, ranks
        self._journal = Journal(store, ranks, override=override)
        self._script, self._data = self._journal.script, self._journal.data
        self._steps = Steps(self._script, self.before_step)
        self._decisions = Decisions(self._script)
        self._checkpoints = Checkpoints(store)
        self._lookahead: Lookahead | None = None
        self._loose: list[KeptModule] | None = None
        self._running: object | None = None
        """A token of the outermost loop."""
        self._stage = Stage.OUTSIDE
        self._is_used = self._knows_place = self._is_reloaded = self._is_forced = False
        self._awaits_step = self._awaits_question = True
        self._is_recorded = False
        """The last boundary was."""
        self._recorded_steps: list[int] = []
        """The step numbers of the last two records that differ in it."""
        self._take_up()
        self.resumed = self._journal.pending is not None
        if self.resumed:
            self._checkpoints.resumed_at = store.step_of(self.iterations)

    @property
    def iterations(self) -> int:
        return self._place.iterations

    @property
    def epoch(self) -> int:
        return self._place.epoch

    @property
    def batch(self) -> int:
        return self._place.batch

    @property
    def inside(self) -> bool:
        return self._running is not None

    @property
    def is_forced(self) -> bool:
        """The next record will be made, and waited for, whatever the store says."""
        return self._is_forced

    def own(self, optimizer: Any) -> None:
        """Takes the optimizer whose parameters and state the store keeps by itself."""
        self._script.attach({OWN: optimizer})
        if self._journal.pending:
            self._journal.compare()
            if self._is_due_here():
                self._journal.discover()
            self._journal.restore()
        self._journal.show_settings(as_before=True)

    def declare_group(self) -> None:
        """Learns that the optimizer which the store keeps has a new group."""
        keeper, journal = self._script.optimizers[0], self._journal
        if not self._script.has_begun and self._awaits_step:
            keeper.declare_group()
            if journal.pending:
                journal.collect_edits(self.iterations)
                journal.restore()
                journal.show_settings(as_before=True)

    def loose_buffers(self) -> Mapping[str, Tensor]:
        """Returns the model's buffers, for a script that steps with no loop to record them."""
        if not self._journal.is_discovered:
            self._journal.discover()
        if self._loose is None:
            self._loose = [module for module in self._script.of_kind(KeptModule) if module.buffers()]
        return {module.tensor_name(key): value for module in self._loose for key, value in module.buffers().items()}

    @property
    def has_attached_scheduler(self) -> bool:
        return any(schedule.attached for schedule in self._script.of_kind(KeptSchedule))

    def attach(self, targets: Mapping[str, Any], exclude: Iterable[str] = ()) -> None:
        """Records these objects from now on, and on resume restores them."""
        journal, script = self._journal, self._script
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise InvalidArgument(f"exclude is {exclude!r}; give patterns of names, such as ['base.*']")
        script.exclude += patterns
        script.attach({name: target for name, target in targets.items() if target is not None})
        self._is_used = True
        self._data.refresh()
        self._ranks.locate(self._data.device)
        self._steps.watch()
        if script.has_begun or self._stage is not Stage.OUTSIDE:
            return
        if journal.pending:
            journal.compare()
        journal.collect_edits(self.iterations, always=self._is_reloaded)
        if journal.pending:
            self._restore_outside()
        elif not self.resumed and not self._steps.count and self._store.due():
            self._record()  # A kill in the first iteration must find one to return to.
        self._awaits_question = not self._knows_place
        journal.show_settings(as_before=self._awaits_question or self._place.loop is not None)

    def asked(self) -> None:
        """Learns that the script has asked where it is, as a loop of its own does when it begins."""
        self._knows_place = True
        if self._awaits_question and self._awaits_step and not self.inside:
            self._awaits_question = False
            self._journal.collect_edits(self.iterations, always=self._is_reloaded)
            if not self._is_used and self._ranks.size == 1 and self._is_due_here():
                self._journal.discover()
                self._journal.restore()
            self._journal.show_settings(as_before=self._place.loop is not None, at=self._reloaded_at())

    def before_step(self) -> None:
        """Makes the last checks of a resume. It does nothing after the first step."""
        if not self._awaits_step:
            return
        journal = self._journal
        if not self.inside:
            if self._is_reloaded:
                journal.collect_edits(self.iterations, always=True)
            journal.stop_showing()
            if self._is_used and not self._script.has_begun:
                journal.discover()
                self._steps.watch(hooks=False)
            if journal.pending and (self._place.loop is None or self._is_reloaded):
                self._is_reloaded = False
                self._arrive(only_new=True)
            elif journal.pending:
                journal.check()
        journal.check_iterators()
        if self._lookahead:
            self._lookahead.note_step()
        if self._is_used:
            self._script.begin()
        self._awaits_step = False

    def log(self, **metrics: float | Tensor) -> None:
        """Records numbers with the next commit. One on an accelerator is read only then."""
        for name, value in metrics.items():
            with blame(f"metric {name!r}"):
                if isinstance(value, Tensor) and value.numel() == 1:
                    self.metrics[name] = value.item() if value.is_cpu else value.detach().clone()
                else:
                    self.metrics[name] = float(value)

    def take_metrics(self) -> dict[str, float]:
        metrics, self.metrics = self.metrics, {}
        return {name: float(value) for name, value in metrics.items()}

    def record_next(self) -> None:
        """Has the next boundary recorded, whatever the store says."""
        self._is_forced = True

    def reload(self, step: int | None = None, checkpoint: str | None = None) -> None:
        """Returns to a kept record, or with neither argument to the server's current one."""
        journal = self._journal
        journal.stop_showing()
        self._rewind(step, checkpoint)
        self._take_up(chosen=True)
        self._place.again, self._place.names = None, {}
        self._checkpoints.deferred, self._checkpoints.resumed_at = {}, self._store.step_of(self.iterations)
        self._steps.end_iteration()
        self._stage = self._stage if self.inside else Stage.OUTSIDE
        if not journal.pending:
            return
        if not journal.is_discovered:
            journal.discover()
        journal.restore(arrived=True, groups=self._recorded_groups())
        self._is_reloaded = self._awaits_step = self._awaits_question = True
        self._steps.watch()
        journal.show_settings(as_before=not self.inside, at=self.iterations)

    def _rewind(self, step: int | None, checkpoint: str | None) -> None:
        self._ranks.lead(lambda: self._store.rewind(step, checkpoint))
        self._store.follow_rewind()

    def _take_up(self, *, chosen: bool = False) -> None:
        self._place = self._journal.take_up(chosen=chosen) or Place(iterations=self._store.step_of(0))
        self._decisions.irregular = set(self._place.irregular)
        self._is_recorded = self._journal.pending is not None
        self._recorded_steps = [self._store.step_of(self.iterations)] if self._is_recorded else []

    def _reloaded_at(self) -> int | None:
        return self.iterations if self._is_reloaded else None

    def _recorded_groups(self) -> dict[str, int]:
        assert self._journal.pending
        objects = self._journal.pending.own["objects"]
        return {name: len(stored["members"]) for name, stored in objects.items() if "members" in stored}

    def _is_due_here(self) -> bool:
        """Reports whether the pending record was made outside the loops, and all that it needs is attached."""
        return bool(self._journal.pending) and self._place.loop is None and not self._journal.expects_attached()

    def _restore_outside(self) -> None:
        journal = self._journal
        if self._is_due_here():
            journal.discover()
            if journal.is_complete():
                self._arrive()
                if journal.differs:
                    self._record()
                return
            journal.check_modules()
        journal.restore()

    def _arrive(self, *, only_new: bool = False) -> None:
        self._journal.arrive(only_new=only_new)
        self._steps.watch(hooks=not only_new)
        self._steps.end_iteration()
        place = self._place
        names, place.names, place.again = place.names, {}, None
        if self._ranks.rank == 0:
            self._checkpoints.make_lost(names)

    def _keep_changes(self) -> None:
        """Makes what the script has changed since `reload` part of the record that it is to arrive at."""
        journal = self._journal
        journal.collect_edits(self.iterations, always=True)
        self._is_reloaded = False
        try:
            journal.check()
        except ResumeMismatch:  # The script may add what is missing on its way.
            return
        journal.write(self._place, {}, as_pending=True)
        self._store.flush()
        self._take_up(chosen=True)

    def _boundary(self) -> None:
        """Offers the store the state as it is. An iteration is not whole while gradients wait for their step."""
        if not self._steps.accumulating and (self._store.due() or self._is_forced):
            self._record()
        else:
            self._is_recorded = False

    def _record(self, place: Place | None = None) -> None:
        place, checkpoints = place or self._place, self._checkpoints
        place = replace(place, names=checkpoints.deferred, irregular=list(self._decisions.irregular))
        self._journal.write(place, self.take_metrics())
        self._is_recorded = True
        step = self._store.step_of(place.iterations)
        self._recorded_steps = [*(earlier for earlier in self._recorded_steps if earlier < step), step][-2:]
        if self._is_forced:
            self._is_forced = False
            self._store.flush()
        if checkpoints.deferred:
            checkpoints.make_deferred()

    def _record_durably(self, place: Place | None = None) -> None:
        self._is_forced = True
        self._record(place)


class Loop(Course):
    _commits_inside = 0
    _at_closing: dict[str, Any] | None = None
    _is_broken = False
    """The script left the last loop early, and has taken no step since it committed that."""
    _has_ended = False
    """The last loop has, and no step has followed."""
    _has_pass = False
    """The current epoch has."""

    def epochs(self, total: int) -> Iterator[int]:
        """Yields the epochs of `range(total)` that are not done."""
        return self._epochs(_count("epochs", total))

    def batches(self, loader: Iterable[T], *, verify: bool = True) -> Iterator[T]:
        """Yields the batches of one epoch that are not done."""
        check_replayable(loader)
        return self._batches(loader, verify)

    def steps(self, total: int) -> Iterator[int]:
        """Yields the numbers of `range(total)` that are not done. Within `epochs`, they count in each epoch."""
        return self._numbers(_count("steps", total))

    def cycle(self, loader: Iterable[T], steps: int, *, verify: bool = True) -> Iterator[T]:
        """Yields batches, over as many passes as it takes, until so many iterations are done."""
        check_replayable(loader)
        return self._cycle(loader, _count("steps", steps), verify)

    def commit(self) -> None:
        """Ends an iteration in a loop of the script's own, or the one that it has broken out of."""
        if self.inside:
            self._commit_inside()
        elif self._stage is not Stage.OUTSIDE:
            self._commit_after_break()
        else:
            self._commit_outside()

    def save(self, *, again: bool = False) -> None:
        """Makes the iteration that has just ended durable, or if one is under way, that one when it ends.

        With `again`, it is recorded even if it has been.
        """
        if self.inside:
            self._is_forced = True
        elif (
            self._is_used
            and self.is_between_iterations
            and (again or not self._is_recorded)
            and not self._journal.pending
        ):
            self._record_durably()
        self._store.flush()

    def checkpoint(self, name: str, replace: bool = False, *, alone: bool = False) -> Checkpoint:
        """Names the end of the current iteration. With `alone`, only the first rank calls it."""
        store, checkpoints, is_collective = self._store, self._checkpoints, not alone or self._ranks.size == 1
        lead = self._ranks.lead if is_collective else lambda action: action()
        is_rerun = bool(self._journal.pending) and self.inside and not self._is_reloaded
        earlier = lead(lambda: checkpoints.made_before(name, replace=replace, is_rerun=is_rerun))
        if earlier and (is_rerun or not self.inside):
            return earlier
        replace |= earlier is not None
        is_own_loop = self._is_used and self._stage is Stage.OUTSIDE and not self._has_ended
        is_marked = self._is_used or bool(self._recorded_steps)
        if is_collective and is_marked and not self.inside:
            if not is_own_loop and not self.is_between_iterations:
                self.commit()
            self.save()
        if (self._is_recorded and not self._has_stepped()) or not (self.inside or is_own_loop):
            made = lead(lambda: store.checkpoint(name, replace))
            if self._stage is not Stage.CLOSING or self._journal.pending:
                return made
            replace = True  # It moves to the epoch's end, so that a reload does not run the closing lines again.
        self._is_forced |= is_collective
        _finish_at_exit(self)
        step = store.step_of(self.iterations + (self._stage is not Stage.CLOSING))
        return lead(lambda: checkpoints.defer(name, step, replace=replace))

    def reload(self, step: int | None = None, checkpoint: str | None = None) -> None:
        if checkpoint is not None and self._ranks.lead(lambda: checkpoint in self._checkpoints.deferred):
            self.commit()
        super().reload(step, checkpoint)
        self._is_broken = False

    def finish_checkpoints(self, *, at_exit: bool = False) -> None:
        """Makes the checkpoints that the script asked for in the iteration that it then broke out of."""
        has_broken = not self.inside and (self._stage is not Stage.OUTSIDE or at_exit)
        if self._checkpoints.deferred and has_broken and self._ranks.size == 1 and sys.exception() is None:
            self.commit()

    @property
    def is_between_iterations(self) -> bool:
        return not self.inside and self._stage is Stage.OUTSIDE and not self._has_stepped()

    def _has_stepped(self) -> bool:
        """Reports whether a step has followed the last boundary, even one that was not watched."""
        if self._is_recorded and self._recorded_steps[-1:] != [self._store.step_of(self.iterations)]:
            return True
        return self._steps.stepped

    def _epochs(self, total: int) -> Iterator[int]:
        if self._passes_by(["epochs", total], lambda: self.epoch >= total):
            return
        with self._outermost(["epochs", total]) as token:
            while self._catch_up() or self.epoch < total:
                place = self._place
                if place.epoch >= total:
                    break
                epoch = self._open_epoch()
                self._stage, self._has_pass = Stage.OPENING, False
                yield epoch
                if self._running is not token:
                    return
                if self._place is place and not self._is_reloaded:
                    self._close_epoch(is_last=place.epoch + 1 == total)

    def _open_epoch(self) -> int:
        """Returns the epoch to run. One that has run in part starts its opening lines as they started before."""
        journal, place = self._journal, self._place
        again = place.again or {}
        if journal.pending and (opening := again.get("opening") or (self._data.unsought and place.opening)):
            journal.restore(groups=opening["groups"])
            self._script.turn_back(opening["tally"])
            self._data.set_random(opening["random"])
            return place.epoch - ("opening" in again)
        if journal.pending:
            self._arrive_and_record()
            if "tally" in again:  # The script broke out of the opening lines.
                self._script.turn_back(again["tally"])
                self._data.set_random(again["random"])
        self._decisions.begin()
        groups = {keeper.name: len(keeper.target.param_groups) for keeper in self._script.optimizers if keeper.target}
        place.opening = {"random": self._data.random(), "tally": self._decisions.before, "groups": groups}
        self._steps.epoch = place.epoch
        return place.epoch

    def _close_epoch(self, *, is_last: bool) -> None:
        place = self._place
        if self._journal.pending:
            has_gone_on = "opening" in (place.again or {})
            self._arrive_and_record()
            if has_gone_on:  # The closing lines have run again, and this time the script did not stop.
                return
        has_pass = self._has_pass
        self._leave_epoch()
        if not has_pass:
            self._end_iteration()
        self._steps.end_iteration()
        # The start of the next pass is the better place for a record, since its first batch shows whether a replay
        # is true. Ranks cannot know of each other's reasons for one here.
        if is_last:
            self._record_durably()
        elif not has_pass or self._is_forced or self.metrics or self._ranks.size > 1:
            self._boundary()
            self._follows_a_record = self._is_recorded and has_pass
        else:
            self._is_recorded = False

    _follows_a_record = False

    def _leave_epoch(self) -> None:
        place = self._place
        if self._stage is Stage.ITERATION:
            place.iterations += self._steps.worked()
        place.cut_at = place.batch if self._stage is Stage.ITERATION else 0
        place.epoch, place.batch, place.opening = place.epoch + 1, 0, None
        self._data.finish()
        self._stage, self._has_pass = Stage.OUTSIDE, False

    def _batches(self, loader: Iterable[T], verify: bool) -> Iterator[T]:
        if self.inside and self._loop_kind == "epochs":
            if self._has_pass:
                raise Error("batches() was called twice in one epoch; loop over other loaders directly")
            self._has_pass = True
            yield from self._pass(loader, verify)
            return
        if self._journal.pending and self.epoch and not self._knows_place:
            raise ResumeMismatch(
                f"the run resumes in epoch {self.epoch}, but the script has not asked where it is; "
                "loop with `for epoch in optimizer.epochs(n)`"
            )
        if self.inside and self._loop_kind != "batches":
            raise Unsupported(f"batches() cannot run within {self._loop_kind}(); loop over other loaders directly")
        self._prepare(["batches", None])
        with self._outermost(["batches", None]):
            place = self._place
            yield from self._pass(loader, verify)
            if self._place is place and not self._is_reloaded:
                if not self._is_recorded:
                    self._record_durably()
                self._leave_epoch()

    def _numbers(self, total: int) -> Iterator[int]:
        if self.inside and self._loop_kind == "epochs":
            yield from self._batches(range(total), verify=False)
            return
        if self._passes_by(["steps", total], lambda: self.iterations >= total):
            return
        with self._outermost(["steps", total]) as token:
            while self._catch_up() or self.iterations < total:
                place = self._place
                if self._journal.pending:
                    self._arrive_and_record()
                    self._decisions.begin()
                if place.iterations >= total:
                    break
                self._stage = Stage.ITERATION
                yield place.iterations
                if self._running is not token:
                    return
                if self._place is place:
                    self._end_iteration()
                    self._boundary()
            if not self._is_recorded:
                self._record_durably()

    def _cycle(self, loader: Iterable[T], total: int, verify: bool) -> Iterator[T]:
        if self.inside and self._loop_kind == "epochs":
            raise Unsupported("cycle() counts the passes itself, so it cannot run within epochs()")
        if self._passes_by(["cycle", total], lambda: self.iterations >= total):
            return
        with self._outermost(["cycle", total]) as token:
            while (self._catch_up() or self.iterations < total) and self._running is token:
                place, started = self._place, self._data.current or self._data.unsought
                if place.iterations >= total:
                    break
                if not started:
                    _set_epoch(loader, place.epoch)
                yield from self._pass(loader, verify, until=total)
                if self._place is place and self._stage is Stage.CLOSING:
                    if not place.batch:
                        raise InvalidArgument(f"the {type(loader).__name__} has no batches to cycle over")
                    self._leave_epoch()
            if not self._is_recorded:
                self._record_durably()

    def _pass(self, loader: Iterable[T], verify: bool, until: int | None = None) -> Iterator[T]:
        if self._catch_up():
            return
        place, token = self._place, self._running
        if self._journal.pending and "opening" in (again := place.again or {}):
            self._journal.restore(arrived=True, groups={})
            self._script.turn_back(again["tally"])
            self._data.set_random(again["random"])
            self._stage = Stage.CLOSING
            return
        current = self._start_pass(loader, verify, is_cycle=until is not None)
        if place.batch == current.mark.offset + current.mark.fetched and not current.mark.ended:
            current.fetch(witnessed=True)
        self._decisions.begin()
        if self._awaits_step and current.batch is not END:
            trained = [p for keeper in self._script.optimizers if keeper.target for p in parameters_of(keeper.target)]
            self._lookahead = Lookahead(current.batch, trained, loader)
        self._stage = Stage.ITERATION
        while current.batch is not END:
            place.batch += 1
            yield current.batch
            if self._place is not place or self._running is not token or self._data.current is not current:
                self._catch_up()
                return
            is_whole = self._lookahead is None or self._is_abreast()
            self._end_iteration()
            if is_whole:
                self._boundary()
            if until is not None and place.iterations >= until:
                return
            current.fetch(witnessed=self._is_recorded)
        self._stage = Stage.CLOSING
        self._at_closing = self._data.random() if self._decisions.before else None

    def _start_pass(self, loader: Iterable[Any], verify: bool, *, is_cycle: bool) -> Pass:
        journal, data, place = self._journal, self._data, self._place
        if is_cycle and data.current and data.current.loader is loader:
            return data.current
        if data.unsought and (data.unsought.fetched or data.unsought.ended):
            if journal.pending:
                journal.check()
            data.refresh()
            random = data.random()
            place.batch = data.seek(loader, place.batch, place.epoch, journal.data_terms, verify=verify)
            data.set_random(random)
            if journal.pending:
                self._arrive_and_record()
            assert data.current
            return data.current
        if journal.pending:
            data.use(loader)
            self._arrive()
        current = data.begin(loader, journal.data_terms)
        self._steps.end_iteration()
        self._is_forced |= self._follows_a_record or journal.differs
        self._follows_a_record = False
        self._boundary()
        return current

    def _is_abreast(self) -> bool:
        """Reports whether the script has surely trained on every batch that it has taken."""
        assert self._lookahead
        is_abreast = self._lookahead.end_iteration(self._steps.stepped)
        if self._lookahead.is_cleared:
            self._lookahead = None
        return is_abreast

    def _end_iteration(self) -> None:
        self._place.iterations += 1
        self._commits_inside += self._commits_inside % 2
        self._steps.end_iteration()
        if self._decisions.before:
            self._decisions.end_iteration()
        if self._journal.iterators.is_undecided:
            may_have_any = not self.inside or self._data.has_other_loaders
            self._journal.iterators.end_iteration(may_have_any=may_have_any)

    def _arrive_and_record(self) -> None:
        self._arrive()
        if self._journal.differs:
            self._record_durably()

    def _catch_up(self) -> bool:
        """Returns whether the script has just reloaded."""
        if not self._is_reloaded:
            return False
        self._keep_changes()
        if self.inside:
            self._place.loop = self._loop
        return True

    def _prepare(self, loop: list[Any]) -> None:
        """Takes in all that the script has done before an outermost loop."""
        journal, script = self._journal, self._script
        self._running = None
        self.finish_checkpoints()
        if (self._stage is not Stage.OUTSIDE or self._is_broken) and not journal.pending:
            self._go_on_from_break(loop)
        self._stage, self._is_broken = Stage.OUTSIDE, False
        self._is_used = True
        if not script.has_begun:
            journal.discover()
            if journal.pending:
                journal.compare()
            if not self._is_reloaded:
                journal.collect_edits(self.iterations)
            script.begin()
        self._catch_up()
        journal.stop_showing()
        self._steps.watch()
        again = self._place.again or {}
        if journal.pending and "step" in again and self._place.loop == loop and not journal.differs:
            with suppress(StepNotKept):
                self._rewind(again["step"], None)
                self._take_up()

    def _go_on_from_break(self, loop: list[Any] | None) -> None:
        place = self._place
        if place.loop and place.loop[1] is not None and place.loop not in (loop, *place.left):
            place.left = [*place.left, place.loop]
        if self._loop_kind in ("steps", "cycle") and self._stage is Stage.ITERATION:
            self._place = replace(self._cut(), again=None)
        elif self._loop_kind in ("epochs", "batches") and (self._data.current or self._steps.stepped):
            self._leave_epoch()
        self._steps.end_iteration()

    def _passes_by(self, loop: list[Any], is_done: Any) -> bool:
        """Reports whether the recorded run had got past a loop."""
        self._knows_place = True
        self._prepare(loop)
        journal, place = self._journal, self._place
        if not is_done() and not (self.resumed and loop in place.left and loop != place.loop):
            return False
        if journal.pending and place.loop in (None, loop) and not (self._data.unsought and place.opening):
            self._arrive_and_record()
            place.loop = None
        elif journal.pending:
            journal.restore()
        self._has_ended = True
        return True

    _loop: Any = ("", None)

    @property
    def _loop_kind(self) -> str:
        return str(self._loop[0])

    @contextmanager
    def _outermost(self, loop: list[Any]) -> Iterator[object]:
        token = self._running = object()
        self._loop, self._has_ended, self._steps.is_exclusive = loop, False, True
        try:
            if loop[0] in ("steps", "epochs") and self._data.current:
                self._leave_epoch()
            self._place.loop = loop
            if not self._journal.pending and loop[0] != "batches":
                self._decisions.begin()
                # A decision to stop can be taken again only from an earlier record.
                if self._store.due() or self._decisions.before or self._journal.differs:
                    self._record()
            yield token
            if self._running is token:
                self._stage, self._has_ended = Stage.OUTSIDE, True
                self._place.loop = self._place.loop if self._journal.pending else None
                self._store.flush()
        finally:
            if self._running is token:
                self._running, self._steps.is_exclusive = None, False
                if self._lookahead:
                    self._lookahead.close()
                self._store.leave()

    def _cut(self) -> Place:
        """Returns the place that a record would have if the script's iteration or epoch ended here."""
        place, stage, decisions = self._place, self._stage, self._decisions
        again = None
        if stage is Stage.ITERATION and not (self._loop_kind == "epochs" and place.batch == place.cut_at):
            if not self._steps.worked():
                return replace(place, batch=max(place.batch - 1, 0))
            return replace(place, iterations=place.iterations + 1, again=self._redo())
        if stage is Stage.OPENING and not self._steps.stepped:
            assert place.opening
            return replace(place, opening=None, again={key: place.opening[key] for key in ("tally", "random")})
        iterations = place.iterations + (stage is not Stage.CLOSING)
        if stage is not Stage.CLOSING or self._steps.stepped:
            again = self._redo()
        elif self._at_closing and place.opening and decisions.changed(in_iteration=False):
            again = {"opening": place.opening, "tally": decisions.before, "random": self._at_closing}
        return replace(place, epoch=place.epoch + 1, batch=0, iterations=iterations, opening=None, again=again)

    def _redo(self) -> dict[str, Any] | None:
        now = self._store.step_of(self.iterations + 1)
        earlier = [step for step in self._recorded_steps if step < now]
        return {"step": earlier[-1]} if earlier and self._decisions.changed(in_iteration=True) else None

    def _commit_inside(self) -> None:
        """The loop records by itself, but the script may be about to leave it, or may have left it open."""
        if self._journal.pending or self._is_reloaded:
            return
        if self._stage is Stage.OPENING:
            if self._steps.stepped:
                warnings.warn(
                    "commit() has no effect within epochs(), where a whole epoch is one iteration unless its "
                    "batches come from batches() or steps()",
                    stacklevel=1,
                )
            return
        is_first, self._commits_inside = self._commits_inside < 2, self._commits_inside | 1
        if self._lookahead and self._lookahead.is_suspect:
            return
        place = self._cut()
        if is_first or self._stage is Stage.CLOSING or self._store.due():
            with self._data.ending(place.epoch != self.epoch):
                self._record_durably(place) if is_first else self._record(place)
            self._is_recorded = False

    def _commit_after_break(self) -> None:
        if self._journal.pending:  # The script has stopped again on its way back, and the record says so already.
            if not self._is_reloaded:
                self._journal.restore()
            return
        place = self._cut()
        if place.epoch != self.epoch:
            self._data.finish()
        self._place, self._stage, self._is_broken = place, Stage.OUTSIDE, True
        self._steps.end_iteration()
        self._record_durably()

    def _commit_outside(self) -> None:
        journal, steps = self._journal, self._steps
        if self._is_reloaded and self._place.loop is not None and self._awaits_step:
            self._keep_changes()
            return
        if journal.pending and self._place.loop is not None:
            if self._awaits_step:
                return  # The script is on its way back to the recorded place.
            journal.terms.differs(f"it ran in {self._place.loop[0]}(), and this one commits outside of that")
            self._arrive(only_new=True)
        self.before_step()
        if not self._script.has_begun:
            self._is_used = True
            journal.discover()
            self._script.begin()
            steps.watch()
            steps.assume_stepped()
        if (self._has_ended or self._is_broken) and not steps.stepped:
            self._record_durably()
            return
        if self._is_broken:
            self._go_on_from_break(None)
        self._place.loop, self._place.again, self._has_ended, self._is_broken = None, None, False, False
        self._end_iteration()
        self._boundary()


def _count(name: str, total: Any) -> int:
    if not isinstance(total, Integral) or isinstance(total, bool):
        raise InvalidArgument(f"the number of {name} is {total!r}; give a whole number")
    return int(total)


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tells a sampler that shuffles by the epoch, since a script has no place within `cycle` to do that."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, batch_sampler, getattr(batch_sampler, "sampler", None), getattr(loader, "sampler", None))
    for owner in (*owners, getattr(loader, "dataset", None)):
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)  # type: ignore[union-attr]
            return


_kept: list[Loop] = []


def _finish_at_exit(loop: Loop) -> None:
    _kept[:] = [kept for kept in _kept if kept._checkpoints.deferred and kept is not loop] + [loop]
    atexit.unregister(_finish)
    atexit.register(_finish)


def _finish() -> None:
    if not hasattr(sys, "last_value"):
        for loop in _kept:
            with suppress(Error):
                loop.finish_checkpoints(at_exit=True)
