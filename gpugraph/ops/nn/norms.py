"""Normalisation: by batch, layer, group, instance and spectrum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.backends.formula import Formula, Step
from gpugraph.backends.layout import Shape
from gpugraph.backends.norms import Gradients, Norm, Norms, Statistics
from gpugraph.backends.precision import HALVES
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks, fast_kernels
from gpugraph.ops.declare import operator
from gpugraph.primitives.declare import chain
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.upcasting import upcast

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
_MIXED = [{half, FLOAT32} for half in HALVES]
#: The activations of layers that a batch norm's kernel can apply: as a Norm has them, and alone.
_MERGED: dict[str | None, tuple[str | None, float, Callable[[Tensor], Tensor]]] = {
    None: (None, 0.0, lambda x: x),
    "relu": ("relu", 0.0, P.relu),
    "relu6": ("clip", 6.0, lambda x: P.clip(x, 0, 6.0)),
    "leaky_relu": ("leaky_relu", 0.02, lambda x: P.leaky_relu(x, 0.02)),
}


def channel_axis(rank: int, data_layout: str) -> int:
    checks.one_of("data_layout", data_layout, "NCHW", "NHWC", "AnyLayout")
    return rank - 1 if data_layout == "NHWC" else 1


def uses_batch_statistics(is_test: bool, use_global_stats: bool, trainable: bool) -> bool:
    return not (use_global_stats or (is_test and not trainable))


def _centre(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the biased variance."""
    mean = P.reduce(x, "mean", axes)
    centred = P.subtract(x, mean)
    return centred, mean, P.reduce(P.multiply(centred, centred), "mean", axes)


def _spread(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return P.reshape(vector, (x._shape[axis], *[1] * (len(x._shape) - axis - 1)))


def _by_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, axis: int, epsilon: float
) -> Tensor:
    factor = _factor(scale, var, epsilon)
    shift = _shift(bias, mean, factor)
    y = P.multiply_add(upcast(x), _spread(factor, x, axis), _spread(shift, x, axis))
    return P.cast(y, x._dtype)


def _by_batch(
    x: Tensor, scale: Tensor, bias: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, with the batch's mean and variance."""
    centred, mean, variance = _centre(x, tuple(i for i in range(len(x._shape)) if i != axis))
    factor = P.multiply(_spread(scale, x, axis), P.rsqrt(P.add(variance, epsilon)))
    return P.multiply_add(centred, factor, _spread(bias, x, axis)), mean, variance


class _Settings(NamedTuple):
    axis: int
    epsilon: float
    act: str | None
    momentum: float

    def norm(self, *vectors: Array) -> Norm:
        return Norm._make((self.axis, *vectors, self.epsilon, *_MERGED[self.act][:2]))


def _training_kernel(backend: Norms, x: Array, *rest: Any) -> tuple[Array, ...]:
    *vectors, how = rest
    y, statistics = backend.batch_norm_training(x, how.norm(*vectors), how.momentum)
    return y, *statistics


def _batch_norm_gradients(backend: Norms, g: Tensor, x: Tensor, *rest: Any) -> Gradients:
    scale, bias, mean, variance, how, *of_batch = rest
    mean, variance = of_batch[:2] or (mean, variance)
    norm = how.norm(scale._data, bias._data, mean._data, variance._data)
    affine = bool(scale._node or bias._node)
    return backend.batch_norm_grad(x._data, g._data, norm, bool(of_batch), affine)


@fast_kernels.fast_primitive(
    lambda backend, x, *rest: backend.batch_norm(x, rest[-1].norm(*rest[:-1])),
    _batch_norm_gradients,
    count=3,
)
def _fast_by_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, how: _Settings
) -> Tensor:
    y = _by_statistics(x, scale, bias, mean, variance, how.axis, how.epsilon)
    return _MERGED[how.act][2](y)


