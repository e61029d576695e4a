"""Losses. They are per sample unless their name says `mse`."""

from __future__ import annotations

from gpugraph.core.tensor import Tensor
from gpugraph.fluid.layers._reduction import reduce_mean
from gpugraph.ops import binary, losses, unary

__all__ = [
    "cross_entropy",
    "mse_loss",
    "sigmoid_cross_entropy_with_logits",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


def cross_entropy(
    input: Tensor, label: Tensor, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    """Minus the logarithm of the label's probability; `input` holds probabilities."""
    return losses.cross_entropy(input, label, soft_label=soft_label, ignore_index=ignore_index)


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
    softmax, loss = losses.softmax_with_cross_entropy(
        logits, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis
    )
    return (loss, softmax) if return_softmax else loss


def sigmoid_cross_entropy_with_logits(
    x: Tensor,
    label: Tensor,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Tensor:
    """The binary cross-entropy of `sigmoid(x)`, for each element."""
    return losses.sigmoid_cross_entropy_with_logits(
        x, label, ignore_index=ignore_index, normalize=normalize
    )


def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """`(input - label) ** 2`."""
    return unary.square(binary.elementwise_sub(input, label))


def mse_loss(input: Tensor, label: Tensor) -> Tensor:
    """The mean of `(input - label) ** 2`."""
    return reduce_mean(square_error_cost(input, label))
