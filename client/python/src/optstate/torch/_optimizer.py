"""The torch.optim.Optimizer interface over a session."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NoReturn, Required, Self, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optstate._client import Client
from optstate._records import Checkpoint
from optstate._session import Session
from optstate.errors import Error, InvalidArgument, ResumeMismatch, Unsupported
from optstate.torch._companions import adopt_trainer_rate, extend_accelerate
from optstate.torch._dialect import Dialect, Group
from optstate.torch._engine import Engine
from optstate.torch._lazy_state import LazyState
from optstate.torch._loop import Loop
from optstate.torch._names import match
from optstate.torch._ranks import Ranks
from optstate.torch._recording.schedules import plain_value
from optstate.torch._recording.script import unrecorded_scheduler
from optstate.torch._recording.settings import assign
from optstate.torch._session_store import SessionStore

T = TypeVar("T")


class Storage(TypedDict, total=False):
    """The keyword arguments that every optimizer takes beside PyTorch's."""

    client: Required[Client | None]
    """From `optstate.connect` or `optstate.local`. Ranks other than the first may give None."""
    session: Required[str]
    resume: bool | Literal["harness"]
    """True continues from the server. "harness" continues from what the caller loads, and never writes the model."""
    override: bool
    """With `resume`, go on with what this script declares where it differs from the last one."""
    distributed: "bool | torch.distributed.ProcessGroup"
    """The ranks that share this optimizer: by default all, and with False only this one."""
    durability: Literal["step", "checkpoint"]
    keep_bytes: int
    keep_snapshots: int
    keep_every: int
    keep_best: Mapping[str, str]


