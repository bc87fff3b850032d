"""What DiLoCo needs of a framework."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from optstate._arrays import Array

T = TypeVar("T")


@dataclass
class Declaration:
    """A model as it is when its worker joins."""

    parameters: dict[str, Array]
    buffers: dict[str, Array]
    frozen: dict[str, int] = field(default_factory=dict)
    """The checksums of the parameters that are never trained, and so not shared."""
    paused: list[str] | None = None
    """The shared parameters that are frozen for now. None if that is no longer what the script declared."""


class Model(Protocol):
    """One worker's weights. A tensor is the framework's own, on its device, and an array is NumPy's."""

    xp: Any
    """The module that computes with tensors."""

    def declare(self) -> Declaration: ...

    def check_shares(self, parameters: Collection[str], session: str) -> None:
        """Refuses a model that no longer trains exactly these."""

    def differences(self, start: Mapping[str, Array], *, on_host: bool) -> Iterator[tuple[str, Any]]:
        """Yields, as new tensors, the given weights minus the model's."""

    def buffer_values(self, names: Collection[str]) -> dict[str, Array]:
        """Returns copies of those that are buffers."""

    def mixed(self, values: Mapping[str, Array], mix: float) -> dict[str, Any]:
        """Returns tensors that lie this share of the way from the values to the model's own."""

    def write(self, arrays: Mapping[str, Array], tensors: Mapping[str, Any]) -> None: ...

    def to_host(self, tensor: Any) -> Array: ...

    def beside(self, name: str, values: Any) -> Any:
        """Returns an array or a tensor as a tensor on a parameter's device."""

    def lead(self, action: Callable[[], T]) -> T:
        """Runs an action in the process that holds the session, and gives the worker's others its outcome."""

    def share(self, names: Collection[str]) -> None:
        """Gives the worker's other processes these tensors."""
