"""Non-maximum suppression, in loops that measure overlaps as Paddle does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from gpugraph.backends.formula import BOOL
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT16, FLOAT32, INT32, INT64
from gpugraph.formats.onnx.control import subgraph
from gpugraph.formats.onnx.detection import columns
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.images import grouped, images_of, tally, vector
from gpugraph.formats.onnx.rules import RULES, rule
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.symbolic import Extent, is_fixed, same
from gpugraph.ops.detection.box_ops import clip_to, decode_boxes, limits_of


def upcast(g: Graph, x: OnnxValue) -> OnnxValue:
    """Areas in pixels overflow float16."""
    return g.cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def best(g: Graph, scores: OnnxValue, most: Extent) -> list[OnnxValue]:
    """The highest scores on the last axis, and their positions. Equals keep their order."""
    count: Extent = scores.shape[-1]
    if not is_fixed(most) or most >= 0:
        fixed = is_fixed(count, most)
        count = min(count, most) if fixed else g.items(g("Min", g.ints([count]), most))[0]
    return g.nodes_of("TopK", [scores, g.ints([count])], [[*scores.shape[:-1], count]] * 2)


def positions_of(g: Graph, kept: OnnxValue) -> OnnxValue:
    """A row for each true element, with its place on each axis."""
    return g.transpose(g("NonZero", kept, shape=[kept.rank, None]), [1, 0])


def taken(g: Graph, x: OnnxValue, found: OnnxValue) -> OnnxValue:
    return g("GatherND", x, found, shape=[found.shape[0], *x.shape[found.shape[1] :]])


def _planes(g: Graph, boxes: OnnxValue, extra: int) -> list[OnnxValue]:
    """The four corners and the area, of which an inverted box has none."""
    corners = [g("Gather", boxes, g.operand(i, INT64), axis=-1) for i in range(4)]
    sides = [g("Sub", corners[i + 2], corners[i]) for i in (0, 1)]
    inverted = g("Or", *(g("Less", side, 0) for side in sides))
    return [*corners, g("Where", inverted, 0, g("Mul", *(g("Add", n, extra) for n in sides)))]


def _overlap(g: Graph, a: Sequence[OnnxValue], b: Sequence[OnnxValue], extra: int) -> OnnxValue:
    """Intersection over union, from planes that broadcast."""
    gaps = [g("Or", g("Less", a[i + 2], b[i]), g("Less", b[i + 2], a[i])) for i in (0, 1)]
    sides = [g("Sub", g("Min", a[i + 2], b[i + 2]), g("Max", a[i], b[i])) for i in (0, 1)]
    shared = g("Mul", *(g("Add", side, extra) if extra else side for side in sides))
    return g("Where", g("Or", *gaps), 0, g("Div", shared, g("Sub", g("Add", a[4], b[4]), shared)))


def survivors(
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
    planes = _planes(g, boxes, extra)

    def turn(
        alive: OnnxValue, kept: OnnxValue, worst: OnnxValue, limit: OnnxValue
    ) -> list[OnnxValue]:
        first = g("ArgMax", g.cast(alive, INT32), axis=2)
        chosen = g("And", alive, g("Equal", g.positions(shape[2]), first))
        ratio = _overlap(g, [g("GatherElements", x, first, axis=2) for x in planes], planes, extra)
        if eta < 1:
            limit = g("Where", g("Greater", limit, 0.5), g("Mul", limit, eta), limit)
        clear = g("And", g("LessOrEqual", ratio, limit), g("LessOrEqual", worst, limit))
        alive = g("And", g("Xor", alive, chosen), clear)
        more = g.cast(g("ReduceMax", g.cast(alive, INT32), keepdims=0), BOOL)
        return [more, alive, g("Or", kept, chosen), g("Max", worst, ratio), limit]

    start = [alive, *(g.expand(g.operand(0, dtype), shape) for dtype in (BOOL, boxes.dtype))]
    start.append(g.operand(float(np.float32(threshold)), boxes.dtype))
    given, last = ([g.value(x.shape, x.dtype) for x in start] for _ in range(2))
    body, _ = subgraph(g, [g.value((), INT64), g.value((), BOOL), *given], partial(turn, *given))
    turns = g.operand(most, INT64).name if most >= 0 else ""
    any_boxes = g("Greater", g("Size", alive), 0)
    inputs = [turns, any_boxes.name, *(x.name for x in start)]
    g.nodes.append(helper.make_node("Loop", inputs, [x.name for x in last], body=body))
    return last[1]


class _Candidates(NamedTuple):
    """As [images, classes, candidates], best first. A score of minus infinity marks a filler."""

    scores: OnnxValue
    #: The row of each one's box in a table of all boxes.
    rows: OnnxValue
    table: OnnxValue


def _candidates(
    g: Graph, boxes: OnnxValue, scores: OnnxValue, threshold: float, background: int, most: int
) -> _Candidates:
    if not same(boxes.shape[2:], [4]):
        raise Inexpressible("it suppresses polygons")
    table = upcast(g, g.reshape(boxes, [boxes.shape[0] * boxes.shape[1], 4]))
    scores, classes = upcast(g, scores), scores.shape[1]
    labels = g.reshape(g.positions(classes), [classes, 1])
    wanted = g("Not", g("Equal", labels, background))
    if scores.rank == 3:
        batch, _, count = scores.shape
        firsts = g.reshape(g("Mul", g.positions(batch), count), [batch, 1, 1])
        stride: Extent = 1
    else:  # each class has its own boxes, and each image is filled up to the longest
        batch, starts, _ = images_of(g, boxes)
        begins, ends = (
            g.reshape(g("Slice", starts, [i], [batch + i], shape=[batch]), [batch, 1, 1])
            for i in (0, 1)
        )
        (count,) = g.items(g("ReduceMax", g("Sub", ends, begins), keepdims=0))
        rows = g("Add", begins, g.positions(count))
        wanted = g("And", wanted, g("Less", rows, ends))
        firsts, stride = g("Add", g("Mul", begins, classes), labels), classes
        at = g("Add", g("Mul", g("Min", rows, scores.shape[0] - 1), classes), labels)
        scores = g("Gather", vector(g, scores), at, shape=[batch, classes, count])
    wanted = g("And", wanted, g("Greater", scores, float(np.float32(threshold))))
    # The rest is spared the many boxes that no class wants.
    counts = g("ReduceSum", g.cast(wanted, INT64), [2])
    longest = g("ReduceMax", g("Pad", vector(g, counts), [0, 1]), keepdims=0)
    (longest,) = g.items(g("Min", longest, most) if most >= 0 else longest)
    values, order = best(g, g("Where", wanted, scores, -np.inf, shape=scores.shape), longest)
    rows = g("Add", firsts, g("Mul", order, stride), shape=values.shape)
    return _Candidates(values, g("Where", _real(g, values), rows, 0), table)


def _real(g: Graph, scores: OnnxValue) -> OnnxValue:
    return g("Greater", scores, -np.inf)


def _by_score(g: Graph, scores: OnnxValue, most: int) -> list[OnnxValue]:
    """The best of each image, and their places among all its classes' candidates."""
    batch, classes, count = scores.shape
    return best(g, g.reshape(scores, [batch, classes * count]), most)


