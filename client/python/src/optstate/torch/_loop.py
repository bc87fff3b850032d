"""The loops that a training script runs in. They record it at the ends of iterations, and on resume yield only what
is not done. They do not know who takes the step: that is behind their Store."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar, cast

from optstate.errors import Error, InvalidArgument, ResumeMismatch, StepNotKept, Unsupported
from optstate.torch._recording.commits import Commits
from optstate.torch._recording.consumers import count_from
from optstate.torch._recording.course import Stage
from optstate.torch._recording.iterators import Lookahead
from optstate.torch._recording.loaders import check_replayable
from optstate.torch._recording.optimizers import parameters_of
from optstate.torch._recording.passes import END, Pass

T = TypeVar("T")

_log = logging.getLogger("optstate")
_NO_BATCHES = (
    "epoch %d resumes with all its batches done. If the lines after them need a variable that the inner loop sets, "
    "such as a total, keep it in an attached dict"
)


class Loop(Commits):
    def epochs(self, total: int) -> Iterator[int]:
        """Yields the epochs of `range(total)` that are not done."""
        return self._counted(self._epochs(_count("epochs", total)), "epochs")

    def batches(self, loader: Iterable[T], *, verify: bool = True) -> Iterator[T]:
        """Yields the batches of one epoch that are not done."""
        check_replayable(loader)
        return self._counted(self._batches(loader, verify), "batches")

    def steps(self, total: int) -> Iterator[int]:
        """Yields the numbers of `range(total)` that are not done. Within `epochs`, they count in each epoch."""
        kind = "batches" if self.inside and self._loop_kind == "epochs" else "steps"
        return self._counted(self._numbers(_count("steps", total)), kind)

    def cycle(self, loader: Iterable[T], steps: int, *, verify: bool = True) -> Iterator[T]:
        """Yields batches, over as many passes as it takes, until so many iterations are done."""
        check_replayable(loader)
        return self._counted(self._cycle(loader, _count("steps", steps), verify), "steps")

    def _counted(self, loop: Generator[T, None, None], kind: str) -> Iterator[T]:
        """Has an `enumerate` around a resumed loop count the items that are skipped."""
        is_informed = self._knows_count
        with closing(loop):
            first = list(islice(loop, 1))  # In a list, so that this frame does not keep a batch alive.
            if first:
                place = self._place
                if kind == "epochs":
                    skipped, known = cast(int, first[0]) - place.start[0], [place.epoch]
                elif kind == "steps":
                    skipped, known = place.iterations - place.start[1], [place.iterations]
                else:
                    skipped, known = place.batch - 1, [place.batch - 1, place.iterations]
                if skipped > 0:
                    count_from(skipped, [*known, *(count + 1 for count in known)] if is_informed else ())
                yield first.pop()
            yield from loop

    def _epochs(self, total: int) -> Generator[int, None, None]:
        if self._passes_by(["epochs", total], lambda: self.epoch >= total):
            return
        with self._outermost(["epochs", total]) as token:
            while self._catch_up() or self.epoch < total:
                place = self._place
                if place.epoch >= total:
                    break
                epoch = self._open_epoch()
                self._stage, self._has_pass, self._knows_count = Stage.OPENING, False, False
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

    def _batches(self, loader: Iterable[T], verify: bool) -> Generator[T, None, None]:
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

    def _numbers(self, total: int) -> Generator[int, None, None]:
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

    def _cycle(self, loader: Iterable[T], total: int, verify: bool) -> Generator[T, None, None]:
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
        is_resumed = bool(self._journal.pending and place.batch)
        current = self._start_pass(loader, verify, is_cycle=until is not None)
        if place.batch == current.mark.offset + current.mark.fetched and not current.mark.ended:
            current.fetch(witnessed=True)
        if is_resumed and current.batch is END and until is None and self._ranks.rank == 0:
            _log.warning(_NO_BATCHES, place.epoch)
        self._decisions.begin()
        if self._awaits_step and current.batch is not END:
            trained = [p for keeper in self._script.optimizers if keeper.target for p in parameters_of(keeper.target)]
            self._lookahead = Lookahead(current.batch, trained, loader)
        self._stage = Stage.ITERATION
        while current.batch is not END:
            place.batch += 1
            try:
                yield current.batch
            except GeneratorExit:
                current.release()
                raise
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
            if not data.current.is_released:
                return data.current
            data.unsought = data.current.mark
            data.current = None
        if data.unsought and (data.unsought.fetched or data.unsought.ended):
            if journal.pending:
                journal.check()
                journal.restore_orders()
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
        self._is_forced |= journal.differs
        if self._follows_a_record:
            self._record()
        else:
            self._boundary()
        self._follows_a_record = False
        return current

    def _is_abreast(self) -> bool:
        """Reports whether the script has surely trained on every batch that it has taken."""
        assert self._lookahead
        is_abreast = self._lookahead.end_iteration(self._steps.stepped)
        if self._lookahead.is_cleared:
            self._lookahead = None
        return is_abreast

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
            # A script that counts its epochs itself has begun its loop, and the opening lines, by asking for one.
            if not self._is_reloaded and not (loop[0] == "batches" and self._knows_place):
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

    def _passes_by(self, loop: list[Any], is_done: Callable[[], bool]) -> bool:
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

    @contextmanager
    def _outermost(self, loop: list[Any]) -> Iterator[object]:
        token = self._running = object()
        if (self._loop_kind or self._has_ended or not self.resumed) and not self._journal.pending:
            self._place.start = (self.epoch, self.iterations)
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
