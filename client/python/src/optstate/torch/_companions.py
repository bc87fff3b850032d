"""What the libraries that wrap an optimizer, or make one, need from ours."""

import sys
from typing import Any

_FORWARDED = frozenset(
    {"attach", "batches", "checkpoint", "commit", "cycle", "epochs", "log", "reload", "steps", "sync"}
    | {"batch", "epoch", "session", "step_count", "true_parameters"}
)
_TRAINER_DEPTH = 8


def extend_accelerate() -> None:
    """Lets the wrapper that `Accelerator.prepare` returns pass the loop's names on to our optimizer inside it.

    It forwards a fixed list of PyTorch's names, and offers no way to add to that. Other optimizers are unaffected.
    """
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    if wrapper is not None and not hasattr(wrapper, "__getattr__"):
        wrapper.__getattr__ = _forward


def _forward(wrapper: Any, name: str) -> Any:
    inner = vars(wrapper).get("optimizer")
    if name in _FORWARDED and hasattr(inner, "_loop"):
        return getattr(inner, name)
    raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")


def adopt_trainer_rate(defaults: dict[str, Any]) -> None:
    """Takes `learning_rate` from the Transformers Trainer that is making the optimizer, which does not pass it on."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame: Any = sys._getframe(1)
    for _ in range(_TRAINER_DEPTH if trainer else 0):
        if frame.f_code.co_name == "create_optimizer" and isinstance(frame.f_locals.get("self"), trainer):  # type: ignore[arg-type]
            defaults["lr"] = frame.f_locals["self"].args.learning_rate
            return
        if (frame := frame.f_back) is None:
            return
