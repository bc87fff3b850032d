"""The global model: a session's tensors, seen as the ArrayRecord that Flower passes around."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from optstate._client import Client
from optstate.errors import InvalidArgument, StaleStep
from optstate.flower._arrays import check_names, read_values, write_values
from optstate.flower._buffers import Patterns, choose_buffers, find_variances
from optstate.flower._replies import Sent


class Model:
    def __init__(
        self, client: Client, name: str, initial: ArrayRecord, buffers: Patterns, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(initial, ArrayRecord) or not initial:
            raise InvalidArgument("the initial arrays must be an ArrayRecord that holds the model")
        arrays = {key: array.numpy() for key, array in initial.items()}
        # Clients that load a list of arrays depend on this order.
        self._types = {key: array.dtype for key, array in arrays.items()}
        chosen = choose_buffers(arrays, buffers)
        self.variances = find_variances(arrays)
        untrained = {key: arrays.pop(key) for key in self._types if key in chosen}
        self.session = client.create(name, arrays, buffers=untrained, **options)
        self._remember(initial)

    def record(self) -> ArrayRecord:
        """Returns the session's arrays, in the order and the types of the initial ones."""
        stored = {**self.session.parameters, **self.session.buffers}
        record = ArrayRecord({key: write_values(np.asarray(stored[key], dtype)) for key, dtype in self._types.items()})
        self._remember(record)
        return record

    def honour(self, record: ArrayRecord) -> None:
        """Stores what a subclass, a wrapper or the caller's own loop has changed in the last `record`."""
        self._check_position()
        check_names(record, self._types)
        changed = [key for key, array in record.items() if array.data != self._shown[key]]
        if changed:
            parameters, buffers = (
                {key: read_values(key, record, stored[key]) for key in changed if key in stored}
                for stored in (self.session.parameters, self.session.buffers)
            )
            self.session.amend(parameters=parameters, buffers=buffers)
            self._remember(record)

    def sent(self) -> Sent:
        """Returns what the last `record` held. A half-precision array is its master, rounded."""
        self._check_position()
        masters = self.session.parameters
        rounded = {key: np.asarray(np.asarray(a, self._types[key]), a.dtype) for key, a in masters.items()}
        return Sent(rounded, self.session.buffers)

    def _remember(self, record: ArrayRecord) -> None:
        self._shown = {key: array.data for key, array in record.items()}
        self._position = self.session.step_count, self.session.timeline

    def _check_position(self) -> None:
        if self._position != (self.session.step_count, self.session.timeline):
            raise StaleStep(
                f"session {self.session.name!r} was moved to step {self.session.step_count} after these arrays were "
                "read; call start() or open() again, with resume=True"
            )
