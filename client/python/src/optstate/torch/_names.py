"""The names under which an optimizer's parameters are stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._dialect import Group
from optstate.torch._tensors import check_parameter, plain_name


class Names:
    """A named parameter keeps its name, and an unnamed one gets its position. A tied one counts once."""

    def __init__(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.group_of: dict[str, int] = {}
        self.in_groups: dict[str, Tensor] = {}
        """The parameters that the caller has not since taken out of the optimizer."""
        self.retired: dict[str, Tensor] = {}
        """The parameters whose places others have taken, until the session has those."""
        self._name_of: dict[int, str] = {}

    def update(self, groups: Sequence[Group]) -> None:
        """Takes in parameters that are new to the groups, however they got there."""
        before, self.in_groups = self.in_groups, {}
        present: set[int] = set()
        for index, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                name = self._name_of.get(id(parameter))
                if name is None:
                    present = present or {id(held) for other in groups for held in other["params"]}
                    name = self._add(group, index, position, before, present)
                elif self.group_of[name] != index:
                    raise Unsupported(f"parameter {name!r} has moved to another group, which is not supported")
                self.in_groups[name] = parameter

    def _add(self, group: Group, index: int, position: int, before: Mapping[str, Tensor], present: set[int]) -> str:
        """One that takes the place of another, as a grown one does, takes its name too."""
        parameter, given = group["params"][position], group.get("param_names", ())
        if position < len(given):
            name: str = given[position]
            is_taken = id(self.parameters.get(plain_name(name))) in present
            name = name if is_taken else plain_name(name)
        else:
            earlier = [name for name in before if self.group_of.get(name) == index][position : position + 1]
            name = earlier[0] if earlier and id(before[earlier[0]]) not in present else str(len(self.parameters))
        check_parameter(name, parameter, may_be_lazy=True)
        if (old := self.parameters.get(name)) is not None:
            if id(old) in present:
                raise Unsupported(f"two parameters are named {name!r}; give named_parameters a prefix")
            self.retired.setdefault(name, old)
            del self._name_of[id(old)]
        self.parameters[name], self.group_of[name], self._name_of[id(parameter)] = parameter, index, name
        return name

    def forget_group(self, index: int) -> None:
        for name in [name for name, group in self.group_of.items() if group == index]:
            del self.group_of[name], self._name_of[id(self.parameters.pop(name))]

    def of(self, parameter: Tensor) -> str:
        return self._name_of[id(parameter)]


def match(groups: Sequence[Group], saved_groups: Sequence[Mapping[str, Any]]) -> dict[Any, Tensor]:
    """Finds the parameter of each key in a state_dict: by name where both sides have names, else by position."""
    if len(groups) != len(saved_groups):
        raise ResumeMismatch(f"the state has {len(saved_groups)} parameter groups, but the optimizer {len(groups)}")
    found: dict[Any, Tensor] = {}
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        parameters = group["params"]
        if "param_names" in group and "param_names" in saved:
            ours, theirs = ([plain_name(name) for name in side["param_names"]] for side in (group, saved))
            for name in sorted(set(ours) ^ set(theirs)):
                has, lacks = ("optimizer", "state") if name in ours else ("state", "optimizer")
                raise ResumeMismatch(f"the {has} has parameter {name!r} in group {index}, but the {lacks} does not")
            if ours != theirs:
                by_name = dict(zip(ours, parameters, strict=True))
                parameters = [by_name[name] for name in theirs]
        if len(parameters) != len(saved["params"]):
            raise ResumeMismatch(
                f"group {index} has {len(saved['params'])} parameters in the state, not {len(parameters)}"
            )
        found |= dict(zip(saved["params"], parameters, strict=True))
    return found
