"""An optimizer's hyperparameters: what the script declares, what they are now, and the changes that the user means.

Three things can differ from a record, and each is told apart from the run's own doing in its own way:

- Declarations are the values that the optimizer and its schedulers were made with. They are compared with those of
  the last script, and never with the current values.
- A fork's changes come with the record.
- An edit is an assignment to a group before the loop, or after `reload`. One that the last script made too has been
  counted already.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from optstate._state import Hyperparameters
from optstate.torch._recording.keeper import Stored, Terms
from optstate.torch._recording.schedules import RATE_KEYS, KeptSchedule, plain_value

Group = dict[str, Any]
Key = tuple[int, str]
"""A group's index, and one of its keys."""

NOT_SETTINGS = ("params", "param_names")
_NOT_DECLARED = (*NOT_SETTINGS, "foreach", "fused", "capturable", "differentiable")
_CYCLED = ("momentum", "betas", "base_momentum", "max_momentum")
_SCHEDULED = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")


class _Shown(NamedTuple):
    """A value that was put before the script, such that any assignment to it can be seen."""

    value: Any
    plain: Any
    current: Any
    """What the run is really at."""


def declare(groups: Sequence[Group]) -> list[Group]:
    return [{k: plain_value(v) for k, v in group.items() if k not in _NOT_DECLARED} for group in groups]


def differences(last: Sequence[Group], declared: Sequence[Group]) -> dict[Key, tuple[Any, Any]]:
    """Returns the old and the new value of each declaration that differs."""
    return {
        (index, key): (old[key], value)
        for index, (old, new) in enumerate(zip(last, declared, strict=False))
        for key, value in new.items()
        if key in old and old[key] != value
    }


def assign(group: Group, key: str, value: Any) -> None:
    """Sets a hyperparameter. A tensor is filled, since the script may hold it too."""
    old = group.get(key)
    if isinstance(old, Tensor) and isinstance(value, int | float | Tensor):
        old.detach().copy_(value) if isinstance(value, Tensor) else old.detach().fill_(value)
    elif isinstance(old, tuple) and isinstance(value, tuple) and len(old) == len(value):
        parts = dict(enumerate(old))
        for index, part in enumerate(value):
            assign(parts, index, part)  # type: ignore[arg-type]
        group[key] = tuple(parts.values())
    else:
        group[key] = value


