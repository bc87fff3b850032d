"""A learning-rate scheduler: its position, the arguments that it was declared with, and how to change them."""

import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler

from optstate.errors import ResumeMismatch
from optstate.torch._recording.keeper import Keeper, Stored, Terms
from optstate.torch._recording.packing import SCALARS, Packer, Unpacker

RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")
"""The keys of a group that are proportional to its base rate."""

_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr", "base_values", "_init_lrs")
_NOT_DECLARED = frozenset({"last_epoch", "_step_count", "T_cur", "T_i", "base_lrs", "base_values", "verbose"})
_ARGUMENTS = frozenset(
    {"T_0", "T_max", "eta_min", "factor", "gamma", "patience", "power", "step_size", "total_iters", "total_steps"}
)
"""Enough to compare with a record of release 0.1.0, which kept no declarations."""
_SAMPLED_STEPS = (*range(512), *(int(512 * 1.05**power) for power in range(200)))


def scheduler_in(target: Any) -> Any:
    """Returns the scheduler that an object is or wraps, or None."""
    attributes = getattr(target, "__dict__", {})
    if "optimizers" in attributes and "scheduler" in attributes:  # Accelerate's.
        return scheduler_in(target.scheduler)
    has_optimizer = hasattr(attributes.get("optimizer"), "param_groups")
    is_optimizer = hasattr(target, "param_groups") or hasattr(target, "zero_grad")
    return target if has_optimizer and not is_optimizer and hasattr(target, "state_dict") else None


def parts_of(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from parts_of(part)


class KeptSchedule(Keeper):
    def __init__(self, name: str, scheduler: Any) -> None:
        super().__init__(name, scheduler)
        self.fresh = copy.deepcopy(scheduler.state_dict())
        self.declared = _declared(scheduler, self.fresh)
        self.changed: list[str] = []
        """The arguments that an override has changed."""
        self.optimizer = ""
        self.is_restored = False
        self._position = 0

    @property
    def follows_a_formula(self) -> bool:
        """Its rates depend on its position alone, and not on a metric."""
        scheduler = self.target
        is_stock = isinstance(scheduler, lr_scheduler.LRScheduler)
        return is_stock and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)

    def capture(self, packer: Packer) -> Stored:
        state = packer.pack(self.target.state_dict(), f"{self.name}/state")
        return {"state": state, "declared": self.declared, "optimizer": self.optimizer}

    def compare(self, stored: Stored, terms: Terms) -> bool:
        last = stored.get("declared")
        if last is None:
            last = {key: value for key, value in stored["state"].items() if key in _ARGUMENTS}
        elif last["class"] != self.declared["class"]:
            self.changed = ["class"]
            terms.differs(f"{self.name} was a {last['class']}, not a {self.declared['class']}")
            return True
        self.changed = [key for key, value in self.declared.items() if repr(last.get(key, value)) != repr(value)]
        for key in self.changed[:1]:
            if key.endswith("function"):
                terms.differs(f"the function of {self.name} gives other values, as another length or warm-up would")
            terms.differs(f"{key} of {self.name} was {last[key]!r}, not {self.declared[key]!r}")
        return bool(self.changed)

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        state = unpacker.unpack(stored["state"])
        self._position = _position(state)
        self.is_restored = True
        if "class" in self.changed:
            state = copy.deepcopy(self.fresh)
        elif self.changed:
            state |= {key: copy.deepcopy(self.fresh[key]) for key in self.changed if key in self.fresh}
        self.target.load_state_dict(state)

    def scale(self, scaled: Callable[[int, Any], Any]) -> None:
        """Passes the scheduler's own copies of each group's rates through a function of the group and the rate."""
        for part in parts_of(self.target):
            for key in _RATE_LISTS:
                if isinstance(rates := vars(part).get(key), list | tuple) and (
                    key != "max_lrs" or self.follows_a_formula
                ):
                    setattr(part, key, [scaled(index, rate) for index, rate in enumerate(rates)])

    def start_over(self) -> None:
        self.target.load_state_dict(copy.deepcopy(self.fresh))

    def start_again(self, groups: Sequence[dict[str, Any]], bases: Sequence[float]) -> None:
        """Takes the first step anew from some base rates, which rounds as a new scheduler would."""
        if _position(self.fresh):
            return
        if any(isinstance(group["lr"], Tensor) for group in groups):
            return
        expected = [group["lr"] for group in groups]
        for group, base in zip(groups, bases, strict=True):
            group["lr"] = base
        for part in _first_parts(self.target):
            part.last_epoch = -1
            part._initial_step()
        for group, rate in zip(groups, expected, strict=True):
            if not math.isclose(group["lr"], rate, rel_tol=1e-9):
                group["lr"] = rate

    def run_to_position(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch expects the optimizer to step between.
            try:
                for _ in range(self._position - _position(self.fresh)):
                    self.target.step()
            except (ValueError, IndexError) as error:
                raise ResumeMismatch(
                    f"{self.name} cannot reach step {self._position}, where the run stopped; make it longer ({error})"
                ) from error


def _position(state: dict[str, Any]) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):
        return _position(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def _first_parts(scheduler: Any) -> list[Any]:
    """Returns the plain schedulers that set the first rate."""
    parts = getattr(scheduler, "_schedulers", None)
    if parts is None:
        return [scheduler]
    acting = parts[:1] if isinstance(scheduler, lr_scheduler.SequentialLR) else parts
    return [first for part in acting for first in _first_parts(part)]


def _declared(scheduler: Any, state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a new scheduler's arguments, as far as they show in its state."""
    parts = getattr(scheduler, "_schedulers", ())
    kinds = [type(part).__name__ for part in parts_of(scheduler)]
    declared: dict[str, Any] = {} if prefix else {"class": " of ".join(kinds)}
    for key, value in state.items():
        if key not in _NOT_DECLARED and (not key.startswith("_") or key in ("_milestones", "_schedule_phases")):
            declared[prefix + key] = plain_value(value)
    declared.pop(prefix + "lr_lambdas", None)
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, "_scale_fn_custom", None)]
    if any(functions):
        declared[prefix + "function"] = _sampled(list(dict.fromkeys(filter(None, functions))))
    if "_anneal_func_type" in state:
        declared[prefix + "anneal_strategy"] = state["_anneal_func_type"]
    for index, part in enumerate(parts):
        declared |= _declared(part, state["_schedulers"][index], f"{prefix}schedulers[{index}].")
    return declared


def _sampled(functions: Sequence[Callable[[int], Any]]) -> int:
    """Returns a checksum of some values of a schedule's functions, rounded so that other machines agree."""
    values = []
    for function in functions:
        if not hasattr(function, "__code__") and not hasattr(function, "func"):
            function = copy.copy(function)  # A callable object may count its calls.
        for step in _SAMPLED_STEPS:
            try:
                values.append(f"{float(function(step)):.10g}")
            except Exception:  # It need not be defined past the run's end.
                break
    return zlib.crc32(" ".join(values).encode())


def plain_value(value: Any) -> Any:
    """Returns a declared value as plain data that is equal whenever the declaration is. None if there is no such."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return tuple(map(plain_value, value))
    if isinstance(value, dict):
        return {key: plain_value(item) for key, item in value.items() if type(key) in SCALARS}
    return value.item() if hasattr(value, "dtype") and getattr(value, "size", 0) == 1 else None
