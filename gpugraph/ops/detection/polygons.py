"""The overlap of polygons on the host, by a sum over pairs of edges that needs no clipping.

A polygon is the signed sum of the areas under its edges. Two such areas share what lies under the
lower edge, whose height is the mean of the two less half of their gap. Over closed outlines the
means cancel, which leaves the gaps.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.updates import Term, Update
from gpugraph.ops.host import computed

Floats = NDArray[Any]

#: The most pairs of edges that are held at once.
_MOST_PAIRS = 1 << 20


def _gap_between(*ends: Term) -> list[Term]:
    """The area between two edges where both are, negative if they run opposite ways."""
    edges = ends[:4], ends[4:]
    left = Term("maximum", *(Term("minimum", x, far) for x, _, far, _ in edges))
    right = Term("minimum", *(Term("maximum", x, far) for x, _, far, _ in edges))
    runs = [far - x for x, _, far, _ in edges]
    gaps = []
    for at in (left, right):
        own, other = (
            (at - x) / run * (top - y) for (x, y, _, top), run in zip(edges, runs, strict=True)
        )
        gaps.append((ends[1] - ends[5]) + (own - other))
    first, last = gaps
    spread = abs(first) + abs(last)
    crossing = (first * first + last * last) / spread
    area = (right - left) * Term("where", Term("less", first * last, 0), crossing, spread) * 0.5
    return [right.above(left, area * runs[0].sign() * runs[1].sign(), 0)]


_GAP = Update(_gap_between, 8)


def _edges(polygons: Floats) -> list[Floats]:
    """The x and y of each edge's start and end, as [edge, polygon]."""
    closed = np.empty((polygons.shape[1] + 2, len(polygons)), polygons.dtype)
    closed[:-2], closed[-2:] = polygons.T, polygons.T[:2]
    return [closed[:-2:2], closed[1:-2:2], closed[2::2], closed[3::2]]


def _area(x: Floats, y: Floats, far: Floats, top: Floats) -> Floats:
    doubled: Floats = ((far - x) * ((y - y[0]) + (top - y[0]))).sum(0)
    return abs(doubled) / 2


def polygon_overlaps(a: Floats, b: Floats) -> Floats:
    """Intersection over union, for each row of corners in `a` with the same row of `b`."""
    step = max(4 * _MOST_PAIRS // a.shape[1] ** 2, 1)
    if len(a) > step:
        starts = range(0, len(a), step)
        return np.concatenate([polygon_overlaps(a[i : i + step], b[i : i + step]) for i in starts])
    own, other = _edges(a), _edges(b)
    terms = computed(_GAP, *(x[:, None] for x in own), *other).reshape(len(own[0]) ** 2, len(a))
    with np.errstate(all="ignore"):
        shared = abs(terms.sum(0)) / 2
        # What rounding leaves of terms that cancel is no overlap, even for a threshold of 0.
        noise = abs(terms).sum(0) * (4 * np.finfo(a.dtype).eps)
        union = _area(*own) + _area(*other) - shared
        return np.where((shared > noise) & (union > 0), np.minimum(shared / union, 1), 0)


def bounds_of(polygons: Floats) -> tuple[Floats, Floats]:
    """The least and the greatest x and y, each as [2, polygon]."""
    corners = np.ascontiguousarray(polygons.T).reshape(polygons.shape[1] // 2, 2, len(polygons))
    return corners.min(0), corners.max(0)
