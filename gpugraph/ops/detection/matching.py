"""Matches SSD's default boxes with the true ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT32, INT32, INT64
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.detection.overlaps import best
from gpugraph.ops.sequence.lod import by_image, joined, offsets, owners, rows_at
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec

_LEAST_OVERLAP = 1e-6


@operator(
    "bipartite_match",
    "DistMat",
    "ColToRowMatchIndices ColToRowMatchDist",
    on_host=True,
    shares_lod="",
    gradient_slots="",
    result=lambda x, **_: [spec(dtype, None, *x._shape[1:]) for dtype in (INT32, x._dtype)],
)
def bipartite_match(
    similarity: Tensor, *, match_type: str = "bipartite", dist_threshold: float = 0.5
) -> tuple[Tensor, Tensor]:
    """For each image and column: its row or -1, and their similarity. The best pairs go first."""
    checks.one_of("match_type", match_type, "bipartite", "per_prediction")
    checks.floats("DistMat", similarity)
    checks.rank("DistMat", similarity, 2, 2, "[true boxes, predictions]")
    tables = by_image("DistMat", similarity)
    rows = np.full((len(tables), similarity._shape[1]), -1, np.int32)
    values = np.zeros(rows.shape, similarity._dtype)
    for table, own, value in zip(tables, rows, values, strict=True):
        table = np.where(table >= _LEAST_OVERLAP, table, 0)
        free = table.T.copy()
        while free.size and free.max() > 0:
            column, row = np.unravel_index(free.argmax(), free.shape)
            own[column], value[column] = row, free[column, row]
            free[column] = free[:, row] = 0
        if match_type == "per_prediction" and table.size:
            top = table.max(0)
            more = (own < 0) & (top > 0) & (top >= np.float32(dist_threshold))
            own[more], value[more] = table.argmax(0)[more], top[more]
    return P.constant(similarity._place, rows), P.constant(similarity._place, values)


def _assigned(x: Tensor, matches: Tensor, *_: Any, **__: Any) -> list[Spec]:
    return [spec(x._dtype, *matches._shape, *x._shape[2:]), spec(FLOAT32, *matches._shape, 1)]


@operator(
    "target_assign",
    "X MatchIndices NegIndices?",
    "Out OutWeight",
    shares_lod="",
    gradient_slots="",
    result=_assigned,
    saved_for=1,
)
def target_assign(
    x: Tensor, matches: Tensor, negatives: Tensor | None = None, *, mismatch_value: int = 0
) -> tuple[Tensor, Tensor]:
    """The matched row of each image for each prediction, and a weight: 0 unless it is learned."""
    checks.rank("X", x, 3, 3, "[true boxes, predictions or 1, values]")
    checks.indices("MatchIndices", matches)
    checks.rank("MatchIndices", matches, 2, 2, "[batch, predictions]")
    (rows, spread, depth), (batch, count), place = x._shape, matches._shape, x._place
    starts = np.array(offsets("X", x, batch), np.int64)[:, None]
    table = P.reshape(P.detach(x), (rows * spread, depth))
    table = table if rows * spread else P.full(place, (1, depth), 0, x._dtype)
    matches = P.cast(matches, INT64)
    matched = learned = P.greater_equal(matches, 0)
    first = P.constant(place, starts[:-1] * spread + np.arange(count) % spread)
    known = P.less(matches, P.constant(place, np.diff(starts, axis=0)))
    index = P.where(known, P.multiply_add(matches, spread, first), -1)
    if negatives is not None:
        checks.indices("NegIndices", negatives)
        images = owners(offsets("NegIndices", negatives, batch))
        checks.shape("NegIndices", negatives, (len(images), 1), "for one prediction per row")
        marks = P.constant(place, np.eye(batch, dtype=np.float32)[None, images])
        at = P.reshape(negatives, (1, len(images)))
        marks = P.scatter_add(marks, at, count, "target_assign: a negative index")
        negative = P.greater(P.flip(P.reshape(marks, (count, batch))), 0)
        matched = P.logical_and(matched, P.logical_not(negative))
        learned = P.logical_or(learned, negative)
    what = "target_assign: a matched index, which becomes -1 if its image has no such row,"
    found = rows_at(table, P.where(matched, index, 0), what)
    out = P.where(P.reshape(matched, (batch, count, 1)), found, mismatch_value)
    return out, P.reshape(P.cast(learned, FLOAT32), (batch, count, 1))


@operator(
    "mine_hard_examples",
    "ClsLoss LocLoss? MatchIndices MatchDist",
    "NegIndices UpdatedMatchIndices",
    on_host=True,
    shares_lod="",
    result=lambda loss, other, matches, *_, **__: (spec(INT32, None, 1), like_input(matches)),
    saved_for=1,
)
def mine_hard_examples(
    class_loss: Tensor,
    place_loss: Tensor | None,
    matches: Tensor,
    similarity: Tensor,
    *,
    neg_pos_ratio: float = 1.0,
    neg_dist_threshold: float = 0.5,
    sample_size: int = 0,
    mining_type: str = "max_negative",
) -> tuple[Tensor, Tensor]:
    """The unmatched predictions of each image that have the highest loss."""
    checks.one_of("mining_type", mining_type, "max_negative")
    if neg_pos_ratio <= 0 or neg_dist_threshold <= 0:
        raise ArgumentError("neg_pos_ratio and neg_dist_threshold must be positive")
    checks.rank("ClsLoss", class_loss, 2, 2, "[batch, predictions]")
    for name, x in (("MatchIndices", matches), ("MatchDist", similarity)):
        checks.shape(name, x, class_loss._shape, "like ClsLoss")
    found = []
    for loss, own, near in zip(
        *(x._host() for x in (class_loss, matches, similarity)), strict=True
    ):
        free = np.flatnonzero((own == -1) & (near < np.float32(neg_dist_threshold)))
        most = int(np.float32((own != -1).sum()) * np.float32(neg_pos_ratio))
        found.append(np.sort(free[best(loss[free], most)])[:, None])
    return joined(matches, found, np.int32), P.detach(matches)
