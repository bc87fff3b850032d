"""What quantizing and streaming cost a small language model."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import optstate.torch
from bench.arena import Arena
from bench.processes import SAME_HOST, fresh_server
from bench.rows import Figure, Row

_WORKERS, _EVERY, _ROUNDS, _BATCH, _CONTEXT, _PAGE = 4, 40, 30, 64, 12, 1000
_SETTINGS: dict[str, dict[str, Any]] = {
    "int8": {"wire": "int8"},
    "int4": {"wire": "int4"},
    "int4, 4 fragments, overlap 9": {"wire": "int4", "fragments": 4, "overlap": 9},
}


def quality(arena: Arena) -> Iterator[Row]:
    """A language model's held-out loss under each of DiLoCo's settings"""
    torch.set_num_threads(1)
    training, held_out = _windows()

    def losses(options: dict[str, Any]) -> list[float]:
        models = (_train(training, seed, arena.count(_ROUNDS), options) for seed in range(3))
        return [_loss(model, held_out).item() for model in models]

    plain = losses({})
    for name, options in _SETTINGS.items():
        found = losses(options)
        changes = ", ".join(f"{own / base - 1:+.1%}" for own, base in zip(found, plain, strict=True))
        ours, baseline = Figure(name, mean(found), "nats"), Figure("float32", mean(plain), "nats")
        yield Row(f"By seed: {changes}", ours, baseline, 1.01, bound=True)


def _windows() -> tuple[Tensor, Tensor]:
    """Returns runs of characters from Python's language reference, with every tenth page held out."""
    text = " ".join(" ".join(sorted(set(topics.values()))).split()).encode("ascii", "ignore")
    pages = torch.tensor(list(text[: len(text) // _PAGE * _PAGE])).view(-1, _PAGE)
    windows, held_out = pages.unfold(1, _CONTEXT + 1, 1), torch.arange(len(pages)) % 10 == 0
    return windows[~held_out].flatten(0, 1), windows[held_out].flatten(0, 1)


def _model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    hidden = [layer for size in (12 * _CONTEXT, 128, 128) for layer in (nn.Linear(size, 128), nn.GELU())]
    return nn.Sequential(nn.Embedding(128, 12), nn.Flatten(), *hidden, nn.Linear(128, 128))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def _train(windows: Tensor, seed: int, rounds: int, options: dict[str, Any]) -> nn.Module:
    """Returns the model that the workers share in the end."""

    def work(index: int, model: nn.Module) -> nn.Module:
        shard, order = windows.chunk(_WORKERS)[index], torch.Generator().manual_seed(_WORKERS * seed + index)
        inner = torch.optim.AdamW(model.parameters(), fused=True)
        joined: dict[str, Any] = {"session": "lm", "worker": index, "workers": _WORKERS, "every": _EVERY, **options}
        with optstate.torch.DiLoCo(model, inner, client=client, **joined) as optimizer:
            for step in range(rounds * _EVERY):
                inner.param_groups[0]["lr"] = 0.003 * (1 - step / (rounds * _EVERY))
                optimizer.zero_grad()
                _loss(model, shard[torch.randint(len(shard), (_BATCH,), generator=order)]).backward()
                optimizer.step()
            optimizer.reload()
        return model

    with (
        fresh_server(SAME_HOST) as server,
        optstate.connect(server.address) as client,
        ThreadPoolExecutor(_WORKERS) as workers,
    ):
        first, *_ = workers.map(work, range(_WORKERS), [_model(seed) for _ in range(_WORKERS)])
    return first
