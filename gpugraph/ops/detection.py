"""Operators that make and decode the boxes of detection networks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.operator import operator


def _like(x: Tensor, values: Any) -> Tensor:
    return P.constant(x._place, np.array(values, x._dtype))


def _columns(x: Tensor, start: int, stop: int) -> Tensor:
    return P.slice(x, P.along(x._shape, len(x._shape) - 1, range(start, stop)))


@operator("yolo_box", "X ImgSize", "Boxes Scores")
def yolo_box(
    x: Tensor,
    image_sizes: Tensor,
    *,
    class_num: int,
    anchors: Sequence[int] = (),
    downsample_ratio: int = 32,
    conf_thresh: float = 0.01,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
) -> tuple[Tensor, Tensor]:
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    if not anchors or len(anchors) % 2:
        raise ArgumentError(f"anchors is {list(anchors)}, expected pairs of width and height")
    checks.sizes("[class_num, downsample_ratio]", [class_num, downsample_ratio], 1)
    (batch, _, height, width), count, depth = x._shape, len(anchors) // 2, 5 + class_num
    checks.shape("X", x, (batch, count * depth, height, width), "for its anchors and classes")
    checks.shape("ImgSize", image_sizes, (batch, 2), "for the height and width of each image")

    cells = P.reshape(P.detach(x), (batch, count, depth, height, width))
    cells = P.transpose(cells, (0, 1, 3, 4, 2))
    sizes = P.slice(P.cast(P.detach(image_sizes), x._dtype), (range(batch), range(1, -1, -1)))
    sizes = P.reshape(sizes, (batch, 1, 1, 1, 2))
    grid = np.array([width, height])
    origins = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) - (scale_x_y - 1) / 2
    centres = P.multiply_add(P.sigmoid(_columns(cells, 0, 2)), scale_x_y, _like(x, origins))
    centres = P.divide(centres, _like(x, grid))
    halves = np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio * grid)
    reach = P.multiply(P.exp(_columns(cells, 2, 4)), _like(x, halves))
    low, high = (P.multiply(side(centres, reach), sizes) for side in (P.subtract, P.add))
    if clip_bbox:
        low, high = P.maximum(low, 0), P.minimum(high, P.subtract(sizes, 1))
    confidence = P.sigmoid(_columns(cells, 4, 5))
    dropped, total = P.less(confidence, conf_thresh), count * height * width
    boxes = P.where(dropped, 0, P.concat([low, high], 4))
    scores = P.where(dropped, 0, P.multiply(confidence, P.sigmoid(_columns(cells, 5, depth))))
    return P.reshape(boxes, (batch, total, 4)), P.reshape(scores, (batch, total, class_num))


def _distinct_ratios(ratios: Sequence[float], flip: bool) -> list[float]:
    found = [1.0]
    for ratio in ratios:
        if all(abs(ratio - other) >= 1e-6 for other in found):
            found += [ratio, 1 / ratio] if flip else [ratio]
    return found


@operator("prior_box", "Input Image", "Boxes Variances")
def prior_box(
    x: Tensor,
    image: Tensor,
    *,
    min_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    max_sizes: Sequence[float] = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    checks.floats("Input", x)
    for name, tensor in (("Input", x), ("Image", image)):
        checks.rank(name, tensor, 4, 4, "[batch, channels, height, width]")
    if not min_sizes or len(max_sizes) not in (0, len(min_sizes)) or len(variances) != 4:
        raise ArgumentError("expected some min_sizes, as many max_sizes or none, and 4 variances")
    if not all(n > 0 for n in (*min_sizes, *max_sizes, *aspect_ratios)):
        raise ArgumentError("the sizes and aspect ratios must be positive")
    roots = [math.sqrt(ratio) for ratio in _distinct_ratios(aspect_ratios, flip)]
    sides = []
    for i, smallest in enumerate(min_sizes):
        group = [(smallest * root, smallest / root) for root in roots]
        if max_sizes:
            side = math.sqrt(smallest * max_sizes[i])
            group.insert(1 if min_max_aspect_ratios_order else len(group), (side, side))
        sides += group
    grid, extent = np.array(x._shape[:1:-1]), np.array(image._shape[:1:-1])
    steps = np.array([step_w, step_h]) if step_w and step_h else extent / grid
    centres = (np.stack(np.meshgrid(*map(np.arange, grid)), -1)[:, :, None] + offset) * steps
    reach = np.array(sides) / 2
    boxes = np.concatenate([(centres - reach) / extent, (centres + reach) / extent], -1)
    spread = np.broadcast_to(variances, boxes.shape)
    return _like(x, boxes.clip(0, 1) if clip else boxes), _like(x, spread)


@operator("box_coder", "PriorBox PriorBoxVar? TargetBox", "OutputBox")
def box_coder(
    priors: Tensor,
    variances: Tensor | None,
    targets: Tensor,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Tensor:
    checks.one_of("code_type", code_type, "encode_center_size", "decode_center_size")
    checks.floats("PriorBox", priors)
    checks.same_dtype("TargetBox", targets, "PriorBox", priors)
    checks.shape("PriorBox", priors, (*priors._shape[:1], 4), "for four corners per box")
    if axis not in (0, 1) or len(variance) not in (0, 4):
        raise ArgumentError("expected axis 0 or 1, and four variances or none")
    count, encode = priors._shape[0], code_type == "encode_center_size"
    # In pixels, a box includes both of its ends.
    extra = 0 if box_normalized else 1
    spread = (count, 1, 4) if axis == 1 and not encode else (1, count, 4)
    if variances is None:
        factors = _like(priors, variance or [1] * 4)
    else:
        checks.same_dtype("PriorBoxVar", variances, "PriorBox", priors)
        checks.shape("PriorBoxVar", variances, priors._shape, "like PriorBox")
        factors = P.reshape(P.detach(variances), spread)
    priors, targets = P.reshape(P.detach(priors), spread), P.detach(targets)
    sizes = P.add(P.subtract(_columns(priors, 2, 4), _columns(priors, 0, 2)), extra)
    centres = P.multiply_add(sizes, 0.5, _columns(priors, 0, 2))

    if encode:
        checks.shape("TargetBox", targets, (*targets._shape[:1], 4), "for four corners per box")
        targets = P.reshape(targets, (targets._shape[0], 1, 4))
        low, high = _columns(targets, 0, 2), _columns(targets, 2, 4)
        shifts = P.divide(P.subtract(P.multiply(P.add(low, high), 0.5), centres), sizes)
        growth = P.log(P.abs(P.divide(P.add(P.subtract(high, low), extra), sizes)))
        return P.divide(P.concat([shifts, growth], 2), factors)
    if targets._shape[2:] != (4,) or targets._shape[1 - axis] != count:
        raise ShapeError(
            f"TargetBox has shape {list(targets._shape)}, expected three axes, with {count} "
            f"boxes on axis {1 - axis} and 4 numbers on the last"
        )
    targets = P.multiply(targets, factors)
    centres = P.multiply_add(_columns(targets, 0, 2), sizes, centres)
    reach = P.multiply(P.multiply(P.exp(_columns(targets, 2, 4)), sizes), 0.5)
    return P.concat([P.subtract(centres, reach), P.subtract(P.add(centres, reach), extra)], 2)
