"""What rewritten code calls as `_gg`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from gpugraph.core.modes import state
from gpugraph.core.tensor import Parameter, Tensor, to_variable
from gpugraph.errors import Error, UnsupportedError
from gpugraph.fluid.dygraph.dygraph_to_static import _source
from gpugraph.fluid.dygraph.dygraph_to_static import _values as V
from gpugraph.fluid.dygraph.dygraph_to_static._flow import (
    Counted,
    and_,
    for_,
    if_,
    item,
    iterable,
    length,
    not_,
    or_,
    truth,
    while_,
)
from gpugraph.fluid.dygraph.dygraph_to_static._heap import contents
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.static.variable import Variable

__all__ = ["and_", "for_", "if_", "iterable", "not_", "or_", "truth", "while_"]


def asserted(condition: Any) -> Any:
    """A program does not check what is asserted of tensors."""
    return isinstance(condition, Variable) or condition


def handling() -> None:
    """An `except` must not hide a failed conversion, or handle one branch's error in both."""
    error = sys.exc_info()[1]
    is_unset = isinstance(error, NameError) and state.translation.unset
    if isinstance(error, Error) or is_unset or hasattr(error, "is_conditional"):
        raise error  # type: ignore[misc]


class _Indexed:
    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        return item(self._items, index)


def indexed(x: Any) -> Any:
    return _Indexed(x) if isinstance(x, list | tuple) else x


def fixed(x: Any) -> Any:
    """`x`, for a use that needs its items in Python."""
    if V.is_open(x):
        raise UnsupportedError(
            "the length of this list depends on a tensor, so it can only be appended to, indexed, "
            "looped over, counted, or joined with concat or stack"
        )
    return x


def _is_conditional() -> bool:
    return state.translation is not None and state.translation.depth > 0


def changed(x: Any) -> Any:
    """`x`, of which an attribute or an item is about to be set."""
    if _is_conditional() and contents(x) is None and not isinstance(x, Tensor):
        raise UnsupportedError(
            f"this {type(x).__name__} cannot be changed in a branch or a loop on a tensor; use a "
            "variable, a list, a dict or an attribute of a layer"
        )
    return fixed(x)


def unspent(x: Any) -> Any:
    if _is_conditional() and isinstance(x, Iterator):
        raise UnsupportedError("an iterator cannot be advanced in a branch or a loop on a tensor")
    return x


def _range(*bounds: Any) -> Any:
    numbers = [V.as_number(x, "int64") if isinstance(x, Variable) else x for x in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    count = stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step)
    return Counted(count, lambda i: start + i * step)


def _enumerate(items: Any, start: Any = 0) -> Any:
    if isinstance(items := iterable(items), Counted):
        return Counted(items.length, lambda i: (start + i, items.at(i)))
    return enumerate(items, start)


def _reversed(items: Any) -> Any:
    if isinstance(items := iterable(items), Counted):
        return Counted(items.length, lambda i: items.at(items.length - 1 - i))
    return reversed(items)


def _zip(*given: Any, strict: bool = False) -> Any:
    parts = list(map(iterable, given))
    if not any(isinstance(x, Counted) for x in parts):
        return zip(*parts, strict=strict)
    parts = [x if isinstance(x, Counted) else Counted(len(x), partial(item, [*x])) for x in parts]
    shortest = _extreme(min, *(x.length for x in parts))
    return Counted(shortest, lambda i: tuple(x.at(i) for x in parts))


def _extreme(which: Any, *given: Any) -> Any:
    def better(a: Any, b: Any) -> Any:
        return if_(b < a if which is min else b > a, lambda: b, lambda: a)

    return functools.reduce(better, iterable(given[0]) if len(given) == 1 else given)


def _isinstance(x: Any, kinds: Any) -> bool:
    if isinstance(x, V.HostArray):
        x = np.zeros(1, x._dtype).item() if isinstance(x, V.HostNumber) else np.zeros(1)
    return isinstance(x, kinds)


def _copied(kind: type, x: Any) -> Any:
    return kind(x if kind is list and V.is_open(x) else iterable(x))


