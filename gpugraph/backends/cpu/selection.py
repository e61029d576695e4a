"""Lowers the searches for extremes, the running totals, and the products over regions."""

from __future__ import annotations

import math

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Window
from gpugraph.backends.cpu._native import empty, takes
from gpugraph.backends.cpu.gradients import GradientLowering
from gpugraph.backends.cpu.lowering import floats
from gpugraph.backends.layout import CHANNELS_LAST, Order, Shape

INT64 = np.dtype(np.int64)
#: The kernels count positions in int32.
_MOST_POSITIONS = 2**31 - 1
#: From this length on, NumPy's vector loop along a row is faster than our transposing it.
_LONG_ROW = 64


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class SelectionLowering(GradientLowering):
    def _in_c_order(self, x: Array) -> Array:
        if x.flags.c_contiguous and x.flags.aligned:
            return x
        self.queue.copy(x, result := empty(x.shape, x.dtype, ()))
        return result

    def _target(self, out: Array, order: Order = ()) -> Array:
        """`out`, or else memory for `_deliver`, dense in this order."""
        return out if layout.is_dense(out, order or None) else empty(out.shape, out.dtype, order)

    def _deliver(self, target: Array, out: Array) -> Array:
        if target is not out:
            self.queue.copy(target, out)
        return out

    def argmax(self, x: Array, smallest: bool, *, out: Array | None = None) -> Array | None:
        """Vectors lie across the searched axis."""
        if not takes(x) or x.shape[-1] > _MOST_POSITIONS:
            return None
        last, order = x.ndim - 1, layout.order_of(x)
        in_place = layout.is_dense(x, order)
        if not in_place or _around(x.transpose(order).shape, order.index(last))[2] < 8:
            if x.shape[-1] >= _LONG_ROW or x.size < 16 * x.shape[-1]:
                return None
            x = self._copied(x, order := (last, *range(last)))
        out = empty((*x.shape[:-1], 1), INT64, ()) if out is None else out
        lines, target = x.transpose(order), self._target(out, order)
        lines = lines.reshape(_around(lines.shape, order.index(last)))
        self.queue.argmax(lines, smallest, target.transpose(order))
        return self._deliver(target, out)

    def region_argmax(
        self, pixels: Array, windows: Array, width: int, *, out: Array | None = None
    ) -> Array | None:
        if not (takes(pixels) and windows.size and len(pixels) <= _MOST_POSITIONS):
            return None
        out = empty((len(windows), pixels.shape[1]), INT64, ()) if out is None else out
        target = self._target(out)
        self.queue.region_argmax(self._in_c_order(pixels), self._in_c_order(windows), width, target)
        return self._deliver(target, out)

    def max_pool_pick(
        self, x: Array, values: Array, window: Window, *, out: Array | None = None
    ) -> Array | None:
        if out is None:
            out = floats((*x.shape[:2], *window.positions(x.shape[2:])), CHANNELS_LAST)
        if not takes(x, values, out) or window.dilation != (1, 1):
            return None
        if not layout.is_dense(x, CHANNELS_LAST):
            x = self._copied(x, CHANNELS_LAST)
        is_even = values.strides[2] == values.shape[3] * values.strides[3]
        if not (is_even and values.strides[1] in (0, values.itemsize)):
            values = self._copied(values, CHANNELS_LAST)
        self.queue.pool_pick(x, values, window, out)
        return out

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
    ) -> Array | None:
        if not takes(a, b, c, out) or 0 in shape:
            return None
        out = floats(shape) if out is None else out
        factors = [a, b, c]
        factors.insert(wanted, target := self._target(out))
        # Where each bin has channels of its own, no layout makes them adjacent.
        by_position = factors[0].shape[3] != factors[1].shape[3]
        dense = [
            x if i == 1 and by_position else self._in_c_order(x) for i, x in enumerate(factors)
        ]
        self.queue.region_product(tuple(dense), self._in_c_order(spans), wanted)
        return self._deliver(target, out)

    def largest(self, x: Array, count: int, *, out: Array | None = None) -> Array:
        out = empty((*x.shape[:-1], count), INT64, ()) if out is None else out
        target, rows = self._target(out), self._in_c_order(x).reshape(-1, x.shape[-1])
        self.queue.largest(rows, count, target.reshape(-1))
        return self._deliver(target, out)

    def running(self, x: Array, how: str, axis: int, *, out: Array | None = None) -> Array | None:
        if x.dtype != np.float32:
            return None
        out = floats(x.shape) if out is None else out
        target, lines = self._target(out), self._in_c_order(x).reshape(_around(x.shape, axis))
        self.queue.running(lines, how == "min", target)
        return self._deliver(target, out)
