"""Operators that select elements by position."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.layout import FreeLength, Index, Shape
from gpugraph.core.dtypes import FLOAT32, INT64, numpy_dtype
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.sequence.lod import in_range, rows_at
from gpugraph.primitives import table_rows
from gpugraph.primitives.calls import saved, with_node
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part

_WHOLE = (int, Integral, FreeLength)


def _position(bound: int, length: int) -> Any:
    """Where on an axis the bound of a forward slice falls."""
    if P.never_negative(bound):
        return 0 if P.never_negative(-bound) else P.least(bound, length)
    if P.never_negative(-bound - 1):
        return length - P.least(-bound, length)
    is_negative = P.least(P.greatest(-bound, 0), 1)
    return P.least(P.greatest(bound + is_negative * length, 0), length)


def _between(length: int, start: int, end: int, step: int) -> Any:
    """The positions of a slice. Going backward, an end of -1 is Paddle's way to include 0."""
    with_first = step < 0 and end == -1
    try:
        return range(length)[start : None if with_first else end : step]
    except TypeError:
        pass  # one of them is free
    if P.is_free(step) or (step < 0 and P.is_free(end) and not P.never_negative(end)):
        return P.span(P.opaque(step, end), P.opaque(step, end), step)
    if step < 0:
        # The same as a forward slice of the mirrored axis.
        first = _position(-1 - start, length)
        last = length if with_first else _position(-1 - end, length)
    else:
        first, last = _position(start, length), _position(end, length)
    # Where it is not needed, clipping would hide that two lengths are equal.
    ordered = P.never_negative(-first) or P.never_negative(last - length)
    distance = last - first if ordered else P.greatest(last - first, 0)
    return P.span(length - 1 - first if step < 0 else first, (distance - 1) // abs(step) + 1, step)


def _selection(shape: Shape, count: int, *settings: Any) -> tuple[Index, Shape | None]:
    """The index, and the result's shape if it loses axes.

    `settings` has `count` axes, as many starts, ends and steps, and then the axes to drop.
    """
    axes, starts, ends, steps = (settings[i * count : (i + 1) * count] for i in range(4))
    if 0 in steps:
        raise ArgumentError("a stride cannot be 0")
    if not all(isinstance(n, _WHOLE) for n in (*starts, *ends, *steps)):
        raise ArgumentTypeError(f"the bounds are {list(starts)} to {list(ends)}, expected integers")
    rank = len(shape)
    dropped = checks.axes(settings[4 * count :], rank)
    index = list(map(P.whole, shape))
    for axis, start, end, step in zip(checks.axes(axes, rank), starts, ends, steps, strict=True):
        length = shape[axis]
        if axis not in dropped:
            index[axis] = _between(length, start, end, step)
        elif P.may_fit(-length, start) and P.may_fit(start + 1, length):
            index[axis] = P.span(start % length, 1)
        else:
            raise OutOfRangeError(f"index {start} is outside axis {axis}, of length {length}")
    kept = tuple(P.count_of(at) for i, at in enumerate(index) if i not in dropped)
    return tuple(index), (kept or (1,)) if dropped else None


# A loop over time takes the same slices at every step.
_known_selection = functools.lru_cache(4096)(_selection)


def _slice(
    x: Tensor,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int],
    dropped: Sequence[int],
) -> Tensor:
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise ArgumentError(f"expected one start, end and stride for each of axes {list(axes)}")
    settings = *axes, *starts, *ends, *steps, *dropped
    is_plain = not x._place._infers_shapes and {int}.issuperset(map(type, settings))
    index, shape = (_known_selection if is_plain else _selection)(x._shape, len(axes), *settings)
    if x._shared is True:  # a view would copy all of the caller's array, not just this part
        out = P.slice(with_node(x, x._node), index)
        out._data = x._place._backend.copy(out._data)
    else:
        out = P.slice(x, index)
    return out if shape is None else P.reshape(out, shape)


_BOUNDS = {
    "StartsTensorList*": "starts",
    "StartsTensor": "starts",
    "EndsTensorList*": "ends",
    "EndsTensor": "ends",
}
_STRIDES = {"StridesTensorList*": "strides", "StridesTensor": "strides"}


