"""The ends of detectors: boxes from a YOLO head of any size, and non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import FLOAT32, INT32, INT64
from gpugraph.formats.onnx.control import subgraph
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import RULES, rule
from gpugraph.graph.symbolic import Extent, is_fixed, same

#: Their rules give the rows of all images, and not the LoD that tells them apart.
WITHOUT_LOD = ("multiclass_nms", "multiclass_nms2")


def _columns(g: Graph, x: OnnxValue, start: int, stop: int) -> OnnxValue:
    return g("Slice", x, [start], [stop], [-1], shape=[*x.shape[:-1], stop - start])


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
    lines = (
        g.reshape(g.positions(width), [width, 1]),
        g.reshape(g.positions(height), [height, 1, 1]),
    )
    origins = g("Concat", *(g.expand(line, [height, width, 1]) for line in lines), axis=2)
    origins = g("Sub", g.cast(origins, x.dtype), (scale_x_y - 1) / 2)
    grid = g.cast(g.ints([width, height]), x.dtype)
    centres = g("Add", g("Mul", g("Sigmoid", _columns(g, cells, 0, 2)), scale_x_y), origins)
    halves = (np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio)).astype(x.dtype)
    reach = g("Mul", g("Exp", _columns(g, cells, 2, 4)), g.constant(halves))
    low, high = (
        g("Mul", g("Div", g(side, centres, reach), grid), sizes) for side in ("Sub", "Add")
    )
    if clip_bbox:
        low, high = g("Max", low, 0), g("Min", high, g("Sub", sizes, 1))
    confidence = g("Sigmoid", _columns(g, cells, 4, 5))
    dropped, total = g("Less", confidence, conf_thresh), count * height * width
    boxes = g("Where", dropped, 0, g("Concat", low, high, axis=4))
    scores = g(
        "Where", dropped, 0, g("Mul", confidence, g("Sigmoid", _columns(g, cells, 5, depth)))
    )
    return g.reshape(boxes, [batch, total, 4]), g.reshape(scores, [batch, total, class_num])


def _best(g: Graph, scores: OnnxValue, most: int) -> list[OnnxValue]:
    """The highest scores on the last axis, and their positions."""
    count: Extent = scores.shape[-1]
    if most >= 0:
        count = min(count, most) if is_fixed(count) else g.items(g("Min", g.ints([count]), most))[0]
    return g.nodes_of("TopK", [scores, g.ints([count])], [[*scores.shape[:-1], count]] * 2)


def _survivors(
    g: Graph,
    boxes: OnnxValue,
    alive: OnnxValue,
    threshold: float,
    eta: float,
    extra: int,
    most: int,
) -> OnnxValue:
    """Which boxes stay, of rows that are sorted best first. Each turn keeps one in every row.

    ONNX's own operator measures overlaps otherwise for boxes in pixels, and for inverted ones.
    """
    shape = alive.shape
    corners = [g("Gather", boxes, g.operand(i, INT64), axis=3) for i in range(4)]

    def area(sides: Sequence[OnnxValue]) -> tuple[OnnxValue, OnnxValue]:
        """Whether the box is inverted, and else its area."""
        inverted = g("Or", *(g("Less", side, 0) for side in sides))
        return inverted, g("Mul", *(g("Add", side, extra) for side in sides))

    inverted, areas = area([g("Sub", corners[i + 2], corners[i]) for i in (0, 1)])
    areas = g("Where", inverted, 0, areas)

    def turn(
        alive: OnnxValue, kept: OnnxValue, worst: OnnxValue, limit: OnnxValue
    ) -> list[OnnxValue]:
        first = g("ArgMax", g.cast(alive, INT32), axis=2)
        chosen = g("And", alive, g("Equal", g.positions(shape[2]), first))
        *own, own_area = (g("GatherElements", x, first, axis=2) for x in (*corners, areas))
        ends = [g("Max" if i < 2 else "Min", own[i], corners[i]) for i in range(4)]
        apart, shared = area([g("Sub", ends[i + 2], ends[i]) for i in (0, 1)])
        ratio = g("Where", apart, 0, g("Div", shared, g("Sub", g("Add", own_area, areas), shared)))
        if eta < 1:
            limit = g("Where", g("Greater", limit, 0.5), g("Mul", limit, eta), limit)
        clear = g("And", g("LessOrEqual", ratio, limit), g("LessOrEqual", worst, limit))
        alive = g("And", g("Xor", alive, chosen), clear)
        more = g.cast(g("ReduceMax", g.cast(alive, INT32), keepdims=0), BOOL)
        return [more, alive, g("Or", kept, chosen), g("Max", worst, ratio), limit]

    start = [alive, *(g.expand(g.operand(0, dtype), shape) for dtype in (BOOL, FLOAT32))]
    start.append(g.operand(threshold, FLOAT32))
    given, last = ([g.value(x.shape, x.dtype) for x in start] for _ in range(2))
    body, _ = subgraph(g, [g.value((), INT64), g.value((), BOOL), *given], partial(turn, *given))
    turns = g.operand(most, INT64).name if most >= 0 else ""
    any_boxes = g("Greater", g("Size", alive), 0)
    inputs = [turns, any_boxes.name, *(x.name for x in start)]
    g.nodes.append(helper.make_node("Loop", inputs, [x.name for x in last], body=body))
    return last[1]


def _multiclass_nms(
    with_index: bool,
    g: Graph,
    boxes: OnnxValue,
    scores: OnnxValue,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    nms_eta: float,
    normalized: bool,
    background_label: int,
) -> Any:
    if scores.rank != 3 or scores.dtype != FLOAT32 or not same(boxes.shape[2:], [4]):
        return None
    batch, classes, count = scores.shape
    values, order = _best(g, scores, nms_top_k)
    shape = values.shape
    places = g.reshape(order, [*shape, 1])
    candidates = g("GatherND", boxes, places, batch_dims=1, shape=[*shape, 4])
    labels = g.reshape(g.positions(classes), [classes, 1])
    foreground = g("Not", g("Equal", labels, background_label))
    alive = g("And", g("Greater", values, score_threshold), foreground, shape=shape)
    kept = _survivors(g, candidates, alive, nms_threshold, nms_eta, int(not normalized), keep_top_k)
    if keep_top_k >= 0:
        flat = [batch, classes * shape[2]]
        _, top = _best(g, g.reshape(g("Where", kept, values, -np.inf), flat), keep_top_k)
        marks = g.expand(g.operand(0, INT64), flat), top, g.expand(g.operand(1, INT64), top.shape)
        kept = g("And", kept, g.cast(g.reshape(g("ScatterElements", *marks, axis=1), shape), BOOL))
    found = g.transpose(g("NonZero", kept, shape=[3, None]), [1, 0])

    def taken(x: OnnxValue) -> OnnxValue:
        return g("GatherND", x, found, shape=[found.shape[0], x.shape[3]])

    label, score = g.cast(_columns(g, found, 1, 2), FLOAT32), taken(g.reshape(values, places.shape))
    rows = g("Concat", label, score, taken(candidates), axis=1)
    if with_index:
        return rows, g.cast(
            g("Add", g("Mul", _columns(g, found, 0, 1), count), taken(places)), INT32
        )
    # The older operator says "nothing found" with a lone -1.
    (empty,) = g.items(g.cast(g("Equal", g.ints(rows.shape[:1]), 0), INT64))
    padded = g("Pad", rows, [0, 0, empty, 0], -1, shape=[None, 6])
    return g("Slice", padded, [0], [6 - 5 * empty], [1], shape=[None, None])


RULES["multiclass_nms"] = partial(_multiclass_nms, False)
RULES["multiclass_nms2"] = partial(_multiclass_nms, True)
