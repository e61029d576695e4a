"""The mean average precision of a detector, as in the VOC challenge. It runs on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32
from gpugraph.core.tensor import Tensor
from gpugraph.errors import OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator
from gpugraph.ops.detection.overlaps import Floats, best, planes_of, suppression_table
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.sequence.lod import by_image, joined
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec

_MOST_CLASSES = 1 << 20


def _classes(name: str, rows: Floats) -> NDArray[Any]:
    if len(wrong := rows[~((rows[:, 0] >= 0) & (rows[:, 0] < _MOST_CLASSES)), 0]):
        raise OutOfRangeError(f"{name} holds the class {wrong[0]}, expected a count from 0")
    return rows[:, 0].astype(np.int64)


def _judged(found: Floats, truth: Floats, skipped: NDArray[Any], threshold: float) -> Floats:
    """Rows of [class, score, 1 if it is the best on its true box] for one image's detections.

    Those on a `skipped` box are left out.
    """
    found = found[best(found[:, 1])]
    hits, counted = np.zeros(len(found), found.dtype), np.ones(len(found), bool)
    if len(found) and len(truth):
        planes = planes_of(found[:, 2:].clip(0, 1), True), planes_of(truth[:, -4:], True)
        same = _classes("DetectRes", found)[:, None] == _classes("Label", truth)
        table = np.fmax(np.where(same, suppression_table(*planes, True), -1), -1)
        nearest = table.argmax(1)
        near = np.flatnonzero(table.max(1) > np.float32(threshold))
        hits[near[np.unique(nearest[near], return_index=True)[1]]] = 1
        counted[near] = ~skipped[nearest[near]]
    return np.column_stack([found[:, :2], hits])[counted]


def _average_precision(rows: Floats, positives: int, ap_type: str) -> float:
    """From one class's rows of [score, hit]."""
    hits = rows[best(rows[:, 0]), 1]
    total = hits.cumsum(dtype=np.float64)
    precision = total / np.arange(1, len(hits) + 1)
    if ap_type == "integral":
        return float(precision[hits > 0].sum() / positives)
    # As in Paddle, a recall of 7 in 10 rounds to just under the point 0.7.
    recall = (total / positives).astype(rows.dtype).astype(np.float64)
    return sum(float(precision[recall >= n / 10].max(initial=0)) for n in range(11)) / 11


def _results(detections: Tensor, *_: Any, **__: Any) -> list[Spec]:
    rows = spec(detections._dtype, None, 2)
    return [spec(detections._dtype, 1), spec(INT32, None, 1), rows, rows]


@operator(
    "detection_map",
    "DetectRes Label HasState? PosCount? TruePos? FalsePos?",
    "MAP AccumPosCount AccumTruePos AccumFalsePos",
    on_host=True,
    shares_lod="",
    lod_level=fixed_levels(),
    gradient_slots="",
    result=_results,
    saved_for=1,
)
def detection_map(
    detections: Tensor,
    labels: Tensor,
    has_state: Tensor | None = None,
    positives: Tensor | None = None,
    hits: Tensor | None = None,
    misses: Tensor | None = None,
    *,
    class_num: int,
    background_label: int = 0,
    overlap_threshold: float = 0.5,
    evaluate_difficult: bool = True,
    ap_type: str = "integral",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean over the classes that have true boxes, and the state to go on from.

    The state is each class's number of true boxes, its rows of [score, hit], and the same with
    misses, which `hits` implies. As in Paddle, the background is a class like any other.
    """
    checks.one_of("ap_type", ap_type, "integral", "11point")
    checks.sizes("[class_num]", [class_num], 1)
    checks.floats("DetectRes", detections)
    checks.same_dtype("Label", labels, "DetectRes", detections)
    if labels._shape[1:] not in ((5,), (6,)):
        raise ShapeError(
            f"Label has shape {list(labels._shape)}, expected rows of a class, perhaps whether "
            "the box is difficult, and four corners"
        )
    truths = by_image("Label", labels)
    if detections._shape == (1, 1):  # the lone -1 of a suppression that found nothing
        found = [np.empty((0, 6), labels._dtype)] * len(truths)
    else:
        why = "for a class, a score and four corners"
        checks.shape("DetectRes", detections, (*detections._shape[:1], 6), why)
        found = by_image("DetectRes", detections, len(truths))

    counts, judged, wanted = np.zeros(0, np.int64), [], []
    if has_state is not None and numbers_in("HasState", [has_state], 1)[0]:
        if positives is None or hits is None:
            raise ShapeError("HasState is set, but PosCount or TruePos is not given")
        counts = positives._host().ravel()
        checks.shape("TruePos", hits, (*hits._shape[:1], 2), "for a score and a mark")
        for label, rows in enumerate(by_image("TruePos", hits, len(counts))):
            judged.append(np.column_stack([np.full(len(rows), label, rows.dtype), rows]))
    for own, truth in zip(found, truths, strict=True):
        skipped = (abs(truth[:, 1]) >= 1e-6) & (truth.shape[1] == 6 and not evaluate_difficult)
        judged.append(_judged(own, truth, skipped, overlap_threshold))
        wanted.append(_classes("Label", truth[~skipped]))
    rows = np.concatenate(judged)
    classes = _classes("DetectRes", rows)
    length = max(class_num, len(counts), classes.max(initial=0) + 1)
    totals = np.bincount(np.concatenate(wanted), minlength=length)
    totals[: len(counts)] += counts
    ends = np.bincount(classes, minlength=len(totals)).cumsum()
    parts = np.split(rows[np.argsort(classes, kind="stable"), 1:], ends[:-1])
    each = [_average_precision(parts[i], totals[i], ap_type) for i in np.flatnonzero(totals)]
    return (
        P.constant(labels._place, np.array([sum(each) / max(len(each), 1)], labels._dtype)),
        P.constant(labels._place, totals[:, None].astype(np.int32)),
        joined(labels, parts),
        joined(labels, [np.column_stack([part[:, 0], 1 - part[:, 1]]) for part in parts]),
    )
