"""Paddle 2's operators on batches of square matrices, by elimination one column at a time.

They never read a value on the host, so a singular matrix gives infinities or NaN, and no error.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast

_FACTS: dict[str, Any] = {"saved_for": 2, "paddle_dtypes": "floats", "shares_lod": ""}


def _batch(x: Tensor) -> Tensor:
    """[matrices, rows, columns], in at least float32."""
    return P.reshape(upcast(x), (math.prod(x._shape[:-2]), *x._shape[-2:]))


def _side(x: Tensor) -> int:
    checks.floats("the matrix", x)
    checks.rank("the matrix", x, 2, None, "[..., rows, columns]")
    checks.shape("the matrix", x, (*x._shape[:-1], x._shape[-2]), "since it must be square")
    return x._shape[-1]


def _eliminated(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting, on a batch of square matrices and further columns.

    Returns what becomes of those columns, and the factors of each determinant.
    """
    count, side, _ = rows._shape
    order = P.reshape(P.positions(rows._place, side, INT64), (1, side))
    factors = [P.full(rows._place, (count, 1), 1, rows._dtype)]
    for k in range(side):
        sizes = P.reshape(P.abs(P.detach(part(rows, 2, 0, 1))), (count, side))
        best = P.add(P.argmax(part(sizes, 1, k, side), False), k)
        swap = P.where(P.equal(order, k), best, P.where(P.equal(order, best), k, order))
        # A column that is done is dropped, so the current one is always the first.
        column, rest = P.split(P.gather(rows, swap, "pivot"), 2, [1, rows._shape[2] - 1])
        pivot = part(column, 1, k, k + 1)
        lead = P.divide(part(rest, 1, k, k + 1), pivot)
        # Under a pivot of 0 all is 0. Leaving that alone keeps the determinant at 0, not NaN.
        cleared = P.subtract(rest, P.multiply(column, P.where(P.equal(pivot, 0), 0, lead)))
        rows = P.where(P.reshape(P.equal(order, k), (1, side, 1)), lead, cleared)
        pivot = P.reshape(pivot, (count, 1))
        factors.append(P.where(P.equal(best, k), pivot, P.negative(pivot)))
    return rows, P.concat(factors, 1)


def _solved(x: Tensor, y: Tensor) -> Tensor:
    out = _eliminated(P.concat([_batch(x), _batch(y)], 2))[0]
    return P.cast(P.reshape(out, y._shape), x._dtype)


@operator("inverse", "Input", "Output", result=like_input, **_FACTS)
def inverse(x: Tensor) -> Tensor:
    identity = P.cast(P.constant(x._place, np.eye(_side(x), dtype=np.float32)), x._dtype)
    return _solved(x, P.broadcast_to(P.reshape(identity, _padded(identity, x)), x._shape))


def _padded(x: Tensor, like: Tensor) -> Shape:
    return (1,) * (len(like._shape) - len(x._shape)) + x._shape


@operator("solve", "X Y", result=lambda x, y: like_input(y), **_FACTS)
def solve(x: Tensor, y: Tensor) -> Tensor:
    """Each matrix of `y` holds the right-hand sides for that of `x`."""
    _side(x)
    checks.same_dtype("Y", y, "X", x)
    checks.shape("Y", y, (*x._shape[:-1], *y._shape[-1:]), "for the rows of X")
    return _solved(x, y)


def _one_each(x: Tensor) -> Spec:
    return spec(x._dtype, *(x._shape[:-2] or (1,)))


@operator("determinant", "Input", result=_one_each, paddle_scalar=True, **_FACTS)
def determinant(x: Tensor) -> Tensor:
    _side(x)
    product = P.reduce(_eliminated(_batch(x))[1], "prod", (1,))
    return P.cast(P.reshape(product, _one_each(x).shape), x._dtype)


@operator("slogdeterminant", "Input", result=lambda x: spec(x._dtype, 2, *x._shape[:-2]), **_FACTS)
def slogdeterminant(x: Tensor) -> Tensor:
    """The signs, and then the logarithms of the sizes."""
    _side(x)
    factors = _eliminated(_batch(x))[1]
    both = [P.reduce(P.sign(factors), "prod", (1,)), P.reduce(P.log(P.abs(factors)), "sum", (1,))]
    return P.cast(P.reshape(P.concat(both, 0), (2, *x._shape[:-2])), x._dtype)


@operator("cholesky", result=like_input, **_FACTS)
def cholesky(x: Tensor, *, upper: bool = False) -> Tensor:
    """It reads only the triangle that it fills."""
    side = _side(x)
    rest, columns = P.flip(_batch(x)) if upper else _batch(x), []
    for k in range(side):
        first = part(rest, 2, 0, 1)
        column = P.divide(first, P.sqrt(part(first, 1, 0, 1)))
        below = part(column, 1, 1, side - k)
        rest = part(part(rest, 1, 1, side - k), 2, 1, side - k)
        rest = P.subtract(rest, P.multiply(below, P.flip(below)))
        shape = (column._shape[0], side, 1)
        columns.append(P.unslice(column, shape, P.along(shape, 1, range(k, side))))
    lower = P.concat(columns, 2) if side else rest
    return P.cast(P.reshape(P.flip(lower) if upper else lower, x._shape), x._dtype)
