"""Puts guards on the objects that a forward pass can reach, as far as its lines name the way."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from operator import attrgetter, getitem, methodcaller, setitem
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from gpugraph.compiled import contents, purity
from gpugraph.compiled.guards import UNSET, WEIGHT, Guards, attempt
from gpugraph.compiled.lines import ANY, Use
from gpugraph.core.lines import Line
from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph.layers import Layer, Table
from gpugraph.graph.program import Program

#: Beyond these, checking at every call would cost more than a plan saves.
_MOST_GUARDS, _MOST_BYTES = 2**15, 2**26
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_VISIBLE = (*_CONTAINERS, OrderedDict, defaultdict, Table)
#: Trusted modules whose objects may hold what the user gave them.
_WATCHED_MODULES = ("gpugraph.fluid", "gpugraph.models", "builtins", "itertools", "numpy")


class Found(NamedTuple):
    value: Any
    label: str
    #: Whether a line named the way to it.
    named: bool
    #: The name or key that lines load it by, if they can have it in no other way.
    name: Hashable = UNSET


class Owner(NamedTuple):
    """An object whose attributes are guarded as lines name them."""

    value: Any
    attributes: Mapping[str, Any]
    slots: Mapping[str, Any]
    label: str
    named: bool


class Reach:
    """After a `Watch` has run the layer, `guards` hold what it read, or there is an `obstacle`."""

    def __init__(self, root: Any, earlier: Guards) -> None:
        """The new guards can take the place of the `earlier` ones that have the same keys."""
        self.guards = Guards()
        #: What the pass does that no guard can follow.
        self.obstacle: str | None = None
        #: The label of what it does that with.
        self.culprit = ""
        #: The latest line to use each name, and the latest of all.
        self.lines: dict[Hashable, Line] = {}
        self.last_line: Line | None = None
        self.has_user_code = False
        #: What lines take from trusted modules. The user's objects need no guards for these.
        self.library_names: set[str] = set()
        #: By the id of their code, the functions yet to be entered, with any special method's name.
        self.functions: dict[int, list[tuple[FunctionType, str | None]]] = {}
        self._attributes = self.guards.attributes = {"forward", "__call__", *earlier.attributes}
        self._uses: dict[Hashable, set[Use | None]] = defaultdict(set)
        self._bytes = 0
        self._queue: list[Found] = []
        self._reached: dict[Hashable, Any] = {}
        self._classes: set[type] = set()
        self._owners: list[Owner] = []
        #: The dicts and namespaces that are guarded only as far as lines use them, by their names.
        self._settings: dict[Hashable, list[Found]] = defaultdict(list)
        self._libraries: list[Owner] = []
        self._caches: list[Found] = []
        self._opaque: list[Found] = []
        self.add(root, type(root).__name__)

    def refuse(self, obstacle: str, culprit: str = "") -> None:
        if not self.obstacle:
            self.obstacle, self.culprit = obstacle, culprit

    # What the code does

    def add(self, value: Any, label: str) -> None:
        self._queue.append(Found(value, label, True))
        self._drain()

    def called(self, frame: FrameType) -> None:
        """The user's code calls a function that is not followed."""

    def variable(self, variables: dict[str, Any], name: str) -> None:
        self._guard_item(variables, name, name, True, by_name=True)

    def enter(self, function: FunctionType, special: str | None) -> None:
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            read = partial(attempt, getattr, cell, "cell_contents")
            write = partial(setattr, cell, "cell_contents")
            value = self.guards.add((id(cell), None), read, name, write=write)
            self._queue.append(Found(value, name, True, name))
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self.add(defaults, f"a default of {function.__name__}")
        self.note({special} if special else set())

    def note(self, attributes: set[str], uses: Iterable[tuple[Hashable, Use | None]] = ()) -> None:
        """Guard these on all that has been reached, and on all that will be."""
        for name, use in uses:
            if use not in self._uses[name]:
                self._uses[name].add(use)
                for found in self._settings[name]:
                    self._guard_use(found, use)
        if fresh := attributes - self._attributes:
            self._attributes |= fresh
            for owner in self._owners:
                self._guard_named(owner, fresh)
        self._drain()

    def finish(self) -> None:
        """Libraries and caches come last, since they fill themselves at first use."""
        while self._libraries:
            names = self._attributes | self.library_names
            self._guard_attributes(self._libraries.pop(), names, True)
            self._drain()
        for cache, label, *_ in self._caches:
            self.guards.add((id(cache), None), contents.still_cached(cache), label)
        for value, label, named, _ in self._opaque:
            if purity.may_be_read(value, self._attributes, named):
                self.refuse(f"uses {label}, whose state cannot be watched", label)

    # Guards

    def guard_tensor(self, tensor: Tensor) -> None:
        tensor._reclaim()  # so that the next update gives it another array
        self.guards.add((id(tensor), "_data"), partial(getattr, tensor, "_data"), WEIGHT, True)
        if tensor._shared:
            self.guards.add((id(tensor), None), lambda: contents.of_array(tensor._host()), WEIGHT)

    def _guard_item(self, items: Any, key: Any, label: str, named: bool, by_name: bool) -> None:
        read: Callable[[], Any]
        if isinstance(items, dict):
            read = partial(dict.get, items, key, UNSET)
            write = partial(dict.__setitem__, items, key)
        else:  # whose length has an earlier guard
            read, write = partial(getitem, items, key), partial(setitem, items, key)
        value = self.guards.add((id(items), (key,)), read, label, type(items) is Table, write)
        self._queue.append(Found(value, label, named, key if by_name else UNSET))

    def _guard_items(self, items: Any, label: str, named: bool) -> None:
        if len(items) > _MOST_GUARDS:
            self.refuse(f"reads {label}, which is too long to check at every call", label)
        elif isinstance(items, list | deque):
            self.guards.add((id(items), None), partial(len, items), label)
            for at in range(len(items)):
                self._guard_item(items, at, label, named, False)
        else:
            self._queue += [Found(item, label, named) for item in items]
            if isinstance(items, set):
                self.guards.add((id(items), None), partial(frozenset, items), label)
            elif isinstance(items, dict):
                is_table = type(items) is Table
                self.guards.add((id(items), None), partial(tuple, items), label, is_table)
                for key in items:
                    self._guard_item(items, key, _item_label(label, key), named, False)

    def _guard_use(self, found: Found, use: Use | None) -> None:
        value, label, named, _ = found
        if isinstance(value, SimpleNamespace):
            if use is None:  # it may be compared or printed
                self._queue.append(Found(vars(value), label, False))
        elif use is None or (use.is_attribute and hasattr(type(value), str(use.key))):
            self._guard_items(value, label, named)
        else:
            self._guard_item(value, use.key, _item_label(label, use.key), named, True)

    def _guard_attributes(
        self, owner: Owner, names: Iterable[str], named: bool, by_name: bool = False
    ) -> None:
        for name in names:
            if name in owner.slots:
                read = partial(attempt, owner.slots[name].__get__, owner.value)
            elif name in owner.attributes:
                read = partial(owner.attributes.get, name, UNSET)
            else:
                continue
            label = f"{owner.label}.{name}"
            if name not in owner.slots and isinstance(owner.attributes, dict):  # unlike a class's
                self._guard_item(owner.attributes, name, label, named, by_name)
            else:
                value = self.guards.add((id(owner.value), name), read, label)
                self._queue.append(Found(value, label, named, name if by_name else UNSET))

    def _guard_named(self, owner: Owner, names: set[str]) -> None:
        self._guard_attributes(owner, names, owner.named, by_name=True)
        if ANY in names and not contents.is_library_object(owner.value):
            for name in contents.listed(owner.value, owner.attributes, owner.slots):
                # What a layer holds is likelier to be called than what a module has imported.
                called = isinstance(owner.value, Layer) and callable(owner.attributes.get(name))
                self._guard_attributes(owner, [name], called)

    def _library_attributes(self, owner: Owner) -> list[str]:
        return contents.listed(owner.value, owner.attributes, owner.slots)

    def _guard_library_object(self, owner: Owner, named: bool) -> None:
        """Its code is not followed, so it may read any attribute. The plain ones share a guard."""
        names = self._library_attributes(owner)
        plain = [name for name in names if contents.is_plain(owner.attributes.get(name, UNSET))]
        self._guard_attributes(owner, [name for name in names if name not in plain], named)
        if plain:
            read = contents.still_equal(owner.attributes, plain)
            self.guards.add((id(owner.value), None), read, f"an attribute of {owner.label}")

    def _own(self, value: Any, label: str, named: bool) -> Owner:
        kind, used = type(value), self._attributes
        attributes = vars(value) if kind.__dictoffset__ else {}
        owner = Owner(value, attributes, contents.slots(kind), label, named)
        self._owners.append(owner)
        self._guard_named(owner, used)
        known = set(attributes)

        def is_alike() -> bool:
            if type(value) is not kind or len(attributes) == len(known):
                return type(value) is kind
            return not any(
                name in used
                or (name.startswith("__") and callable(attributes[name]))
                or (ANY in used and not contents.is_bookkeeping(name))
                for name in attributes.keys() - known
            )

        self.guards.track(value, attributes)
        self.guards.add((id(value), ANY), is_alike, f"the attributes of {label}", True)
        return owner

    # Kinds of objects

    def _drain(self) -> None:
        while self._queue:
            value, label, named, name = found = self._queue.pop()
            key = id(value), named, name if issubclass(type(value), dict | SimpleNamespace) else 0
            if len(self.guards) > _MOST_GUARDS or self._bytes > _MOST_BYTES:
                self.refuse(f"reads more than can be checked at every call, such as {label}")
            elif key not in self._reached:
                self._reached[key] = value
                self._reach(found)

    def _reach(self, found: Found) -> None:
        value, label, named, _ = found
        kind = type(value)  # `isinstance` would run the code of proxies
        if issubclass(kind, purity.IMMUTABLE):
            if kind.__dictoffset__ and not purity.is_trusted(kind.__module__):
                self._reach_class(kind)
                self._own(value, label, named)
        elif issubclass(kind, Tensor):
            self.guard_tensor(value)
            self._own(value, label, named)
        elif issubclass(kind, np.ndarray):
            self._bytes += value.nbytes
            if value.dtype.hasobject or self._bytes > _MOST_BYTES:
                self.refuse(f"reads {label}, an array that cannot be checked at every call", label)
            else:
                self.guards.add((id(value), None), partial(contents.of_array, value), label)
        elif held := contents.wrapped(value):
            self._queue += [Found(item, label, named) for item in held]
            self.note({value.__name__} if kind is MethodType else set())
        elif kind in (attrgetter, methodcaller):
            self.note({ANY})
        elif issubclass(kind, Program):
            self.guards.add((id(value), "_weights"), partial(getattr, value, "_weights"), WEIGHT)
        elif issubclass(kind, weakref.ref):
            self._queue.append(Found(value(), label, named))
        elif issubclass(kind, ModuleType):
            if purity.is_trusted(value.__name__):
                self._libraries.append(Owner(value, vars(value), {}, value.__name__, named))
            elif named:
                self._own(value, value.__name__, named)
        elif issubclass(kind, type | FunctionType | BuiltinFunctionType):
            self._reach_callable(value, label, named)
        elif any(map(purity.is_native, kind.__mro__)) and not issubclass(kind, _CONTAINERS):
            self._reach_native(found)
        else:
            self._reach_object(found)

    def _reach_callable(self, value: Any, label: str, named: bool) -> None:
        bound = getattr(value, "__self__", None) if type(value) is BuiltinFunctionType else None
        if bound is not None and not isinstance(bound, ModuleType):
            self._queue.append(Found(bound, label, named))
            self.note({value.__name__})
        elif named and purity.is_impure(value):
            self.refuse(f"calls {label}, whose results or effects cannot be watched", label)
        elif isinstance(value, FunctionType):
            self._expect(value)
            if not purity.is_trusted(value.__module__):
                self._own(value, label, named)
        elif isinstance(value, type):
            self._reach_class(value)

    def _expect(self, function: Any, special: str | None = None) -> None:
        """Watch a function if it is called, by whomever."""
        for held in contents.wrapped(function):
            self._expect(held, special)
        if type(function) is FunctionType:
            self.functions.setdefault(id(function.__code__), []).append((function, special))
            self.has_user_code |= not purity.is_trusted(function.__globals__.get("__name__"))
            self._expect(vars(function).get("__wrapped__"), special)

    def _reach_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is object or purity.is_native(base) or base in self._classes:
                continue
            self._classes.add(base)
            self._own(base, base.__name__, True)
            for name, member in vars(base).items():
                self._expect(member, name if name.startswith("__") else None)

    def _reach_native(self, found: Found) -> None:
        value, label, named, _ = found
        kind = type(value)
        if kind is contents.CACHE:
            self._caches.append(found)
            self._queue += [Found(item, label, False) for item in contents.cached(value)]
        if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            self._queue.append(Found(wrapped, label, named))
        elif purity.hides_state(kind):
            self._opaque.append(found)
            self.has_user_code |= named

    def _reach_object(self, found: Found) -> None:
        value, label, named, name = found
        kind = type(value)
        module = kind.__module__
        if issubclass(kind, SimpleNamespace) or contents.is_read_by_key(kind):
            self._settings[name].append(found)
            for use in [None] if name is UNSET else self._uses[name]:
                self._guard_use(found, use)
        elif issubclass(kind, _CONTAINERS):
            self._guard_items(value, label, named)
        elif purity.is_trusted(module) and not module.startswith(_WATCHED_MODULES):
            if module == "logging":
                self._own(value, label, False)
            return
        if kind in _VISIBLE:
            return
        self._reach_class(kind)
        is_layer = issubclass(kind, Layer)
        owner = self._own(value, kind.__name__ if is_layer else label, named)
        if is_layer:
            for table in contents.TABLES:
                read = partial(owner.attributes.get, table, ())
                items = self.guards.add((id(value), table), read, owner.label, True)
                self._guard_items(items, owner.label, True)
        if contents.is_library_object(value):
            self._guard_library_object(owner, is_layer and module.startswith("gpugraph."))


def _item_label(label: str, key: Any) -> str:
    return f"{label}[{key!r}]" if type(key) in (str, int) else label
