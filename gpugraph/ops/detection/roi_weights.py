"""Pools regions whose bins read any number of pixels, without reading their corners.

A pixel's weight in a bin is that of its row times that of its column, so each axis needs only a
table of [region, bin, pixel], whose size does not depend on the corners.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops.detection.box_ops import columns, like
from gpugraph.ops.detection.roi_bins import Grid
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.primitives.one_pass import one_pass

MOST_SAMPLES = 1 << 12
_CROWDED = f"a region, which is negative if a bin would take over {MOST_SAMPLES} samples a side,"
#: Adaptive samples lie over half a pixel apart, so four reach a pixel. Two more allow for rounding.
_NEARBY = 6

#: For one axis: the weights, and each bin's first pixel and the one after its last.
Side = tuple[Tensor, Tensor, Tensor]


def integral_weights(
    corners: Tensor, axis: int, bins: int, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    """For corners [region, 1, 4] and a column of pixels: each pixel's share in the mean over a bin,
    as [region, bin, pixel], and the bins' edges, as [region, 1, edge]."""
    start, end = (columns(corners, i, i + 1) for i in (axis, axis + 2))
    step = P.divide(P.relu(P.subtract(end, start)), bins)
    edges = P.multiply_add(like(corners, np.arange(bins + 1)), step, start)
    # The integral of a pixel's triangle of influence, from its centre to each edge.
    gaps = P.clip(P.subtract(edges, pixels), -1, 1)
    covered = P.subtract(gaps, P.multiply(P.multiply(gaps, P.abs(gaps)), 0.5))
    shares = P.subtract(columns(covered, 1, bins + 1), columns(covered, 0, bins))
    solid = P.greater(step, 0)
    return P.flip(P.where(solid, P.divide(shares, P.where(solid, step, 1)), 0)), edges


@one_pass
def _first_sample(start: Tensor, step: Tensor, count: Tensor, pixels: Tensor) -> Tensor:
    """The number of the first of a bin's samples that may reach each pixel."""
    gap = P.where(P.greater(count, 1), P.divide(step, P.maximum(count, 1)), np.inf)
    before = P.divide(P.subtract(P.subtract(pixels, 1), start), gap)
    return P.maximum(P.floor(P.subtract(before, 0.5)), 0)


@one_pass
def _sample_position(
    first: Tensor, onward: float, start: Tensor, step: Tensor, shares: Tensor, count: Tensor
) -> Tensor:
    """Outside the image, if the bin has no such sample."""
    number = P.add(first, onward)
    at = P.add(start, P.divide(P.multiply(number, step), shares))
    return P.where(P.less(number, count), at, -2)


@one_pass
def _with_sample(total: Tensor, at: Tensor, pixels: Tensor, length: int, last: int) -> Tensor:
    inside = P.logical_and(P.greater_equal(at, -1), P.less_equal(at, length))
    near = P.relu(P.subtract(1, P.abs(P.subtract(P.clip(at, 0, last), pixels))))
    return P.add(total, P.where(inside, near, 0))


@one_pass
def _first_pixel(start: Tensor, end: Tensor, last: int) -> Tensor:
    return P.clip(P.floor(P.minimum(start, end)), 0, last)


@one_pass
def _end_of_pixels(start: Tensor, end: Tensor, last: int) -> Tensor:
    return P.add(P.clip(P.ceil(P.maximum(start, end)), 0, last), 1)


