"""Non-maximum suppression. As in Paddle, that of several classes at once runs on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.suppression import Suppressing
from gpugraph.core.dtypes import INT32, INT64
from gpugraph.core.places import CUDAPlace
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.box_ops import corners_of, detach_and_upcast, on_both_axes
from gpugraph.ops.detection.merging import merge_neighbours
from gpugraph.ops.detection.overlaps import (
    BLOCK,
    Floats,
    best,
    clip_boxes,
    decode_boxes,
    rounded,
    solid_planes,
    suppression_table,
    survivors,
)
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.host import host_view
from gpugraph.ops.sequence.lod import joined, offsets
from gpugraph.ops.specs import spec
from gpugraph.ops.tensor.selection import true_positions
from gpugraph.primitives.declare import Spec

#: From boxes, scores and classes, class after class and best first, to the positions that stay and
#: their scores. A box's fate depends only on the better ones of its class, and no score moves away
#: from 0.
Filter = Callable[[Floats, Floats, NDArray[Any]], tuple[NDArray[Any], Floats]]

_CORNERS = (4, 8, 16, 24, 32)
_BY_IMAGE = fixed_levels(Out=1, Index=1)


class Candidates(NamedTuple):
    """Of one image, class after class."""

    classes: NDArray[Any]
    scores: Floats
    #: The row of each one's box in a table of all boxes.
    rows: NDArray[Any]


def _above(table: Floats, threshold: float, background: int) -> Candidates:
    """From scores as [classes, boxes], which are read in the order that they lie in memory."""
    above = table > np.float32(threshold)
    if table.strides[0] < table.strides[1]:
        rows, classes = np.divmod(np.flatnonzero(above.T), len(table))
        order = np.argsort(classes.astype(np.min_scalar_type(len(table))), kind="stable")
        classes, rows = classes[order], rows[order]
    else:
        flat = np.flatnonzero(above)
        classes = flat // max(table.shape[1], 1)
        rows = flat - classes * table.shape[1]
    if 0 <= background < len(table):
        wanted = classes != background
        classes, rows = classes[wanted], rows[wanted]
    return Candidates(classes, table[classes, rows], rows)


def _check_shared(boxes: Tensor, scores: Tensor, polygons: bool) -> None:
    checks.rank("Scores", scores, 3, 3, "[batch, classes, boxes]")
    width = next((n for n in _CORNERS if polygons and boxes._shape[2:] == (n,)), 4)
    expected = (scores._shape[0], scores._shape[2], width)
    checks.shape("BBoxes", boxes, expected, f"for Scores of shape {list(scores._shape)}")


def _by_image(tables: Floats, threshold: float, background: int) -> list[Candidates]:
    found = (_above(table, threshold, background) for table in tables)
    return [own._replace(rows=own.rows + i * tables.shape[2]) for i, own in enumerate(found)]


def _images(
    boxes: Tensor, scores: Tensor, threshold: float, background: int, polygons: bool = True
) -> tuple[Floats, list[Candidates]]:
    """The classes share their boxes, or else each has its own and a LoD tells the images apart."""
    checks.floats("Scores", scores)
    checks.same_dtype("BBoxes", boxes, "Scores", scores)
    if polygons and len(scores._shape) == 2:
        why = f"for Scores of shape {list(scores._shape)}"
        checks.shape("BBoxes", boxes, (*scores._shape, 4), why)
        table, images = host_view(scores), []
        for start, end in pairwise(offsets("BBoxes", boxes)):
            own = _above(table[start:end].T, threshold, background)
            images.append(own._replace(rows=(own.rows + start) * table.shape[1] + own.classes))
    else:
        _check_shared(boxes, scores, polygons)
        images = _by_image(host_view(scores), threshold, background)
    return host_view(boxes).reshape(-1, boxes._shape[2]), images


def _filtered(
    boxes: Floats, image: Candidates, keep: Filter, per_class: int, most: int
) -> Candidates:
    """What `keep` leaves of the candidates, or of enough of the best to hold the `most` best."""
    count = -1 if most < 0 else 2 * most + 1
    while True:
        every = not 0 <= count < len(image.scores) // 2
        chosen = best(image.scores, -1 if every else count)
        bound = np.inf if every else max(image.scores[chosen[-1]], 0)
        chosen = chosen[np.argsort(image.classes[chosen], kind="stable")]
        if 0 <= per_class < len(chosen):
            classes = image.classes[chosen]
            chosen = chosen[np.arange(len(chosen)) - np.searchsorted(classes, classes) < per_class]
        classes, scores, rows = (column[chosen] for column in image)
        kept, scores = keep(boxes[rows], scores, classes)
        if every or np.count_nonzero(scores > bound) >= most:
            return Candidates(classes[kept], scores, rows[kept])
        count *= 4


def _detections(
    boxes: Floats, images: list[Candidates], keep: Filter, per_class: int, most: int, order: str
) -> tuple[list[Floats], list[NDArray[Any]]]:
    """For each image, rows of [class, score, corners], and where each row's box is in `boxes`.

    `order` is "score", "class" (and then score) or "box" (class, and then position).
    """
    found, indices = [], []
    for image in images:
        classes, scores, rows = _filtered(boxes, image, keep, per_class, most)
        chosen = np.lexsort((rows, classes)) if order == "box" else np.arange(len(rows))
        if order == "score" or 0 <= most < len(rows):
            top = best(scores[chosen], most)
            chosen = chosen[top if order == "score" else np.sort(top)]
        indices.append(rows[chosen, None])
        found.append(np.column_stack([classes[chosen], scores[chosen], boxes[rows[chosen]]]))
    return found, indices


def _greedy(threshold: float, eta: float, normalized: bool) -> Filter:
    def keep(boxes: Floats, scores: Floats, classes: NDArray[Any]) -> tuple[NDArray[Any], Floats]:
        kept = survivors(boxes, threshold, eta, normalized, classes=classes)
        return kept, scores[kept]

    return keep


def _or_minus_one(like: Tensor, rows: list[Floats]) -> Tensor:
    """The older operators say "nothing found" with a lone -1."""
    return joined(like, rows if any(map(len, rows)) else [np.full((1, 1), -1)])


def _or_nothing(boxes: Tensor, *_: Any, **__: Any) -> Spec:
    """Even the width depends on values, because of the lone -1."""
    return spec(boxes._dtype, None, None)


def _with_index(boxes: Tensor, *_: Any, **__: Any) -> list[Spec]:
    return [spec(boxes._dtype, None, *(2 + n for n in boxes._shape[-1:])), spec(INT32, None, 1)]


def _multiclass(type: str, outputs: str, result: Callable[..., Any]) -> Callable[..., Any]:
    @operator(
        type,
        "BBoxes Scores",
        outputs,
        on_host=True,
        lod_level=_BY_IMAGE,
        gradient_slots="",
        result=result,
    )
    def formula(
        boxes: Tensor,
        scores: Tensor,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        nms_threshold: float = 0.3,
        nms_eta: float = 1.0,
        normalized: bool = True,
        background_label: int = 0,
    ) -> Any:
        keep = _greedy(nms_threshold, nms_eta, normalized)
        order = "box" if len(scores._shape) == 2 else "class"
        table, images = _images(boxes, scores, score_threshold, background_label)
        rows, index = _detections(table, images, keep, nms_top_k, keep_top_k, order)
        if outputs == "Out":
            return _or_minus_one(boxes, rows)
        return joined(boxes, rows), joined(boxes, index, np.int32)

    return formula


multiclass_nms = _multiclass("multiclass_nms", "Out", _or_nothing)
multiclass_nms2 = _multiclass("multiclass_nms2", "Out Index", _with_index)


@operator(
    "matrix_nms",
    "BBoxes Scores",
    "Out Index",
    on_host=True,
    lod_level=_BY_IMAGE,
    gradient_slots="",
    result=_with_index,
)
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    normalized: bool = True,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
) -> tuple[Tensor, Tensor]:
    """Lower each score by its box's overlap with better boxes, instead of dropping the box."""

    def keep(boxes: Floats, scores: Floats, classes: NDArray[Any]) -> tuple[NDArray[Any], Floats]:
        planes, firsts = solid_planes(boxes, normalized), np.searchsorted(classes, classes)
        worst, factors = np.zeros((2, len(boxes)), planes.dtype)
        for start in range(0, len(boxes), BLOCK):
            own, rivals = slice(start, start + BLOCK), slice(firsts[start], start + BLOCK)
            overlap = suppression_table(planes[:, own], planes[:, rivals], normalized)
            better = np.tri(len(overlap), overlap.shape[1], start - rivals.start - 1, bool)
            better &= classes[own, None] == classes[rivals]
            worst[own] = np.where(better, overlap, 0).max(1)
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                if use_gaussian:
                    decay = np.exp((worst[rivals] ** 2 - overlap**2) * gaussian_sigma)
                else:
                    decay = (1 - overlap) / (1 - worst[rivals])
            factors[own] = np.fmin.reduce(np.where(better, decay, 1), axis=1, initial=1)
        lowered = scores * factors
        kept = np.flatnonzero(lowered > np.float32(post_threshold))
        return kept, lowered[kept]

    table, images = _images(boxes, scores, score_threshold, background_label, polygons=False)
    rows, index = _detections(table, images, keep, nms_top_k, keep_top_k, "score")
    return joined(boxes, rows), joined(boxes, index, np.int32)