def _to_variable(value: Any, name: str | None = None, zero_copy: bool | None = None) -> Any:
    if isinstance(value, V.HostArray):
        return V.cast(value, value._dtype)
    return value if isinstance(value, Tensor) else V.host(V.variable(np.asarray(value)), Variable)


#: What stands in for Python's functions when an argument depends on a tensor.
_BUILT_IN: dict[Any, Callable[..., Any]] = {
    bool: truth,
    enumerate: _enumerate,
    float: partial(V.as_number, dtype="float64"),
    int: partial(V.as_number, dtype="int64"),
    isinstance: _isinstance,
    len: length,
    list: partial(_copied, list),
    max: partial(_extreme, max),
    min: partial(_extreme, min),
    range: _range,
    reversed: _reversed,
    tuple: partial(_copied, tuple),
    zip: _zip,
}
_OURS = sys.modules[__name__]


def _is_late(x: Any) -> bool:
    return isinstance(x, Variable | Counted) or V.is_open(x)


def _as_array(x: Any) -> Any:
    return V.as_array(x).array if V.is_open(x) else x


def _library_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _source.is_ours(str(getattr(function, "__module__", None))):
        arguments = {name: _as_array(x) for name, x in kwargs.items()}
        return partial(function, *map(_as_array, args), **arguments)
    stand_in = _BUILT_IN.get(function) if isinstance(function, type | BuiltinFunctionType) else None
    if stand_in is not None and any(map(_is_late, args)):
        return partial(stand_in, *args, **kwargs)
    if args and (function is next or function is setattr):
        (unspent if function is next else changed)(args[0])
    asks = (function is hasattr and len(args) == 2) or (function is getattr and len(args) == 3)
    if asks and (id(args[0]), args[1]) in state.translation.optional:
        raise UnsupportedError(f"whether the attribute {args[1]} is set depends on a tensor")
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_last = name == "pop" and not args and isinstance(owner, list) and not V.is_open(owner[-1:])
    if function is not print and name not in ("append", "extend", "copy") and not is_last:
        for x in (owner, *args, *kwargs.values()):
            fixed(x)
    return partial(function, *args, **kwargs)


def converted(function: Any) -> Any:
    """A function of the user's as rewritten, or else None."""
    if isinstance(function, type):
        return None
    if isinstance(function, Layer) and type(function).__call__ is Layer.__call__:
        return function  # it asks the translation to call `forward`
    if isinstance(function, MethodType):
        inner = converted(function.__func__)
        return inner and MethodType(inner, function.__self__)
    if isinstance(function, partial):
        return (inner := converted(function.func)) and partial(
            inner, *function.args, **function.keywords
        )
    if not isinstance(function, FunctionType):
        method = getattr(type(function), "__call__", None)  # noqa: B004
        return converted(MethodType(method, function)) if isinstance(method, FunctionType) else None
    if _source.is_users(function.__globals__):
        return _source.converted(function, _OURS)
    # A decorator such as `no_grad` calls the rewritten function instead.
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None or (inner := converted(wrapped)) is None:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    changed = {name: CellType(inner) for name, cell in cells if cell.cell_contents is wrapped}
    return _source.rebuilt(function, function.__code__, changed)


def bound(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call to make in place of this one."""
    if state.translation is None or state.place is not None:
        return partial(function, *args, **kwargs)
    if function is to_variable:
        return partial(_to_variable, *args, **kwargs)
    if isinstance(function, MethodType):
        x: Any = function.__self__
        if function.__func__ is Tensor.numpy and isinstance(x, Variable | Parameter):
            return lambda: V.host(V.cast(x, x._dtype))
        if function.__func__ is Layer.__call__:
            return partial(function, *args, **kwargs)
        if isinstance(x, Tensor) and function.__name__ == "set_value":
            raise UnsupportedError("set_value cannot be converted: pass such state in and out")
    if (found := converted(function)) is None:
        return _library_call(function, *args, **kwargs)
    return partial(found, *args, **kwargs)
