"""The norms and softmax: the kernels over channels.cuh and rows.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import norm_cases
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, index_type, power_of_two
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Fixed, Setting
from gpugraph.backends.layout import DType, Shape
from gpugraph.backends.norms import LONGEST_ROW, Gradients, Norm, Norms, Statistics, arrangement
from gpugraph.backends.precision import HALVES

_FLOAT64 = np.dtype(np.float64)
_DTYPES = HALVES | {FLOAT32}
_ACTIVATIONS = {None: "Identity", "relu": "Relu", "clip": "Clip", "leaky_relu": "LeakyRelu"}
#: The elements of a row that one thread of rows.cuh keeps in registers.
_HELD = 16
#: channels.cuh's BATCH, and the most accesses that a thread should add up in float32.
_FEWEST_ACCESSES, _MOST_ACCESSES = 4, 1024
_BLOCKS_PER_PROCESSOR = 4


def _width(length: int, dtype: DType) -> int:
    return 1 if length % (16 // dtype.itemsize) else 16 // dtype.itemsize


def _is_long(length: int) -> bool:
    return length > _HELD * THREADS


def _plan_rows(
    family: str, shape: Shape, axis: int, dtype: DType, *settings: tuple[str, Setting]
) -> Launch:
    rows, length = math.prod(shape[:axis]), math.prod(shape[axis:])
    width, long = _width(length, dtype), _is_long(length)
    # Few large blocks keep all the long rows that are in progress within the second-level cache.
    threads = 2 * THREADS if long else THREADS
    # A team is at least large enough to read whole cache lines.
    least = min(power_of_two(length // width), 8 if width > 1 else 32)
    team = min(max(power_of_two(ceil_div(length, _HELD)), least), threads)
    index = index_type(rows * length, 2 * rows)
    chosen = kernel(
        family, threads, Index=index, Value=dtype, WIDTH=width, LONG=long, **dict(settings)
    )
    return chosen.over(rows * team, rows=rows, length=length, team_bits=team.bit_length() - 1)


class _Tiling(NamedTuple):
    """How channels.cuh cuts an array into blocks."""

    settings: dict[str, Setting]
    fixed: dict[str, Fixed]
    tiles: int
    chunks: int
    partials: Shape

    @staticmethod
    def of(gpu: Launcher, outer: int, channels: int, inner: int, dtype: DType) -> _Tiling:
        planes = inner > 1
        width = _width(inner if planes else channels, dtype)
        packs = inner // width if planes else 1
        # A tile is one cache line wide, which leaves the fewest partial sums per block.
        lanes = 1 if planes else min(power_of_two(channels // width), 8 if width > 1 else 32)
        tiles = channels if planes else ceil_div(channels, lanes * width)
        positions, members = outer * packs, THREADS // lanes
        chunks = min(
            gpu.device.processors * _BLOCKS_PER_PROCESSOR // tiles,
            ceil_div(positions, members * _FEWEST_ACCESSES),
            math.isqrt(positions // 2),  # since each block reads the sums of all chunks
        )
        chunks = max(chunks, ceil_div(positions, members * _MOST_ACCESSES))
        span = ceil_div(positions, chunks * members) * members
        chunks = ceil_div(positions, span)
        index = index_type(outer * channels * inner, 2 * outer)
        fixed: dict[str, Fixed] = {
            "channels": channels,
            "positions": positions,
            "span": span,
            "chunks": chunks,
            "lane_bits": lanes.bit_length() - 1,
            "tiles": tiles,
            "packs": packs,
        }
        settings: dict[str, Setting] = {
            "Index": index,
            "Value": dtype,
            "PLANES": planes,
            "WIDTH": width,
        }
        return _Tiling(settings, fixed, tiles, chunks, (chunks, channels, 2))

    def launch(self, family: str, chunks: int, **settings: Setting) -> Launch:
        chosen = kernel(family, THREADS, **self.settings, **settings)
        return Launch(chosen, self.tiles * chunks, self.fixed)


class _Plan(NamedTuple):
    """A launch that leaves partial sums, and one that reads them."""

    first: Launch
    second: Launch
    partials: Shape


def _plan_batch_norm(
    gpu: Launcher, sizes: tuple[int, int, int], dtype: DType, activation: str | None, gradient: bool
) -> _Plan:
    tiling, function = _Tiling.of(gpu, *sizes, dtype), _ACTIVATIONS[activation]
    passes = (
        (("GRADIENT_SUMS", function), ("BACKWARD", function))
        if gradient
        else (("SUMS", "Identity"), ("FORWARD", function))
    )
    first, second = (
        tiling.launch("batch_norm", tiling.chunks, PASS=name, ACTIVATION=each)
        for name, each in passes
    )
    return _Plan(first, second, tiling.partials)


def _plan_affine(gpu: Launcher, rows: int, length: int, dtype: DType, weight: DType) -> _Plan:
    tiling = _Tiling.of(gpu, rows, length, 1, dtype)
    first = tiling.launch("affine_grad", tiling.chunks, Weight=weight, FINISH=False)
    second = tiling.launch("affine_grad", 1, Weight=weight, FINISH=True)
    return _Plan(first, second, tiling.partials)


class CudaNorms(Launcher, Norms):
    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if x.dtype not in _DTYPES or kernel not in norm_cases.BY_KERNEL:
            return False
        if kernel == "batch_norm":
            planes = arrangement(x.shape, x.strides, x.dtype, axis).inner > 1
            case = "planes" if planes else "channels last"
        elif (length := math.prod(x.shape[axis:])) <= LONGEST_ROW:
            case = "long rows" if _is_long(length) else "short rows"
        else:
            return False
        return norm_cases.BY_KERNEL[kernel].passes(self, x.dtype, case)

    def _given(self, x: Array | None) -> Array | None:
        return None if x is None else self.packed(x)

    def _batch_norm(
        self,
        x: Array,
        dy: Array | None,
        norm: Norm,
        results: int,
        out: Array | None,
        vectors: Sequence[Array] = (),
        momentum: float = 0.0,
        of_batch: bool = False,
    ) -> tuple[Array, Sequence[Array]]:
        """The result that is like `x`, and as many vectors as asked for, which take the sums."""
        found = arrangement(x.shape, x.strides, x.dtype, norm.axis)
        order, gradient = found.order, dy is not None
        plan = self.planned(_plan_batch_norm, self, found[1:], x.dtype, norm.activation, gradient)
        out = self.empty(x.shape, x.dtype, order) if out is None else out
        vectors = vectors or [self.empty((found.channels,), FLOAT32) for _ in range(results)]
        arrays = [
            self.packed(x, order),
            self.packed(dy, order) if gradient else None,
            out,
            self.empty(plan.partials, _FLOAT64) if results else None,
            *map(self.packed, norm[1:5]),
            *vectors,
            *[None] * (4 - results),
        ]
        scalars = norm.epsilon, norm.parameter, momentum, 1 - momentum, of_batch
        if results:
            self.run(plan.first, arrays, scalars)
        self.run(plan.second, arrays, scalars)
        return out, vectors

    def batch_norm(self, x: Array, norm: Norm, *, out: Array | None = None) -> Array:
        return self._batch_norm(x, None, norm, 0, out)[0]

    def batch_norm_training(
        self, x: Array, norm: Norm, momentum: float, *, out: Any = None
    ) -> tuple[Array, Statistics]:
        y, vectors = out or (None, ())
        y, vectors = self._batch_norm(x, None, norm, 4, y, vectors, momentum)
        return y, Statistics(*vectors)

    def batch_norm_grad(
        self, x: Array, dy: Array, norm: Norm, of_batch: bool, affine: bool, *, out: Any = None
    ) -> Gradients:
        dx, dscale, dbias = out or (None, None, None)
        count, given = 2 * (of_batch or affine), () if dscale is None else (dbias, dscale)
        dx, vectors = self._batch_norm(x, dy, norm, count, dx, given, of_batch=of_batch)
        dbias, dscale = vectors or (None, None)
        return dx, dscale, dbias

    def _layer_norm(self, x: Array, axis: int, weight: Array | None, gradient: bool) -> Launch:
        settings = ("Weight", x.dtype if weight is None else weight.dtype), ("GRADIENT", gradient)
        return self.planned(_plan_rows, "layer_norm", x.shape, axis, x.dtype, *settings)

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
        out = self.empty(x.shape, x.dtype) if out is None else out
        launch = self._layer_norm(x, axis, bias if scale is None else scale, False)
        arrays = [self.packed(x), None, self._given(scale), self._given(bias), out, None]
        self.run(launch, arrays, [epsilon])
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
        rows, length = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
        x, dy, dx = self.packed(x), self.packed(dy), out[0] if out else self.empty(x.shape, x.dtype)
        spreads = None if affine is None else self.empty((rows, 2), FLOAT32)
        launch = self._layer_norm(x, axis, scale, True)
        self.run(launch, [x, dy, self._given(scale), None, dx, spreads], [epsilon])
        if affine is None:
            return dx, None, None
        plan = self.planned(_plan_affine, self, rows, length, x.dtype, affine)
        dscale, dbias = out[1:] if out else [self.empty((length,), affine) for _ in range(2)]
        arrays = [x, dy, spreads, self.empty(plan.partials, _FLOAT64), dscale, dbias]
        self.run(plan.first, arrays)
        self.run(plan.second, arrays)
        return dx, dscale, dbias

    def _softmax(self, x: Array, logarithm: bool, gradient: bool) -> Launch:
        settings = ("LOGARITHM", logarithm), ("GRADIENT", gradient)
        return self.planned(_plan_rows, "softmax", x.shape, -1, x.dtype, *settings)

    def softmax(
        self, x: Array, floor: float, logarithm: bool, *, out: Array | None = None
    ) -> Array:
        out = self.empty(x.shape, x.dtype) if out is None else out
        self.run(self._softmax(x, logarithm, False), [self.packed(x), None, out], [floor])
        return out

    def softmax_grad(
        self, y: Array, dy: Array, logarithm: bool, *, out: Array | None = None
    ) -> Array:
        dx = self.empty(y.shape, y.dtype) if out is None else out
        self.run(self._softmax(y, logarithm, True), [self.packed(y), self.packed(dy), dx], [0.0])
        return dx

    def _cross_entropy(self, x: Array, label: Array, gradient: bool) -> Launch:
        settings = ("Label", label.dtype), ("GRADIENT", gradient)
        return self.planned(_plan_rows, "cross_entropy", x.shape, -1, x.dtype, *settings)

    def cross_entropy(
        self, x: Array, label: Array, ignore_index: int, what: str, *, out: Any = None
    ) -> tuple[Array, Array]:
        rows = x.shape[:-1]
        loss, statistics = out or (self.empty((*rows, 1), x.dtype), self.empty((*rows, 2), FLOAT32))
        arrays = [
            self.packed(x),
            self.packed(label),
            None,
            statistics,
            loss,
            self.complaints.mailbox,
        ]
        scalars = [self.complaints.of_index(what), ignore_index]
        self.run(self._cross_entropy(x, label, False), arrays, scalars)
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
        dx = self.empty(x.shape, x.dtype) if out is None else out
        arrays = [self.packed(x), self.packed(label), self.packed(dy), statistics, dx, None]
        self.run(self._cross_entropy(x, label, True), arrays, [0, ignore_index])
        return dx