@operator(
    "locality_aware_nms",
    "BBoxes Scores",
    on_host=True,
    gradient_slots="",
    lod_level=fixed_levels(),  # as Paddle declares it, though a run gives one level
    result=_or_nothing,
    saved_for=1,
)
def locality_aware_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    nms_eta: float = 1.0,
    normalized: bool = True,
    background_label: int = -1,
) -> Tensor:
    """First merges each run of overlapping neighbours into their mean, weighted by score."""
    if len(scores._shape) != 3 or scores._shape[1] != 1:
        raise ShapeError(f"Scores has shape {list(scores._shape)}, expected [batch, 1, boxes]")
    checks.floats("Scores", scores)
    checks.same_dtype("BBoxes", boxes, "Scores", scores)
    _check_shared(boxes, scores, polygons=True)
    merged, tables = boxes._host(), scores._host()
    for own, (row,) in zip(merged, tables, strict=True):
        merge_neighbours(own, row, nms_threshold, normalized)
    keep, table = _greedy(nms_threshold, nms_eta, normalized), merged.reshape(-1, merged.shape[2])
    images = _by_image(tables, score_threshold, background_label)
    rows, _ = _detections(table, images, keep, nms_top_k, keep_top_k, "class")
    return _or_minus_one(boxes, rows)


