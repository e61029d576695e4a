"""Gives Tensor its arithmetic, comparisons, indexing and `backward`, all as operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, cast

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.precision import HALVES, is_float
from gpugraph.core.dtypes import FLOAT32, INT32, VarType, var_type
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, OutOfRangeError
from gpugraph.ops import autograd
from gpugraph.ops.math import binary, unary
from gpugraph.ops.tensor import creation, indexing, shapes

#: Stands for an open end of a slice, so that a traced slice fits any length.
_FAR = 2**31 - 1
_DIVISIONS = ("/", "//", "%")

Method = Callable[[Tensor, Any], Any]


def _number(value: Any, symbol: str) -> float | None:
    """`value` as a Python number, or None if it is not one."""
    if isinstance(value, np.generic | np.ndarray):
        if value.size != 1:
            raise ArgumentTypeError(
                f"cannot use {symbol} on a Tensor and a NumPy array; convert it with to_variable"
            )
        value = value.item()
    return value if isinstance(value, int | float) else None


def _holds(x: Tensor, number: float) -> bool:
    """Whether the tensor's type can stand for the number: floats may round, integers may not."""
    dtype = x._data.dtype
    if is_float(dtype):
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= number <= high and number % 1 == 0


def _constant_like(x: Tensor, number: float) -> Tensor:
    dtype = VarType.FP32 if x._dtype in HALVES and state.amp is not None else x.dtype
    if x._is_symbolic and state.place is None:  # in the program of `x`, whichever is the default
        with switched(block=state.block or cast(Any, x).block.program.current_block()):
            return creation.fill_constant(shape=[1], dtype=dtype, value=number)
    return creation.fill_constant(shape=[1] if x._shape else [], dtype=dtype, value=number)


def _promote(right: Tensor, left: Tensor) -> Tensor:
    """Paddle 1.6 gives the right operand the left's type. That is safe for masks and integers."""
    is_static = left._is_symbolic or right._is_symbolic
    if is_static and right._dtype != left._dtype:  # static graphs always do so
        return astype(right, left.dtype)
    if is_float(right._dtype) or right._dtype == left._dtype:
        return right
    safe = is_float(left._dtype) or np.can_cast(right._dtype, left._dtype)
    return astype(right, left.dtype) if safe else right


def _arithmetic(
    symbol: str,
    operator: Callable[..., Tensor],
    with_number: Callable[[Tensor, float], Tensor | None] | None = None,
    reflected: bool = False,
    primitive: Callable[..., Tensor] | None = None,
) -> Method:
    # Paddle divides by a number through its reciprocal, which rounds differently.
    plain_numbers = () if symbol == "/" else (float, int)

    def method(self: Tensor, other: Any) -> Any:
        x, place = self._data, self._place
        # Between like floats, and with nobody listening, the operator would add only checks
        # to the same kernel.
        if (
            primitive is not None
            and x.dtype is FLOAT32
            and place is state.place
            and state.tracer is state.amp  # both are None
            and not listeners
        ):
            if isinstance(other, Tensor):
                y = other._data
                if other._place is place and y.dtype is FLOAT32 and y.shape == x.shape:
                    return primitive(self, other)
            elif type(other) in plain_numbers and other:  # `scale` adds no zero, so -0.0 stays
                return primitive(self, other)
        if isinstance(other, Tensor):
            if x.dtype is not other._data.dtype:
                other = _promote(other, self)
        else:
            number = _number(other, symbol)
            if number is None:
                return NotImplemented
            if not _holds(self, number):
                raise DTypeError(
                    f"cannot use {symbol} on a tensor of {self._dtype} and {number}; "
                    "convert the tensor with .astype('float32')"
                )
            if symbol in _DIVISIONS and not reflected and not is_float(self._dtype) and number == 0:
                raise ArgumentError(f"cannot use {symbol} to divide integers by zero")
            if with_number is not None and (out := with_number(self, number)) is not None:
                return out
            other = _constant_like(self, number)
        return operator(other, self) if reflected else operator(self, other)

    return method


def _comparison(symbol: str, operator: Callable[..., Tensor]) -> Method:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, Tensor):
            number = _number(other, symbol)
            if number is None:
                return NotImplemented
            if not _holds(self, number):
                self = astype(self, "float64")
            other = _constant_like(self, number)
        elif other._data.dtype != self._data.dtype:
            other = _promote(other, self)
        return operator(self, other)

    return method


def _divide_by_number(x: Tensor, number: float) -> Tensor | None:
    return unary.scale(x, scale=1 / number) if is_float(x._dtype) and number != 0 else None


def astype(self: Tensor, dtype: Any) -> Tensor:
    """The values converted to another element type."""
    return unary.cast(self, in_dtype=self.dtype, out_dtype=var_type(dtype))


def detach(self: Tensor) -> Tensor:
    """The same values, cut off from the gradients of this tensor."""
    if self._is_symbolic:
        copy = unary.assign(self)
        copy.stop_gradient = True
        return copy
    with switched(recording=False, place=self._place):
        return unary.assign(self)


_PLAIN = {int, type(None), type(Ellipsis)}


