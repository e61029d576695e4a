"""Reads regions of a feature map that are not upright boxes: deformed ones, and quadrilaterals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.detection import columns, like
from gpugraph.ops.lod import rows_at
from gpugraph.ops.operator import operator
from gpugraph.ops.overlaps import Floats, rounded
from gpugraph.ops.regions import pixels_of, placed_regions, regions

_SLACK = 1e-4


def _bilinear(
    table: Tensor, bases: NDArray[Any], xs: Tensor, ys: Tensor, height: int, width: int
) -> Tensor:
    """Samples of the images that start at rows `bases` of `table`. Edge pixels extend outward."""
    sides = []
    for at, length, stride in ((ys, height, width), (xs, width, 1)):
        at = P.clip(at, 0, length - 1)
        low = P.floor(P.detach(at))
        share = P.subtract(at, low)
        pair = (low, P.subtract(1, share)), (P.minimum(P.add(low, 1), length - 1), share)
        sides.append([(P.multiply(P.cast(i, INT64), stride), weight) for i, weight in pair])
    first, total = P.constant(table._place, bases.astype(np.int64)), like(table, 0)
    for row, down in sides[0]:
        for column, across in sides[1]:
            weights = P.multiply(down, across)
            pixels = rows_at(table, P.add(P.add(first, row), column), "a position")
            total = P.multiply_add(pixels, P.reshape(weights, (*weights._shape, 1)), total)
    return total


@operator("deformable_psroi_pooling", "Input ROIs Trans", "Output TopCount")
def deformable_psroi_pooling(
    x: Tensor,
    rois: Tensor,
    shifts: Tensor,
    *,
    no_trans: bool,
    spatial_scale: float,
    output_dim: int,
    group_size: Sequence[int],
    pooled_height: int,
    pooled_width: int,
    part_size: Sequence[int],
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    """The mean of those samples of each shifted bin that lie in the image, and their number."""
    bins = pooled_width, pooled_height
    boxes, images = placed_regions(x, rois, bins)
    checks.sizes("[output_dim, sample_per_part]", [output_dim, sample_per_part], 1)
    if len(checks.sizes("group_size", group_size, 1)) != 2 or len(part_size) != 2:
        raise ArgumentError("group_size and part_size must each be a height and a width")
    (_, channels, height, width), count = x._shape, len(images)
    if output_dim * math.prod(group_size) > channels:
        raise ShapeError(
            f"Input has {channels} channels, expected {output_dim} for each of "
            f"{list(group_size)} groups"
        )
    # The axes are region, channel, bin row, bin column, sample row and sample column.
    region, channel, row, column, *taps = np.ix_(
        *map(np.arange, (count, output_dim, *bins[::-1], sample_per_part, sample_per_part))
    )
    classes = 1
    if not no_trans:
        checks.same_dtype("Trans", shifts, "Input", x)
        checks.rank("Trans", shifts, 4, 4, "[regions, 2 * classes, part height, part width]")
        classes = max(shifts._shape[1] // 2, 1)
        checks.shape("Trans", shifts, (count, 2 * classes, *part_size), "for each region and part")
        if output_dim % classes:
            raise ShapeError(f"Trans has {classes} classes, expected a divisor of {output_dim}")
    boxes = P.round(P.reshape(boxes, (count, 1, 1, 1, 1, 4)))
    low = P.subtract(P.multiply(columns(boxes, 0, 2), spatial_scale), 0.5)
    high = P.subtract(P.multiply(P.add(columns(boxes, 2, 4), 1), spatial_scale), 0.5)
    sizes = P.maximum(P.subtract(high, low), 0.1)
    parts = [
        (cell.astype(x._dtype) / n * size).astype(np.int64)
        for cell, n, size in zip((row, column), bins[::-1], part_size, strict=True)
    ]
    positions, inside = [], like(x, 1)
    for axis, cell in enumerate((column, row)):
        size = columns(sizes, axis, axis + 1)
        step = P.divide(size, bins[axis])
        at = P.add(P.multiply(like(x, cell), step), columns(low, axis, axis + 1))
        if not no_trans:
            plane = 2 * (channel // (output_dim // classes)) + axis
            index = np.ravel_multi_index((region, plane, *parts), shifts._shape)
            moves = rows_at(P.reshape(shifts, (math.prod(shifts._shape),)), index)
            at = P.multiply_add(moves, P.multiply(size, trans_std), at)
        at = P.add(at, P.multiply(like(x, taps[1 - axis]), P.divide(step, sample_per_part)))
        near = P.logical_and(P.greater_equal(at, -0.5), P.less_equal(at, x._shape[3 - axis] - 0.5))
        positions.append(at)
        inside = P.where(near, inside, 0)
    plane = channel * group_size[0] + row * group_size[0] // pooled_height
    plane = plane * group_size[1] + column * group_size[1] // pooled_width
    bases = (images[region] * channels + plane) * height * width
    table = P.reshape(x, (math.prod(x._shape), 1))
    samples = _bilinear(table, bases, positions[0], positions[1], height, width)
    total = P.reduce(P.multiply(P.reshape(samples, samples._shape[:-1]), inside), "sum", (4, 5))
    taken, shape = P.reduce(inside, "sum", (4, 5)), total._shape[:4]
    out = P.divide(total, P.maximum(taken, 1))
    return P.reshape(out, shape), P.reshape(P.broadcast_to(taken, total._shape), shape)


def _homographies(quads: Floats, height: int, width: int) -> Floats:
    """Matrices from the result's pixels to each quadrilateral, which keeps its aspect ratio."""
    lengths = np.linalg.norm(quads - np.roll(quads, -1, 1), axis=2)
    tall = max(height, 2) - 1
    wide = rounded((lengths[:, 0] + lengths[:, 2]) * tall / (lengths[:, 1] + lengths[:, 3]))
    wide = np.fmax(np.minimum(wide, width - 1), 1)[:, None]
    a, b, c, d = quads.swapaxes(0, 1)

    def cross(p: Floats, q: Floats) -> Floats:
        product: Floats = p[:, :1] * q[:, 1:] - p[:, 1:] * q[:, :1]
        return product

    # The outermost pixels lie on the outline, so rounding decides them. This order is Paddle's.
    bend, turn = a - b + c - d, cross(b - c, d - c).astype(np.float64) + 1e-5
    sides = []
    for corner, lean, steps in ((b, cross(bend, d - c), wide), (d, cross(b - c, bend), tall)):
        lean = (lean / turn / steps).astype(quads.dtype)
        sides.append(np.hstack([(corner - a + lean * steps * corner) / steps, lean]))
    return np.stack([*sides, np.hstack([a, np.ones_like(wide)])], 2)


