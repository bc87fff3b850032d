"""The members that users see, which PyTorch's DiLoCo and JAX's share."""

from collections.abc import Callable
from typing import Any, Self

from optstate._diloco.replica import Replica
from optstate._records import Takeover
from optstate._round_records import Round
from optstate._session import Session


class Front:
    _replica: Replica

    @property
    def session(self) -> Session:
        """The session, for its history, checkpoints, settings and export."""
        return self._replica.session

    @property
    def round(self) -> int:
        """The number of whole rounds behind the model's weights. It jumps if this worker was late, or at a rewind."""
        return self._replica.place.step // self._replica.plan.fragments

    @property
    def local_steps(self) -> int:
        """The inner steps since those rounds."""
        return self._replica.plan.steps_before(self._replica.fragment) + self._replica.place.steps

    @property
    def counted(self) -> bool | None:
        """Whether the last contribution counted. None before the first, and after `reload`."""
        return self._replica.place.counted

    @property
    def takeover(self) -> Takeover | None:
        """What became of the work of this name's previous holder."""
        return self._replica.takeover

    @property
    def outer(self) -> dict[str, Any]:
        """The outer hyperparameters. A change goes with the next contribution, where every worker must make it."""
        return self._replica.place.outer

    @property
    def extra(self) -> Any:
        """Up to 1 MiB of this worker's own, such as its place in its data, stored with each counted contribution."""
        return self._replica.place.extra

    @extra.setter
    def extra(self, value: Any) -> None:
        self._replica.place.extra = value

    @property
    def every(self) -> int | None:
        return self._replica.plan.every

    @every.setter
    def every(self, steps: int | None) -> None:
        self._replica.plan.every = steps

    @property
    def weight(self) -> float:
        return self._replica.plan.weight

    @weight.setter
    def weight(self, weight: float) -> None:
        self._replica.plan.weight = weight

    @property
    def on_wait(self) -> Callable[[Round], object] | None:
        return self._replica.on_wait

    @on_wait.setter
    def on_wait(self, report: Callable[[Round], object] | None) -> None:
        self._replica.on_wait = report

    def log(self, **metrics: Any) -> None:
        """Records numbers, such as the loss, with the next contribution. The session also keeps the workers' mean."""
        for name, value in metrics.items():
            self._replica.place.metrics[name] = value.item() if hasattr(value, "item") else value

    def close(self) -> None:
        """Waits for a fragment that is under way, and leaves. Steps since the last contribution stay local."""
        self._replica.close(waits=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._replica.close(waits=kind is None)
