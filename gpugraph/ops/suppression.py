"""Non-maximum suppression. It runs on the host, since the values decide the result's size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.operator import operator

Floats = NDArray[Any]
#: From one class's boxes and scores, best first, to the positions that stay and their scores.
Filter = Callable[[Floats, Floats], tuple[NDArray[Any], Floats]]


def _overlaps(a: Floats, b: Floats, normalized: bool) -> Floats:
    """Intersection over union. In pixels, a box includes both of its ends."""

    def area(low: Floats, high: Floats) -> Floats:
        sides = high - low
        return np.where((sides < 0).any(-1), 0, (sides + (not normalized)).prod(-1))

    shared = area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
    apart = ((a[..., :2] > b[..., 2:]) | (b[..., :2] > a[..., 2:])).any(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(apart, 0, shared / union)


def _best(scores: Floats, most: int) -> NDArray[Any]:
    return np.argsort(-scores, kind="stable")[: most if most >= 0 else None]


def _detections(
    boxes: Tensor,
    scores: Tensor,
    keep: Filter,
    background: int,
    threshold: float,
    candidates: int,
    most: int,
    by_score: bool,
) -> tuple[Floats, NDArray[Any]]:
    """Rows of [class, score, corners], and the place of each row's box in the whole batch."""
    checks.floats("Scores", scores)
    checks.same_dtype("BBoxes", boxes, "Scores", scores)
    checks.rank("Scores", scores, 3, 3, "[batch, classes, boxes]")
    batch, _, count = scores._shape
    checks.shape("BBoxes", boxes, (batch, count, 4), f"for Scores of shape {list(scores._shape)}")
    every_box, found = boxes._host(), [np.empty((0, 3))]
    for image, table in enumerate(scores._host()):
        parts = [np.empty((0, 3))]
        for label, row in enumerate(table):
            order = np.flatnonzero(row > np.float32(threshold))
            if label != background and order.size:
                order = order[_best(row[order], candidates)]
                kept, values = keep(every_box[image, order], row[order])
                positions = image * count + order[kept]
                parts.append(np.stack([np.full(len(kept), label), values, positions], 1))
        rows = np.concatenate(parts)
        chosen = _best(rows[:, 1], most)
        found.append(rows[chosen if by_score else np.sort(chosen)])
    rows = np.concatenate(found)
    index = rows[:, 2].astype(np.int32)
    out = np.concatenate([rows[:, :2], every_box.reshape(-1, 4)[index]], 1)
    return out.astype(scores._dtype), index[:, None]


def _greedy(threshold: float, eta: float, normalized: bool) -> Filter:
    def keep(boxes: Floats, scores: Floats) -> tuple[NDArray[Any], Floats]:
        kept, limit = [], np.float32(threshold)
        worst = np.full(len(boxes), -np.inf, boxes.dtype)
        for i, box in enumerate(boxes):
            if worst[i] <= limit:
                kept.append(i)
                worst[i:] = np.maximum(worst[i:], _overlaps(box, boxes[i:], normalized))
                if eta < 1 and limit > 0.5:
                    limit *= np.float32(eta)
        return np.array(kept, int), scores[kept]

    return keep


def _multiclass(type: str, outputs: str) -> Callable[..., Any]:
    @operator(type, "BBoxes Scores", outputs, on_host=True)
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
        limits = score_threshold, nms_top_k, keep_top_k
        rows, index = _detections(boxes, scores, keep, background_label, *limits, by_score=False)
        if outputs != "Out":
            return P.constant(boxes._place, rows), P.constant(boxes._place, index)
        # The older operator says "nothing found" with a lone -1.
        return P.constant(boxes._place, rows if len(rows) else np.full((1, 1), -1, rows.dtype))

    return formula


multiclass_nms = _multiclass("multiclass_nms", "Out")
multiclass_nms2 = _multiclass("multiclass_nms2", "Out Index")


@operator("matrix_nms", "BBoxes Scores", "Out Index", on_host=True)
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

    def keep(boxes: Floats, scores: Floats) -> tuple[NDArray[Any], Floats]:
        better = np.tri(len(boxes), k=-1, dtype=bool)
        overlap = np.where(better, _overlaps(boxes[:, None], boxes, normalized), 0)
        worst = overlap.max(1, initial=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            if use_gaussian:
                decay = np.exp((worst**2 - overlap**2) * gaussian_sigma)
            else:
                decay = (1 - overlap) / (1 - worst)
        lowered = scores * np.fmin.reduce(np.where(better, decay, 1), axis=1, initial=1)
        kept = np.flatnonzero(lowered > np.float32(post_threshold))
        return kept, lowered[kept]

    limits = score_threshold, nms_top_k, keep_top_k
    rows, index = _detections(boxes, scores, keep, background_label, *limits, by_score=True)
    return P.constant(boxes._place, rows), P.constant(boxes._place, index)
