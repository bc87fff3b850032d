"""What a data loader reaches, and what it takes to have it give the same batches again."""

import copy
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._recording import randomness
from optstate.torch._recording.attributes import Attributes, is_library, reached
from optstate.torch._recording.keeper import Stored
from optstate.torch._recording.objects import KeptObject
from optstate.torch._recording.packing import SCALARS, Packer, Unpacker, is_plain, sample_checksum

Snapshot = dict[tuple[str, str], Any]
"""A loader's generators and the attributes that have changed, by the way to their owner and their name.
A generator's name is empty."""

_TRANSIENT = frozenset({"end_of_dataloader", "remainder", "next_iter_state", "sampler", "_iterator"})


def check_replayable(loader: Iterable[Any]) -> None:
    if isinstance(loader, Iterator):
        raise Unsupported(
            f"a {type(loader).__name__} object cannot be started again on resume; "
            "give batches() the loader itself, and wrap what it returns. To zip loaders or to generate batches, "
            "give it an object whose __iter__ does that"
        )
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise Unsupported(f"a {type(loader).__name__} is not a loader; give something that can be iterated over")
    if getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True):
        raise Unsupported("a loader with in_order=False cannot be resumed: the order of its batches is not fixed")


def base_of(loader: Any) -> Any:
    """Returns the loader inside Accelerate's."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def is_stateful(loader: Any) -> bool:
    """Reports whether a loader is torchdata's StatefulDataLoader."""
    return hasattr(base_of(loader), "next_iter_state")


def has_persistent_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "num_workers", 0))


def batcher_of(loader: Any) -> tuple[Any, int]:
    """Returns the batch sampler that groups a sampler's indices, if any, and how many ranks share its batches."""
    batcher, sharers = getattr(loader, "batch_sampler", None), 1
    while hasattr(batcher, "batch_sampler"):
        sharers *= 1 if getattr(batcher, "split_batches", False) else getattr(batcher, "num_processes", 1)
        batcher = batcher.batch_sampler  # type: ignore[union-attr]
    return batcher if hasattr(batcher, "sampler") and hasattr(batcher, "batch_size") else None, sharers


def arrays_in(batch: Any) -> Iterator[Any]:
    """Yields the tensors, arrays, numbers and strings of a batch."""
    if isinstance(batch, Tensor | np.ndarray | np.generic | str | bytes | int | float):
        yield batch
    elif isinstance(batch, Mapping):
        for key in sorted(batch, key=str):
            yield from arrays_in(batch[key])
    elif isinstance(batch, list | tuple):
        for part in batch:
            yield from arrays_in(part)
    else:
        yield from (
            value for value in getattr(batch, "__dict__", {}).values() if isinstance(value, Tensor | np.ndarray)
        )


def fingerprint(batch: Any) -> int:
    """Returns a checksum of a sample of a batch's values."""
    running = 0
    for values in arrays_in(batch):
        if isinstance(values, Tensor):
            running = sample_checksum(values, running) if is_plain(values) else running
        elif isinstance(values, np.ndarray | np.generic):
            running = running if values.dtype.hasobject else sample_checksum(values, running)
        else:
            running = zlib.crc32(repr(values).encode(), running)
    return running


