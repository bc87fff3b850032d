"""Dicts, and objects that have a `state_dict`."""

from typing import Any

from optstate.torch._recording.keeper import Keeper, Stored
from optstate.torch._recording.packing import SCALARS, Packer, Unpacker

Tally = dict[tuple[Any, ...], Any]
"""The numbers and flags of the script's own objects, and the lengths of their lists, by the way to each."""

_MAX_KEYS = 64


class KeptDict(Keeper):
    def capture(self, packer: Packer) -> Stored:
        return {"state": packer.pack(dict(self.target), f"{self.name}/items")}

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        unpacker.unpack(stored["state"], self.target)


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
