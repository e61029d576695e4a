"""Cross-entropy losses. As in Paddle, no gradient flows to a label."""

from __future__ import annotations

import math

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32, INT64
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks, fast_kernels
from gpugraph.ops.declare import operator
from gpugraph.ops.math.reductions import pick, swap_with_last
from gpugraph.ops.math.unary import soft_plus
from gpugraph.ops.nn.softmax import below_largest, has_row_kernel
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.upcasting import upcast

#: What Paddle gives for minus the logarithm of 0.
_HUGE = 1e20
#: In `bce_loss`, Paddle's floors on a logarithm and on the divisor of the gradient.
_LOWEST_LOG, _LEAST_VARIANCE = -100.0, 1e-12
_LABEL = "softmax_with_cross_entropy: Label"


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """`value`, differentiated as if it were `other`, which must be finite."""
    return P.add(P.detach(value), P.subtract(other, P.detach(other)))


def total(x: Tensor) -> Tensor:
    """The sum of all elements, with shape [1]."""
    return P.reshape(P.reduce(x, "sum", tuple(range(len(x._shape)))), (1,))


def target(label: Tensor, name: str, x: Tensor) -> Tensor:
    """A label with a value for each element of `x`."""
    checks.floats(name, x)
    checks.same_dtype("Label", label, name, x)
    checks.shape("Label", label, x._shape, f"like {name}")
    return P.detach(label)


def _at_label(x: Tensor, label: Tensor, ignore_index: int, what: str) -> tuple[Tensor, Tensor]:
    """The elements of `x` that `label` names on the last axis, and which of them to ignore."""
    ignored = P.equal(label, ignore_index)
    return pick(x, P.where(ignored, 0, label), what), ignored


def _surprise(probability: Tensor, at_zero: float) -> Tensor:
    return P.where(P.equal(probability, 0), at_zero, P.negative(P.log(probability)))


@one_pass
def _weighted_surprise(x: Tensor, weight: Tensor, at_zero: float) -> Tensor:
    """A class of weight 0 adds nothing, even where its probability is 0."""
    return P.multiply(weight, _surprise(P.where(P.equal(weight, 0), 1, x), at_zero))


@one_pass
def _surprise_unless(x: Tensor, ignored: Tensor, at_zero: float) -> Tensor:
    return P.where(ignored, 0, _surprise(P.where(ignored, 1, x), at_zero))


@operator("cross_entropy", "X Label", "Y", reads_int64=True, magnifies=True)
def cross_entropy(
    x: Tensor, label: Tensor, *, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 1, None, "a class axis")
    at_zero = math.inf if x._dtype.itemsize == 2 else _HUGE
    if soft_label:
        terms = _weighted_surprise(x, target(label, "X", x), at_zero)
        return P.reduce(terms, "sum", (len(x._shape) - 1,))
    checks.indices("Label", label)
    column = (*x._shape[:-1], 1)
    if label._shape != column[:-1]:
        checks.shape("Label", label, column, "for one class per row; or pass soft_label=True")
    chosen, ignored = _at_label(x, P.reshape(label, column), ignore_index, "cross_entropy: Label")
    return P.reshape(_surprise_unless(chosen, ignored, at_zero), label._shape)


def _softmax_and_loss(
    logits: Tensor, label: Tensor, soft_label: bool, ignore_index: int, axis: int
) -> tuple[Tensor, Tensor]:
    checks.floats("Logits", logits)
    shape = logits._shape
    axis = checks.axis(axis, len(shape))
    shifted = below_largest(upcast(logits), axis)
    powers = P.exp(shifted)
    norm = P.reduce(powers, "sum", (axis,))
    if soft_label:
        weights = upcast(target(label, "Logits", logits))
        surprise = P.where(P.equal(weights, 0), 0, P.subtract(P.log(norm), shifted))
        loss = P.reduce(P.multiply(weights, surprise), "sum", (axis,))
        # Paddle's gradient is softmax - label, even for labels that do not sum to 1.
        missing, scale = P.subtract(1, P.reduce(weights, "sum", (axis,))), P.log(norm)
        loss = P.multiply_add(missing, P.subtract(scale, P.detach(scale)), loss)
    else:
        checks.indices("Label", label)
        checks.shape("Label", label, norm._shape, "for one class per row; or pass soft_label=True")
        chosen, ignored = _at_label(
            swap_with_last(shifted, axis),
            swap_with_last(label, axis),
            ignore_index,
            _LABEL,
        )
        loss = P.subtract(P.log(norm), swap_with_last(chosen, axis))
        loss = P.where(swap_with_last(ignored, axis), 0, loss)
    softmax = P.divide(P.detach(powers), P.detach(norm))
    return P.cast(softmax, logits._dtype), P.cast(loss, logits._dtype)


