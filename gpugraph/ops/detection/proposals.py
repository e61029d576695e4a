"""Region proposals of two-stage detectors. Only their numbers are read back from a GPU.

Paddle 1.8 tells the images apart by a LoD, and Paddle 2 by counts in the slots named `RoisNum`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST, DType
from gpugraph.core.dtypes import INT32, INT64
from gpugraph.core.lod import from_lengths, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.box_ops import (
    columns,
    corners_of,
    decode_boxes,
    detach_and_upcast,
    like,
    on_both_axes,
)
from gpugraph.ops.detection.overlaps import best
from gpugraph.ops.detection.suppression import surviving
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.host import host_view, is_at_hand
from gpugraph.ops.sequence.lod import counts_of, offsets, owners, rows_at
from gpugraph.ops.specs import spec
from gpugraph.ops.tensor.selection import true_positions
from gpugraph.primitives import slicing
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.one_pass import one_pass

_MOST_GROWTH = math.log(1000 / 16)
_MOST_LEVELS = 64


def _best(scores: Tensor, most: int) -> Tensor:
    """Where the highest scores are on the last axis. Equals keep their order, and NaN is last."""
    *batch, length = scores._shape
    if is_at_hand(scores) and most < length:  # the rest need not be sorted
        found = [best(row, most) for row in host_view(scores).reshape(-1, length)]
        return P.constant(scores._place, np.array(found, np.int64).reshape(*batch, most))
    return columns(P.argsort(P.negative(scores), False), 0, min(most, length))


def _numbers(counts: Tensor) -> list[int]:
    return list(map(int, counts._host().flat))


def _tally(keys: Tensor, length: int) -> list[int]:
    """How often each number below `length` occurs in a vector."""
    (count,) = keys._shape
    ones = P.full(keys._place, (1, count, 1), 1, INT64)
    return _numbers(P.scatter_add(ones, P.reshape(keys, (1, count)), length, "an image"))


def _kept_rows(
    boxes: Tensor, scores: Tensor, kept: Tensor, never_empty: bool
) -> tuple[Tensor, list[int]]:
    """Rows of four corners and a score, image after image, and how many each image has.

    If `never_empty`, an image that keeps none gets a row of zeros.
    """
    rows, (batch, length) = P.concat([boxes, scores], 2), kept._shape
    counts = P.reduce(P.cast(kept, INT64), "sum", (1,))
    if never_empty:
        length += 1
        rows = P.unslice(rows, (batch, length, 5), P.along(rows._shape, 1, range(length - 1)))
        kept, counts = P.concat([kept, P.equal(counts, 0)], 1), P.maximum(counts, 1)
    lengths = _numbers(counts)
    at = true_positions(kept, sum(lengths))
    return rows_at(P.reshape(rows, (batch * length, 5)), at), lengths


def proposed_boxes(
    priors: Tensor, moves: Tensor, images: Tensor, min_size: float, extra: int
) -> tuple[Tensor, Tensor]:
    """The boxes, as [image, box, 4], cut to their image, and whether each is large enough."""
    boxes = decode_boxes(priors, moves, extra, _MOST_GROWTH)
    batch, facts = images._shape
    info = P.reshape(P.cast(P.detach(images), boxes._dtype), (batch, 1, facts))
    ends = P.subtract(P.concat([columns(info, i, i + 1) for i in (1, 0, 1, 0)], 2), extra)
    boxes = P.maximum(P.minimum(boxes, ends), 0)
    (low, high), scaled = corners_of(boxes), facts == 3
    sides = P.add(P.divide(P.subtract(high, low), columns(info, 2, 3) if scaled else 1), extra)
    large = P.greater_equal(sides, float(np.float32(max(min_size, 1))))
    return boxes, P.reshape(on_both_axes(large), boxes._shape[:2])


def _propose(
    scores: Tensor,
    deltas: Tensor,
    images: Tensor,
    anchors: Tensor,
    variances: Tensor,
    limits: tuple[int, int],
    threshold: float,
    min_size: float,
    eta: float,
    extra: int,
) -> tuple[Tensor, Tensor]:
    """`images` holds each height and width, and perhaps the scale at which `min_size` counts."""
    checks.floats("Scores", scores)
    checks.rank("Scores", scores, 4, 4, "[batch, anchors, height, width]")
    batch, depth, height, width = scores._shape
    checks.shape("BboxDeltas", deltas, (batch, 4 * depth, height, width), "for each score")
    for name, x in (("BboxDeltas", deltas), ("Anchors", anchors), ("Variances", variances)):
        checks.same_dtype(name, x, "Scores", scores)
    count = depth * height * width
    for name, x in (("Anchors", anchors), ("Variances", variances)):
        if math.prod(x._shape) != 4 * count:
            raise ShapeError(
                f"{name} has shape {list(x._shape)}, expected {[height, width, depth, 4]}"
            )
    before, after = (min(n, count) if n > 0 else count for n in limits)
    chances, moves = (
        P.reshape(P.transpose(P.detach(x), CHANNELS_LAST), (batch, count, n))
        for x, n in ((scores, 1), (deltas, 4))
    )
    at = _best(P.reshape(chances, (batch, count)), before)
    chances, moves = (detach_and_upcast(P.gather(x, at, "an anchor")) for x in (chances, moves))
    priors, factors = (
        detach_and_upcast(rows_at(P.reshape(x, (count, 4)), at)) for x in (anchors, variances)
    )
    boxes, kept = proposed_boxes(priors, P.multiply(moves, factors), images, min_size, extra)
    if threshold > 0:
        kept = surviving(boxes, kept, threshold, eta, extra, min(before, after))
    # Only Paddle 2, whose images have no scale, leaves none without a row.
    rows, lengths = _kept_rows(boxes, chances, kept, never_empty=images._shape[1] == 2)
    rois, chances = (P.cast(columns(rows, *span), scores._dtype) for span in ((0, 4), (4, 5)))
    return with_lod(rois, from_lengths(lengths)), with_lod(chances, from_lengths(lengths))


def _proposals(counts: DType, scores: Tensor, *_: Any, **__: Any) -> list[Spec]:
    return [*(spec(scores._dtype, None, n) for n in (4, 1)), Spec(scores._shape[:1], counts)]


@operator(
    "generate_proposals",
    "Scores BboxDeltas ImInfo Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisLod",
    gradient_slots="",
    result=partial(_proposals, INT64),
    counts=True,
)
def generate_proposals(
    scores: Tensor,
    deltas: Tensor,
    image_info: Tensor,
    anchors: Tensor,
    variances: Tensor,
    *,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result holds where each image's rows end."""
    checks.shape("ImInfo", image_info, (*scores._shape[:1], 3), "for height, width and scale")
    settings = (pre_nms_topN, post_nms_topN), nms_thresh, min_size, eta
    rois, chances = _propose(scores, deltas, image_info, anchors, variances, *settings, 1)
    return rois, chances, P.constant(rois._place, np.array(lod_of(rois)[0][1:], np.int64))


