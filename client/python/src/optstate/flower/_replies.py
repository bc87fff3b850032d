"""Which replies of a training round can count."""

import logging
from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message

from optstate._arrays import Array
from optstate.errors import InvalidArgument, NotFinite
from optstate.flower._arrays import check_names, read_values

_log = logging.getLogger("flwr")


class Sent(NamedTuple):
    """The arrays that the nodes were sent, in the session's types."""

    parameters: Mapping[str, Array]
    buffers: Mapping[str, Array]


class Contribution(NamedTuple):
    message: Message
    weight: float
    record: ArrayRecord


class Replies:
    """Leaves out each bad reply, so that it harms no other node. Nothing but bad ones is an error."""

    def __init__(self, round: int, messages: Iterable[Message], weight_key: str, sent: Sent) -> None:
        self._round, self._sent = round, sent
        self._refusals: list[str] = []
        self.failed: list[Message] = []
        accepted = []
        for message in messages:
            if message.has_error():
                self.failed.append(message)
                continue
            try:
                accepted.append(_accept(message, weight_key, sent))
            except InvalidArgument as error:
                self._refuse(message, error)
        self.answered = len(accepted) + len(self._refusals)
        # Ordered by content, since the order of arrival and the ids of nodes both change from run to run.
        names = sorted({**sent.parameters, **sent.buffers})
        self._keep(sorted(accepted, key=lambda c: (c.weight, [c.record[name].data for name in names])))

    def check_parameters(self) -> None:
        """Reads every parameter of every reply, which a mean that came out finite has made needless."""
        accepted = []
        for contribution in self.contributions:
            try:
                for name, like in self._sent.parameters.items():
                    if not np.isfinite(read_values(name, contribution.record, like)).all():
                        raise _not_finite(name)
            except InvalidArgument as error:
                self._refuse(contribution.message, error)
            else:
                accepted.append(contribution)
        self._keep(accepted)

    def _keep(self, accepted: list[Contribution]) -> None:
        if self._refusals and not accepted:
            raise InvalidArgument(f"round {self._round} has no reply that can count; {self._refusals[0]}")
        self.contributions = accepted

    def _refuse(self, message: Message, cause: InvalidArgument) -> None:
        self._refusals.append(f"the reply of node {message.metadata.src_node_id} was refused: {cause}")
        _log.warning("Round %d: %s", self._round, self._refusals[-1])


def _accept(message: Message, weight_key: str, sent: Sent) -> Contribution:
    records, metrics = list(message.content.array_records.values()), list(message.content.metric_records.values())
    if len(records) != 1 or len(metrics) != 1:
        raise InvalidArgument(f"it has {len(records)} ArrayRecords and {len(metrics)} MetricRecords, not one of each")
    weight = metrics[0].get(weight_key)
    if not isinstance(weight, int | float) or not 0 < weight < inf:
        raise InvalidArgument(f"its metric {weight_key!r} is {weight!r:.40}, but must be a finite number above 0")
    check_names(records[0], {**sent.parameters, **sent.buffers})
    for name, like in sent.buffers.items():
        if np.isnan(read_values(name, records[0], like)).any():
            raise _not_finite(name)
    return Contribution(message, float(weight), records[0])


def _not_finite(name: str) -> NotFinite:
    return NotFinite(f"array {name!r} holds a value that is not finite")
