"""One record of all ranks, to and from a store.

Its harness state has these keys:

    format    2. Records of release 0.1.0 have none
    ranks     each rank's plain state, compressed. If that is too large, the lengths of its parts in a tensor
    in a loop whether one of the loops made it, and not the script's own
    modules   the tensor of each key of each module's state_dict, for `optstate export --weights`

The tensors are the first rank's. Another rank has those in which it differs in its plain state.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from optstate import _extra
from optstate._state import Hyperparameters
from optstate.errors import Unsupported
from optstate.torch._ranks import Ranks
from optstate.torch._recording import legacy
from optstate.torch._recording.packing import Packer, is_plain, sample_checksums
from optstate.torch._store import Record, Store

FORMAT = 2

_OVERFLOW = "record/overflow"
_ROOM = 900 << 10
"""Of the 1 MiB that harness state may have."""


@dataclass
class Saved:
    """One rank's view of a record."""

    own: dict[str, Any]
    tensors: Mapping[str, Tensor]
    trained: Collection[str]
    changes: Sequence[Hyperparameters]
    ranks: int


class Recorder:
    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._store, self._ranks = store, ranks

    def read(self) -> Saved | None:
        ranks, tensors = self._ranks, {}

        def read() -> Record | None:
            record = self._store.read()
            if record is None:
                return None
            if (record.plain or {}).get("format", FORMAT) > FORMAT:
                raise Unsupported(f"session {self._store.name!r} was recorded by a later release; upgrade optstate")
            tensors["all"] = record.tensors
            return Record({}, record.plain, record.iterations, changes=record.changes, trained=set(record.trained))

        record = ranks.lead(read)
        if record is None:
            return None
        shared = {**ranks.hand_out(tensors.get("all", {})), **self._store.read_shards()}
        plain = record.plain or {}
        parts = plain.get("ranks")
        if not parts:  # Its tensors are those of a model, such as one that was imported.
            place = {"iterations": record.iterations}
            own: dict[str, Any] = {
                "place": place,
                "data": {"pass": None},
                "random": {},
                "objects": {"model": {"state": None}},
            }
            return Saved(own, shared, record.trained, record.changes, ranks.size)
        if _OVERFLOW in shared:
            whole = shared[_OVERFLOW].numpy().tobytes()
            parts = [whole[start:end] for start, end in pairwise(accumulate(parts, initial=0))]
        own = _extra.decode(zlib.decompress(parts[ranks.rank % len(parts)]))
        if "format" not in plain:
            own = legacy.upgrade(own, plain)
        if differing := own.pop("tensors", None):
            shared = {**shared, **differing}
        return Saved(own, shared, record.trained, record.changes, len(parts))

    def write(self, own: dict[str, Any], packer: Packer, iterations: int, metrics: dict[str, float]) -> None:
        ranks, tensors = self._ranks, packer.tensors
        if ranks.size > 1:
            own["tensors"] = self._differing(tensors)
        # The random states of many ranks repeat themselves, and one rank has no time to lose.
        part = zlib.compress(_extra.encode(own, "the script's state"), level=min(ranks.size - 1, 1))
        parts: list[Any] = ranks.gather(part)
        plain = None
        if ranks.rank == 0:
            modules = self._modules(own["objects"])
            room = _ROOM - sum(2 * len(key) + 32 for names in modules.values() for key in names)
            if sum(map(len, parts)) > room:
                tensors[_OVERFLOW] = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
                parts = list(map(len, parts))
            plain = {"format": FORMAT, "ranks": parts, "modules": modules if room > 0 else {}}
            plain["in a loop"] = own["place"]["loop"] is not None
        self._store.write(Record(tensors, plain, iterations, metrics))

    def _differing(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors that are not as on the first rank, such as statistics, or a shard's moments."""
        marks = sample_checksums({name: tensor for name, tensor in tensors.items() if is_plain(tensor)})
        first = self._ranks.lead(lambda: marks)
        return {name: tensors[name] for name, mark in marks.items() if first.get(name) != mark}

    def _modules(self, objects: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        narrow = {name: tensor.dtype for name, tensor in self._store.trained().items() if tensor.element_size() == 2}
        modules = {}
        for module, stored in objects.items():
            if "names" in stored:
                modules[module] = stored["names"] | dict.fromkeys(stored["excluded"])
                for key, name in stored["names"].items() if narrow else ():
                    if name in narrow:
                        modules[module][key] = [name, str(narrow[name]).removeprefix("torch.")]
        return modules
