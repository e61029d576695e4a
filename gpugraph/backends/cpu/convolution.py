"""Chooses the native kernel for a convolution, and for its transpose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from numpy.lib.stride_tricks import as_strided

from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue, Pair, Window
from gpugraph.backends.cpu import estimates
from gpugraph.backends.cpu._native import Queue, takes
from gpugraph.backends.cpu.lowering import Lowering, Room, floats, packed_weights, takes_epilogue
from gpugraph.backends.cpu.programs import FLOAT32
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout, Shape

#: With fewer input channels than this, a row of the window is read as one run of floats.
_FEW_CHANNELS = 8
#: The most floats of transformed weights that are made at a time, for one use.
_TILE_FLOATS = 5 << 19
#: Channels that are whole panels at every SIMD level.
_BLOCK_UNIT = 64


def reads_runs(x: Array, window: Window, groups: int) -> bool:
    few = groups == 1 and x.shape[1] < _FEW_CHANNELS
    return few and window.size[1] > 1 and window.dilation[1] == 1


def output_blocks(outputs: int, inputs: int, size: Shape, tile: int) -> list[slice]:
    """Channels for which Winograd's weights, or their gradients, fit the last-level cache."""
    floats = estimates.tile_elements(size, tile) * outputs * inputs
    count = math.ceil(floats / _TILE_FLOATS) if tile else 1
    step = math.ceil(outputs / count / _BLOCK_UNIT) * _BLOCK_UNIT
    return [slice(first, min(first + step, outputs)) for first in range(0, outputs, step)]


class _Phase(NamedTuple):
    """Along one axis, the inputs that are a stride apart and so meet the same taps."""

    inputs: range
    taps: range  # backwards
    before: int
    dilation: int
    #: How many neighbouring phases it stands for. Each has the next inputs and the next taps.
    width: int = 1


