"""The suites, in the order in which they run. Each yields its rows as it measures them."""

from collections.abc import Callable, Iterator

from bench.arena import Arena
from bench.models import BLOCKS_1M, BLOCKS_23M, BLOCKS_250M
from bench.rows import Row
from bench.suites import federation, operations, quality, rounds, saves, scale, sites, steps

SUITES: dict[str, Callable[[Arena], Iterator[Row]]] = {
    "saves-1m": saves.beside_pytorch(BLOCKS_1M),
    "saves-23m": saves.beside_pytorch(BLOCKS_23M),
    "saves-250m": saves.beside_pytorch(BLOCKS_250M, peers=slice(2)),
    "saves-250m-rest": saves.beside_pytorch(BLOCKS_250M, peers=slice(2, None)),
    "ranks-1m": saves.beside_pytorch(BLOCKS_1M, ranks=2),
    "ranks-23m": saves.beside_pytorch(BLOCKS_23M, ranks=2),
    "shards-2": saves.sharded(2),
    "shards-4": saves.sharded(4),
    "saves-jax": saves.jax_saves,
    "saves-jax-250m": saves.large_jax_saves,
    "pacing": saves.pacing,
    "resume": saves.resume,
    "steps": steps.steps,
    "baselines": steps.baselines,
    "unsaved": steps.unsaved,
    "link": steps.link,
    "adamw": steps.adamw,
    "models": steps.real_models,
    "tensors": steps.many_tensors,
    "in-process": steps.in_process,
    "rounds": rounds.rounds,
    "workers": rounds.within_the_budget,
    "sites": sites.sites,
    "quality": quality.quality,
    "flower": federation.flower,
    "operations": operations.operations,
    "memory": scale.memory,
    "scale": scale.scale,
}
