"""Something whose state a Run keeps with the script's, and which acts between iterations: a DiLoCo worker."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol


class Companion(Protocol):
    """Every rank makes the same calls. `resume` and `end_iteration` may change the model's weights, and may save."""

    def state(self) -> Mapping[str, Any]:
        """Returns arrays or tensors, whose names differ from save to save. Only the first rank's are kept."""

    def resume(self, state: Mapping[str, Any]) -> None:
        """Follows each time that the script's state is put back. `state` is empty if the save has none."""

    def end_iteration(self) -> None: ...


class Accompanied(Protocol):
    """A framework's Run."""

    def _accompany(self, companion: Companion) -> None:
        """Keeps a companion from now on, and calls its `resume`."""

    def _save_now(self) -> Callable[[], object]:
        """Starts a save of the iteration that has just ended. Any thread can call the result to wait for it."""
