"""Where a loop's records go. The loop knows nothing else of who takes the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from optstate._records import Checkpoint
from optstate._state import Hyperparameters


@dataclass
class Record:
    """A script's state at the end of an iteration."""

    tensors: Mapping[str, Tensor]
    """In a write they are the script's own, which it goes on to change. In a read they are on the CPU."""
    plain: dict[str, Any] | None
    """All else, as harness state. It is None off the first rank, and in a session that no loop has recorded."""
    iterations: int
    metrics: dict[str, float] = field(default_factory=dict)
    changes: Sequence[Hyperparameters] = ()
    """In a read, the hyperparameters that a fork has changed since, by group. The last is for all further ones."""
    trained: Collection[str] = ()
    """In a read, the names of the tensors that the store keeps by itself."""


class Store(ABC):
    """Every rank makes the same calls, except for those that say otherwise."""

    name: str
    """The session's."""
    takes_any_tensor = False
    """It stores sparse tensors as they are, and a tensor of a few elements costs it no more than a number does."""
    is_outdated = False
    """It has a change of its own that waits for the next record."""
    unrecorded_steps = 0
    """Those of a resumed session that no loop has recorded."""

    @abstractmethod
    def read(self) -> Record | None:
        """Returns the last record, and changes nothing. On the first rank only."""

    def read_shards(self) -> Mapping[str, Tensor]:
        """Follows a read that found a record, on every rank. Returns the tensors of which each rank reads its part."""
        return {}

    @abstractmethod
    def due(self) -> bool:
        """Decides whether to record the iteration that has just ended. All ranks must agree."""

    @abstractmethod
    def write(self, record: Record) -> None:
        """Takes its own copy of a record, which need not be durable yet."""

    @abstractmethod
    def checkpoint(self, name: str, replace: bool) -> Checkpoint:
        """Names the last record. On the first rank only."""

    @abstractmethod
    def rewind(self, step: int | None, checkpoint: str | None) -> None:
        """Makes a kept record the last, or with neither argument the server's current one. On the first rank only."""

    def checkpoints(self) -> Sequence[Checkpoint]:
        """Lists the named records. On the first rank only."""
        return ()

    def follow_rewind(self) -> None:  # noqa: B027
        """Learns, on every rank, that the first has rewound."""

    def flush(self) -> None:  # noqa: B027
        """Returns once the last record is durable."""

    def durable(self) -> Callable[[], object]:
        """Returns a function that waits, on any thread, until the record that is the last now is durable."""
        self.flush()
        return lambda: None

    def leave(self) -> None:  # noqa: B027
        """Learns that the outermost loop was left: at its end, by `break` or by an exception."""

    def step_of(self, iterations: int) -> int:
        """Returns the step number that a record would have now."""
        return iterations

    def trained(self) -> Mapping[str, Tensor]:
        """Returns the parameters that the store keeps by itself. Writes leave them out, and reads have them."""
        return {}

    def put_back(self) -> None:  # noqa: B027
        """Returns what the store keeps by itself to how the last record has it."""