class Reach:
    """Remembers how the objects behind loaders were when they were first seen."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Attributes]] = {}

    def knows(self, owner: Any) -> bool:
        known = self._known.get(id(owner))
        return known is not None and known[0]() is owner

    def owners(self, loader: Any) -> dict[str, Any]:
        """Returns the generators and the objects with attributes that a loader reaches."""
        self._known = {key: known for key, known in self._known.items() if known[0]() is not None}
        found = {}
        for way, owner in reached(base_of(loader), "loader"):
            if randomness.is_own_generator(owner) or self._attributes(owner):
                found[way] = owner
        if base_of(loader) is not loader and self._attributes(loader):
            found["wrapper"] = loader
        return found

    def snapshot(self, owners: Mapping[str, Any]) -> Snapshot:
        taken: Snapshot = {}
        for way, owner in owners.items():
            if isinstance(owner, randomness.GENERATORS):
                taken[way, ""] = randomness.get_state(owner)
            elif (attributes := self._attributes(owner)) and (moved := attributes.moved()):
                kept = {key: _frozen(value, attributes.first(key)) for key, value in moved.items()}
                has_handle = any(kept[key] is None and type(value) not in SCALARS for key, value in moved.items())
                for key, value in kept.items():
                    # A flag may say that a file is open, which in a new process is not so.
                    if value is not None and not (has_handle and type(value) is bool):
                        taken[way, key] = value
        return taken

    def first_value(self, owner: Any, key: str) -> Any:
        attributes = self._attributes(owner)
        value = attributes.first(key) if attributes else None
        return value if type(value) in SCALARS else None

    def apply(self, owners: Mapping[str, Any], snapshot: Snapshot, *, whole: bool = True) -> None:
        """Puts a snapshot back. If it is `whole`, numbers that it lacks return to their first values."""
        for way, owner in owners.items():
            values = {key: value for (at, key), value in snapshot.items() if at == way}
            if isinstance(owner, randomness.GENERATORS):
                if "" in values:
                    with suppress(TypeError, ValueError, RuntimeError):  # It is of another kind now.
                        randomness.set_state(owner, values[""])
            elif attributes := self._attributes(owner):
                if whole:
                    attributes.reset(but=values)
                for key, value in values.items():
                    attributes.put(key, _thawed(value, vars(owner).get(key)))

    def _attributes(self, owner: Any) -> Attributes | None:
        if self.knows(owner):
            return self._known[id(owner)][1]
        if not isinstance(getattr(owner, "__dict__", None), dict) or hasattr(owner, "__code__"):
            return None
        private = [key for key in vars(owner) if key.startswith("_") and is_library(owner)]
        attributes = Attributes(vars(owner), _TRANSIENT.union(private))
        with suppress(TypeError):
            self._known[id(owner)] = weakref.ref(owner), attributes
            return attributes
        return None


def _frozen(value: Any, first: Any) -> Any:
    """Returns a copy of a number, of an order that is shuffled in place, or of samples' weights. None otherwise."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.number):
        return value.item()
    if not isinstance(value, list | np.ndarray | Tensor) or getattr(value, "ndim", 1) != 1 or not len(value):
        return None
    if isinstance(value, list):
        is_order = isinstance(first, list) and all(type(item) is int for item in value)
        return torch.tensor(value) if is_order and sorted(value) == list(range(len(value))) else None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "if":
        return None
    copied = value.detach().cpu().clone() if isinstance(value, Tensor) else torch.tensor(value.copy())
    is_cache = copied.is_floating_point() and getattr(first, "shape", None) != value.shape
    return None if is_cache else copied


def _thawed(value: Any, like: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if isinstance(like, list):
        like[:] = value.tolist()
        return like
    return value.numpy().copy() if isinstance(like, np.ndarray) else value.clone()


def workers_have_state(loader: Any) -> bool:
    """Reports whether fetching a sample draws random numbers or changes the data set. It asks a worker of its own,
    since a file that the data set opened here would be shared by all later workers."""
    base = base_of(loader)
    if isinstance(base.dataset, IterableDataset):
        return True
    context = base.multiprocessing_context
    return bool(next(iter(DataLoader(_Probe(base), None, num_workers=1, multiprocessing_context=context))))


class _Probe(torch.utils.data.Dataset[bool]):
    def __init__(self, loader: Any) -> None:
        self._loader = copy.copy(loader)
        self._loader._iterator = None

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> bool:
        loader, reach = self._loader, Reach()
        if loader.worker_init_fn:
            with suppress(Exception):  # It may expect the worker's data set to be the real one.
                loader.worker_init_fn(0)
        owners = reach.owners([loader.dataset, loader.collate_fn])
        before = randomness.capture({}, ()), repr(reach.snapshot(owners))
        for index in range(0, len(loader.dataset), len(loader.dataset) // 8 or 1):
            sample = loader.dataset[index]
            loader.collate_fn(sample if loader.batch_sampler is None else [sample, sample])
        return before != (randomness.capture({}, ()), repr(reach.snapshot(owners)))


class KeptLoader(KeptObject):
    """A StatefulDataLoader that the script iterates over by itself."""

    def capture(self, packer: Packer) -> Stored:
        loader = base_of(self.target)
        if loader._iterator is None:  # Asking for its state would start it, and draw its seeds too early.
            return {"state": packer.pack(loader.next_iter_state or {}, f"{self.name}/state")}
        return super().capture(packer)

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        if not stored["state"]:
            return
        loader = base_of(self.target)
        if loader.num_workers and not isinstance(loader.dataset, IterableDataset) and workers_have_state(loader):
            raise Unsupported(
                f"the workers of {self.name} draw random numbers, which its state_dict does not keep; "
                "loop over batches(loader) or cycle(loader, steps=n)"
            )
        is_started = loader._iterator is not None and not loader._initial_iter_for_state_dict
        started = weakref.ref(loader._iterator) if is_started else None
        super().restore(stored, unpacker)
        if started and started() is not None:
            raise ResumeMismatch(
                f"{self.name} was started before it was restored; call iter() on it after attaching it"
            )
        loader.state_dict()  # It starts now, so that its seeds are drawn before the generators are put back.

    def release(self) -> None:
        """Undoes a restore, since the loop will replay the loader instead."""
        loader = base_of(self.target)
        if loader._initial_iter_for_state_dict:
            loader._iterator, loader._initial_iter_for_state_dict = None, False
        loader.next_iter_state = None
