"""The torch.optim.Optimizer interface over a session."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any, Literal, NoReturn, Required, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optstate._client import Client
from optstate._session import Session
from optstate.errors import Error, InvalidArgument, ResumeMismatch, Unsupported
from optstate.torch._dialect import Dialect, Group
from optstate.torch._engine import Engine
from optstate.torch._lazy_state import LazyState
from optstate.torch._loaders import check_replayable
from optstate.torch._loop import Loop
from optstate.torch._names import match
from optstate.torch._ranks import Ranks

T = TypeVar("T")


class Storage(TypedDict, total=False):
    """The keyword arguments that every optimizer takes beside PyTorch's."""

    client: Required[Client | None]
    """From `optstate.connect` or `optstate.local`. Ranks other than the first may give None."""
    session: Required[str]
    resume: bool | Literal["harness"]
    """True continues from the server. "harness" continues from what the caller loads, and never writes the model."""
    override: bool
    """With `resume`, adopt tensors or hyperparameters that differ from those at the session's creation."""
    distributed: "bool | torch.distributed.ProcessGroup"
    """The ranks that share this optimizer: by default all, and with False only this one."""
    durability: Literal["step", "checkpoint"]
    keep_bytes: int
    keep_snapshots: int


class Optimizer(torch.optim.Optimizer):
    """The base of this package's optimizers. Under DistributedDataParallel, every rank makes the same calls,
    except that `state`, `state_dict` and `true_parameters` work on any rank alone."""

    # Lightning's wrapper subclasses this and forwards only reads, so all that changes lives in these two.
    _engine: Engine
    _loop: Loop

    def __init__(self, params: ParamsT, defaults: Group, dialect: Dialect, **storage: Unpack[Storage]) -> None:
        options: dict[str, Any] = dict(storage)
        for name in sorted(options.keys() - Storage.__annotations__.keys()):
            raise InvalidArgument(f"{type(self).__name__} takes no argument {name!r}")
        if "session" not in options:
            raise InvalidArgument(f"{type(self).__name__} needs client= and session=")
        super().__init__(params, defaults)
        engine = Engine(dialect, lambda: self.param_groups, Ranks(options.pop("distributed", True)))
        engine.open(options.pop("client", None), options.pop("session"), options.pop("resume", False), options)
        self._engine, self._loop = engine, Loop(engine)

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
        return self._engine.link.session

    @property
    def step_count(self) -> int:
        self._loop.script_knows_place = True
        return self._engine.step_count

    @property
    def epoch(self) -> int:
        """The epoch that `batches` is in, or will begin or continue, from 0."""
        self._loop.script_knows_place = True
        return self._loop.place.epoch

    @property
    def batch(self) -> int:
        """How many batches of this epoch `batches` has handed out, also before a resume."""
        return self._loop.place.batch

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients on the server, and writes the result to the model. An error changes neither."""
        engine, loss = self._engine, None
        if engine.resumes and not engine.steps_made:
            self._check_scheduler()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine.step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_engine"):
            try:
                self._engine.adopt_group()
            except Error:
                self.param_groups.pop()
                self._engine.names.forget_group(len(self.param_groups))
                raise

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that PyTorch's own optimizer of this kind also loads."""
        return {**super().state_dict(), "step_count": self._engine.step_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this optimizer or of PyTorch's own, before or after the model's load."""
        # PyTorch's own loader would round float32 state to the type of a half-precision model.
        engine, state_dict = self._engine, state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        saved_groups = deepcopy(state_dict["param_groups"])
        engine.names.update(self.param_groups)
        parameters = match(self.param_groups, saved_groups)
        for saved in saved_groups:
            engine.dialect.check_saved(saved)
        entries = {}
        for key, entry in state_dict["state"].items():
            if key not in parameters:
                raise ResumeMismatch(f"the state has an entry {key!r} that belongs to none of its parameters")
            engine.dialect.check_entry(engine.names.of(parameters[key]), parameters[key], entry)
            entries[parameters[key]] = entry
        most_updates = max((int(entry.get("step", 0)) for entry in entries.values()), default=0)
        engine.load(entries, state_dict.get("step_count", most_updates))
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update({key: value for key, value in saved.items() if key not in _NOT_LOADED})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def attach(
        self, model: torch.nn.Module | None = None, scheduler: Any = None, scaler: Any = None, **others: Any
    ) -> None:
        """Records these objects and the global random generators with each commit, and on resume restores them.

        Call it last before the loop. `others` are modules, dicts, random generators and objects with `state_dict`.
        """
        targets = {"model": model, "scheduler": scheduler, "scaler": scaler, **others}
        self._loop.attach({name: target for name, target in targets.items() if target is not None})

    def commit(self) -> None:
        """Marks the end of an iteration, to which `resume=True` returns, and records what is attached."""
        self._loop.commit()

    def epochs(self, total: int) -> Iterator[int]:
        """Yields the epochs of `range(total)` that are not done."""
        return self._loop.epochs(total)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields the batches of one epoch that are not done, and commits after each one that led to a step."""
        check_replayable(loader)
        return self._loop.batches(loader)

    def log(self, **metrics: float | Tensor) -> None:
        """Records numbers, such as the loss, with the next step."""
        self._engine.metrics |= {name: v.item() if isinstance(v, Tensor) else v for name, v in metrics.items()}

    def sync(self) -> None:
        """Sends loaded state and edited weights now, rather than with the next step."""
        self._engine.sync()

    def reload(self, *, step: int | None = None, checkpoint: str | None = None) -> None:
        """Rewinds to a kept step or a checkpoint, or with neither takes the server's current state.

        The model, the groups and what is attached all follow.
        """
        self._engine.reload(step, checkpoint)
        self._loop.resume()
        self._loop.restore()

    def true_parameters(self) -> AbstractContextManager[None]:
        """Puts the parameters in the model in place of Nesterov's probe, for evaluating or saving."""
        return self._engine.true_parameters()

    def __getstate__(self) -> NoReturn:
        raise Unsupported("an optimizer that is tied to a session cannot be pickled or copied; save its state_dict()")

    def _check_scheduler(self) -> None:
        if "initial_lr" not in self.param_groups[0] or self._loop.attached.schedulers():
            return
        remedy = 'call attach(scheduler=...) before the loop, or use resume="harness" with your own checkpoints'
        if self._engine.just_resumed and self._engine.step_count:
            raise ResumeMismatch(
                f"the run resumed at step {self._engine.step_count}, but its scheduler is not attached and would "
                f"start over; if it never was, set it to where it had got. Then {remedy}"
            )
        warnings.warn(f"this run's scheduler is not recorded, so it cannot resume; {remedy}", stacklevel=1)


# What identifies a group's parameters, and how another optimizer chose to compute.
_NOT_LOADED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
