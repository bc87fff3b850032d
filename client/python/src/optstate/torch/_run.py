"""A training loop with any optimizer, whose state is saved as it goes and resumed to the bit."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from optstate._client import Client
from optstate._records import Checkpoint
from optstate._saves.companion import Companion
from optstate._saves.saver import Policy, Saver, announce
from optstate._session import Session
from optstate.torch._loop import Loop
from optstate.torch._ranks import Ranks
from optstate.torch._recording.optimizers import innermost, parameters_of
from optstate.torch._saved_store import SavedStore
from optstate.torch._workers import shield_workers

T = TypeVar("T")


def _open(
    client: Client | None, session: str, policy: Policy, ranks: Ranks, objects: Mapping[str, Any]
) -> tuple[Saver, SavedStore]:
    tensors = (
        tensor
        for each in objects.values()
        if isinstance(each, nn.Module | Optimizer)
        for tensor in (each.parameters() if isinstance(each, nn.Module) else parameters_of(innermost(each)))
    )
    sharding = sys.modules.get("torch.distributed.tensor")  # A script without DTensors need not import it.
    if sharding and any(isinstance(tensor, sharding.DTensor) for tensor in tensors):
        from optstate.torch._sharded_store import open_sharded

        return open_sharded(client, session, policy, ranks, objects)
    saver = Saver(client, session, policy, ranks)
    return saver, SavedStore(saver)


class Run:
    """Keeps a script's models, optimizers, schedules, generators and place in the data in a session.

    Make it last before the loop. If the session exists, the script's objects are given its state, and the loops
    yield only what is not done. Under DistributedDataParallel or FSDP2 every rank makes the same calls, except `log`.

    Args:
        client: From `optstate.local` or `optstate.connect`. Ranks other than the first may pass None, unless the
            model is sharded.
        session: The session's name.
        resume: Go on from the session if it exists. With False, that is an error.
        override: Let a script that differs from the last one go on, with its new values.
        exclude: Patterns of tensors to leave out, such as "base.*". A resume compares their checksums.
        overhead: Save as often as fits in this share of the loop's time, and at least every ten minutes. 0.02
            unless `every` is given.
        every: Save every so many iterations instead.
        keep_bytes: The disk budget for earlier saves.
        keep_snapshots: How many saves to keep in any case.
        keep_every: Also keep a save for every so many iterations.
        keep_best: Also keep the best save by some logged numbers, such as {"val_loss": "min"}.
        distributed: The process group of the run's ranks. True is all of them, and False this one alone.
        objects: What to keep: modules, optimizers, schedulers, scalers, generators, dicts, and anything with
            `state_dict` and `load_state_dict`.
    """

    def __init__(
        self,
        client: Client | None,
        session: str,
        *,
        resume: bool = True,
        override: bool = False,
        exclude: Iterable[str] = (),
        overhead: float | None = None,
        every: int | None = None,
        keep_bytes: int | None = None,
        keep_snapshots: int | None = None,
        keep_every: int | None = None,
        keep_best: Mapping[str, str] | None = None,
        distributed: "bool | dist.ProcessGroup" = True,
        **objects: Any,
    ) -> None:
        policy = Policy(resume, overhead, every, keep_bytes, keep_snapshots, keep_every, keep_best)
        self._ranks = Ranks(distributed)
        modules = [each for each in objects.values() if isinstance(each, nn.Module)]
        self._ranks.locate(*(parameter.device for module in modules for parameter in module.parameters()))
        self._saver, self._store = _open(client, session, policy, self._ranks, objects)
        try:
            self._loop = Loop(self._store, self._ranks, override=override)
            self._store.follow(self._loop)
            self.attach(exclude=exclude, **objects)
        except BaseException:
            self._store.close()
            raise
        shield_workers()
        if self.resumed and self._ranks.rank == 0:
            announce(session, self._loop.iterations)

    @property
    def resumed(self) -> bool:
        """Whether the session had a save when this run was made."""
        return self._loop.resumed

    @property
    def step_count(self) -> int:
        """The iterations that are done."""
        self._asked()
        return self._loop.iterations

    @property
    def durable_step(self) -> int:
        """The iterations that a crash would keep."""
        return self._saver.durable_step

    @property
    def epoch(self) -> int:
        self._asked()
        return self._loop.epoch

    @property
    def batch(self) -> int:
        """The batches of this epoch that have been handed out."""
        return self._loop.batch

    @property
    def session(self) -> Session:
        """A new handle on the session, for `history`, `export` and `fork`. Only the first rank has one."""
        return self._saver.session()

    def attach(self, *, exclude: Iterable[str] = (), **objects: Any) -> None:
        """Keeps more objects, as the constructor's keywords do."""
        with self._store.attaching(objects):
            self._loop.attach(objects, exclude)

    def epochs(self, total: int) -> Iterator[int]:
        """Yields the epochs of `range(total)` that are not done."""
        return self._guarded(self._loop.epochs(total))

    def batches(self, loader: Iterable[T], *, verify: bool = True) -> Iterator[T]:
        """Yields the batches of one epoch that are not done."""
        return self._guarded(self._loop.batches(loader, verify=verify))

    def steps(self, total: int) -> Iterator[int]:
        """Yields the numbers of `range(total)` that are not done."""
        return self._guarded(self._loop.steps(total))

    def cycle(self, loader: Iterable[T], steps: int, *, verify: bool = True) -> Iterator[T]:
        """Yields batches, over as many passes as it takes, until so many iterations are done."""
        return self._guarded(self._loop.cycle(loader, steps, verify=verify))

    def commit(self) -> None:
        """Ends an iteration in a loop of one's own, and starts a save if one is due. After `break`, it saves."""
        self._saver.check_open()
        self._loop.commit()

    def log(self, **numbers: float | Tensor) -> None:
        """Records numbers with the next commit."""
        self._loop.log(**numbers)
        self._store.hold_for(numbers, self._saver.is_new_best({name: self._loop.metrics[name] for name in numbers}))

    def checkpoint(self, name: str, *, replace: bool = False) -> Checkpoint:
        """Saves, and keeps that state under a name. Inside an iteration, it is the state at the iteration's end."""
        self._saver.check_open()
        return self._loop.checkpoint(name, replace)

    def reload(self, *, step: int | None = None, checkpoint: str | None = None) -> None:
        """Returns the session and the script to a saved step or a checkpoint, or with neither to the last save."""
        self._saver.check_open()
        self._loop.reload(step, checkpoint)
        self._saver.start_from(self._loop.iterations)

    def flush(self) -> None:
        """Saves if an iteration has just ended, and returns once all saves are durable."""
        self._saver.check_open()
        self._loop.finish_checkpoints()
        self._loop.save(again=bool(self._ranks.highest([len(self._loop.metrics)])[0]))
        self._saver.rest()

    def close(self) -> None:
        """Flushes, and frees the copy of the state."""
        if not self._saver.is_closed:
            with closing(self._store):
                self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        else:  # The state may be that of half an iteration, and other ranks may not be here.
            self._store.close()

    def __repr__(self) -> str:
        return f"<optstate.torch.Run {self._saver.name!r}: step {self._loop.iterations}, {self.durable_step} durable>"

    def _accompany(self, companion: Companion) -> None:
        self._loop.accompany(companion)

    def _save_now(self) -> Callable[[], object]:
        return self._loop.record_now()

    def _keep(self, **objects: Any) -> None:
        """Attaches those that the script has not attached itself."""
        if missing := {name: target for name, target in objects.items() if not self._loop.is_attached(target)}:
            self.attach(**missing)

    def _asked(self) -> None:
        self._loop.asked()
        self._saver.expect_loop()

    def _guarded(self, loop: Iterator[T]) -> Iterator[T]:
        with self._saver.looping():
            yield from loop