def _position(value: Any) -> Any:
    """An integer, or a static graph's variable, which the operator reads as it runs."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, Tensor) and value._is_symbolic and value._shape in ((), (1,), (-1,)):
        return value if value._dtype == INT32 else astype(value, "int32")
    if isinstance(value, np.integer) or (isinstance(value, Tensor) and value._shape in ((), (1,))):
        return value.__index__()
    raise ArgumentTypeError(
        f"a Tensor is indexed by integers, slices, None and ..., not {type(value).__name__}; "
        "use layers.gather to pick rows"
    )


def _is_step(step: Any) -> bool:
    return step is not None and (isinstance(step := _position(step), Tensor) or step != 1)


def _parsed(rank: int, keeps_picked: bool, items: Iterable[Any]) -> tuple[Any, Any, list[int]]:
    """The operator that takes these items of a key, its attributes, and the axes to add then."""
    items = list(items)
    spare = rank - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise OutOfRangeError(f"too many indices for a tensor of {rank} axes")
    axes, starts, ends, strides = [], [], [], []
    dropped: list[int] = []
    added: list[int] = []
    # Once a slice has a step, dygraph mode keeps the axes that integers pick from.
    stepped = any(isinstance(item, slice) and _is_step(item.step) for item in items)
    axis = 0
    for item in items:
        if item is None:
            added.append(axis - len(dropped) + len(added))
            continue
        if item is Ellipsis:
            axis += spare
            continue
        if isinstance(item, slice):
            step = 1 if item.step is None else _position(item.step)
            if (is_late := isinstance(step, Tensor)) and (item.start is None or item.stop is None):
                raise ArgumentError("a slice whose step is a Variable needs a start and an end")
            backward = not is_late and step < 0
            first, last = (-1, -_FAR) if backward else (0, _FAR)
            starts.append(first if item.start is None else _position(item.start))
            stop = last if item.stop is None else _position(item.stop)
            # Going backwards, the operator reads -1 as the start of the axis; Python, as its end.
            ends.append(_FAR if backward and isinstance(stop, int) and stop == -1 else stop)
        else:
            step, start = 1, _position(item)
            starts.append(start)
            ends.append(_FAR if isinstance(start, int) and start == -1 else start + 1)
            if stepped and keeps_picked:
                added.append(axis - len(dropped) + len(added))
            dropped.append(axis)
        axes.append(axis)
        strides.append(step)
        axis += 1
    if dropped and len(dropped) == rank:
        added = added[:-1]  # a single element has shape [1] already
    attrs = {"axes": axes, "starts": starts, "ends": ends, "decrease_axis": dropped}
    if stepped:
        return indexing.strided_slice, attrs | {"strides": strides}, added
    return (indexing.slice, attrs, added) if axes else (unary.assign, {}, added)


@lru_cache(4096)
def _parsed_plain(rank: int, *items: Any) -> tuple[Any, Any, list[int]]:
    return _parsed(rank, True, (slice(*x) if type(x) is tuple else x for x in items))


def _getitem(self: Tensor, key: Any) -> Tensor:
    items, rank = key if isinstance(key, tuple) else (key,), len(self._shape)
    # A loop over time takes the same slices at every step.
    plain, types = [], set[type]()
    for item in items:
        if type(item) is slice:
            item = item.start, item.stop, item.step
            types.update(map(type, item))
        else:
            types.add(type(item))
        plain.append(item)
    if types <= _PLAIN and state.tracer is None and not self._is_symbolic:
        operator, attrs, added = _parsed_plain(rank, *plain)
    else:
        keeps_picked = not self._is_symbolic or state.translation is not None
        operator, attrs, added = _parsed(rank, keeps_picked, items)
    out: Tensor = operator(self, **attrs)
    return shapes.unsqueeze2(out, axes=added) if added else out


_add = _arithmetic(
    "+", binary.elementwise_add, lambda x, n: unary.scale(x, bias=n), primitive=P.add
)
_multiply = _arithmetic(
    "*", binary.elementwise_mul, lambda x, n: unary.scale(x, scale=n), primitive=P.multiply
)

_METHODS: dict[str, Callable[..., Any]] = {
    "__add__": _add,
    "__radd__": _add,
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "__sub__": _arithmetic(
        "-", binary.elementwise_sub, lambda x, n: unary.scale(x, bias=-n), primitive=P.subtract
    ),
    "__rsub__": _arithmetic(
        "-", binary.elementwise_sub, lambda x, n: unary.scale(x, scale=-1, bias=n), reflected=True
    ),
    "__truediv__": _arithmetic("/", binary.elementwise_div, _divide_by_number, primitive=P.divide),
    "__rtruediv__": _arithmetic("/", binary.elementwise_div, reflected=True),
    "__pow__": _arithmetic("**", binary.elementwise_pow, lambda x, n: unary.pow(x, factor=n)),
    "__rpow__": _arithmetic("**", binary.elementwise_pow, reflected=True),
    "__floordiv__": _arithmetic("//", binary.elementwise_floordiv),
    "__mod__": _arithmetic("%", binary.elementwise_mod),
    "__neg__": lambda self: unary.scale(self, scale=-1),
    "__eq__": _comparison("==", binary.equal),
    "__ne__": _comparison("!=", binary.not_equal),
    "__lt__": _comparison("<", binary.less_than),
    "__le__": _comparison("<=", binary.less_equal),
    "__gt__": _comparison(">", binary.greater_than),
    "__ge__": _comparison(">=", binary.greater_equal),
    "__getitem__": _getitem,
    "astype": astype,
    "detach": detach,
    "backward": autograd.backward,
}

for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
