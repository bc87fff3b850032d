"""State that objects keep in plain attributes, where no `state_dict` shows it: generators, counters and orders.

An attribute is recorded once it has changed, so that constants stay the script's to choose.
"""

import functools
import types
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from operator import is_
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from optstate.torch._recording import randomness
from optstate.torch._recording.packing import SCALARS, Packer, Unpacker, Unstorable, is_plain, sample_checksum

_ABSENT: Any = object()
_MAX_DEPTH = 8
_MAX_ITEMS = 64
_LIBRARIES = ("torch", "torchdata", "accelerate", "datasets", "transformers", "lightning", "pytorch_lightning")
_NOT_ENTERED = (
    "optstate",
    "logging",
    "threading",
    "multiprocessing",
    "pathlib",
    "numpy",
    "pandas",
    "pyarrow",
    "_pytest",
)
_NOT_FOLLOWED = frozenset({"_iterator", "gradient_state", "dl_state_dict", "_trainer"})
_MODULE_KEYS = frozenset(vars(torch.nn.Module()))


class Attributes:
    """The attributes of one object, against how they were when it was first seen."""

    def __init__(self, values: dict[str, Any], ignored: frozenset[str] = frozenset(), *, new: bool = False) -> None:
        """With `new`, the object has replaced another since the script began, so all of it counts as changed."""
        self._values, self._ignored = values, ignored
        self._first = {} if new else dict(values)
        self._marks = {key: _mark(value) for key, value in self._first.items() if self._is_mutable(key, value)}
        self._moved: set[str] = set()

    def moved(self) -> dict[str, Any]:
        """Returns the attributes that have changed, at any time since."""
        values, first = self._values, self._first
        if len(values) != len(first) or not all(map(is_, values.values(), first.values())):
            changed = {key for key, value in values.items() if _differs(value, first.get(key, _ABSENT))}
            self._moved |= changed - self._ignored
        for key, mark in self._marks.items():
            if key not in self._moved and key in values and _mark(values[key]) != mark:
                self._moved.add(key)
        return {key: values[key] for key in sorted(self._moved) if key in values} if self._moved else {}

    def first(self, key: str) -> Any:
        return self._first.get(key)

    def capture(self, packer: Packer, path: str, keeps: Callable[[Any], bool]) -> dict[str, Any]:
        """Packs the changed attributes for which `keeps` holds."""
        packed, has_handle = {}, False
        for key, value in self.moved().items():
            if keeps(value):
                try:
                    packed[key] = packer.pack(value, f"{path}.{key}")
                except Unstorable:
                    has_handle = True
            elif not randomness.is_own_generator(value) and not callable(value):
                has_handle |= not isinstance(value, Tensor)
        if has_handle:  # A flag may say that a file is open or a cache is full, which in a new process is not so.
            return {key: value for key, value in packed.items() if type(value) is not bool}
        return packed

    def restore(self, stored: Mapping[str, Any], unpacker: Unpacker) -> None:
        self.reset(but=stored)
        for key, value in stored.items():
            self.put(key, unpacker.unpack(value, self._values.get(key)))

    def reset(self, but: Container[str]) -> None:
        """Gives the numbers that have changed their first values."""
        for key, value in self.moved().items():
            if key not in but and type(self._first.get(key, _ABSENT)) in SCALARS and type(value) in (int, float):
                self._values[key] = self._first[key]
                self._moved.discard(key)

    def put(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._moved.add(key)

    def _is_mutable(self, key: str, value: Any) -> bool:
        return key not in self._ignored and isinstance(value, Tensor | np.ndarray | list)


def _differs(value: Any, first: Any) -> bool:
    return value is not first and not (type(value) in SCALARS and type(value) is type(first) and value == first)


def _mark(value: Any) -> Any:
    """Returns something small that changes when a value is changed in place."""
    if isinstance(value, Tensor):
        return (value.shape, sample_checksum(value)) if is_plain(value) and value.is_contiguous() else None
    if isinstance(value, np.ndarray):
        return sample_checksum(value) if value.dtype.kind in "biuf" and value.flags.c_contiguous else None
    if isinstance(value, list):
        return len(value), [item if type(item) in SCALARS else id(item) for item in value[:: len(value) // 32 | 1]]
    return None


def is_module_state(value: Any) -> bool:
    """Numbers and tensors count. Activations that a module leaves for inspection do not, if they are large."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, Tensor) and is_module_state(item) for item in value)
    if isinstance(value, Tensor):
        return is_plain(value) and (value.grad_fn is None or value.nbytes <= 1 << 20)
    return type(value) in SCALARS or isinstance(value, np.number | np.ndarray)


def reached(root: Any, path: str, within: Any = ()) -> Iterator[tuple[str, Any]]:
    """Yields the objects that can be reached from `root`, nearest first, with the way to each.

    It does not go on into other instances of the class `within`.
    """
    seen, level = {id(root)}, [(path, root)]
    for _ in range(_MAX_DEPTH):
        following = []
        for way, value in level:
            yield way, value
            for key, child in _children(value):
                if type(child) not in SCALARS and id(child) not in seen and _is_entered(child, within):
                    seen.add(id(child))
                    following.append((f"{way}.{key}", child))
        level = following


def generators_in(root: Any, path: str, within: Any = ()) -> dict[str, Any]:
    return {way: value for way, value in reached(root, path, within) if randomness.is_own_generator(value)}


def is_library(value: Any) -> bool:
    return _package(type(value)) in _LIBRARIES


def _package(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def _is_entered(value: Any, within: Any) -> bool:
    if isinstance(value, randomness.GENERATORS):
        return True
    if isinstance(value, (Tensor, type, types.ModuleType, torch.optim.Optimizer, within)):
        return False
    return _package(value if isinstance(value, types.FunctionType) else type(value)) not in _NOT_ENTERED


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if isinstance(value, randomness.GENERATORS):
        return ()
    if kind in (list, tuple):
        return enumerate(value[:_MAX_ITEMS]) if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, dict):
        return [pair for pair in value.items() if type(pair[0]) in SCALARS] if len(value) <= _MAX_ITEMS else ()
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is types.MethodType:
        return (("self", value.__self__), ("function", value.__func__))
    if kind is functools.partial:
        return (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return ()
    ignored = _NOT_FOLLOWED | (_MODULE_KEYS - {"_modules"}) if isinstance(value, torch.nn.Module) else _NOT_FOLLOWED
    children = [pair for pair in attributes.items() if pair[0] not in ignored]
    return [*children, *(pair for method in _own_methods(cast(Hashable, kind)) for pair in _used_by(method))]


@functools.lru_cache(maxsize=256)
def _own_methods(kind: Any) -> list[types.FunctionType]:
    bases = [base for base in kind.__mro__ if _package(base) not in (*_LIBRARIES, "builtins", "typing", "abc")]
    return [method for base in bases for method in vars(base).values() if isinstance(method, types.FunctionType)]


def _used_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Returns the generators that a function names, in its closure, its defaults or its module."""
    code = function.__code__
    found = [(name, function.__globals__.get(name)) for name in code.co_names]
    found += [(f"default {index}", value) for index, value in enumerate(function.__defaults__ or ())]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # The variable has no value yet.
            continue
    return [
        (name, value)
        for name, value in found
        if isinstance(value, randomness.GENERATORS)
        or (isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__)
    ]
