"""Finds the Python state that a forward pass reads or writes, and puts guards on it.

Before a line of the user's code first runs, the globals that it names are guarded, and so are the
attributes that it names, on every object reached so far. What they hold is reached in turn. That
guards somewhat more than is read, and takes each value before the pass can change it.
"""

from __future__ import annotations

import builtins
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial, partialmethod
from importlib.util import resolve_name
from operator import getitem
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.compiled import purity
from gpugraph.compiled.guards import WEIGHT, Guards
from gpugraph.compiled.lines import ANY, names_by_line
from gpugraph.compiled.model import CompiledModel
from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.program import Program

#: Beyond these, checking at every call would cost more than a plan saves.
_MOST_GUARDS, _MOST_BYTES = 2**15, 2**26
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_VISIBLE = (*_CONTAINERS, OrderedDict, defaultdict)
#: What a Layer changes only through methods that advance the revision.
_TABLES = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
#: Objects that only hold others, in these attributes.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    CompiledModel: ("_source",),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)
#: Trusted modules whose objects may hold what the user gave them.
_WATCHED_MODULES = ("gpugraph.fluid", "gpugraph.models", "builtins", "itertools")
_UNSET = object()


class _Owner(NamedTuple):
    """An object whose attributes are guarded as lines name them."""

    value: Any
    attributes: Mapping[str, Any]
    slots: Mapping[str, Any]
    label: str
    named: bool


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(("__", "_gpugraph")) or name in _TABLES


