"""Guards: cheap tests that what a forward pass read is still as it was."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from operator import is_
from typing import Any, NamedTuple

from gpugraph.core.tensor import Tensor, revision

#: The label of guards on tensors' values, which training is expected to change.
WEIGHT = "a weight"
UNSET = object()
#: The id of an object, and which part of it is guarded.
Key = tuple[int, Hashable]


class Guard(NamedTuple):
    read: Callable[[], Any]
    value: Any
    label: str
    write: Callable[[Any], None] | None


def attempt(read: Callable[..., Any], *arguments: Any) -> Any:
    """For the few reads that may raise, as that of an empty slot does."""
    try:
        return read(*arguments)
    except Exception:
        return UNSET


def _alike(old: Any, new: Any) -> bool:
    return old is new or _same(old, new)


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) in (tuple, list):
        return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_alike, old, new)))
    if type(old) is float:
        return bool(old.hex() == new.hex())
    return type(old) in (int, str, bytes, frozenset) and bool(old == new)


def _broken(guards: dict[Key, Guard]) -> Iterator[str]:
    for read, value, label, _ in guards.values():
        if (now := read()) is not value and not _same(value, now):
            yield label


def _holds(guard: Guard) -> bool:
    return _alike(guard.value, attempt(guard.read))  # a list may have lost the item


def _items(value: Any) -> list[Any] | None:
    if type(value) in (dict, OrderedDict):
        return [*value.values()]
    return [*value] if type(value) is list or issubclass(type(value), tuple) else None


def _parts(value: Any) -> list[Any]:
    return [value, *(part for item in _items(value) or () for part in _parts(item))]


def _form(value: Any) -> Any:
    """For activations, alone or in containers, their dtypes and nesting. Otherwise None."""
    if type(value) is Tensor:
        return None if vars(value) else value.dtype
    if not (items := _items(value)) or None in (forms := [*map(_form, items)]):
        return None
    return type(value), tuple(value) if isinstance(value, dict) else (), *forms


class Guards:
    def __init__(self) -> None:
        self._always: dict[Key, Guard] = {}
        #: Those that hold until the revision advances, or a tracked object changes its class or
        #: the number of its attributes.
        self._revised: dict[Key, Guard] = {}
        self._objects: dict[int, Any] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._stamp: list[Any] = []
        #: The names of the attributes that the guarded code uses.
        self.attributes: set[str] = set()

    def __len__(self) -> int:
        return len(self._always)

    def add(
        self,
        key: Key,
        read: Callable[[], Any],
        label: str,
        revised: bool = False,
        write: Callable[[Any], None] | None = None,
    ) -> Any:
        """Guard what `read` gives now, unless `key` is guarded already. Returns that value."""
        guards = self._revised if revised else self._always
        if key not in guards:
            guards[key] = Guard(read, read(), label, write)
        return guards[key].value

    def track(self, value: Any, attributes: Mapping[str, Any]) -> None:
        self._objects[id(value)], self._namespaces[id(value)] = value, attributes

    def update(self, other: Guards) -> None:
        self._always.update(other._always)
        self._revised.update(other._revised)
        self._objects.update(other._objects)
        self._namespaces.update(other._namespaces)
        self.attributes |= other.attributes
        self._stamp = []  # which says nothing of the new ones

    def __contains__(self, key: Key) -> bool:
        return key in self._always

    def replaced_tensors(self, also: Container[Key] = ()) -> dict[Key, Guard]:
        """The guards whose tensors have given way to others of their kind, and that can write
        those. The ones that are `also` asked for may still hold."""
        return {
            key: guard
            for key, guard in self._always.items()
            if guard.write and (form := _form(guard.value))
            if (key in also or not _holds(guard)) and form == _form(attempt(guard.read))
        }

    def flipped(self) -> list[Guard]:
        """Those that can write a flag which has changed."""
        flags = (x for x in self._always.values() if x.write and type(x.value) is bool)
        return [x for x in flags if attempt(x.read) is (not x.value)]

    def held_apart_from(self, key: Key) -> set[int]:
        """The ids of what is reached in other ways than through this guard."""
        inside = set(map(id, _parts(self._always[key].value)))
        guards = (*self._always.items(), *self._revised.items())
        found = [guard.value for other, guard in guards if other != key and other[0] not in inside]
        for value in found:
            if issubclass(type(value), tuple):  # whose items have no guards of their own
                found += value
        return set(map(id, found))

    def loosen(self, key: Key) -> None:
        """Let any tensors of the same dtypes stand in the place of the guarded ones."""
        gone = set(map(id, _parts(self._always[key].value))) - self.held_apart_from(key)
        read, old, label, _ = self._always.pop(key)
        # Under another key, since the plan for other inputs may need the very tensor.
        self.add((key[0], (key[1], _form(old))), lambda: _form(read()), label)
        for guards in (self._always, self._revised):
            for part in [part for part in guards if part[0] in gone and _holds(guards[part])]:
                del guards[part]
        for each in gone:
            self._objects.pop(each, None)
            self._namespaces.pop(each, None)

    def broken(self) -> str | None:
        """The label of something that has changed, if anything has."""
        objects, namespaces = self._objects.values(), self._namespaces.values()
        stamp = [revision.current, *map(type, objects), *map(len, namespaces)]
        if stamp != self._stamp:
            if label := next(_broken(self._revised), None):
                return label
            self._stamp = stamp
        return next(_broken(self._always), None)

    def all_broken(self) -> list[Guard]:
        return [x for x in (*self._revised.values(), *self._always.values()) if not _holds(x)]

    def accept_revision(self) -> None:
        """The latest changes were the caller's own, and touched nothing that is guarded."""
        self._stamp[:1] = [revision.current] if self._stamp else []
