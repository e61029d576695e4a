"""Paddle 2's running products and extremes, and its search. Each takes log(length) rounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT64, INT32, INT64, numpy_dtype
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.specs import like_input
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast


def _scanned(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each round combines with the result from twice as far back as the round before."""
    length, reach = x._shape[axis], 1
    for _ in range(max(len(range(length)) - 1, 0).bit_length()):
        done, later = P.split(x, axis, [reach, length - reach])
        x = P.concat([done, combine(part(x, axis, 0, length - reach), later)], axis)
        reach *= 2
    return P.identity(x)


@operator("cumprod", result=like_input, saved_for=2)
def cumprod(x: Tensor, *, dim: int) -> Tensor:
    checks.numbers("X", x)
    # A stretch in the middle may overflow float32 where no product from the start does.
    wide = x if x._dtype.kind in "iu" else P.cast(x, FLOAT64)
    return P.cast(_scanned(wide, checks.axis(dim, len(x._shape)), P.multiply), x._dtype)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = P.where(P.equal(a, b), 0, P.abs(P.subtract(a, b)))  # infinities too
    return P.add(P.maximum(a, b), P.log1p(P.exp(P.negative(gap))))


@operator("logcumsumexp", result=like_input, saved_for=2, paddle_dtypes="floats")
def logcumsumexp(x: Tensor, *, axis: int = -1) -> Tensor:
    checks.floats("X", x)
    return P.cast(_scanned(upcast(x), checks.axis(axis, len(x._shape)), _log_add_exp), x._dtype)


def _with_positions(x: Tensor, *, dtype: int, **_: Any) -> tuple[Spec, Spec]:
    return like_input(x), Spec(x._shape, numpy_dtype(dtype))


def _running_extreme(type: str, extreme: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(type, "x", "out indices", result=_with_positions, saved_for=2)
    def formula(x: Tensor, *, axis: int = -1, dtype: int = 3) -> tuple[Tensor, Tensor]:
        """Of equal values the last counts, and NaN beats every number."""
        checks.numbers("x", x)
        axis = checks.axis(axis, len(x._shape))
        out = _scanned(x, axis, extreme)
        line = tuple(n if i == axis else 1 for i, n in enumerate(x._shape))
        steps = P.reshape(P.positions(x._place, x._shape[axis], numpy_dtype(dtype)), line)
        is_record = P.logical_or(P.equal(x, out), P.not_equal(x, x))
        return out, _scanned(P.where(is_record, steps, 0), axis, P.maximum)


_running_extreme("cummax", P.maximum)
_running_extreme("cummin", P.minimum)


def _places(edges: Tensor, values: Tensor, *, out_int32: bool, **_: Any) -> Spec:
    return Spec(values._shape, INT32 if out_int32 else INT64)


@operator("searchsorted", "SortedSequence Values", result=_places, saved_for=2, shares_lod="Values")
def searchsorted(
    edges: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """How many edges lie below each value, or with `right` not above it. NaN is above all."""
    checks.numbers("SortedSequence", edges)
    checks.rank("SortedSequence", edges, 1, None, "at least one axis")
    checks.same_dtype("Values", values, "SortedSequence", edges)
    shape, length = values._shape, edges._shape[-1]
    if len(edges._shape) == 1:
        values = P.reshape(values, (math.prod(shape),))
    checks.shape("Values", values, (*edges._shape[:-1], *values._shape[-1:]), "for each sequence")
    edges, values = P.detach(edges), P.detach(values)
    count = P.full(values._place, values._shape, 0, INT64)
    for bit in reversed(range(len(range(length)).bit_length())):
        more = P.minimum(P.add(count, 2**bit), length)
        edge = pick(edges, P.subtract(more, 1), "searchsorted: an edge")
        count = P.where((P.greater if right else P.greater_equal)(edge, values), count, more)
    return P.cast(P.reshape(count, shape), INT32 if out_int32 else INT64)
