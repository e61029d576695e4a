"""Guards: cheap tests that what a forward pass read is still as it was."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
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


def _activation_dtype(read: Callable[[], Any]) -> Any:
    value = read()
    return value.dtype if type(value) is Tensor and not vars(value) else None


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

    def replaced_tensors(self) -> dict[Key, Guard]:
        """The guards whose tensor has given way to another of its kind, and that can write one."""
        return {
            key: guard
            for key, guard in self._always.items()
            if guard.write and type(guard.value) is Tensor and guard.read() is not guard.value
            if not vars(guard.value) and guard.value.dtype is _activation_dtype(guard.read)
        }

    def loosen(self, key: Key) -> None:
        """Let any tensor of the same dtype stand in the place of a replaced one."""
        read, old, label, _ = self._always.pop(key)
        # Under another key, since the plan for other inputs may need the very tensor.
        self.add((key[0], (key[1], old.dtype)), partial(_activation_dtype, read), label)
        for guards in (self._always, self._revised):
            for part in [part for part in guards if part[0] == id(old)]:
                del guards[part]
        self._objects.pop(id(old), None)
        self._namespaces.pop(id(old), None)

    def broken(self) -> str | None:
        """The label of something that has changed, if anything has."""
        objects, namespaces = self._objects.values(), self._namespaces.values()
        stamp = [revision.current, *map(type, objects), *map(len, namespaces)]
        if stamp != self._stamp:
            if label := next(_broken(self._revised), None):
                return label
            self._stamp = stamp
        return next(_broken(self._always), None)

    def all_broken(self) -> list[str]:
        return [*_broken(self._revised), *_broken(self._always)]

    def values(self) -> list[Any]:
        return [guard.value for guard in (*self._always.values(), *self._revised.values())]

    def accept_revision(self) -> None:
        """The latest changes were the caller's own, and touched nothing that is guarded."""
        self._stamp[:1] = [revision.current] if self._stamp else []
