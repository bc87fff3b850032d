"""Reads the records of release 0.1.0."""

from typing import Any

from optstate import _extra
from optstate.torch._recording.optimizers import OWN
from optstate.torch._recording.passes import Mark
from optstate.torch._recording.randomness import States

_LOADER_GENERATORS = {
    "loader generator": ["loader.generator"],
    "sampler generator": ["loader.sampler.generator"],
    "batch sampler generator": ["loader.batch_sampler.sampler.generator", "loader.sampler.sampler.generator"],
}


def upgrade(own: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    """Returns one rank's part of a record as it would be written today."""
    old, random = own["place"], _states(own["random"])
    objects = {name: {"state": _extra.decode(state)} for name, state in own["objects"].items()}
    if plain["groups"]:
        objects[OWN] = {"groups": plain["groups"]}
    place: dict[str, Any] = {"epoch": old["epoch"], "batch": old["batch"], "iterations": plain["committed_at"]}
    mark = None
    if old["at_loader"]:
        batch = old["batch"]
        mark = Mark(_states(old["at_loader"]), fetched=batch, fingerprints={batch: old["fingerprint"]})
        mark.before = {batch: _states(old["at_batch"])} if batch else {}
        place["loop"] = ["epochs", None]
        place["opening"] = {"random": _states(old["at_epoch"]), "tally": {}, "groups": None}
    end = {(way, ""): random[way] for ways in _LOADER_GENERATORS.values() for way in ways if way in random}
    data = {"pass": mark and vars(mark), "last": {"end": end, "first": {}, "renewed": [], "by seed": True}}
    return {"place": place, "data": data, "random": random, "objects": objects}


def _states(encoded: bytes) -> States:
    states: States = _extra.decode(encoded) or {}
    for name, ways in _LOADER_GENERATORS.items():
        if name in states:
            states |= dict.fromkeys(ways, states.pop(name))
    for order, name in enumerate(sorted(name for name in states if name.startswith("device "))):
        states[f"{name.partition(':')[0]} {order}"] = states.pop(name)
    return states
