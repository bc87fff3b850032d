"""One worker's copy of a shared model, and its exchanges with the session."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optstate import errors
from optstate._arrays import Array
from optstate._client import Client
from optstate._records import Round, Takeover
from optstate._session import Session
from optstate.torch._ranks import Ranks
from optstate.torch._tensors import as_tensor, check_parameter, edits, plain_name, state_type, to_array, to_state, write

_log = logging.getLogger("optstate")


@dataclass
class Place:
    """The session as it was when the model last took its weights. Every rank of the worker has a copy."""

    round: int
    timeline: str
    outer: dict[str, Any]
    extra: Any
    takeover: Takeover | None
    counted: bool | None


class Replica:
    """Under DistributedDataParallel every rank makes the same calls, and only the first has a session."""

    session: Session
    place: Place
    local_steps: int
    metrics: dict[str, float]
    _unanswered: bool

    def __init__(self, model: torch.nn.Module, inner: torch.optim.Optimizer, ranks: Ranks) -> None:
        self.ranks = ranks
        self._model, self._inner = model, inner
        self._start: Mapping[str, Array] = {}
        self._untouched = True

    def join(self, client: Client | None, name: str, options: Mapping[str, Any]) -> None:
        """Creates or opens the session, and gives the model its weights."""

        def create() -> None:
            if not isinstance(client, Client):
                raise errors.InvalidArgument(f"client is {client!r}; give the result of optstate.connect")
            parameters = self._parameters()
            for key, parameter in parameters.items():
                check_parameter(key, parameter)
            arrays = {key: to_state(parameter, parameter) for key, parameter in parameters.items()}
            self.session = client.create(name, arrays, buffers=self._buffer_values(), **options)
            if (expected := self.session.info().workers) != options["workers"]:
                advice = "session %r expects %s workers, not %s; its configure(workers=...) changes that"
                _log.warning(advice, name, expected, options["workers"])

        self._move(create)

    def reload(self) -> None:
        self._move(lambda: self.session.refresh())

    def contribute(self, weight: float, on_wait: Callable[[Round], object] | None) -> None:
        """Sends global minus local weights, waits for the round, and gives the model its result."""
        self._move(lambda: self._exchange(weight, on_wait))

    def check_start(self) -> None:
        """Refuses weights that were loaded over the session's: the first round would take the jump for training."""
        if self._untouched:
            self.ranks.lead(self._check_untouched)
            self._untouched = False

    def _check_untouched(self) -> None:
        # An embedding with max_norm changes its own weights in the forward pass.
        exempt = {id(p) for m in self._model.modules() if getattr(m, "max_norm", None) for p in m.parameters()}
        for name, parameter in self._shared_parameters().items():
            if id(parameter) not in exempt and edits(name, parameter, self._start[name]) is not None:
                raise errors.ResumeMismatch(
                    f"parameter {name!r} was changed between joining session {self.session.name!r} and the first "
                    "step; load weights before making DiLoCo, or call its reload() to return to the session's"
                )

    def _exchange(self, weight: float, on_wait: Callable[[Round], object] | None) -> bool:
        """Returns whether the contribution counted."""
        session, place = self.session, self.place
        if (session.step_count, session.timeline) == (place.round, place.timeline):
            differences = {name: self._difference(name, p) for name, p in self._shared_parameters().items()}
            (current,) = session.groups
            changes = {name: value for name, value in place.outer.items() if value != current.get(name)}
            buffers, self._unanswered = self._buffer_values(), True
            counted = not session.step(
                differences,
                buffers=buffers,
                weight=weight,
                extra=place.extra,
                metrics=self.metrics,
                on_wait=on_wait or self._log_wait,
                **changes,
            ).late
        elif self._unanswered and session.takeover and session.timeline == place.timeline:
            # An earlier call was broken off, and its round has closed since. The handle has joined again to find out.
            counted = (session.takeover.counted_step or 0) > place.round
        else:
            raise errors.StaleStep(
                f"the model began at round {place.round}, but session {session.name!r} was moved to round "
                f"{session.step_count}; call DiLoCo's reload() to continue from there"
            )
        if not counted:
            warning = "worker %r was late for round %d, so its %d steps did not count; it continues after round %d"
            _log.warning(warning, session.worker, place.round + 1, self.local_steps, session.step_count)
        return counted

    def _difference(self, name: str, parameter: Tensor) -> Array:
        # From the weights as the model held them, or the rounding of a half-precision model would count as training.
        start = as_tensor(self._start[name]).to(parameter.dtype).to(state_type(parameter))
        return (start - parameter.detach().cpu()).numpy()

    def _log_wait(self, round: Round) -> None:
        awaited = [*round.missing, *([f"{round.unnamed} more to join"] if round.unnamed else [])]
        _log.info("worker %r waits in round %d for %s", self.session.worker, round.step + 1, ", ".join(awaited))

    def _move(self, action: Callable[[], bool | None]) -> None:
        """Runs an action on the session, and if it succeeds begins a round from the session's weights."""

        def lead() -> Place:
            counted = action()
            try:
                self._adopt(counted)
            except KeyboardInterrupt:  # It must not leave a model that is part local and part global.
                self._adopt(counted)
                raise
            return self.place

        self._begin(self.ranks.lead(lead))
        self.ranks.share([*self._parameters().values(), *self._buffers().values()])

    def _adopt(self, counted: bool | None) -> None:
        session = self.session
        self._start = session.probe
        values = {**self._start, **session.buffers}
        write((name, tensor, values[name]) for name, tensor in (self._shared_parameters() | self._buffers()).items())
        outer = dict(session.groups[0])
        self._begin(Place(session.step_count, session.timeline, outer, session.extra, session.takeover, counted))

    def _begin(self, place: Place) -> None:
        self.place, self.local_steps, self.metrics, self._unanswered = place, 0, {}, False

    def _parameters(self) -> dict[str, Tensor]:
        """Returns the parameters that training can move, whether by the inner optimizer or by another."""
        stepped = {id(p): p for group in self._inner.param_groups for p in group["params"]}
        found: dict[str, Tensor] = {}
        for key, parameter in self._model.named_parameters():
            if stepped.pop(id(parameter), None) is not None or parameter.requires_grad:
                found[key if plain_name(key) in found else plain_name(key)] = parameter
        for stranger in stepped.values():
            raise errors.InvalidArgument(
                f"the inner optimizer has a parameter of shape {tuple(stranger.shape)} that is not the model's; "
                "give DiLoCo a module that holds them all"
            )
        return found

    def _shared_parameters(self) -> dict[str, Tensor]:
        parameters = self._parameters()
        for name in sorted(parameters.keys() ^ self._start.keys()):
            raise errors.Unsupported(
                f"the model and session {self.session.name!r} differ in whether they train {name!r}; give the inner "
                "optimizer every parameter that will ever be trained, frozen or not, before making DiLoCo"
            )
        return parameters

    def _buffers(self) -> dict[str, Tensor]:
        """Looks the persistent buffers up anew, since a module may assign to one."""
        saved = self._model.state_dict(keep_vars=True)
        return {plain_name(key): buffer for key, buffer in self._model.named_buffers() if key in saved}

    def _buffer_values(self) -> dict[str, Array]:
        return {name: to_array(buffer) for name, buffer in self._buffers().items()}
