"""Reads regions of a feature map that are not upright boxes: deformed ones, and quadrilaterals."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT64, INT32, INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.box_ops import columns, like
from gpugraph.ops.detection.roi_pooling import pixels_of, placed_regions, pooled_spec
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part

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
            weights = P.cast(P.multiply(down, across), table._dtype)
            pixels = rows_at(table, P.add(P.add(first, row), column), "a position")
            total = P.multiply_add(pixels, P.reshape(weights, (*weights._shape, 1)), total)
    return total


@operator(
    "deformable_psroi_pooling",
    "Input ROIs Trans",
    "Output TopCount",
    gradient_slots="Input Trans",
    result=lambda *xs, **attrs: [pooled_spec(*xs, **attrs)] * 2,
    saved_for=1,
)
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
    classes = 1
    if not no_trans:
        checks.same_dtype("Trans", shifts, "Input", x)
        checks.rank("Trans", shifts, 4, 4, "[regions, 2 * classes, part height, part width]")
        classes = max(shifts._shape[1] // 2, 1)
        checks.shape("Trans", shifts, (count, 2 * classes, *part_size), "for each region and part")
        if output_dim % classes:
            raise ShapeError(f"Trans has {classes} classes, expected a divisor of {output_dim}")
    # The axes are region, class, bin row, bin column, sample row and sample column. The channels of
    # a class are sampled at the same places.
    region, kind, row, column, *taps = np.ix_(
        *map(np.arange, (count, classes, *bins[::-1], sample_per_part, sample_per_part))
    )
    boxes = P.round(P.reshape(boxes, (count, 1, 1, 1, 1, 4)))
    low = P.subtract(P.multiply(columns(boxes, 0, 2), spatial_scale), 0.5)
    high = P.subtract(P.multiply(P.add(columns(boxes, 2, 4), 1), spatial_scale), 0.5)
    sizes = P.maximum(P.subtract(high, low), 0.1)
    parts = [
        (cell.astype(boxes._dtype) / n * size).astype(np.int64)
        for cell, n, size in zip((row, column), bins[::-1], part_size, strict=True)
    ]
    positions, inside = [], like(x, 1)
    for axis, cell in enumerate((column, row)):
        size = columns(sizes, axis, axis + 1)
        step = P.divide(size, bins[axis])
        at = P.add(P.multiply(like(boxes, cell), step), columns(low, axis, axis + 1))
        if not no_trans:
            index = np.ravel_multi_index((region, 2 * kind + axis, *parts), shifts._shape)
            moves = rows_at(P.reshape(shifts, (math.prod(shifts._shape),)), index)
            at = P.multiply_add(P.cast(moves, boxes._dtype), P.multiply(size, trans_std), at)
        at = P.add(at, P.multiply(like(boxes, taps[1 - axis]), P.divide(step, sample_per_part)))
        near = P.logical_and(P.greater_equal(at, -0.5), P.less_equal(at, x._shape[3 - axis] - 0.5))
        positions.append(at)
        inside = P.where(near, inside, 0)
    groups, depth, area = math.prod(group_size), output_dim // classes, height * width
    plane = kind * group_size[0] + row * group_size[0] // pooled_height
    plane = plane * group_size[1] + column * group_size[1] // pooled_width
    bases = (images[region] * classes * groups + plane) * area
    planes = P.reshape(
        part(x, 1, 0, output_dim * groups), (x._shape[0] * classes, depth, groups * area)
    )
    table = P.reshape(P.flip(planes), (x._shape[0] * classes * groups * area, depth))
    samples = _bilinear(table, bases, positions[0], positions[1], height, width)
    inside = P.reshape(inside, (*inside._shape, 1))
    total, taken = (
        P.reduce(terms, "sum", (4, 5)) for terms in (P.multiply(samples, inside), inside)
    )

    def as_images(found: Tensor) -> Tensor:
        rows = P.reshape(found, (count, classes, pooled_height * pooled_width, depth))
        return P.reshape(P.flip(rows), (count, output_dim, pooled_height, pooled_width))

    out = P.divide(total, P.maximum(taken, 1))
    return as_images(out), as_images(P.broadcast_to(taken, total._shape))


def _cross(p: Tensor, q: Tensor) -> Tensor:
    (px, py), (qx, qy) = ((columns(v, 0, 1), columns(v, 1, 2)) for v in (p, q))
    return P.subtract(P.multiply(px, qy), P.multiply(py, qx))


def _homographies(quads: Tensor, ends: Tensor, height: int, width: int) -> list[Tensor]:
    """The [regions, 1, 3] columns of matrices from the result's pixels to each quadrilateral, which
    keeps its aspect ratio. Its sides run from `quads` to `ends`."""
    sides, tall = P.subtract(quads, ends), max(height, 2) - 1
    lengths = P.sqrt(P.reduce(P.multiply(sides, sides), "sum", (2,)))
    pairs = P.add(part(lengths, 1, 0, 2), part(lengths, 1, 2, 4))
    wide = P.round(P.divide(P.multiply(part(pairs, 1, 0, 1), tall), part(pairs, 1, 1, 2)))
    wide = P.minimum(wide, width - 1)
    wide = P.where(P.greater(wide, 1), wide, 1)  # also for the NaN of a point
    a, b, c, d = (part(quads, 1, i, i + 1) for i in range(4))

    # The outermost pixels lie on the outline, so rounding decides them. This order is Paddle's.
    bend, right, bottom = (
        P.subtract(P.add(P.subtract(a, b), c), d),
        P.subtract(b, c),
        P.subtract(d, c),
    )
    turn, found = P.add(P.cast(_cross(right, bottom), FLOAT64), 1e-5), []
    for corner, lean, steps in (
        (b, _cross(bend, bottom), wide),
        (d, _cross(right, bend), like(a, tall)),
    ):
        lean = P.divide(P.divide(P.cast(lean, FLOAT64), turn), P.cast(steps, FLOAT64))
        lean = P.cast(lean, quads._dtype)
        reach = P.add(P.subtract(corner, a), P.multiply(P.multiply(lean, steps), corner))
        found.append(P.concat([P.divide(reach, steps), lean], 2))
    return [*found, P.concat([a, P.full(a._place, wide._shape, 1, a._dtype)], 2)]


def _all(*conditions: Tensor) -> Tensor:
    return functools.reduce(P.logical_and, conditions)


def _within(quads: Tensor, ends: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Whether the [regions, 1, points] lie inside their quadrilateral, or on its outline."""
    (x0, y0), (x1, y1) = ((columns(v, 0, 1), columns(v, 1, 2)) for v in (quads, ends))
    rise = P.subtract(y1, y0)
    gap = P.divide(P.multiply(P.subtract(ys, y0), P.subtract(x1, x0)), rise)
    level, gap = P.less(P.abs(rise), _SLACK), P.subtract(P.add(gap, x0), xs)
    above = P.subtract(ys, P.minimum(y0, y1))
    below = P.less(P.subtract(ys, P.maximum(y0, y1)), _SLACK)
    beside = _all(
        P.greater(xs, P.subtract(P.minimum(x0, x1), _SLACK)),
        P.less(xs, P.add(P.maximum(x0, x1), _SLACK)),
    )
    on_side = _all(
        P.where(level, beside, P.less(P.abs(gap), _SLACK)), P.greater(above, -_SLACK), below
    )
    crossed = _all(
        P.logical_not(level), P.greater_equal(above, _SLACK), below, P.greater(gap, _SLACK)
    )
    on_edge, odd = (
        functools.reduce(join, (part(found, 1, i, i + 1) for i in range(4)))
        for join, found in ((P.logical_or, on_side), (P.logical_xor, crossed))
    )
    return P.logical_or(on_edge, odd)


