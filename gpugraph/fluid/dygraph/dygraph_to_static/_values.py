"""Variables that stand for what Python would hold in dygraph mode: numbers, arrays and lists."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpugraph.core.dtypes import var_type
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError, UnsupportedError
from gpugraph.fluid.dygraph.dygraph_to_static._source import is_ours
from gpugraph.ops.declare import OPERATORS
from gpugraph.static import arrays, builder
from gpugraph.static.variable import Variable

NUMBERS = bool, int, float


def apply(type: str, *inputs: Any, **attrs: Any) -> Any:
    result = OPERATORS[type].call(*inputs, **attrs)
    return result[0] if isinstance(result, tuple) else result


def asked_by_user(depth: int) -> bool:
    """Whether the function that many calls above the caller is the user's, or acts for it here."""
    module = sys._getframe(depth + 1).f_globals.get("__name__", "")
    return not is_ours(module) or module.startswith(__name__.rpartition(".")[0])


class HostArray(Variable):
    """What `x.numpy()` gives. Its arithmetic is NumPy's, where `1 / 2` is not 0."""

    def __getitem__(self, key: Any) -> Any:
        return host(super().__getitem__(key))

    def astype(self, dtype: Any) -> Any:
        return host(cast(self, np.dtype(dtype)))

    def item(self) -> Any:
        return as_number(self)

    def any(self: Any, axis: None = None, out: None = None) -> Any:
        return _reduced("reduce_any", self != 0, axis)

    def all(self: Any, axis: None = None, out: None = None) -> Any:
        return _reduced("reduce_all", self != 0, axis)

    def sum(self, axis: None = None, dtype: None = None, out: None = None) -> Any:
        return _reduced("reduce_sum", self + 0, axis)

    def mean(self: Any, axis: None = None, dtype: None = None, out: None = None) -> Any:
        return _reduced("reduce_mean", self / 1, axis)

    def max(self, axis: None = None, out: None = None) -> Any:
        return _reduced("reduce_max", self, axis)

    def min(self, axis: None = None, out: None = None) -> Any:
        return _reduced("reduce_min", self, axis)

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> Any:
        return host(apply("elementwise_max", self, -self), type(self))

    def __hash__(self) -> int:
        if asked_by_user(1):
            raise UnsupportedError("a key of a dict or a set cannot depend on a tensor")
        return object.__hash__(self)


class HostNumber(HostArray):
    """A Python number, which takes on the type of the array or tensor that it meets."""


def host(x: Any, kind: type[Variable] = HostArray) -> Any:
    """`x`, which nothing else may refer to, as that kind."""
    x.__class__ = kind
    state.translation.on_host.append(x)
    return x


def variable(x: Any, dtype: Any = None) -> Any:
    """Of a tensor, an array or a number."""
    if isinstance(x, Tensor):
        found = x if x._is_symbolic else state.translation.captured(x)
        return found if dtype is None or found._dtype == dtype else cast(found, dtype)
    array = np.array(x, dtype or dtype_of(x), ndmin=1)
    if isinstance(x, int) and abs(x) <= 2**24:  # which the operator's float holds exactly
        made = apply("fill_constant", shape=[1], dtype=var_type(array.dtype), value=int(x))
    else:
        made = builder.constant(array)
    return host(made, kind_of(x))


def cast(x: Tensor, dtype: Any) -> Any:
    """Always a new variable."""
    if x._dtype == dtype:
        return apply("assign", x)
    return apply("cast", x, in_dtype=x.dtype, out_dtype=var_type(dtype))


