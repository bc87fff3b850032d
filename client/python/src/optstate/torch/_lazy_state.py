"""`Optimizer.state`, for an optimizer whose state is on a server."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from optstate.torch._dialect import Entries
from optstate.torch._tensors import same_bits, to_array


class LazyState(MutableMapping[Tensor, dict[str, Any]]):
    """Downloads the state when it is looked at. Whatever is changed in it goes to the server with the next step."""

    def __init__(self, download: Callable[[], Entries], has_stepped: Callable[[], bool]) -> None:
        self._download = download
        self._has_stepped = has_stepped
        self.forget()

    def forget(self) -> None:
        """Makes this a view of the server's state again."""
        self._entries: Entries | None = None
        self._stored: Entries | None = None

    def replace(self, entries: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self._entries = defaultdict(dict, {key: _copy(entry) for key, entry in entries.items()})

    def changes(self) -> Entries | None:
        """Returns the entries if they may not be the server's."""
        if self._entries is None or (self._stored is not None and _same(self._entries, self._stored)):
            return None
        return self._entries

    def is_stored(self, entries: Entries) -> bool:
        """Reports whether these entries are the server's."""
        return _same(entries, self._fetch())

    def _fetch(self) -> Entries:
        if self._stored is None:
            self._stored = self._download()
        return self._stored

    def _loaded(self) -> Entries:
        if self._entries is None:
            self.replace(self._fetch())
        assert self._entries is not None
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


def _copy(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in entry.items()
    }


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
