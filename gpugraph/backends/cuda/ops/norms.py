"""The norms and softmax: the kernels over channels.cuh and rows.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugraph.backends.base import Array, Window
from gpugraph.backends.cuda.checks import norm_cases
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, index_type, power_of_two
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import Fixed, Setting
from gpugraph.backends.cuda.products.tallies import convolve_and_sum
from gpugraph.backends.layout import CHANNELS_LAST, DType, Order, Shape, dense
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
#: The tallies in a cache line.
_TALLY_LANES = 8


def _width(length: int, dtype: DType) -> int:
    return 1 if length % (16 // dtype.itemsize) else 16 // dtype.itemsize


def is_long(length: int) -> bool:
    return length > _HELD * THREADS


def team_for(length: int, width: int, threads: int) -> int:
    """The threads that serve a row. They are at least enough to read whole cache lines."""
    least = min(power_of_two(length // width), 8 if width > 1 else 32)
    return min(max(power_of_two(ceil_div(length, _HELD)), least), threads)


def _plan_rows(
    family: str, shape: Shape, axis: int, dtype: DType, *settings: tuple[str, Setting]
) -> Launch:
    rows, length = math.prod(shape[:axis]), math.prod(shape[axis:])
    width, long = _width(length, dtype), is_long(length)
    # Few large blocks keep all the long rows that are in progress within the second-level cache.
    threads = 2 * THREADS if long else THREADS
    team = team_for(length, width, threads)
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
        return _Tiling.cut(
            dtype, index, channels, positions, span, chunks, lanes, width, packs, planes
        )

    @staticmethod
    def cut(
        dtype: DType,
        index: DType,
        channels: int,
        positions: int,
        span: int,
        chunks: int,
        lanes: int,
        width: int = 1,
        packs: int = 1,
        planes: bool = False,
    ) -> _Tiling:
        tiles = channels if planes else ceil_div(channels, lanes * width)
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
    gpu: Launcher,
    sizes: tuple[int, int, int],
    dtype: DType,
    activation: str | None,
    gradient: bool,
    shortcut: bool,
) -> _Plan:
    tiling, function = _Tiling.of(gpu, *sizes, dtype), _ACTIVATIONS[activation]
    passes = (
        (("GRADIENT_SUMS", function, shortcut), ("BACKWARD", function, False))
        if gradient
        else (("SUMS", "Identity", False), ("FORWARD", function, shortcut))
    )
    first, second = (
        tiling.launch("batch_norm", tiling.chunks, PASS=name, ACTIVATION=each, SHORTCUT=joins)
        for name, each, joins in passes
    )
    return _Plan(first, second, tiling.partials)


def _plan_tallies(rows: int, channels: int, chunks: int, dtype: DType) -> Launch:
    """It fills as many chunks as the sums of the image itself would."""
    lanes = min(power_of_two(channels), _TALLY_LANES)
    tiling = _Tiling.cut(
        dtype, index_type(rows * channels), channels, rows, ceil_div(rows, chunks), chunks, lanes
    )
    return tiling.launch(
        "batch_norm", chunks, PASS="TALLIES", ACTIVATION="Identity", SHORTCUT=False
    )


class _Images(NamedTuple):
    """The first pointers of batch_norm.cu."""

    x: Array
    dy: Array | None = None
    other: Array | None = None
    gate: Array | None = None
    tallies: Array | None = None


def _plan_affine(gpu: Launcher, rows: int, length: int, dtype: DType, weight: DType) -> _Plan:
    tiling = _Tiling.of(gpu, rows, length, 1, dtype)
    first = tiling.launch("affine_grad", tiling.chunks, Weight=weight, FINISH=False)
    second = tiling.launch("affine_grad", 1, Weight=weight, FINISH=True)
    return _Plan(first, second, tiling.partials)


class CudaNorms(Launcher, Norms):
    norms_take_residuals = True

    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if x.dtype not in _DTYPES or kernel not in norm_cases.BY_KERNEL:
            return False
        if kernel == "batch_norm":
            planes = arrangement(x.shape, x.strides, x.dtype, axis).inner > 1
            case = "planes" if planes else "channels last"
        elif (length := math.prod(x.shape[axis:])) <= LONGEST_ROW:
            case = "long rows" if is_long(length) else "short rows"
        else:
            return False
        return norm_cases.BY_KERNEL[kernel].passes(self, x.dtype, case)

    def offers_shortcuts(self, dtype: DType, gradient: bool) -> bool:
        cases = "channels last", "planes"
        return all(norm_cases.shortcut.passes(self, dtype, case) for case in cases)

    def _given(self, x: Array | None, order: Order | None = None) -> Array | None:
        return None if x is None else self.packed(x, order)

    def _plan_sums(self, image: Shape, dtype: DType) -> _Plan:
        sizes = arrangement(image, dense(image, dtype, CHANNELS_LAST).strides, dtype, 1)[1:]
        return self.planned(_plan_batch_norm, self, sizes, dtype, None, False, False)

    def room_for_sums(self, image: Shape, dtype: DType) -> Shape | None:
        passes = norm_cases.tallies.passes(self, dtype, "channels last")
        return self._plan_sums(image, dtype).partials if passes else None

    def sum_channels(self, y: Array, tallies: Array | None, sums: Array) -> Array:
        """Of a dense channels-last image, which is read only if it has no tallies."""
        if tallies is None:
            launch = self._plan_sums(y.shape, y.dtype).first
        else:
            launch = self.planned(_plan_tallies, *tallies.shape[:2], sums.shape[0], y.dtype)
        self.run(launch, [*_Images(y, tallies=tallies), None, sums, *[None] * 8], [0] * 5)
        return sums

    def conv2d_with_sums(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        bias: Array | None,
        *,
        out: Any = None,
    ) -> tuple[Array, Array]:
        shape = (x.shape[0], weight.shape[0], *window.positions(x.shape[2:]))
        y, sums = out or (
            self.empty(shape, x.dtype, CHANNELS_LAST),
            self.empty(self._plan_sums(shape, x.dtype).partials, _FLOAT64),
        )
        convolve_and_sum(self, x, weight, window, groups, bias, CudaNorms.sum_channels, y, sums)
        return y, sums

    def _batch_norm(
        self,
        images: _Images,
        norm: Norm,
        results: int,
        out: Array | None,
        vectors: Sequence[Array] = (),
        momentum: float = 0.0,
        of_batch: bool = False,
        sums: Array | None = None,
        gated: Array | None = None,
    ) -> tuple[Array, Sequence[Array]]:
        """The result that is like `x`, and as many vectors as asked for, which take the sums."""
        x, gradient = images.x, images.dy is not None
        found = arrangement(x.shape, x.strides, x.dtype, norm.axis)
        order, shortcut = found.order, images.other is not None or images.gate is not None
        key = found[1:], x.dtype, norm.activation, gradient, shortcut
        plan = self.planned(_plan_batch_norm, self, *key)
        out = self.empty(x.shape, x.dtype, order) if out is None else out
        vectors = vectors or [self.empty((found.channels,), FLOAT32) for _ in range(results)]
        images = _Images(*(self._given(each, order) for each in images))
        if unsummed := results and sums is None:
            sums = self.empty(plan.partials, _FLOAT64)
        rest = [sums, *map(self.packed, norm[1:5]), *vectors, *[None] * (4 - results)]
        scalars = norm.epsilon, norm.parameter, momentum, 1 - momentum, of_batch
        if unsummed:
            self.run(plan.first, [*images, gated, *rest], scalars)
        if gated is not None:
            images = _Images(images.x, gated)
        self.run(plan.second, [*images, out, *rest], scalars)
        return out, vectors

    def batch_norm(
        self, x: Array, norm: Norm, residual: Array | None = None, *, out: Array | None = None
    ) -> Array:
        return self._batch_norm(_Images(x, other=residual), norm, 0, out)[0]

    def batch_norm_training(
        self,
        x: Array,
        norm: Norm,
        momentum: float,
        residual: Array | None = None,
        sums: Array | None = None,
        *,
        out: Any = None,
    ) -> tuple[Array, Statistics]:
        y, vectors = out or (None, ())
        images = _Images(x, other=residual)
        y, vectors = self._batch_norm(images, norm, 4, y, vectors, momentum, sums=sums)
        return y, Statistics(*vectors)

    def batch_norm_grad(
        self,
        x: Array,
        dy: Array,
        norm: Norm,
        of_batch: bool,
        affine: bool,
        gate: Array | None = None,
        other: Array | None = None,
        *,
        out: Any = None,
    ) -> Any:
        dx, dscale, dbias, *gated = out or (None, None, None)
        if gate is not None and not gated:
            order = arrangement(x.shape, x.strides, x.dtype, norm.axis).order
            gated = [self.empty(x.shape, x.dtype, order)]
        count, given = 2 * (of_batch or affine), () if dscale is None else (dbias, dscale)
        dx, vectors = self._batch_norm(
            _Images(x, dy, other, gate), norm, count, dx, given, 0.0, of_batch, None, *gated
        )
        dbias, dscale = vectors or (None, None)
        return dx, dscale, dbias, *gated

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
