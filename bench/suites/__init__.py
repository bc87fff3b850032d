"""The suites, in the order in which they run. Each yields its rows as it measures them."""

from collections.abc import Callable, Iterator

from bench.arena import Arena
from bench.rows import Row
from bench.suites import federation, operations, rounds, saves, scale, steps

SUITES: dict[str, Callable[[Arena], Iterator[Row]]] = {
    "saves": saves.saves,
    "saves-large": saves.large_saves,
    "saves-ranks": saves.rank_saves,
    "saves-jax": saves.jax_saves,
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
    "flower": federation.flower,
    "operations": operations.operations,
    "memory": scale.memory,
    "scale": scale.scale,
}