@operator(
    "slice", "Input", overrides=_BOUNDS, paddle_axes=(6, 6), paddle_scalar=True, precision="follow"
)
def slice(
    x: Tensor,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    return _slice(x, axes, starts, ends, [1] * len(axes), decrease_axis)


@operator(
    "strided_slice", "Input", overrides=_BOUNDS | _STRIDES, paddle_axes=(6, 6), precision="follow"
)
def strided_slice(
    x: Tensor,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    return _slice(x, axes, starts, ends, strides, decrease_axis)


def check_positions(name: str, index: Tensor) -> None:
    checks.indices(name, index)
    if not index._shape or index._shape[1:] not in ((), (1,)):
        raise ShapeError(f"{name} has shape {list(index._shape)}, expected [n] or [n, 1]")


def without_repeats(rows: Tensor, length: int, what: str) -> Tensor:
    """The vector `rows` as int64, with `length` in the place of each that comes again later."""
    (count,), place = rows._shape, rows._place
    backwards = (P.span(count - 1, count, -1),)
    ids = in_range(P.cast(P.slice(rows, backwards), INT64), length, what)
    firsts, _ = place._backend.merge_rows(
        ids._data, P.full(place, (count, 1), 0, FLOAT32)._data, length
    )
    return _or_spare(P.slice(wrap(firsts, place), backwards), length)


_or_spare = one_pass(lambda rows, spare: P.where(P.less(rows, 0), spare, rows))


@operator("gather", "X Index", precision="follow", shares_lod="")
def gather(x: Tensor, index: Tensor, *, overwrite: bool = True) -> Tensor:
    """A repeated row gets the gradient of its last use with `overwrite`, and else of all."""
    checks.rank("X", x, 1, None, "at least one axis")
    check_positions("Index", index)
    count, what = index._shape[0], "gather: Index"
    rows = P.reshape(index, (count,))
    out = rows_at(x, rows, what)
    if not overwrite or count < 2 or out._node is None:
        return out
    shape, fixed = x._shape, saved(rows)

    def last_only(g: Tensor) -> Tensor:
        """The other uses add to a spare row."""
        length, updates = shape[0], P.reshape(g, (1, count, math.prod(shape[1:])))
        line = P.reshape(without_repeats(fixed, length, what), (1, count))
        total = P.scatter_add(updates, line, length + 1, what)
        return P.reshape(part(total, 1, 0, length), shape)

    return P.with_gradients(out, [(x, last_only)])


@one_pass
def _further(rows: Tensor, count: int, coordinate: Tensor, length: int) -> Tensor:
    """Merges one more axis into `count` rows. What is outside its axis must not land in another."""
    inside = (
        P.logical_and(P.greater_equal(x, 0), P.less(x, n))
        for x, n in ((rows, count), (coordinate, length))
    )
    return P.where(P.logical_and(*inside), P.multiply_add(rows, length, coordinate), -1)


def addressed(type: str, x: Tensor, index: Tensor) -> tuple[Tensor, Tensor, str]:
    """`x` with its first axes merged, the rows of that which `index` names, and an error's subject.

    The last axis of `index` holds positions on the first axes of `x`.
    """
    checks.indices("Index", index)
    checks.rank("Index", index, 1, None, "at least one axis")
    *outer, depth = index._shape
    if P.is_free(depth):
        raise ShapeError("the last axis of Index decides the result's rank, so it cannot be free")
    if depth > len(x._shape):
        raise ShapeError(f"Index has {depth} coordinates, expected at most {len(x._shape)}")
    lengths = x._shape[:depth]
    table = P.reshape(x, (math.prod(lengths), *x._shape[depth:]))
    what = f"{type}: Index"
    if depth == 0:
        return table, P.full(x._place, tuple(outer), 0, index._dtype), what
    if depth == 1:
        return table, P.reshape(index, tuple(outer)), what
    rows, *others = P.split(index, len(outer), [1] * depth)
    for axis, coordinate in enumerate(others, 1):
        rows = _further(rows, math.prod(lengths[:axis]), coordinate, lengths[axis])
    rows = P.reshape(rows, tuple(outer))
    return table, rows, f"{what}, as a row that is -1 if a coordinate is outside its axis,"


@operator("gather_nd", "X Index")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return rows_at(*addressed("gather_nd", x, index))


@operator("where", "Condition X Y", shares_lod="X", precision="follow")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    checks.booleans("Condition", condition)
    checks.same_dtype("Y", y, "X", x)
    checks.shape("Condition", condition, x._shape, "like X")
    checks.shape("Y", y, x._shape, "like X")
    return P.where(condition, x, y)


@operator("lookup_table_v2", "W Ids", paddle_dtypes="floats", reads_int64=True, shares_lod="Ids")
def lookup_table_v2(
    table: Tensor, ids: Tensor, *, padding_idx: int = -1, is_sparse: bool = False
) -> Tensor:
    checks.rank("W", table, 2, 2, "[vocabulary, width]")
    checks.indices("Ids", ids)
    what, node, shape = "lookup_table_v2: Ids", table._node, table._shape
    if is_sparse and state.recording and table.persistable and node and node.edges == ():
        flat = P.reshape(ids, (math.prod(ids._shape),))
        out = P.with_gradients(
            table_rows.take(table, ids, what),
            [(table, lambda g: table_rows.lookup_gradient(g, flat, shape, padding_idx, what))],
        )
    else:
        # Nothing keeps this alias, so a table that is updated in place need not be copied for it.
        out = rows_at(with_node(table, node), ids, what)
    if padding_idx == -1:
        return out
    return P.where(P.equal(P.reshape(ids, (*ids._shape, 1)), padding_idx), 0, out)


def _one_hot(x: Tensor, depth: int, dtype: int, lenient: bool, what: str) -> Tensor:
    checks.indices("X", x)
    (depth,) = checks.sizes("depth", [depth], 1)
    count = math.prod(x._shape)
    column = P.reshape(x, (count, 1))
    if lenient:
        classes = P.positions(x._place, depth, x._dtype)
        return P.cast(P.equal(column, classes), numpy_dtype(dtype))
    return P.scatter_add(
        P.full(x._place, (count, 1, 1), 1, numpy_dtype(dtype)), column, depth, what
    )


@operator("one_hot", overrides={"depth_tensor": "depth"})
def one_hot(
    x: Tensor, *, depth: int = -1, dtype: int = 5, allow_out_of_range: bool = False
) -> Tensor:
    checks.shape("X", x, (*x._shape[:-1], 1), "(fluid.one_hot takes any shape)")
    out = _one_hot(x, depth, dtype, allow_out_of_range, "one_hot: X")
    return P.reshape(out, (*x._shape[:-1], out._shape[1]))


@operator("one_hot_v2", overrides={"depth_tensor": "depth"})
def one_hot_v2(
    x: Tensor, *, depth: int = -1, dtype: int = 5, allow_out_of_range: bool = False
) -> Tensor:
    out = _one_hot(x, depth, dtype, allow_out_of_range, "one_hot_v2: X")
    return P.reshape(out, (*x._shape, out._shape[1]))
