"""Operators that answer one question about a whole tensor."""

from __future__ import annotations

import math

from gpugraph import primitives as P
from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.primitives.one_pass import one_pass


def _any(flags: Tensor) -> Tensor:
    count = math.prod(flags._shape)
    if not count:
        return P.full(flags._place, (1,), False, BOOL)
    return P.reduce(P.reshape(flags, (count,)), "max", (0,))


def _all(flags: Tensor) -> Tensor:
    return P.logical_not(_any(P.logical_not(flags)))


def _nan(x: Tensor) -> Tensor:
    return P.not_equal(x, x)


def _infinite(x: Tensor) -> Tensor:
    if x._dtype.kind != "f":
        return P.full(x._place, x._shape, False, BOOL)
    return P.equal(P.abs(x), math.inf)


@operator("isnan", shares_lod="")
def isnan(x: Tensor) -> Tensor:
    return _any(_nan(x))


@operator("isinf", shares_lod="")
def isinf(x: Tensor) -> Tensor:
    return _any(_infinite(x))


@operator("isfinite", shares_lod="")
def isfinite(x: Tensor) -> Tensor:
    return P.logical_not(_any(P.logical_or(_nan(x), _infinite(x))))


@one_pass
def _close(x: Tensor, y: Tensor, rtol: float, atol: float) -> Tensor:
    size = P.abs(y)
    near = P.less_equal(P.abs(P.subtract(x, y)), P.multiply_add(size, rtol, atol))
    return P.logical_or(P.logical_and(near, P.less(size, math.inf)), P.equal(x, y))


@operator("allclose", "Input Other", shares_lod="")
def allclose(
    x: Tensor, y: Tensor, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    checks.floats("Input", x)
    checks.same_dtype("Other", y, "Input", x)
    checks.shape("Other", y, x._shape, "like Input")
    close = _close(x, y, rtol, atol)
    return _all(P.logical_or(close, P.logical_and(_nan(x), _nan(y))) if equal_nan else close)


@operator("is_empty", paddle_scalar=True, shares_lod="")
def is_empty(x: Tensor) -> Tensor:
    count = math.prod(x._shape)
    if P.is_free(count):
        return P.equal(P.numbers(x._place, [count], INT64), 0)
    return P.full(x._place, (1,), count == 0, BOOL)


@operator("size", "Input", shares_lod="", paddle_scalar=True)
def size(x: Tensor) -> Tensor:
    return P.numbers(x._place, [math.prod(x._shape)], INT64)
