"""What a `commit()` after `break` means for the next run.

A script that stopped for the time should go on, and one that stopped early for its patience should stay stopped.
The loop cannot tell which it was, but the script can. So if the numbers in its attached objects changed just before
the break, in a way that they do not in every iteration, the next run has it take that decision again.
"""

from typing import Any

from optstate.torch._recording.objects import Tally
from optstate.torch._recording.script import Script


class Decisions:
    def __init__(self, script: Script) -> None:
        self.before: Tally = {}
        """The tally when the current iteration began, or the opening or closing lines of an epoch."""
        self.irregular: set[Any] = set()
        self._script = script

    def begin(self) -> None:
        self.before = self._script.tally()

    def end_iteration(self) -> None:
        before, self.before = self.before, self._script.tally()
        self.irregular.update([key for key, value in self.before.items() if before.get(key) == value])

    def changed(self, *, in_iteration: bool) -> bool:
        changed = {key for key, value in self._script.tally().items() if repr(self.before.get(key)) != repr(value)}
        return bool(changed & self.irregular if in_iteration else changed)
