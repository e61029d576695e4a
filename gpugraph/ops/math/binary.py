"""Operators on two tensors that broadcast: arithmetic, comparison and logic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core.tensor import Tensor
from gpugraph.errors import DTypeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.math.unary import dead_end
from gpugraph.primitives.one_pass import one_pass

Check = Callable[[str, Tensor], None]


def aligned_shape(small: Shape, rank: int, axis: int) -> Shape | None:
    """`small` padded with ones to `rank`, starting at `axis`; None if it does not fit there."""
    start = rank - len(small) if axis == -1 else axis
    padded = (1,) * start + small + (1,) * (rank - start - len(small))
    return padded[:rank] if start >= 0 and all(n == 1 for n in padded[rank:]) else None


def align(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Paddle's broadcasting: the operand of lower rank is matched from `axis` of the other."""
    swap = len(y._shape) > len(x._shape)
    large, small = (y, x) if swap else (x, y)
    shape = aligned_shape(small._shape, len(large._shape), axis)
    if shape is None or any(
        a != b and a != 1 and b != 1 and not P.may_equal([a], [b])
        for a, b in zip(large._shape, shape, strict=True)
    ):
        where = "the last axis" if axis == -1 else f"axis {axis}"
        raise ShapeError(
            f"Y has shape {list(y._shape)}, which does not broadcast with X's {list(x._shape)} "
            f"when aligned at {where}; reshape one of them or change axis"
        )
    if shape[len(shape) - len(small._shape) :] != small._shape:
        small = P.reshape(small, shape)
    return (small, large) if swap else (large, small)


def _binary(
    type: str,
    function: Callable[[Tensor, Tensor], Tensor],
    check: Check | None = checks.numbers,
    **facts: Any,
) -> Callable[..., Tensor]:
    @operator(type, "X Y", **facts)
    def formula(x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        a, b = x._data, y._data
        if a.dtype is not b.dtype:
            checks.same_dtype("Y", y, "X", x)
        if check is not None:
            check("X", x)
        if a.shape != b.shape:
            x, y = align(x, y, axis)
        return function(x, y)

    return formula


def _integers(name: str, x: Tensor) -> None:
    if x._dtype.kind not in "iu":
        raise DTypeError(f"{name} is {x._dtype}, expected integers; use floor(x / y) for floats")


def _divisible(name: str, x: Tensor) -> None:
    """Paddle refuses narrow integers too; dividing uint8 pixels by 255 would give zeros."""
    if x._data.dtype.kind != "f" and x._data.dtype.itemsize < 4:
        raise DTypeError(
            f"{name} is {x._dtype}, expected floats, int32 or int64; use .astype('float32')"
        )


def _modulo(x: Tensor, y: Tensor) -> Tensor:
    """In Paddle 1.8 the result has the divisor's sign for floats, the dividend's for integers."""
    if x._dtype.kind == "f":
        return dead_end(P.remainder(x, y), x, y)
    return P.subtract(x, P.multiply(P.divide(x, y), y))


@one_pass
def _near(x: Tensor, y: Tensor) -> Tensor:
    """In Paddle, floats that differ by less than 1e-8 are equal."""
    return P.logical_or(P.equal(x, y), P.less(P.abs(P.subtract(x, y)), 1e-8))


_far = one_pass(lambda x, y: P.logical_not(_near(x, y)))


def _is_exact(x: Tensor) -> bool:
    return x._dtype.kind != "f" or x._dtype.itemsize == 2


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return (P.equal if _is_exact(x) else _near)(x, y)


def _not_equal(x: Tensor, y: Tensor) -> Tensor:
    return (P.not_equal if _is_exact(x) else _far)(x, y)


elementwise_add = _binary("elementwise_add", P.add, precision="follow")
elementwise_sub = _binary("elementwise_sub", P.subtract, precision="follow")
elementwise_mul = _binary("elementwise_mul", P.multiply, precision="follow")
elementwise_div = _binary("elementwise_div", P.divide, _divisible, magnifies=True)
elementwise_pow = _binary("elementwise_pow", P.power, magnifies=True)
elementwise_max = _binary("elementwise_max", P.maximum, precision="follow")
elementwise_min = _binary("elementwise_min", P.minimum, precision="follow")
elementwise_mod = _binary("elementwise_mod", _modulo)
elementwise_floordiv = _binary("elementwise_floordiv", P.divide, _integers)

equal = _binary("equal", _equal, None)
not_equal = _binary("not_equal", _not_equal, None)
less_than = _binary("less_than", P.less, None)
less_equal = _binary("less_equal", P.less_equal, None)
greater_than = _binary("greater_than", P.greater, None)
greater_equal = _binary("greater_equal", P.greater_equal, None)


def _logical(type: str, function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    @operator(type, "X Y", paddle_dtypes="any")
    def formula(x: Tensor, y: Tensor) -> Tensor:
        checks.booleans("X", x)
        checks.booleans("Y", y)
        return function(*align(x, y, -1))

    return formula


logical_and = _logical("logical_and", P.logical_and)
logical_or = _logical("logical_or", P.logical_or)
logical_xor = _logical("logical_xor", P.logical_xor)


@operator("sum", "X*")
def sum(xs: list[Tensor]) -> Tensor:
    total, *others = [x for x in xs if 0 not in x._shape] or xs  # as Paddle skips empty ones
    checks.numbers("X", total)
    for i, x in enumerate(others, 1):
        checks.same_dtype(f"X[{i}]", x, "X[0]", total)
        checks.shape(f"X[{i}]", x, total._shape, "like X[0]")
        total = P.add(total, x)
    return total if others else P.identity(total)
