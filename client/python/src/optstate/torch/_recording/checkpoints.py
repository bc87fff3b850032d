"""Names for the ends of iterations, which a script may ask for before the iteration has ended."""

from datetime import UTC, datetime

from optstate._records import Checkpoint
from optstate.errors import CheckpointExists
from optstate.torch._store import Store


class Checkpoints:
    """It works on the first rank only. A record lists the names that await it, so that a kill cannot lose them."""

    def __init__(self, store: Store) -> None:
        self.deferred: dict[str, bool] = {}
        """Whether each replaces another."""
        self.resumed_at: int | None = None
        self._store = store

    def made_before(self, name: str, *, replace: bool, is_rerun: bool) -> Checkpoint | None:
        """Returns the checkpoint if the last run has made it from this same line, and refuses a name that is taken."""
        if replace and not is_rerun:
            return None
        for existing in self._store.checkpoints():
            if existing.name == name:
                if is_rerun or existing.step == self.resumed_at:
                    return existing
                raise CheckpointExists(f"checkpoint {name!r} exists, at step {existing.step}; pass replace=True")
        return None

    def defer(self, name: str, step: int, *, replace: bool) -> Checkpoint:
        self.deferred[name] = replace
        return Checkpoint(name, step, datetime.now(UTC), automatic=False)

    def make_deferred(self) -> None:
        names, self.deferred = self.deferred, {}
        for name, replace in names.items():
            self._store.checkpoint(name, replace)

    def make_lost(self, names: dict[str, bool]) -> None:
        """Makes those of the resumed record's names that a kill kept from being made."""
        steps = {existing.name: existing.step for existing in self._store.checkpoints()} if names else {}
        for name, replace in names.items():
            if name not in steps or (replace and steps[name] < (self.resumed_at or 0)):
                self._store.checkpoint(name, replace)