def _snapshot(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.dtype.str, array.tobytes()


class Watch:
    """`run` calls a function. Then `guards` hold what it read, unless there is an `obstacle`."""

    def __init__(self, layer: Layer, earlier: Guards) -> None:
        """The new guards can take the place of the `earlier` ones that have the same keys."""
        self.guards = Guards()
        #: What the pass does that no guard can follow.
        self.obstacle: str | None = None
        self._attributes = self.guards.attributes = {"forward", *earlier.attributes}
        self._bytes = 0
        self._has_user_code = False
        #: Values to be reached, each with a label, and whether a line named the way to it.
        self._queue: list[tuple[Any, str, bool]] = []
        self._reached: dict[tuple[int, bool], Any] = {}
        self._classes: set[type] = set()
        self._owners: list[_Owner] = []
        self._libraries: list[_Owner] = []
        self._opaque: list[tuple[Any, str]] = []
        #: By the id of their code, the functions whose closures are yet to be reached.
        self._functions: dict[int, list[FunctionType]] = {}
        self._lines: set[tuple[int, int]] = set()
        self._queue.append((layer, type(layer).__name__, True))
        self._drain()

    def run(self, function: Callable[[], Any]) -> Any:
        if not (self._has_user_code or self._opaque):  # and so there is nothing to follow
            return function()
        before, hook = sys.gettrace(), self._on_call
        sys.settrace(hook)
        try:
            return function()
        finally:
            if sys.gettrace() is hook:
                sys.settrace(before)
            else:
                self._refuse("runs under a debugger")
            # Libraries come last, since they import their parts at first use.
            while self._libraries:
                self._guard_attributes(self._libraries.pop(), self._attributes, True)
                self._drain()
            for value, label in self._opaque:
                if purity.may_be_read(value, self._attributes):
                    self._refuse(f"uses {label}, whose state cannot be watched")

    def _refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    # Following the code

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        functions = self._functions.get(id(code))
        if functions is None and not (caller and caller.f_trace == self._on_line):
            return None
        if purity.is_trusted(frame.f_globals.get("__name__")):
            return None
        if functions is None and code.co_freevars not in ((), ("__class__",)):
            self._refuse(f"calls {code.co_name}, whose closure cannot be watched")
        if (id(code), 0) not in self._lines:
            self._lines.add((id(code), 0))
            self._reached[id(code), True] = code
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    self._functions.setdefault(id(inner), [])
        while functions:
            self._enter(functions.pop())
        return self._on_line

    def _enter(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self._guard(cell, "cell_contents", partial(getattr, cell, "cell_contents"), name, True)
        label = f"a default of {function.__name__}"
        self._queue += [(x, label, True) for x in (function.__defaults__, function.__kwdefaults__)]
        self._drain()

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, variables = frame.f_code, frame.f_globals
        if event != "line" or (id(code), frame.f_lineno) in self._lines:
            return self._on_line
        self._lines.add((id(code), frame.f_lineno))
        if (names := names_by_line(code, code.co_filename).get(frame.f_lineno)) is None:
            return self._on_line
        for name in names.globals:
            self._guard(variables, name, partial(variables.get, name, _UNSET), name, True)
            if name not in variables:
                self._queue.append((getattr(builtins, name, None), name, True))
        for name in names.imports:
            if name.startswith(".") and variables.get("__package__"):
                name = resolve_name(name, variables["__package__"])
            for module in (name, name.partition(".")[0]):
                self._guard(sys.modules, module, partial(sys.modules.get, module), module, True)
        fresh = names.attributes - self._attributes
        self._attributes |= fresh
        for owner in self._owners:
            self._guard_attributes(owner, fresh, owner.named)
            if ANY in fresh:
                self._guard_all(owner, False)
        self._drain()
        return self._on_line

    # Following the data

    def _guard(
        self, owner: Any, key: Any, read: Any, label: str, named: bool, revised: bool = False
    ) -> None:
        value = self.guards.add((id(owner), key), read, label, revised)
        if not issubclass(type(value), purity.IMMUTABLE):
            self._queue.append((value, label, named))

    def _guard_attributes(
        self, owner: _Owner, names: Iterable[str], named: bool, revised: bool = False
    ) -> None:
        value, attributes = owner.value, owner.attributes
        for name in names:
            if name in attributes:
                read: Any = partial(attributes.get, name, _UNSET)
            elif name in owner.slots:
                read = partial(owner.slots[name].__get__, value)
            else:
                continue
            self._guard(value, name, read, f"{owner.label}.{name}", named, revised)

    def _guard_all(self, owner: _Owner, named: bool) -> None:
        names = [n for n in (*owner.attributes, *owner.slots) if not _is_bookkeeping(n)]
        self._guard_attributes(owner, names, named, isinstance(owner.value, Layer))

    def _drain(self) -> None:
        while self._queue:
            value, label, named = self._queue.pop()
            if len(self.guards) > _MOST_GUARDS or self._bytes > _MOST_BYTES:
                self._refuse(f"reads more than can be checked at every call, such as {label}")
            elif (id(value), named) not in self._reached:
                self._reached[id(value), named] = value
                self._reach(value, label, named)

    def guard_tensor(self, tensor: Tensor) -> None:
        self.guards.add((id(tensor), "_data"), partial(getattr, tensor, "_data"), WEIGHT, True)
        if tensor._shared:
            self.guards.add((id(tensor), "values"), lambda: _snapshot(tensor._host()), WEIGHT)

    def _reach(self, value: Any, label: str, named: bool) -> None:
        kind = type(value)  # `isinstance` would run the code of proxies
        if issubclass(kind, purity.IMMUTABLE):
            return
        if issubclass(kind, Tensor):
            self.guard_tensor(value)
            if not value.persistable and vars(value):
                self._own(value, label, named)
        elif issubclass(kind, np.ndarray):
            self._bytes += value.nbytes
            if value.dtype.hasobject or self._bytes > _MOST_BYTES:
                self._refuse(f"reads {label}, an array that cannot be checked at every call")
            else:
                self.guards.add((id(value), "values"), partial(_snapshot, value), label)
        elif issubclass(kind, _WRAPPER_TYPES):
            held = next(names for base, names in _WRAPPERS.items() if issubclass(kind, base))
            self._attributes.update([value.__name__] if kind is MethodType else [])
            self._queue += [(getattr(value, name), label, named) for name in held]
        elif issubclass(kind, Program):
            self.guards.add((id(value), "_weights"), partial(getattr, value, "_weights"), WEIGHT)
        elif issubclass(kind, weakref.ref):
            self._queue.append((value(), label, named))
        elif issubclass(kind, ModuleType):
            if purity.is_trusted(value.__name__):
                self._libraries.append(_Owner(value, vars(value), {}, value.__name__, named))
            elif named:
                self._own(value, value.__name__, named)
        elif issubclass(kind, type | FunctionType | BuiltinFunctionType):
            self._reach_callable(value, label, named)
        else:
            self._reach_object(value, label, named)

    def _reach_callable(self, value: Any, label: str, named: bool) -> None:
        bound = getattr(value, "__self__", None) if type(value) is BuiltinFunctionType else None
        if bound is not None and not isinstance(bound, ModuleType):
            self._attributes.add(value.__name__)
            self._queue.append((bound, label, named))
        elif named and purity.is_impure(value):
            self._refuse(f"calls {label}, whose results or effects cannot be watched")
        elif isinstance(value, FunctionType):
            self._expect(value)
            if not purity.is_trusted(value.__module__):
                self._own(value, label, named)
        elif isinstance(value, type):
            self._reach_class(value)

    def _expect(self, function: Any) -> None:
        """Watch a function if it is called, by whomever."""
        for base, held in _WRAPPERS.items():
            if issubclass(type(function), base):
                for name in held:
                    self._expect(getattr(function, name))
        if type(function) is FunctionType:
            self._functions.setdefault(id(function.__code__), []).append(function)
            self._has_user_code |= not purity.is_trusted(function.__globals__.get("__name__"))
            self._expect(vars(function).get("__wrapped__"))

    def _reach_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is object or purity.is_native(base) or base in self._classes:
                continue
            self._classes.add(base)
            self._own(base, base.__name__, True)
            for member in vars(base).values():
                self._expect(member)

    def _reach_object(self, value: Any, label: str, named: bool) -> None:
        kind = type(value)
        module = kind.__module__
        if issubclass(kind, _CONTAINERS):
            self._guard_items(value, label, named)
            if kind in _VISIBLE:
                return
        elif purity.is_trusted(module) and not module.startswith(_WATCHED_MODULES):
            return
        elif any(purity.is_native(base) for base in kind.__mro__):
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")  # as by `lru_cache`
            if wrapped is not None:
                self._queue.append((wrapped, label, named))
            elif named and not hasattr(kind, "__objclass__") and module != "operator":
                self._opaque.append((value, label))
            return
        self._reach_class(kind)
        owner = self._own(value, kind.__name__ if issubclass(kind, Layer) else label, named)
        if issubclass(kind, Layer):
            for table in _TABLES:
                read = partial(owner.attributes.get, table, ())
                items = self.guards.add((id(value), table), read, owner.label, True)
                self._guard_items(items, owner.label, True, True)
        # Our own code is not followed, so it may read any attribute of our own classes.
        if any(b.__module__.startswith("gpugraph.") and b is not Layer for b in kind.__mro__):
            self._guard_all(owner, issubclass(kind, Layer) and module.startswith("gpugraph."))

    def _own(self, value: Any, label: str, named: bool) -> _Owner:
        attributes = vars(value) if type(value).__dictoffset__ else {}
        slots = {
            name: member
            for base in type(value).__mro__
            if "__slots__" in vars(base) and base.__module__ != Tensor.__module__
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType
        }
        owner = _Owner(value, attributes, slots, label, named)
        self._owners.append(owner)
        self._guard_attributes(owner, self._attributes, named)
        if ANY in self._attributes:
            self._guard_all(owner, False)
        count, known, used = len(attributes), set(attributes), self._attributes

        def gained_none() -> bool:
            return len(attributes) == count or not any(
                name in used or (ANY in used and not _is_bookkeeping(name))
                for name in attributes.keys() - known
            )

        key = id(value), ANY
        self.guards.add(key, gained_none, f"the attributes of {label}", isinstance(value, Layer))
        return owner

    def _guard_items(self, items: Any, label: str, named: bool, revised: bool = False) -> None:
        if len(items) > _MOST_GUARDS:
            return self._refuse(f"reads {label}, which is too long to check at every call")
        if isinstance(items, tuple | frozenset | set):
            self._queue += [(item, label, named) for item in items]
            if isinstance(items, set):
                self.guards.add((id(items), None), partial(frozenset, items), label)
        elif isinstance(items, dict):
            self.guards.add((id(items), None), partial(tuple, items), label, revised)
            for key in items:
                read = partial(dict.get, items, key, _UNSET)
                self._guard(items, (key,), read, label, named, revised)
        else:
            self.guards.add((id(items), None), partial(len, items), label)
            for at in range(len(items)):
                self._guard(items, at, partial(getitem, items, at), label, named)
