"""Elementwise primitives. At kinks and ties the gradients are Paddle's."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpugraph.backends.formula import DTYPES, Formula, Step
from gpugraph.backends.layout import DType
from gpugraph.backends.precision import BFLOAT16, is_float, name_of
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.declare import chain, elementwise
from gpugraph.primitives.one_pass import one_pass

Function = Callable[..., Tensor]

equal = elementwise("equal", "x y")
not_equal = elementwise("not_equal", "x y")
less = elementwise("less", "x y")
less_equal = elementwise("less_equal", "x y")
greater = elementwise("greater", "x y")
greater_equal = elementwise("greater_equal", "x y")
logical_and = elementwise("logical_and", "x y")
logical_or = elementwise("logical_or", "x y")
logical_xor = elementwise("logical_xor", "x y")
logical_not = elementwise("logical_not", "x")
remainder = elementwise("remainder", "x y")

where: Function = elementwise(
    "where",
    "condition x y",
    x=lambda g, condition: where(condition, g, 0),
    y=lambda g, condition: where(condition, 0, g),
)
#: `value` where `x > y`, else 0.
keep_above: Function = chain(
    "keep_above",
    "value x y zero",
    Formula(4, (Step("greater", (1, 2)), Step("where", (4, 0, 3)))),
    value=lambda g, x, y: keep_above(g, x, y, 0),
)
#: `value` where `low < x < high`, else 0.
keep_between: Function = chain(
    "keep_between",
    "value x low high zero",
    Formula(
        5,
        (
            Step("greater", (1, 2)),
            Step("less", (1, 3)),
            Step("logical_and", (5, 6)),
            Step("where", (7, 0, 4)),
        ),
    ),
    value=lambda g, x, low, high: keep_between(g, x, low, high, 0),
)


def _zero(g: Tensor) -> Tensor:
    return multiply(g, 0)


_divisor_gradient = one_pass(lambda g, y, out: negative(divide(multiply(g, out), y)))
_unless_above = one_pass(lambda g, x, y: where(greater(x, y), 0, g))
_abs_gradient = one_pass(lambda g, x: multiply(g, sign(x)))
_log1p_gradient = one_pass(lambda g, x: divide(g, add(x, 1)))
_sqrt_gradient = one_pass(lambda g, out: divide(multiply(g, 0.5), out))
_rsqrt_gradient = one_pass(
    lambda g, out: multiply(multiply(g, -0.5), multiply(multiply(out, out), out))
)
_leaky_gradient = one_pass(lambda g, x, slope: where(greater(x, 0), g, multiply(g, slope)))

add = elementwise("add", "x y", x=lambda g: g, y=lambda g: g)
negative: Function = elementwise("negative", "x", x=lambda g: negative(g))
subtract = elementwise("subtract", "x y", x=lambda g: g, y=lambda g: negative(g))
multiply: Function = elementwise(
    "multiply", "x y", x=lambda g, y: multiply(g, y), y=lambda g, x: multiply(g, x)
)
divide: Function = elementwise(
    "divide",
    "x y",
    x=lambda g, y: divide(g, y),
    y=_divisor_gradient,
)
multiply_add = elementwise(
    "multiply_add",
    "x y z",
    x=lambda g, y: multiply(g, y),
    y=lambda g, x: multiply(g, x),
    z=lambda g: g,
)
power: Function = elementwise(
    "power",
    "x y",
    x=lambda g, x, y: multiply(
        multiply(g, y), power(x, subtract(y, 1) if isinstance(y, Tensor) else y - 1)
    ),
    y=lambda g, x, out: multiply(multiply(g, out), log(x)),
)
maximum = elementwise(
    "maximum",
    "x y",
    x=lambda g, x, y: keep_above(g, x, y, 0),
    y=_unless_above,
)
minimum = elementwise(
    "minimum",
    "x y",
    x=lambda g, x, y: keep_above(g, y, x, 0),
    y=lambda g, x, y: _unless_above(g, y, x),
)

sign = elementwise("sign", "x", x=_zero)
floor = elementwise("floor", "x", x=_zero)
ceil = elementwise("ceil", "x", x=_zero)
round = elementwise("round", "x", x=_zero)
abs = elementwise("abs", "x", x=_abs_gradient)
exp = elementwise("exp", "x", x=lambda g, out: multiply(g, out))
log = elementwise("log", "x", x=lambda g, x: divide(g, x))
log1p = elementwise("log1p", "x", x=_log1p_gradient)
sqrt = elementwise("sqrt", "x", x=_sqrt_gradient)
rsqrt = elementwise("rsqrt", "x", x=_rsqrt_gradient)
sin: Function = elementwise("sin", "x", x=lambda g, x: multiply(g, cos(x)))
cos: Function = elementwise("cos", "x", x=lambda g, x: negative(multiply(g, sin(x))))
asin = elementwise("asin", "x", x=lambda g, x: multiply(g, rsqrt(subtract(1, multiply(x, x)))))
acos = elementwise(
    "acos", "x", x=lambda g, x: negative(multiply(g, rsqrt(subtract(1, multiply(x, x)))))
)
atan = elementwise("atan", "x", x=lambda g, x: divide(g, multiply_add(x, x, 1)))
#: `value * (1 - y * y)`.
_times_tanh_slope: Function = chain(
    "times_tanh_slope",
    "value y one",
    Formula(3, (Step("multiply", (1, 1)), Step("subtract", (2, 3)), Step("multiply", (0, 4)))),
    value=lambda g, y: _times_tanh_slope(g, y, 1),
    y=lambda g, value, y: multiply(multiply(g, value), multiply(y, -2)),
)
#: `value * y * (1 - y)`.
_times_sigmoid_slope: Function = chain(
    "times_sigmoid_slope",
    "value y one",
    Formula(3, (Step("multiply", (0, 1)), Step("subtract", (2, 1)), Step("multiply", (3, 4)))),
    value=lambda g, y: _times_sigmoid_slope(g, y, 1),
    y=lambda g, value, y: multiply(multiply(g, value), multiply_add(y, -2, 1)),
)


def tanh_gradient(g: Tensor, out: Tensor) -> Tensor:
    return _times_tanh_slope(g, out, 1)


def sigmoid_gradient(g: Tensor, out: Tensor) -> Tensor:
    return _times_sigmoid_slope(g, out, 1)


tanh = elementwise("tanh", "x", x=tanh_gradient)
sigmoid = elementwise("sigmoid", "x", x=sigmoid_gradient)
erf = elementwise(
    "erf",
    "x",
    x=lambda g, x: multiply(multiply(g, 2 / math.sqrt(math.pi)), exp(negative(multiply(x, x)))),
)
#: `exp(max(x, floor))`, differentiated as if the floor were not there.
floored_exp = chain(
    "floored_exp",
    "x floor",
    Formula(2, (Step("maximum", (0, 1)), Step("exp", (2,)))),
    x=lambda g, out: multiply(g, out),
)

relu = elementwise("relu", "x", x=lambda g, out: keep_above(g, out, 0, 0))
clip = elementwise(
    "clip", "x low high", x=lambda g, out, low, high: keep_between(g, out, low, high, 0)
)
leaky_relu = elementwise("leaky_relu", "x slope", x=_leaky_gradient)


@one_pass
def _swish_gradient(g: Tensor, x: Tensor, beta: float) -> Tensor:
    scaled = multiply(x, beta)
    gate = sigmoid(scaled)
    return multiply(multiply(g, gate), multiply_add(scaled, subtract(1, gate), 1))


@one_pass
def _hard_swish_gradient(
    g: Tensor, x: Tensor, threshold: float, scale: float, offset: float
) -> Tensor:
    shifted = add(x, offset)
    slope = add(clip(shifted, 0, threshold), keep_between(x, shifted, 0, threshold, 0))
    return multiply(g, divide(slope, scale))


swish = elementwise("swish", "x beta", x=_swish_gradient)
hard_swish = elementwise("hard_swish", "x threshold scale offset", x=_hard_swish_gradient)

_CASTS = {
    dtype: elementwise(f"to_{name_of(dtype)}", "x", x=lambda g, x_dtype: cast(g, x_dtype))
    if is_float(dtype)
    else elementwise(f"to_{dtype.name}", "x")
    for dtype in (*DTYPES, BFLOAT16)
}


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` itself if it has that dtype already."""
    return x if x._dtype == dtype else _CASTS[dtype](x)
