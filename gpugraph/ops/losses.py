"""Cross-entropy losses. As in Paddle, no gradient flows to a label."""

from __future__ import annotations

from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.norms import below_largest, widened
from gpugraph.ops.operator import operator
from gpugraph.ops.reductions import pick, swap_with_last
from gpugraph.ops.unary import soft_plus

#: What Paddle gives for minus the logarithm of 0.
_HUGE = 1e20


def _soft_label(label: Tensor, name: str, x: Tensor) -> Tensor:
    checks.same_dtype("Label", label, name, x)
    checks.shape("Label", label, x._shape, f"like {name}")
    return P.detach(label)


def _at_label(x: Tensor, label: Tensor, ignore_index: int, what: str) -> tuple[Tensor, Tensor]:
    """The elements of `x` that `label` names on the last axis, and which of them to ignore."""
    ignored = P.equal(label, ignore_index)
    return pick(x, P.where(ignored, 0, label), what), ignored


def _surprise(probability: Tensor) -> Tensor:
    nats = P.negative(P.log(probability))
    return nats if nats._dtype.itemsize == 2 else P.where(P.equal(probability, 0), _HUGE, nats)


@operator("cross_entropy", "X Label", "Y")
def cross_entropy(
    x: Tensor, label: Tensor, *, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 1, None, "a class axis")
    if soft_label:
        label = _soft_label(label, "X", x)
        # A class of weight 0 adds nothing, even where its probability is 0.
        terms = P.multiply(label, _surprise(P.where(P.equal(label, 0), 1, x)))
        return P.reduce(terms, "sum", (len(x._shape) - 1,))
    checks.indices("Label", label)
    column = (*x._shape[:-1], 1)
    if label._shape != column[:-1]:
        checks.shape("Label", label, column, "for one class per row; or pass soft_label=True")
    chosen, ignored = _at_label(x, P.reshape(label, column), ignore_index, "cross_entropy: Label")
    loss = P.where(ignored, 0, _surprise(P.where(ignored, 1, chosen)))
    return P.reshape(loss, label._shape)


@operator("softmax_with_cross_entropy", "Logits Label", "Softmax Loss")
def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    checks.floats("Logits", logits)
    shape = logits._shape
    axis = checks.axis(axis, len(shape))
    shifted = below_largest(widened(logits), axis)
    powers = P.exp(shifted)
    total = P.reduce(powers, "sum", (axis,))
    if soft_label:
        weights = widened(_soft_label(label, "Logits", logits))
        surprise = P.where(P.equal(weights, 0), 0, P.subtract(P.log(total), shifted))
        loss = P.reduce(P.multiply(weights, surprise), "sum", (axis,))
    else:
        checks.indices("Label", label)
        checks.shape("Label", label, total._shape, "for one class per row; or pass soft_label=True")
        chosen, ignored = _at_label(
            swap_with_last(shifted, axis),
            swap_with_last(label, axis),
            ignore_index,
            "softmax_with_cross_entropy: Label",
        )
        loss = P.subtract(P.log(total), swap_with_last(chosen, axis))
        loss = P.where(swap_with_last(ignored, axis), 0, loss)
    return P.cast(P.divide(powers, total), logits._dtype), P.cast(loss, logits._dtype)


@operator("sigmoid_cross_entropy_with_logits", "X Label")
def sigmoid_cross_entropy_with_logits(
    x: Tensor, label: Tensor, *, normalize: bool = False, ignore_index: int = -100
) -> Tensor:
    checks.floats("X", x)
    label = _soft_label(label, "X", x)
    counted = P.not_equal(label, ignore_index)
    loss = P.where(counted, P.subtract(soft_plus(x), P.multiply(x, label)), 0)
    if not normalize:
        return loss
    count = P.reduce(P.cast(counted, x._dtype), "sum", tuple(range(len(x._shape))))
    return P.divide(loss, P.maximum(count, 1))
