"""Region proposals of two-stage detectors. The values decide their number, so they run on the host.

Paddle 1.8 tells the images apart by a LoD, and Paddle 2 by counts in the slots named `RoisNum`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph.core.lod import lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.lod import counts_of, joined, offsets, owners
from gpugraph.ops.operator import operator
from gpugraph.ops.overlaps import areas, best, clipped, decoded, survivors

_MOST_GROWTH = math.log(1000 / 16)
_MOST_LEVELS = 64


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
    corners, factors = (x._host().reshape(count, 4) for x in (anchors, variances))
    table = scores._host().transpose(0, 2, 3, 1).reshape(batch, count)
    moves = deltas._host().transpose(0, 2, 3, 1).reshape(batch, count, 4)
    before, after = (n if n > 0 else -1 for n in limits)
    rois, chances = [], []
    for row, move, size in zip(table, moves, images._host().astype(scores._dtype), strict=True):
        at = best(row, before)
        boxes = clipped(
            decoded(corners[at], move[at] * factors[at], extra, _MOST_GROWTH), size, extra
        )
        sides = (boxes[:, 2:] - boxes[:, :2]) / (size[2] if len(size) > 2 else 1) + extra
        kept = np.flatnonzero((sides >= np.float32(max(min_size, 1))).all(1))
        if threshold > 0:
            kept = kept[survivors(boxes[kept], threshold, eta, not extra, after)]
        # In Paddle 2, whose images have no scale, one without proposals gets a row of zeros.
        blank = not len(kept) and len(size) == 2
        rois.append(np.zeros((1, 4)) if blank else boxes[kept])
        chances.append(np.zeros((1, 1)) if blank else row[at[kept], None])
    return joined(scores, rois), joined(scores, chances)


@operator(
    "generate_proposals",
    "Scores BboxDeltas ImInfo Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisLod",
    on_host=True,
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
    on_host=True,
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


@operator(
    "distribute_fpn_proposals",
    "FpnRois RoisNum?",
    "MultiFpnRois* RestoreIndex MultiLevelRoIsNum*",
    on_host=True,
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
    boxes, cuts = rois._host(), offsets("FpnRois", rois, counts=counts)[1:-1]
    sides = np.sqrt(areas(boxes, not pixel_offset))
    levels = np.floor(np.log2(sides / refer_scale + np.float32(1e-6)) + refer_level)
    levels = np.nan_to_num(levels, nan=min_level).clip(min_level, max_level)
    images = list(zip(np.split(boxes, cuts), np.split(levels, cuts), strict=True))
    parts = [
        joined(rois, [own[at == level] for own, at in images])
        for level in range(min_level, max_level + 1)
    ]
    restore = np.argsort(np.argsort(levels, kind="stable")).astype(np.int32)[:, None]
    return parts, P.constant(rois._place, restore), [counts_of(part) for part in parts]


@operator(
    "collect_fpn_proposals",
    "MultiLevelRois* MultiLevelScores* MultiLevelRoIsNum*?",
    "FpnRois RoisNum",
    on_host=True,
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
        checks.floats("MultiLevelRois", boxes)
        checks.shape("MultiLevelRois", boxes, (*boxes._shape[:1], 4), "for four corners")
        checks.shape("MultiLevelScores", chances, (boxes._shape[0], 1), "for its level's regions")
        grouped = chances if lod_of(chances) else boxes
        starts = offsets("MultiLevelScores", grouped, batch, counts[i] if counts else None)
        batch = len(starts) - 1
        images.append(owners(starts))
    chosen = best(np.concatenate([x._host()[:, 0] for x in scores]), post_nms_topN)
    table, image = np.concatenate([x._host() for x in rois])[chosen], np.concatenate(images)[chosen]
    out = joined(rois[0], [table[image == i] for i in range(batch or 1)])
    return out, counts_of(out)
