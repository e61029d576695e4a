"""The gradients of convolution for its weights, and of pooling."""

from __future__ import annotations

import math

import numpy as np

from gpugraph.backends.base import Array, Pair, Window
from gpugraph.backends.cpu import estimates
from gpugraph.backends.cpu._native import Pooling, takes
from gpugraph.backends.cpu.convolution import ConvolutionLowering, output_blocks, reads_runs
from gpugraph.backends.cpu.lowering import floats
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import CHANNELS_LAST

#: Floats of transformed images that a Winograd weight gradient holds at a time.
_TRANSFORMED_FLOATS = 1 << 22
#: With no more pairs of an output and an input, a product for each group leaves most lanes idle.
_TINY_GROUP = 4
_ADD = Formula.single("add", 2)


class GradientLowering(ConvolutionLowering):
    def _by_pair(self, x: Array, own: Pair, pairs: Pair) -> Array:
        """An image whose channels come in groups of shape `own`, each broadcast to `pairs`."""
        if own == pairs:
            return self._image(x)
        grouped = self._image(x).transpose(CHANNELS_LAST).reshape(len(x), *x.shape[2:], -1, *own)
        spread = self._copied(np.broadcast_to(grouped, (*grouped.shape[:4], *pairs)))
        return spread.reshape(*spread.shape[:3], -1).transpose(0, 3, 1, 2)

    def conv2d_weight_grad(
        self, x: Array, dy: Array, window: Window, groups: int, *, out: Array | None = None
    ) -> Array | None:
        if not takes(x, dy):
            return None
        channels, outputs, dy = x.shape[1], dy.shape[1], self._image(dy)
        shape = (outputs, channels // groups, *window.size)
        if groups == channels == outputs:
            out = floats(shape) if out is None else out
            self.queue.depthwise_grad(self._image(x), dy, window, out)
            return out

        if groups > 1 and outputs * channels <= _TINY_GROUP * groups**2:
            # Each pair of a group's output and input becomes a channel of its own.
            out = floats(shape) if out is None else out
            pairs = outputs // groups, channels // groups
            x, dy = self._by_pair(x, (1, pairs[1]), pairs), self._by_pair(dy, (pairs[0], 1), pairs)
            sums = self.room((x.shape[1], 1, *window.size))
            self.queue.depthwise_grad(x, dy, window, sums)
            self.queue.copy(sums.reshape(shape), out)
            return out

        x, window = self._runs(x, window) if reads_runs(x, window, groups) else (x, window)
        x, step = self._image(x), len(x)
        if tile := estimates.weight_grad_tile(x, dy, window, groups, self.queue.lanes):
            transformed = (x.size + dy.size) * (1 + 2 / tile) ** 2
            step = math.ceil(len(x) / math.ceil(transformed / _TRANSFORMED_FLOATS))
        total = None
        for first in range(0, len(x), step):
            last = out if first + step >= len(x) else None
            part = self.room(shape, CHANNELS_LAST) if first or last is None else last
            sums, images = part.transpose(CHANNELS_LAST), slice(first, first + step)
            for block in output_blocks(outputs, channels, window.size, tile):
                self.queue.weight_grad(
                    x[images], dy[images, block], window, groups, tile, sums[block]
                )
            total = self.fused((total, part), _ADD, out=last) if first else part
        return total

    def max_pool_grad(
        self, x: Array, dy: Array, window: Window, *, out: Array | None = None
    ) -> Array | None:
        if not takes(x, dy):
            return None
        out = floats(x.shape, CHANNELS_LAST) if out is None else out
        self.queue.pool_grad(self._image(x), self._image(dy), window, Pooling.MAX, out)
        return out

    def avg_pool_grad(
        self, dy: Array, window: Window, exclusive: bool, image: Pair, *, out: Array | None = None
    ) -> Array | None:
        out = floats((*dy.shape[:2], *image), CHANNELS_LAST) if out is None else out
        if not takes(dy, out):
            return None
        how = Pooling.EXCLUSIVE_AVERAGE if exclusive else Pooling.AVERAGE
        self.queue.pool_grad(out, self._image(dy), window, how, out)
        return out
