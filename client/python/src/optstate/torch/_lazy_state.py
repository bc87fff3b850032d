"""`Optimizer.state`, for an optimizer whose state is on a server."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from optstate.torch._dialect import Entries
from optstate.torch._tensors import same_bits, to_array


class LazyState(MutableMapping[Tensor, dict[str, Any]]):
    """Downloads the state when it is looked at. Whatever is changed in it goes to the server with the next step.

    What a wrapper such as Lookahead keeps in it, under keys that are not the rule's, stays in this process.
    """

    def __init__(self, download: Callable[[], Entries], has_stepped: Callable[[], bool], keys: frozenset[str]) -> None:
        self._download, self._has_stepped, self._keys = download, has_stepped, keys
        self._entries: Entries | None = None
        self._stored: Entries | None = None
        self._foreign: dict[Any, Any] = {}

    def forget(self) -> None:
        """Makes this a view of the server's state again."""
        if self._entries is not None:
            self._foreign = self.foreign()
        self._entries = self._stored = None

    def replace(self, entries: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self._entries = defaultdict(dict, {key: self._copy(key, entry) for key, entry in entries.items()})

    def foreign(self) -> dict[Any, Any]:
        """Returns what is not the rule's."""
        if self._entries is None:
            return self._foreign
        parts = {key: self._part(key, entry, own=False) for key, entry in self._entries.items()}
        return {key: part for key, part in parts.items() if not isinstance(key, Tensor) or part}

    def set_foreign(self, foreign: dict[Any, Any]) -> None:
        self._foreign = foreign
        if self._entries is not None:
            self._entries = defaultdict(dict, self._own(self._entries))
            self._add_foreign(self._entries)

    def changes(self) -> Entries | None:
        """Returns the rule's entries if they may not be the server's."""
        if self._entries is None:
            return None
        own = self._own(self._entries)
        return None if self._stored is not None and _same(own, self._stored) else own

    def is_stored(self, entries: Entries) -> bool:
        """Reports whether these entries are the server's."""
        return _same(self._own(entries), self._fetch())

    def _own(self, entries: Entries) -> Entries:
        return {key: self._part(key, entry, own=True) for key, entry in entries.items() if isinstance(key, Tensor)}

    def _part(self, key: Any, entry: Any, *, own: bool) -> Any:
        if not isinstance(key, Tensor):
            return entry
        return {name: value for name, value in entry.items() if (name in self._keys) == own}

    def _copy(self, key: Any, entry: Any) -> Any:
        if not isinstance(key, Tensor):
            return entry
        return {
            name: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and name in self._keys else value
            for name, value in entry.items()
        }

    def _add_foreign(self, entries: Entries) -> None:
        for key, entry in self._foreign.items():
            entries[key] = entries.get(key, {}) | entry if isinstance(key, Tensor) else entry

    def _fetch(self) -> Entries:
        if self._stored is None:
            self._stored = self._download()
        return self._stored

    def _loaded(self) -> Entries:
        if self._entries is None:
            self.replace(self._fetch())
            assert self._entries is not None
            self._add_foreign(self._entries)
        return self._entries

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        return self._loaded()[parameter]

    def __setitem__(self, parameter: Tensor, entry: dict[str, Any]) -> None:
        self._loaded()[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        del self._loaded()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._loaded()

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._loaded().get(parameter, default)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())

    def __bool__(self) -> bool:
        return (self._entries is None and self._has_stepped()) or len(self) > 0

    def __repr__(self) -> str:
        return repr(self._loaded())


def _same(first: Entries, second: Entries) -> bool:
    for parameter in first.keys() | second.keys():
        left, right = first.get(parameter, {}), second.get(parameter, {})
        if left.keys() != right.keys() or not all(_same_value(value, right[key]) for key, value in left.items()):
            return False
    return True


def _same_value(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return same_bits(to_array(first), to_array(second))
    return type(first) is type(second) and bool(first == second)
