"""The Backend interface, with each kernel handed to the module of its family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from gpugraph.backends.base import (
    NO_EPILOGUE,
    Array,
    Backend,
    Call,
    Epilogue,
    Window,
)
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, index_type
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.ops import elementwise, folding, indexing, pooling, reductions, regions
from gpugraph.backends.cuda.ops import updates as updating
from gpugraph.backends.cuda.ops.joining import CudaJoining
from gpugraph.backends.cuda.ops.running import CudaRunning
from gpugraph.backends.cuda.ops.sum_norms import CudaSumNorms
from gpugraph.backends.cuda.ops.trellis import CudaTrellises
from gpugraph.backends.cuda.products import attention, convolution, matmul, selection
from gpugraph.backends.cuda.runtime.nccl import NcclExchange
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, Shape
from gpugraph.backends.peers import Exchange, Peers
from gpugraph.backends.precision import Precision
from gpugraph.backends.suppression import Suppressing


def _plan_uniform(count: int) -> Launch:
    return kernel("random", Index=index_type(count)).over(ceil_div(count, 8), count=count)


def _is_collective(call: Call) -> bool:
    return call.kernel == "collective"


class CudaBackend(CudaJoining, CudaRunning, CudaTrellises, CudaSumNorms, Suppressing):
    products_take_gelu = True

    copy = elementwise.copy
    gather = indexing.gather
    scatter_add = indexing.scatter_add
    merge_rows = indexing.merge_rows
    _write_rows = indexing.write_rows
    fused = elementwise.fused
    chained = elementwise.eager
    reduce = reductions.reduce
    argmax = reductions.argmax
    region_argmax = regions.region_argmax
    suppress = regions.suppress
    argsort = indexing.argsort
    largest = indexing.largest
    offers_attention = attention.offers
    attention = attention.attention
    conv2d_data_grad = convolution.data_grad
    conv2d_weight_grad = convolution.weight_grad
    max_pool = pooling.max_pool
    max_pool_pick = pooling.max_pool_pick
    max_pool_grad = pooling.max_pool_grad
    avg_pool = pooling.avg_pool
    avg_pool_grad = pooling.avg_pool_grad
    fold_batch_norms = folding.fold_batch_norms
    update_all = updating.update_all
    sums_of_squares = updating.sums_of_squares

    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        return kernel == "largest" or super().offers(kernel, x, axis)

    def fill(self, value: Scalar, *, out: Array) -> Array:
        return elementwise.fill(self, value, out)

    def precision(self, allowed: DType) -> Precision:
        # Without tensor cores, the float32 kernels are the fastest.
        pays = selection.uses_tensor_cores(self, allowed, tf32=False)
        return Precision(allowed, allowed) if pays else Precision()

    def exchange(self, peers: Peers) -> Exchange:
        return NcclExchange(self, peers)

    def plan(self, calls: Sequence[Call]) -> Any:
        if any(map(_is_collective, calls)):
            return self._plan_in_parts(calls)
        with autotune.wanted(self):
            return super().plan(calls)

    def _plan_in_parts(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A graph holds no collective, so there is one for each run between collectives."""
        parts = [list(run) for _, run in groupby(calls, _is_collective)]
        steps: list[Callable[[], None]] = []

        def replay() -> None:
            for step in steps:
                step()
            for part in parts[len(steps) :]:
                if _is_collective(part[0]):
                    steps.append(Backend.plan(self, part))
                    steps[-1]()
                else:
                    with autotune.wanted(self):
                        steps.append(self.run_and_plan(part))

        return replay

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

    def uniform(self, shape: Shape, seed: int, stream: int, *, out: Array | None = None) -> Array:
        out = self.empty(shape, FLOAT32) if out is None else out
        self.run(self.planned(_plan_uniform, math.prod(shape)), [out, None], [seed, stream])
        return out

    def draw(self, key: Array, shape: Shape, *, out: Array | None = None) -> Array:
        out = self.empty(shape, FLOAT32) if out is None else out
        self.run(self.planned(_plan_uniform, math.prod(shape)), [out, key], [0, 0])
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