def _phases(length: int, size: int, stride: int, before: int, dilation: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    period = stride // common
    inverse = pow(dilation // common, -1, period)
    for start in range(min(stride, length)):
        steps, rest = divmod(start + before, common)
        taps = range(0) if rest else range(steps * inverse % period, size, period)[::-1]
        reach = (taps.start * dilation - start - before) // stride
        yield _Phase(range(start, length, stride), taps, reach, dilation // common)


def _side_by_side(phases: Iterable[_Phase]) -> Iterator[_Phase]:
    """Joins the undilated phases that read the same gradients, as the channels of wider pixels."""
    for _, run in itertools.groupby(phases, lambda x: (len(x.inputs), len(x.taps), x.before)):
        first, *others = run
        yield first._replace(width=1 + len(others))


def _without_overlap(window: Window, counts: Shape, image: Pair) -> Window:
    """A lone window on an axis may as well stride past itself, so that no tap meets only zeros."""
    down, across = (
        size if count == dilation == 1 and length > 1 else stride
        for size, stride, dilation, count, length in zip(
            window.size, window.stride, window.dilation, counts, image, strict=True
        )
    )
    return window._replace(stride=(down, across))


def _by_group(weight: Array, groups: int) -> Array:
    """A view as [groups, outputs, height, width, inputs]."""
    return weight.reshape(groups, -1, *weight.shape[1:]).transpose(0, 1, 3, 4, 2)


def _dense_copy(weights: Array, queue: Queue, room: Room) -> Array:
    queue.copy(weights, dense := room(weights.shape))
    return dense


def _by_turn(weights: Array, queue: Queue, room: Room) -> Array:
    """The weights of square groups, as `Queue.depthwise` takes them."""
    groups, size, height, width, _ = weights.shape
    taps = room((size, height, width, groups * size))
    for shift, turn in enumerate(taps.reshape(size, height, width, groups, size), 1):
        for offset, part in (-shift, turn[..., :-shift]), (size - shift, turn[..., -shift:]):
            if part.size:
                queue.copy(weights.diagonal(offset, 1, 4).transpose(1, 2, 0, 3), part)
    return taps


class ConvolutionLowering(Lowering):
    def _runs(self, x: Array, window: Window) -> tuple[Array, Window]:
        """Overlapping pixels that each hold a row of the window, which is then one pixel wide."""
        (top, left), (bottom, right) = window.before, window.after
        batch, channels, height, width = x.shape
        rows, columns = top + height + bottom, left + width + right
        padded = floats((batch, channels, rows, columns), CHANNELS_LAST)
        padded[:, :, :top] = padded[:, :, top + height :] = 0
        padded[..., :left] = padded[..., left + width :] = 0
        self.queue.copy(x, padded[:, :, top : top + height, left : left + width])
        shape = (batch, channels * window.size[1], rows, columns - window.size[1] + 1)
        runs = self.backend.view(padded, Layout(shape, padded.strides, padded.dtype))
        return runs, Window((window.size[0], 1), window.stride, dilation=window.dilation)

    def _winograd_once(
        self, x: Array, weights: Array, tile: int, window: Window, epilogue: Epilogue, out: Array
    ) -> None:
        """For weights that change before their next use."""
        blocks = output_blocks(weights.shape[1], weights.shape[4], window.size, tile)
        room = self.room((self._winograd_size(weights[:, blocks[0]], tile),))
        for block in blocks:
            part, own = weights[:, block], epilogue
            if epilogue.bias is not None:
                own = own._replace(bias=epilogue.bias[block])
            if epilogue.residual is not None:
                own = own._replace(residual=epilogue.residual[:, block])
            packed = room[: self._winograd_size(part, tile)]
            self.queue.winograd_pack(part, tile, packed)
            self.queue.winograd(x, packed, tile, part, window, own, out[:, block])

    def _winograd_size(self, weights: Array, tile: int) -> int:
        _, outputs, *size, inputs = weights.shape
        padded: int = outputs + -outputs % self.queue.lanes
        return estimates.tile_elements(tuple(size), tile) * padded * int(inputs)

    def _convolve(
        self,
        x: Array,
        weights: Array,
        source: tuple[Array, Hashable],
        window: Window,
        epilogue: Epilogue,
        out: Array,
        kept: bool,
        pairs: bool = False,
    ) -> None:
        """`weights` is a view of the array in `source`, and the key there tells which view.

        `kept` says whether many calls are likely to use it, and `pairs` allows bfloat16 factors.
        """
        owner, key = source
        groups, outputs, _, _, inputs = weights.shape

        # A product for each of such small groups would leave lanes or multipliers idle.
        if groups > 1 and outputs == inputs and self.queue.lanes % inputs == 0:
            taps = self._prepared(owner, (key, "depthwise"), partial(_by_turn, weights))
            self.queue.depthwise(x, taps, window, epilogue, out)
            return

        if not pairs and estimates.takes_dots(weights, self.queue.lanes):
            dense = self._prepared(owner, (key, "dots"), partial(_dense_copy, weights))
            self.queue.conv_dots(x, dense, window, epilogue, out)
        elif tile := estimates.winograd_tile(weights, window, out, self.queue.lanes, kept, pairs):

            def transformed(queue: Queue, room: Room) -> Array:
                packed = room((self._winograd_size(weights, tile),))
                queue.winograd_pack(weights, tile, packed)
                return packed

            if not self.backend.is_frozen(owner):
                self._winograd_once(x, weights, tile, window, epilogue, out)
                return
            packed = self._prepared(owner, (key, tile), transformed)
            self.queue.winograd(x, packed, tile, weights, window, epilogue, out)
        elif pairs:
            self.queue.conv_pairs(x, self._paired(owner, key, weights), window, epilogue, out)
        else:
            packed = self._prepared(owner, key, partial(packed_weights, weights))
            self.queue.conv(x, packed, window, epilogue, out)

    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
        factors: DType = FLOAT32,
        *,
        out: Array | None = None,
    ) -> Array | None:
        if not (takes(x, weight) and takes_epilogue(epilogue)):
            return None
        if out is None:
            out = floats((len(x), len(weight), *window.positions(x.shape[2:])), CHANNELS_LAST)
        if not takes(out):
            return None
        epilogue = self._epilogue(epilogue, out)
        weights, source = _by_group(weight, groups), (weight, ("conv2d", groups))

        frozen = self.backend.is_frozen(weight)
        pairs = factors != FLOAT32 and frozen and groups == 1
        if not reads_runs(x, window, groups):
            self._convolve(self._image(x), weights, source, window, epilogue, out, frozen, pairs)
            return out
        runs, narrow = self._runs(x, window)
        if pairs:
            packed = self._paired(weight, "runs", weights.reshape(*weights.shape[:3], 1, -1))
            self.queue.conv_pairs(runs, packed, narrow, epilogue, out)
        else:
            packed = self._prepared(*source, partial(packed_weights, weights))
            self.queue.conv(runs, packed, narrow, epilogue, out)
        return out

    def conv2d_data_grad(
        self,
        dy: Array,
        weight: Array,
        window: Window,
        groups: int,
        image: Pair,
        *,
        out: Array | None = None,
    ) -> Array | None:
        """One convolution of stride 1, with the weights flipped, for each pair of phases."""
        if out is None:
            out = floats((len(dy), groups * weight.shape[1], *image), CHANNELS_LAST)
        if not takes(dy, weight, out):
            return None
        dy, window = self._image(dy), _without_overlap(window, dy.shape[2:], image)
        # Outside a plan this is a training step, whose weights are replaced before the next.
        kept = self.queue is not self.immediate and self.backend.is_frozen(weight)
        swapped = _by_group(weight, groups).transpose(0, 4, 2, 3, 1)
        rows, columns = map(_phases, image, *window[:3], window.dilation)
        is_narrow = out.shape[1] <= _BLOCK_UNIT and out.strides[3] == out.shape[1] * out.itemsize
        if is_narrow and groups == 1 == window.dilation[1]:
            columns = _side_by_side(columns)
        for down, across in itertools.product(rows, columns):
            part = self.backend.slice(out, (*map(range, out.shape[:2]), down.inputs, across.inputs))
            if across.width > 1:
                wide = len(part), across.width * part.shape[1], *part.shape[2:]
                part = as_strided(part, wide, (part.strides[0], part.itemsize, *part.strides[2:]))
            if not (down.taps and across.taps):
                self.fill(0, out=part)
                continue
            key = "data_grad", groups, down.taps, across.taps, across.width
            taps = (*map(range, swapped.shape[:2]), down.taps, across.taps, range(swapped.shape[4]))
            weights = self.backend.slice(swapped, taps)
            if across.width > 1:
                shape, strides = weights.shape[1:], (swapped.strides[3], *weights.strides[1:])
                weights = as_strided(weights, (across.width, *shape), strides)
                weights = self._prepared(weight, (key, "wide"), partial(_dense_copy, weights))
                weights = weights.reshape(1, -1, *shape[1:])
            before, dilation = (down.before, across.before), (down.dilation, across.dilation)
            phase = Window(weights.shape[2:4], before=before, dilation=dilation)
            self._convolve(dy, weights, (weight, key), phase, NO_EPILOGUE, part, kept)
        return out
