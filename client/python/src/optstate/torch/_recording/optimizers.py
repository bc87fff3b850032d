"""An optimizer: its groups, its state, the gradients that it has yet to apply, and whatever wraps it."""

import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from optstate.errors import ResumeMismatch
from optstate.torch._recording.attributes import Attributes, is_library
from optstate.torch._recording.keeper import Keeper, Stored, Terms
from optstate.torch._recording.packing import Packer, Unpacker, Unstorable
from optstate.torch._recording.schedules import RATE_KEYS
from optstate.torch._recording.settings import NOT_SETTINGS, Group, Settings, declare

OWN = "own optimizer"
"""The name of the optimizer whose state the store keeps by itself."""

_STANDARD_KEYS = frozenset({"state", "param_groups", "defaults", "step", "grad_scale", "found_inf", "_opt_called"})


def inner_optimizers(target: Any) -> list[tuple[str, torch.optim.Optimizer]]:
    """Returns the optimizers that an optimizer wraps."""
    return [(key, value) for key, value in vars(target).items() if isinstance(value, torch.optim.Optimizer)]


def innermost(optimizer: Any) -> Any:
    while len(inner := inner_optimizers(optimizer)) == 1:
        optimizer = inner[0][1]
    return optimizer


def parameters_of(optimizer: Any) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class KeptWrapper(Keeper):
    """An optimizer around another, such as Lookahead. Its `state_dict` often leaves its own state out, or goes by
    the addresses of the parameters, so its attributes are recorded instead."""

    order = 3

    def __init__(self, name: str, wrapper: Any) -> None:
        super().__init__(name, wrapper)
        private = [key for key in vars(wrapper) if key.startswith("_") and is_library(wrapper)]
        self._attributes = Attributes(vars(wrapper), _STANDARD_KEYS.union(private))

    def capture(self, packer: Packer) -> Stored:
        path = f"{self.name}/attributes"
        changed = self._attributes.capture(packer, path, lambda value: not _holds_tensors(value))
        held = {}
        for key, value in self._held().items():
            try:
                held[key] = packer.pack(value, f"{path}.{key}")
            except Unstorable:
                if key == "state":
                    raise
        return {"attributes": changed, "held": held}

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        if "held" not in stored:
            self.target.load_state_dict(unpacker.unpack(stored["state"]))
            return
        self._attributes.restore(stored["attributes"], unpacker)
        attributes = vars(self.target)
        for key, value in stored["held"].items():
            attributes[key] = unpacker.unpack(value, attributes.get(key))

    def _held(self) -> dict[str, Any]:
        """Returns the attributes with tensors that are this object's own."""
        shared = [inner.state for _, inner in inner_optimizers(self.target)]
        return {
            key: value
            for key, value in vars(self.target).items()
            if key not in ("param_groups", "defaults")
            and not any(value is state for state in shared)
            and (_holds_tensors(value) or (key == "state" and isinstance(value, dict)))
        }


