"""The bins of regions of interest, worked out where the corners lie, so that no GPU is awaited."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops.detection.box_ops import columns, detach_and_upcast, like
from gpugraph.ops.sequence.lod import rows_at

#: The most elements of the feature map that are sampled at once.
_MOST_SAMPLED = 1 << 26
#: Corners from here on count as infinite, since their differences may overflow.
_FAR = 1e30
_WHAT = "a pixel of ROIs, which is negative for corners that are infinite or NaN,"


def finite_rows(rois: Tensor) -> Tensor:
    """Widened `rois`, through a gather that raises for corners that are not finite."""
    largest = P.reduce(P.abs(rois), "max", (1,))
    finite = P.reshape(P.less(largest, _FAR), rois._shape[:1])
    return rows_at(
        rois, P.where(finite, P.positions(rois._place, rois._shape[0], INT64), -1), _WHAT
    )


class Grid:
    """Regions cut into `bins`, across and down. Axis 0 is x, and axis 1 is y.

    Its methods take the feature map as a row of channels for each pixel.
    """

    def __init__(
        self,
        shape: Shape,
        rois: Tensor,
        images: NDArray[Any],
        bins: tuple[int, int],
        scale: float,
        shift: float = 0.0,
    ) -> None:
        _, self._channels, height, width = shape
        self._count, self._bins, self._lengths = len(images), bins, (width, height)
        self._images = images
        corners = P.multiply_add(detach_and_upcast(rois), scale, -shift)
        finite = P.less(P.abs(corners), _FAR)
        self._corners = P.where(finite, corners, 0)
        self._finite = P.greater(P.reduce(P.cast(finite, INT64), "min", (1,)), 0)
        self._bases = P.constant(rois._place, images.astype(np.int64)[:, None] * height * width)

    def _span(self, corners: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        low = columns(corners, axis, axis + 1)
        return low, P.subtract(columns(corners, axis + 2, axis + 3), low)

    def _checked(self, index: Tensor) -> Tensor:
        """Out of range for each region whose corners are not finite, so that a gather raises."""
        ones = (1,) * (len(index._shape) - 1)
        return P.where(P.reshape(self._finite, (self._count, *ones)), index, -1)

    def if_finite(self, rows: Tensor) -> Tensor:
        """`rows`, one for each region, through a gather that raises for corners not finite."""
        return rows_at(rows, self._checked(P.positions(rows._place, self._count, INT64)), _WHAT)

    def _as_images(self, x: Tensor) -> Tensor:
        across, down = self._bins
        return P.transpose(P.reshape(x, (self._count, down, across, self._channels)), (0, 3, 1, 2))

    def _taps(self, axis: int, ratio: int, least: float | None) -> tuple[Tensor, Tensor]:
        """The two pixels beside each sample and their weights, to broadcast along the other axis
        to [region, bin down, bin across, tap down, tap across]."""
        bins, length = self._bins[axis], self._lengths[axis]
        low, size = (P.reshape(x, (self._count, 1, 1)) for x in self._span(self._corners, axis))
        step = P.divide(size if least is None else P.maximum(size, least), bins)
        origins = P.multiply_add(like(low, np.arange(bins)[:, None]), step, low)
        at = P.add(origins, P.divide(P.multiply(like(low, np.arange(ratio) + 0.5), step), ratio))
        inside = P.logical_and(P.greater_equal(at, -1), P.less_equal(at, length))
        at = P.clip(at, 0, length - 1)
        before = P.floor(at)
        share = P.subtract(at, before)
        pixels = P.concat([before, P.minimum(P.add(before, 1), length - 1)], 2)
        weights = [P.where(inside, P.divide(x, ratio), 0) for x in (P.subtract(1, share), share)]
        shape = (self._count, *((bins, 1, 2 * ratio, 1) if axis else (1, bins, 1, 2 * ratio)))
        return P.reshape(P.cast(pixels, INT64), shape), P.reshape(P.concat(weights, 2), shape)

    def means(self, pixels: Tensor, ratio: int, least: float | None) -> Tensor:
        """Of `ratio` bilinear samples each way. A region is at least `least` wide and high."""
        (xs, sideways), (ys, downward) = (self._taps(axis, ratio, least) for axis in (0, 1))
        bases = P.reshape(self._bases, (self._count, 1, 1, 1, 1))
        index = self._checked(P.add(P.multiply_add(ys, self._lengths[0], bases), xs))
        shape = self._count * self._bins[0] * self._bins[1], 4 * ratio * ratio
        index = P.reshape(index, shape)
        weights = P.reshape(P.cast(P.multiply(downward, sideways), pixels._dtype), (*shape, 1))
        step, parts = max(_MOST_SAMPLED // max(shape[1] * self._channels, 1), 1), []
        for start in range(0, max(shape[0], 1), step):
            some = range(start, min(start + step, shape[0]))
            taps, shares = (P.slice(x, P.along(x._shape, 0, some)) for x in (index, weights))
            parts.append(P.reduce(P.multiply(rows_at(pixels, taps, _WHAT), shares), "sum", (1,)))
        return self._as_images(parts[0] if len(parts) == 1 else P.concat(parts, 0))

    def _limits(self, corners: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Each bin's first pixel and its length, to broadcast to [region, down, across, 1]."""
        bins, (low, size) = self._bins[axis], self._span(corners, axis)
        step = P.divide(P.maximum(P.add(size, 1), 1), bins)
        edges = P.multiply(like(low, np.arange(bins + 1)), step)
        shape = (self._count, bins, 1, 1) if axis else (self._count, 1, bins, 1)
        first, end = (
            P.reshape(P.cast(P.clip(P.add(edge, low), 0, self._lengths[axis]), INT64), shape)
            for edge in (P.floor(columns(edges, 0, bins)), P.ceil(columns(edges, 1, bins + 1)))
        )
        return first, P.subtract(end, first)

    def maxima(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Each bin's maximum and its pixel in the image; 0 and -1 for a bin outside."""
        corners, width, channels = P.round(self._corners), self._lengths[0], self._channels
        (left, wide), (top, tall) = (self._limits(corners, axis) for axis in (0, 1))
        bases = P.reshape(self._bases, (self._count, 1, 1, 1))
        firsts = P.add(P.multiply_add(top, width, bases), left)
        windows = P.concat([P.broadcast_to(x, firsts._shape) for x in (firsts, tall, wide)], 3)
        windows = P.reshape(windows, (self._count * self._bins[0] * self._bins[1], 3))
        winners = P.region_argmax(P.detach(pixels), windows, width)
        winners = P.reshape(winners, (*firsts._shape[:3], channels))
        solid, own = P.greater_equal(winners, 0), P.positions(pixels._place, channels, INT64)
        index = self._checked(P.multiply_add(P.maximum(winners, 0), channels, own))
        out = rows_at(P.reshape(pixels, (pixels._shape[0] * channels,)), index, _WHAT)
        found = P.where(solid, P.subtract(winners, bases), -1)
        return self._as_images(P.where(solid, out, 0)), self._as_images(found)
