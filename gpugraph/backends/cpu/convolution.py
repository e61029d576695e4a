"""Chooses the native kernel for a convolution, and writes its gradients as other products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue, Pair, Window
from gpugraph.backends.cpu._native import MAX_DEPTH, Queue, takes
from gpugraph.backends.cpu.lowering import Lowering, floats, packed_weights, takes_epilogue
from gpugraph.backends.layout import CHANNELS_LAST, Layout

#: With fewer input channels than this, a row of the window is read as one run of floats.
_FEW_CHANNELS = 8
#: Floats of unfolded input that a weight gradient holds at a time.
_UNFOLDED_FLOATS = 1 << 19
#: Cycles to transform a vector of channels of one Winograd tile, by the tile's size.
_TRANSFORM_CYCLES = {2: 50, 4: 150}
_MEMORY_FLOATS_PER_CYCLE = 1.5


def winograd_tile(weights: Array, window: Window, out: Array, lanes: int, frozen: bool) -> int:
    """The tile size with the least estimated time, or 0 for the direct sum."""
    groups, outputs, _, _, inputs = weights.shape
    plain = window.size == (3, 3) and window.stride == window.dilation == (1, 1)
    if not plain or groups > 1 or inputs % lanes or outputs % lanes or inputs > MAX_DEPTH:
        return 0
    batch, _, height, width = out.shape

    def cycles(tile: int) -> float:
        rows = batch * math.ceil(height / (tile or 1)) * math.ceil(width / (tile or 1))
        size = ((tile + 2) ** 2 if tile else 9) * inputs * outputs
        fetching = size / _MEMORY_FLOATS_PER_CYCLE
        transforms = rows * (inputs + outputs) / lanes * _TRANSFORM_CYCLES.get(tile, 0)
        packing = 0 if frozen else fetching
        return float(max(rows * size / lanes / 2, fetching) + transforms + packing)

    return min((0, 2, 4), key=cycles)


class _Phase(NamedTuple):
    """Along one axis, the inputs that are a stride apart and so meet the same taps."""

    inputs: slice
    taps: slice  # backwards
    before: int
    dilation: int


def _phases(size: int, stride: int, before: int, dilation: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    for start in range(stride):
        taps = [tap for tap in range(size) if (start + before - tap * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        yield _Phase(
            slice(start, None, stride),
            slice(last, None, -(stride // common)) if taps else slice(0),
            (last * dilation - start - before) // stride,
            dilation // common,
        )


def _by_group(weight: Array, groups: int) -> Array:
    """A view as [groups, outputs, height, width, inputs]."""
    return weight.reshape(groups, -1, *weight.shape[1:]).transpose(0, 1, 3, 4, 2)


class FullLowering(Lowering):
    """Every kernel that has a native form."""

    def _padded(self, x: Array, window: Window, order: tuple[int, ...]) -> Array:
        """A dense copy of `x` within the window's padding."""
        (top, left), (bottom, right) = window.before, window.after
        batch, channels, height, width = x.shape
        padded = floats((batch, channels, top + height + bottom, left + width + right), order)
        padded[:, :, :top] = padded[:, :, top + height :] = 0
        padded[..., :left] = padded[..., left + width :] = 0
        self.queue.copy(x, padded[:, :, top : top + height, left : left + width])
        return padded

    def _convolve(
        self,
        x: Array,
        weights: Array,
        source: tuple[Array, Hashable],
        window: Window,
        epilogue: Epilogue,
        out: Array,
    ) -> None:
        """`weights` is a view of the array in `source`, and the key there tells which view."""
        owner, key = source
        groups, outputs, height, width, inputs = weights.shape

        if groups > 1 and outputs == inputs == 1:

            def by_tap(queue: Queue) -> Array:
                taps = floats((height, width, groups))
                queue.copy(weights[:, 0, :, :, 0].transpose(1, 2, 0), taps)
                return taps

            taps = self._prepared(owner, (key, "depthwise"), by_tap)
            self.queue.depthwise(x, taps, window, epilogue, out)
            return

        frozen = self.backend.is_frozen(owner)
        if tile := winograd_tile(weights, window, out, self.queue.lanes, frozen):

            def transformed(queue: Queue) -> Array:
                packed = floats(((tile + 2) ** 2 * outputs * inputs,))
                queue.winograd_pack(weights, tile, packed)
                return packed

            packed = self._prepared(owner, (key, tile), transformed)
            self.queue.winograd(x, packed, tile, weights, window, epilogue, out)
        else:
            packed = self._prepared(owner, key, lambda queue: packed_weights(queue, weights))
            self.queue.conv(x, packed, window, epilogue, out)

    def conv2d(
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        epilogue: Epilogue = NO_EPILOGUE,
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

        channels, (height, width) = x.shape[1], window.size
        if groups == 1 and channels < _FEW_CHANNELS and width > 1 and window.dilation[1] == 1:
            # Overlapping pixels of `width` times the channels make the window one pixel wide.
            padded = self._padded(x, window, CHANNELS_LAST)
            batch, _, rows, columns = padded.shape
            shape = (batch, channels * width, rows, columns - width + 1)
            runs = self.backend.view(padded, Layout(shape, padded.strides, padded.dtype))
            packed = self._prepared(*source, lambda queue: packed_weights(queue, weights))
            narrow = Window((height, 1), window.stride, dilation=window.dilation)
            self.queue.conv(runs, packed, narrow, epilogue, out)
        else:
            self._convolve(self._image(x), weights, source, window, epilogue, out)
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
        dy = self._image(dy)
        swapped = _by_group(weight, groups).transpose(0, 4, 2, 3, 1)
        axes = map(_phases, window.size, window.stride, window.before, window.dilation)
        for index, (down, across) in enumerate(itertools.product(*axes)):
            part = out[:, :, down.inputs, across.inputs]
            weights = swapped[:, :, down.taps, across.taps]
            if not weights.size:
                self.fill(0, out=part)
            elif part.size:
                before, dilation = (down.before, across.before), (down.dilation, across.dilation)
                phase = Window(weights.shape[2:4], before=before, dilation=dilation)
                source = (weight, ("data_grad", groups, window, index))
                self._convolve(dy, weights, source, phase, NO_EPILOGUE, part)
        return out

    def conv2d_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array | None:
        """Never recorded. The unfolded input, a few images at a time, is multiplied by `dy`."""
        if not takes(x, dy):
            return None
        batch, channels = x.shape[:2]
        _, outputs, rows, columns = dy.shape
        out = floats((outputs, channels // groups, *window.size))
        if groups == channels == outputs:
            self.queue.depthwise_grad(self._image(x), self._image(dy), window, out)
            return out

        once = window == Window((1, 1), window.stride)  # whether no pixel is read twice
        padded = x if once else self._padded(x, window, ())
        image, channel, row, column = padded.strides
        (down, across), (gap_down, gap_across) = window.stride, window.dilation
        shape = (channels, *window.size, batch, rows, columns)
        strides = (channel, row * gap_down, column * gap_across, image, row * down, column * across)
        unfolded = self.backend.view(padded, Layout(shape, strides, padded.dtype))
        grads = dy.reshape(batch, groups, -1, rows, columns).transpose(1, 2, 0, 3, 4)

        step = max(1, _UNFOLDED_FLOATS * batch // unfolded.size)
        total = None
        for first in range(0, batch, step):
            inputs = self._copied(unfolded[:, :, :, first : first + step])
            inputs = inputs.reshape(groups, math.prod(out.shape[1:]), -1)
            packed = packed_weights(self.queue, grads[:, :, first : first + step])
            product = floats((*inputs.shape[:2], outputs // groups))
            self.queue.matmul(inputs, packed, Epilogue(residual=total), product)
            total = product
        self.queue.copy(product.transpose(0, 2, 1), out.reshape(groups, outputs // groups, -1))
        return out