@fast_kernels.fast_primitive(
    _training_kernel, _batch_norm_gradients, count=3, others=Statistics._fields
)
def _fast_by_batch(
    x: Tensor, scale: Tensor, bias: Tensor, old_mean: Tensor, old_variance: Tensor, how: _Settings
) -> Tensor:
    y, _, _ = _by_batch(upcast(x), scale, bias, how.axis, how.epsilon)
    return _MERGED[how.act][2](P.cast(y, x._dtype))


def _is_fast(inputs: Sequence[Tensor], axis: int, by_batch: bool) -> bool:
    """False for bad input too, which the formula then explains."""
    shape = inputs[0]._data.shape
    if len(shape) < 2 or not fast_kernels.offered("batch_norm", inputs[0], axis):
        return False
    for vector in inputs[1:]:
        if vector._data.shape != (shape[axis],) or vector._data.dtype != FLOAT32:
            return False
    return not (by_batch and math.prod(shape) <= shape[axis])


@operator(
    "batch_norm",
    "X Scale Bias Mean Variance",
    "Y MeanOut? VarianceOut?",
    updates={"MeanOut": "Mean", "VarianceOut": "Variance"},
    side_outputs="SavedMean SavedVariance",
    paddle_axes=(5, 5),
    precision="follow",
    float32_slots="Scale Bias Mean Variance",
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
    checks.floats("X", x)
    axis = channel_axis(len(x._shape), data_layout)
    by_batch = uses_batch_statistics(is_test, use_global_stats, trainable_statistics)
    inputs = x, scale, bias, mean, variance
    if _is_fast(inputs, axis, by_batch):
        how = _Settings(axis, epsilon, None, momentum)
        if not by_batch:
            return _fast_by_statistics(*inputs, how), None, None
        y, _, _, mean, variance = _fast_by_batch(*inputs, how)
        return y, mean, variance
    wide, channels = upcast(x), x._shape[axis]
    for name, vector in (("Scale", scale), ("Bias", bias), ("Mean", mean), ("Variance", variance)):
        checks.same_dtype("X", wide, name, vector)
        if vector._shape != (channels,):
            raise ShapeError(
                f"X of shape {list(x._shape)} has {channels} channels on axis {axis}, but {name} "
                f"has shape {list(vector._shape)}; change num_channels or data_layout"
            )
    mean, variance = P.detach(mean), P.detach(variance)
    if not by_batch:
        y = _by_statistics(wide, scale, bias, mean, variance, axis, epsilon)
        return P.cast(y, x._dtype), None, None
    if math.prod(x._shape) <= channels:
        # One value per channel has no spread; Paddle passes it through, with zero gradients.
        y = P.multiply_add(_spread(P.add(scale, bias), x, axis), 0, wide)
        return P.cast(y, x._dtype), mean, variance
    y, batch_mean, batch_variance = _by_batch(wide, scale, bias, axis, epsilon)

    def moved(running: Tensor, seen: Tensor) -> Tensor:
        seen = P.reshape(P.detach(seen), (channels,))
        return P.multiply_add(running, momentum, P.multiply(seen, 1 - momentum))

    return P.cast(y, x._dtype), moved(mean, batch_mean), moved(variance, batch_variance)


def activated_batch_norm(
    inputs: Sequence[Tensor],
    act: str | None,
    by_batch: bool,
    momentum: float,
    epsilon: float,
    data_layout: str,
) -> Tensor | None:
    """`batch_norm` and then a layer's `act`, merged; None if they must run apart."""
    if act not in _MERGED or not fast_kernels.may_merge(*inputs):
        return None
    if state.amp is not None and not fast_kernels.as_declared("batch_norm", act):
        return None
    axis = len(inputs[0]._data.shape) - 1 if data_layout == "NHWC" else 1
    if not _is_fast(inputs, axis, by_batch):
        return None
    run = _fast_by_batch if by_batch else _fast_by_statistics
    if listeners:
        run = fast_kernels.reported(run, "batch_norm", act)
    found = run(*inputs, _Settings(axis, epsilon, act, momentum))
    if by_batch:
        found, _, _, mean, variance = found
        inputs[3]._assign(mean._data)
        inputs[4]._assign(variance._data)
    y: Tensor = found
    return y


def _by_rows(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, start: int, epsilon: float
) -> Tensor:
    centred, _, variance = _centre(upcast(x), tuple(range(start, len(x._shape))))
    y = P.multiply(centred, P.rsqrt(P.add(variance, epsilon)))
    for vector, apply in ((scale, P.multiply), (bias, P.add)):
        if vector is not None:
            y = apply(y, P.reshape(upcast(vector), x._shape[start:]))
    return P.cast(y, x._dtype)


def _layer_norm_gradients(backend: Norms, g: Tensor, x: Tensor, *rest: Any) -> Gradients:
    scale, bias, start, epsilon = rest
    tracked = [v._data.dtype for v in (scale, bias) if v is not None and v._node]
    factor, affine = None if scale is None else scale._data, tracked[0] if tracked else None
    return backend.layer_norm_grad(x._data, g._data, factor, start, epsilon, affine)


_fast_by_rows: Callable[..., Tensor] = fast_kernels.fast_primitive(
    lambda backend, *args: backend.layer_norm(*args), _layer_norm_gradients, count=3
)(_by_rows)


def _normalised_rows(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, start: int, epsilon: float
) -> Tensor:
    dtype, *others = {v._dtype for v in (scale, bias) if v is not None} or {x._dtype}
    fits = not others and dtype in (x._dtype, FLOAT32)
    run = _fast_by_rows if fits and fast_kernels.offered("layer_norm", x, start) else _by_rows
    return run(x, scale, bias, start, epsilon)


@operator(
    "layer_norm",
    "X Scale? Bias?",
    "Y",
    side_outputs="Mean Variance",
    precision="follow",
    float32_slots="Scale Bias",
)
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
    length = (math.prod(x._shape[start:]),)
    for name, vector in (("Scale", scale), ("Bias", bias)):
        if vector is None:
            continue
        if {x._dtype, vector._dtype} not in _MIXED:
            checks.same_dtype("X", x, name, vector)
        if vector._shape != length:
            checks.shape(name, vector, length, f"for X of shape {list(x._shape)}")
    return _normalised_rows(x, scale, bias, start, epsilon)


def per_channel(name: str, vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of `x`."""
    checks.same_dtype("X", x, name, vector)
    checks.shape(name, vector, (x._shape[axis],), f"for the channels of X, {list(x._shape)}")
    return _spread(vector, x, axis)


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
    if (scale._node or bias._node) and state.recording and _is_fast((x, scale, bias), axis, False):
        # A batch norm finds all three gradients without storing a product.
        mean, variance = (P.full(x._place, scale._shape, n, FLOAT32) for n in (0, 1))
        y: Tensor = _fast_by_statistics(
            x, scale, bias, mean, variance, _Settings(axis, 0.0, None, 0)
        )
        return y
    return P.multiply_add(x, factor, shift)


def _normalised_in_groups(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, axis: int, groups: int, epsilon: float
) -> Tensor:
    checks.floats("X", x)
    shape = x._shape
    if groups < 1 or shape[axis] % groups:
        raise ShapeError(f"groups is {groups}, expected a divisor of {shape[axis]} channels")
    inner = shape[axis] // groups * math.prod(shape[axis + 1 :])
    grouped = P.reshape(upcast(x), (shape[0], math.prod(shape[1:axis]), groups, inner))
    if grouped._shape[1] == 1:
        y = P.reshape(_normalised_rows(grouped, None, None, 3, epsilon), shape)
    else:
        centred, _, variance = _centre(grouped, (1, 3))
        y = P.reshape(P.multiply(centred, P.rsqrt(P.add(variance, epsilon))), shape)
    named = ("Scale", scale), ("Bias", bias)
    vectors = [per_channel(name, upcast(v), y, axis) for name, v in named if v is not None]
    if vectors:
        apply = P.add if scale is None else P.multiply if bias is None else P.multiply_add
        y = apply(y, *vectors)
    return P.cast(y, x._dtype)


@operator(
    "group_norm",
    "X Scale? Bias?",
    "Y",
    side_outputs="Mean Variance",
    precision="follow",
    float32_slots="Scale Bias",
)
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


@operator(
    "instance_norm",
    "X Scale? Bias?",
    "Y",
    side_outputs="SavedMean SavedVariance",
    precision="follow",
    float32_slots="Scale Bias",
)
def instance_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    checks.rank("X", x, 2, None, "a batch axis and a channel axis")
    return _normalised_in_groups(x, scale, bias, 1, x._shape[1], epsilon)


_standardised = one_pass(lambda x, mean, factor: P.multiply(P.subtract(x, mean), factor))


@operator(
    "data_norm",
    "X BatchSize BatchSum BatchSquareSum scale_w? bias?",
    "Y",
    side_outputs="Means Scales",
)
def data_norm(
    x: Tensor,
    count: Tensor,
    total: Tensor,
    squares: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-4,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> Tensor:
    """Normalise by running sums. In place of gradients they get the batch's, for a server."""
    checks.floats("X", x)
    checks.rank("X", x, 2, 2, "[batch, channels]")
    if slot_dim > 0 and x._shape[1] % slot_dim:
        raise ShapeError(f"slot_dim is {slot_dim}, expected a divisor of {x._shape[1]} channels")
    named = {"BatchSize": count, "BatchSum": total, "BatchSquareSum": squares}
    count, total, squares = (P.detach(per_channel(*each, x, 1)) for each in named.items())
    mean = P.divide(total, count)
    y = _standardised(x, mean, P.sqrt(P.divide(count, squares)))
    if enable_scale_and_shift:
        if scale is None or bias is None:
            raise ArgumentError("enable_scale_and_shift needs scale_w and bias")
        y = P.multiply_add(y, per_channel("scale_w", scale, x, 1), per_channel("bias", bias, x, 1))
    y = _without_empty_slots(y, x, slot_dim)
    sums = functools.cache(functools.partial(_batch_sums, P.detach(x), mean, epsilon, slot_dim))
    rules = [(each, lambda g, i=i: sums()[i]) for i, each in enumerate(named.values())]
    return P.with_gradients(y, [(y, lambda g: g), *rules])


def _batch_sums(x: Tensor, mean: Tensor, epsilon: float, slot_dim: int) -> list[Tensor]:
    """Each channel's count, sum and squared deviation. With slots, they are those of one sample."""
    terms = P.full(x._place, x._shape, 1, x._dtype), x, P.multiply(gap := P.subtract(x, mean), gap)
    count, total, squares = (
        P.reshape(P.reduce(_without_empty_slots(term, x, slot_dim), "sum", (0,)), x._shape[1:])
        for term in terms
    )
    margin, samples = P.multiply(count, epsilon), P.maximum(count, 1)
    if slot_dim > 0:
        count, total, squares = (P.divide(each, samples) for each in (count, total, squares))
    return [count, total, P.add(squares, margin)]


def _without_empty_slots(y: Tensor, x: Tensor, slot_dim: int) -> Tensor:
    if slot_dim <= 0:
        return y
    # A slot whose first number is 0 is empty, and stays zeros.
    slots = x._shape[0], x._shape[1] // slot_dim, slot_dim
    first = P.slice(P.reshape(P.detach(x), slots), P.along(slots, 2, range(1)))
    empty = P.less(P.abs(upcast(first)), 1e-7)
    return P.reshape(P.where(empty, 0, P.reshape(y, slots)), x._shape)


@operator("spectral_norm", "Weight U V", paddle_axes=(5, 5))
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
    dtype = weight._dtype
    weight, u, v = map(upcast, (weight, u, v))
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
    return P.cast(P.reshape(P.multiply_add(slant, share, P.divide(live, sigma)), shape), dtype)
