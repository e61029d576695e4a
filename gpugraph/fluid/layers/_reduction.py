"""Reductions, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import integers, late_integer, named, stopping, stored
from gpugraph.ops.math import reductions

__all__ = [
    "accuracy",
    "argmax",
    "argmin",
    "argsort",
    "cumsum",
    "mean",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "topk",
]


def _reduction(name: str, meaning: str) -> Callable[..., Tensor]:
    operator: Callable[..., Tensor] = getattr(reductions, name)

    def function(
        input: Tensor,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Tensor:
        axes = [] if dim is None else integers(dim)
        return operator(input, dim=axes or [0], keep_dim=keep_dim, reduce_all=not axes)

    return named(function, name, f"{meaning} along `dim`, by default over every axis.")


reduce_sum = _reduction("reduce_sum", "The sum")
reduce_mean = _reduction("reduce_mean", "The mean")
reduce_prod = _reduction("reduce_prod", "The product")
reduce_max = _reduction("reduce_max", "The maximum")
reduce_min = _reduction("reduce_min", "The minimum")
reduce_all = _reduction("reduce_all", "Whether all are true")
reduce_any = _reduction("reduce_any", "Whether any is true")


def mean(x: Tensor, name: str | None = None) -> Tensor:
    """The mean of all elements, with shape [1]."""
    return reductions.mean(x)


def argmax(x: Tensor, axis: int = 0) -> Tensor:
    """The int64 position of the first maximum along `axis`."""
    return stopping(reductions.arg_max(x, axis=axis))


def argmin(x: Tensor, axis: int = 0) -> Tensor:
    """The int64 position of the first minimum along `axis`."""
    return stopping(reductions.arg_min(x, axis=axis))


def cumsum(
    x: Tensor, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Tensor:
    """Running sums, by default along the last axis. `exclusive` leaves each element's own out."""
    axis = -1 if axis is None else axis
    return reductions.cumsum(x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


def argsort(
    input: Tensor, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The sorted values, and the positions that they came from.

    In a static graph the values stop gradients, as in Paddle.
    """
    values, positions = reductions.argsort(input, axis=axis, descending=descending)
    return stopping(values), stopping(positions)


def topk(input: Tensor, k: int | Tensor, name: str | None = None) -> tuple[Tensor, Tensor]:
    """The `k` largest values along the last axis, and their positions. No gradient flows."""
    values, positions = reductions.top_k(input, k=late_integer(k))
    return stopping(values), stopping(positions)


def accuracy(
    input: Tensor,
    label: Tensor,
    k: int = 1,
    correct: Tensor | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """The share of rows whose label is among their `k` largest scores."""
    share, hits, count = reductions.accuracy(*topk(input, k), label)
    stored(hits, correct)
    stored(count, total)
    return share
