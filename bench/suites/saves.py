"""Saves: the script steps with its own optimizer, and its state is copied and written while it goes on."""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench.arena import Arena
from bench.contestants import runs, savers
from bench.models import BLOCKS_1M, BLOCKS_23M, BLOCKS_250M, Model
from bench.processes import FORKS, SAME_HOST, fresh_server, isolated, scratch
from bench.rows import Figure, Row
from bench.saving import Cost, Trial, torch_trial

_LOST_TARGET, _DURABLE_TARGET, _JAX_TARGET, _SHARDED_TARGET = 2.5, 1.5, 2.0, 2.0
_SERVER_BYTES = 256 << 20
_CLIENT_SLACK_BYTES = 32 << 20
_TINY = Model("10k", ((100, 100),), 0, 0, 0)


def _on_ranks(model: Model, ranks: int, make: Callable[..., savers.Saver], place: str, sharded: bool) -> Cost:
    with scratch() as meeting, ProcessPoolExecutor(ranks, FORKS) as processes:
        trials = [Trial(model, ranks, rank, str(meeting / "ranks"), sharded) for rank in range(ranks)]
        costs = [processes.submit(torch_trial, trial, make, place) for trial in trials]
        return [cost.result() for cost in costs][0]  # noqa: RUF015  Any rank's failure counts.


def _rows(case: str, ours: Cost, peers: dict[str, Cost], targets: Sequence[float | None]) -> Iterator[Row]:
    """Compares with every peer, and sets the target against the best."""
    for index, figure in enumerate(("lost per save", "durable after")):
        for place, label in enumerate(sorted(peers, key=lambda label: peers[label][index])):
            target = None if place else targets[index]
            yield Row(f"{case}, {figure}", Figure("`Run`", ours[index]), Figure(label, peers[label][index]), target)


def _beside_pytorch(
    arena: Arena, size: Model, ranks: int, labels: Sequence[str], sharded: bool = False
) -> Iterator[Row]:
    for model in arena.models(size):
        with fresh_server(SAME_HOST) as server:
            ours = _on_ranks(model, ranks, savers.Ours, server.address, sharded)
        peers = {}
        for label in labels:
            with scratch() as directory:
                peers[label] = _on_ranks(model, ranks, savers.PEERS[label], str(directory), sharded)
        case = model.name + (f" on {ranks} ranks" if ranks > 1 else "")
        yield from _rows(case, ours, peers, (_SHARDED_TARGET, None) if sharded else (_LOST_TARGET, _DURABLE_TARGET))


def beside_pytorch(model: Model, ranks: int = 1, peers: slice = slice(None)) -> Callable[[Arena], Iterator[Row]]:
    """Returns a suite. Each size has its own, so that none takes much more than a minute."""

    def suite(arena: Arena) -> Iterator[Row]:
        return _beside_pytorch(arena, model, ranks, list(savers.PEERS)[peers])

    suite.__doc__ = f"Saves at {model.name} beside PyTorch's" + (f", on {ranks} ranks" if ranks > 1 else "")
    return suite


def sharded(ranks: int) -> Callable[[Arena], Iterator[Row]]:
    def suite(arena: Arena) -> Iterator[Row]:
        labels = [label for label in savers.PEERS if "async_save" in label]
        return _beside_pytorch(arena, BLOCKS_23M, ranks, labels, sharded=True)

    suite.__doc__ = f"Saves of FSDP2's shards on {ranks} ranks, beside async_save"
    return suite


def _jax_trial(*arguments: Any) -> Cost:
    from bench.contestants import jax_savers  # JAX's threads do not survive a fork.

    return jax_savers.trial(*arguments)


def jax_saves(arena: Arena) -> Iterator[Row]:
    """Saves of a pytree, beside Orbax's"""
    return _beside_orbax(arena, BLOCKS_1M, BLOCKS_23M)


def large_jax_saves(arena: Arena) -> Iterator[Row]:
    """The same at 250M"""
    return _beside_orbax(arena, BLOCKS_250M)


def _beside_orbax(arena: Arena, *models: Model) -> Iterator[Row]:
    for model in arena.models(*models):
        with fresh_server(SAME_HOST) as server:
            ours = isolated(_jax_trial, model, True, server.address)
        with scratch() as directory:
            peer = isolated(_jax_trial, model, False, str(directory))
        yield from _rows(model.name, ours, {"Orbax, asynchronous": peer}, (_JAX_TARGET, None))


def pacing(arena: Arena) -> Iterator[Row]:
    """A loop under Run's default pacing, beside the same loop without it"""
    for model, seconds in ((_TINY, 4.0), (BLOCKS_23M, 14.0)):
        for sized in arena.models(model):
            with fresh_server(SAME_HOST) as server:
                paced, plain = isolated(runs.paced, sized, 0.3 if arena.quick else seconds, server.address)
            case = f"an iteration at {model.name}"
            yield Row(case, Figure("under `Run`", paced), Figure("without", plain), 1.03, bound=True)


def resume(arena: Arena) -> Iterator[Row]:
    """Resume, frozen weights and memory under Run"""
    for model in arena.models(BLOCKS_1M, BLOCKS_23M):
        yield from _resume(arena, model)
    for model in arena.models(BLOCKS_23M):
        with fresh_server(SAME_HOST) as server:
            written, trained = isolated(runs.adapters, model, 4, server)
        ours, limit = Figure("written per save", written, "bytes"), Figure("the trained state", trained, "bytes")
        yield Row(f"LoRA on a frozen {model.name}", ours, limit, 2, bound=True)
    for model in arena.models(BLOCKS_250M):
        with fresh_server(SAME_HOST) as server:
            added, state = isolated(runs.added_memory, model, server.address)
            peak = Figure("the server's peak", server.peak_memory(), "bytes")
        case = f"memory at {model.name}"
        yield Row(case, peak, Figure("the limit", _SERVER_BYTES, "bytes"), 1, bound=True)
        one_copy = Figure("the state + 32 MiB", state + _CLIENT_SLACK_BYTES, "bytes")
        yield Row(case, Figure("added to the client", added, "bytes"), one_copy, 1, bound=True)


def _resume(arena: Arena, model: Model) -> Iterator[Row]:
    with fresh_server(SAME_HOST) as server, scratch() as directory:
        file = directory / "state.pt"
        expected = isolated(runs.train_and_save, model, server.address, file)

        def timed(label: str, address: str | None, cached: bool, mapped: bool = False) -> Figure:
            times = []
            for _ in range(arena.count(3)):
                for path in [file] if address is None else server.data.rglob("*"):
                    _set_cached(path, cached)
                seconds, total = isolated(runs.resume, model, address, file, mapped)
                if total != expected:
                    raise AssertionError(f"{label} resumed with other weights")
                times.append(seconds)
            return Figure(label, statistics.median(times))

        for cached in (False, True):
            ours = timed("`Run`", server.address, cached)
            peers = timed("`torch.load`", None, cached), timed("`torch.load`, mapped", None, cached, mapped=True)
            case = f"resume at {model.name}, " + ("files in memory" if cached else "files on disk")
            yield Row(case, ours, min(peers, key=lambda figure: figure.value), 1)


def _set_cached(path: Path, cached: bool) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if cached:
                while file.read(1 << 20):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
