"""The objects whose state is recorded with each whole iteration."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optstate import _extra
from optstate.errors import InvalidArgument
from optstate.torch._engine import Engine
from optstate.torch._randomness import GENERATORS
from optstate.torch._tensors import plain_name


class Attached:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.objects: dict[str, Any] = {}
        self.generators: dict[str, Any] = {}

    def add(self, name: str, target: Any) -> None:
        if isinstance(target, GENERATORS):
            self.generators[name] = target
        elif isinstance(target, dict) or (hasattr(target, "state_dict") and hasattr(target, "load_state_dict")):
            self.objects[name] = target
        else:
            raise InvalidArgument(
                f"cannot attach {name}, a {type(target).__name__}: give a module, a dict, a random generator, "
                "or an object with state_dict and load_state_dict"
            )

    def schedulers(self) -> set[str]:
        return {name for name, target in self.objects.items() if hasattr(target, "optimizer")}

    def capture(self) -> tuple[dict[str, bytes], dict[str, Tensor]]:
        """Returns each object's state, and apart from them the tensors of modules, which may be large."""
        states = {}
        buffers: dict[str, Tensor] = {}
        for name, target in self.objects.items():
            if isinstance(target, torch.nn.Module):
                state, tensors = self._split(name, target)
                buffers |= tensors
            else:
                state = dict(target) if isinstance(target, dict) else target.state_dict()
            states[name] = _extra.encode(state, f"the state of {name}")
        return states, buffers

    def restore(self, states: Mapping[str, bytes]) -> None:
        for name, target in self.objects.items():
            if name not in states:
                continue
            state = _extra.decode(states[name])
            if isinstance(target, torch.nn.Module):
                self._engine.restore_buffers(self._split(name, target)[1])
                if state:
                    target.load_state_dict(state, strict=False)
            elif isinstance(target, dict):
                target.clear()
                target.update(state)
            else:
                target.load_state_dict(state)

    def _split(self, name: str, module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns a module's extra state, and its tensors that the optimizer does not keep.

        The model's frozen parameters are left to the script, but another module, such as an average, is kept whole.
        """
        trained = {id(parameter) for parameter in self._engine.names.parameters.values()}
        extra, tensors = {}, {}
        for key, value in module.state_dict(keep_vars=True).items():
            if key.endswith("_extra_state") or not isinstance(value, Tensor):
                extra[key] = value
            elif name != "model" and id(value) not in trained:
                tensors[f"{name}/{plain_name(key)}"] = value
            elif not isinstance(value, torch.nn.Parameter) and id(value) not in trained:
                tensors[plain_name(key)] = value
        return extra, tensors
