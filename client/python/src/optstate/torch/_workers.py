"""Keeps the processes of data loaders alive through a signal that the loop is holding back.

PyTorch raises an error in the main process, wherever that is, as soon as any loader's worker dies. That includes the
loaders for evaluation, which a Run never sees, so the start of every loader's workers is wrapped.
"""

import sys
from functools import wraps
from typing import Any

from torch.utils.data import DataLoader

from optstate._saves.signals import starting_workers


def shield_workers() -> None:
    _wrap(DataLoader)
    if stateful := sys.modules.get("torchdata.stateful_dataloader"):
        _wrap(stateful.StatefulDataLoader)


def _wrap(kind: Any) -> None:
    start = kind._get_iterator
    if getattr(start, "is_shielding", False):
        return

    @wraps(start)
    def shielding(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        own = loader.worker_init_fn
        with starting_workers(own) as loader.worker_init_fn:
            try:
                return start(loader)
            finally:
                loader.worker_init_fn = own

    shielding.is_shielding = True  # type: ignore[attr-defined]
    kind._get_iterator = shielding
