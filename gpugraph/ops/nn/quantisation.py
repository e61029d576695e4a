"""Simulated quantisation: the levels are whole numbers, but they are held and multiplied as floats.

A scale is the magnitude that the highest level stands for. A file's other quantising operators are
imported as these three.
"""

from __future__ import annotations

import math

from gpugraph import primitives as P
from gpugraph.backends.formula import Formula, Step
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.primitives.declare import chain
from gpugraph.primitives.upcasting import upcast

#: The values of `round_type`. Only the first reaches the lowest level, such as -128. The last is
#: ours, for what Paddle 1.8 does on a CPU: it clips like the second, and rounds like the first.
TO_EVEN, AWAY_FROM_ZERO, CLASSIC = 0, 1, 2
#: A scale of up to `TINY` has `NUDGE` added before it is inverted.
TINY, NUDGE = 1e-30, 1e-6


def _straight_through(g: Tensor, factor: Tensor) -> Tensor:
    """As in Paddle, the gradient ignores both the rounding and the clipping."""
    return P.multiply(g, factor)


_away_from_zero = chain(
    "quantize_away_from_zero",
    "x factor low high",
    Formula(4, (Step("clip", (0, 2, 3)), Step("multiply", (4, 1)), Step("round", (5,)))),
    x=_straight_through,
)
_to_even = chain(
    "quantize_to_even",
    "x factor low high half",
    Formula(
        5,
        (
            Step("multiply", (0, 1)),
            Step("clip", (5, 2, 3)),
            Step("multiply", (6, 4)),
            Step("round", (7,)),
            Step("add", (8, 8)),  # the nearest even number
            Step("subtract", (6, 9)),
            Step("abs", (10,)),
            Step("less_equal", (11, 4)),
            Step("round", (6,)),
            Step("where", (12, 9, 13)),
        ),
    ),
    x=_straight_through,
)


def highest_level(bit_length: int) -> int:
    if not 1 < bit_length <= 16:
        raise ArgumentError(f"bit_length is {bit_length}, expected 2 to 16")
    return (1 << bit_length - 1) - 1


def _along(scale: Tensor, x: Tensor, axis: int) -> Tensor:
    """`scale`, to broadcast with `x`. A negative axis means that all of `x` has one."""
    checks.floats("Scale", scale)
    rank = len(x._shape)
    if axis >= rank:
        raise ShapeError(f"quant_axis is {axis}, but X has shape {list(x._shape)}")
    count, wanted = math.prod(scale._shape), 1 if axis < 0 else x._shape[axis]
    if wanted != count:
        raise ShapeError(f"Scale has {count} values, expected {wanted} for quant_axis {axis}")
    shape = () if axis < 0 else (count, *[1] * (rank - axis - 1))
    return P.reshape(upcast(P.detach(scale)), shape)


def _factor(x: Tensor, scale: Tensor, axis: int, top: int) -> tuple[Tensor, Tensor]:
    """The scale and the levels to a unit, in Paddle's order: the last digit decides a tie."""
    scale = P.cast(_along(scale, x, axis), x._dtype)
    safe = P.where(P.less_equal(scale, TINY), P.add(scale, NUDGE), scale)
    return scale, P.multiply(P.divide(1, safe), top)


def unrounded(
    x: Tensor, scale: Tensor, *, quant_axis: int = 0, bit_length: int = 8, **_: int
) -> Tensor:
    """`quantize_linear` as a continuous function, which does not magnify small changes."""
    scale, factor = _factor(x, scale, quant_axis, highest_level(bit_length))
    return P.multiply(P.clip(x, P.negative(scale), scale), factor)


@operator("quantize_linear", "X Scale", "Y")
def quantize_linear(
    x: Tensor, scale: Tensor, *, quant_axis: int = 0, bit_length: int = 8, round_type: int = TO_EVEN
) -> Tensor:
    checks.floats("X", x)
    if round_type not in (TO_EVEN, AWAY_FROM_ZERO, CLASSIC):
        raise ArgumentError(f"round_type is {round_type}, expected 0, 1 or 2")
    wide, top = upcast(x), highest_level(bit_length)
    scale, factor = _factor(wide, scale, quant_axis, top)
    if round_type == AWAY_FROM_ZERO:
        return P.cast(_away_from_zero(wide, factor, P.negative(scale), scale), x._dtype)
    if round_type == TO_EVEN:
        return P.cast(_to_even(wide, factor, -top - 1, top, 0.5), x._dtype)
    high = P.multiply(scale, factor)
    return P.cast(_to_even(wide, factor, P.negative(high), high, 0.5), x._dtype)


def _dequantised(x: Tensor, scale: Tensor, axis: int, top: float) -> Tensor:
    factor = _along(scale, x, axis)
    out = P.multiply(P.cast(x, factor._dtype), factor)
    out = out if top == 1 else P.divide(out, top)
    return P.cast(out, x._dtype if x._dtype.kind == "f" else scale._dtype)


@operator("dequantize_linear", "X Scale", "Y")
def dequantize_linear(
    x: Tensor, scale: Tensor, *, quant_axis: int = 0, bit_length: int = 8
) -> Tensor:
    """The levels may be of an integer type."""
    return _dequantised(x, scale, quant_axis, highest_level(bit_length))


@operator("fake_dequantize_max_abs", "X Scale")
def fake_dequantize_max_abs(x: Tensor, scale: Tensor, *, max_range: float) -> Tensor:
    return _dequantised(x, scale, -1, max_range)
