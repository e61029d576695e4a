"""Optional kernels for the norms and softmax, whose meaning is that of their operators' formulas.

Ask `Backend.offers` first. It is given the name of the kernel for inference, and answers for those
of training and the gradient too. Rows are the elements from `axis` on, and their results are in C
order. A batch norm's results lie as its input does.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, Layout, Order, Shape

#: Longer rows are left to the formulas, whose sums are shared among more threads.
LONGEST_ROW = 1 << 18


class Norm(NamedTuple):
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + bias)`, with float32 vectors."""

    axis: int
    scale: Array
    bias: Array
    mean: Array
    variance: Array
    epsilon: float
    activation: str | None = None  # "relu", "leaky_relu", or "clip" from 0
    parameter: float = 0.0  # the slope, or the upper limit


class RowNorm(NamedTuple):
    """A layer norm over rows of this length, with float32 vectors."""

    length: int
    scale: Array | None
    shift: Array | None
    epsilon: float


class Statistics(NamedTuple):
    """Those of a batch, and the running ones after it. Variances are biased."""

    mean: Array
    variance: Array
    running_mean: Array
    running_variance: Array


#: For an input, a scale and a bias. The last two are None unless they were asked for.
Gradients = tuple[Array, Array | None, Array | None]


class Arrangement(NamedTuple):
    """An order in which an array is [outer, channels, inner]."""

    order: Order
    outer: int
    channels: int
    inner: int


@lru_cache(4096)
def arrangement(shape: Shape, strides: Shape, dtype: DType, axis: int) -> Arrangement:
    """The array's own order if it is dense, so that it needs no copy."""
    x = Layout(shape, strides, dtype)
    if layout.is_dense(x):
        order = tuple(range(len(shape)))
    elif not layout.is_dense(x, order := layout.order_of(x)):
        order = (*(a for a in range(len(shape)) if a != axis), axis)
    sizes, at = [shape[a] for a in order], order.index(axis)
    return Arrangement(order, math.prod(sizes[:at]), shape[axis], math.prod(sizes[at + 1 :]))


class Norms(ABC):
    """What a backend implements in order to offer them."""

    def offers_shortcuts(self, dtype: DType, gradient: bool) -> bool:
        """Whether a backend whose `norms_take_residuals` does so in this dtype.

        With `gradient`: whether a `batch_norm_grad` that gives all three takes a `gate`, and then
        perhaps an `other`, as further arguments. In place of `dy` it then uses `dy + other` where
        the gate is positive and 0 elsewhere, which is its fourth result and lies as the first.
        """
        return not gradient

    def offers_joined_norm(self, length: int, rounded: DType) -> bool:
        """Whether its plans have two more kernels for float32 rows of this length.

        `layer_norm_with_copy(x, norm)` takes a RowNorm. Its `out` is the result and a copy in the
        dtype `rounded`, of which either may be None. `matmul_layer_norm(a, b, epilogue, norm)`
        does the same to a product that adds at most a float32 bias and residual.
        """
        return False

    def room_for_sums(self, image: Shape, dtype: DType) -> Shape | None:
        """The shape of the float64 sums that `conv2d_with_sums` gives, if it has that kernel.

        That takes the arguments of `conv2d`, with a bias in place of the epilogue. Its results are
        the image and the sums, which `batch_norm_training` takes after a residual or None.
        """
        return None

    @abstractmethod
    def batch_norm(self, x: Array, norm: Norm, *, out: Array | None = None) -> Array: ...

    @abstractmethod
    def batch_norm_training(
        self, x: Array, norm: Norm, momentum: float, *, out: Any = None
    ) -> tuple[Array, Statistics]:
        """Normalise by the batch. The statistics in `norm` are the running ones."""

    @abstractmethod
    def batch_norm_grad(
        self, x: Array, dy: Array, norm: Norm, of_batch: bool, affine: bool, *, out: Any = None
    ) -> Gradients:
        """`of_batch` says that the statistics are those of `x`; `affine` asks for all three."""

    @abstractmethod
    def layer_norm(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        axis: int,
        epsilon: float,
        *,
        out: Array | None = None,
    ) -> Array:
        """The scale and the bias are 1-D and share a dtype: that of `x`, or float32."""

    @abstractmethod
    def layer_norm_grad(
        self,
        x: Array,
        dy: Array,
        scale: Array | None,
        axis: int,
        epsilon: float,
        affine: DType | None,
        *,
        out: Any = None,
    ) -> Gradients:
        """`affine` asks for all three, and is the dtype of the scale and the bias."""

    @abstractmethod
    def softmax(
        self, x: Array, floor: float, logarithm: bool, *, out: Array | None = None
    ) -> Array:
        """Along the last axis. No element counts as more than `-floor` below its row's largest."""

    @abstractmethod
    def softmax_grad(
        self, y: Array, dy: Array, logarithm: bool, *, out: Array | None = None
    ) -> Array: ...

    @abstractmethod
    def cross_entropy(
        self, x: Array, label: Array, ignore_index: int, what: str, *, out: Any = None
    ) -> tuple[Array, Array]:
        """The loss of the softmax along the last axis, kept at length 1, and notes for later.

        A label is an integer per row, checked as in `Backend.gather`, or weights that are like `x`.
        """

    @abstractmethod
    def cross_entropy_grad(
        self,
        x: Array,
        label: Array,
        ignore_index: int,
        statistics: Array,
        dy: Array,
        *,
        out: Array | None = None,
    ) -> Array:
        """`dy * (softmax - label)`, as in Paddle even for weights that do not sum to 1."""
