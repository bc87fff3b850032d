"""The numbers that a script has logged since its last save."""

import math
from collections.abc import Mapping
from typing import Any

from optstate._saves.streams import Series
from optstate.errors import blame

_MOST_UNREAD = 1024


class Journal:
    """A number may lie on an accelerator. Reading it would wait for the device, so that is put off."""

    def __init__(self, keep_best: Mapping[str, str]) -> None:
        self._signs = {name: 1 if goal == "min" else -1 for name, goal in keep_best.items()}
        self._best: dict[str, float] = {}
        self._series: dict[str, Series] = {}
        self._unread: list[tuple[int, Mapping[str, Any]]] = []

    def add(self, step: int, numbers: Mapping[str, Any]) -> None:
        self._unread.append((step, numbers))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def has_new_best(self, numbers: Mapping[str, Any]) -> bool:
        """The server knows the best of earlier processes too, so it may keep fewer of these than are reported."""
        found = False
        for name in self._signs.keys() & numbers.keys():
            loss = self._signs[name] * _number(name, numbers[name])
            if loss < self._best.get(name, math.inf):
                self._best[name], found = loss, True
        return found

    def take(self) -> dict[str, Series]:
        self._read()
        series, self._series = self._series, {}
        return series

    def clear(self) -> None:
        self._best, self._series, self._unread = {}, {}, []

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for step, numbers in unread:
            for name, value in numbers.items():
                self._series.setdefault(name, {})[step] = value if type(value) is float else _number(name, value)


def _number(name: str, value: Any) -> float:
    with blame(f"the metric {name!r}"):
        return float(value)