@operator(
    "generate_proposals_v2",
    "Scores BboxDeltas ImShape Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisNum",
    gradient_slots="",
    result=partial(_proposals, INT32),
    counts=True,
    saved_for=2,
)
def generate_proposals_v2(
    scores: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    anchors: Tensor,
    variances: Tensor,
    *,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.shape("ImShape", image_sizes, (*scores._shape[:1], 2), "for height and width")
    settings = (pre_nms_topN, post_nms_topN), nms_thresh, min_size, eta, int(pixel_offset)
    rois, chances = _propose(scores, deltas, image_sizes, anchors, variances, *settings)
    return rois, chances, counts_of(rois)


@one_pass
def _relative_size(x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor, extra: int, unit: int) -> Tensor:
    sides = P.subtract(x2, x1), P.subtract(y2, y1)
    area = P.multiply(*(P.where(P.less(side, 0), 0, P.add(side, extra)) for side in sides))
    return P.add(P.divide(P.sqrt(area), unit), 1e-6)


def levels_of(rois: Tensor, extra: int, scale: int, exponents: range) -> Tensor:
    """For each region, how many of these powers of two its side reaches, in units of `scale`."""
    sizes = _relative_size(*slicing.rows(P.flip(detach_and_upcast(rois))), extra, scale)
    # Comparisons are exact, where a logarithm might round a power of two down a level.
    with np.errstate(over="ignore"):
        bounds = like(sizes, np.exp2(np.array(exponents, np.float64))[:, None])
    reached = P.cast(P.greater_equal(sizes, bounds), sizes._dtype)
    return P.reshape(P.cast(P.reduce(reached, "sum", (0,)), INT64), rois._shape[:1])


def _by_level(rois: Tensor, *_: Any, min_level: int, max_level: int, **__: Any) -> tuple[Any, ...]:
    levels = min(max(max_level - min_level + 1, 0), _MOST_LEVELS)
    restore = spec(INT32, *rois._shape[:1], 1)
    return [spec(rois._dtype, None, 4)] * levels, restore, [spec(INT32, None)] * levels


@operator(
    "distribute_fpn_proposals",
    "FpnRois RoisNum?",
    "MultiFpnRois* RestoreIndex MultiLevelRoIsNum*",
    shares_lod="",
    lod_level=lambda levels, _: {"MultiFpnRois": levels["FpnRois"][0]},
    gradient_slots="",
    result=_by_level,
    counts=True,
)
def distribute_fpn_proposals(
    rois: Tensor,
    counts: Tensor | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """The regions of each level, by size, and where each region is once those are concatenated."""
    checks.floats("FpnRois", rois)
    checks.shape("FpnRois", rois, (*rois._shape[:1], 4), "for four corners per region")
    if not 0 <= max_level - min_level < _MOST_LEVELS or refer_scale <= 0:
        raise ArgumentError(
            f"the levels run from {min_level} to {max_level} and refer_scale is {refer_scale}; "
            "expected a few ascending levels and a positive scale"
        )
    starts = offsets("FpnRois", rois, counts=counts)
    batch, exponents = len(starts) - 1, range(min_level - refer_level, max_level - refer_level + 1)
    levels = levels_of(rois, int(pixel_offset), refer_scale, exponents[1:])
    keys = P.multiply_add(levels, batch, P.constant(rois._place, owners(starts).astype(INT64)))
    order = P.argsort(keys, False)
    rows, lengths = rows_at(P.detach(rois), order), _tally(keys, len(exponents) * batch)
    parts, end = [], 0
    for first in range(0, len(lengths), batch):
        own = lengths[first : first + batch]
        start, end = end, end + sum(own)
        parts.append(with_lod(P.slice(rows, (range(start, end), range(4))), from_lengths(own)))
    places = P.reshape(P.positions(rois._place, end, INT32), (1, end, 1))
    restore = P.reshape(P.scatter_add(places, P.reshape(order, (1, end)), end, "a row"), (end, 1))
    return parts, restore, [counts_of(part) for part in parts]


@operator(
    "collect_fpn_proposals",
    "MultiLevelRois* MultiLevelScores* MultiLevelRoIsNum*?",
    "FpnRois RoisNum",
    shares_lod="",
    lod_level=fixed_levels(FpnRois=1),
    gradient_slots="",
    result=lambda rois, *_, **__: (spec(rois[0]._dtype, None, 4), spec(INT32, None)),
    counts=True,
)
def collect_fpn_proposals(
    rois: Sequence[Tensor],
    scores: Sequence[Tensor],
    counts: Sequence[Tensor] | None = None,
    *,
    post_nms_topN: int,
) -> tuple[Tensor, Tensor]:
    """The best regions of all levels and of the whole batch, image after image."""
    checks.sizes("[post_nms_topN]", [post_nms_topN])
    if not len(rois) == len(scores) == len(counts or rois):
        raise ShapeError(f"there are regions for {len(rois)} levels, but scores for {len(scores)}")
    batch, images = None, []
    for i, (boxes, chances) in enumerate(zip(rois, scores, strict=True)):
        for name, x, first in (("Rois", boxes, rois[0]), ("Scores", chances, scores[0])):
            checks.floats(f"MultiLevel{name}", x)
            checks.same_dtype(f"MultiLevel{name}[{i}]", x, "the first level", first)
        checks.shape("MultiLevelRois", boxes, (*boxes._shape[:1], 4), "for four corners")
        checks.shape("MultiLevelScores", chances, (boxes._shape[0], 1), "for its level's regions")
        grouped = chances if lod_of(chances) else boxes
        starts = offsets("MultiLevelScores", grouped, batch, counts[i] if counts else None)
        batch = len(starts) - 1
        images.append(owners(starts))
    table, chances = (P.concat([P.detach(x) for x in xs], 0) for xs in (rois, scores))
    chosen = _best(P.reshape(chances, chances._shape[:1]), post_nms_topN)
    image = rows_at(P.constant(table._place, np.concatenate(images).astype(INT64)), chosen)
    out = rows_at(table, rows_at(chosen, P.argsort(image, False)))
    with_lod(out, from_lengths(_tally(image, batch or 1)))
    return out, counts_of(out)