def _detections(
    g: Graph, candidates: _Candidates, found: OnnxValue, dtype: DType
) -> tuple[OnnxValue, OnnxValue]:
    """Rows of [class, score, corners] for some of the candidates, and the rows of their boxes."""
    scores, rows, table = candidates
    count, rows = found.shape[0], taken(g, rows, found)
    parts = (
        g.cast(columns(g, found, 1, 2), table.dtype),
        g.reshape(taken(g, scores, found), [count, 1]),
    )
    out = g.cast(g("Concat", *parts, g("Gather", table, rows), axis=1), dtype)
    counts = tally(g, vector(g, columns(g, found, 0, 1)), scores.shape[0])
    return grouped(g, out, counts), grouped(g, g.cast(g.reshape(rows, [count, 1]), INT32), counts)


def _best_first(
    g: Graph, candidates: _Candidates, kept: OnnxValue, most: int, dtype: DType
) -> tuple[OnnxValue, OnnxValue]:
    """The detections of each image, in the order of their scores."""
    top, order = _by_score(g, g("Where", kept, candidates.scores, -np.inf), most)
    found = positions_of(g, _real(g, top))
    at = g.reshape(taken(g, order, found), [found.shape[0], 1])
    width = g("Max", g.ints(candidates.scores.shape[2:]), 1)
    found = g("Concat", columns(g, found, 0, 1), g("Div", at, width), g("Mod", at, width), axis=1)
    return _detections(g, candidates, found, dtype)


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
    candidates = _candidates(g, boxes, scores, score_threshold, background_label, nms_top_k)
    values, rows, table = candidates
    settings = nms_threshold, nms_eta, int(not normalized), keep_top_k
    kept = survivors(g, g("Gather", table, rows), _real(g, values), *settings)
    if keep_top_k >= 0:
        _, top = _by_score(g, g("Where", kept, values, -np.inf), keep_top_k)
        flat = [values.shape[0], values.shape[1] * values.shape[2]]
        marks = g.expand(g.operand(0, INT64), flat), top, g.expand(g.operand(1, INT64), top.shape)
        chosen = g.reshape(g("ScatterElements", *marks, axis=1), values.shape)
        kept = g("And", kept, g.cast(chosen, BOOL))
    if scores.rank == 2:  # a class's boxes come in their own order
        _, order = best(g, g("Neg", rows), -1)
        values, rows, kept = (g("GatherElements", x, order, axis=2) for x in (values, rows, kept))
    out, index = _detections(
        g, _Candidates(values, rows, table), positions_of(g, kept), boxes.dtype
    )
    if with_index:
        return out, index
    # The older operator says "nothing found" with a lone -1.
    (empty,) = g.items(g.cast(g("Equal", g.ints(out.shape[:1]), 0), INT64))
    padded = g("Pad", out, [0, 0, empty, 0], -1, shape=[None, 6])
    return replace(
        g("Slice", padded, [0], [6 - 5 * empty], [1], shape=[None, None]), starts=out.starts
    )


