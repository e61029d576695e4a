"""Arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import (
    activate,
    from_array,
    late_number,
    named,
    number,
    renamed,
    stopping,
    stored,
)
from gpugraph.ops import checks, methods
from gpugraph.ops.math import binary, unary
from gpugraph.ops.nn import residual
from gpugraph.ops.tensor import creation

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "brelu",
    "cast",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "elementwise_add",
    "elementwise_div",
    "elementwise_equal",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "elu",
    "equal",
    "erf",
    "exp",
    "floor",
    "gelu",
    "greater_equal",
    "greater_than",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "less_equal",
    "less_than",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsigmoid",
    "mish",
    "not_equal",
    "pow",
    "reciprocal",
    "relu",
    "relu6",
    "round",
    "rsqrt",
    "scale",
    "selu",
    "sigmoid",
    "sign",
    "sin",
    "soft_relu",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "square",
    "stanh",
    "sum",
    "sums",
    "swish",
    "tanh",
    "tanh_shrink",
    "thresholded_relu",
]


def _arithmetic(name: str, meaning: str) -> Callable[..., Tensor]:
    operator, adds = getattr(binary, name), name == "elementwise_add"

    def function(
        x: Tensor, y: Tensor, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Tensor:
        if adds and act == "relu" and (merged := residual.add_relu(x, y)) is not None:
            return merged
        return activate(operator(x, y, axis=axis), act)

    return named(function, name, f"`{meaning}`, with the lower rank aligned from `axis`.")


def _comparison(name: str, symbol: str) -> Callable[..., Tensor]:
    operator = getattr(binary, name)

    def function(x: Tensor, y: Tensor, cond: Tensor | None = None) -> Tensor:
        return stored(stopping(operator(x, y)), cond)

    return named(function, name, f"`x {symbol} y`, as booleans.")


def _logical(name: str) -> Callable[..., Tensor]:
    operator = getattr(binary, name)

    def function(
        x: Tensor, y: Tensor, out: Tensor | None = None, name: str | None = None
    ) -> Tensor:
        return stored(operator(x, y), out)

    return named(function, name, f"`x {name.removeprefix('logical_')} y`, of booleans.")


def _unary(name: str, meaning: str) -> Callable[..., Tensor]:
    operator: Callable[[Tensor], Tensor] = getattr(unary, name)

    def function(x: Tensor, name: str | None = None) -> Tensor:
        return operator(x)

    return named(function, name, f"{meaning}, for each element.")


elementwise_add = _arithmetic("elementwise_add", "x + y")
elementwise_sub = _arithmetic("elementwise_sub", "x - y")
elementwise_mul = _arithmetic("elementwise_mul", "x * y")
elementwise_div = _arithmetic("elementwise_div", "x / y")
elementwise_pow = _arithmetic("elementwise_pow", "x ** y")
elementwise_max = _arithmetic("elementwise_max", "max(x, y)")
elementwise_min = _arithmetic("elementwise_min", "min(x, y)")
elementwise_mod = _arithmetic("elementwise_mod", "x % y")
elementwise_floordiv = _arithmetic("elementwise_floordiv", "x // y")

equal = _comparison("equal", "==")
not_equal = _comparison("not_equal", "!=")
less_equal = _comparison("less_equal", "<=")
greater_than = _comparison("greater_than", ">")
greater_equal = _comparison("greater_equal", ">=")

logical_and = _logical("logical_and")
logical_or = _logical("logical_or")
logical_xor = _logical("logical_xor")

abs = _unary("abs", "The absolute value")
acos = _unary("acos", "The inverse cosine")
asin = _unary("asin", "The inverse sine")
atan = _unary("atan", "The inverse tangent")
ceil = _unary("ceil", "The next whole number up")
cos = _unary("cos", "The cosine")
erf = _unary("erf", "The error function")
exp = _unary("exp", "The exponential")
floor = _unary("floor", "The next whole number down")
log = _unary("log", "The natural logarithm")
logsigmoid = _unary("logsigmoid", "`log(sigmoid(x))`")
reciprocal = _unary("reciprocal", "`1 / x`")
relu = _unary("relu", "`max(x, 0)`")
round = _unary("round", "The nearest whole number, halves away from 0")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`")
sin = _unary("sin", "The sine")
softplus = _unary("softplus", "`log(1 + exp(x))`")
softsign = _unary("softsign", "`x / (1 + abs(x))`")
sqrt = _unary("sqrt", "The square root")
square = _unary("square", "`x * x`")
tanh = _unary("tanh", "The hyperbolic tangent")
tanh_shrink = _unary("tanh_shrink", "`x - tanh(x)`")


def less_than(
    x: Tensor, y: Tensor, force_cpu: bool | None = None, cond: Tensor | None = None
) -> Tensor:
    """`x < y`, as booleans."""
    return stored(stopping(binary.less_than(x, y)), cond)


def elementwise_equal(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """`x == y`, as booleans."""
    return stopping(binary.equal(x, y))


def sign(x: Any, name: str | None = None) -> Tensor:
    """-1, 0 or 1, for each element of a tensor or NumPy array."""
    return unary.sign(from_array(x))


def log1p(x: Tensor, out: Tensor | None = None, name: str | None = None) -> Tensor:
    """`log(1 + x)`, accurate for small `x`."""
    return stored(unary.log1p(x), out)


def logical_not(x: Tensor, out: Tensor | None = None, name: str | None = None) -> Tensor:
    """`not x`, of booleans."""
    return stored(unary.logical_not(x), out)


def relu6(x: Tensor, threshold: float = 6.0, name: str | None = None) -> Tensor:
    """`x`, clipped to between 0 and `threshold`."""
    return unary.relu6(x, threshold=number(threshold))


def leaky_relu(x: Tensor, alpha: float = 0.02, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `alpha * x`."""
    return unary.leaky_relu(x, alpha=number(alpha))


