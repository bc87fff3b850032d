"""What it takes to replay a data loader, and to know that the replay was true."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from optstate._arrays import as_bytes
from optstate.errors import Unsupported
from optstate.torch._tensors import to_array

_SAMPLED_ELEMENTS = 256


def check_replayable(loader: Iterable[Any]) -> None:
    if isinstance(loader, Iterator):
        raise Unsupported(
            f"a {type(loader).__name__} object cannot be started again on resume; "
            "give batches() the loader itself, and wrap what it returns"
        )
    if getattr(loader, "persistent_workers", False):
        raise Unsupported(
            "a loader with persistent_workers=True cannot be resumed: its workers keep their random state"
        )
    if getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True):
        raise Unsupported("a loader with in_order=False cannot be resumed: the order of its batches is not fixed")


def generators_of(loader: Iterable[Any]) -> dict[str, torch.Generator]:
    """Returns the generators that a DataLoader and its samplers were given."""
    sampler = getattr(loader, "sampler", None)
    batch_sampler = getattr(loader, "batch_sampler", None)
    batch_sampler = sampler if batch_sampler is None else batch_sampler
    owners = {"loader": loader, "sampler": sampler, "batch sampler": getattr(batch_sampler, "sampler", None)}
    found = {f"{name} generator": getattr(owner, "generator", None) for name, owner in owners.items()}
    return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}


def fingerprint(batch: Any, running: int = 0) -> int:
    """Returns a checksum of a sample of a batch's values."""
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and not batch.is_nested:
        return zlib.crc32(as_bytes(to_array(_sample(batch))).data, running)
    if isinstance(batch, np.ndarray | np.generic) and not batch.dtype.hasobject:
        return zlib.crc32(_sample(batch).tobytes(), running)
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(repr(batch).encode(), running)
    if isinstance(batch, Mapping):
        batch = [batch[key] for key in sorted(batch, key=str)]
    elif not isinstance(batch, list | tuple):
        batch = [
            value for value in getattr(batch, "__dict__", {}).values() if isinstance(value, torch.Tensor | np.ndarray)
        ]
    for part in batch:
        running = fingerprint(part, running)
    return running


def _sample(values: Any) -> Any:
    flat = values.reshape(-1)
    return flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]  # An odd stride, which does not keep to one column.
