"""The operators that own programs, and the tensor arrays that loops fill.

An inner program has no weights. It is fed, by position, everything that it reads from outside, so
passes over the outer program see an operator like any other. A condition is read on the host: where
it follows from shapes and constants, `compile` plans the path that is taken.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from typing import cast

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from gpugraph.graph.program import Op, Program
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator
from gpugraph.ops.math import binary
from gpugraph.ops.tensor import shapes

ARRAY_OPERATORS = frozenset(
    {"create_array", "array_write", "array_read", "array_length", "array_slice", "array_to_tensor"}
)
#: Those of graph/ranking.py, which files have under the same names.
RANKING_OPERATORS = frozenset(
    {"lod_rank_table", "max_sequence_len", "lod_tensor_to_array", "array_to_lod_tensor"}
    | {"shrink_rnn_memory", "reorder_lod_tensor_by_rank", "split_lod_tensor", "merge_lod_tensor"}
)
CONTROL_OPERATORS = frozenset(
    {"if", "loop", "select_input", "array_sum", *ARRAY_OPERATORS, *RANKING_OPERATORS}
)
#: A longer loop is not unrolled into a plan, which would take long to make.
_MOST_UNROLLED = 128
_LONGEST_ARRAY = 2**24


def inner_programs(op: Op) -> dict[str, Program]:
    return {name: value for name, value in op.attrs.items() if isinstance(value, Program)}


def every_op(program: Program) -> Iterator[Op]:
    """The program's operators, and those of its inner programs."""
    for op in program.ops:
        yield op
        for inner in inner_programs(op).values():
            yield from every_op(inner)


class TensorArray(Tensor):
    """A list that never changes. It passes between operators as a tensor without elements."""

    __slots__ = ("items",)
    #: None where a later position was written first.
    items: tuple[Tensor | None, ...]


def _array(like: Tensor, items: Sequence[Tensor | None]) -> TensorArray:
    array = cast(TensorArray, wrap(like._data, like._place, TensorArray))
    array.items = tuple(items)
    return array


def _anew(x: Tensor) -> Tensor:
    if isinstance(x, TensorArray):
        return _array(x, x.items)
    return with_lod(P.identity(x), lod_of(x))


def _number(name: str, x: Tensor) -> int:
    return int(numbers_in(name, [x], 1)[0])


def _run(program: Program, feeds: Sequence[Tensor]) -> list[Tensor]:
    assert state.place is not None
    with switched(tracer=None):
        return program._run(state.place, feeds, {})


@operator("if", "Cond X*?", "Out*", shares_lod="")
def branch(
    condition: Tensor, xs: Sequence[Tensor] | None = None, *, then: Program, otherwise: Program
) -> list[Tensor]:
    with switched(tracer=None):
        chosen = then if _number("the condition", condition) else otherwise
    return [_anew(out) for out in _run(chosen, xs or ())]


def check_unrolled(turn: int) -> None:
    if turn == _MOST_UNROLLED and isinstance(state.place, RecordingPlace):
        raise UnknownValueError("it is too long to plan")


@operator("loop", "State* X*?", "Out*", shares_lod="")
def loop(
    states: Sequence[Tensor], xs: Sequence[Tensor] | None = None, *, body: Program
) -> list[Tensor]:
    """`body` maps the states and `xs` to the next states, for as long as the first one is true."""
    with switched(tracer=None):
        for turn in count():
            if not _number("the condition", states[0]):
                break
            check_unrolled(turn)
            states = _run(body, [*states, *(xs or ())])
    return [_anew(out) for out in states]


def _position(name: str, index: Tensor, length: int) -> int:
    checks.indices(name, index)
    with switched(tracer=None):
        at = _number(name, index)
    if not 0 <= at < length:
        raise OutOfRangeError(f"{name} is {at}, expected at least 0 and less than {length}")
    return at


@operator("select_input", "X* Mask", shares_lod="X")
def select_input(xs: Sequence[Tensor], mask: Tensor) -> Tensor:
    return _anew(xs[_position("Mask", mask, len(xs))])


def _items(array: Tensor) -> tuple[Tensor | None, ...]:
    if not isinstance(array, TensorArray):
        raise ArgumentTypeError("Array is a tensor, expected a tensor array")
    return array.items


def _item(array: Tensor, at: int) -> Tensor:
    if (item := _items(array)[at]) is None:
        raise OutOfRangeError(f"nothing was written to position {at} of the array")
    return item


def written_items(array: Tensor) -> list[Tensor]:
    if not (items := [_item(array, at) for at in range(len(_items(array)))]):
        raise ShapeError("the array is empty")
    return items


@operator("create_array", "")
def create_array(*, dtype: int) -> Tensor:
    assert state.place is not None
    return _array(P.constant(state.place, np.zeros(0, np.float32)), ())


@operator("array_write", "Array X I")
def array_write(array: Tensor, x: Tensor, index: Tensor) -> Tensor:
    items, at = _items(array), _position("I", index, _LONGEST_ARRAY)
    return _array(array, (*items[:at], *[None] * (at - len(items)), x, *items[at + 1 :]))


@operator("array_read", "Array I")
def array_read(array: Tensor, index: Tensor) -> Tensor:
    return _anew(_item(array, _position("I", index, len(_items(array)))))


@operator("array_length", "Array")
def array_length(array: Tensor) -> Tensor:
    return P.constant(array._place, np.array([len(_items(array))], np.int64))


@operator("array_slice", "Array Start End")
def array_slice(array: Tensor, start: Tensor, end: Tensor) -> Tensor:
    with switched(tracer=None):
        return _array(array, _items(array)[_number("Start", start) : _number("End", end)])


@operator("array_sum", "Array*")
def array_sum(arrays: Sequence[Tensor]) -> Tensor:
    """Position by position."""
    places = ([x for x in xs if x is not None] for xs in zip_longest(*map(_items, arrays)))
    with switched(tracer=None):
        sums = [with_lod(binary.sum(xs), lod_of(xs[0])) if xs else None for xs in places]
    return _array(arrays[0], sums)


@operator("array_to_tensor", "Array", "Out OutIndex")
def array_to_tensor(
    array: Tensor, *, axis: int = 0, use_stack: bool = False
) -> tuple[Tensor, Tensor]:
    """The items joined, and the length that each has along `axis`."""
    items = written_items(array)
    with switched(tracer=None):
        out = (shapes.stack if use_stack else shapes.concat)(items, axis=axis)
    lengths = [x._shape[axis] if -len(x._shape) <= axis < len(x._shape) else 1 for x in items]
    return out, P.constant(array._place, np.array(lengths, np.int32))
