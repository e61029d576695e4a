"""Normalisation: by batch, layer, group, instance and spectrum, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpugraph.backends.formula import Formula, Step
from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import FLOAT16, FLOAT32
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.operator import operator
from gpugraph.ops.primitives.declare import chain

#: Paddle's floor on a logit below the largest, which keeps log(softmax(x)) finite.
_LOWEST_LOGIT = -64.0

# Running statistics take no gradient. At small batches these few launches are most of the cost.
_factor: Callable[..., Tensor] = chain(
    "norm_factor",
    "scale variance epsilon",
    Formula(3, (Step("add", (1, 2)), Step("rsqrt", (3,)), Step("multiply", (0, 4)))),
    scale=lambda g, variance, epsilon: _factor(g, variance, epsilon),
)
_shift = chain(
    "norm_shift",
    "bias mean factor",
    Formula(3, (Step("multiply", (1, 2)), Step("subtract", (0, 3)))),
    bias=lambda g: g,
    factor=lambda g, mean: P.negative(P.multiply(g, mean)),
)


def widened(x: Tensor) -> Tensor:
    """Statistics of float16 are computed in float32."""
    return P.cast(x, FLOAT32) if x._dtype == FLOAT16 else x


def channel_axis(rank: int, data_layout: str) -> int:
    checks.one_of("data_layout", data_layout, "NCHW", "NHWC", "AnyLayout")
    return rank - 1 if data_layout == "NHWC" else 1


def uses_batch_statistics(is_test: bool, use_global_stats: bool, trainable: bool) -> bool:
    return not (use_global_stats or (is_test and not trainable))


def _centred(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the biased variance."""
    mean = P.reduce(x, "mean", axes)
    centred = P.subtract(x, mean)
    return centred, mean, P.reduce(P.multiply(centred, centred), "mean", axes)


@operator(
    "batch_norm",
    "X Scale Bias Mean Variance",
    "Y MeanOut? VarianceOut?",
    updates={"MeanOut": "Mean", "VarianceOut": "Variance"},
)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    checks.rank("X", x, 2, None, "a batch axis and a channel axis")
    wide = widened(x)
    rank = len(x._shape)
    axis = channel_axis(rank, data_layout)
    channels = x._shape[axis]
    for name, vector in (("Scale", scale), ("Bias", bias), ("Mean", mean), ("Variance", variance)):
        checks.same_dtype("X", wide, name, vector)
        if vector._shape != (channels,):
            raise ShapeError(
                f"X of shape {list(x._shape)} has {channels} channels on axis {axis}, but {name} "
                f"has shape {list(vector._shape)}; change num_channels or data_layout"
            )
    spread = (channels, *[1] * (rank - axis - 1))
    mean, variance = P.detach(mean), P.detach(variance)

    if not uses_batch_statistics(is_test, use_global_stats, trainable_statistics):
        factor = _factor(scale, variance, epsilon)
        shift = _shift(bias, mean, factor)
        y = P.multiply_add(wide, P.reshape(factor, spread), P.reshape(shift, spread))
        return P.cast(y, x._dtype), None, None
    if math.prod(x._shape) <= channels:
        # One value per channel has no spread; Paddle passes it through, with zero gradients.
        y = P.multiply_add(P.reshape(P.add(scale, bias), spread), 0, wide)
        return P.cast(y, x._dtype), P.detach(mean), P.detach(variance)

    centred, batch_mean, batch_variance = _centred(wide, tuple(i for i in range(rank) if i != axis))
    factor = P.multiply(P.reshape(scale, spread), P.rsqrt(P.add(batch_variance, epsilon)))
    y = P.multiply_add(centred, factor, P.reshape(bias, spread))

    def moved(running: Tensor, seen: Tensor) -> Tensor:
        seen = P.reshape(P.detach(seen), (channels,))
        return P.multiply_add(running, momentum, P.multiply(seen, 1 - momentum))

    return P.cast(y, x._dtype), moved(mean, batch_mean), moved(variance, batch_variance)


@operator("layer_norm", "X Scale? Bias?", "Y")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Tensor:
    checks.floats("X", x)
    start = checks.axis(begin_norm_axis, len(x._shape))
    tail = x._shape[start:]
    centred, _, variance = _centred(widened(x), tuple(range(start, len(x._shape))))
    y = P.multiply(centred, P.rsqrt(P.add(variance, epsilon)))
    for name, vector, apply in (("Scale", scale, P.multiply), ("Bias", bias, P.add)):
        if vector is not None:
            checks.same_dtype("X", y, name, widened(vector))
            checks.shape(name, vector, (math.prod(tail),), f"for X of shape {list(x._shape)}")
            y = apply(y, P.reshape(widened(vector), tail))
    return P.cast(y, x._dtype)


