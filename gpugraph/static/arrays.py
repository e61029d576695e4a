"""Tensor arrays in a program. An array's variable has the shape and type of an item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpugraph.core.dtypes import INT32, INT64, VarType
from gpugraph.errors import ArgumentTypeError, DTypeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import OPERATORS
from gpugraph.static import builder
from gpugraph.static.operator import Operator
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable

ARRAY = VarType.LOD_TENSOR_ARRAY


def _add(type: str, outs: Sequence[Variable], attrs: Any = None, **inputs: Variable) -> Variable:
    block, slots = current_block(), OPERATORS[type].outputs
    given = {slot: [block.own(x).name] for slot, x in inputs.items()}
    made = {slot.name: [block.own(x).name] for slot, x in zip(slots, outs, strict=True)}
    block.add(Operator(block, type, given, made, attrs))
    return outs[0]


def _new(shape: Sequence[int] | None, dtype: Any) -> Variable:
    return builder.temporary(current_block(), shape, dtype)


def checked(what: str, array: Any) -> Variable:
    """`array`, which starts empty even if `create_var` has declared it."""
    if not isinstance(array, Variable) or array.type != ARRAY:
        raise ArgumentTypeError(f"{what}: expected a tensor array, such as create_array gives")
    if array.op is None and not array.is_data and not array.persistable:
        with array.block.building(0):
            _add("create_array", [array], {"dtype": int(array.dtype)})
    return array


def _index(what: str, i: Any) -> Variable:
    if not isinstance(i, Variable):
        raise ArgumentTypeError(f"{what}: i must be a Variable, got {type(i).__name__}")
    if i._dtype.kind != "i":
        raise DTypeError(f"{what}: i is {i._dtype}, expected int64")
    if any(n not in (1, -1) for n in i.shape):
        raise ShapeError(f"{what}: i has shape {list(i.shape)}, expected one element")
    return i


def create(dtype: Any, name: str) -> Variable:
    array = Variable(current_block(), ARRAY, name, dtype=dtype)
    return _add("create_array", [array], {"dtype": int(array.dtype)})


def write(x: Variable, i: Any, array: Any) -> Variable:
    if x.type == ARRAY:
        raise ArgumentTypeError("array_write: x is a tensor array, expected a tensor")
    checked("array_write", array)
    _add("array_write", [array], Array=array, X=x, I=_index("array_write", i))
    if x._has_shape or not array._has_shape:
        array._describe_like(x)
        array.type = ARRAY
    return array  # type: ignore[no-any-return]


def read(array: Any, i: Any) -> Variable:
    item = _new(None, checked("array_read", array).dtype)
    item._describe_like(array)
    item.type = VarType.LOD_TENSOR
    return _add("array_read", [item], Array=array, I=_index("array_read", i))


def length(array: Any) -> Any:
    out = _add("array_length", [_new([1], INT64)], Array=checked("array_length", array))
    out.stop_gradient = True
    return out


def to_tensor(array: Any, axis: int = 0, use_stack: bool = False) -> tuple[Variable, Variable]:
    """The items joined, and the length of each along `axis`."""
    shape = None
    if checked("tensor_array_to_tensor", array)._has_shape:
        shape = list(array.shape)
        at = checks.axis(axis, len(shape) + use_stack)
        shape[at : at + (not use_stack)] = [-1]
    outs = _new(shape, array.dtype), _new([-1], INT32)
    _add("array_to_tensor", outs, {"axis": axis, "use_stack": use_stack}, Array=array)
    return outs


def _assigned(array: Variable) -> Variable:
    copy = _new(None, array.dtype)
    copy._describe_like(array)
    return _add("assign", [copy], X=checked("assign", array))


def _joined(xs: Sequence[Variable], axis: int = 0, use_stack: bool = False) -> Variable:
    if len(xs) != 1:
        raise ArgumentTypeError("a tensor array can be joined only by itself, not with others")
    return to_tensor(xs[0], axis, use_stack)[0]


def _summed(xs: Sequence[Variable]) -> Variable:
    """Position by position."""
    block, total = current_block(), _new(None, xs[0].dtype)
    total._describe_like(xs[0])
    names = [block.own(checked("sums", x)).name for x in xs]
    block.add(Operator(block, "array_sum", {"Array": names}, {"Out": [total.name]}))
    return total


def _sliced(array: Variable, *, decrease_axis: Sequence[int] = (), **attrs: Any) -> Variable:
    """`array[i]`, or `array[i:j]`."""

    def bound(name: str) -> Any:
        given = attrs[name] if isinstance(attrs[name], Variable) else attrs[name][0]
        at: Any = given if isinstance(given, Variable) else builder.as_variables([given])[0]
        return at.astype("int64")

    start = bound("starts")
    if decrease_axis:
        return read(array, start + (start < 0).astype("int64") * length(array))
    end, part = bound("ends"), _new(None, array.dtype)
    part._describe_like(array)
    return _add("array_slice", [part], Array=checked("slice", array), Start=start, End=end)


_FORMS: dict[str, Callable[..., Any]] = {
    "assign": _assigned,
    "concat": _joined,
    "stack": partial(_joined, use_stack=True),
    "sum": _summed,
    "slice": _sliced,
    "is_empty": lambda array: length(array) == 0,
}
builder.ON_ARRAYS.update(_FORMS)
