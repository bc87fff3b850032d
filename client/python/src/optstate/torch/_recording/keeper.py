"""What every kind of recorded object can do."""

import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from optstate.errors import ResumeMismatch
from optstate.torch._recording.packing import Packer, Unpacker

Stored = dict[str, Any]
"""What one keeper captured. In a record of release 0.1.0 it has only the key `state`."""


@dataclass
class Terms:
    """How a script that differs from the recorded one is to be treated."""

    session: str
    override: bool
    has_overridden: bool = False

    def differs(self, difference: str) -> None:
        if not self.override:
            raise ResumeMismatch(
                f"this script differs from the last one that ran session {self.session!r}: {difference}; restore "
                "that, pass override=True to go on with the new value, or choose another session name"
            )
        self.has_overridden = True


class Keeper(ABC):
    order = 1
    """Modules come first, since the others refer to their tensors, and optimizers last."""
    attached = True
    """False if it was found."""
    late = False
    """It came while a loop ran, so a rerun may meet it only when the loop reaches its place."""
    required = True
    """A rerun must have it too. False for one that the script may well make anew when it needs it."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self._strong = target
        self._weak: weakref.ref[Any] | None = None

    @property
    def target(self) -> Any:
        """The object, or None if it was found and the script has dropped it since."""
        return self._weak() if self._weak else self._strong

    def hold_weakly(self) -> None:
        self._weak, self._strong = weakref.ref(self.target), None

    @abstractmethod
    def capture(self, packer: Packer) -> Stored: ...

    @abstractmethod
    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        """Puts back all that fits."""

    def compare(self, stored: Stored, terms: Terms) -> bool:
        """Checks what the script declares against what the last one did. Returns whether it differs."""
        return False

    def check(self, stored: Stored, unpacker: Unpacker, terms: Terms) -> None:  # noqa: B027
        """Refuses a record that does not fit the object, now that the loop is where the record was made."""
