"""Geometry of boxes in NumPy, for the detection operators that run on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.updates import Term, Update
from gpugraph.ops.detection.polygons import bounds_of, polygon_overlaps
from gpugraph.ops.host import computed

Floats = NDArray[Any]
Rows = NDArray[Any]

#: How many boxes are compared with each other at once.
BLOCK = 192


def rounded(x: Floats) -> Floats:
    """Halves go away from zero, as in C."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def with_room(x: Floats) -> Floats:
    """`x` in at least float32, since areas in pixels overflow float16."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _shared_sides(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    return [Term("minimum", a[i + 2], b[i + 2]) - Term("maximum", a[i], b[i]) for i in (0, 1)]


def _for_matching(extra: Term, *planes: Term) -> list[Term]:
    a, b = planes[:5], planes[5:]
    wide, tall = (Term("relu", side + extra) for side in _shared_sides(a, b))
    shared = wide * tall
    return [Term("where", Term("equal", shared, 0), 0, shared / (a[4] + b[4] - shared))]


def _for_suppression(extra: Term, *planes: Term) -> list[Term]:
    a, b = planes[:5], planes[5:]
    wide, tall = _shared_sides(a, b)
    # Not by the signs of those, which an inverted box makes negative.
    gaps = (Term("maximum", a[i] - b[i + 2], b[i] - a[i + 2]) for i in (0, 1))
    apart = Term("less", 0, Term("maximum", *gaps))
    shared = (wide + extra) * (tall + extra)
    return [Term("where", apart, 0, shared / (a[4] + b[4] - shared))]


#: Intersection over union as one kernel. It takes 1 if a box includes both of its ends or else 0,
#: and then the four corners and the area of both boxes. Boxes less than that apart overlap.
MATCHING = Update(_for_matching, 11)
#: The same, but boxes must touch.
_SUPPRESSION = Update(_for_suppression, 11)


def planes_of(boxes: Floats, normalized: bool = False) -> Floats:
    """[5, boxes]: the corners, and the area. In pixels, a box includes both of its ends."""
    planes = np.empty((5, len(boxes)), np.promote_types(boxes.dtype, np.float32))
    planes[:4] = boxes.T
    wide, tall = planes[2:4] - planes[:2] + (not normalized)
    planes[4] = wide * tall
    return planes


def solid_planes(boxes: Floats, normalized: bool) -> Floats:
    """`planes_of` for suppression, where a box with swapped corners has no area."""
    planes = planes_of(boxes, normalized)
    planes[4, (planes[2:4] < planes[:2]).any(0)] = 0
    return planes


def _pairwise(rule: Update, a: Floats, b: Floats, normalized: bool) -> Floats:
    return computed(rule, float(not normalized), *a[:, :, None], *b)


def matching_table(a: Floats, b: Floats) -> Floats:
    """The overlap of every pair of boxes in pixels, from their planes. `b` should be the longer."""
    return _pairwise(MATCHING, a, b, False)


def suppression_table(a: Floats, b: Floats, normalized: bool) -> Floats:
    """The overlap of every pair of boxes, from their planes."""
    return _pairwise(_SUPPRESSION, a, b, normalized)


def overlaps(a: Floats, b: Floats, normalized: bool) -> Floats:
    """Intersection over union, for each box or polygon of `a` with the same row of `b`."""
    if a.shape[1] != 4:
        return polygon_overlaps(with_room(a), with_room(b))
    planes = solid_planes(np.concatenate([a, b]), normalized)
    return computed(_SUPPRESSION, float(not normalized), *planes[:, : len(a)], *planes[:, len(a) :])


def best(scores: Floats, most: int = -1) -> NDArray[Any]:
    """The positions of the highest scores, of which equal ones keep their order. NaN is last."""
    keys = -scores
    if 0 < most < len(keys) // 2:
        near = np.flatnonzero(~(keys > np.partition(keys, most - 1)[most - 1]))
        return near[np.argsort(keys[near], kind="stable")[:most]]
    return np.argsort(keys, kind="stable")[: most if most >= 0 else None]


def _one_by_one(
    boxes: Floats, threshold: float, eta: float, normalized: bool, most: int
) -> NDArray[Any]:
    kept: list[int] = []
    left, limit = np.arange(len(boxes)), np.float32(threshold)
    worst = np.zeros(len(boxes), boxes.dtype)
    while len(left) and len(kept) != most:
        kept.append(left[0])
        left = left[1:]
        rivals = boxes.take(left, 0)
        found = overlaps(np.broadcast_to(boxes[kept[-1]], rivals.shape), rivals, normalized)
        worst = np.maximum(worst[1:], found)
        if eta < 1 and limit > 0.5:
            limit *= np.float32(eta)
        alive = worst <= limit
        left, worst = left[alive], worst[alive]
    return np.array(kept, np.int64)


def _unsuppressed(clashes: NDArray[Any]) -> NDArray[Any]:
    """Whether each box survives, from a square table of which boxes overlap too much."""
    np.fill_diagonal(clashes, False)
    rows, gone = np.packbits(clashes, 1, bitorder="little"), 0
    bits, width = rows.tobytes(), rows.shape[1]
    # The table is symmetric, so a survivor clashes with no earlier survivor.
    for i in np.flatnonzero(rows.any(1)).tolist():
        if not gone >> i & 1:
            gone |= int.from_bytes(bits[i * width : (i + 1) * width], "little")
    marks = np.frombuffer(gone.to_bytes(width, "little"), np.uint8)
    return np.logical_not(np.unpackbits(marks, count=len(clashes), bitorder="little"))


def _tabulating(boxes: Floats, normalized: bool) -> Callable[[Rows, Rows], Floats]:
    """A function that gives the overlap of some of the boxes or polygons with some others."""
    if boxes.shape[1] == 4:
        planes = solid_planes(boxes, normalized)
        return lambda a, b: suppression_table(planes.take(a, 1), planes.take(b, 1), normalized)
    low, high = bounds_of(boxes)

    def of_polygons(a: Rows, b: Rows) -> Floats:
        near = ((low[:, a, None] < high[:, None, b]) & (high[:, a, None] > low[:, None, b])).all(0)
        # Measuring each pair once keeps a square table symmetric.
        i, j = np.nonzero(near & (a[:, None] < b))
        found = np.zeros(near.shape)
        found[i, j] = overlaps(boxes.take(a[i], 0), boxes.take(b[j], 0), normalized)
        if a is b:
            found[j, i] = found[i, j]
        return found

    return of_polygons


def survivors(
    boxes: Floats,
    threshold: float,
    eta: float,
    normalized: bool,
    most: int = -1,
    classes: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """The positions of those boxes, given best first, that no better survivor overlaps.

    With `classes`, which ascend, each class has its own run of boxes and leaves the others alone.
    """
    if eta < 1 and threshold > 0.5:
        cuts = np.flatnonzero(np.diff([0] if classes is None else classes)) + 1
        runs = np.split(np.arange(len(boxes)), cuts)
        return np.concatenate(
            [run[_one_by_one(boxes[run], threshold, eta, normalized, most)] for run in runs]
        )
    table, limit = _tabulating(boxes, normalized), np.float32(threshold)

    def clashes(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        found: NDArray[Any] = np.logical_not(table(a, b) <= limit)  # NaN too
        return found if classes is None else found & (classes[a, None] == classes[b])

    kept = np.empty(0, np.int64)
    # Polygons cost more to compare, so a few of the best first clear away their rivals.
    starts = range(BLOCK if boxes.shape[1] == 4 else BLOCK // 8, len(boxes), BLOCK)
    for start, end in pairwise([0, *starts, len(boxes)] if len(boxes) else []):
        if 0 <= most <= len(kept):
            break
        block = np.arange(start, end)
        rivals = kept if classes is None else kept[classes[kept] == classes[start]]
        if len(rivals):
            block = block[~clashes(rivals, block).any(0)]
        if len(block):
            kept = np.concatenate([kept, block[_unsuppressed(clashes(block, block))]])
    return kept[: most if most >= 0 else None]


def decode_boxes(anchors: Floats, deltas: Floats) -> Floats:
    """Anchors in pixels, moved and grown."""
    sizes = anchors[:, 2:] - anchors[:, :2] + 1
    centres = deltas[:, :2] * sizes + (anchors[:, :2] + sizes / 2)
    reach = np.exp(deltas[:, 2:]) * sizes / 2
    return np.concatenate([centres - reach, centres + reach - 1], 1)


def encode_boxes(anchors: Floats, boxes: Floats) -> Floats:
    """The deltas that turn anchors into boxes, both in pixels."""
    own, wanted = (x[:, 2:] - x[:, :2] + 1 for x in (anchors, boxes))
    shifts = (boxes[:, :2] + wanted / 2) - (anchors[:, :2] + own / 2)
    return np.concatenate([shifts / own, np.log(wanted / own)], 1)


def clip_boxes(boxes: Floats, size: Floats) -> Floats:
    """Boxes in pixels, cut to an image whose `size` starts with its height and width."""
    inside: Floats = np.maximum(np.minimum(boxes, size[[1, 0, 1, 0]] - 1), 0)
    return inside
