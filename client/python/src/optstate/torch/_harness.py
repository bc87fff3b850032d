"""What the callbacks for Lightning and Trainer share.

Neither harness returns to the same batch and random state by itself. So each callback takes the harness's loop over
epochs and batches into an ordinary Run, and has the harness do the work of each.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeAlias

from torch import Tensor

from optstate._client import Client
from optstate.errors import Error
from optstate.torch._recording.keeper import Terms
from optstate.torch._recording.loaders import base_of
from optstate.torch._run import Run

Connect: TypeAlias = Client | Callable[[], Client] | None


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes or methods for a while."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(owner, name, own[name])
            else:
                delattr(owner, name)


class Source:
    """A harness's own way through its loaders, as one loader that a Run can see into."""

    def __init__(self, start: Callable[[], Iterator[Any]], loaders: Sequence[Any], *, same_batches: bool) -> None:
        self._start = start
        self.loaders = list(loaders)
        if len(loaders) == 1:
            self.base_dataloader = base_of(loaders[0])
            shown = ("num_workers", "persistent_workers", "in_order", *(["batch_sampler"] if same_batches else []))
            vars(self).update({name: getattr(loaders[0], name) for name in shown if hasattr(loaders[0], name)})

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class Progress:
    """A harness's counters and callbacks, as an object that a Run keeps."""

    __slots__ = ("_capture", "_restore", "_settings", "_terms", "has_stopped", "__weakref__")  # noqa: RUF023

    def __init__(
        self, capture: Callable[[], Any], restore: Callable[[Any], None], settings: Mapping[str, Any], terms: Terms
    ) -> None:
        self._capture, self._restore, self._terms = capture, restore, terms
        self._settings = {name: repr(value) for name, value in settings.items()}
        self.has_stopped = False
        """A callback has ended the training for good, as early stopping does. A time limit does not."""

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings, "stopped": self.has_stopped, "state": self._capture()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for name, was in stored["settings"].items():
            if self._settings.get(name, was) != was:
                self._terms.differs(f"{name} was {was}, not {self._settings[name]}")
        self.has_stopped = stored["stopped"] and not self._terms.override
        self._restore(stored["state"])


class Resuming:
    """The arguments of a callback, and its Run."""

    def __init__(self, client: Connect, session: str, **options: Any) -> None:
        self._client, self._session, self._options = client, session, options
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        """The run of the current or last training, for `checkpoint`, `durable_step` and `session`."""
        if not self._run:
            raise Error("the training has not begun")
        return self._run

    @property
    def _terms(self) -> Terms:
        return Terms(self._session, self._options.get("override", False))

    def _open(self, is_first_rank: bool, **objects: Any) -> Run:
        client = self._client if is_first_rank else None
        self._run = Run(client() if callable(client) else client, self._session, **objects | self._options)
        return self._run

    def _log(self, values: Mapping[str, Any]) -> None:
        numbers = {
            name: value
            for name, value in values.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }
        self.run.log(**numbers)  # type: ignore[arg-type]