@fast_kernels.fast_primitive(
    lambda backend, x, label, ignored: backend.cross_entropy(x, label, ignored, _LABEL),
    lambda backend, g, x, label, ignored, notes: [
        backend.cross_entropy_grad(x._data, label._data, ignored, notes._data, g._data)
    ],
    count=1,
    others=["notes"],
)
def _fast_loss(logits: Tensor, label: Tensor, ignore_index: int) -> Tensor:
    return _softmax_and_loss(logits, label, label._dtype.kind == "f", ignore_index, -1)[1]


def _is_fast(logits: Tensor, label: Tensor, soft_label: bool, ignore_index: int, axis: int) -> bool:
    """False for bad input too, which the formula then explains."""
    if not has_row_kernel("cross_entropy", logits, axis):
        return False
    x, given = logits._data, label._data
    if soft_label:
        fits = (given.shape, given.dtype) == (x.shape, x.dtype)
    else:
        fits = given.shape == (*x.shape[:-1], 1) and given.dtype in (INT64, INT32)
    return fits and type(ignore_index) is int and abs(ignore_index) < 2**31


@operator("softmax_with_cross_entropy", "Logits Label", "Softmax Loss", takes_halves=True)
def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    settings = soft_label, ignore_index, axis
    if _is_fast(logits, label, *settings) and has_row_kernel("softmax", logits, axis):
        loss, _ = _fast_loss(logits, label, ignore_index)
        return P.softmax(P.detach(logits), -math.inf, False), loss
    return _softmax_and_loss(logits, label, *settings)


def softmax_loss(
    logits: Tensor, label: Tensor, soft_label: bool, ignore_index: int, axis: int
) -> Tensor:
    """The loss of `softmax_with_cross_entropy`, if possible without storing the softmax."""
    merges = fast_kernels.may_merge(logits, label)
    if merges and _is_fast(logits, label, soft_label, ignore_index, axis):
        run = _fast_loss
        if listeners:
            run = fast_kernels.reported(run, "softmax_with_cross_entropy")
        loss: Tensor = run(logits, label, ignore_index)[0]
        return loss
    return softmax_with_cross_entropy(
        logits, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis
    )[1]


@one_pass
def _logistic_loss(x: Tensor, label: Tensor, ignored: int) -> Tensor:
    return P.where(P.not_equal(label, ignored), P.subtract(soft_plus(x), P.multiply(x, label)), 0)


@operator("sigmoid_cross_entropy_with_logits", "X Label")
def sigmoid_cross_entropy_with_logits(
    x: Tensor, label: Tensor, *, normalize: bool = False, ignore_index: int = -100
) -> Tensor:
    label = target(label, "X", x)
    loss = _logistic_loss(x, label, ignore_index)
    if not normalize:
        return loss
    loss, counted = upcast(loss), P.not_equal(label, ignore_index)
    count = P.reduce(P.cast(counted, loss._dtype), "sum", tuple(range(len(x._shape))))
    return P.cast(P.divide(loss, P.maximum(count, 1)), x._dtype)


@one_pass
def _binary_cross_entropy(p: Tensor, label: Tensor) -> Tensor:
    def loss(p: Tensor) -> Tensor:
        yes, no = (P.maximum(log, _LOWEST_LOG) for log in (P.log(p), P.log1p(P.negative(p))))
        return P.subtract(P.multiply(P.subtract(label, 1), no), P.multiply(label, yes))

    fixed = P.detach(p)
    saturated = P.less(P.multiply(fixed, P.subtract(1, fixed)), _LEAST_VARIANCE)
    slope = P.divide(P.subtract(fixed, label), _LEAST_VARIANCE)
    at_edge = with_gradient_of(loss(fixed), P.multiply(p, slope))
    return P.where(saturated, at_edge, loss(P.where(saturated, 0.5, p)))


@operator("bce_loss", "X Label", magnifies=True)
def bce_loss(x: Tensor, label: Tensor) -> Tensor:
    label = upcast(target(label, "X", x))
    return P.cast(_binary_cross_entropy(upcast(x), label), x._dtype)


@one_pass
def _log_loss(x: Tensor, label: Tensor, epsilon: float) -> Tensor:
    yes, no = P.log(P.add(x, epsilon)), P.log(P.add(P.subtract(1, x), epsilon))
    return P.subtract(P.multiply(P.subtract(label, 1), no), P.multiply(label, yes))