def _straightened(x: Tensor, rois: Tensor, **attrs: Any) -> list[Spec]:
    count, size = rois._shape[:1], (attrs["transformed_height"], attrs["transformed_width"])
    out = spec(x._dtype, *count, *x._shape[1:2], *size)
    return [out, spec(INT32, *count, 1, *size), spec(x._dtype, *count, 9)]


@operator(
    "roi_perspective_transform",
    "X ROIs",
    "Out Mask TransformMatrix",
    shares_lod="",
    lod_level=lambda levels, _: {"Out": levels["ROIs"][0]},
    gradient_slots="X",
    result=_straightened,
    saved_for=1,
)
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
    corners, images = placed_regions(x, rois, size[::-1], corners=8)
    (_, channels, height, width), count = x._shape, len(images)
    quads = P.reshape(P.multiply(corners, spatial_scale), (count, 4, 2))
    ends = P.concat([part(quads, 1, 1, 4), part(quads, 1, 0, 1)], 1)
    row, column = (like(quads, steps) for steps in np.indices(size).reshape(2, -1))
    across, down, origin = map(P.flip, _homographies(quads, ends, *size))
    mapped = P.add(P.add(P.multiply(across, column), P.multiply(down, row)), origin)
    xs, ys = (P.divide(part(mapped, 1, i, i + 1), part(mapped, 1, 2, 3)) for i in (0, 1))
    mask = _within(quads, ends, xs, ys)
    for at, length in ((xs, width), (ys, height)):
        mask = _all(mask, P.greater(at, -0.5 + _SLACK), P.less(at, length - 0.5 - _SLACK))
    xs, ys = (P.reshape(P.where(mask, at, 0), (count, math.prod(size))) for at in (xs, ys))
    samples = _bilinear(pixels_of(x), images[:, None] * height * width, xs, ys, height, width)
    out = P.reshape(P.flip(P.where(P.flip(mask), samples, 0)), (count, channels, *size))
    return (
        with_lod(out, lod_of(rois)),
        P.reshape(P.cast(mask, INT32), (count, 1, *size)),
        P.reshape(P.cast(P.concat([across, down, origin], 2), x._dtype), (count, 9)),
    )