class KeptOptimizer(KeptWrapper):
    order = 2

    def __init__(self, name: str, optimizer: Any, *, attached: bool = True) -> None:
        super().__init__(name, optimizer)
        self.attached = attached
        reference = weakref.ref(optimizer)
        # One that is found may have trained for a while, and only its defaults still show how it was made.
        declared = declare(optimizer.param_groups if attached else [optimizer.defaults])
        label = "" if name == OWN else f"{name}'s "
        defaults = declare([optimizer.defaults])[0] if attached and name != OWN else {}
        self.settings = Settings(label, lambda: getattr(reference(), "param_groups", []), declared, defaults)
        self._sizes = [len(group["params"]) for group in optimizer.param_groups] if attached else []
        self._applied: tuple[weakref.ref[Tensor], int] | None = None
        self.forked: Sequence[Any] = ()
        self.iterations = 0
        self._references = 0
        self.groups_before_loop = self.restored_groups = 0
        self.has_stepped = self._is_resized = self._is_of_another_kind = False

    def declare_group(self) -> None:
        self.settings.declare_group()
        self._sizes = [len(group["params"]) for group in self.target.param_groups]

    def has_new_holder(self) -> bool:
        """Reports whether more objects refer to the optimizer than ever before, or a scheduler of it has gone.
        Nothing else shows that the script has made a scheduler or a wrapper for it."""
        references = sys.getrefcount(self.target)
        is_new = 0 < self._references < references
        self._references = max(self._references, references)
        return is_new or any(schedule.target is None for schedule in self.settings.schedules)

    def note_step(self) -> None:
        gradient = self._first_gradient()
        self._applied = None if gradient is None else (weakref.ref(gradient), gradient._version)

    def pending_gradient(self) -> Tensor | None:
        """Returns one of the gradients if a backward pass has followed the last step."""
        gradient, applied = self._first_gradient(), self._applied
        if gradient is not None and applied and applied[0]() is gradient and applied[1] == gradient._version:
            return None
        return gradient

    def capture(self, packer: Packer) -> Stored:
        optimizer = self.target
        members, groups = [], []
        for index, group in enumerate(optimizer.param_groups):
            labels = group.get("param_names") or range(len(group["params"]))
            pairs = zip(labels, group["params"], strict=False)
            members.append([packer.name_of(p) or self._name_of(packer, f"{index}.{label}", p) for label, p in pairs])
            groups.append(self._pack_group(packer, index, group))
        stored = super().capture(packer) | self.settings.capture()
        stored |= {"groups": groups, "members": members, "sizes": self._sizes, "kind": type(optimizer).__name__}
        added = list(enumerate(optimizer.param_groups))[1:]
        stored["labels"] = {index: group.get("param_names") for index, group in added}
        if self.name == OWN:
            stored["foreign"] = packer.pack(optimizer.state.foreign(), f"{OWN}/state")
        if self.pending_gradient() is not None:
            gradients = {p: p.grad for p in parameters_of(optimizer) if p.grad is not None}
            if any(g.layout != torch.strided or g.any() for g in gradients.values()):
                stored["gradients"] = packer.pack(gradients, f"{self.name}/gradients")
            else:
                stored["zeros"] = packer.pack(dict.fromkeys(gradients), self.name)
        return stored

    def compare(self, stored: Stored, terms: Terms) -> bool:
        resized = False
        kind = type(self.target).__name__
        self._is_of_another_kind = stored.get("kind", kind) != kind
        if self._is_of_another_kind and self.name != OWN:
            terms.differs(f"{self.name} was a {stored['kind']}, not a {kind}")
        if self.name != OWN and self._sizes and stored.get("sizes") and stored["sizes"] != self._sizes:
            now = [len(members) for members in stored["members"]]
            resized = self._sizes != now[: len(self._sizes)] or len(self._sizes) < len(stored["sizes"])
            if resized:
                terms.differs(f"the groups of {self.name} had {stored['sizes']} parameters, not {self._sizes}")
        self._is_resized = resized
        return self.settings.compare(stored, terms, self.forked, self.iterations) or resized or self._is_of_another_kind

    def regroup(self, stored: Stored, unpacker: Unpacker, count: int | None = None) -> None:
        """Gives the optimizer the groups that the run had added, up to a count, and takes away those it had not."""
        if "members" not in stored or self._is_resized:
            return
        groups, members = self.target.param_groups, stored["members"]
        if count is not None:
            del groups[max(count, self.groups_before_loop, len(self._sizes)) :]
        trained = {id(unpacker.live.get(name)) for names in members for name in names}
        if sum(map(len, members[: len(self._sizes)])) < sum(self._sizes):  # The run took some out.
            for group in groups[: len(self._sizes)]:
                _keep_only(group, trained)
            groups[:] = [group for group in groups if group["params"] or len(groups) == len(members)]
        held = {id(parameter) for parameter in parameters_of(self.target)}
        for index, names in enumerate(members[:count]):
            if index < len(groups) and len(groups[index]["params"]) >= len(names):
                continue
            for name in [name for name in names if name not in unpacker.live][:1]:
                raise ResumeMismatch(
                    f"the run also trains {name!r}, in group {index}, and no attached module has it; "
                    "call add_param_group as the earlier run did, or attach the module"
                )
            missing = [unpacker.live[name] for name in names if id(unpacker.live[name]) not in held]
            if index < len(groups):
                groups[index]["params"].extend(missing)
            else:
                labels = stored["labels"][index]
                group = {"params": list(zip(labels, missing, strict=True)) if labels else missing}
                add = torch.optim.Optimizer.add_param_group if self.name == OWN else type(self.target).add_param_group
                add(self.target, group | unpacker.unpack(stored["groups"][index]))
            if self.name == OWN:
                self.target._adopt_parameters()

    def claim_parameters(self, stored: Stored, unpacker: Unpacker, *, writes: bool) -> None:
        """Restores the parameters that no module has."""
        for group, names in zip(self.target.param_groups, stored.get("members", ()), strict=False):
            for parameter, name in zip(group["params"], names, strict=False):
                if name and name not in unpacker.live and name.startswith(f"{self.name}/parameters."):
                    if parameter.shape != (values := unpacker.tensors[name]).shape:
                        raise ResumeMismatch(f"{name} had shape {tuple(values.shape)}, not {tuple(parameter.shape)}")
                    if writes:
                        parameter.detach().copy_(values)
                    unpacker.claim(name, parameter)

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        optimizer = self.target
        if "groups" not in stored:
            super().restore(stored, unpacker)
            return
        held = {id(parameter) for parameter in parameters_of(optimizer)}
        groups = unpacker.unpack(stored["groups"])
        if self._is_of_another_kind:
            groups = [{key: group[key] for key in RATE_KEYS if key in group} for group in groups]
        elif "held" in stored:
            super().restore(stored, unpacker)
            if self.name != OWN:
                for key in [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in held]:
                    del optimizer.state[key]  # Its parameter has changed, or comes with a later group.
                _match_layouts(optimizer.state)
            else:
                optimizer.state.set_foreign(unpacker.unpack(stored["foreign"]))
            gradients = unpacker.unpack(stored.get("gradients", {}))
            gradients |= {p: torch.zeros_like(p) for p in unpacker.unpack(stored.get("zeros", {}))}
            for parameter in parameters_of(optimizer):
                parameter.grad = gradients.get(parameter)
            self._applied = None
        self.settings.restore(groups)
        if self.iterations:  # Or a scheduler warns that it steps before its optimizer.
            optimizer._opt_called = True
        self.restored_groups = len(optimizer.param_groups)

    def restore_new_groups(self, stored: Stored, unpacker: Unpacker) -> None:
        """Restores the groups that were added after the others had been restored."""
        optimizer = self.target
        state = unpacker.unpack(stored["held"].get("state", {})) if "held" in stored and self.name != OWN else {}
        pairs = list(zip(optimizer.param_groups, unpacker.unpack(stored.get("groups", [])), strict=False))
        for group, values in pairs[self.restored_groups :]:
            group.update(values)
            for parameter in state.keys() & set(group["params"]):
                optimizer.state[parameter] = state[parameter]
        self.restored_groups = len(optimizer.param_groups)

    def _first_gradient(self) -> Tensor | None:
        for group in getattr(self.target, "param_groups", ()):
            for parameter in group["params"]:
                if parameter.grad is not None:
                    gradient: Tensor = parameter.grad
                    return gradient
        return None

    def _name_of(self, packer: Packer, label: str, parameter: Tensor) -> str:
        if torch.nn.parameter.is_lazy(parameter) or id(parameter) in packer.left_out:
            return ""
        return packer.add(f"{self.name}/parameters.{label}", parameter)

    def _pack_group(self, packer: Packer, index: int, group: Group) -> Group:
        packed = {}
        for key, value in group.items():
            if key not in NOT_SETTINGS:
                try:
                    packed[key] = packer.pack(value, f"{self.name}/groups.{index}.{key}")
                except Unstorable:  # Such as a function, which is the script's to give again.
                    continue
        return packed


def _keep_only(group: Group, kept: set[int]) -> None:
    is_kept = [id(parameter) in kept for parameter in group["params"]]
    for key in group.keys() & set(NOT_SETTINGS):
        group[key] = list(compress(group[key], is_kept))


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        return any(isinstance(key, Tensor) or _holds_tensors(item) for key, item in value.items())
    return any(map(_holds_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


def _match_layouts(state: dict[Any, Any]) -> None:
    """Lays each parameter's state out as the parameter is, on its device, as an optimizer itself would."""
    for parameter, entry in state.items():
        if not isinstance(parameter, Tensor) or not isinstance(entry, dict):
            continue
        for key, value in entry.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                continue
            if value.shape == parameter.shape and value.stride() != parameter.stride():
                entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif not value.is_cpu and value.device != parameter.device:
                entry[key] = value.to(parameter.device)
