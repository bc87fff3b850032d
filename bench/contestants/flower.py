"""A whole aggregation by one of Flower's strategies, or by ours of the same name."""

import logging
import time
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as theirs
from flwr.supercore.task_identity import TaskIdentity

import optstate
import optstate.flower
from bench.models import Model
from bench.workload import Floats

_LAYERS = 20
_DISTINCT_REPLIES = 10  # More would only fill the memory: ten are already far larger than the cache.
_OPTIONS: dict[str, dict[str, Any]] = {"FedAvgM": {"server_momentum": 0.9}, "FedAdam": {}}


class _Nodes:
    def __init__(self, count: int) -> None:
        self._count = count

    def get_node_ids(self) -> range:
        return range(2, 2 + self._count)


def aggregate(kind: str, model: Model, nodes: int, rounds: int, address: str | None) -> tuple[list[float], Floats]:
    """Returns the time of each `aggregate_train`, and the first layer after them. With an address it is ours."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    random = np.random.default_rng(0)
    arrays, *trained = (
        ArrayRecord({str(i): Array(random.random(model.size // _LAYERS, np.float32)) for i in range(_LAYERS)})
        for _ in range(1 + min(nodes, _DISTINCT_REPLIES))
    )
    with ExitStack() as stack:
        storage = {"client": stack.enter_context(optstate.connect(address)), "session": "fed"} if address else {}
        strategy = getattr(optstate.flower if address else theirs, kind)(**_OPTIONS[kind], **storage)
        seconds = []
        for number in range(1, rounds + 1):
            sent = strategy.configure_train(number, arrays, ConfigRecord(), cast(Grid, _Nodes(nodes)))
            replies = [_reply(message, trained[i % len(trained)], 1 + i) for i, message in enumerate(sent)]
            start = time.perf_counter()
            arrays, _ = strategy.aggregate_train(number, replies)
            seconds.append(time.perf_counter() - start)
    return seconds, arrays["0"].numpy()


def _reply(message: Message, arrays: ArrayRecord, weight: int) -> Message:
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": weight})}), reply_to=message)
