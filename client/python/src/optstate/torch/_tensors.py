"""Between PyTorch's tensors and NumPy's arrays, without copies where the device allows."""

import re
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from optstate._arrays import Array, dtype_named
from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch import _memory

_STATE_TYPES = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NUMPY_OWN = frozenset({torch.float32, torch.float64, torch.int64})
_COPIED_BYTES = 4096  # A copy is quicker than DLPack up to here.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def plain_name(name: str) -> str:
    """Drops what DistributedDataParallel and torch.compile add to a name."""
    return _WRAPPERS.sub("", name)


def check_parameter(name: str, parameter: Tensor, *, may_be_lazy: bool = False) -> None:
    if torch.nn.parameter.is_lazy(parameter) and not may_be_lazy:
        raise Unsupported(f"parameter {name!r} is not initialized; run the model once before making the optimizer")
    if parameter.is_meta:
        raise Unsupported(f"parameter {name!r} is on the meta device, so it has no values")
    if type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Unsupported(
            f"parameter {name!r} is a {type(parameter).__name__}; sharded and quantized ones are not supported"
        )
    if getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False):
        raise Unsupported(f"parameter {name!r} is sharded by FSDP, which is not supported")
    if parameter.layout != torch.strided:
        raise Unsupported(f"parameter {name!r} is sparse, which is not supported")
    if parameter.dtype not in _STATE_TYPES:
        raise Unsupported(f"parameter {name!r} is {parameter.dtype}; use float64, float32, float16 or bfloat16")


def state_type(parameter: Tensor) -> torch.dtype:
    """Returns the type in which the server keeps a parameter."""
    return _STATE_TYPES[parameter.dtype]


def to_array(tensor: Tensor) -> Array:
    """Returns a tensor's values on the host. They share its memory if it is there already."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return tensor.numpy(force=True)


def borrow(tensor: Tensor) -> Array:
    """Returns a tensor's values on the host, for a moment. Unlike `to_array`, it leaves the tensor resizable."""
    if tensor.dtype in _NUMPY_OWN and tensor.nbytes <= _COPIED_BYTES:
        return tensor.clone().numpy(force=True)
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not host.numel():
        return np.empty(tuple(host.shape), dtype)
    return np.from_dlpack(host if dtype.isbuiltin == 1 else host.view(_BITS[dtype.itemsize])).view(dtype)


def to_state(tensor: Tensor, parameter: Tensor) -> Array:
    """Returns values that belong to a parameter in the type of its state."""
    if tensor.dtype != (dtype := state_type(parameter)):
        tensor = tensor.detach().cpu().to(dtype)  # Widening on the host halves the transfer.
    return tensor.numpy(force=True)


def initial_values(parameter: Tensor) -> Array:
    """Returns a parameter's values for a session. A lazy one has none, until the model has run."""
    if torch.nn.parameter.is_lazy(parameter):
        return torch.empty(0, dtype=state_type(parameter)).numpy()
    return to_state(parameter, parameter)


def as_tensor(array: Array) -> Tensor:
    """Returns a tensor over an array's memory, which the caller must not write to."""
    if array.dtype.isbuiltin == 2:  # One of ml_dtypes.
        return as_tensor(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    # PyTorch has no read-only tensors, and warns about arrays that are.
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def _span(tensor: Tensor, array: Array) -> _memory.Span | None:
    """Returns where a tensor and an array lie, if they can be copied and compared as plain memory."""
    if (
        _NUMPY_TYPES.get(tensor.dtype) is array.dtype.type
        and tensor.is_cpu
        and tensor.shape == array.shape
        and tensor.is_contiguous()
        and array.flags.c_contiguous
        and (address := tensor.data_ptr())
    ):
        return address, array.ctypes.data, array.nbytes
    return None


def _pair(tensor: Tensor, array: Array) -> _memory.Pair | None:
    """Returns a tensor as an array beside another, if they differ only in that the tensor is channels_last."""
    if (
        _NUMPY_TYPES.get(tensor.dtype) is array.dtype.type
        and tensor.is_cpu
        and tensor.shape == array.shape
        and array.ndim in _CHANNELS_LAST
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=_CHANNELS_LAST[array.ndim])
    ):
        strides = tuple(stride * array.itemsize for stride in tensor.stride())
        interface = {**array.__array_interface__, "data": (tensor.data_ptr(), False), "strides": strides}
        # Tensor.numpy() would keep the storage from ever being resized.
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)), array
    return None


