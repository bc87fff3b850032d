"""A script's place in its data, the state of its loaders between passes, and its random generators."""

import logging
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from optstate.torch._recording import randomness
from optstate.torch._recording.keeper import Stored, Terms
from optstate.torch._recording.loaders import (
    KeptLoader,
    Reach,
    Snapshot,
    base_of,
    batcher_of,
    has_persistent_workers,
    workers_have_state,
)
from optstate.torch._recording.passes import Mark, Pass
from optstate.torch._recording.randomness import States
from optstate.torch._recording.script import Script

_log = logging.getLogger("optstate")
_ever_used: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Data:
    def __init__(self, script: Script) -> None:
        self.current: Pass | None = None
        self.unsought: Mark | None = None
        """A recorded pass whose loader the script has yet to show."""
        self._script, self._reach = script, Reach()
        self._generators: dict[str, Any] = {}
        self._devices: list[torch.device] = []
        self._loader: Any = None
        self._owners: dict[str, Any] = {}
        self._premade: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
        """The loaders that were there before the loop, each with its description and its generators' checksum."""
        self._premade_owners: dict[int, Any] = {}
        self._last: Stored = {}
        """What the next pass needs to know of the earlier ones."""
        self._is_inherited = False
        """Those were in another process."""
        self._at_end: Snapshot = {}

    def refresh(self) -> None:
        """Looks the generators and devices up again."""
        own = {way: owner for way, owner in self._owners.items() if isinstance(owner, randomness.GENERATORS)}
        self._generators, self._devices = self._script.generators() | own, self._script.devices()

    @property
    def device(self) -> torch.device:
        return self._devices[0] if self._devices else torch.device("cpu")

    def random(self) -> States:
        return randomness.capture(self._generators, self._devices)

    def set_random(self, states: States) -> None:
        randomness.restore(states, self._generators, self._devices)

    def notice(self, loaders: Iterable[Any]) -> None:
        """Takes in the loaders that the script has made before its loop, those for validation included."""
        for loader in loaders:
            if "dataset" in vars(loader) and loader not in self._premade and loader not in _ever_used:
                owners = self._reach.owners(loader)
                self._premade[loader] = _describe(loader), _checksum(self._reach.snapshot(owners))
                self._premade_owners |= {id(owner): owner for owner in owners.values() if owner is not loader}

    @property
    def has_other_loaders(self) -> bool:
        return any(loader is not base_of(self._loader) for loader in self._premade)

    def capture(self) -> Stored:
        mark = self.current.mark if self.current else self.unsought
        last = dict(self._last)
        if not mark and self._loader is not None and not self._is_inherited:
            last["end"] = self._reach.snapshot(self._owners)
            for way, key in last["end"].keys() - last["first"].keys():
                last["first"][way, key] = self._reach.first_value(self._owners[way], key)
        return {"pass": mark and vars(mark), "last": last, "premade": self._capture_premade(in_pass=bool(mark))}

    def restore_loaders(self, entries: Iterable[Any]) -> list[Any]:
        """Puts back the state of the loaders that were there before the loop. Returns that of those not found."""
        unmatched = []
        for entry in entries:
            description, checksum, snapshot, has_workers = entry
            alike = {loader: known for loader, (text, known) in self._premade.items() if text == description}
            exact = [loader for loader, known in alike.items() if known == checksum]
            unmatched += [] if alike else [entry]
            for loader in exact or alike:
                if self.current and loader is base_of(self._loader):
                    continue
                if has_workers and has_persistent_workers(loader) and loader._iterator is None:
                    iter(loader)  # Only its first pass draws a seed for the workers.
                self._reach.apply(self._reach.owners(loader), snapshot)
        return unmatched

    def take_up(self, stored: Stored) -> None:
        """Stands where a record does, until `begin` or `seek` shows the loader."""
        self.current, self.unsought = None, Mark(**stored["pass"]) if stored["pass"] else None
        self._last, self._is_inherited = dict(stored.get("last", {})), True

    def begin(self, loader: Iterable[Any], terms: Terms) -> Pass:
        """Starts a pass, and fetches its first batch."""
        self.use(loader)
        if self._is_inherited and self._last:
            self._check_size(loader, terms)
            self._start_workers(loader)
            self._continue_streams()
        snapshot = self._reach.snapshot(self._owners)
        mark = Mark(self.random(), snapshot)
        self._note_start(loader, mark)
        self.current, self.unsought = Pass(loader, self, mark), None
        self.current.start()
        self._last["size"] = self.current.mark.size if base_of(loader) in self._premade_list() else 0
        self._last["description"] = self._premade[base_of(loader)][0] if self._last["size"] else None
        return self.current

    def seek(self, loader: Iterable[Any], done: int, epoch: int, terms: Terms, *, verify: bool) -> int:
        """Replays the recorded pass. Returns how many batches are done. The random states are left anyhow."""
        mark = self.unsought
        assert mark
        self.use(loader)
        self._start_workers(loader, but_last=True)
        self._reach.apply(self._owners, mark.loader)
        self.set_random(mark.random)
        current = Pass(loader, self, mark)
        done = current.replay(done, epoch, terms, verify=verify)
        self.current, self.unsought, self._is_inherited = current, None, False
        self._last = {"first": {}, "renewed": []} | self._last
        self._last["size"] = self._last.get("size") and current.mark.size
        return done

    def finish(self) -> None:
        """Ends the pass, whether or not the loader has."""
        if self.current:
            generators = {way: owner for way, owner in self._owners.items() if way in self._generators}
            self._at_end = self._reach.snapshot(generators)
        self.current = self.unsought = None

    @contextmanager
    def ending(self, is_ending: bool) -> Iterator[None]:
        """Has a record leave the current pass out, as one at the epoch's end does."""
        current = self.current
        self.current = None if is_ending else current
        try:
            yield
        finally:
            self.current = current

    def _premade_list(self) -> list[Any]:
        return [loader for loader in self._premade if loader is base_of(self._loader)]

    def use(self, loader: Any) -> None:
        """Makes a loader the loop's, so that its generators are recorded."""
        for keeper in self._script.of_kind(KeptLoader):
            if base_of(keeper.target) is base_of(loader):
                keeper.release()
                self._script.forget(keeper)
        if loader is not self._loader and not self._is_inherited:
            self._last.pop("workers", None)
        self._loader, self._owners = loader, self._reach.owners(loader)
        if isinstance(base_of(loader), torch.utils.data.DataLoader):
            _ever_used.add(base_of(loader))
        self.refresh()

    def _note_start(self, loader: Any, mark: Mark) -> None:
        self._last = {"first": {}, "renewed": []} | self._last
        last = self._last
        last.pop("end", None)
        last.pop("by seed", None)
        for slot, state in mark.loader.items():
            if not slot[1]:
                last["first"].setdefault(slot, _checksum(state))
        last["renewed"] = [slot for slot, state in self._at_end.items() if mark.loader.get(slot) != state]
        self._is_inherited = False
        if has_persistent_workers(loader):
            workers = last.get("workers") or {"random": mark.random, "loader": mark.loader, "passes": 0}
            last["workers"] = workers | {"passes": workers["passes"] + 1}

    def _continue_streams(self) -> None:
        """Carries over what a loader that the script makes for each epoch shares with the last one. That is what
        still has the value which it began with, unless the script has been seen to set it anew."""
        last, carried = self._last, {}
        for (way, key), value in last.get("end", {}).items():
            owner = self._owners.get(way)
            if owner is None or (way, key) in last["renewed"]:
                continue
            first = last["first"].get((way, key))
            if last.get("by seed"):  # All that release 0.1.0 has to go by.
                is_fresh = owner.clone_state().set_state(value).initial_seed() == owner.initial_seed()
            elif id(owner) in self._premade_owners:
                continue
            elif not key:
                is_fresh = first in (None, _checksum(randomness.get_state(owner)))
            else:
                is_fresh = first is None or vars(owner).get(key) == first
            if is_fresh:
                carried[way, key] = value
        self._reach.apply(self._owners, carried, whole=False)

    def _start_workers(self, loader: Any, *, but_last: bool = False) -> None:
        """Brings persistent workers to where they were. They have no state to ask for, so any that they keep is
        made again by fetching all earlier passes."""
        workers = self._last.get("workers")
        if not workers or not has_persistent_workers(loader):
            return
        random, snapshot = self.random(), self._reach.snapshot(self._owners)
        passes = workers["passes"] - but_last
        base_of(loader)._iterator = None
        if passes:
            has_state = workers_have_state(loader)
            self._reach.apply(self._owners, workers["loader"])
            self.set_random(workers["random"])
            if has_state:
                _log.warning("the loader's persistent workers keep a random state; fetching %d passes again", passes)
                for _ in range(passes):
                    for _ in loader:
                        pass
            else:
                iter(base_of(loader))
        self._reach.apply(self._owners, snapshot)
        self.set_random(random)

    def _check_size(self, loader: Any, terms: Terms) -> None:
        """A script may make a loader for each epoch, or have several to choose from, with any batch sizes."""
        batcher, size = batcher_of(loader)[0], self._last.get("size")
        if not size or batcher is None or batcher.batch_size == size or not self._premade_list():
            return
        description = self._last.get("description") or self._premade[base_of(loader)][0]
        others = [batcher_of(other)[0] for other, (text, _) in self._premade.items() if text == description]
        if not any(other is not None and other.batch_size == size for other in others):
            terms.differs(f"the batch size was {size}, not {batcher.batch_size}")

    def _capture_premade(self, *, in_pass: bool) -> list[list[Any]]:
        captured = []
        for loader, (description, checksum) in self._premade.items():
            is_main = loader is base_of(self._loader)
            if is_main and in_pass:
                continue
            snapshot = self._reach.snapshot(self._reach.owners(loader))
            has_workers = not is_main and has_persistent_workers(loader) and loader._iterator is not None
            if has_workers or _checksum(snapshot) != checksum:
                captured.append([description, checksum, snapshot, has_workers])
        return captured


def _describe(loader: Any) -> str:
    length = None
    with suppress(TypeError, NotImplementedError):
        length = len(loader.dataset)
    return f"{type(loader.dataset).__name__} of {length}, {type(loader.sampler).__name__}"


def _checksum(value: Mapping[Any, Any] | Any) -> int:
    return zlib.crc32(value if isinstance(value, bytes) else repr(value).encode())
