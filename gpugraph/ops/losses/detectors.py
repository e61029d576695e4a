"""The losses of one-stage detectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST, is_dense
from gpugraph.core.dtypes import INT32, INT64
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.box_ops import (
    columns,
    detach_and_upcast,
    like,
    on_both_axes,
    overlap,
    wide_type,
)
from gpugraph.ops.host import is_at_hand
from gpugraph.ops.math.unary import soft_plus
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part


@one_pass
def _centre(shift: Tensor, scale: float, corner: Tensor, cells: int) -> Tensor:
    return P.divide(P.multiply_add(P.sigmoid(shift), scale, corner), cells)


_grown = one_pass(lambda growth, size: P.multiply(P.exp(growth), size))
_log_ratio = one_pass(lambda size, anchor, real: P.log(P.where(real, P.divide(size, anchor), 1)))
_smallness = one_pass(lambda width, height: P.subtract(2, P.multiply(width, height)))
_is_near = one_pass(lambda within: P.less_equal(P.abs(within), 1))


@one_pass
def _objectness(marked: Tensor, score: Tensor, closest: Tensor, threshold: float) -> Tensor:
    """The score of a cell that learns a box, -1 for one that is ignored, and else 0."""
    return P.where(P.greater(marked, 0), score, P.where(P.greater(closest, threshold), -1, score))


def _entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return P.subtract(soft_plus(logits), P.multiply(logits, targets))


def _is_class(labels: Tensor, classes: range, allowed: range, what: str) -> Tensor:
    """Whether each label (a last axis of length 1) is each class. One not `allowed` raises."""
    known = P.constant(labels._place, np.array(allowed, labels._dtype))
    checked = rows_at(known, P.subtract(labels, allowed.start), what)
    return P.equal(checked, P.constant(labels._place, np.array(classes, labels._dtype)))


@operator("sigmoid_focal_loss", "X Label FgNum", result=like_input, saved_for=1)
def sigmoid_focal_loss(
    x: Tensor, label: Tensor, positives: Tensor, *, gamma: float = 2.0, alpha: float = 0.25
) -> Tensor:
    """Classes count from 1. Label 0 is the background, and -1 is ignored."""
    checks.floats("X", x)
    checks.rank("X", x, 2, 2, "[samples, classes]")
    checks.indices("Label", label)
    checks.shape("Label", label, (x._shape[0], 1), "for one class per sample")
    checks.indices("FgNum", positives)
    checks.shape("FgNum", positives, (1,), "for the number of positive samples")
    end = x._shape[1] + 1
    hit = _is_class(label, range(1, end), range(-1, end), "sigmoid_focal_loss: a label plus 1")
    wrong = P.where(hit, P.negative(x), x)
    focus = P.exp(P.multiply(soft_plus(P.negative(wrong)), -gamma))
    share = P.divide(
        P.cast(P.not_equal(label, -1), x._dtype), P.maximum(P.cast(positives, x._dtype), 1)
    )
    weights = P.where(hit, P.multiply(share, alpha), P.multiply(share, 1 - alpha))
    return P.multiply(P.multiply(focus, soft_plus(wrong)), weights)


def _sides(centres: Sequence[Tensor | float], sizes: Sequence[Tensor]) -> list[Tensor]:
    """The left, top, right and bottom of boxes."""
    pairs = list(zip(centres, sizes, strict=True))
    return [P.multiply_add(size, half, centre) for half in (-0.5, 0.5) for centre, size in pairs]


def _x_and_y(pairs: Tensor) -> list[Tensor]:
    return [columns(pairs, i, i + 1) for i in (0, 1)]


def _closest(
    cells: Tensor, truth: list[Tensor], real: Tensor, shapes: NDArray[Any], scale_x_y: float
) -> Tensor:
    """Each prediction's largest overlap with a true box, as [batch, 1, predictions].

    `cells` is [batch, anchors, values, height, width], and `shapes` holds those anchors' sizes.
    """
    batch, anchors, _, height, width = cells._shape
    if is_at_hand(real):  # most true boxes are padding
        count = np.flatnonzero(real._host().any(0)).max(initial=0) + 1
        truth = [part(side, 1, 0, int(count)) for side in truth]
    centres, sizes = [], []
    for axis, steps in enumerate((np.arange(width), np.arange(height)[:, None])):
        shift, growth = (part(cells, 2, i, i + 1) for i in (axis, axis + 2))
        corner = like(cells, steps - (scale_x_y - 1) / 2)
        centres.append(_centre(shift, scale_x_y, corner, len(steps)))
        sizes.append(_grown(growth, like(cells, shapes[:, axis, None, None, None])))
    seen = [P.reshape(x, (batch, 1, anchors * height * width)) for x in _sides(centres, sizes)]
    return P.reduce(overlap(seen, truth), "max", (1,))


def _learned(x: Tensor, anchors: int, index: Tensor, what: str) -> tuple[Tensor, Tensor]:
    """The objectness of all predictions, and all values of those at `index`, as [batch, rows, n].

    They are few, so one gather takes them from `x` as it lies, and one scatter is its gradient.
    """
    (batch, channels, height, width), count = x._shape, index._shape[1]
    area, depth = height * width, channels // anchors
    places = np.arange(anchors)[:, None] * depth, np.arange(area)
    if is_at_hand(x) and is_dense(x._data):
        starts, step = places[0] * area + places[1], area
    else:  # as convolutions leave it
        x, starts, step = P.transpose(x, CHANNELS_LAST), places[0] + places[1] * channels, 1
    every = P.constant(x._place, starts.reshape(1, anchors * area))
    firsts = rows_at(P.flip(every), index, what)
    own = P.add(firsts, P.constant(x._place, np.arange(depth) * step))
    every = P.broadcast_to(P.add(every, 4 * step), (batch, anchors * area))
    wanted = P.concat([every, P.reshape(own, (batch, count * depth))], 1)
    found = P.gather(P.reshape(x, (batch, channels * area, 1)), wanted, what)
    logits, chosen = P.split(found, 1, [anchors * area, count * depth])
    return logits, P.reshape(chosen, (batch, count, depth))


def _yolo_results(
    x: Tensor, boxes: Tensor, *_: Any, anchor_mask: Sequence[int], **__: Any
) -> list[Spec]:
    mask = spec(x._dtype, *x._shape[:1], len(anchor_mask), *x._shape[2:])
    return [Spec(x._shape[:1], x._dtype), mask, Spec(boxes._shape[:2], INT32)]


@operator(
    "yolov3_loss",
    "X GTBox GTLabel GTScore?",
    "Loss ObjectnessMask GTMatchMask",
    gradient_slots="X",
    result=_yolo_results,
    shares_lod="",
)
def yolov3_loss(
    x: Tensor,
    boxes: Tensor,
    labels: Tensor,
    scores: Tensor | None = None,
    *,
    class_num: int,
    anchors: Sequence[int] = (),
    anchor_mask: Sequence[int] = (),
    downsample_ratio: int = 32,
    ignore_thresh: float = 0.7,
    use_label_smooth: bool = True,
    scale_x_y: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each true box is learned by the cell of its centre, at the anchor most like it in shape."""
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    checks.sizes("[class_num, downsample_ratio]", [class_num, downsample_ratio], 1)
    if not checks.sizes("anchors", anchors, 1) or len(anchors) % 2:
        raise ArgumentError(f"anchors is {list(anchors)}, expected pairs of width and height")
    own, known = list(anchor_mask), len(anchors) // 2
    if not own or not all(0 <= n < known for n in own):
        raise ArgumentError(f"anchor_mask is {own}, expected positions among {known} anchors")
    (batch, _, height, width), depth, dtype = x._shape, 5 + class_num, x._dtype
    checks.shape("X", x, (batch, len(own) * depth, height, width), "for its anchors and classes")
    checks.same_dtype("GTBox", boxes, "X", x)
    checks.rank("GTBox", boxes, 3, 3, "[batch, boxes, 4]")
    count, total = boxes._shape[1], len(own) * height * width
    checks.shape("GTBox", boxes, (batch, max(count, 1), 4), "for the centre and size of each box")
    checks.indices("GTLabel", labels)
    checks.shape("GTLabel", labels, (batch, count), "for each box")
    scores = P.full(x._place, (batch, count), 1, dtype) if scores is None else scores
    checks.same_dtype("GTScore", scores, "X", x)
    checks.shape("GTScore", scores, (batch, count), "for each box")

    # The cells are numbered in floats, and float16 counts only to 2048.
    given, dtype = dtype, wide_type(x)
    x, boxes, scores = P.cast(x, dtype), detach_and_upcast(boxes), detach_and_upcast(scores)
    each, grid = (batch, count, 1), np.array([width, height])
    shapes = np.reshape(anchors, (known, 2)) / (downsample_ratio * grid)
    # Padding has no size. It becomes a point, which overlaps nothing.
    real = on_both_axes(P.greater_equal(columns(boxes, 2, 4), 1e-6))
    centres, sizes = (P.where(real, columns(boxes, i, i + 2), 0) for i in (0, 2))

    # Predictions that are close to some true box are not punished for seeing an object.
    cells = P.reshape(P.detach(x), (batch, len(own), depth, height, width))
    truth = _sides(_x_and_y(centres), _x_and_y(sizes))
    closest = P.flip(_closest(cells, truth, real, shapes[own], scale_x_y))

    fits = overlap(_sides((0, 0), _x_and_y(sizes)), _sides((0, 0), [like(x, n) for n in shapes.T]))
    anchor = P.argmax(fits, False)
    layers = like(x, [own.index(n) if n in own else -1 for n in range(known)])
    match = P.where(real, rows_at(layers, anchor), -1)
    matched = P.greater_equal(match, 0)
    spot = P.multiply(centres, like(x, grid))
    cell = P.floor(P.clip(spot, 0, like(x, grid - 1)))
    within = P.subtract(spot, cell)
    position = P.multiply_add(
        P.multiply_add(match, height, columns(cell, 1, 2)), width, columns(cell, 0, 1)
    )
    position = P.where(on_both_axes(_is_near(within)), position, -1)
    index = P.reshape(P.cast(P.where(matched, position, 0), INT64), (batch, count))
    outside = "yolov3_loss: GTBox holds fractions of the image, but the cell of a centre"

    # Of several boxes in one cell, the last sets its score. All of them count in the loss, but
    # as in Paddle only the last has a gradient.
    position = P.where(matched, position, -1)
    later = P.multiply(
        P.cast(P.equal(position, P.reshape(position, (batch, 1, count))), dtype),
        like(x, np.tri(count, k=-1).T),
    )
    last = P.cast(P.logical_and(matched, P.equal(P.reduce(later, "sum", (2,)), 0)), dtype)
    logits, chosen = _learned(x, len(own), index, outside)
    chosen = P.where(P.greater(last, 0), chosen, P.detach(chosen))

    weights = P.where(matched, P.reshape(scores, each), 0)
    anchor_sizes = rows_at(like(x, shapes), P.reshape(anchor, (batch, count)))
    misses = P.abs(P.subtract(columns(chosen, 2, 4), _log_ratio(sizes, anchor_sizes, real)))
    smallness = _smallness(*_x_and_y(sizes))
    places = P.multiply(P.add(_entropy(columns(chosen, 0, 2), within), misses), smallness)
    doubt, classes = min(1 / class_num, 1 / 40) if use_label_smooth else 0, range(class_num)
    labels = P.where(matched, P.reshape(labels, each), 0)
    hit = P.cast(_is_class(labels, classes, classes, "yolov3_loss: a label"), dtype)
    kinds = _entropy(columns(chosen, 5, depth), P.multiply_add(hit, 1 - 2 * doubt, doubt))
    found = P.reduce(P.multiply(P.concat([places, kinds], 2), weights), "sum", (1, 2))

    marks = P.scatter_add(P.concat([last, P.multiply(last, weights)], 2), index, total, outside)
    mask = _objectness(columns(marks, 0, 1), columns(marks, 1, 2), closest, ignore_thresh)
    positive = P.greater(mask, 1e-5)
    objects = P.multiply(
        soft_plus(P.where(positive, P.negative(logits), logits)),
        P.where(positive, mask, P.cast(P.greater(mask, -0.5), dtype)),
    )
    return (
        P.reshape(P.cast(P.add(found, P.reduce(objects, "sum", (1, 2))), given), (batch,)),
        P.reshape(P.cast(mask, given), (batch, len(own), height, width)),
        P.reshape(P.cast(match, INT32), (batch, count)),
    )