class WeightedGrid(Grid):
    """A grid whose methods take the feature map itself."""

    def _edges(self, low: Tensor, step: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Where each bin starts and ends, as [region, bin, 1]."""
        numbers = np.arange(self._bins[axis])[:, None]
        start, end = (P.add(P.multiply(like(low, numbers + i), step), low) for i in (0, 1))
        return start, end

    def _pixels(self, axis: int) -> Tensor:
        return like(self._corners, np.arange(self._lengths[axis]))

    def _reach(self, start: Tensor, end: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The pixels that interpolation between two edges reads."""
        start, end, last = P.detach(start), P.detach(end), self._lengths[axis] - 1
        return _first_pixel(start, end, last), _end_of_pixels(start, end, last)

    def _pooled(self, x: Tensor, sides: Sequence[Side], depth: int) -> Tensor:
        (sideways, *across), (downward, *down) = sides
        images = P.constant(x._place, self._images.astype(np.int64)[:, None, None] + np.arange(2))
        ranges = [[P.cast(edge, INT64) for edge in pair] for pair in (down, across)]
        hulls = [[P.reduce(a, "min", (1,)), P.reduce(b, "max", (1,))] for a, b in ranges]
        spans = P.concat([images, *(P.concat(pair, 2) for pair in hulls + ranges)], 1)
        pixels = P.cast(P.transpose(x, CHANNELS_LAST), sideways._dtype)
        shape = (self._count, *self._bins[::-1], depth)
        out = P.region_product(pixels, downward, sideways, self.if_finite(spans), 0, shape)
        return P.transpose(P.cast(out, x._dtype), (0, 3, 1, 2))

    def _sampled(self, axis: int, ratio: int, least: float | None) -> Side:
        low, size = (P.reshape(x, (self._count, 1, 1)) for x in self._span(self._corners, axis))
        step = P.divide(size if least is None else P.maximum(size, least), self._bins[axis])
        (start, end), length = self._edges(low, step, axis), self._lengths[axis]
        pixels = self._pixels(axis)
        if ratio > 0:
            count, first = like(low, ratio), like(low, 0)
        else:
            few = P.reshape(P.less_equal(step, MOST_SAMPLES), (self._count,))
            index = P.where(few, P.positions(low._place, self._count, INT64), -1)
            count = rows_at(P.ceil(step), index, _CROWDED)
            first = _first_sample(start, step, count, pixels)
        shares, total = P.maximum(count, 1), like(low, 0)
        for i in range(ratio if ratio > 0 else _NEARBY):
            at = _sample_position(first, i + 0.5, start, step, shares, count)
            total = _with_sample(total, at, pixels, length, length - 1)
        return P.divide(total, shares), *self._reach(start, end, axis)

    def sampled_means(self, x: Tensor, ratio: int, least: float | None) -> Tensor:
        """As `means`, for any `ratio`. Below 1, there is about one sample for each pixel."""
        return self._pooled(x, [self._sampled(axis, ratio, least) for axis in (0, 1)], x._shape[1])

    def _covered(self, axis: int, scale: float) -> Side:
        corners = P.reshape(P.round(self._corners), (self._count, 1, 4))
        low = P.multiply(columns(corners, axis, axis + 1), scale)
        high = P.multiply(P.add(columns(corners, axis + 2, axis + 3), 1), scale)
        step = P.divide(P.maximum(P.subtract(high, low), 0.1), self._bins[axis])
        (start, end), length = self._edges(low, step, axis), self._lengths[axis]
        first, end = P.clip(P.floor(start), 0, length), P.clip(P.ceil(end), 0, length)
        share = P.divide(1, P.maximum(P.subtract(end, first), 1))
        return P.broadcast_to(share, (*share._shape[:2], length)), first, end

    def means_by_position(self, x: Tensor, scale: float, depth: int) -> Tensor:
        """Of each bin's own channels. The corners are rounded first, and then take `scale`."""
        return self._pooled(x, [self._covered(axis, scale) for axis in (0, 1)], depth)

    def integrals(self, x: Tensor, rois: Tensor, scale: float) -> Tensor:
        """The exact mean of the bilinear surface over each bin, with gradients for `rois`."""
        corners = P.multiply(P.cast(rois, self._corners._dtype), scale)
        corners = P.reshape(P.where(self._finite, corners, 0), (self._count, 1, 4))
        sides = []
        for axis, bins in enumerate(self._bins):
            pixels = P.reshape(self._pixels(axis), (self._lengths[axis], 1))
            weights, edges = integral_weights(corners, axis, bins, pixels)
            edges = P.flip(edges)
            start, end = (
                P.slice(edges, P.along(edges._shape, 1, range(i, bins + i))) for i in (0, 1)
            )
            sides.append((weights, *self._reach(start, end, axis)))
        return self._pooled(x, sides, x._shape[1])