def per_channel(name: str, vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of `x`."""
    checks.same_dtype("X", x, name, vector)
    checks.shape(name, vector, (x._shape[axis],), f"for the channels of X, {list(x._shape)}")
    return P.reshape(vector, (x._shape[axis], *[1] * (len(x._shape) - axis - 1)))


@operator("affine_channel", "X Scale Bias")
def affine_channel(
    x: Tensor, scale: Tensor, bias: Tensor, *, data_layout: str = "AnyLayout"
) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 2, None, "a batch axis and a channel axis")
    checks.one_of("data_layout", data_layout, "NCHW", "NHWC", "AnyLayout")
    # Unlike Paddle's other operators, this one takes AnyLayout for channels last.
    axis = 1 if data_layout == "NCHW" else len(x._shape) - 1
    factor, shift = per_channel("Scale", scale, x, axis), per_channel("Bias", bias, x, axis)
    return P.multiply_add(x, factor, shift)


def _normalised_in_groups(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, axis: int, groups: int, epsilon: float
) -> Tensor:
    checks.floats("X", x)
    shape = x._shape
    if groups < 1 or shape[axis] % groups:
        raise ShapeError(f"groups is {groups}, expected a divisor of {shape[axis]} channels")
    inner = shape[axis] // groups * math.prod(shape[axis + 1 :])
    grouped = P.reshape(widened(x), (shape[0], math.prod(shape[1:axis]), groups, inner))
    centred, _, variance = _centred(grouped, (1, 3))
    y = P.reshape(P.multiply(centred, P.rsqrt(P.add(variance, epsilon))), shape)
    for name, vector, apply in (("Scale", scale, P.multiply), ("Bias", bias, P.add)):
        if vector is not None:
            y = apply(y, per_channel(name, widened(vector), y, axis))
    return P.cast(y, x._dtype)


@operator("group_norm", "X Scale? Bias?", "Y")
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Tensor:
    checks.rank("X", x, 2, None, "a batch axis and a channel axis")
    axis = channel_axis(len(x._shape), data_layout)
    return _normalised_in_groups(x, scale, bias, axis, groups, epsilon)


@operator("instance_norm", "X Scale? Bias?", "Y")
def instance_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    checks.rank("X", x, 2, None, "a batch axis and a channel axis")
    return _normalised_in_groups(x, scale, bias, 1, x._shape[1], epsilon)


@operator("data_norm", "X BatchSize BatchSum BatchSquareSum scale_w? bias?", "Y")
def data_norm(
    x: Tensor,
    count: Tensor,
    total: Tensor,
    squares: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> Tensor:
    """Normalise by sums that a parameter server keeps; they take no gradient here."""
    checks.floats("X", x)
    checks.rank("X", x, 2, 2, "[batch, channels]")
    named = ("BatchSize", count), ("BatchSum", total), ("BatchSquareSum", squares)
    count, total, squares = (P.detach(per_channel(name, each, x, 1)) for name, each in named)
    y = P.multiply(P.subtract(x, P.divide(total, count)), P.sqrt(P.divide(count, squares)))
    if not enable_scale_and_shift:
        return y
    if scale is None or bias is None:
        raise ArgumentError("enable_scale_and_shift needs scale_w and bias")
    y = P.multiply_add(y, per_channel("scale_w", scale, x, 1), per_channel("bias", bias, x, 1))
    if slot_dim <= 0:
        return y
    if x._shape[1] % slot_dim:
        raise ShapeError(f"slot_dim is {slot_dim}, expected a divisor of {x._shape[1]} channels")
    # A slot whose first number is 0 is empty, and stays zeros.
    slots = x._shape[0], x._shape[1] // slot_dim, slot_dim
    first = P.slice(P.reshape(P.detach(x), slots), P.along(slots, 2, range(1)))
    empty = P.less(P.abs(widened(first)), 1e-7)
    return P.reshape(P.where(empty, 0, P.reshape(y, slots)), x._shape)


@operator("spectral_norm", "Weight U V")
def spectral_norm(
    weight: Tensor, u: Tensor, v: Tensor, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Tensor:
    """Each call starts from U and V, which stay as they are."""
    checks.floats("Weight", weight)
    checks.rank("Weight", weight, 2, None, "two axes or more")
    checks.sizes("power_iters", [power_iters])
    shape = weight._shape
    axis = checks.axis(dim, len(shape))
    before, height, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    for name, vector, length in (("U", u, height), ("V", v, before * after)):
        checks.same_dtype("Weight", weight, name, vector)
        checks.shape(name, vector, (length,), f"for Weight of shape {list(shape)}")
    fixed = P.reshape(P.detach(weight), (before, height, after))
    u, v = P.reshape(P.detach(u), (1, height, 1)), P.reshape(P.detach(v), (before, 1, after))

    def unit(x: Tensor) -> Tensor:
        return P.divide(x, P.add(P.sqrt(P.reduce(P.multiply(x, x), "sum", (0, 1, 2))), eps))

    for _ in range(power_iters):
        v = unit(P.reduce(P.multiply(fixed, u), "sum", (1,)))
        u = unit(P.reduce(P.multiply(fixed, v), "sum", (0, 2)))
    live, outer = P.reshape(weight, fixed._shape), P.multiply(u, v)
    sigma = P.reduce(P.multiply(outer, fixed), "sum", (0, 1, 2))
    # Paddle's gradient, with which its models were tuned, is g * (1 - u * v * sum(out)) / sigma:
    # the derivative only if g is uniform. The second term, whose value is zero, gives it.
    share = P.divide(P.reduce(fixed, "sum", (0, 1, 2)), P.multiply(sigma, sigma))
    slant = P.multiply(outer, P.subtract(fixed, live))
    return P.reshape(P.multiply_add(slant, share, P.divide(live, sigma)), shape)


def below_largest(x: Tensor, axis: int) -> Tensor:
    """`x` less its maximum along `axis`, which a softmax does not depend on."""
    if x._shape[axis] == 0:
        raise ShapeError(f"axis {axis} of shape {list(x._shape)} is empty")
    return P.subtract(x, P.reduce(P.detach(x), "max", (axis,)))


@operator("softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    checks.floats("X", x)
    axis = checks.axis(axis, len(x._shape))
    powers = P.floored_exp(below_largest(widened(x), axis), _LOWEST_LOGIT)
    return P.cast(P.divide(powers, P.reduce(powers, "sum", (axis,))), x._dtype)