def elu(x: Tensor, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return unary.elu(x, alpha=number(alpha))


def _given(**attrs: float | None) -> dict[str, float]:
    return {name: number(value) for name, value in attrs.items() if value is not None}


def selu(
    x: Tensor, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Tensor:
    """`scale * elu(x, alpha)`, by default with the constants that keep the variance."""
    return unary.selu(x, **_given(scale=scale, alpha=alpha))


def brelu(x: Tensor, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None) -> Tensor:
    """`x`, clipped to between `t_min` and `t_max`."""
    return unary.brelu(x, t_min=number(t_min), t_max=number(t_max))


def soft_relu(x: Tensor, threshold: float = 40.0, name: str | None = None) -> Tensor:
    """`softplus(clip(x, -threshold, threshold))`."""
    return unary.soft_relu(x, threshold=number(threshold))


def stanh(
    x: Tensor, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Tensor:
    """`scale_b * tanh(scale_a * x)`."""
    return unary.stanh(x, scale_a=number(scale_a), scale_b=number(scale_b))


def thresholded_relu(x: Tensor, threshold: float | None = None) -> Tensor:
    """`x` where it exceeds `threshold`, by default 1, else 0."""
    return unary.thresholded_relu(x, **_given(threshold=threshold))


def hard_shrink(x: Tensor, threshold: float | None = None) -> Tensor:
    """`x` where its size exceeds `threshold`, by default 0.5, else 0."""
    return unary.hard_shrink(x, **_given(threshold=threshold))


def softshrink(x: Tensor, alpha: float | None = None) -> Tensor:
    """`x` moved toward 0 by at most `alpha`, by default 0.5."""
    return unary.softshrink(x, **_given(**{"lambda": alpha}))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""
    return unary.gelu(x, approximate=approximate)


def hard_sigmoid(
    x: Tensor, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Tensor:
    """`slope * x + offset`, clipped to between 0 and 1."""
    return unary.hard_sigmoid(x, slope=number(slope), offset=number(offset))


def mish(x: Tensor, threshold: float = 20, name: str | None = None) -> Tensor:
    """`x * tanh(softplus(x))`; above `threshold`, `softplus(x)` is taken to be `x`."""
    return unary.mish(x, threshold=number(threshold))


def hard_swish(
    x: Tensor,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Tensor:
    """`x * clip(x + offset, 0, threshold) / scale`."""
    return unary.hard_swish(
        x, threshold=number(threshold), scale=number(scale), offset=number(offset)
    )


def swish(x: Tensor, beta: float = 1.0, name: str | None = None) -> Tensor:
    """`x * sigmoid(x)`. Paddle drops `beta`, so its weights were trained without it."""
    if number(beta) != 1:
        warnings.warn("swish: beta has no effect, as in Paddle 1.8", stacklevel=2)
    return unary.swish(x)


def pow(x: Tensor, factor: float | Tensor = 1.0, name: str | None = None) -> Tensor:
    """`x ** factor`. No gradient flows to `factor`."""
    if isinstance(factor, Tensor):
        return binary.elementwise_pow(x, _setting(factor, x))
    return unary.pow(x, factor=number(factor))


def clip(x: Tensor, min: float, max: float, name: str | None = None) -> Tensor:
    """`x`, clipped to between `min` and `max`."""
    return renamed(unary.clip(x, min=late_number(min), max=late_number(max)), name)


def clamp(
    input: Tensor,
    min: float | Tensor | None = None,
    max: float | Tensor | None = None,
    output: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """`input`, clipped at either or both of `min` and `max`. No gradient flows to those."""
    if min is None and max is None:
        raise ArgumentError("clamp: expected min, max or both")
    if isinstance(min, int | float) and isinstance(max, int | float):
        return stored(clip(input, min, max), output)
    checks.tensor("clamp: input", input)
    for bound, limited in ((min, binary.elementwise_max), (max, binary.elementwise_min)):
        if isinstance(bound, Tensor):
            input = limited(input, _setting(bound, input))
        elif bound is not None:
            value = creation.fill_constant(shape=[1], dtype=input.dtype, value=number(bound))
            input = limited(input, value)
    return stored(input, output)


def scale(
    x: Tensor,
    scale: float | Tensor = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """`scale * x + bias`, or `scale * (x + bias)`. No gradient flows to `scale`."""
    bias = number(bias)
    if not isinstance(scale, Tensor):
        out = unary.scale(x, scale=number(scale), bias=bias, bias_after_scale=bias_after_scale)
    elif bias_after_scale:
        out = unary.scale(binary.elementwise_mul(x, _setting(scale, x)), bias=bias)
    else:
        out = binary.elementwise_mul(unary.scale(x, bias=bias), _setting(scale, x))
    if state.place is None:
        return activate(out, act)
    if act is not None:
        warnings.warn("scale: act has no effect, as in Paddle 1.8's dygraph mode", stacklevel=2)
    return out


def _setting(value: Tensor, like: Tensor) -> Tensor:
    return methods.astype(methods.detach(value), like.dtype)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another element type."""
    return methods.astype(x, dtype)


def sums(input: Tensor | Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """The sum of tensors of one shape."""
    return stored(binary.sum([input] if isinstance(input, Tensor) else list(input)), out)


def sum(x: Tensor | Sequence[Tensor]) -> Tensor:
    """The sum of tensors of one shape. `reduce_sum` adds up the elements of one."""
    return sums(x)
