"""How a rule's hyperparameters and slots are spelt in PyTorch's param_groups and state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optstate._state import Hyperparameters, State
from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._tensors import as_tensor, initial_values, state_type, to_state

Group = dict[str, Any]
Entries = dict[Tensor, dict[str, Any]]
"""The contents of `Optimizer.state`."""

_COMMON_KEYS = ("step", "master", "probe_momentum")
_SLOT_KEYS = ("momentum_buffer", "velocity", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "grad_avg", "sum")
"""Those of all rules. Any other key of an entry is a wrapper's."""


@dataclass(frozen=True)
class Dialect:
    rule: str
    group_keys: tuple[str, ...]
    slots: Mapping[str, str]
    """The attribute of State that each key of a parameter's state stands for."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The hyperparameter that a key of a group stands for, where the names differ."""
    probes: bool = False
    """Gradients are taken at a look-ahead point, which the model holds in place of the parameters."""

    @property
    def state_keys(self) -> frozenset[str]:
        """The keys of a parameter's state that the server keeps."""
        return frozenset((*_COMMON_KEYS, *_SLOT_KEYS, *self.slots))

    def hyperparameters(self, group: Group) -> Hyperparameters:
        for option in ("differentiable", "capturable"):
            if group.get(option):
                raise Unsupported(f"{option}=True is not supported, since the update runs on the server")
        self._check_rule(group)
        values = {self.renamed.get(key, key): group[key] for key in self.group_keys}
        if "betas" in values:
            values["beta1"], values["beta2"] = values.pop("betas")
        return {key: value.item() if isinstance(value, Tensor) else value for key, value in values.items()}

    def group(self, hyperparameters: Hyperparameters) -> Group:
        values = {**hyperparameters, "betas": (hyperparameters.get("beta1"), hyperparameters.get("beta2"))}
        return {key: values[name] for key in self.group_keys if (name := self.renamed.get(key, key)) in values}

    def check_saved(self, group: Group) -> None:
        """Refuses a saved group of another kind of optimizer, whose velocity would mean something else."""
        for key in self.group_keys:
            if key not in group:
                raise ResumeMismatch(f"the state has no {key!r}, so it is not that of a {self.rule} optimizer")
        self._check_rule({"rule": "another rule", **group} if "velocity" in self.slots else group)

    def _check_rule(self, group: Group) -> None:
        rule = group.get("rule", self.rule)
        if "decoupled_weight_decay" in group and group["weight_decay"]:
            rule = "adamw" if group["decoupled_weight_decay"] else "adam"
        if rule != self.rule:
            raise ResumeMismatch(f"a parameter group is for {rule}, but this optimizer's rule is {self.rule}")

    def check_entry(self, name: str, parameter: Tensor, entry: Mapping[str, Any]) -> None:
        for key, value in entry.items():
            if key not in self.slots and key in _SLOT_KEYS:
                raise ResumeMismatch(f"the state of {name!r} has {key!r}, which rule {self.rule} does not keep")
            if (key in self.slots or key == "master") and value is not None and value.shape != parameter.shape:
                raise ResumeMismatch(f"{name!r} has shape {tuple(parameter.shape)}, but its {key} {tuple(value.shape)}")

    def entries(self, state: State, parameters: Mapping[str, Tensor]) -> Entries:
        """Returns a session's state as PyTorch would hold it. The tensors share the state's read-only memory."""
        entries = {}
        for name, parameter in parameters.items():
            arrays = {
                key: getattr(state, slot)[name] for key, slot in self.slots.items() if name in getattr(state, slot)
            }
            if not arrays and not state.updates.get(name):
                continue
            if self.probes or parameter.dtype != state_type(parameter):
                arrays["master"] = state.parameters[name]
            updates = state.updates[name]
            entry: dict[str, Any] = {
                "step": torch.tensor(updates, dtype=torch.float32 if updates < 1 << 24 else torch.float64)
            }
            entry |= {key: as_tensor(array) for key, array in arrays.items()}
            if self.probes and name in state.probe_momentum:
                entry["probe_momentum"] = state.probe_momentum[name]
            entries[parameter] = entry
        return entries

    def state(self, entries: Entries, parameters: Mapping[str, Tensor]) -> State:
        """Returns the tensors of a session. A parameter without a master has the values in the model."""
        state = State(rule=self.rule)
        for name, parameter in parameters.items():
            if torch.nn.parameter.is_lazy(parameter):
                state.parameters[name] = initial_values(parameter)
                continue
            entry = entries.get(parameter, {})
            self.check_entry(name, parameter, entry)
            state.parameters[name] = to_state(entry.get("master", parameter), parameter)
            state.updates[name] = int(entry.get("step", 0))
            if "probe_momentum" in entry:
                state.probe_momentum[name] = float(entry["probe_momentum"])
            for key, slot in self.slots.items():
                if entry.get(key) is not None:
                    getattr(state, slot)[name] = to_state(entry[key], parameter)
        return state
