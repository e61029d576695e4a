"""The Backend interface, with each kernel handed to the module of its family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.backends.base import (
    NO_EPILOGUE,
    Array,
    Backend,
    Call,
    Epilogue,
    Fold,
    Pair,
    Reduction,
    Window,
)
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, index_type
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.ops import elementwise, folding, indexing, pooling, reductions, regions
from gpugraph.backends.cuda.ops import updates as updating
from gpugraph.backends.cuda.ops.norms import CudaNorms
from gpugraph.backends.cuda.products import convolution, matmul, selection
from gpugraph.backends.cuda.runtime.nccl import NcclExchange
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Shape
from gpugraph.backends.peers import Exchange, Peers
from gpugraph.backends.precision import Precision
from gpugraph.backends.suppression import Suppressing
from gpugraph.backends.updates import Update


def _plan_uniform(count: int) -> Launch:
    return kernel("random", Index=index_type(count)).over(ceil_div(count, 8), count=count)


class CudaBackend(CudaNorms, Suppressing):
    def copy(self, x: Array, *, out: Array | None = None) -> Array:
        return elementwise.copy(self, x, out)

    def fill(self, value: Scalar, *, out: Array) -> Array:
        return elementwise.fill(self, value, out)

    def gather(self, x: Array, index: Array, what: str, *, out: Array | None = None) -> Array:
        return indexing.gather(self, x, index, what, out)

    def scatter_add(
        self, updates: Array, index: Array, length: int, what: str, *, out: Array | None = None
    ) -> Array:
        return indexing.scatter_add(self, updates, index, length, what, out)

    def precision(self, allowed: DType) -> Precision:
        # Without tensor cores, the float32 kernels are the fastest.
        pays = selection.uses_tensor_cores(self, allowed, tf32=False)
        return Precision(allowed, allowed) if pays else Precision()

    def exchange(self, peers: Peers) -> Exchange:
        return NcclExchange(self, peers)

    def plan(self, calls: Sequence[Call]) -> Any:
        if any(call.kernel == "collective" for call in calls):  # a graph holds only our kernels
            return Backend.plan(self, calls)
        with autotune.wanted(self):
            return super().plan(calls)

    def fused(
        self, operands: Sequence[Array | Scalar], formula: Formula, *, out: Array | None = None
    ) -> Array:
        return elementwise.fused(self, operands, formula, out)

    def chained(self, formula: Formula) -> Callable[..., Array]:
        return elementwise.eager(self, formula)

    def reduce(self, x: Array, how: Reduction, axes: Shape, *, out: Array | None = None) -> Array:
        return reductions.reduce(self, x, how, axes, out)

    def argmax(self, x: Array, smallest: bool, *, out: Array | None = None) -> Array:
        return reductions.argmax(self, x, smallest, out)

    def region_argmax(
        self, pixels: Array, windows: Array, width: int, *, out: Array | None = None
    ) -> Array:
        return regions.region_argmax(self, pixels, windows, width, out)

    def region_product(
        self,
        a: Array,
        b: Array,
        c: Array,
        spans: Array,
        wanted: int,
        shape: Shape,
        *,
        out: Array | None = None,
    ) -> Array:
        return regions.region_product(self, [a, b, c], spans, wanted, shape, out)

    def suppress(
        self, boxes: Array, eligible: Array, threshold: float, eta: float, extra: int, most: int
    ) -> Array:
        return regions.suppress(self, boxes, eligible, threshold, eta, extra, most)

    def argsort(self, x: Array, descending: bool, *, out: Array | None = None) -> Array:
        return indexing.argsort(self, x, descending, out)

    def uniform(self, shape: Shape, seed: int, stream: int, *, out: Array | None = None) -> Array:
        out = self.empty(shape, FLOAT32) if out is None else out
        self.run(self.planned(_plan_uniform, math.prod(shape)), [out], [seed, stream])
        return out

    def matmul(
        self, a: Array, b: Array, epilogue: Epilogue = NO_EPILOGUE, *, out: Array | None = None
    ) -> Array:
        return matmul.matmul(self, a, b, epilogue, out)

    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
        *,
        out: Array | None = None,
    ) -> Array:
        return convolution.conv2d(self, x, weight, window, groups, epilogue, out)

    def conv2d_data_grad(
        self,
        dy: Array,
        weight: Array,
        window: Window,
        groups: int,
        image: Pair,
        *,
        out: Array | None = None,
    ) -> Array:
        return convolution.data_grad(self, dy, weight, window, groups, image, out)

    def conv2d_weight_grad(
        self, x: Array, dy: Array, window: Window, groups: int, *, out: Array | None = None
    ) -> Array:
        return convolution.weight_grad(self, x, dy, window, groups, out)

    def max_pool(self, x: Array, window: Window, *, out: Array | None = None) -> Array:
        return pooling.max_pool(self, x, window, out)

    def max_pool_pick(
        self, x: Array, values: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        return pooling.max_pool_pick(self, x, values, window, out)

    def max_pool_grad(
        self, x: Array, dy: Array, window: Window, *, out: Array | None = None
    ) -> Array:
        return pooling.max_pool_grad(self, x, dy, window, out)

    def avg_pool(
        self, x: Array, window: Window, exclusive: bool, *, out: Array | None = None
    ) -> Array:
        return pooling.avg_pool(self, x, window, exclusive, out)

    def avg_pool_grad(
        self, dy: Array, window: Window, exclusive: bool, image: Pair, *, out: Array | None = None
    ) -> Array:
        return pooling.avg_pool_grad(self, dy, window, exclusive, image, out)

    def fold_batch_norms(self, folds: Sequence[Fold]) -> list[tuple[Array, Array]]:
        return folding.fold_batch_norms(self, folds)

    def update_all(
        self, jobs: Sequence[Sequence[Array | Scalar]], update: Update, *, out: Any = None
    ) -> list[Sequence[Array]]:
        return updating.update_all(self, jobs, update, out)

    def sums_of_squares(self, arrays: Sequence[Array], *, out: Array | None = None) -> Array:
        return updating.sums_of_squares(self, arrays, out)
