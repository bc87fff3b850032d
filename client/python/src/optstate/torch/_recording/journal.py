"""Makes a script's records, and brings the script back to the last one. When to do either is the loop's business."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optstate.errors import ResumeMismatch
from optstate.torch._ranks import Ranks
from optstate.torch._recording.data import Data
from optstate.torch._recording.discovery import Census
from optstate.torch._recording.iterators import OwnIterators
from optstate.torch._recording.keeper import Terms
from optstate.torch._recording.loaders import KeptLoader, base_of
from optstate.torch._recording.modules import KeptModule
from optstate.torch._recording.objects import KeptContainer
from optstate.torch._recording.optimizers import OWN
from optstate.torch._recording.packing import Packer, Unpacker
from optstate.torch._recording.recorder import Recorder, Saved
from optstate.torch._recording.schedules import KeptSchedule
from optstate.torch._recording.script import Script, fresh_census, unrecorded_scheduler
from optstate.torch._store import Store
from optstate.torch._tensors import as_tensor


@dataclass
class Place:
    """Where a script is in its loops."""

    epoch: int = 0
    batch: int = 0
    """The batches of this epoch that have been handed out. In a record, those that are done."""
    iterations: int = 0
    loop: list[Any] | None = None
    """The kind and length of the outermost loop. None outside any, as in a loop of the script's own."""
    left: list[list[Any]] = field(default_factory=list)
    """The loops that the script broke out of, and went on from."""
    start: tuple[int, int] = (0, 0)
    """The epochs and the iterations that earlier loops did."""
    asks: bool = False
    """The script asks where it is before its first step."""
    opening: dict[str, Any] | None = None
    """What the epoch's opening lines began with: the random states, the tally and the numbers of groups."""
    cut_at: int = 0
    """The batch at which the script broke out of the last pass, and went on with the next epoch."""
    again: dict[str, Any] | None = None
    """After a `break`, how to let the script decide once more whether to stop."""
    irregular: list[Any] = field(default_factory=list)
    """The entries of the tally that do not change in every iteration."""
    names: dict[str, bool] = field(default_factory=dict)
    """The checkpoints that are to name this record, and whether each replaces another."""