class Settings:
    def __init__(self, name: str, groups: Callable[[], list[Group]], declared: list[Group], defaults: Group) -> None:
        """`defaults` are given for an optimizer whose groups the script may have edited before they were first seen."""
        self._name, self._groups, self._declared, self._defaults = name, groups, declared, defaults
        self.schedules: list[KeptSchedule] = []
        self._fresh: list[Group] = []
        """The groups as the schedulers' constructors left them."""
        self._scheduled: list[Group] = []
        """What of that is a declaration."""
        self._bases: dict[int, float] = {}
        """The base rates that a fork or an edit has put in place of the declared ones."""
        self._last_bases: dict[int, float] = {}
        self._new: dict[Key, Any] = {}
        """What an override or a fork changes."""
        self._rescheduled = False
        self._edits: dict[Key, dict[str, Any]] = {}
        self._last_edits: dict[Key, dict[str, Any]] = {}
        self._unapplied: dict[Key, Any] = {}
        self._shown: dict[Key, _Shown] = {}
        self.has_begun = False
        """The loop has, so all of this script's edits are known."""
        self._is_restored = False
        self._resumed_at: int | None = None

    def declare_group(self) -> None:
        self._declared += declare(self._groups()[len(self._declared) :])

    def add_schedule(self, schedule: KeptSchedule) -> None:
        self.schedules = [*self._live_schedules(), schedule]
        self._fresh = declare(self._groups())
        for index, rate in enumerate(map(plain_value, getattr(schedule.target, "_last_lr", ())[: len(self._fresh)])):
            if self._defaults and not schedule.late and not self._is_restored and rate != self._fresh[index]["lr"]:
                self._take_as_edit(index, "lr", rate)
            self._fresh[index]["lr"] = rate
        self._scheduled = []
        if not self._is_restored and not schedule.late:  # Otherwise they show how far the run had got.
            self._scheduled = [
                {"base rate": _base_of(group)} | {key: group[key] for key in _SCHEDULED if key in group}
                for group in self._fresh
            ]

    def capture(self) -> Stored:
        edits = self._edits if self.has_begun else self._last_edits | self._edits
        return {"declared": self._declared, "scheduled": self._scheduled, "bases": self._bases, "edits": edits}

    def compare(self, stored: Stored, terms: Terms, forked: Sequence[Hyperparameters], iterations: int) -> bool:
        """Works out what is to change when the record is restored. Returns whether anything is."""
        self._last_edits = stored.get("edits", {})
        self._last_bases = dict(stored.get("bases", {}))
        self._bases = dict(self._last_bases)
        self._rescheduled, self._resumed_at = False, iterations
        every = [*forked, *list(forked[-1:]) * (len(stored["groups"]) - len(forked))] if "groups" in stored else []
        self._new = {(index, key): value for index, changes in enumerate(every) for key, value in changes.items()}
        scheduled = differences(stored.get("scheduled", ()), self._scheduled)
        for (index, key), (old, _) in differences(stored.get("declared", ()), self._declared).items():
            is_scheduled = index < len(self._fresh) and key in _scheduled_keys(self._fresh[index])
            if not is_scheduled and self._defaults.get(key, ...) == old:
                self._take_as_edit(index, key, old)
        declared = differences(stored.get("declared", ()), self._declared)
        for (index, key), (old, new) in (scheduled | declared).items():
            if key == "lr" and (index, "base rate") in scheduled:
                continue
            is_rate = key in ("lr", "base rate") or (key == "initial_lr" and (index, "base rate") in scheduled)
            forked_value = (
                self._new.get((index, "lr"), self._bases.get(index)) if is_rate else self._new.get((index, key))
            )
            if new == forked_value and new is not None:
                continue  # The script has caught up with a fork.
            terms.differs(f"{self._label(index, key)} was {old!r}, not {new!r}")
            if key == "base rate" or (key == "lr" and not (self._scheduled and stored.get("scheduled"))):
                self._new[index, "lr"] = new
                self._last_bases.setdefault(index, old)
            elif key in _SCHEDULED:
                self._rescheduled |= (index, "base rate") not in scheduled or key not in RATE_KEYS
            elif key != "lr":
                self._new[index, key] = new
        return bool(declared or scheduled or self._new)

    def restore(self, stored_groups: Sequence[Group]) -> None:
        """Puts back the current values, and makes the changes. The schedulers have been restored."""
        groups, self._bases = self._groups(), dict(self._last_bases)
        for group, stored in zip(groups, stored_groups, strict=False):
            for key, value in stored.items():
                assign(group, key, value)
        if not all(schedule.is_restored for schedule in self._live_schedules()):  # A new scheduler's start stands.
            for group, fresh in zip(groups, self._fresh, strict=False):
                for key in _scheduled_keys(fresh):
                    assign(group, key, fresh[key])
        self._change(groups)
        for (index, key), value in self._unapplied.items():
            self._apply_edit(index, key, value)
        self._is_restored, self._shown = True, {}

    def show(self, *, as_before: bool = False, at: int | None = None) -> None:
        """Starts to watch for edits. With `as_before`, a value that the last script edited is as that script found
        it, so that the same line comes to the same result. With `at`, only if the edit was at that iteration."""
        self._shown = {}
        for index, group in enumerate(self._groups()):
            for key, value in group.items():
                if key in _NOT_DECLARED or (current := plain_value(value)) is None:
                    continue
                last = self._last_edits.get((index, key))
                if as_before and last and at in (None, last["at"]) and self._is_restored:
                    assign(group, key, last["from"])
                group[key] = _distinct(group[key])
                self._shown[index, key] = _Shown(group[key], plain_value(group[key]), current)

    def collect_edits(self, iterations: int, *, always: bool = False) -> bool:
        """Takes in the assignments since `show`. Returns whether one takes effect that no record holds yet."""
        edits = self.stop_showing()
        groups, found = self._groups(), False
        for (index, key), shown in edits.items():
            value, last = plain_value(groups[index][key]), self._last_edits.get((index, key))
            counted = last is not None and last["to"] == value and not always
            self._edits[index, key] = last if last and counted else {"from": shown.plain, "to": value, "at": iterations}
            if self._resumed_at is None:
                continue
            if self._is_restored:
                assign(groups[index], key, shown.current)
            if not counted:
                found = True
                self._unapplied[index, key] = value
                if self._is_restored:
                    self._apply_edit(index, key, value)
        return found

    def stop_showing(self) -> dict[Key, _Shown]:
        """Gives the values that were not assigned to their current ones, and returns the others."""
        groups, assigned = self._groups(), {}
        for (index, key), shown in self._shown.items():
            if index >= len(groups) or key not in groups[index]:
                continue
            if not _is_untouched(groups[index][key], shown):
                if not self._was_scheduled(index, key):
                    assigned[index, key] = shown
            elif shown.plain != shown.current:
                assign(groups[index], key, shown.current)
        self._shown = {}
        return assigned

    def forget_changes(self) -> None:
        """A record holds them now."""
        self._new, self._unapplied, self._rescheduled = {}, {}, False
        for schedule in self.schedules:
            schedule.changed = []

    def _take_as_edit(self, index: int, key: str, declared: Any) -> None:
        """Has the next `collect_edits` find an assignment that came before the groups were first seen."""
        if index < len(self._declared):
            self._shown[index, key] = _Shown(None, declared, declared)
            self._declared[index][key] = declared

    def _was_scheduled(self, index: int, key: str) -> bool:
        """Reports whether a scheduler made an assignment, and not the script."""
        group = self._groups()[index]
        if key in _SCHEDULED or (key in _CYCLED and "base_momentum" in group):
            return True
        if key != "lr":
            return False
        for schedule in self._live_schedules():
            rates = getattr(schedule.target, "_last_lr", None)
            if rates is None:
                return not self._is_restored
            for rate in rates[index : index + 1]:
                if rate is group["lr"] or (isinstance(rate, Tensor) and rate == group["lr"]):
                    return True
        return False

    def _live_schedules(self) -> list[KeptSchedule]:
        return [schedule for schedule in self.schedules if schedule.target is not None]

    def _label(self, index: int, key: str) -> str:
        owner = self._name + (f"group {index}'s " if len(self._declared) > 1 else "")
        return owner + ("lr" if key == "base rate" else key)

    def _declared_base(self, index: int) -> float:
        groups = self._fresh or self._declared
        return _base_of(groups[index] if index < len(groups) else self._groups()[index])

    def _base(self, index: int) -> float:
        """Returns the base rate that the restored group runs on."""
        group = self._groups()[index]
        if "initial_lr" in group:
            return _base_of(group)
        return self._bases.get(index, self._declared_base(index))

    def _change(self, groups: list[Group]) -> None:
        schedules = [schedule for schedule in self._live_schedules() if schedule.is_restored]
        rates = {index: value for (index, key), value in self._new.items() if key == "lr" and index < len(groups)}
        for (index, key), value in self._new.items():
            if index < len(groups) and (key != "lr" or not schedules):
                _assign_hyperparameter(groups[index], key, value)
        rescheduled = self._rescheduled or any(schedule.changed for schedule in schedules)
        if schedules and (rates or rescheduled):
            old = [self._base(index) for index in range(len(groups))]
            new = [rates.get(index, base) for index, base in enumerate(old)]
            if len(groups) == len(self._fresh) and all(schedule.follows_a_formula for schedule in schedules):
                self._follow(groups, schedules, old, new, rescheduled=rescheduled)
            else:
                self._scale(groups, schedules, old, new)
        self._bases |= rates

    def _follow(
        self,
        groups: list[Group],
        schedules: list[KeptSchedule],
        old: list[float],
        new: list[float],
        *,
        rescheduled: bool,
    ) -> None:
        """Goes to where new schedulers would be at the same position. What the script did by hand carries over."""
        current = [plain_value(group["lr"]) for group in groups]
        by_formula = current if rescheduled else self._replay(groups, schedules, old)
        rates = self._replay(groups, schedules, new)
        for group, rate, now, expected in zip(groups, rates, current, by_formula, strict=True):
            if expected and abs(now / expected - 1) > 1e-9:
                assign(group, "lr", rate * now / expected)

    def _replay(self, groups: list[Group], schedules: list[KeptSchedule], bases: list[float]) -> list[float]:
        for group, fresh in zip(groups, self._fresh, strict=True):
            for key in _scheduled_keys(fresh):
                assign(group, key, (fresh[key][0], group[key][1]) if key == "betas" else fresh[key])
        for schedule in schedules:
            schedule.start_over()
        declared = [self._declared_base(index) for index in range(len(groups))]
        if bases != declared:
            self._scale(groups, schedules, declared, bases)
            if len(schedules) == 1:
                schedules[0].start_again(groups, bases)
        for schedule in schedules:
            schedule.run_to_position()
        return [plain_value(group["lr"]) for group in groups]

    def _scale(self, groups: list[Group], schedules: list[KeptSchedule], old: list[float], new: list[float]) -> None:
        def scaled(index: int, rate: Any) -> Any:
            if index >= len(old) or old[index] == new[index]:
                return rate
            value = plain_value(rate)
            return new[index] if value == old[index] or not old[index] else new[index] * (value / old[index])

        for index, group in enumerate(groups):
            for key in RATE_KEYS:
                if key in group:
                    assign(group, key, scaled(index, group[key]))
        for schedule in schedules:
            schedule.scale(scaled)

    def _apply_edit(self, index: int, key: str, value: Any) -> None:
        """Sets a value. Under a scheduler the rest of the schedule is scaled to pass through a new rate."""
        groups, schedules = self._groups(), self._live_schedules()
        if index >= len(groups):
            return
        if key == "lr" and schedules and self._resumed_at:
            old = [self._base(position) for position in range(len(groups))]
            new, current = list(old), plain_value(groups[index]["lr"])
            new[index] = value if current in (0, old[index]) else old[index] * (value / current)
            self._scale(groups, schedules, old, new)
            self._bases[index] = new[index]
        assign(groups[index], key, value)