RULES["multiclass_nms"] = partial(_multiclass_nms, False)
RULES["multiclass_nms2"] = partial(_multiclass_nms, True)


def _decays(g: Graph, boxes: OnnxValue, extra: int, sigma: float | None) -> OnnxValue:
    """What the better boxes of one class leave of each score."""
    count, planes = boxes.shape[0], _planes(g, boxes, extra)
    *own, place = (g.reshape(x, [count, 1]) for x in (*planes, g.positions(count)))
    overlap, better = _overlap(g, own, planes, extra), g("Greater", place, g.positions(count))
    counted = g("Where", g("And", better, g("Greater", overlap, 0)), overlap, 0)
    worst = g("ReduceMax", counted, axes=[1], keepdims=0)
    if sigma is None:
        decay = g("Div", g("Sub", 1, overlap), g("Sub", 1, worst))
    else:
        decay = g(
            "Exp", g("Mul", g("Sub", g("Mul", worst, worst), g("Mul", overlap, overlap)), sigma)
        )
    decay = g("Where", g("And", better, g("Less", decay, 1)), decay, 1)
    return g("ReduceMin", decay, axes=[1], keepdims=0, shape=[count])


@rule("matrix_nms")
def _matrix_nms(
    g: Graph,
    boxes: OnnxValue,
    scores: OnnxValue,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    normalized: bool,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
) -> tuple[OnnxValue, OnnxValue]:
    """Class after class, since a table of all their overlaps could take gigabytes."""
    values, rows, table = _candidates(
        g, boxes, scores, score_threshold, background_label, nms_top_k
    )
    (batch, classes, count), sigma = values.shape, gaussian_sigma if use_gaussian else None
    flat, real = (g.reshape(x, [batch * classes, count]) for x in (rows, _real(g, values)))
    counts = g("ReduceSum", g.cast(real, INT64), [1], keepdims=0, shape=[batch * classes])
    busy = vector(g, positions_of(g, g("Greater", counts, 0)))
    number, going, factors = g.value((), INT64), g.value((), BOOL), g.value([None], table.dtype)

    def turn() -> list[OnnxValue]:
        at = g("Gather", busy, number)
        (own,) = g.items(g("Gather", counts, at))
        chosen = g("Slice", g("Gather", flat, at), [0], [own], shape=[own])
        found = _decays(g, g("Gather", table, chosen), int(not normalized), sigma)
        return [going, g("Concat", factors, found, axis=0)]

    body, _ = subgraph(g, [number, going, factors], turn)
    start = (
        g.operand(busy.shape[0], INT64),
        g.operand(1, BOOL),
        g.constant(np.zeros(0, table.dtype)),
    )
    places = positions_of(g, _real(g, values))
    last = g.value(places.shape[:1], table.dtype)
    g.nodes.append(helper.make_node("Loop", [x.name for x in start], [last.name], body=body))
    lowered = g("ScatterND", values, places, g("Mul", taken(g, values, places), last))
    wanted = g("Greater", lowered, float(np.float32(post_threshold)))
    return _best_first(g, _Candidates(lowered, rows, table), wanted, keep_top_k, boxes.dtype)