def is_value(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biuf"
    return isinstance(x, (Tensor, *NUMBERS))


def kind_of(x: Any) -> type[Variable]:
    if isinstance(x, Tensor):
        return type(x) if isinstance(x, HostArray) else Variable
    return HostArray if isinstance(x, np.ndarray | np.generic) else HostNumber


def dtype_of(x: Any) -> np.dtype[Any]:
    if isinstance(x, Tensor):
        return x._dtype
    return np.dtype(np.int64) if type(x) is int else np.asarray(x).dtype


def strongest(a: Any, b: Any) -> type[Variable]:
    return next(x for x in (Variable, HostArray, HostNumber) if x in (kind_of(a), kind_of(b)))


def common_type(a: Any, b: Any) -> np.dtype[Any]:
    """That of a tensor, or else of an array, unless the other's kind is higher, as float's is."""
    if kind_of(a) is not kind_of(b):
        strong, weak = map(dtype_of, (a, b) if kind_of(a) is strongest(a, b) else (b, a))
        if np.can_cast(weak, strong, "same_kind"):
            return strong
    return np.promote_types(dtype_of(a), dtype_of(b))


def _modulo(a: Variable, b: Variable) -> Any:
    """With the sign of `b`, whichever way the operator rounds."""
    return apply("elementwise_mod", apply("elementwise_add", apply("elementwise_mod", a, b), b), b)


def _floor_divide(a: Variable, b: Variable) -> Any:
    return apply("elementwise_div", apply("elementwise_sub", a, _modulo(a, b)), b)


def _binary(name: str, compute: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: HostArray, other: Any) -> Any:
        if not is_value(other):
            return NotImplemented
        kind, dtype = strongest(self, other), common_type(self, other)
        if name == "truediv" and kind is not Variable and dtype.kind != "f":
            dtype = np.dtype(np.float64)
        elif dtype.kind == "b":
            dtype = np.dtype(np.int64)
        a, b = variable(self, dtype), variable(other, dtype)
        return host(compute(b, a) if reflected else compute(a, b), kind)

    return method


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, f"elementwise_{name}") for name in ("add", "sub", "mul", "pow")},
    "truediv": partial(apply, "elementwise_div"),
    "mod": _modulo,
    "floordiv": _floor_divide,
}
for _name, _compute in _ARITHMETIC.items():
    setattr(HostArray, f"__{_name}__", _binary(_name, _compute, False))
    setattr(HostArray, f"__r{_name}__", _binary(_name, _compute, True))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(HostArray, f"__{_name}__", _binary(_name, getattr(Tensor, f"__{_name}__"), False))


def _reduced(type: str, x: Any, axis: None) -> Any:
    if axis is not None:
        raise UnsupportedError("NumPy's reductions convert only without an axis; use fluid.layers")
    return host(apply(type, x, reduce_all=True))


def as_number(x: Tensor, dtype: Any = None) -> Any:
    """The one element of `x`, by default as the Python number of its kind."""
    if math.prod(abs(n) for n in x._shape) != 1:
        raise ShapeError(f"expected a tensor of one element, got shape {list(x._shape)}")
    single = x if x._shape == (1,) else apply("reshape2", x, shape=[1])
    wide = {"b": np.bool_, "f": np.float64}.get(x._dtype.kind, np.int64)
    return host(cast(single, np.dtype(dtype or wide)), HostNumber)


def lengths(x: Variable) -> list[Any]:
    """`x.shape`, with a variable for each length that only a run can tell."""
    known = apply("shape", x) if -1 in x._shape else None
    return [as_number(known[axis]) if n < 0 else n for axis, n in enumerate(x._shape)]  # type: ignore[index]


@dataclass(eq=False, repr=False)
class Items:
    """At the start of a list, the items whose number depends on a tensor."""

    array: Variable
    kind: type[Variable]


class Unjoined(Items):
    """The items of a list that no array can hold, which matters only if it is used again."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error if name in ("array", "kind") else AttributeError(name)


def is_open(x: Any) -> bool:
    """Whether it is a list whose length depends on a tensor."""
    return isinstance(x, list | tuple) and any(isinstance(item, Items) for item in x)


def as_array(items: Sequence[Any], dtype: Any = None) -> Items:
    """A list as a tensor array. The array that it starts with stays as it is."""
    first = items[0] if is_open(items[:1]) else None
    rest = items[first is not None :]
    if first is not None and not rest:
        return first  # type: ignore[no-any-return]
    kinds = {(kind_of(x), dtype_of(x)) if is_value(x) else None for x in rest}
    kinds |= {(first.kind, first.array._dtype)} if first else set()
    if None in kinds or len({x[1] for x in kinds if x}) > 1:
        raise UnsupportedError(
            "a list whose length or index depends on a tensor must hold tensors or numbers of one "
            "type, and grow at its end"
        )
    kind, dtype = (kind_of(rest[0]), dtype_of(rest[0])) if rest else (Variable, dtype)
    array = apply("assign", first.array) if first else arrays.create(dtype, state.names("list"))
    for item in map(variable, rest):
        shape = array._shape if array._has_shape else item._shape
        arrays.write(item, arrays.length(array), array)
        if len(shape) == len(item._shape):
            array._reshape(common_shape(shape, item._shape))
    return Items(array, kind)


def common_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    return tuple(m if m == n else -1 for m, n in zip(a, b, strict=True))
