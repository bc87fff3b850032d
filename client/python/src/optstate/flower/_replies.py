"""From the replies of a training round to one gradient."""

from collections.abc import Iterator, Mapping, Sequence
from math import fsum, inf
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message

from optstate._arrays import Array, fit
from optstate.errors import InvalidArgument, NotFinite, blame


class Contribution(NamedTuple):
    message: Message
    weight: float
    arrays: ArrayRecord


def read_values(name: str, record: ArrayRecord, like: Array) -> Array:
    """Decodes one array of a record, in the type and shape of the session's."""
    with blame(f"array {name!r}"):
        try:
            return fit(name, record[name].numpy(), like)
        except EOFError as error:
            raise ValueError(error) from error


def check_names(record: ArrayRecord, names: Mapping[str, object]) -> None:
    for name in sorted(record.keys() ^ names.keys()):
        raise InvalidArgument(f"array {name!r} is " + ("missing" if name in names else "not one of the model's"))


def accept(
    message: Message, weight_key: str, parameters: Mapping[str, Array], buffers: Mapping[str, Array]
) -> Contribution:
    """Refuses a reply for whatever the server would refuse a worker's contribution."""
    records, metrics = list(message.content.array_records.values()), list(message.content.metric_records.values())
    if len(records) != 1 or len(metrics) != 1:
        raise InvalidArgument(f"it has {len(records)} ArrayRecords and {len(metrics)} MetricRecords, not one of each")
    weight = metrics[0].get(weight_key)
    if not isinstance(weight, int | float) or not 0 < weight < inf:
        raise InvalidArgument(f"its metric {weight_key!r} is {weight!r:.40}, but must be a finite number above 0")
    stored = {**parameters, **buffers}
    check_names(records[0], stored)
    for name, like in stored.items():
        values = read_values(name, records[0], like)
        if np.isnan(values).any() if name in buffers else not np.isfinite(values).all():
            raise NotFinite(f"array {name!r} holds a value that is not finite")
    return Contribution(message, float(weight), records[0])


class Mean:
    """Combines contributions as the server combines those of workers, one array at a time."""

    def __init__(self, contributions: Sequence[Contribution]) -> None:
        # Ordered by content, since the order of arrival and the ids of nodes both change from run to run.
        self.contributions = sorted(
            contributions, key=lambda c: (c.weight, [c.arrays[name].data for name in sorted(c.arrays)])
        )
        scaled = [c.weight / self.contributions[-1].weight for c in self.contributions]
        total = fsum(scaled)
        self._shares = [weight / total for weight in scaled]

    def gradient(self, name: str, sent: Array, like: Array) -> Array:
        """Returns the array that the clients were sent minus their mean: exactly zero where none has moved."""
        total, term = np.zeros(like.shape), np.empty(like.shape)
        for share, values in self._each(name, like):
            np.subtract(sent, values, out=term, dtype=np.float64)
            total += np.multiply(term, share, out=term)
        return fit(name, total, like)

    def buffer(self, name: str, like: Array) -> Array:
        """Returns the mean of floats, in which identical values pass unchanged, or the maximum of integers."""
        total, lowest, highest = np.zeros(like.shape), None, None
        for share, values in self._each(name, like):
            total += share * values.astype(np.float64)
            lowest = values if lowest is None else np.minimum(lowest, values)
            highest = values if highest is None else np.maximum(highest, values)
        return np.asarray(np.clip(total, lowest, highest) if like.dtype.kind == "f" else highest, like.dtype)

    def _each(self, name: str, like: Array) -> Iterator[tuple[float, Array]]:
        for share, contribution in zip(self._shares, self.contributions, strict=True):
            yield share, read_values(name, contribution.arrays, like)
