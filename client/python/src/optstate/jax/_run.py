"""Saves any pytree as a loop goes on, and resumes it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, Self

import jax
import numpy as np

from optstate import _extra
from optstate._client import Client
from optstate._saves.companion import Companion
from optstate._saves.saver import Alone, Policy, Saver, announce
from optstate._saves.streams import Stored
from optstate._session import Session
from optstate.errors import Error, InvalidArgument, ResumeMismatch
from optstate.jax import _leaves
from optstate.jax._tree import flatten

_KEEP: Any = object()
_COMPANION = "optstate.companion/"
_ABSENT = "absent"


class Run:
    """Keeps a pytree, such as parameters, an optax state and a key, in a session without a rule.

    Read it from `run.state`, which is the session's if the run resumes, and assign to that in each iteration.

    Args:
        config: Plain values that the state does not show, such as a learning rate. A resume with others is refused,
            as is one with other leaves, or other values given to `optax.inject_hyperparams`.
        override: Accept such differences. The script's new leaves win, and the rest is resumed.
        options: resume, overhead or every, keep_bytes, keep_snapshots, keep_every and keep_best.
    """

    def __init__(
        self,
        client: Client,
        session: str,
        state: Any,
        *,
        config: Mapping[str, Any] | None = None,
        override: bool = False,
        **options: Any,
    ) -> None:
        policy = Policy.take(options)
        for name in options:
            raise InvalidArgument(f"{name!r} is not an option of optstate.jax.Run; put what is to be kept in the state")
        self._state = state
        self._declared = _declare(flatten(state)[0], config or {})
        self._override = override
        self._metrics: dict[str, Any] = {}
        self._checkpoints: dict[str, bool] = {}
        self._is_whole = True  # The state is that of an iteration's end.
        self._is_saved = self._broke_out = False
        self._reloads = 0
        self._companion: Companion | None = None
        self._companions_state: dict[str, Any] = {}
        self._is_unread = False  # The companion has changed the state, and the script has not taken it since.
        self.step_count = 0
        self._saver = Saver(client, session, policy, Alone())
        try:
            self.resumed = self._restore()
        except BaseException:
            self._saver.close()
            raise
        if self.resumed:
            announce(session, self.step_count)

    @property
    def state(self) -> Any:
        self._is_unread = False
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        if self._is_unread:
            raise InvalidArgument(
                "this state did not come from run.state, so it lacks the weights that DiLoCo has put there; "
                "read run.state anew in each iteration"
            )
        self._state, self._is_whole = state, False

    @property
    def durable_step(self) -> int:
        """The iterations that a crash would keep."""
        return self._saver.durable_step

    @property
    def session(self) -> Session:
        return self._saver.session()

    def steps(self, total: int) -> Iterator[int]:
        """Yields the step numbers below `total` that are not done, and commits after each."""
        with self._saver.looping():
            while self.step_count < total:
                step, reloads = self.step_count, self._reloads
                self._is_whole, self._broke_out = False, True
                yield step
                self._broke_out = False
                if (step, reloads) == (self.step_count, self._reloads):
                    self.commit()
            self.flush()

    def commit(self, state: Any = _KEEP) -> None:
        """Ends an iteration in a loop of one's own, or after `break`, and starts a save if one is due."""
        if state is not _KEEP:
            self.state = state
        self.step_count += 1
        self._is_whole, self._is_saved = True, False
        self._hand_over_metrics()
        if self._companion:
            self._companion.end_iteration()
        if self._saver.due(self.step_count):
            self._write()
        if self._checkpoints or (self._broke_out and not self._saver.is_looping):
            self.flush()
        self._broke_out = False

    def log(self, **numbers: Any) -> None:
        """Records numbers with the next commit."""
        self._metrics |= numbers
        self._saver.is_new_best(numbers)

    def checkpoint(self, name: str, *, replace: bool = False) -> None:
        """Keeps the state under a name. Inside an iteration, that is the state at its end."""
        self._checkpoints[name] = replace
        if self._is_whole:
            self.flush()

    def reload(self, *, step: int | None = None, checkpoint: str | None = None) -> None:
        """Returns to a saved step or a checkpoint, or with neither to the session's current state."""
        self._saver.writer.rewind(step, checkpoint)
        self._metrics, self._checkpoints = {}, {}
        if not self._restore():
            raise Error(f"session {self._saver.name!r} has no save there to go back to")
        self._reloads += 1
        self._resume_companion()

    def flush(self) -> None:
        """Saves if an iteration has just ended, and returns once all saves are durable."""
        if self._is_whole and (self._metrics or not self._is_saved):
            self._hand_over_metrics()
            self._write()
        self._saver.flush()
        while self._is_whole and self._checkpoints:
            self._saver.writer.checkpoint(*self._checkpoints.popitem())
        self._saver.rest()

    def close(self) -> None:
        if not self._saver.is_closed:
            with closing(self._saver):
                self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self._saver.close()

    def _accompany(self, companion: Companion) -> None:
        self._companion = companion
        self._resume_companion()

    def _resume_companion(self) -> None:
        if self._companion:
            state, self._companions_state = self._companions_state, {}
            self._companion.resume(state)

    def _save_now(self) -> Callable[[], object]:
        self._write()
        return self._saver.durable()

    def _change(self, state: Any) -> None:
        """Takes the state as the companion has changed it."""
        self._state, self._is_saved, self._is_unread = state, False, True

    def _hand_over_metrics(self) -> None:
        if self._metrics:
            self._saver.log(self.step_count, self._metrics)
            self._metrics = {}

    def _write(self) -> None:
        leaves = jax.block_until_ready(flatten(self._state)[0])
        began = time.monotonic()  # The wait for the device was the loop's own work.
        arrays, notes = _leaves.split(leaves)
        companions = self._companion.state() if self._companion else self._companions_state
        arrays |= {_COMPANION + name: array for name, array in companions.items()}
        extra = _extra.encode({"leaves": notes, "declared": self._declared}, "the state")
        self._saver.write(self.step_count, lambda staging: staging.write_arrays(arrays), extra, began)
        self._is_saved = True

    def _restore(self) -> bool:
        writer = self._saver.writer
        stored = writer.read()
        if not stored.specs and not stored.head.extra:
            return False
        record, changed = self._compare(stored)
        arrays = {spec.name: writer.staging.array(index) for index, spec in enumerate(stored.specs)}
        companions = (name for name in arrays if name.startswith(_COMPANION))
        self._companions_state = {name.removeprefix(_COMPANION): arrays[name].copy() for name in companions}
        leaves, structure = flatten(self._state)
        if not self._override and (stray := leaves.keys() ^ record["leaves"].keys()):
            raise ResumeMismatch(
                f"the state that session {self._saver.name!r} saved and the script's differ in the leaf "
                f"{min(stray)!r}; keep the tree's structure the same in every iteration, or pass override=True"
            )
        for name in (leaves.keys() & record["leaves"].keys()) - changed:
            leaves[name] = _leaves.join(record["leaves"][name], arrays.get(name), leaves[name])
        self._state = jax.tree.unflatten(structure, leaves.values())
        self.step_count = stored.position.step
        self._is_whole, self._is_saved = True, not changed
        self._saver.start_from(self.step_count)
        return True

    def _compare(self, stored: Stored) -> tuple[dict[str, Any], set[str]]:
        """Returns the record of a save, and the names that the script declares otherwise than the one that made it."""
        name, record = self._saver.name, _extra.decode(stored.head.extra)
        if not isinstance(record, dict) or "leaves" not in record:
            raise ResumeMismatch(f"session {name!r} was not saved by optstate.jax.Run; choose another name")
        if any(group.ListFields() for group in stored.head.groups):
            raise ResumeMismatch(
                f"session {name!r} was forked with new hyperparameters, which a pytree has no place for; "
                "fork it without them, change them in the script, and pass override=True"
            )
        was, now = record["declared"], self._declared
        changed = {key for key in was.keys() | now.keys() if was.get(key) != now.get(key)}
        if changed and not self._override:
            listing = "; ".join(
                f"{key} was {was.get(key, _ABSENT)} and is {now.get(key, _ABSENT)}" for key in sorted(changed)[:5]
            )
            raise ResumeMismatch(
                f"the script differs from the one that saved session {name!r}: {listing}. "
                "Pass override=True to go on with the script's values, or choose another name"
            )
        return record, changed


def _declare(leaves: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    declared = {name: _leaves.describe(leaf) for name, leaf in leaves.items()}
    for name, leaf in leaves.items():
        if "hyperparams" in name.split("/") and np.ndim(leaf) == 0:
            declared[name] = str(np.asarray(leaf))
    plain = _extra.decode(_extra.encode(dict(config), "config"))
    return declared | {f"config[{key!r}]": repr(value) for key, value in plain.items()}
