"""The states of the random number generators that a training loop draws from."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from optstate import _extra

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def capture(own: Mapping[str, Any], devices: Iterable[torch.device]) -> bytes:
    """Returns the states of the global generators, of those of some devices, and of the caller's own."""
    states = {name: _get(generator) for name, generator in _with_global(own).items()}
    for device in devices:
        if device.type != "cpu":
            states[f"device {device}"] = torch.get_device_module(device).get_rng_state(device)
    return _extra.encode(states)


def restore(captured: bytes, own: Mapping[str, Any], devices: Iterable[torch.device]) -> None:
    states = _extra.decode(captured)
    for name, generator in _with_global(own).items():
        if name in states:
            _set(generator, states[name])
    for device in devices:
        if (state := states.get(f"device {device}")) is not None:
            torch.get_device_module(device).set_rng_state(state, device)


def continue_streams(captured: bytes, generators: Mapping[str, torch.Generator]) -> None:
    """Restores the generators that were captured, but not one that the script has since made with another seed."""
    states = _extra.decode(captured)
    for name, generator in generators.items():
        if (
            name in states
            and generator.clone_state().set_state(states[name]).initial_seed() == generator.initial_seed()
        ):
            generator.set_state(states[name])


def _with_global(own: Mapping[str, Any]) -> dict[str, Any]:
    return {"global torch": torch.default_generator, "global numpy": np.random, "global random": random, **own}


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