class Journal:
    def __init__(self, store: Store, ranks: Ranks, *, override: bool) -> None:
        self.script = Script()
        self.data = Data(self.script)
        self.iterators = OwnIterators(self._is_recorded)
        self.terms = Terms(store.name, override)
        self.pending: Saved | None = None
        """The record that the script has yet to reach."""
        self.differs = False
        """Something takes effect that no record holds yet."""
        self.is_discovered = False
        self.companion_state: Callable[[], Mapping[str, Any]] = dict
        self.unclaimed: dict[str, Any] | None = None
        """The companion's state in the last record, until it has resumed from that."""
        self._store, self._ranks, self._recorder = store, ranks, Recorder(store, ranks)
        self._record_terms = self.terms
        self._restored: set[str] = set()
        self._unmatched_loaders: list[Any] = []
        self._recorded_iterators: list[int] = []

    def take_up(self, *, chosen: bool = False) -> Place | None:
        """Reads the last record. One that the script has `chosen` takes the script's declarations without asking."""
        saved = self.pending = self._recorder.read()
        self._record_terms = Terms(self.terms.session, chosen or self.terms.override)
        self._restored, self.differs = set(), False
        for keeper in self.script.optimizers:
            keeper.settings.forget_changes()
        if saved is None:
            return None
        unpacker = self._unpacker(saved)
        self.unclaimed = unpacker.unpack(saved.own.get("companion")) or None
        saved.own["data"] = unpacker.unpack(saved.own["data"])
        if self._ranks.rank >= saved.ranks:  # A new rank keeps its own random stream.
            saved.own["random"] = {}
        self.data.take_up(saved.own["data"])
        self._recorded_iterators = [] if chosen or self.terms.override else saved.own.get("iterators", [])
        return Place(**saved.own["place"])

    @property
    def data_terms(self) -> Terms:
        return self._record_terms

    def write(self, place: Place, metrics: dict[str, float], *, as_pending: bool = False) -> None:
        """Records the script. `as_pending` takes the data and the random states from the pending record."""
        script = self.script
        if not self.is_discovered or (script.has_begun and script.may_have_grown()):
            self.discover()
        if self._store.unrecorded_steps and any(not keeper.attached for keeper in script.of_kind(KeptSchedule)):
            raise unrecorded_scheduler(self._store.unrecorded_steps)
        packer = Packer(self._store.trained(), takes_any=self._store.takes_any_tensor)
        objects = script.capture(packer)
        earlier = self.pending.own if self.pending and as_pending else None
        data = earlier["data"] if earlier else self.data.capture()
        if self._unmatched_loaders and not script.has_begun and not earlier:
            data["premade"] += self._unmatched_loaders
        own = {
            "place": vars(place),
            "objects": objects,
            "data": packer.pack(data, "data/"),
            "random": earlier["random"] if earlier else self.data.random(),
            "iterators": self._recorded_iterators or self.iterators.capture(),
        }
        if companion := self.unclaimed or (self.companion_state() if self._ranks.rank == 0 else None):
            tensors = {
                key: as_tensor(value) if type(value) is np.ndarray else value for key, value in companion.items()
            }
            own["companion"] = packer.pack(tensors, "companion/")
        self._recorder.write(own, packer, place.iterations, metrics)
        self.differs = False

    def discover(self, *, in_iteration: bool = False) -> None:
        """Looks for what the script has not attached."""
        wanted = self.pending.own["objects"] if self.pending else {}
        census = Census.take()
        self.script.discover(census, wanted)
        if any("found" in wanted[name] for name in self.script.missing(wanted)):
            del census
            census = fresh_census()
            self.script.discover(census, wanted)
        if not self.script.has_begun:
            self.data.notice(census.loaders)
            if not in_iteration:
                self.iterators.notice(census)
        self.data.refresh()
        self._ranks.locate(self.data.device)
        self.is_discovered = True

    def expects_attached(self) -> bool:
        """Reports whether the pending record has objects that the script has yet to attach."""
        objects = self.pending.own["objects"] if self.pending else {}
        awaited = [name for name in objects if name not in self.script.keepers and "found" not in objects[name]]
        return any(objects[name].get("required", objects[name].get("state") is not None) for name in awaited)

    def is_complete(self) -> bool:
        """Reports whether the script has all that the pending record does."""
        assert self.pending
        objects = self.pending.own["objects"]
        return (
            not self.script.missing(objects)
            and not self.expects_attached()
            and not self._recorded_iterators
            and all(
                len(objects.get(keeper.name, {}).get("groups", ())) <= len(keeper.target.param_groups)
                for keeper in self.script.optimizers
                if keeper.target is not None
            )
        )

    def compare(self, *, arrived: bool = False) -> None:
        saved, terms = self.pending, self._record_terms
        assert saved
        if saved.ranks != self._ranks.size:
            terms.differs(f"it had {saved.ranks} ranks, not {self._ranks.size}")
        attached = [keeper for keeper in self.script.optimizers if keeper.attached]
        for keeper in [keeper for keeper in attached if keeper.name == OWN] or attached:
            keeper.forked = saved.changes
        for keeper in self.script.optimizers:
            keeper.iterations = saved.own["place"]["iterations"]
        differs = self.script.compare(saved.own["objects"], terms, arrived=arrived)
        self.differs |= differs or saved.ranks != self._ranks.size

    def check(self) -> None:
        """Refuses the pending record if it does not fit the script, which is where the record was made."""
        saved = self.pending
        assert saved
        objects = saved.own["objects"]
        if any("found" in objects[name] for name in self.script.missing(objects)):
            self.discover(in_iteration=True)
        self.compare(arrived=True)
        self.script.check(objects, self._unpacker(saved), self._record_terms, saved.own["place"]["iterations"])
        if "model" in objects and "names" not in objects["model"]:
            self._check_unlisted(saved)
        self.differs |= self._record_terms.has_overridden or self._store.is_outdated

    def check_modules(self) -> None:
        saved = self.pending
        assert saved
        for keeper in self.script.of_kind(KeptModule):
            if keeper.name in saved.own["objects"]:
                keeper.check(saved.own["objects"][keeper.name], self._unpacker(saved), self._record_terms)

    def check_iterators(self) -> None:
        self._unmatched_loaders = []
        if self._recorded_iterators:
            self.iterators.check(self._recorded_iterators)
            self._recorded_iterators = []

    def restore(
        self,
        *,
        arrived: bool = False,
        groups: Mapping[str, int] | None = None,
        only_new: bool = False,
        in_setup: bool = False,
    ) -> None:
        """Puts back all that fits.

        Args:
            only_new: Spare what was put back before, since an iteration is under way.
            in_setup: Spare the generators. The script may yet split its data, and must draw what it drew before.
        """
        saved, script = self.pending, self.script
        assert saved
        self.compare(arrived=arrived)
        self.data.refresh()
        if not only_new:
            self._store.put_back()
        if not only_new and not in_setup:
            self._unmatched_loaders = self.data.restore_loaders(saved.own["data"].get("premade", ()))
        unpacker = self._unpacker(saved)
        only = script.keepers.keys() - self._restored if only_new else None
        self._restored |= script.restore(saved.own["objects"], unpacker, arrived=arrived, groups=groups, only=only)
        if not only_new and not in_setup:
            self.data.set_random(saved.own["random"])

    def restore_orders(self) -> None:
        """Undoes what an epoch's opening lines did again to attached containers, such as shuffling a list, since the
        loader is about to be replayed from them. Their numbers stay as at the epoch's start."""
        assert self.pending
        script = self.script
        if names := {keeper.name for keeper in script.of_kind(KeptContainer)}:
            tally = script.tally()
            script.restore(self.pending.own["objects"], self._unpacker(self.pending), arrived=True, only=names)
            script.turn_back(tally)

    def restore_later_loaders(self) -> None:
        """Restores the loaders that the script has made since `attach`."""
        if self._unmatched_loaders and not self.script.has_begun:
            self.discover()
            random = self.data.random()
            self._unmatched_loaders = self.data.restore_loaders(self._unmatched_loaders)
            self.data.set_random(random)

    def arrive(self, *, only_new: bool = False) -> None:
        """Puts the script where the record has it, for good."""
        self.check()
        self.restore(arrived=True, groups={}, only_new=only_new)
        self.pending = None
        for keeper in self.script.optimizers:
            keeper.settings.forget_changes()

    def show_settings(self, *, as_before: bool, at: int | None = None) -> None:
        for keeper in self.script.optimizers:
            keeper.settings.show(as_before=as_before, at=at)

    def collect_edits(self, iterations: int, *, always: bool = False) -> None:
        for keeper in self.script.optimizers:
            self.differs |= keeper.settings.collect_edits(iterations, always=always)

    def stop_showing(self) -> None:
        for keeper in self.script.optimizers:
            keeper.settings.stop_showing()
            keeper.settings.has_begun = True

    def _unpacker(self, saved: Saved) -> Unpacker:
        unpacker = Unpacker(saved.tensors, self.data.device)
        for name, parameter in self._store.trained().items():
            if name in saved.trained:
                unpacker.claim(name, parameter)
        return unpacker

    def _check_unlisted(self, saved: Saved) -> None:
        """Refuses a tensor that the model lacks, in a session whose record does not list them."""
        model = self.script.keepers.get("model")
        if not isinstance(model, KeptModule):
            return
        known = model.tensors().keys() | model.unsaved_buffers() | set(saved.trained)
        for name in saved.tensors:
            if "/" not in name and name not in known and not model.is_excluded(name):
                raise ResumeMismatch(
                    f"session {self.terms.session!r} has a tensor {name!r}, which the model lacks. Build the model "
                    f"with it before the loop, or drop it with attach(model, exclude=[{name!r}])"
                )

    def _is_recorded(self, iterator: Any) -> bool:
        loaders = [keeper.target for keeper in self.script.of_kind(KeptLoader)]
        if any(base_of(loader)._iterator is iterator for loader in loaders):
            return True
        return self.data.current is not None and self.data.current.has_started(iterator)
