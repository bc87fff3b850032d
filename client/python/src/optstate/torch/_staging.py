"""Copies PyTorch's tensors into the staging, and lends out those that were loaded into it."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optstate._saves.staging import Place, Spec, Staging
from optstate.errors import Unsupported
from optstate.torch._cuda import Copy, CudaCopier
from optstate.v1 import state_pb2

_NAMED = {name.removeprefix("D_TYPE_").lower(): code for name, code in state_pb2.DType.items()}
_CODES: dict[torch.dtype, Any] = {getattr(torch, name): code for name, code in _NAMED.items() if hasattr(torch, name)}
_TYPES = {code: dtype for dtype, code in _CODES.items()}
_FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)
_PIECE = re.compile(r"(.*)#(complex|sparse values|sparse indices|sparse form)", re.DOTALL)


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.dtype in _CODES and tensor.layout is torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)


def _pieces(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields a tensor as dense ones of types that safetensors has."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        remedy = "; give a sharded model to Run itself, after sharding it" if kind == "DTensor" else ""
        raise Unsupported(f"tensor {name!r} is a {kind}, whose values Run cannot reach{remedy}")
    if tensor.layout is torch.sparse_coo:  # Uncoalesced as it is, since the order of the sums decides the bits.
        yield from _pieces(f"{name}#sparse values", tensor._values())
        yield f"{name}#sparse indices", tensor._indices()
        yield f"{name}#sparse form", torch.tensor([tensor.is_coalesced(), *tensor.shape], dtype=torch.int64)
    elif tensor.layout is not torch.strided:
        raise Unsupported(f"tensor {name!r} has the layout {tensor.layout}; Run keeps dense and sparse COO tensors")
    elif tensor.dtype in _CODES or (tensor.dtype is _FLOAT4_PAIRS and tensor.dim()):
        yield name, tensor
    elif tensor.is_complex():
        yield f"{name}#complex", torch.view_as_real(tensor.resolve_conj())
    else:
        raise Unsupported(f"tensor {name!r} holds {tensor.dtype}, which safetensors has no type for")


def _whole(pieces: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `_pieces`."""
    tensors = {}
    for name, tensor in pieces.items():
        whole, kind = match.groups() if "#" in name and (match := _PIECE.fullmatch(name)) else (name, "")
        if kind == "complex":
            tensors[whole] = torch.view_as_complex(tensor)
        else:
            tensors[name] = tensor
    for name in [name.removesuffix("#sparse form") for name in tensors if name.endswith("#sparse form")]:
        is_coalesced, *shape = tensors.pop(f"{name}#sparse form").tolist()
        indices, values = tensors.pop(f"{name}#sparse indices"), tensors.pop(f"{name}#sparse values")
        tensors[name] = torch.sparse_coo_tensor(
            indices.clone(), values.clone(), shape, is_coalesced=bool(is_coalesced), check_invariants=True
        )
    return tensors


def spec_of(name: str, tensor: Tensor) -> Spec:
    if tensor.dtype is _FLOAT4_PAIRS:
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])
        return Spec(name, state_pb2.D_TYPE_FLOAT4_E2M1FN, shape, tensor.nbytes)
    if tensor.dtype not in _CODES or tensor.layout is not torch.strided:
        raise Unsupported(f"tensor {name!r} is not a dense one of a type that safetensors has")
    return Spec(name, _CODES[tensor.dtype], tensor.shape, tensor.nbytes)


def dtype_and_shape(spec: Spec) -> tuple[torch.dtype, tuple[int, ...]]:
    dtype, shape = _TYPES.get(spec.dtype), spec.shape
    if spec.dtype == state_pb2.D_TYPE_FLOAT4_E2M1FN:
        dtype, shape = _FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        raise Unsupported(f"tensor {spec.name!r} of the session has a type that this PyTorch lacks")
    return dtype, shape


def view(data: Any, spec: Spec) -> Tensor:
    """Returns a tensor over an array of bytes, which it keeps alive."""
    dtype, shape = dtype_and_shape(spec)
    if not spec.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


class Stager:
    def __init__(self) -> None:
        self._cuda = CudaCopier()
        self._lent: list[weakref.ref[Any]] = []

    def lend(self, staging: Staging) -> dict[str, Tensor]:
        """Returns the tensors in the staging, without a copy."""
        arrays = [staging.bytes_of(index) for index in range(len(staging.specs))]
        self._lent = [weakref.ref(array) for array in arrays]
        return _whole({spec.name: view(array, spec) for array, spec in zip(arrays, staging.specs, strict=True)})

    def take_back(self, staging: Staging) -> None:
        """Must come before the staging is written. If what it lent is still in use, that keeps the memory."""
        if any(array() is not None for array in self._lent):
            staging.abandon()
        self._lent = []

    def stage(
        self,
        staging: Staging,
        tensors: Mapping[str, Tensor],
        optimizers: Sequence[Optimizer],
        places: Mapping[str, Place] | None = None,
    ) -> Callable[[], bool] | None:
        """Is a `Stage`. The state of `optimizers` may be copied while the loop goes on. Some tensors are shards."""
        self.take_back(staging)
        if not all(map(_is_ordinary, tensors.values())):
            tensors = dict(piece for name, tensor in tensors.items() for piece in _pieces(name, tensor.detach()))
        specs = list(map(spec_of, tensors, tensors.values()))
        if places:
            for name in places.keys() - tensors.keys():
                raise Unsupported(f"the shards of {name!r} are not dense tensors of a type that safetensors has")
            specs = [spec._replace(place=places.get(spec.name)) for spec in specs]
        return self.copy(staging, specs, tensors.values(), optimizers)

    def copy(
        self, staging: Staging, specs: Sequence[Spec], tensors: Iterable[Tensor], optimizers: Sequence[Optimizer]
    ) -> Callable[[], bool] | None:
        """Is `stage` for dense tensors that have been described."""
        region = staging.arrange(specs)
        plain: list[tuple[int, int]] = []
        from_cuda: list[Copy] = []
        for index, tensor in enumerate(tensors):
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
                plain.append((index, tensor.data_ptr()))
                continue
            spec = staging.specs[index]
            if tensor.is_meta:
                raise Unsupported(f"tensor {spec.name!r} is on the meta device, so it has no values")
            staging.unchanged[index] = False
            target = view(staging.bytes_of(index), spec)
            if tensor.is_cuda:
                from_cuda.append((target, tensor.detach()))
            else:
                target.copy_(tensor.detach())
        wait = self._cuda.start(region, from_cuda, optimizers) if from_cuda else None
        staging.write(plain)
        return wait

    def close(self) -> None:
        self._cuda.close()