def write(values: Iterable[tuple[str, Tensor, Array]]) -> None:
    """Copies arrays into tensors."""
    spans, pairs, plain = [], [], []
    for name, tensor, array in values:
        if span := _span(tensor, array):
            spans.append(span)
            plain.append(tensor)
        elif pair := _pair(tensor, array):
            pairs.append(pair)
            plain.append(tensor)
        elif tensor.shape == array.shape:
            tensor.detach().copy_(as_tensor(array))
        else:
            raise ResumeMismatch(f"tensor {name!r} has shape {tuple(tensor.shape)}, but {array.shape} in the session")
    torch.autograd.graph.increment_version(plain)
    _memory.copy(spans)
    _memory.copy_reordered(pairs)


def same_bits(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    left, right = first.ravel(), second.ravel()
    return not _memory.differ([(left.ctypes.data, right.ctypes.data, left.nbytes)])


def differing(first: Tensor, second: Tensor) -> Tensor:
    """Marks the elements whose bits differ between two tensors of one type."""
    bits = _BITS[first.element_size()]
    return first.detach().view(bits) != second.detach().view(bits)


def _as_written(name: str, parameter: Tensor, array: Array) -> Array:
    """Returns what writing an array to a parameter leaves there."""
    if parameter.shape != array.shape:
        raise Unsupported(
            f"parameter {name!r} has changed shape from {array.shape} to {tuple(parameter.shape)}; put a new "
            "nn.Parameter in its place in the model and in the optimizer's group"
        )
    if parameter.element_size() > array.itemsize:
        raise Unsupported(
            f"parameter {name!r} has become {parameter.dtype}; convert the model before making the optimizer"
        )
    if parameter.element_size() == array.itemsize:
        return array
    return to_array(as_tensor(array).to(parameter.dtype))


def edits(name: str, parameter: Tensor, written: Array) -> Tensor | None:
    """Marks, on the host, the elements that are not what writing an array left there. None if all are."""
    written = _as_written(name, parameter, written)
    if same_bits(to_array(parameter), written):
        return None
    return differing(parameter.cpu(), as_tensor(written))


def with_edits(name: str, parameter: Tensor, written: Array) -> Array | None:
    """Returns an array that was written to a parameter, with the caller's edits. None if there are none."""
    if parameter.element_size() != written.itemsize:
        return None if (mask := edits(name, parameter, written)) is None else merge(mask, parameter, written)
    values = to_array(parameter)
    return None if same_bits(values, _as_written(name, parameter, written)) else values


def suspects(values: Iterable[tuple[str, Tensor, Array]]) -> list[tuple[str, Tensor, Array]]:
    """Leaves out parameters that can quickly be seen to have no edits."""
    spans, pairs, plain, others = [], [], [], []
    for value in values:
        if span := _span(value[1], value[2]):
            spans.append(span)
            plain.append(value)
        elif pair := _pair(value[1], value[2]):
            pairs.append(pair)
            plain.append(value)
        else:
            others.append(value)
    return others + plain if _memory.differ(spans) or _memory.differ_reordered(pairs) else others


def merge(mask: Tensor, parameter: Tensor, master: Array) -> Array:
    """Returns a parameter's values where the mask is set, and elsewhere those of its master."""
    kept = as_tensor(master)
    return torch.where(mask, parameter.detach().cpu().to(kept.dtype), kept).numpy()
