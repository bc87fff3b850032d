"""PyTorch optimizers whose state lives in an optstate session."""

from typing import TYPE_CHECKING, Any

from optstate.torch._diloco import DiLoCo
from optstate.torch._optimizer import Optimizer
from optstate.torch._rules import SGD, Adagrad, Adam, AdamW, HeavyBall, Nesterov, RMSprop
from optstate.torch._run import Run

if TYPE_CHECKING:
    from optstate.torch._checkpoint import StorageReader, StorageWriter

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "DiLoCo",
    "HeavyBall",
    "Nesterov",
    "Optimizer",
    "RMSprop",
    "Run",
    "StorageReader",
    "StorageWriter",
]


def __getattr__(name: str) -> Any:
    """The distributed checkpoint takes a while to import, which other scripts are spared."""
    if name not in ("StorageReader", "StorageWriter"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optstate.torch import _checkpoint

    return getattr(_checkpoint, name)