def _base_of(group: Mapping[str, Any]) -> float:
    """Returns the rate that a group's schedule is a multiple of. OneCycleLR's is its peak."""
    base: float = plain_value(group.get("max_lr", group.get("initial_lr", group.get("lr"))))
    return base


def _scheduled_keys(fresh: Group) -> list[str]:
    keys = (*RATE_KEYS, *_SCHEDULED, *(_CYCLED if "base_momentum" in fresh else ()))
    return [key for key in keys if key in fresh]


def _assign_hyperparameter(group: Group, key: str, value: Any) -> None:
    """Takes the server's names too, in which a fork's changes come."""
    if key in ("beta1", "beta2") and "betas" in group:
        betas = list(map(plain_value, group["betas"]))
        betas[key == "beta2"] = value
        assign(group, "betas", tuple(betas))
    elif key in group:
        assign(group, key, value)


def _distinct(value: Any) -> Any:
    """Returns an equal value that no line of the script can name, where Python allows that."""
    if type(value) is float:
        return value * 1.0
    return tuple(map(_distinct, value)) if type(value) is tuple else value


def _is_untouched(value: Any, shown: _Shown) -> bool:
    if plain_value(value) != shown.plain:
        return False
    if type(value) is tuple and type(shown.value) is tuple:
        return all(new is old or type(new) is not float for new, old in zip(value, shown.value, strict=True))
    return value is shown.value or type(value) is not float
