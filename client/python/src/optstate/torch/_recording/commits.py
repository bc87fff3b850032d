"""Records that the script asks for: in a loop of its own, after a `break`, and for a checkpoint."""

import atexit
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optstate._records import Checkpoint
from optstate.errors import Error
from optstate.torch._recording.course import Course, Stage
from optstate.torch._recording.journal import Place


class Commits(Course):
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

    def _leave_epoch(self) -> None:
        place = self._place
        if self._stage is Stage.ITERATION:
            place.iterations += self._steps.worked()
        place.cut_at = place.batch if self._stage is Stage.ITERATION else 0
        place.epoch, place.batch, place.opening = place.epoch + 1, 0, None
        self._data.finish()
        self._stage, self._has_pass = Stage.OUTSIDE, False

    def _end_iteration(self) -> None:
        self._place.iterations += 1
        self._commits_by_habit = self._has_committed_inside
        self._steps.end_iteration()
        if self._decisions.before:
            self._decisions.end_iteration()
        if self._journal.iterators.is_undecided:
            may_have_any = not self.inside or self._data.has_other_loaders
            self._journal.iterators.end_iteration(may_have_any=may_have_any)
        if self._companion:
            self._companion.end_iteration()

    def _go_on_from_break(self, loop: list[Any] | None) -> None:
        place = self._place
        if place.loop and place.loop[1] is not None and place.loop not in (loop, *place.left):
            place.left = [*place.left, place.loop]
        if self._loop_kind in ("steps", "cycle") and self._stage is Stage.ITERATION:
            self._place = replace(self._cut(), again=None)
        elif self._loop_kind in ("epochs", "batches") and (self._data.current or self._steps.stepped):
            self._leave_epoch()
        self._steps.end_iteration()

    def _cut(self) -> Place:
        """Returns the place that a record would have if the script's iteration or epoch ended here."""
        place, stage, decisions = self._place, self._stage, self._decisions
        again = None
        if stage is Stage.ITERATION and not (self._loop_kind == "epochs" and place.batch == place.cut_at):
            if not self._steps.worked():
                return replace(place, batch=max(place.batch - 1, 0), again={"tally": decisions.before})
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
        is_first, self._has_committed_inside = not self._commits_by_habit, True
        if self._lookahead and self._lookahead.is_suspect:
            return
        place = self._cut()
        if is_first or self._stage is Stage.CLOSING or self._store.due():
            with self._data.ending(place.epoch != self.epoch):
                self._is_forced |= is_first
                self._record(place)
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
        if self._companion:
            self._companion.end_iteration()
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
        steps.adopt_strangers()
        if not self._script.has_begun:
            self._is_used = True
            journal.discover(in_iteration=True)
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
        self._place.start = (self.epoch, self.iterations)
        self._boundary()


_awaiting_exit: list[Commits] = []


def _finish_at_exit(commits: Commits) -> None:
    """Makes a checkpoint even if the script breaks out of its loop after asking for it, and then just ends."""
    _awaiting_exit[:] = [other for other in _awaiting_exit if other._checkpoints.deferred and other is not commits]
    _awaiting_exit.append(commits)
    atexit.unregister(_finish)
    atexit.register(_finish)


def _finish() -> None:
    if not hasattr(sys, "last_value"):  # Or the script has ended with an exception.
        for commits in _awaiting_exit:
            with suppress(Error):
                commits.finish_checkpoints(at_exit=True)
