"""One pass over a loader, and its replay."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data.dataloader import _BaseDataLoaderIter

from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._recording.attributes import reached
from optstate.torch._recording.keeper import Terms
from optstate.torch._recording.loaders import Snapshot, arrays_in, batcher_of, fingerprint
from optstate.torch._recording.randomness import States

END: Any = object()

_LOOKAHEAD = 2
"""The fetches whose random states are kept. Accelerate's loader makes each batch during the fetch before."""
_RECHECK = 8
"""At every so many batches, a witnessed fetch shows again whether the loader draws."""


class Generators(Protocol):
    def random(self) -> States: ...
    def set_random(self, states: States) -> None: ...


@dataclass
class Mark:
    """How far a pass has got, and all that it takes to get there again."""

    random: States
    """When the loader was started."""
    loader: Snapshot = field(default_factory=dict)
    fetched: int = 0
    ended: bool = False
    """The loader has said that it has no more."""
    fingerprints: dict[int, int] = field(default_factory=dict)
    """Of the first batch and of a recent one, by their numbers from 1."""
    before: dict[int, States] = field(default_factory=dict)
    """The random states before the last witnessed fetches."""
    draws: bool = False
    """The loader draws from those, so every fetch is witnessed."""
    size: int = 0
    """Of a batch on this rank. 0 if it cannot be told."""
    shards: int = 1
    """How many ranks divide the samples."""
    skipped: int = 0
    """The samples, of all ranks, that were done under another batch size or number of ranks."""

    @property
    def offset(self) -> int:
        """The batches that those samples count for."""
        return self.skipped // (self.size * self.shards) if self.skipped else 0


class Pass:
    def __init__(self, loader: Iterable[Any], generators: Generators, mark: Mark) -> None:
        self.loader, self.mark = loader, mark
        self.batch: Any = END
        """The last one that was fetched."""
        self.is_released = False
        self._generators = generators
        self._batches: Iterator[Any] = iter(())

    def start(self) -> None:
        self._open()
        mark = self.mark
        mark.fetched, mark.ended = (0, True) if self.batch is END else (1, False)
        mark.size, mark.shards = self._shape()
        mark.fingerprints = {} if self.batch is END else {1: fingerprint(self.batch)}

    def fetch(self, *, witnessed: bool) -> Any:
        """Returns the next batch, or END. A witnessed batch is one by which a replay can be checked."""
        mark = self.mark
        if witnessed or mark.draws or mark.fetched == 1:
            before = self._generators.random()
            batch = next(self._batches, END)
            if batch is not END:
                self._witness(batch, before)
        else:
            batch = next(self._batches, END)
        self.batch = batch
        if batch is END:
            mark.ended = True
        else:
            mark.fetched += 1
        return batch

    def replay(self, done: int, epoch: int, terms: Terms, *, verify: bool) -> int:
        """Starts the loader as it was started, and skips what was fetched. Returns how many batches are done.

        The random states are the caller's to set before, and to put back after.
        """
        mark = self.mark
        if batcher_of(self.loader)[0] is None:  # Only a batch can tell its size.
            self._open()
        size, shards = self._shape()
        if mark.size and size and (size, shards) != (mark.size, mark.shards):
            return self._resize(done, size, shards, terms)
        if batcher_of(self.loader)[0] is not None:
            self._open()
        for number in range(1, mark.fetched + 1):
            if number > 1:
                if number in mark.before:
                    self._generators.set_random(mark.before[number])
                self.batch = next(self._batches, END)
            expected = mark.fingerprints.get(number)
            if verify and (self.batch is END or (expected is not None and fingerprint(self.batch) != expected)):
                raise Unsupported(
                    f"the {type(self.loader).__name__} cannot be reproduced: batch {number + mark.offset} of epoch "
                    f"{epoch} is not the one that was trained on. Check that its data is the same, and attach any "
                    "generator that it draws from; if you changed the data on purpose, pass verify=False"
                )
        if mark.ended:
            self.batch = next(self._batches, END)
        return done

    def release(self) -> None:
        """Lets the loader's workers end now, as they do when a script leaves a plain loop. Only a replay goes on."""
        self._batches, self.is_released = iter(()), True

    def has_started(self, iterator: Any) -> bool:
        """Reports whether a DataLoader's iterator is this pass's, or lies behind it."""
        if iterator is self._batches:
            return True
        if isinstance(self._batches, _BaseDataLoaderIter):
            return False
        return any(getattr(iterator, "_dataset", None) is owner for _, owner in reached(self.loader, ""))

    def _witness(self, batch: Any, before: States) -> None:
        mark, number = self.mark, self.mark.fetched + 1
        if number == 2 or (not mark.draws and number % _RECHECK == 0):
            mark.draws = before != self._generators.random()
        kept = number - _LOOKAHEAD if mark.draws else number
        mark.before = {at: states for at, states in mark.before.items() if at > kept} | {number: before}
        first = {1: mark.fingerprints[1]} if 1 in mark.fingerprints else {}
        mark.fingerprints = first | {number: fingerprint(batch)}

    def _open(self) -> None:
        """Starts the loader and fetches its first batch, which is when most draw their order."""
        batcher, mark = batcher_of(self.loader)[0], self.mark
        with _skipping(batcher, mark.skipped):
            self._batches = iter(self.loader)
            if mark.skipped and batcher is None:
                self._batches = itertools.islice(self._batches, mark.offset, None)
            self.batch = next(self._batches, END)

    def _shape(self) -> tuple[int, int]:
        batcher, sharers = batcher_of(self.loader)
        if batcher is not None:
            return batcher.batch_size, sharers * getattr(batcher.sampler, "num_replicas", 1)
        if self.mark.skipped:
            return self.mark.size, self.mark.shards
        shape = getattr(next(arrays_in(self.batch), None), "shape", ()) if self.batch is not END else ()
        return shape[0] if shape else 0, 1

    def _resize(self, done: int, size: int, shards: int, terms: Terms) -> int:
        """Goes on from the same sample, in batches of another size."""
        mark = self.mark
        if size != mark.size:
            terms.differs(f"the batch size was {mark.size}, not {size}")
        else:
            terms.differs(f"the data was divided among {mark.shards} ranks, not {shards}")
        samples = mark.skipped + (done - mark.offset) * mark.size * mark.shards
        if batcher_of(self.loader)[0] is None and samples % size:
            raise ResumeMismatch(
                f"{samples} samples of this epoch are done, which batches of {size} do not add up to, and a "
                f"{type(self.loader).__name__} cannot start within a batch; use a DataLoader, or finish the epoch first"
            )
        self.mark = Mark(mark.random, mark.loader, size=size, shards=shards, skipped=samples)
        self._generators.set_random(mark.random)
        self.start()
        return self.mark.offset


class _Rest:
    """A sampler without its first indices."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(iter(self._sampler), self._count, None)

    def __len__(self) -> int:
        return max(len(self._sampler) - self._count, 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


@contextmanager
def _skipping(batcher: Any, samples: int) -> Iterator[None]:
    """Has a batch sampler that is started meanwhile begin past some samples. Ranks must take equally many batches,
    so up to one sample for each is seen again."""
    if batcher is None or not samples:
        yield
        return
    sampler = batcher.sampler
    batcher.sampler = _Rest(sampler, samples // getattr(sampler, "num_replicas", 1))
    try:
        yield
    finally:
        batcher.sampler = sampler
