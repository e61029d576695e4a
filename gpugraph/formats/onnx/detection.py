"""Boxes for feature maps of any size: those of a YOLO head, prior boxes and anchors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT64
from gpugraph.core.tensor import Tensor
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import rule
from gpugraph.graph.symbolic import is_fixed
from gpugraph.ops.detection.box_ops import anchor_generator, prior_box


def columns(g: Graph, x: OnnxValue, start: int, stop: int) -> OnnxValue:
    return g("Slice", x, [start], [stop], [-1], shape=[*x.shape[:-1], stop - start])


def _cells(g: Graph, x: OnnxValue) -> OnnxValue:
    """The column and row of each cell of a feature map, as [height, width, 2]."""
    height, width = x.shape[2:]
    lines = (
        g.reshape(g.positions(width), [width, 1]),
        g.reshape(g.positions(height), [height, 1, 1]),
    )
    return g("Concat", *(g.expand(line, [height, width, 1]) for line in lines), axis=2)


@rule("yolo_box")
def _yolo_box(
    g: Graph,
    x: OnnxValue,
    image_sizes: OnnxValue,
    *,
    class_num: int,
    anchors: Sequence[int],
    downsample_ratio: int,
    conf_thresh: float,
    clip_bbox: bool,
    scale_x_y: float,
) -> tuple[OnnxValue, OnnxValue] | None:
    (batch, _, height, width), count, depth = x.shape, len(anchors) // 2, 5 + class_num
    if is_fixed(height, width):
        return None
    cells = g.transpose(g.reshape(x, [batch, count, depth, height, width]), [0, 1, 3, 4, 2])
    sizes = g.reshape(
        g.cast(g("Gather", image_sizes, [1, 0], axis=1), x.dtype), [batch, 1, 1, 1, 2]
    )
    origins = g("Sub", g.cast(_cells(g, x), x.dtype), (scale_x_y - 1) / 2)
    grid = g.cast(g.ints([width, height]), x.dtype)
    centres = g("Add", g("Mul", g("Sigmoid", columns(g, cells, 0, 2)), scale_x_y), origins)
    halves = (np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio)).astype(x.dtype)
    reach = g("Mul", g("Exp", columns(g, cells, 2, 4)), g.constant(halves))
    low, high = (
        g("Mul", g("Div", g(side, centres, reach), grid), sizes) for side in ("Sub", "Add")
    )
    if clip_bbox:
        low, high = g("Max", low, 0), g("Min", high, g("Sub", sizes, 1))
    confidence = g("Sigmoid", columns(g, cells, 4, 5))
    dropped, total = g("Less", confidence, conf_thresh), count * height * width
    boxes = g("Where", dropped, 0, g("Concat", low, high, axis=4))
    scores = g("Where", dropped, 0, g("Mul", confidence, g("Sigmoid", columns(g, cells, 5, depth))))
    return g.reshape(boxes, [batch, total, 4]), g.reshape(scores, [batch, total, class_num])


def _one_cell(g: Graph) -> Tensor:
    return g.tensor(g.constant(np.zeros((1, 1, 1, 1), FLOAT64)))


def _corners(g: Graph, points: OnnxValue) -> OnnxValue:
    """Each x and y twice, to broadcast with the boxes of a cell."""
    return g.reshape(g("Concat", points, points, axis=-1), [*points.shape[:-1], 1, 4])


@rule("anchor_generator")
def _anchors(g: Graph, x: OnnxValue, **attrs: Any) -> tuple[OnnxValue, OnnxValue] | None:
    if is_fixed(*x.shape[2:]):
        return None
    first, variances = (y._data for y in anchor_generator(_one_cell(g), **attrs))
    shifts = g("Mul", g.cast(_cells(g, x), FLOAT64), g.constant(np.array(attrs["stride"], FLOAT64)))
    boxes = g.cast(g("Add", _corners(g, shifts), first), x.dtype)
    return boxes, g.expand(g.cast(variances, x.dtype), boxes.shape)


@rule("prior_box")
def _priors(
    g: Graph, x: OnnxValue, image: OnnxValue, **attrs: Any
) -> tuple[OnnxValue, OnnxValue] | None:
    if is_fixed(*x.shape[2:], *image.shape[2:]):
        return None
    centred: dict[str, Any] = attrs | {"clip": False, "offset": 0.0}
    reach, variances = (y._data for y in prior_box(_one_cell(g), _one_cell(g), **centred))
    grid, extent = (g.cast(g.ints(y.shape[:1:-1]), FLOAT64) for y in (x, image))
    given = np.array([attrs["step_w"], attrs["step_h"]], FLOAT64)
    steps = g.constant(given) if given.all() else g("Div", extent, grid)
    centres = g("Mul", g("Add", g.cast(_cells(g, x), FLOAT64), attrs["offset"]), steps)
    boxes = g.cast(g("Div", g("Add", _corners(g, centres), reach), _corners(g, extent)), x.dtype)
    boxes = g("Clip", boxes, 0, 1) if attrs["clip"] else boxes
    return boxes, g.expand(g.cast(variances, x.dtype), boxes.shape)
