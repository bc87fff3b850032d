"""Nested state as plain data and named tensors, and the way back into the script's own objects."""

import zlib
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optstate._arrays import as_bytes
from optstate.errors import Damaged, InvalidArgument
from optstate.torch._tensors import borrow

SCALARS = frozenset({type(None), bool, int, float, str})

_NAMED = "\0tensor "
"""Begins a string that stands for a tensor of the record: then come its kind of device, a space and its name."""
_INLINE, _SPARSE = "\0inline", "\0sparse"
_ORDINARY = (Tensor, torch.nn.Parameter)
_INLINE_ELEMENTS = 16
_SAMPLED_ELEMENTS = 256


class Unstorable(InvalidArgument):
    """A value is of a type that a record cannot hold."""


class Packer:
    """Collects the tensors of one record. A tensor that is reached twice is stored once."""

    def __init__(self, trained: Mapping[str, Tensor], *, takes_any: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.left_out: set[int] = set()
        """The ids of the tensors that the script excludes."""
        self._trained, self._takes_any = trained, takes_any
        self._name_of = {id(tensor): name for name, tensor in trained.items()}
        self._views: dict[int, tuple[str, Tensor]] | None = None

    def name_of(self, value: Any) -> str | None:
        return self._name_of.get(id(value))

    def add(self, name: str, tensor: Tensor) -> str:
        """Returns the name under which a tensor is stored, which is `name` unless it has one or that is taken."""
        if (known := self._name_of.get(id(tensor))) is not None:
            return known
        while name in self.tensors or name in self._trained:
            name += "'"
        self.tensors[name], self._name_of[id(tensor)] = tensor, name
        return name

    def pack(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._pack_tensor(value, path)
        if isinstance(value, dict) and not hasattr(value, "most_common"):
            packed = {}
            for key, item in value.items():
                if isinstance(key, Tensor):
                    label = self.add(f"{path}.key", key)
                    key = f"{_NAMED}{key.device.type} {label}"
                else:
                    label = key
                packed[key] = item if type(item) in SCALARS else self.pack(item, f"{path}.{label}")
            return OrderedDict(packed) if kind is OrderedDict else packed
        if kind in (list, tuple, deque, torch.Size):
            items = [
                item if type(item) in SCALARS else self.pack(item, f"{path}.{index}")
                for index, item in enumerate(value)
            ]
            return items if kind is list else deque(items, value.maxlen) if kind is deque else tuple(items)
        if isinstance(value, bytes | set | frozenset | dict | np.number | np.bool_):
            return value
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return value
        raise Unstorable(
            f"{path} cannot be stored: it is a {kind.__qualname__}; "
            "use numbers, strings, bytes, lists, tuples, sets, dicts, arrays and tensors"
        )

    def _pack_tensor(self, tensor: Tensor, path: str) -> Any:
        name, device_type = self._name_of.get(id(tensor)), "cpu" if tensor.is_cpu else tensor.device.type
        if name is None and tensor.is_sparse and not self._takes_any:
            parts = [self._pack_tensor(tensor._indices(), f"{path}.indices"), self._pack_tensor(tensor._values(), path)]
            return _SPARSE, [*parts, list(tensor.shape), tensor.is_coalesced()], device_type
        if name is None and is_plain(tensor):
            name = self._name_of_view(tensor)
            if name is None and not self._takes_any and tensor.numel() <= _INLINE_ELEMENTS:
                return _INLINE, tensor.detach().to("cpu", copy=True), device_type
        return f"{_NAMED}{device_type} {name or self.add(path, tensor)}"

    def _name_of_view(self, tensor: Tensor) -> str | None:
        """Modules come first, and their `state_dict()` gives other objects over the same memory."""
        if self._views is None:
            stored = {**self._trained, **self.tensors}
            self._views = {known.data_ptr(): (name, known) for name, known in stored.items() if is_plain(known)}
        name, known = self._views.get(tensor.data_ptr() or -1, (None, tensor))
        is_same = name and (known.shape, known.stride(), known.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
        return name if is_same else None


class Unpacker:
    """Rebuilds what a Packer took apart."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self.live: dict[str, Tensor] = {}
        """The script's tensor for each name that has been restored."""
        self._device = device
        self._written: set[int] = set()

    def claim(self, name: str, tensor: Tensor) -> None:
        """Notes that a tensor of the script holds a name's values, so that nothing else is written over them."""
        self.live[name] = tensor
        self._written.add(_storage(tensor))

    def unpack(self, value: Any, like: Any = None) -> Any:
        """Returns a stored value. It is `like`, changed in place, wherever that is a container or tensor that fits."""
        kind = type(value)
        if kind is str and value.startswith(_NAMED):
            device_type, _, name = value.removeprefix(_NAMED).partition(" ")
            return self._unpack_tensor((_NAMED, name, device_type), like)
        if kind is tuple and value and type(value[0]) is str and value[0] in (_INLINE, _SPARSE):
            return self._unpack_tensor(value, like)
        if kind in (dict, OrderedDict):
            old = like if isinstance(like, dict) else kind()
            keys = [self.unpack(key) for key in value]
            items = [self.unpack(item, old.get(key)) for key, item in zip(keys, value.values(), strict=True)]
            old.clear()
            for key, item in zip(keys, items, strict=True):
                old[key] = item
            return old
        if kind in (list, tuple, deque):
            likes = list(like) if type(like) is kind else []
            items = [self.unpack(item, likes[i] if i < len(likes) else None) for i, item in enumerate(value)]
            if kind is list and type(like) is list:
                like[:] = items
                return like
            return deque(items, value.maxlen) if kind is deque else kind(items)
        return value.copy() if isinstance(value, np.ndarray | set | dict) else value

    def _unpack_tensor(self, reference: tuple[Any, ...], like: Any) -> Tensor:
        tag, source, device_type = reference
        if tag == _SPARSE:
            indices, values, shape, is_coalesced = self.unpack(source)
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
        if tag == _NAMED and source in self.live:
            return self.live[source]
        if tag == _NAMED and source not in self.tensors:
            raise Damaged(f"the session's record names a tensor {source!r} that the session does not have")
        stored: Tensor = self.tensors[source] if tag == _NAMED else source
        if self._can_hold(like, stored):
            like.detach().copy_(stored)
            tensor: Tensor = like
        else:
            tensor = stored.to("cpu" if device_type == "cpu" else self._device, copy=True)
        self._written.add(_storage(tensor))
        if tag == _NAMED:
            self.live[source] = tensor
        return tensor

    def _can_hold(self, like: Any, stored: Tensor) -> bool:
        return (
            isinstance(like, Tensor)
            and (like.shape, like.dtype, like.layout) == (stored.shape, stored.dtype, stored.layout)
            and like.grad_fn is None
            and like.layout == torch.strided
            and not like.is_inference()
            and 0 not in like.stride()
            and (not is_plain(like) or _storage(like) not in self._written)
        )


def is_plain(tensor: Tensor) -> bool:
    """Reports whether a tensor's values lie in memory of its own, unlike those of a sharded or sparse one."""
    if type(tensor) in _ORDINARY and tensor.layout is torch.strided:
        return not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor))
    )


def sample_checksum(values: Any, running: int = 0) -> int:
    """Returns a checksum of a few hundred of the values of a tensor or array, from all over it."""
    if isinstance(values, Tensor):
        return zlib.crc32(as_bytes(borrow(_sample(values.detach()))).data, running)
    return zlib.crc32(_sample(values).tobytes(), running)


def sample_checksums(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, int]]:
    """Returns the size and such a checksum of each of many tensors, and waits for their device only a few times."""
    samples: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
    checksums = {}
    with torch.no_grad():
        for name, tensor in tensors.items():
            samples.setdefault((tensor.device, tensor.dtype), {})[name] = _sample(tensor)
        for alike in samples.values():
            data, end = as_bytes(borrow(torch.cat(list(alike.values())))).data, 0
            for name, sample in alike.items():
                start, end = end, end + sample.nbytes
                checksums[name] = tensors[name].numel(), zlib.crc32(data[start:end])
    return checksums


def _sample(values: Any) -> Any:
    flat = values.reshape(-1)
    return flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]  # An odd stride, which does not keep to one column.


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0
