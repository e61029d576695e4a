"""Branches, loops and tensor arrays: operators of a static graph, or else Python's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from gpugraph.fluid._arguments import integer, number, stopping, stored
from gpugraph.fluid.layers import _blocks
from gpugraph.fluid.layers._tensor import concat, stack
from gpugraph.fluid.layers.utils import copy_mutable_vars
from gpugraph.ops import checks
from gpugraph.ops.math import predicates, unary
from gpugraph.static import arrays

__all__ = [
    "array_length",
    "array_read",
    "array_write",
    "case",
    "cond",
    "create_array",
    "increment",
    "is_empty",
    "switch_case",
    "tensor_array_to_tensor",
    "while_loop",
]

Branch = Callable[[], Any]
#: A list of tensors, or the variable of a tensor array.
Array = Any


def _holds(name: str, condition: Tensor) -> bool:
    checks.tensor(name, condition)
    if math.prod(condition._shape) != 1:
        raise ShapeError(f"{name} has shape {list(condition._shape)}, expected one element")
    return bool(condition.numpy().item())


def _check_callable(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentTypeError(f"{name} is a {type(function).__name__}, expected a function")


def cond(
    pred: Tensor,
    true_fn: Branch | None = None,
    false_fn: Branch | None = None,
    name: str | None = None,
) -> Any:
    """What `true_fn` returns if `pred` holds, else what `false_fn` does; None if that is None."""
    functions = [(lambda: None) if fn is None else fn for fn in (true_fn, false_fn)]
    _check_callable("cond: a branch", *functions)
    return _first_true("cond", [pred], functions)


def _first_true(what: str, conditions: Sequence[Tensor], functions: Sequence[Branch]) -> Any:
    """There is one more function than there are conditions, for when none holds."""
    if state.place is None:
        return _blocks.build_branches(what, conditions, functions)
    pairs = zip(conditions, functions, strict=False)
    return next((fn for x, fn in pairs if _holds(f"{what}: pred", x)), functions[-1])()


def _branches(name: str, pairs: Sequence[Any], default: Branch | None) -> list[tuple[Any, Branch]]:
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ArgumentTypeError(f"{name} must hold pairs, each with a function as its second item")
    if not pairs and default is None:
        raise ArgumentError(f"{name} is empty, and there is no default")
    _check_callable(f"{name}: a branch", *(function for _, function in pairs))
    if default is not None:
        _check_callable(f"{name}: the default", default)
    return list(pairs)


def case(
    pred_fn_pairs: Sequence[tuple[Tensor, Branch]],
    default: Branch | None = None,
    name: str | None = None,
) -> Any:
    """Call the first function whose condition holds, else `default`, else the last function."""
    pairs = _branches("case: pred_fn_pairs", list(pred_fn_pairs), default)
    otherwise = default or pairs.pop()[1]
    return _first_true("case", [x for x, _ in pairs], [*(fn for _, fn in pairs), otherwise])


def switch_case(
    branch_index: Tensor,
    branch_fns: Mapping[int, Branch] | Sequence[Branch] | Sequence[tuple[int, Branch]],
    default: Branch | None = None,
    name: str | None = None,
) -> Any:
    """Call the function at `branch_index`, else `default`, else the one with the highest index."""
    given: list[Any] = list(branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns)
    given = list(enumerate(given)) if all(map(callable, given)) else given
    pairs = _branches("switch_case: branch_fns", given, default)
    table = {integer(key): function for key, function in pairs}
    if len(table) < len(pairs):
        raise ArgumentError(f"switch_case: the indices {[key for key, _ in pairs]} repeat")
    otherwise = default or table.pop(max(table))
    if state.place is not None:
        return table.get(integer(branch_index), otherwise)()
    checks.indices("switch_case: branch_index", _blocks.variable("branch_index", branch_index))
    index: Any = branch_index
    conditions = [index == key for key in table]
    return _first_true("switch_case", conditions, [*table.values(), otherwise])


def while_loop(
    cond: Callable[..., Tensor],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> Sequence[Any]:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds; return them."""
    _check_callable("while_loop: cond or body", cond, body)
    if not isinstance(loop_vars, list | tuple):
        raise ArgumentTypeError("while_loop: loop_vars must be a list or a tuple")
    if not (count := len(loop_vars)):
        raise ArgumentError("while_loop: loop_vars is empty")

    def turn(values: Sequence[Any]) -> Sequence[Any]:
        returned = body(*values)
        values = returned if isinstance(returned, list | tuple) else [returned]
        if len(values) != count:
            raise ArgumentError(f"while_loop: body gave {len(values)} values, expected {count}")
        return values

    if state.place is None:
        # The body may edit the lists and dicts that it is given.
        _blocks.build_loop(cond, lambda: turn(copy_mutable_vars(loop_vars)), loop_vars)
        return loop_vars
    while _holds("while_loop: the result of cond", cond(*loop_vars)):
        loop_vars = turn(loop_vars)
    return loop_vars


def increment(x: Tensor, value: float = 1.0, in_place: bool = True) -> Tensor:
    """`x + value`, for one element: in `x` itself, or in a new tensor that passes no gradient."""
    result = unary.increment(x, step=number(value))
    if not in_place:
        return result
    if state.place is not None:
        result._node = x._node
    return stored(result, x)


def is_empty(x: Tensor, cond: Tensor | None = None) -> Tensor:
    """Whether `x` has no elements, with shape [1]."""
    return stored(stopping(predicates.is_empty(x)), cond)


def _checked(name: str, array: list[Tensor]) -> list[Tensor]:
    if not isinstance(array, list):
        raise ArgumentTypeError(f"{name}: the array is a {type(array).__name__}, expected a list")
    return array


def _position(name: str, i: Tensor, array: list[Tensor], spare: int = 0) -> int:
    position, length = integer(i), len(_checked(name, array))
    if not -length <= position < length + spare:
        raise OutOfRangeError(f"{name}: i is {position}, but the array has {length} items")
    return position


def create_array(dtype: Any) -> Array:
    """An empty tensor array, which in dygraph mode is a list."""
    if state.place is None:
        return arrays.create(dtype, f"{state.names('array')}.out")
    return []


def array_write(x: Tensor, i: Tensor, array: Array = None) -> Array:
    """`array`, or a new one, with `x` itself put at position `i` or appended there."""
    checks.tensor("array_write: x", x)
    if state.place is None:
        if array is None:
            array = arrays.create(x.dtype, f"{state.names('array_write')}.out")
        return arrays.write(_blocks.variable("array_write: x", x), i, array)
    array = [] if array is None else array
    position = _position("array_write", i, array, spare=1)
    if position == len(array):
        array.append(x)
    else:
        array[position] = x
    return array


def array_read(array: Array, i: Tensor) -> Any:
    """The tensor at position `i`."""
    if state.place is None:
        return arrays.read(array, i)
    return array[_position("array_read", i, array)]


def array_length(array: Array) -> Any:
    """The number of tensors, which in dygraph mode is a Python integer."""
    if state.place is None:
        return arrays.length(array)
    return len(_checked("array_length", array))


def tensor_array_to_tensor(
    input: Array, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> tuple[Tensor, Tensor]:
    """The tensors joined or stacked along `axis`, and each one's length on that axis."""
    if state.place is None:
        return arrays.to_tensor(input, integer(axis), bool(use_stack))
    joined = (stack if use_stack else concat)(_checked("tensor_array_to_tensor", input), axis)
    lengths = [x._shape[axis] if -len(x._shape) <= axis < len(x._shape) else 1 for x in input]
    return joined, to_variable(np.array(lengths, np.int64))