class Optimizer(torch.optim.Optimizer):
    """The base of this package's optimizers. Under DistributedDataParallel, every rank makes the same calls,
    except that `state`, `state_dict` and `true_parameters` work on any rank alone."""

    # Lightning's wrapper subclasses this and forwards only reads, so all that changes lives in these two.
    _engine: Engine
    _loop: Loop
    _has_rate: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer._has_rate = len(args) > 1 or "lr" in kwargs
        return optimizer

    def __init__(self, params: ParamsT, defaults: Group, dialect: Dialect, **storage: Unpack[Storage]) -> None:
        options: dict[str, Any] = dict(storage)
        for name in sorted(options.keys() - Storage.__annotations__.keys()):
            raise InvalidArgument(f"{type(self).__name__} takes no argument {name!r}")
        if "session" not in options:
            raise InvalidArgument(f"{type(self).__name__} needs client= and session=")
        for key, value in defaults.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise InvalidArgument(f"Tensor {key} must be 1-element")
        if not self._has_rate:
            adopt_trainer_rate(defaults)
        super().__init__(params, defaults)
        engine = Engine(dialect, lambda: self.param_groups, Ranks(options.pop("distributed", True)))
        engine.open(options.pop("client", None), options.pop("session"), options.pop("resume", False), options)
        loop = Loop(SessionStore(engine), engine.ranks, override=bool(options.get("override")))
        self._engine, self._loop = engine, loop
        loop.own(self)
        if engine.link:
            engine.link.session.checkpoint = partial(loop.checkpoint, alone=True)  # type: ignore[method-assign]
        extend_accelerate()

    @property  # type: ignore[override]
    def state(self) -> LazyState:
        """Each parameter's state, downloaded on first use after a step. Changes to it are honoured."""
        return self._engine.state

    @state.setter
    def state(self, entries: Mapping[Tensor, Mapping[str, Any]]) -> None:
        if hasattr(self, "_engine"):
            self._engine.state.replace(entries)

    @property
    def session(self) -> Session:
        """The session, for its checkpoints, history and export."""
        if not self._engine.link:
            raise Error("only the first rank holds the session")
        self._loop.finish_checkpoints()
        return self._engine.session()

    @property
    def step_count(self) -> int:
        self._loop.asked()
        return self._engine.step_count

    @property
    def epoch(self) -> int:
        """The epoch that `batches` is in, or will begin or continue, from 0."""
        self._loop.asked()
        return self._loop.epoch

    @property
    def batch(self) -> int:
        """How many batches of this epoch `batches` has handed out, also before a resume."""
        return self._loop.batch

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients on the server, and writes the result to the model. An error changes neither."""
        engine, loop, loss = self._engine, self._loop, None
        loop.before_step()
        if engine.resumes and not engine.steps_made:
            self._check_scheduler()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine.step(loop.take_metrics(), loop.loose_buffers() if engine.resumes and not engine.has_record else {})
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_engine") and isinstance(param_group, dict) and "param_names" in self.param_groups[0]:
            param_group["params"] = self._named(param_group["params"])
        super().add_param_group(param_group)
        if hasattr(self, "_engine"):
            try:
                self._adopt_parameters()
            except Error:
                self.param_groups.pop()
                self._engine.names.forget_group(len(self.param_groups))
                raise
            self._loop.declare_group()

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that PyTorch's own optimizer of this kind also loads."""
        return {**super().state_dict(), "step_count": self._engine.step_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this optimizer or of PyTorch's own, before or after the model's load."""
        extend_accelerate()  # Its wrapper begins with this call, and may have been imported only since.
        # PyTorch's own loader would round float32 state to the type of a half-precision model.
        engine, state_dict = self._engine, state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        saved_groups = deepcopy(state_dict["param_groups"])
        engine.names.update(self.param_groups)
        parameters = match(self.param_groups, saved_groups)
        for saved in saved_groups:
            engine.dialect.check_saved(saved)
        entries: dict[Any, Any] = {}
        for key, entry in state_dict["state"].items():
            if isinstance(key, str) and not isinstance(entry, Mapping):  # A wrapper's.
                entries[key] = entry
                continue
            if key not in parameters:
                raise ResumeMismatch(f"the state has an entry {key!r} that belongs to none of its parameters")
            engine.dialect.check_entry(engine.names.of(parameters[key]), parameters[key], entry)
            entries[parameters[key]] = entry
        most_updates = max(
            (int(entry.get("step", 0)) for key, entry in entries.items() if isinstance(key, Tensor)), default=0
        )
        engine.load(entries, state_dict.get("step_count", most_updates))
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for key, value in saved.items():
                is_same = (
                    key in group and plain_value(value) is not None and plain_value(value) == plain_value(group[key])
                )
                if key not in _NOT_LOADED and not is_same:
                    assign(group, key, value)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def attach(
        self,
        model: torch.nn.Module | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        *,
        exclude: Iterable[str] = (),
        **others: Any,
    ) -> None:
        """Records these objects and the global random generators with each commit, and on resume restores them.

        Call it last before the loop. `others` are modules, optimizers, dicts, random generators and objects with
        `state_dict`. `exclude` has patterns of the keys of tensors that never change and need not be stored.
        """
        self._loop.attach({"model": model, "scheduler": scheduler, "scaler": scaler, **others}, exclude)

    def commit(self) -> None:
        """Ends an iteration in a loop of your own, or the one that you have broken out of."""
        self._loop.commit()

    def epochs(self, total: int) -> Iterator[int]:
        """Yields the epochs of `range(total)` that are not done."""
        return self._loop.epochs(total)

    def batches(self, loader: Iterable[T], *, verify: bool = True) -> Iterator[T]:
        """Yields the batches of one epoch that are not done. Without `verify`, a resume accepts other data."""
        return self._loop.batches(loader, verify=verify)

    def steps(self, total: int) -> Iterator[int]:
        """Yields the numbers of `range(total)` that are not done."""
        return self._loop.steps(total)

    def cycle(self, loader: Iterable[T], steps: int, *, verify: bool = True) -> Iterator[T]:
        """Yields batches, over as many passes as it takes, until so many iterations are done."""
        return self._loop.cycle(loader, steps, verify=verify)

    def log(self, **metrics: float | Tensor) -> None:
        """Records numbers, such as the loss, with the next step or commit."""
        self._loop.log(**metrics)

    def checkpoint(self, name: str, *, replace: bool = False) -> Checkpoint:
        """Names the end of the current iteration. Every rank calls it."""
        return self._loop.checkpoint(name, replace)

    def sync(self) -> None:
        """Sends loaded state and edited weights now, rather than with the next step."""
        self._engine.sync(unfinished=self._engine.has_record and not self._loop.is_between_iterations)

    def reload(self, *, step: int | None = None, checkpoint: str | None = None) -> None:
        """Rewinds to a kept step or a checkpoint, or with neither takes the server's last whole state.

        The model, the groups and what is attached all follow.
        """
        self._loop.reload(step, checkpoint)

    def true_parameters(self) -> AbstractContextManager[None]:
        """Puts the parameters in the model in place of Nesterov's probe, for evaluating or saving."""
        return self._engine.true_parameters()

    def __getstate__(self) -> NoReturn:
        raise Unsupported("an optimizer that is tied to a session cannot be pickled or copied; save its state_dict()")

    def _adopt_parameters(self) -> None:
        self._engine.adopt_parameters()

    def _named(self, parameters: Any) -> Any:
        """Names the parameters of a group that has no names, as Lightning's fine-tuning callbacks add."""
        if isinstance(parameters, set):
            return parameters
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        count = sum(len(group["params"]) for group in self.param_groups)
        return [(str(count + i), given) if isinstance(given, Tensor) else given for i, given in enumerate(listed)]

    def _check_scheduler(self) -> None:
        engine = self._engine
        if "initial_lr" not in self.param_groups[0] or engine.has_record or self._loop.has_attached_scheduler:
            return
        if engine.just_resumed and engine.step_count:
            raise unrecorded_scheduler(engine.step_count)
        warnings.warn(
            "this run's scheduler is not recorded, so it cannot resume; call attach(scheduler=...) before the loop, "
            'or use resume="harness" with your own checkpoints',
            stacklevel=1,
        )


# What identifies a group's parameters, and how another optimizer chose to compute.
_NOT_LOADED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
