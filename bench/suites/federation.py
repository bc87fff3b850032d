"""Our Flower strategies, which also store each round, beside Flower's own."""

from collections.abc import Iterator
from itertools import product
from statistics import median

import numpy as np

from bench.arena import Arena
from bench.models import M1, M25
from bench.processes import SAME_HOST, fresh_server, isolated
from bench.rows import Figure, Row

_WARMUP_ROUNDS = 2


def flower(arena: Arena) -> Iterator[Row]:
    """A whole aggregation of a Flower strategy"""
    from bench.contestants.flower import aggregate

    for model, nodes, kind in product(arena.models(M1, M25), (10, 100), ("FedAvgM", "FedAdam")):
        job = kind, model, arena.count(nodes), _WARMUP_ROUNDS + arena.count(15 if model.name == "1M" else 3)
        with fresh_server(SAME_HOST) as server:
            ours, result = isolated(aggregate, *job, server.address)
        theirs, expected = isolated(aggregate, *job, None)
        np.testing.assert_allclose(result, expected, atol=1e-3)
        yield Row(
            f"{kind} at {model.name}, {nodes} nodes",
            Figure("optstate.flower", median(ours[_WARMUP_ROUNDS:])),
            Figure("Flower", median(theirs[_WARMUP_ROUNDS:])),
            2,
        )
