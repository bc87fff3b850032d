"""A PyTorch module as the model of a DiLoCo worker."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor

from optstate import errors
from optstate._arrays import Array
from optstate._diloco.model import Declaration
from optstate.torch._ranks import Ranks
from optstate.torch._tensors import (
    as_tensor,
    borrow,
    check_parameter,
    edits,
    plain_name,
    state_type,
    to_array,
    to_state,
    write,
)

T = TypeVar("T")


class TorchModel:
    """Implements optstate._diloco.model.Model."""

    xp: Any = torch

    def __init__(self, module: torch.nn.Module, inner: torch.optim.Optimizer, ranks: Ranks) -> None:
        self._module, self._inner, self._ranks = module, inner, ranks
        self._parameters = self._find_parameters()

    def declare(self) -> Declaration:
        for name, parameter in self._parameters.items():
            check_parameter(name, parameter)
        shared = {id(parameter) for parameter in self._parameters.values()}
        return Declaration(
            {name: to_state(parameter, parameter) for name, parameter in self._parameters.items()},
            {name: borrow(buffer) for name, buffer in self._buffers().items()},
            {plain_name(key): _checksum(p) for key, p in self._module.named_parameters() if id(p) not in shared},
            [name for name, parameter in self._parameters.items() if not parameter.requires_grad],
        )

    def check_shares(self, parameters: Collection[str], session: str) -> None:
        found = self._find_parameters()
        for name in sorted(found.keys() ^ parameters):
            raise errors.Unsupported(
                f"the model and session {session!r} differ in whether they train {name!r}; give the inner "
                "optimizer every parameter that will ever be trained, frozen or not, before making DiLoCo"
            )
        self._parameters = found

    def check_untouched(self, start: Mapping[str, Array], session: str) -> None:
        """Refuses weights that were loaded over the session's: the first round would take the jump for training."""
        self.check_shares(start.keys(), session)
        # An embedding with max_norm changes its own weights in the forward pass.
        exempt = {id(p) for m in self._module.modules() if getattr(m, "max_norm", None) for p in m.parameters()}
        for name, parameter in self._parameters.items():
            if id(parameter) not in exempt and edits(name, parameter, start[name]) is not None:
                raise errors.ResumeMismatch(
                    f"parameter {name!r} was changed between joining session {session!r} and the first "
                    "step; load weights before making DiLoCo, or call its reload() to return to the session's"
                )

    def differences(self, start: Mapping[str, Array], *, on_host: bool) -> Iterator[tuple[str, Tensor]]:
        for name, array in start.items():
            own = self._parameters[name].detach()
            own = own.cpu() if on_host else own
            # From the weights as the model held them, or a half-precision model's rounding would count as training.
            yield name, as_tensor(array).to(own.device, own.dtype).to(state_type(own)) - own

    def buffer_values(self, names: Collection[str]) -> dict[str, Array]:
        return {name: borrow(buffer).copy() for name, buffer in self._buffers().items() if name in names}

    def mixed(self, values: Mapping[str, Array], mix: float) -> dict[str, Tensor]:
        mixed = {}
        for name, array in values.items():
            own = self._parameters[name].detach()
            mixed[name] = torch.lerp(as_tensor(array).to(own.device), own.to(state_type(own)), mix).to(own.dtype)
        return mixed

    def write(self, arrays: Mapping[str, Array], tensors: Mapping[str, Tensor]) -> None:
        targets = self._tensors()
        for name in sorted(arrays.keys() - targets.keys()):
            raise errors.ResumeMismatch(f"the session has the tensor {name!r}, but the model does not share it")
        write((name, targets[name], array) for name, array in arrays.items())
        for name, tensor in tensors.items():
            targets[name].detach().copy_(tensor)

    def to_host(self, tensor: Tensor | Array) -> Array:
        return to_array(tensor) if isinstance(tensor, Tensor) else tensor

    def beside(self, name: str, values: Tensor | Array) -> Tensor:
        tensor = values if isinstance(values, Tensor) else as_tensor(values)
        return tensor.to(self._parameters[name].device, copy=True)

    def lead(self, action: Callable[[], T]) -> T:
        return self._ranks.lead(action)

    def share(self, names: Collection[str]) -> None:
        if self._ranks.size > 1:
            tensors = self._tensors()
            self._ranks.share([tensors[name] for name in names])

    def _tensors(self) -> dict[str, Tensor]:
        self._parameters = self._find_parameters()  # A module may have been given new ones, or moved.
        return self._parameters | self._buffers()

    def _find_parameters(self) -> dict[str, Tensor]:
        """Returns the parameters that training can move, whether by the inner optimizer or by another."""
        stepped = {id(p): p for group in self._inner.param_groups for p in group["params"]}
        found: dict[str, Tensor] = {}
        for key, parameter in self._module.named_parameters():
            if stepped.pop(id(parameter), None) is not None or parameter.requires_grad:
                found[key if plain_name(key) in found else plain_name(key)] = parameter
        for stranger in stepped.values():
            raise errors.InvalidArgument(
                f"the inner optimizer has a parameter of shape {tuple(stranger.shape)} that is not the model's; "
                "give DiLoCo a module that holds them all"
            )
        return found

    def _buffers(self) -> dict[str, Tensor]:
        """Looks the persistent buffers up anew, since a module may assign to one."""
        saved = self._module.state_dict(keep_vars=True)
        return {plain_name(key): buffer for key, buffer in self._module.named_buffers() if key in saved}


def _checksum(parameter: Tensor) -> int:
    """It is 0 for a parameter that has no values to read here, such as a quantized or sharded one."""
    is_plain = type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__ and parameter.layout == torch.strided
    if not is_plain or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
        return 0
    data = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(data.numpy().data) & 0xFFFFFFFF
