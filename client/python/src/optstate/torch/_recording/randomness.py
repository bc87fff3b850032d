"""The states of the random number generators that a training loop draws from."""

import random
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

States = dict[str, Any]
"""By the generator's name. They are plain data, and compare with ==."""

_GLOBAL = {"global torch": torch.default_generator, "global numpy": np.random, "global random": random}


def capture(own: Mapping[str, Any], devices: Sequence[torch.device]) -> States:
    """Returns the states of the global generators, of those of some devices, and of the caller's own."""
    states = {name: get_state(generator) for name, generator in (_GLOBAL | dict(own)).items()}
    for order, device in enumerate(devices):
        states[_device_key(order, device)] = _as_bytes(torch.get_device_module(device).get_rng_state(device))
    return states


def restore(states: States, own: Mapping[str, Any], devices: Sequence[torch.device]) -> None:
    for name, generator in (_GLOBAL | dict(own)).items():
        if name in states:
            set_state(generator, states[name])
    for order, device in enumerate(devices):
        if (state := states.get(_device_key(order, device))) is not None:
            torch.get_device_module(device).set_rng_state(_as_tensor(state), device)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return _as_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, array("I", words).tobytes(), gauss]
    return _without_arrays(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_as_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    elif hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, tuple(array("I", words)), gauss))
    else:
        generator.set_state(_with_arrays(state))


def is_own_generator(value: Any) -> bool:
    """Reports whether a value is a generator with a state, other than the global ones."""
    return (
        isinstance(value, GENERATORS)
        and not isinstance(value, random.SystemRandom)
        and not any(value is shared for shared in (torch.default_generator, np.random.mtrand._rand, random._inst))
    )


def _device_key(order: int, device: torch.device) -> str:
    """A device goes by its place among the script's devices, since a requeued job gets other indices."""
    return f"device {device.type} {order}"


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes | torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8) if isinstance(state, bytes) else state


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return [state.dtype.str, state.tobytes()] if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return np.frombuffer(state[1], state[0]).copy() if isinstance(state, list) else state
