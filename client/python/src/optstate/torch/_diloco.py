"""DiLoCo (Douillard et al., 2023, arXiv:2311.08105) around any PyTorch optimizer."""

from collections.abc import Callable
from math import inf
from numbers import Integral, Real
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optstate._client import Client
from optstate._records import Round, Takeover
from optstate._session import Session
from optstate.errors import Error, InvalidArgument, Unsupported
from optstate.torch._ranks import Ranks
from optstate.torch._replica import Replica


class DiLoCo(torch.optim.Optimizer):
    """Trains locally with `inner`, and every few steps merges the workers' progress on the server.

    A round sends global minus local weights as a gradient. The server applies the outer rule to the workers'
    weighted mean, and the model takes the result. Persistent buffers are averaged.

    The first worker to arrive creates the session from its model, and every other model is overwritten with the
    session's weights. The server keeps those and the outer momentum. `param_groups`, `state` and `state_dict` are
    the inner optimizer's, and are the caller's to checkpoint.

    Args:
        client: From `optstate.connect`. Ranks other than the worker's first may give None.
        worker: This worker's name. Taking a name displaces its previous holder.
        workers: How many contributions make a whole round.
        every: The inner steps in a round. With None, only `sync` ends one.
        weight: This worker's weight in the mean, such as the size of its data.
        on_wait: Called with the round whenever it changes while this worker waits.
        resume: False insists on creating the session.
        distributed: The ranks that together are this worker. By default those of the model, if it is wrapped in
            DistributedDataParallel, or else this one alone.
        options: Those of `Client.create`, such as quorum, deadline, max_staleness and wire. The outer rule is `sgd`
            with lr 0.7, momentum 0.9 and nesterov, unless they say otherwise.
    """

    inner: torch.optim.Optimizer
    every: int | None
    weight: float
    on_wait: Callable[[Round], object] | None
    _replica: Replica

    # GradScaler then calls `step` even when it skips the update, so that all workers count the same steps.
    _step_supports_amp_scaling = True

    # Optimizer.__init__ is not called: what it would set up is read from the inner optimizer.
    def __init__(
        self,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        *,
        client: Client | None,
        session: str,
        worker: str | int,
        workers: int,
        every: int | None,
        weight: float = 1.0,
        on_wait: Callable[[Round], object] | None = None,
        resume: bool = True,
        distributed: "bool | torch.distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(inner, torch.optim.Optimizer):
            given = f"a {type(model).__name__} and a {type(inner).__name__}"
            raise InvalidArgument(f"DiLoCo takes a module and its optimizer, not {given}")
        if every is not None and not (isinstance(every, int | Integral) and every > 0):
            raise InvalidArgument(f"every is {every!r}; give a whole number of steps above 0, or None")
        if not (isinstance(weight, float | Real) and 0 < float(weight) < inf):
            raise InvalidArgument(f"weight is {weight!r}, but must be a finite number above 0")
        if workers is None:  # It would create a session without rounds, which no worker could ever join.
            raise InvalidArgument("workers is None; give the number of workers that make a round")
        if not isinstance(worker, str | Integral) or worker == "":
            raise InvalidArgument(f"worker is {worker!r}; give a name or a number")
        if options.setdefault("rule", "sgd") == "sgd":
            options = {"lr": 0.7, "momentum": 0.9, "nesterov": bool(options.get("momentum", True)), **options}
        if distributed is None:
            wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
            distributed = next((wrapper.process_group for wrapper in wrappers), False)
        self.inner, self.every, self.weight, self.on_wait = inner, every, weight, on_wait
        self._replica = Replica(model, inner, Ranks(distributed))
        self._replica.join(client, session, {**options, "worker": str(worker), "workers": workers, "resume": resume})

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    @property
    def session(self) -> Session:
        """The session, for its history, checkpoints, settings and export."""
        if self._replica.ranks.rank:
            raise Error("only the worker's first rank holds the session")
        return self._replica.session

    @property
    def round(self) -> int:
        """The number of rounds behind the model's weights. It jumps if this worker was late."""
        return self._replica.place.round

    @property
    def local_steps(self) -> int:
        """The inner steps since the model last took the session's weights."""
        return self._replica.local_steps

    @property
    def counted(self) -> bool | None:
        """Whether the last contribution was in time for its round. None before the first, and after `reload`."""
        return self._replica.place.counted

    @property
    def takeover(self) -> Takeover | None:
        """What became of the work of this name's previous holder."""
        return self._replica.place.takeover

    @property
    def outer(self) -> dict[str, Any]:
        """The outer hyperparameters. A change goes with the next round, in which every worker must make it."""
        return self._replica.place.outer

    @property
    def extra(self) -> Any:
        """Up to 1 MiB of this worker's own, such as its place in its data, stored with each counted contribution."""
        return self._replica.place.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self._replica.place.extra = value

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes an inner step, and calls `sync` if it is the round's last."""
        replica, scaling = self._replica, vars(self)
        try:
            replica.check_start()
            if "found_inf" in scaling:
                loss = _step_scaled(self.inner, scaling["found_inf"], scaling["grad_scale"])
            else:
                loss = self.inner.step() if closure is None else self.inner.step(closure)
            replica.local_steps += 1
            if self.every and replica.local_steps >= self.every:
                self.sync()
        except BaseException:
            # GradScaler removes these only after a step that returns, and would multiply the old scale into the next.
            scaling.pop("found_inf", None)
            scaling.pop("grad_scale", None)
            raise
        return loss

    def sync(self) -> None:
        """Contributes the steps so far, waits for the round to close, and writes its result to the model.

        After an error the model is as it was, and another call is safe: a contribution never counts twice.
        """
        self._replica.check_start()
        self._replica.contribute(self.weight, self.on_wait)

    def reload(self) -> None:
        """Discards the local steps and takes the session's current weights, as is needed after a rewind."""
        self._replica.reload()

    def log(self, **metrics: float | Tensor) -> None:
        """Records numbers, such as the loss, with this round. The session keeps the workers' weighted mean."""
        for name, value in metrics.items():
            self._replica.metrics[name] = value.item() if isinstance(value, Tensor) else value

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def close(self) -> None:
        """Leaves, so that a quorum no longer waits for this worker. Steps since the last round stay local."""
        if not self._replica.ranks.rank:
            self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise Unsupported("a DiLoCo worker cannot be pickled or copied; save its state_dict()")


def _step_scaled(inner: torch.optim.Optimizer, found_inf: Tensor, scale: Tensor | None) -> Any:
    """Does GradScaler's part of a step. `scale` is None if the caller has unscaled the gradients."""
    if found_inf:
        return None
    if scale is not None:
        inverse = scale.double().reciprocal().item()
        for group in inner.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(inverse)
    return inner.step()
