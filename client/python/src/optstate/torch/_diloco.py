"""DiLoCo (Douillard et al., 2023, arXiv:2311.08105) around any PyTorch optimizer."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optstate._client import Client
from optstate._diloco.front import Front
from optstate._diloco.joining import join
from optstate._diloco.plan import NOT_GIVEN, Plan
from optstate._diloco.replica import Replica
from optstate._round_records import Round
from optstate._worker import Worker
from optstate.errors import InvalidArgument, Unsupported
from optstate.torch._ranks import Ranks
from optstate.torch._replica import TorchModel
from optstate.torch._run import Run

_log = logging.getLogger("optstate")


class DiLoCo(Front, torch.optim.Optimizer):
    """Trains locally with `inner`, and every few steps merges the workers' progress on the server.

    A round sends global minus local weights as a gradient. The server applies the outer rule to the workers'
    weighted mean, and the model takes the result. Persistent buffers are averaged.

    The first worker to arrive creates the session from its model, and every other model is overwritten with the
    session's weights. The server keeps those and the outer momentum. `param_groups`, `state` and `state_dict` are
    the inner optimizer's.

    Args:
        client: From `optstate.connect`. Ranks other than the worker's first may give None.
        worker: This worker's name. Taking a name displaces its previous holder.
        workers: How many contributions make a whole round. With only a `quorum`, workers may come and go.
        every: The inner steps in a round. With None, only `sync` ends one.
        seconds: In place of `every`, the time that a round's steps take. Workers then count by their steps.
        fragments: The number of parts in which the model is sent, staggered over the round.
        overlap: The inner steps that are taken while a part travels.
        mix: The share of its own weights that the model keeps when a result arrives: 0.5 with `overlap`, else 0.
        weight: This worker's weight in the mean, such as the size of its data.
        run: Keeps this worker's weights, inner optimizer and place in the rounds with the rest of the script, so that
            it goes on after a kill. Contributions then leave at the ends of its iterations.
        on_wait: Called with the round while this worker waits, in place of the log. With `overlap`, on another thread.
        resume: False insists on creating the session.
        distributed: The ranks that together are this worker. By default those of the model, if it is wrapped in
            DistributedDataParallel, or else this one alone.
        options: Those of `Client.create`, such as quorum, deadline, wait_for, aggregate and wire. Unless they say
            otherwise, the outer rule is `sgd` with lr 0.7, momentum 0.9 and nesterov, and `outlier` is 100.
    """

    inner: torch.optim.Optimizer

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
        workers: int | None = None,
        every: int | None = NOT_GIVEN,
        seconds: float | None = None,
        fragments: int = 1,
        overlap: int = 0,
        mix: float | None = None,
        weight: float = 1.0,
        run: Run | None = None,
        on_wait: Callable[[Round], object] | None = None,
        resume: bool = True,
        distributed: "bool | torch.distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(inner, torch.optim.Optimizer):
            given = f"a {type(model).__name__} and a {type(inner).__name__}"
            raise InvalidArgument(f"DiLoCo takes a module and its optimizer, not {given}")
        if not isinstance(run, Run | None):
            raise InvalidArgument(f"run is a {type(run).__name__}; give an optstate.torch.Run")
        plan = Plan.read(every, seconds, fragments, overlap, mix, weight)
        if distributed is None:
            wrappers = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
            distributed = next((wrapper.process_group for wrapper in wrappers), False)
        self.inner = inner
        self._model = TorchModel(model, inner, Ranks(distributed))
        self._replica = Replica(self._model, plan, on_wait)
        self._may_lack_moments = run is None
        options |= {"workers": workers, "resume": resume}
        if run:
            run._keep(diloco_model=model, diloco_inner=inner)

        def open_session() -> Worker:
            declared = self._model.declare()
            if run and run.resumed:  # The Run has put back what training had frozen or unfrozen.
                declared.paused = None
            return join(client, session, worker, declared, plan, options)

        self._replica.join(open_session, run)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes an inner step, and then sends or receives what is due."""
        scaling = vars(self)
        try:
            self._check_start()
            had_moments = bool(self.inner.state)
            if "found_inf" in scaling:
                loss = _step_scaled(self.inner, scaling["found_inf"], scaling["grad_scale"])
            else:
                loss = self.inner.step() if closure is None else self.inner.step(closure)
            if self._may_lack_moments and self.inner.state:
                self._check_moments(had_moments)
            self._replica.count_step()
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
        self._check_start()
        self._replica.sync()

    def reload(self) -> None:
        """Discards the local steps and takes the session's current weights."""
        self._replica.reload()

    def _check_start(self) -> None:
        if self._replica.is_untouched:
            self._model.lead(lambda: self._model.check_untouched(self._replica.start, self.session.name))
            self._replica.is_untouched = False

    def _check_moments(self, had_moments: bool) -> None:
        self._may_lack_moments = False
        if not had_moments and self.takeover and self.takeover.counted_step:
            _log.warning(
                "this worker has trained before, but its inner optimizer starts afresh in round %d; "
                "give DiLoCo run=optstate.torch.Run(...) to keep it",
                self.round + 1,
            )

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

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