def _within(quads: Floats, xs: Floats, ys: Floats) -> NDArray[Any]:
    """Whether the [regions, points] lie inside their quadrilateral, or on its outline."""
    on_edge, odd = np.zeros((2, *xs.shape), bool)
    for i in range(4):
        (x0, y0), (x1, y1) = (quads[:, n % 4].T[..., None] for n in (i, i + 1))
        level, gap = abs(y0 - y1) < _SLACK, (ys - y0) * (x1 - x0) / (y1 - y0) + x0 - xs
        above, below = ys - np.minimum(y0, y1), ys - np.maximum(y0, y1) < _SLACK
        beside = (xs > np.minimum(x0, x1) - _SLACK) & (xs < np.maximum(x0, x1) + _SLACK)
        on_edge |= np.where(level, beside, abs(gap) < _SLACK) & (above > -_SLACK) & below
        odd ^= ~level & (above >= _SLACK) & below & (gap > _SLACK)
    inside: NDArray[Any] = on_edge | odd
    return inside


@operator("roi_perspective_transform", "X ROIs", "Out Mask TransformMatrix", on_host=True)
def roi_perspective_transform(
    x: Tensor,
    rois: Tensor,
    *,
    spatial_scale: float = 1.0,
    transformed_height: int = 1,
    transformed_width: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each quadrilateral straightened, where the result shows it, and the matrix that was used."""
    size = transformed_height, transformed_width
    corners, images = regions(x, rois, size[::-1], corners=8)
    (_, channels, height, width), count = x._shape, len(images)
    quads = (corners * spatial_scale).reshape(count, 4, 2)
    row, column = np.indices(size, x._dtype).reshape(2, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        matrices = _homographies(quads, *size)
        across, down, origin = matrices.T[..., None]
        xs, ys, depth = across * column + down * row + origin
        xs, ys = xs / depth, ys / depth
        mask = _within(quads, xs, ys)
    for at, length in ((xs, width), (ys, height)):
        mask &= (at > -0.5 + _SLACK) & (at < length - 0.5 - _SLACK)
    points = [like(x, np.where(mask, at, 0)) for at in (xs, ys)]
    bases = images[:, None] * height * width
    samples = _bilinear(pixels_of(x), bases, points[0], points[1], height, width)
    out = P.where(P.constant(x._place, mask[..., None]), samples, 0)
    return (
        P.reshape(P.flip(out), (count, channels, *size)),
        P.constant(x._place, mask.reshape(count, 1, *size).astype(np.int32)),
        like(x, matrices.reshape(count, 9)),
    )
