"""Finds what takes part in training but was not attached. Nothing leads from a parameter to its module, or from an
optimizer to its scheduler, so this asks the garbage collector for all objects, which takes some 30 ms."""

import gc
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from optstate.torch._recording.modules import unwrapped

_BASES = {
    "modules": nn.Module,
    "optimizers": torch.optim.Optimizer,
    "schedulers": torch.optim.lr_scheduler.LRScheduler,
    "scalers": torch.amp.GradScaler,
    "loaders": DataLoader,
    "iterators": _BaseDataLoaderIter,
}
_SCHEDULER_NAME = re.compile(r"Sched|LR$|Warm|Noam")
_kinds: dict[type, str] = {}


@dataclass
class Census:
    """The live objects of each kind. Keep it only briefly, since it keeps them alive."""

    modules: list[nn.Module] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    scalers: list[Any] = field(default_factory=list)
    loaders: list[Any] = field(default_factory=list)
    iterators: list[Any] = field(default_factory=list)

    @classmethod
    def take(cls) -> "Census":
        objects = gc.get_objects()
        types = list(map(type, objects))
        present = set(types)
        _kinds.update({kind: _kind_of(kind) for kind in present - _kinds.keys()})
        wanted = {kind for kind in present if _kinds[kind]}
        census = cls()
        for found in compress(objects, map(wanted.__contains__, types)):
            getattr(census, _kinds[type(found)]).append(found)
        return census

    def owners(self, parameters: Sequence[Tensor]) -> list[nn.Module]:
        """Returns the largest modules that hold some parameters, in the order of those."""
        modules = [module for module in self.modules if "_modules" in vars(module)]
        parents: dict[int, list[nn.Module]] = {}
        for module in modules:
            for held in (*module._parameters.values(), *module._modules.values()):
                parents.setdefault(id(held), []).append(module)
        roots: list[nn.Module] = []
        covered: set[int] = set()
        for parameter in parameters:
            if id(parameter) not in covered and (above := _ancestors(parameter, parents)):
                root = max(map(unwrapped, above), key=lambda module: sum(1 for _ in module.modules()))
                roots.append(root)
                covered.update(map(id, root.parameters()))
        return roots


def _ancestors(held: object, parents: dict[int, list[nn.Module]]) -> list[nn.Module]:
    found: dict[int, nn.Module] = {}
    level: Iterable[object] = [held]
    while level:
        level = [parent for child in level for parent in parents.get(id(child), ()) if id(parent) not in found]
        found.update({id(parent): parent for parent in level})
    return list(found.values())


def _kind_of(kind: type) -> str:
    ancestry = kind.__mro__
    for name, base in _BASES.items():
        if base in ancestry:
            return name
    if not any("step" in vars(base) for base in ancestry) or str(kind.__module__).startswith("optstate"):
        return ""
    if any("zero_grad" in vars(base) for base in ancestry):
        return "optimizers"
    return "schedulers" if _SCHEDULER_NAME.search(kind.__name__) else ""
