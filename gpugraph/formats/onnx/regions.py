"""The second stage of a detector: proposing regions, sorting them by level, and pooling them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT64, INT32, INT64
from gpugraph.formats.onnx.detection import columns
from gpugraph.formats.onnx.elementwise import apply
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.images import grouped, images_of, tally, vector
from gpugraph.formats.onnx.rules import rule
from gpugraph.formats.onnx.suppression import best, positions_of, survivors, taken, upcast
from gpugraph.ops.detection.proposals import levels_of, proposed_boxes


@rule("generate_proposals", "generate_proposals_v2")
def _propose(
    g: Graph,
    scores: OnnxValue,
    deltas: OnnxValue,
    images: OnnxValue,
    anchors: OnnxValue,
    variances: OnnxValue,
    *,
    pre_nms_topN: int,
    post_nms_topN: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool | None = None,
) -> tuple[OnnxValue, OnnxValue, OnnxValue]:
    """Only the later operator has `pixel_offset`."""
    (batch, depth, height, width), classic = scores.shape, pixel_offset is None
    count, extra = depth * height * width, int(classic or bool(pixel_offset))
    chances, moves = (upcast(g, g.transpose(x, [0, 2, 3, 1])) for x in (scores, deltas))
    chances, at = best(
        g, g.reshape(chances, [batch, count]), pre_nms_topN if pre_nms_topN > 0 else -1
    )
    length = at.shape[1]
    places, moves = g.reshape(at, [batch, length, 1]), g.reshape(moves, [batch, count, 4])
    moves = g("GatherND", moves, places, batch_dims=1, shape=[batch, length, 4])
    priors, factors = (
        upcast(g, g("Gather", g.reshape(x, [count, 4]), at)) for x in (anchors, variances)
    )
    images = g("Identity", images, shape=[batch, 2 + classic])
    operands = g.tensor(priors), g.tensor(g("Mul", moves, factors)), g.tensor(images)
    boxes, kept = (x._data for x in proposed_boxes(*operands, min_size, extra))
    if nms_thresh > 0:
        rows = g.reshape(boxes, [batch, 1, length, 4]), g.reshape(kept, [batch, 1, length])
        kept = survivors(g, *rows, nms_thresh, eta, extra, post_nms_topN or -1)
    kept = g.cast(g.reshape(kept, [batch, length]), INT32)
    table = g("Concat", boxes, g.reshape(chances, places.shape), axis=2)
    if not classic:  # an image that keeps none gets a row of zeros
        table = g("Pad", table, [0, 0, 0, 0, 1, 0], shape=[batch, length + 1, 5])
        none = g.cast(g("Equal", g("ReduceSum", kept, [1]), 0), INT32)
        kept = g("Concat", kept, none, axis=1)
    table = g.cast(taken(g, table, positions_of(g, kept)), scores.dtype)
    counts = g("ReduceSum", kept, [1], keepdims=0, shape=[batch])
    rois, chances = (grouped(g, columns(g, table, *span), counts) for span in ((0, 4), (4, 5)))
    ends = g("CumSum", g.cast(counts, INT64), g.operand(0, INT64))
    return rois, chances, ends if classic else counts


@rule("distribute_fpn_proposals")
def _distribute(
    g: Graph,
    rois: OnnxValue,
    counts: OnnxValue | None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool,
) -> tuple[list[OnnxValue], OnnxValue, list[OnnxValue]]:
    images, count = images_of(g, rois, counts=counts), rois.shape[0]
    exponents = range(min_level - refer_level, max_level - refer_level + 1)
    levels = levels_of(g.tensor(rois), int(pixel_offset), refer_scale, exponents[1:])._data
    chosen = [vector(g, positions_of(g, g("Equal", levels, i))) for i in range(len(exponents))]
    numbers = [tally(g, g("Gather", images.owners, at), images.count) for at in chosen]
    parts = [grouped(g, g("Gather", rois, at), n) for at, n in zip(chosen, numbers, strict=True)]
    order, places = g("Concat", *chosen, axis=0, shape=[count]), g.cast(g.positions(count), INT32)
    return parts, g.reshape(g("ScatterElements", places, order, places), [count, 1]), numbers


@rule("collect_fpn_proposals")
def _collect(
    g: Graph,
    rois: Sequence[OnnxValue],
    scores: Sequence[OnnxValue],
    counts: Sequence[OnnxValue] | None,
    *,
    post_nms_topN: int,
) -> tuple[OnnxValue, OnnxValue]:
    levels = [
        images_of(g, chances if chances.starts else boxes, counts=counts[i] if counts else None)
        for i, (boxes, chances) in enumerate(zip(rois, scores, strict=True))
    ]
    _, chosen = best(g, vector(g, upcast(g, g("Concat", *scores, axis=0))), post_nms_topN)
    owners = g("Gather", g("Concat", *(level.owners for level in levels), axis=0), chosen)
    _, order = best(g, g("Neg", owners), -1)
    out = g("Gather", g("Concat", *rois, axis=0), g("Gather", chosen, order))
    numbers = tally(g, owners, levels[0].count)
    return grouped(g, out, numbers), numbers


@rule("roi_align")
def _roi_align(
    g: Graph,
    x: OnnxValue,
    rois: OnnxValue,
    starts: OnnxValue | None,
    counts: OnnxValue | None,
    *,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> OnnxValue:
    owners, rois = images_of(g, rois, x.shape[0], counts, starts).owners, upcast(g, rois)
    if aligned and sampling_ratio <= 0:  # an inverted region has no samples, and not fewer
        low = columns(g, rois, 0, 2)
        rois = g("Concat", low, g("Max", low, columns(g, rois, 2, 4)), axis=1)
    out = g(
        "RoiAlign",
        *(upcast(g, x), rois, owners),
        shape=[rois.shape[0], x.shape[1], pooled_height, pooled_width],
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(spatial_scale),
    )
    return g.cast(out, x.dtype)


@rule("roi_pool")
def _roi_pool(
    g: Graph,
    x: OnnxValue,
    rois: OnnxValue,
    starts: OnnxValue | None,
    counts: OnnxValue | None,
    *,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
) -> tuple[OnnxValue, None]:
    """ONNX does not tell where the maxima are."""
    count, rois = rois.shape[0], replace(upcast(g, rois), starts=rois.starts)
    owners = images_of(g, rois, x.shape[0], counts, starts).owners
    table = g("Concat", g.reshape(g.cast(owners, rois.dtype), [count, 1]), rois, axis=1)
    size = [pooled_height, pooled_width]
    settings: dict[str, Any] = {"pooled_shape": size, "spatial_scale": float(spatial_scale)}
    out = g("MaxRoiPool", upcast(g, x), table, shape=[count, x.shape[1], *size], **settings)
    return g.cast(out, x.dtype), None


@rule("psroi_pool")
def _psroi_pool(
    g: Graph,
    x: OnnxValue,
    rois: OnnxValue,
    counts: OnnxValue | None,
    *,
    output_channels: int,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
) -> OnnxValue:
    """The sum of a bin comes from four corners of the running sums, which are float64."""
    (batch, channels, height, width), count = x.shape, rois.shape[0]
    owners = g.reshape(images_of(g, rois, batch, counts).owners, [count, 1, 1, 1])
    sums = g("Pad", g.cast(x, FLOAT64), [0, 0, 1, 1, 0, 0, 0, 0])
    for axis in (2, 3):
        sums = g(
            "CumSum", sums, g.operand(axis, INT64), shape=[batch, channels, height + 1, width + 1]
        )
    whole = apply(g, "round", upcast(g, rois))

    def edges(axis: int, bins: int) -> list[OnnxValue]:
        low = g("Mul", columns(g, whole, axis, axis + 1), spatial_scale)
        high = g("Mul", g("Add", columns(g, whole, axis + 2, axis + 3), 1), spatial_scale)
        step = g("Div", g("Max", g("Sub", high, low), 0.1), bins)
        found = []
        for first, rounding in enumerate(("Floor", "Ceil")):
            steps = g.constant(np.arange(first, bins + first, dtype=step.dtype))
            edge = g("Max", g(rounding, g("Add", g("Mul", steps, step), low)), 0)
            edge = g.cast(g("Min", edge, x.shape[3 - axis]), INT64)
            found.append(g.reshape(edge, [count, 1, bins, 1] if axis else [count, 1, 1, bins]))
        return found

    (left, right), (top, bottom) = edges(0, pooled_width), edges(1, pooled_height)
    shape = output_channels, pooled_height, pooled_width
    own = g.constant(np.arange(math.prod(shape), dtype=INT64).reshape(shape))
    planes = g("Mul", g("Add", g("Mul", owners, channels), own), height + 1)

    def band(row: OnnxValue) -> OnnxValue:
        start = g("Mul", g("Add", planes, row), width + 1)
        return g("Sub", *(g("Gather", vector(g, sums), g("Add", start, n)) for n in (right, left)))

    area = g.cast(g("Mul", g("Sub", bottom, top), g("Sub", right, left)), FLOAT64)
    out = g("Div", g("Sub", band(bottom), band(top)), g("Max", area, 1), shape=[count, *shape])
    return g.cast(out, x.dtype)
