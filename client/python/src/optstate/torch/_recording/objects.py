"""Containers, and objects that have a `state_dict`."""

from typing import Any

from torch import Tensor

from optstate.errors import ResumeMismatch
from optstate.torch._recording.keeper import Keeper, Stored
from optstate.torch._recording.packing import SCALARS, Packer, Unpacker

Tally = dict[tuple[Any, ...], Any]
"""The numbers and flags of the script's own objects, and the lengths of their lists, by the way to each."""

_MAX_KEYS = 64


class KeptContainer(Keeper):
    """A dict, a list, a tensor or an array, which is restored in place."""

    def capture(self, packer: Packer) -> Stored:
        items = dict(self.target) if isinstance(self.target, dict) else self.target
        return {"state": packer.pack(items, f"{self.name}/items")}

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        target = self.target
        values = unpacker.unpack(stored["state"], target)
        if values is target:
            return
        if not hasattr(target, "shape") or getattr(values, "shape", None) != target.shape:
            raise ResumeMismatch(
                f"{self.name} had another type or shape when the run stopped; make it as it was, or attach it under "
                f"another name with exclude=[{self.name!r}]"
            )
        (target.data if isinstance(target, Tensor) else target)[...] = values


class KeptObject(Keeper):
    def capture(self, packer: Packer) -> Stored:
        return {"state": packer.pack(self.target.state_dict(), f"{self.name}/state")}

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        self.target.load_state_dict(unpacker.unpack(stored["state"]))


def count(values: dict[Any, Any], way: tuple[Any, ...], tally: Tally) -> None:
    if len(values) > _MAX_KEYS or len(way) > 3:
        return
    for key, value in values.items():
        kind = type(value)
        if type(key) not in SCALARS:
            continue
        if kind in SCALARS:
            tally[*way, key] = value
        elif kind is list:
            tally[*way, key] = [len(value)]
        elif kind is dict:
            count(value, (*way, key), tally)


def turn_back(values: dict[Any, Any], way: tuple[Any, ...], tally: Tally) -> None:
    """Gives the numbers their values in a tally, and shortens the lists to their lengths."""
    for key, value in values.items():
        if type(value) is dict:
            turn_back(value, (*way, key), tally)
        elif (*way, key) in tally:
            earlier = tally[*way, key]
            if type(earlier) is not list:
                values[key] = earlier
            elif type(value) is list:
                del value[earlier[0] :]