@operator("log_loss", "Predicted Labels", "Loss", paddle_dtypes="float32", magnifies=True)
def log_loss(x: Tensor, label: Tensor, *, epsilon: float) -> Tensor:
    return _log_loss(x, target(label, "Predicted", x), epsilon)


@operator(
    "nll_loss", "X Label Weight?", "Out Total_weight", reads_int64=True, saved_for=1, shares_lod=""
)
def nll_loss(
    x: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    checks.one_of("reduction", reduction, "mean", "sum", "none")
    checks.floats("X", x)
    checks.rank("X", x, 2, None, "[samples, classes, ...]")
    checks.indices("Label", label)
    samples, classes, *rest = x._shape
    if label._shape != (samples, 1, *rest):
        checks.shape("Label", label, (samples, *rest), "for one class per position")
    rows = P.transpose(x, (0, *range(2, len(x._shape)), 1))
    label = P.reshape(label, (samples, *rest, 1))
    chosen, ignored = _at_label(rows, label, ignore_index, "nll_loss: Label")
    if weight is None:
        weights = P.cast(P.logical_not(ignored), x._dtype)
    else:
        checks.same_dtype("Weight", weight, "X", x)
        checks.shape("Weight", weight, (classes,), "for one weight per class")
        flat = P.reshape(P.where(ignored, 0, label), (math.prod(label._shape),))
        weights = P.reshape(pick(P.detach(weight), flat, "nll_loss: Label"), label._shape)
        weights = P.where(ignored, 0, weights)
    loss = upcast(P.where(ignored, 0, P.negative(P.multiply(chosen, weights))))
    out = P.reshape(loss, (samples, *rest)) if reduction == "none" else total(loss)
    count = total(upcast(weights))
    if reduction == "mean":
        out = P.divide(out, P.where(P.equal(count, 0), 1, count))
    return P.cast(out, x._dtype), P.cast(count, x._dtype)


@one_pass
def _divergence(x: Tensor, wanted: Tensor) -> Tensor:
    absent = P.less_equal(wanted, 0)
    gap = P.subtract(P.log(P.where(absent, 1, wanted)), x)
    return P.multiply(wanted, P.where(absent, 0, gap))


@operator("kldiv_loss", "X Target", "Loss", saved_for=1, magnifies=True, shares_lod="")
def kldiv_loss(x: Tensor, wanted: Tensor, *, reduction: str = "mean") -> Tensor:
    checks.one_of("reduction", reduction, "mean", "batchmean", "sum", "none")
    loss = _divergence(x, target(wanted, "X", x))
    if reduction == "none":
        return loss
    count = {"sum": 1, "mean": math.prod(x._shape), "batchmean": math.prod(x._shape[:1])}
    return P.cast(P.divide(total(upcast(loss)), count[reduction]), x._dtype)


@operator("label_smooth", "X PriorDist?")
def label_smooth(x: Tensor, prior: Tensor | None = None, *, epsilon: float = 0.0) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 1, None, "a class axis")
    if not 0 <= epsilon <= 1:
        raise ArgumentError(f"epsilon is {epsilon}, expected 0 to 1")
    classes = x._shape[-1]
    if prior is None:
        return P.multiply_add(x, 1 - epsilon, epsilon / P.greatest(classes, 1))
    checks.same_dtype("PriorDist", prior, "X", x)
    if math.prod(prior._shape) != classes:
        raise ShapeError(f"PriorDist has shape {list(prior._shape)}, expected {classes} elements")
    spread = P.multiply(P.reshape(P.detach(prior), (classes,)), epsilon)
    return P.multiply_add(x, 1 - epsilon, spread)


@one_pass
def _taught_loss(x: Tensor, label: Tensor, low: float, high: float) -> Tensor:
    inside = P.logical_and(P.greater(x, low), P.less(x, high))
    # The bounds stop the gradient, and leave the loss as it is.
    x = P.where(inside, x, P.detach(x))
    soft = soft_plus(x)
    taught = P.subtract(P.multiply(soft, 2), P.multiply(x, label))
    alone = P.subtract(soft, P.where(P.less(label, -1), 0, x))
    return P.where(P.less(label, 0), alone, taught)


@operator("teacher_student_sigmoid_loss", "X Label", "Y", saved_for=1)
def teacher_student_sigmoid_loss(
    x: Tensor,
    label: Tensor,
    *,
    soft_max_up_bound: float = 15.0,
    soft_max_lower_bound: float = -15.0,
) -> Tensor:
    """A label is a click (0 or 1) plus a teacher's score, or without a teacher the click less 2."""
    return _taught_loss(x, target(label, "X", x), soft_max_lower_bound, soft_max_up_bound)
