"""The norms and softmax, over the kernels of native/queue_norms.cpp."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cpu._native import MAX_RANK, Queue, are_dense, empty
from gpugraph.backends.cpu.programs import FLOAT32
from gpugraph.backends.layout import DType, Order
from gpugraph.backends.norms import LONGEST_ROW, Gradients, Norm, Norms, Statistics, arrangement

#: Many rows this short go faster by their formula, whose vectors lie across the rows.
_SHORT_ROW, _MANY = 4, 1 << 13


def _vectors(count: int, length: int) -> list[Array]:
    return [np.empty(length, FLOAT32) for _ in range(count)]


class NativeNorms(Norms):
    queue: Queue

    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if kernel in ("softmax", "cross_entropy") and x.shape[axis] <= _SHORT_ROW:
            fits = math.prod(x.shape) < _MANY
        else:
            fits = kernel == "batch_norm" or math.prod(x.shape[axis:]) <= LONGEST_ROW
        return fits and x.dtype == FLOAT32 and len(x.shape) <= MAX_RANK

    def _dense(self, x: Array | None) -> Array:
        if x is None or ((flags := x.flags).c_contiguous and flags.aligned):
            return x
        self.queue.copy(x, result := empty(x.shape, x.dtype, ()))
        return result

    def _channels(self, x: Array, norm: Norm, out: Array | None) -> tuple[Order, Norm, int, Array]:
        """The order to work in, the arguments that follow the arrays, and room for a result."""
        order, _, _, inner = arrangement(x.shape, x.strides, FLOAT32, norm.axis)
        if not are_dense(*norm[1:5]):
            norm = Norm._make((norm.axis, *map(self._dense, norm[1:5]), *norm[5:]))
        return order, norm, inner, empty(x.shape, FLOAT32, order) if out is None else out

    def batch_norm(
        self, x: Array, norm: Norm, residual: Array | None = None, *, out: Array | None = None
    ) -> Array:
        order, norm, inner, out = self._channels(x, norm, out)
        x = self._dense(x.transpose(order))
        if residual is not None:
            residual = self._dense(residual.transpose(order))
        self.queue.batch_norm(x, norm, residual, inner, out.transpose(order))
        return out

    def batch_norm_training(
        self,
        x: Array,
        norm: Norm,
        momentum: float,
        residual: Array | None = None,
        *,
        out: Any = None,
    ) -> tuple[Array, Statistics]:
        out, vectors = out or (None, _vectors(4, len(norm.scale)))
        order, norm, inner, out = self._channels(x, norm, out)
        found = Statistics(*vectors)
        x = self._dense(x.transpose(order))
        if residual is not None:
            residual = self._dense(residual.transpose(order))
        y = out.transpose(order)
        self.queue.batch_norm_training(x, norm, residual, inner, momentum, y, found)
        return out, found

    def batch_norm_grad(
        self, x: Array, dy: Array, norm: Norm, of_batch: bool, affine: bool, *, out: Any = None
    ) -> Gradients:
        sums = of_batch or affine
        dx, dscale, dbias = out or (None, *(_vectors(2, len(norm.scale)) if sums else (None, None)))
        order, norm, inner, dx = self._channels(x, norm, dx)
        x, dy = self._dense(x.transpose(order)), self._dense(dy.transpose(order))
        self.queue.batch_norm_grad(x, dy, norm, inner, of_batch, dx.transpose(order), dscale, dbias)
        return dx, dscale, dbias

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
        out = empty(x.shape, FLOAT32, ()) if out is None else out
        x, scale, bias = map(self._dense, (x, scale, bias))
        self.queue.layer_norm(x, scale, bias, math.prod(x.shape[axis:]), epsilon, out)
        return out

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
        length = math.prod(x.shape[axis:])
        dx, dscale, dbias = out or (
            empty(x.shape, FLOAT32, ()),
            *((None, None) if affine is None else _vectors(2, length)),
        )
        x, dy, scale = map(self._dense, (x, dy, scale))
        self.queue.layer_norm_grad(x, dy, scale, length, epsilon, dx, dscale, dbias)
        return dx, dscale, dbias

    def softmax(
        self, x: Array, floor: float, logarithm: bool, *, out: Array | None = None
    ) -> Array:
        out = empty(x.shape, FLOAT32, ()) if out is None else out
        self.queue.softmax(self._dense(x), None, x.shape[-1], floor, logarithm, out)
        return out

    def softmax_grad(
        self, y: Array, dy: Array, logarithm: bool, *, out: Array | None = None
    ) -> Array:
        dx = empty(y.shape, FLOAT32, ()) if out is None else out
        self.queue.softmax(self._dense(y), self._dense(dy), y.shape[-1], 0.0, logarithm, dx)
        return dx

    def _labels(self, label: Array) -> Array:
        """Dense weights, or an index of one row."""
        label = self._dense(label)
        return label if label.dtype == FLOAT32 else label.reshape(1, -1)

    def cross_entropy(
        self, x: Array, label: Array, ignore_index: int, what: str, *, out: Any = None
    ) -> tuple[Array, Array]:
        x, label, length = self._dense(x), self._labels(label), x.shape[-1]
        rows = x.shape[:-1]
        loss, statistics = out or (np.empty((*rows, 1), FLOAT32), np.empty((*rows, 2), FLOAT32))
        self.queue.cross_entropy(x, label, None, length, ignore_index, what, statistics, loss)
        return loss, statistics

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
        x, label, dy = self._dense(x), self._labels(label), self._dense(dy)
        dx = empty(x.shape, FLOAT32, ()) if out is None else out
        self.queue.cross_entropy(x, label, dy, x.shape[-1], ignore_index, "Label", statistics, dx)
        return dx
