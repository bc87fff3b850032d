"""A script's way back to its record, and the boundaries at which it makes new ones.

A resumed script runs from its first line. Its record is *pending* until the script *arrives* at the place where the
record was made: `attach` for a loop of its own, the start of `epochs`, `steps` or `cycle`, or the start of `batches`
within an epoch. The record is put back once more on arrival, so nothing that ran again on the way counts twice, and
nothing is written before.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.nn import Module

from optstate._saves.companion import Companion
from optstate.errors import InvalidArgument, ResumeMismatch, blame
from optstate.torch._ranks import Ranks
from optstate.torch._recording.breaks import Decisions
from optstate.torch._recording.checkpoints import Checkpoints
from optstate.torch._recording.iterators import Lookahead
from optstate.torch._recording.journal import Journal, Place
from optstate.torch._recording.modules import KeptModule, unwrapped
from optstate.torch._recording.optimizers import OWN
from optstate.torch._recording.randomness import States
from optstate.torch._recording.schedules import KeptSchedule
from optstate.torch._recording.stepping import Steps
from optstate.torch._store import Store


class Stage(Enum):
    """Which of the script's lines run, or ran when it broke out of the loop."""

    OUTSIDE = auto()
    OPENING = auto()
    """Those of an epoch before its batches, or all of an epoch that has none."""
    ITERATION = auto()
    CLOSING = auto()


class Course:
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
        self._loop: list[Any] = ["", None]
        """Its kind and length, or those of the last one."""
        self._stage = Stage.OUTSIDE
        self._has_pass = False
        """The current epoch has."""
        self._at_closing: States | None = None
        """The random states when the current epoch's closing lines began."""
        self._has_ended = False
        """The last loop has, and no iteration of the script's own has followed."""
        self._is_broken = False
        """The script has left the last loop early, and has committed that."""
        self._is_used = False
        """The script has attached something, run a loop or committed."""
        self._knows_place = False
        """It has asked for the epoch or the step."""
        self._knows_count = False
        """It has asked for one of those or for the batch, since the current epoch opened."""
        self._is_reloaded = False
        """What the script changes now is meant to stay."""
        self._awaits_step = self._awaits_question = True
        self._has_committed_inside = self._commits_by_habit = False
        self._companion: Companion | None = None
        self._is_forced = self._follows_a_record = False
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
        self._knows_count = True
        return self._place.batch

    @property
    def inside(self) -> bool:
        return self._running is not None

    @property
    def is_forced(self) -> bool:
        """The next record will be made, and waited for, whatever the store says."""
        return self._is_forced

    @property
    def _loop_kind(self) -> str:
        return str(self._loop[0])

    def accompany(self, companion: Companion) -> Callable[[], Callable[[], object]]:
        """Keeps a companion's state with the script's. It resumes when the script arrives, or now if it has.

        Returns a function that records the iteration which has just ended, and returns one that waits for that.
        """
        self._companion = companion
        self._journal.companion_state = companion.state
        if not self._journal.pending:
            self._resume_companion()
        return self.record_now

    def is_attached(self, target: Any) -> bool:
        if isinstance(target, Module):
            modules = self._script.of_kind(KeptModule)
            return any(keeper.attached and unwrapped(keeper.target) is unwrapped(target) for keeper in modules)
        keeper = self._script.keeper_of(target)
        return keeper is not None and keeper.attached

    def record_now(self) -> Callable[[], object]:
        self._record()
        self._is_recorded = False  # The companion goes on to change the weights.
        return self._store.durable()

    def _resume_companion(self) -> None:
        if self._companion:
            state, self._journal.unclaimed = self._journal.unclaimed or {}, None
            self._companion.resume(state)

    def own(self, optimizer: Any) -> None:
        """Takes the optimizer whose parameters and state the store keeps by itself."""
        self._script.attach({OWN: optimizer})
        if self._journal.pending:
            self._journal.compare()
            if self._is_due_here():
                self._journal.discover()
            self._journal.restore(in_setup=not self._is_due_here() or (self._place.asks and self._ranks.size == 1))
        self._journal.show_settings(as_before=True)

    def declare_group(self) -> None:
        """Learns that the optimizer which the store keeps has a new group."""
        keeper, journal = self._script.optimizers[0], self._journal
        if not self._script.has_begun and self._awaits_step:
            keeper.declare_group()
            if journal.pending:
                journal.collect_edits(self.iterations)
                journal.restore(in_setup=True)
                journal.show_settings(as_before=True)

    def loose_buffers(self) -> Mapping[str, Tensor]:
        """Returns the model's buffers, for a script that steps with no loop to record them."""
        if not self._journal.is_discovered:
            self._journal.discover(in_iteration=True)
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
        elif not self.resumed and not self._steps.count:
            if not journal.is_discovered:
                journal.discover()
            if self._store.due():
                self._record()  # A kill in the first iteration must find one to return to.
        self._awaits_question = not self._knows_place
        journal.show_settings(as_before=self._awaits_question or self._place.loop is not None)

    def asked(self) -> None:
        """Learns that the script has asked where it is, as a loop of its own does when it begins."""
        self._knows_place = self._knows_count = True
        if self._awaits_question and self._awaits_step and not self.inside:
            self._awaits_question, self._place.asks = False, True
            self._journal.collect_edits(self.iterations, always=self._is_reloaded)
            if not self._is_used and self._ranks.size == 1 and self._is_due_here():
                self._journal.discover()
                self._journal.restore()
            self._journal.restore_later_loaders()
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
                journal.discover(in_iteration=True)
                self._steps.watch(hooks=False)
            if journal.pending and (self._place.loop is None or self._is_reloaded):
                self._arrive(only_new=True)
            elif journal.pending:
                journal.check()
            self._is_reloaded = False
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
        if self._companion and self._place.loop is None:  # It may write the weights, so it cannot wait for a step.
            self._arrive()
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
        journal.restore(in_setup=self._place.loop is not None)

    def _arrive(self, *, only_new: bool = False) -> None:
        self._journal.arrive(only_new=only_new)
        self._steps.watch(hooks=not only_new)
        self._steps.end_iteration()
        place = self._place
        names, again, place.names, place.again = place.names, place.again or {}, {}, None
        if "tally" in again and "opening" not in again:  # The lines that the script broke out of run again.
            self._script.turn_back(again["tally"])
            self._data.set_random(again.get("random", {}))
        if self._ranks.rank == 0:
            self._checkpoints.make_lost(names)
        self._resume_companion()

    def _keep_changes(self) -> None:
        """Makes what the script has changed since `reload` part of the record that it is to arrive at."""
        journal = self._journal
        journal.collect_edits(self.iterations, always=True)
        self._is_reloaded = False
        if not journal.pending:
            return
        try:
            journal.check()
        except ResumeMismatch:  # The script may add what is missing on its way.
            return
        journal.write(self._place, {}, as_pending=True)
        self._store.flush()
        self._take_up(chosen=True)

    def _boundary(self) -> None:
        """Offers the store the state as it is. An iteration is not whole while gradients wait for their step."""
        if (not self._steps.accumulating and self._store.due()) or self._is_forced:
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
