"""Guards: cheap tests that what a forward pass read is still as it was."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from gpugraph.core.tensor import revision
from gpugraph.graph.sizes import Size, plain

#: The label of guards on tensors' values, which training is expected to change.
WEIGHT = "a weight"
_GONE = object()


class Guard(NamedTuple):
    read: Callable[[], Any]
    value: Any
    label: str


def _same(old: Any, new: Any) -> bool:
    if type(new) is Size:  # comparing it makes the trace hold only where it is equal
        return type(old) in (int, Size) and bool(new == plain(old))
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(
            a is b or _same(a, b) for a, b in zip(old, new, strict=True)
        )
    if type(old) is float:
        return bool(old.hex() == new.hex())
    return type(old) in (int, str, bytes, frozenset) and bool(old == new)


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (LookupError, AttributeError, ValueError):  # a key, an attribute, a cell
        return _GONE


def _first_broken(guards: dict[Hashable, Guard]) -> str | None:
    for read, value, label in guards.values():
        try:
            now = read()
        except (LookupError, AttributeError, ValueError):
            now = _GONE
        if now is not value and not _same(value, now):
            return label
    return None


class Guards:
    def __init__(self) -> None:
        self._always: dict[Hashable, Guard] = {}
        #: Those on layers and tensors, which advance the revision when they change.
        self._revised: dict[Hashable, Guard] = {}
        self._revision: object = None
        #: The names of the attributes that the guarded code uses.
        self.attributes: set[str] = set()

    def __len__(self) -> int:
        return len(self._always)

    def add(self, key: Hashable, read: Callable[[], Any], label: str, revised: bool = False) -> Any:
        """Guard what `read` gives now, unless `key` is guarded already. Returns that value."""
        guards = self._revised if revised else self._always
        if key not in guards:
            guards[key] = Guard(read, _attempt(read), label)
        return guards[key].value

    def update(self, other: Guards) -> None:
        self._always.update(other._always)
        self._revised.update(other._revised)
        self.attributes |= other.attributes

    def broken(self) -> str | None:
        """The label of something that has changed, if anything has."""
        if (now := revision.current) is not self._revision:
            if label := _first_broken(self._revised):
                return label
            self._revision = now
        return _first_broken(self._always)
