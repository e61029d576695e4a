"""Geometry of boxes and polygons in NumPy, for the detection operators that run on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.updates import Term, Update
from gpugraph.core.modes import state
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor

Floats = NDArray[Any]
Points = list[list[float]]

#: How many boxes are compared with each other at once.
BLOCK = 192


def is_at_hand(x: Tensor) -> bool:
    """Whether reading `x` is free: it is on the CPU, and no plan is being recorded there."""
    return isinstance(x._place, CPUPlace) and state.capture is None


def host_view(x: Tensor) -> Floats:
    """The values, which may not be a copy, and so must only be read."""
    values: Floats = x._data if is_at_hand(x) else x._host()
    return values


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
    operands = [float(not normalized), *a[:, :, None], *b, *rule.literals]
    cpu = CPUPlace()._backend
    table: Floats = cpu.fused(operands, rule.formula)
    return table if state.capture is None else cpu.to_host(table)


def matching_table(a: Floats, b: Floats) -> Floats:
    """The overlap of every pair of boxes in pixels, from their planes. `b` should be the longer."""
    return _pairwise(MATCHING, a, b, False)


def suppression_table(a: Floats, b: Floats, normalized: bool) -> Floats:
    """The overlap of every pair of boxes, from their planes."""
    return _pairwise(_SUPPRESSION, a, b, normalized)


def _signed_area(points: Points) -> float:
    total, (px, py) = 0.0, points[-1] if points else (0, 0)
    for x, y in points:
        total += px * y - py * x
        px, py = x, y
    return total / 2


def _within(points: Points, convex: Points) -> Points:
    """The part of a polygon in a convex one that runs anticlockwise."""
    sx, sy = convex[-1]
    for ex, ey in convex:
        dx, dy, kept, (px, py) = ex - sx, ey - sy, [], points[-1]
        before = dx * (py - sy) - dy * (px - sx)
        for point in points:
            x, y = point
            side = dx * (y - sy) - dy * (x - sx)
            if before * side < 0:
                share = before / (before - side)
                kept.append([px + (x - px) * share, py + (y - py) * share])
            if side >= 0:
                kept.append(point)
            px, py, before = x, y, side
        if not (points := kept):
            break
        sx, sy = ex, ey
    return points


def _convex_parts(points: Points) -> list[Points]:
    """Polygons whose signed sum it is."""
    if len(points) == 4:
        (ax, ay), (bx, by), (cx, cy), (dx, dy) = points
        down, up = (cx - ax, cy - ay), (dx - bx, dy - by)
        # Each diagonal of a convex one parts the ends of the other.
        if _parts(down, bx - ax, by - ay, up) and _parts(up, ax - bx, ay - by, down):
            return [points]
    return [[points[0], points[i], points[i + 1]] for i in range(1, len(points) - 1)]


def _parts(line: tuple[float, float], x: float, y: float, other: tuple[float, float]) -> bool:
    """Whether a line through the origin crosses the `other`, which starts at (x, y)."""
    return (line[0] * y - line[1] * x) * (line[0] * (y + other[1]) - line[1] * (x + other[0])) < 0


def _polygon_overlap(a: Points, b: Points) -> float:
    shared = area = 0.0
    for convex in _convex_parts(b):
        if turn := _signed_area(convex):
            part = _signed_area(_within(a, convex if turn > 0 else convex[::-1]))
            shared, area = shared + (part if turn > 0 else -part), area + turn
    union = abs(_signed_area(a)) + abs(area) - abs(shared)
    return abs(shared) / union if union > 0 else 0.0


def overlaps(one: Floats, others: Floats, normalized: bool) -> Floats:
    """Intersection over union of one box or polygon with others."""
    if len(one) == 4:
        planes = solid_planes(np.concatenate([one[None], others]), normalized)
        return np.ravel(suppression_table(planes[:, :1], planes[:, 1:], normalized))
    one, others = with_room(one).reshape(-1, 2), with_room(others).reshape(-1, len(one) // 2, 2)
    found, points = np.zeros(len(others), others.dtype), one.tolist()
    if len(others) == 1:  # sooner done than ruled out
        found[0] = _polygon_overlap(points, others[0].tolist())
        return found
    near = ((others.min(1) < one.max(0)) & (others.max(1) > one.min(0))).all(1)
    found[near] = [_polygon_overlap(points, other) for other in others[near].tolist()]
    return found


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
        worst = np.maximum(worst[1:], overlaps(boxes[kept[-1]], boxes.take(left, 0), normalized))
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
    if boxes.shape[1] != 4 or (eta < 1 and threshold > 0.5):
        cuts = np.flatnonzero(np.diff([0] if classes is None else classes)) + 1
        runs = np.split(np.arange(len(boxes)), cuts)
        return np.concatenate(
            [run[_one_by_one(boxes[run], threshold, eta, normalized, most)] for run in runs]
        )
    planes, limit = solid_planes(boxes, normalized), np.float32(threshold)

    def clashes(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        table = suppression_table(planes.take(a, 1), planes.take(b, 1), normalized)
        found: NDArray[Any] = np.logical_not(table <= limit)  # NaN too
        return found if classes is None else found & (classes[a, None] == classes[b])

    kept = np.empty(0, np.int64)
    for start in range(0, len(boxes), BLOCK):
        if 0 <= most <= len(kept):
            break
        block = np.arange(start, min(start + BLOCK, len(boxes)))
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
