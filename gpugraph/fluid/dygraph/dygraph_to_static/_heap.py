"""The Python state that some functions can reach, so that it can be compared and put back.

Both sides of a branch on a tensor run while the program is built. Each must start from the same
variables, lists and attributes, and whatever either changes has to be joined afterwards.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph.dygraph_to_static._source import codes_in, is_users
from gpugraph.fluid.dygraph.layers import Layer, Table

#: The value of a variable that has none.
UNSET: Any = type("Unset", (), {"__repr__": lambda self: "no value"})()
#: Larger arrays are taken to stay as they are.
_MOST_COMPARED_BYTES = 2**20


@dataclass(frozen=True)
class Name:
    """A variable: in a cell, or in a module's globals."""

    name: str
    cell: CellType | None
    namespace: dict[str, Any]

    def get(self) -> Any:
        try:
            return self.namespace[self.name] if self.cell is None else self.cell.cell_contents
        except (KeyError, ValueError):
            return UNSET

    def set(self, value: Any) -> None:
        if self.cell is None:
            _update(self.namespace, {self.name: self.get()}, {self.name: value})
        elif value is UNSET:
            del self.cell.cell_contents
        else:
            self.cell.cell_contents = value


class Opaque(NamedTuple):
    """The contents of something that a program cannot change, such as a set."""

    summary: Any


def _update(target: dict[Any, Any], old: dict[Any, Any], new: dict[Any, Any]) -> None:
    for key in old | new:
        if new.get(key, UNSET) is UNSET:
            target.pop(key, None)
        else:
            target[key] = new[key]


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or is_users(vars(module))


def contents(x: Any) -> Any:
    """A copy of what can change in `x`, or None if nothing is followed."""
    if isinstance(x, Name):
        return [x.get()]
    if isinstance(x, list):
        return list(x)
    if isinstance(x, dict):
        return None if isinstance(x, Table) else dict(x)
    if isinstance(x, set | deque):
        return Opaque(list(map(id, x)))
    if isinstance(x, np.ndarray):
        return Opaque(x.tobytes()) if x.nbytes <= _MOST_COMPARED_BYTES else None
    if isinstance(x, Tensor | ModuleType):
        return None
    is_followed = isinstance(x, Layer | SimpleNamespace) or _is_users_class(type(x))
    if is_followed and isinstance(own := getattr(x, "__dict__", None), dict):
        return {name: value for name, value in own.items() if not name.startswith("_gpugraph")}
    return None


def same(a: Any, b: Any) -> bool:
    """Whether two results of `contents` hold the very same objects."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(value is b[key] for key, value in a.items())
    if isinstance(a, list):
        return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
    return bool(a == b)


def put(x: Any, new: Any) -> None:
    if isinstance(new, Opaque) or same(old := contents(x), new):
        return
    if isinstance(x, Name):
        x.set(new[0])
    elif isinstance(x, list):
        x[:] = new
    else:
        _update(x if isinstance(x, dict) else vars(x), old, new)


def _key(x: Any) -> Any:
    if isinstance(x, Name):
        return (id(x.namespace), x.name) if x.cell is None else id(x.cell)
    return id(x)


def _reached(x: Any, held: Any) -> Iterable[Any]:
    if isinstance(x, FunctionType):
        code, namespace = x.__code__, x.__globals__
        if not is_users(namespace):
            return [getattr(x, "__wrapped__", None)]
        cells = zip(code.co_freevars, x.__closure__ or (), strict=True)
        used = {name for inner in codes_in(code) for name in inner.co_names}
        names = [*cells, *((name, None) for name in sorted(used))]
        modules = [vars(y) for name in used if isinstance(y := namespace.get(name), ModuleType)]
        members = [y[name] for y in filter(is_users, modules) for name in used if name in y]
        return [*(Name(name, cell, namespace) for name, cell in names), *members, x.__defaults__]
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if isinstance(x, partial):
        return x.func, x.args, x.keywords
    if isinstance(x, type):
        return [*vars(x).values(), *x.__bases__] if _is_users_class(x) else ()
    if isinstance(x, tuple | Table):
        return x.values() if isinstance(x, Table) else x
    if isinstance(held, dict):
        return [*held.values(), type(x)]
    return held if isinstance(held, list) else ()


class Heap(dict[Any, tuple[Any, Any]]):
    """Each object that can be reached from the roots, with its present contents."""

    def __init__(self, roots: Iterable[Any]) -> None:
        waiting, seen = list(roots), {}
        for x in waiting:
            if isinstance(x, int | float | str | None) or (key := _key(x)) in seen:
                continue
            seen[key] = x
            if (held := contents(x)) is not None:
                self[key] = x, held
            waiting += _reached(x, held)

    def now(self, *others: Any) -> Heap:
        """The same objects as they are now, and any that they or `others` have come to reach."""
        return Heap([*(x for x, _ in self.values()), *others])

    def restore(self) -> None:
        for x, held in self.values():
            put(x, held)
