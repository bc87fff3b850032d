"""The training loop's side of resume: where it is in the data, and the commit that ends each iteration."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from optstate import _extra
from optstate.errors import Error, ResumeMismatch, Unsupported
from optstate.torch import _randomness
from optstate.torch._attached import Attached
from optstate.torch._engine import Engine
from optstate.torch._loaders import fingerprint, generators_of

T = TypeVar("T")

_END: Any = object()


@dataclass
class Place:
    """A position in the data, with the random states from which it can be reached again."""

    epoch: int = 0
    batch: int = 0
    """The batches of this epoch that have been handed out."""
    at_epoch: bytes = b""
    """When `epochs` handed out this epoch."""
    at_loader: bytes = b""
    """When the loader was started. Empty if it has not been."""
    at_batch: bytes = b""
    """Before the last batch was fetched."""
    fingerprint: int = 0


class Loop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.attached = Attached(engine)
        self._loader_generators: dict[str, torch.Generator] = {}
        self.script_knows_place = False
        self._in_epoch: int | None = None
        self._accumulating = False
        self.resume()

    def resume(self) -> None:
        """Takes up the record that the engine has just read."""
        ranks, records = self._engine.ranks, self._engine.record.get("ranks")
        self._recorded_ranks = len(records) if records else ranks.size
        self._saved = _extra.decode(zlib.decompress(records[min(ranks.rank, len(records) - 1)])) if records else {}
        self.place = Place(**self._saved.get("place", {}))
        self._resumed_at = self._engine.step_count
        self._must_seek = bool(self._saved)
        self._accumulating = False

    def attach(self, targets: Mapping[str, Any]) -> None:
        for name, target in targets.items():
            self.attached.add(name, target)
        if self._saved and self._engine.step_count == self._resumed_at:
            self.restore()
        elif not self._engine.steps_made and not self.place.at_loader:
            self.commit()  # A crash in the first iteration must find one to return to.

    def restore(self) -> None:
        if not self._saved:
            return
        if self._recorded_ranks != self._engine.ranks.size:
            raise ResumeMismatch(
                f"the session recorded the data position and random state of {self._recorded_ranks} ranks, "
                f"but there are {self._engine.ranks.size}"
            )
        self.attached.restore(self._saved["objects"])
        if self.attached.schedulers() <= self._saved["objects"].keys():  # A new scheduler's start stands.
            self._engine.restore_groups()  # After the scheduler, whose constructor has rewritten them.
        self._set_random(self._saved["random"])

    def commit(self) -> None:
        engine = self._engine
        if self._must_seek and self.place.at_loader and engine.step_count == self._resumed_at:
            return  # The script is on its way back to the recorded batch.
        objects, buffers = self.attached.capture()
        own = {"place": vars(self.place), "objects": self._saved.get("objects", {}) | objects, "random": self._random()}
        # All ranks share the limit on harness state, and their random states repeat themselves.
        packed = zlib.compress(_extra.encode(own), level=min(engine.ranks.size - 1, 1))
        groups = [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in engine.groups()]
        engine.commit(buffers, {"ranks": engine.ranks.gather(packed), "groups": groups})

    def epochs(self, total: int) -> Iterator[int]:
        self.script_knows_place = True
        if not self._saved:
            self._commit_if_whole()
        try:
            while (epoch := self.place.epoch) < total:
                if self._must_seek and (epoch or self.place.at_loader):
                    self.restore()
                if self._must_seek and self.place.at_loader and self.place.at_epoch:
                    self._set_random(self.place.at_epoch)
                else:
                    self.place.at_epoch = self._random()
                self._in_epoch, place, saved = epoch, self.place, self._saved
                yield epoch
                if self._saved is not saved:
                    continue  # The optimizer was rewound.
                self.place, self._must_seek = Place(epoch + 1), False
                if not place.at_loader or epoch + 1 == total:  # Otherwise the next loader's start commits.
                    self._commit_if_whole()
        finally:
            self._in_epoch = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        self._loader_generators = generators_of(loader)
        if self._must_seek and self.place.epoch and not self.script_knows_place:
            raise ResumeMismatch(
                f"the run resumes in epoch {self.place.epoch}, but the script has not asked where it is; "
                "loop with `for epoch in optimizer.epochs(n)`"
            )
        batches = self._seek(loader) if self._must_seek and self.place.at_loader else self._start(loader)
        place = self.place
        while True:
            before = self._random()
            if (batch := next(batches, _END)) is _END:
                break
            place.batch, place.at_batch, place.fingerprint = place.batch + 1, before, fingerprint(batch)
            steps_made = self._engine.steps_made
            yield batch
            if self.place is not place:
                return  # The optimizer was rewound.
            parameters = self._engine.names.parameters.values()
            self._accumulating = self._engine.steps_made == steps_made and any(p.grad is not None for p in parameters)
            self._commit_if_whole()
        self.place = Place(place.epoch + 1)

    def _commit_if_whole(self) -> None:
        # Gradients that are accumulating over several batches are not recorded, so resume must redo those batches.
        if not self._accumulating:
            self.commit()

    def _start(self, loader: Iterable[T]) -> Iterator[T]:
        if self.place.at_loader:  # The script broke out of the last pass.
            self.place = Place(self.place.epoch + 1)
        if self._in_epoch not in (None, self.place.epoch):
            raise Error("batches() was called twice in one epoch; loop over other loaders directly")
        if self._must_seek:
            _randomness.continue_streams(self._saved["random"], self._loader_generators)
        self._must_seek = False
        self.place.at_loader = self._random()
        self._commit_if_whole()
        return iter(loader)

    def _seek(self, loader: Iterable[T]) -> Iterator[T]:
        """Replays the epoch's start and skips what was done. A loader draws its seeds when it starts."""
        place = self.place
        self.restore()
        self._set_random(place.at_loader)
        batches = iter(loader)
        if place.batch:
            for _ in range(place.batch - 1):
                next(batches, _END)
            self._set_random(place.at_batch)
            if (batch := next(batches, _END)) is _END or fingerprint(batch) != place.fingerprint:
                raise Unsupported(
                    f"the {type(loader).__name__} cannot be reproduced: batch {place.batch} of epoch {place.epoch} is "
                    "not the one that was trained on; check that its data is the same, and attach its generator"
                )
            self._set_random(self._saved["random"])
        self._must_seek = False
        return batches

    def _sources(self) -> tuple[dict[str, Any], set[torch.device]]:
        devices = {parameter.device for parameter in self._engine.names.parameters.values()}
        return self.attached.generators | self._loader_generators, devices

    def _random(self) -> bytes:
        return _randomness.capture(*self._sources())

    def _set_random(self, captured: bytes) -> None:
        _randomness.restore(captured, *self._sources())