@operator(
    "retinanet_detection_output",
    "BBoxes* Scores* Anchors* ImInfo",
    on_host=True,
    gradient_slots="",
    result=lambda deltas, scores, *_, **__: spec(scores[0]._dtype, None, 6),
    saved_for=1,
)
def retinanet_detection_output(
    deltas: Sequence[Tensor],
    scores: Sequence[Tensor],
    anchors: Sequence[Tensor],
    image_info: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    nms_threshold: float,
    nms_eta: float,
    keep_top_k: int,
) -> Tensor:
    """Decodes the best boxes of each level and suppresses them together. Classes count from 1."""
    if not len(deltas) == len(scores) == len(anchors):
        raise ShapeError("BBoxes, Scores and Anchors must each have one tensor for every level")
    checks.floats("Scores", scores[0])
    checks.rank("Scores", scores[0], 3, 3, "[batch, anchors, classes]")
    batch, _, classes = scores[0]._shape
    checks.shape("ImInfo", image_info, (batch, 3), "for each image's height, width and scale")
    for level in zip(deltas, scores, anchors, strict=True):
        count = level[2]._shape[0]
        checks.shape("Anchors", level[2], (count, 4), "for four corners per anchor")
        checks.shape("BBoxes", level[0], (batch, count, 4), "for its level's anchors")
        checks.shape("Scores", level[1], (batch, count, classes), "for its level's anchors")
    levels = [list(map(host_view, level)) for level in zip(deltas, scores, anchors, strict=True)]
    found, keep = [], _greedy(nms_threshold, nms_eta, False)
    for image, info in enumerate(image_info._host()):
        parts = []
        for number, (moves, table, corners) in enumerate(levels, 1):
            row = table[image].ravel()
            # The coarsest level has no threshold.
            chosen = np.flatnonzero(row > np.float32(score_threshold * (number < len(levels))))
            chosen = chosen[best(row[chosen], nms_top_k)]
            at = chosen // classes
            parts.append(
                (decode_boxes(corners[at], moves[image, at]), row[chosen], chosen % classes)
            )
        boxes, values, labels = map(np.concatenate, zip(*parts, strict=True))
        boxes = clip_boxes(boxes / info[2], rounded(info / info[2]))
        order = np.argsort(labels, kind="stable")
        images = [Candidates(labels[order] + 1, values[order], order)]
        found += _detections(boxes, images, keep, -1, keep_top_k, "score")[0]
    return joined(scores[0], found)


def surviving(
    boxes: Tensor, eligible: Tensor, threshold: float, eta: float, extra: int, most: int
) -> Tensor:
    """Whether each eligible box is among the `most` first of its image that no better survivor
    overlaps. `boxes` is [image, box, 4], best first, and stays on a GPU."""
    place = boxes._place
    if isinstance(place, CUDAPlace):
        gpu = cast(Suppressing, place._backend)
        return wrap(gpu.suppress(boxes._data, eligible._data, threshold, eta, extra, most), place)
    kept = np.zeros(eligible._shape, np.bool_)
    for own, allowed, row in zip(host_view(boxes), host_view(eligible), kept, strict=True):
        at = np.flatnonzero(allowed)
        row[at[survivors(own[at], threshold, eta, not extra, most)]] = True
    return P.constant(place, kept)


@operator(
    "nms",
    "Boxes",
    "KeepBoxesIdxs",
    result=lambda boxes, **_: spec(INT64, None),
    counts=True,
    saved_for=2,
)
def nms(boxes: Tensor, *, iou_threshold: float = 1.0) -> Tensor:
    """Paddle 2's operator: the positions that stay, of boxes that are given best first."""
    checks.floats("Boxes", boxes)
    checks.shape("Boxes", boxes, (*boxes._shape[:1], 4), "for four corners per box")
    count = boxes._shape[0]
    boxes = P.reshape(detach_and_upcast(boxes), (1, count, 4))
    # Two boxes without area do not suppress each other here.
    solid = P.reshape(on_both_axes(P.less(*corners_of(boxes))), (1, count))
    kept = surviving(boxes, solid, iou_threshold, 1, 0, count)
    return true_positions(P.logical_or(kept, P.logical_not(solid)))
