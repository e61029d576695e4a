"""Losses. They are per sample or per element unless they say otherwise."""

from __future__ import annotations

from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import in_single, number
from gpugraph.fluid.layers._elementwise import cast, equal
from gpugraph.fluid.layers._nn import matmul
from gpugraph.fluid.layers._reduction import reduce_mean, reduce_sum
from gpugraph.fluid.layers._selection import one_hot
from gpugraph.fluid.layers._tensor import reshape
from gpugraph.ops.losses import classification, distances
from gpugraph.ops.math import binary, unary

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "dice_loss",
    "huber_loss",
    "kldiv_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "npair_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
    "teacher_student_sigmoid_loss",
]


def cross_entropy(
    input: Tensor, label: Tensor, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    """Minus the logarithm of the label's probability; `input` holds probabilities."""
    return classification.cross_entropy(
        input, label, soft_label=soft_label, ignore_index=ignore_index
    )


def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Tensor | tuple[Tensor, Tensor]:
    """The cross-entropy of the softmax of `logits`, always computed the stable way."""
    if not return_softmax:
        return classification.softmax_loss(logits, label, soft_label, ignore_index, axis)
    softmax, loss = classification.softmax_with_cross_entropy(
        logits, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis
    )
    return loss, softmax


def sigmoid_cross_entropy_with_logits(
    x: Tensor,
    label: Tensor,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Tensor:
    """The binary cross-entropy of `sigmoid(x)`, for each element."""
    return classification.sigmoid_cross_entropy_with_logits(
        x, label, ignore_index=ignore_index, normalize=normalize
    )


def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """`(input - label) ** 2`."""
    return unary.square(binary.elementwise_sub(input, label))


def mse_loss(input: Tensor, label: Tensor) -> Tensor:
    """The mean of `(input - label) ** 2`."""
    return reduce_mean(square_error_cost(input, label))


def label_smooth(
    label: Tensor,
    prior_dist: Tensor | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Tensor:
    """Mix `epsilon` of a prior, by default uniform, into labels. Their dtype is kept."""
    if isinstance(label, Tensor) and label._is_symbolic:
        label.stop_gradient = True  # as in Paddle's static graphs
    return classification.label_smooth(label, prior_dist, epsilon=number(epsilon))


def smooth_l1(
    x: Tensor,
    y: Tensor,
    inside_weight: Tensor | None = None,
    outside_weight: Tensor | None = None,
    sigma: float | None = None,
) -> Tensor:
    """Each sample's sum of errors, squared up to `1 / sigma ** 2` and absolute beyond."""
    sigma = 1.0 if sigma is None else number(sigma)
    return distances.smooth_l1_loss(x, y, inside_weight, outside_weight, sigma=sigma)[1]


def huber_loss(input: Tensor, label: Tensor, delta: float) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond."""
    return distances.huber_loss(input, label, delta=number(delta))[1]


def log_loss(
    input: Tensor, label: Tensor, epsilon: float = 1e-4, name: str | None = None
) -> Tensor:
    """The binary cross-entropy of probabilities, with `epsilon` inside each logarithm."""
    return classification.log_loss(input, label, epsilon=number(epsilon))


def kldiv_loss(
    x: Tensor, target: Tensor, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """`target * (log(target) - x)`, reduced by "mean", "batchmean", "sum" or "none"."""
    return classification.kldiv_loss(x, target, reduction=reduction)


def dice_loss(
    input: Tensor, label: Tensor, epsilon: float = 1e-5, name: str | None = None
) -> Tensor:
    """The mean over samples of 1 less the Dice overlap of probabilities and labels."""
    return in_single(lambda x: _dice_loss(x, label, epsilon), input)


def _dice_loss(input: Tensor, label: Tensor, epsilon: float) -> Tensor:
    wanted = cast(one_hot(label, input.shape[-1]), input.dtype)
    axes = list(range(1, len(input.shape)))
    sizes = reduce_sum(input, axes) + reduce_sum(wanted, axes)
    overlap = binary.elementwise_div(reduce_sum(input * wanted, axes) * 2, sizes + epsilon)
    return unary.scale(reduce_mean(overlap), scale=-1.0, bias=1.0)


def bpr_loss(input: Tensor, label: Tensor, name: str | None = None) -> Tensor:
    """The mean over the other classes of `-log(sigmoid(the label's score - theirs))`."""
    return distances.bpr_loss(input, label)


def rank_loss(label: Tensor, left: Tensor, right: Tensor, name: str | None = None) -> Tensor:
    """RankNet's loss; `label` is the chance that `left` ranks higher."""
    return distances.rank_loss(label, left, right)


def margin_rank_loss(
    label: Tensor, left: Tensor, right: Tensor, margin: float = 0.1, name: str | None = None
) -> Tensor:
    """`max(0, margin - label * (left - right))`."""
    return distances.margin_rank_loss(left, right, label, margin=number(margin))[1]


def teacher_student_sigmoid_loss(
    input: Tensor,
    label: Tensor,
    soft_max_up_bound: float = 15.0,
    soft_max_lower_bound: float = -15.0,
) -> Tensor:
    """Binary cross-entropies against a click and a teacher's score, which `label` both encodes."""
    return classification.teacher_student_sigmoid_loss(
        input,
        label,
        soft_max_up_bound=number(soft_max_up_bound),
        soft_max_lower_bound=number(soft_max_lower_bound),
    )


def npair_loss(anchor: Tensor, positive: Tensor, labels: Tensor, l2_reg: float = 0.002) -> Tensor:
    """The mean N-pair loss of metric learning, plus a penalty on the embeddings' lengths."""
    return in_single(lambda x, y: _npair_loss(x, y, labels, l2_reg), anchor, positive)


def _npair_loss(anchor: Tensor, positive: Tensor, labels: Tensor, l2_reg: float) -> Tensor:
    same = cast(equal(reshape(labels, [-1, 1]), reshape(labels, [1, -1])), anchor.dtype)
    shares = binary.elementwise_div(same, reduce_sum(same, 1, keep_dim=True))
    similarity = matmul(anchor, positive, transpose_y=True)
    _, surprise = classification.softmax_with_cross_entropy(similarity, shares, soft_label=True)
    lengths = reduce_sum(unary.square(anchor) + unary.square(positive), 1)
    return reduce_mean(surprise) + reduce_mean(lengths) * (l2_reg / 4)