@rule("retinanet_detection_output")
def _retinanet(
    g: Graph,
    deltas: Sequence[OnnxValue],
    scores: Sequence[OnnxValue],
    anchors: Sequence[OnnxValue],
    image_info: OnnxValue,
    *,
    score_threshold: float,
    nms_top_k: int,
    nms_threshold: float,
    nms_eta: float,
    keep_top_k: int,
) -> OnnxValue:
    (batch, _, classes), parts = scores[0].shape, []
    for number, (moves, table, corners) in enumerate(zip(deltas, scores, anchors, strict=True), 1):
        values, at = best(g, g.reshape(table, [batch, table.shape[1] * classes]), nms_top_k)
        # The coarsest level has no threshold.
        above = g("Greater", values, float(np.float32(score_threshold * (number < len(scores)))))
        rows = g("Div", at, classes)
        places = g.reshape(rows, [*rows.shape, 1])
        moves = g("GatherND", moves, places, batch_dims=1, shape=[*rows.shape, 4])
        boxes = decode_boxes(g.tensor(g("Gather", corners, rows)), g.tensor(moves), 1, np.inf)._data
        parts.append((boxes, g("Where", above, values, -np.inf), g("Mod", at, classes)))
    boxes, values, labels = (g("Concat", *each, axis=1) for each in zip(*parts, strict=True))
    boxes = g("Div", boxes, g.reshape(columns(g, image_info, 2, 3), [batch, 1, 1]))
    boxes = clip_to(g.tensor(boxes), limits_of(g.tensor(image_info)))._data
    # Classes count from 1.
    values, labels = (
        g.reshape(x, [batch, 1, boxes.shape[1]]) for x in (values, g("Add", labels, 1))
    )
    own = g("Equal", labels, g.reshape(g.positions(classes + 1), [classes + 1, 1]))
    found = _candidates(g, boxes, g("Where", own, values, -np.inf), -np.inf, 0, -1)
    alive, settings = _real(g, found.scores), (nms_threshold, nms_eta, 1, keep_top_k)
    kept = survivors(g, g("Gather", found.table, found.rows), alive, *settings)
    return _best_first(g, found, kept, keep_top_k, boxes.dtype)[0]


@rule("nms")
def _nms(g: Graph, boxes: OnnxValue, *, iou_threshold: float) -> OnnxValue:
    count = boxes.shape[0]
    boxes = upcast(g, g.reshape(boxes, [1, 1, count, 4]))
    corners = _planes(g, boxes, 0)
    solid = g("And", *(g("Less", corners[i], corners[i + 2]) for i in (0, 1)))
    kept = g("Or", survivors(g, boxes, solid, iou_threshold, 1, 0, -1), g("Not", solid))
    return vector(g, positions_of(g, vector(g, kept)))
