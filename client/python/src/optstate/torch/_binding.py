"""Binds a model's tensors to a session's arrays: writes the arrays to them, and finds what the script has changed."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy

from optstate._arrays import Array
from optstate.torch._tensors import edits, suspects, with_edits, write

T = TypeVar("T")


class Binding:
    """A session's arrays never change, so the last one that was written to a tensor is all that it must remember."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.written: dict[str, Array] = {}
        self._tensors = tensors

    def show(self, arrays: Mapping[str, Array]) -> list[str]:
        """Writes the arrays that the tensors do not hold yet, and returns their names."""
        written = self.written
        values = [
            (name, tensor, array)
            for name, tensor in self._tensors.items()
            if (array := arrays.get(name)) is not None and array is not written.get(name)
        ]
        if len(written) < len(self._tensors):
            values = [value for value in values if _materialize(value[1], value[2])]
        write(values)
        written.update({name: array for name, _, array in values})
        return [value[0] for value in values]

    def assume(self, arrays: Mapping[str, Array]) -> None:
        """Takes it that the tensors hold these arrays, but for what the script has changed."""
        self.written = {name: array for name, array in arrays.items() if name in self._tensors and array.size}

    def edits(self) -> dict[str, Tensor]:
        """Marks the elements that the script has changed, in the tensors that have any."""
        return self._find(edits)

    def edited(self) -> dict[str, Array]:
        """Returns the arrays of those tensors, with the script's changes."""
        return self._find(with_edits)

    def _find(self, find: Callable[[str, Tensor, Array], T | None]) -> dict[str, T]:
        written = self.written
        values = [(name, tensor, written[name]) for name, tensor in self._tensors.items() if name in written]
        values = [value for value in suspects(values) if value[2].size]
        return {value[0]: found for value in values if (found := find(*value)) is not None}


def _materialize(tensor: Tensor, array: Array) -> bool:
    """Gives a lazy tensor an array's shape. Returns False if the array only stands in for a lazy tensor."""
    if is_lazy(tensor) and array.size:
        tensor.materialize(array.shape)
    return not is_lazy(tensor) and (array.size > 0 or tensor.shape == array.shape)
