"""Geometry of boxes and polygons in NumPy, for the detection operators that run on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]
Points = list[list[float]]


def rounded(x: Floats) -> Floats:
    """Halves go away from zero, as in C."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def with_room(x: Floats) -> Floats:
    """`x` in at least float32, since areas in pixels overflow float16."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _areas(boxes: Floats, normalized: bool) -> Floats:
    """0 for a box that is inside out. In pixels, a box includes both of its ends."""
    wide, tall, extra = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1], not normalized
    return np.where((wide < 0) | (tall < 0), 0, (wide + extra) * (tall + extra))


def _edges(points: Points) -> zip[tuple[list[float], list[float]]]:
    return zip(points, points[1:] + points[:1], strict=True)


def _signed_area(points: Points) -> float:
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in _edges(points)) / 2


def _left_of(points: Points, start: list[float], end: list[float]) -> Points:
    """The part of a polygon on the left of a line."""
    dx, dy, kept = end[0] - start[0], end[1] - start[1], []
    for p, q in _edges(points):
        here, there = (dx * (y - start[1]) - dy * (x - start[0]) for x, y in (p, q))
        if here >= 0:
            kept.append(p)
        if here * there < 0:
            kept.append([a + (b - a) * here / (here - there) for a, b in zip(p, q, strict=True)])
    return kept


def _polygon_overlap(a: Points, b: Points) -> float:
    """`b` is a signed sum of triangles, so it need not be convex."""
    shared = 0.0
    for i in range(1, len(b) - 1):
        triangle, part = [b[0], b[i], b[i + 1]], a
        if turn := _signed_area(triangle):
            for start, end in _edges(triangle if turn > 0 else triangle[::-1]):
                part = _left_of(part, start, end)
            shared += math.copysign(1, turn) * _signed_area(part)
    union = abs(_signed_area(a)) + abs(_signed_area(b)) - abs(shared)
    return abs(shared) / union if union > 0 else 0.0


def overlaps(a: Floats, b: Floats, normalized: bool) -> Floats:
    """Intersection over union of boxes, or of one polygon `a` with the polygons `b`."""
    a, b = with_room(a), with_room(b)
    if a.shape[-1] != 4:
        one, others = a.reshape(-1, 2), b.reshape(len(b), len(a) // 2, 2)
        near = ((others.min(1) < one.max(0)) & (others.max(1) > one.min(0))).all(1)
        found = np.zeros(len(b), b.dtype)
        found[near] = [_polygon_overlap(one.tolist(), other) for other in others[near].tolist()]
        return found
    wide, tall = (
        np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i]) for i in (0, 1)
    )
    extra = not normalized
    shared = (wide + extra) * (tall + extra)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = shared / (_areas(a, normalized) + _areas(b, normalized) - shared)
    return np.where((wide < 0) | (tall < 0), 0, ratio)


def best(scores: Floats, most: int = -1) -> NDArray[Any]:
    """The positions of the highest scores, of which equal ones keep their order."""
    return np.argsort(-scores, kind="stable")[: most if most >= 0 else None]


def survivors(
    boxes: Floats, threshold: float, eta: float, normalized: bool, most: int = -1
) -> NDArray[Any]:
    """The positions of those boxes, given best first, that no better survivor overlaps."""
    kept: list[int] = []
    left, limit = np.arange(len(boxes)), np.float32(threshold)
    worst = np.zeros(len(boxes), boxes.dtype)
    while len(left) and len(kept) != most:
        kept.append(left[0])
        left = left[1:]
        worst = np.maximum(worst[1:], overlaps(boxes[kept[-1]], boxes.take(left, 0), normalized))
        if eta < 1 and limit > 0.5:
            limit *= np.float32(eta)
        alive = worst <= limit
        left, worst = left[alive], worst[alive]
    return np.array(kept, np.int64)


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
