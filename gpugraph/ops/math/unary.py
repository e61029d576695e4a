"""Operators that map each element of one tensor: activations, scaling and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.formula import Formula
from gpugraph.backends.precision import BFLOAT16
from gpugraph.core.dtypes import FLOAT64, array_dtype
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks, mixing
from gpugraph.ops.declare import operator
from gpugraph.primitives.calls import saved
from gpugraph.primitives.declare import chain
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.upcasting import upcast


def _plain(
    type: str,
    function: Callable[[Tensor], Tensor],
    check: Callable[[str, Tensor], None] = checks.floats,
    **facts: Any,
) -> Callable[[Tensor], Tensor]:
    @operator(type, activation=True, **facts)
    def formula(x: Tensor) -> Tensor:
        check("X", x)
        return function(x)

    return formula


def dead_end(out: Tensor, *inputs: Tensor) -> Tensor:
    """`out`, which passes no gradient on but, as in Paddle, takes one if an input does."""
    if state.recording and out._dtype.kind == "f" and any(x._node for x in inputs):
        out.stop_gradient = False
    return out


@one_pass
def soft_plus(x: Tensor) -> Tensor:
    """log(1 + exp(x)) without overflow, in a form whose derivatives are also right at 0."""
    positive = P.greater(x, 0)
    return P.add(P.where(positive, x, 0), P.log1p(P.exp(P.where(positive, P.negative(x), x))))


_doubled_product = one_pass(lambda g, x: P.add(half := P.multiply(g, x), half))
_times_itself = chain("squared", "x same", Formula.single("multiply", 2), x=_doubled_product)
_soft_fraction = one_pass(lambda x: P.divide(x, P.add(P.abs(x), 1)))
_softsign_gradient = one_pass(lambda g, x: P.divide(P.divide(g, size := P.add(P.abs(x), 1)), size))
_scaled_tanh = one_pass(lambda x, inner, outer: P.multiply(P.tanh(P.multiply(x, inner)), outer))
_clipped_soft_plus = one_pass(lambda x, low, high: soft_plus(P.clip(x, low, high)))
_only_above = one_pass(lambda x, limit: P.where(P.less_equal(x, limit), 0, x))
_only_beyond = one_pass(lambda x, limit: P.where(P.less_equal(P.abs(x), limit), 0, x))
_clipped_line = one_pass(lambda x, slope, offset: P.clip(P.add(P.multiply(x, slope), offset), 0, 1))


def squared(x: Tensor) -> Tensor:
    """`x * x`, whose gradient takes one pass and not three."""
    return _times_itself(x, x)


def _softsign(x: Tensor) -> Tensor:
    out, fixed = _soft_fraction(P.detach(x)), saved(x) if x._node else x
    return P.with_gradients(out, [(x, lambda g: _softsign_gradient(g, fixed))])


def _exponential(x: Tensor) -> Tensor:
    return P.exp(x) if x._dtype.kind == "f" else P.cast(P.exp(P.cast(x, FLOAT64)), x._dtype)


abs = _plain("abs", P.abs, checks.numbers, precision="follow")
sign = _plain("sign", P.sign, checks.numbers, paddle_dtypes="floats")
square = _plain("square", squared, checks.numbers)
logical_not = _plain("logical_not", P.logical_not, checks.booleans, paddle_dtypes="any")
acos = _plain("acos", P.acos)
asin = _plain("asin", P.asin)
atan = _plain("atan", P.atan)
ceil = _plain("ceil", P.ceil)
cos = _plain("cos", P.cos)
erf = _plain("erf", P.erf)
exp = _plain("exp", _exponential, checks.numbers, paddle_dtypes="floats")
floor = _plain("floor", P.floor)
log = _plain("log", P.log, magnifies=True)
log1p = _plain("log1p", P.log1p)
logsigmoid = _plain("logsigmoid", one_pass(lambda x: P.negative(soft_plus(P.negative(x)))))
reciprocal = _plain("reciprocal", lambda x: P.divide(1, x), magnifies=True)
relu = _plain("relu", P.relu, precision="follow")
round = _plain("round", P.round)
rsqrt = _plain("rsqrt", P.rsqrt, magnifies=True)
sigmoid = _plain("sigmoid", P.sigmoid, takes_halves=True)
sin = _plain("sin", P.sin)
softplus = _plain("softplus", soft_plus)
softsign = _plain("softsign", _softsign)
sqrt = _plain("sqrt", P.sqrt)
tanh = _plain("tanh", P.tanh, precision="follow")
tanh_shrink = _plain("tanh_shrink", one_pass(lambda x: P.subtract(x, P.tanh(x))))


@operator("relu6", activation=True, precision="follow")
def relu6(x: Tensor, *, threshold: float = 6.0) -> Tensor:
    checks.floats("X", x)
    return P.clip(x, 0, threshold)


@operator("leaky_relu", activation=True, precision="follow")
def leaky_relu(x: Tensor, *, alpha: float = 0.02) -> Tensor:
    checks.floats("X", x)
    return P.leaky_relu(x, alpha)


@one_pass
def _exponential_linear(x: Tensor, alpha: float, lowest: float) -> Tensor:
    positive = P.greater(x, 0)
    return P.where(positive, x, P.multiply_add(P.exp(P.where(positive, 0, x)), alpha, lowest))


@operator("elu", activation=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    checks.floats("X", x)
    return _exponential_linear(x, alpha, -alpha)


@operator("selu", activation=True)
def selu(
    x: Tensor, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Tensor:
    checks.floats("X", x)
    return P.multiply(_exponential_linear(x, alpha, -alpha), scale)


@operator("brelu", activation=True)
def brelu(x: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    checks.floats("X", x)
    return P.clip(x, t_min, t_max)


@operator("soft_relu", activation=True)
def soft_relu(x: Tensor, *, threshold: float = 40.0) -> Tensor:
    checks.floats("X", x)
    return _clipped_soft_plus(x, -threshold, threshold)


@operator("stanh", activation=True)
def stanh(x: Tensor, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    checks.floats("X", x)
    return _scaled_tanh(x, scale_a, scale_b)


@operator("thresholded_relu", activation=True)
def thresholded_relu(x: Tensor, *, threshold: float = 1.0) -> Tensor:
    checks.floats("X", x)
    return _only_above(x, threshold)


@operator("hard_shrink", activation=True)
def hard_shrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    checks.floats("X", x)
    return _only_beyond(x, threshold)


@one_pass
def _shrunk(x: Tensor, by: float) -> Tensor:
    moved = P.subtract(x, P.multiply(P.sign(P.detach(x)), by))
    return P.where(P.less_equal(P.abs(x), by), 0, moved)


@operator("softshrink", activation=True)
def softshrink(x: Tensor, *, lambda_: float = 0.5) -> Tensor:
    checks.floats("X", x)
    if lambda_ < 0:
        raise ArgumentError(f"alpha is {lambda_}, expected at least 0")
    return _shrunk(x, lambda_)


@one_pass
def _gelu(x: Tensor) -> Tensor:
    return P.multiply(x, P.multiply_add(P.erf(P.multiply(x, math.sqrt(0.5))), 0.5, 0.5))


@one_pass
def _approximate_gelu(x: Tensor) -> Tensor:
    root = math.sqrt(2 / math.pi)
    curve = P.tanh(P.multiply(x, P.multiply_add(P.multiply(x, x), 0.044715 * root, root)))
    return P.multiply(x, P.multiply_add(curve, 0.5, 0.5))


#: By the names that a product's epilogue has for them.
GELUS = {"gelu": _gelu, "approximate_gelu": _approximate_gelu}


@operator("gelu", activation=True, precision="follow")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    checks.floats("X", x)
    return P.cast((_approximate_gelu if approximate else _gelu)(upcast(x)), x._dtype)


@operator("hard_sigmoid", activation=True, precision="follow")
def hard_sigmoid(x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    checks.floats("X", x)
    return _clipped_line(x, slope, offset)


@operator("hard_swish", activation=True, precision="follow")
def hard_swish(
    x: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    checks.floats("X", x)
    return P.hard_swish(x, threshold, scale, offset)


@operator("swish", activation=True, precision="follow")
def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
    checks.floats("X", x)
    return P.swish(x, beta)


@one_pass
def _mish(x: Tensor, threshold: float) -> Tensor:
    return P.multiply(x, P.tanh(P.where(P.greater(x, threshold), x, soft_plus(x))))


@operator("mish", activation=True)
def mish(x: Tensor, *, threshold: float = 20.0) -> Tensor:
    checks.floats("X", x)
    return _mish(x, threshold if threshold > 0 else math.inf)


@operator("pow", overrides={"FactorTensor": "factor"}, activation=True, magnifies=True)
def pow(x: Tensor, *, factor: float = 1.0) -> Tensor:
    checks.numbers("X", x)
    return squared(x) if factor == 2 else P.power(x, factor)


@operator("clip", overrides={"Min": "min", "Max": "max"}, paddle_dtypes="floats")
def clip(x: Tensor, *, min: float, max: float) -> Tensor:
    checks.numbers("X", x)
    if min > max:
        raise ArgumentError(f"min is {min}, expected at most max, which is {max}")
    if x._dtype.kind != "f":
        limits = np.iinfo(x._dtype)
        min, max = (sorted((limits.min, bound, limits.max))[1] for bound in (min, max))
    return P.clip(x, min, max)


@operator("scale", overrides={"ScaleTensor": "scale"}, activation=True, precision="follow")
def scale(
    x: Tensor, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Tensor:
    checks.numbers("X", x)
    if bias == 0:
        return P.identity(x) if scale == 1 else P.multiply(x, scale)
    if scale == 1:
        return P.add(x, bias)
    return P.multiply_add(x, scale, bias) if bias_after_scale else P.multiply(P.add(x, bias), scale)


@operator("cast", precision="follow")
def cast(x: Tensor, *, in_dtype: int, out_dtype: int) -> Tensor:
    if (dtype := array_dtype(out_dtype)) == BFLOAT16:
        mixing.refuse_to_trace()
    return P.identity(x) if dtype == x._dtype else P.cast(x, dtype)


@operator("assign", activation=True, paddle_dtypes="any", precision="follow")
def assign(x: Tensor) -> Tensor:
    if type(x) is not Tensor and hasattr(x, "items"):
        return x  # a tensor array never changes
    return with_lod(P.identity(x), lod_of(x))


@operator("increment", activation=True)
def increment(x: Tensor, *, step: float = 1.0) -> Tensor:
    checks.numbers("X", x)
    checks.shape("X", x, (1,) * len(x._shape), "for one element")
    return dead_end(P.add(P.detach(x), step), x)
