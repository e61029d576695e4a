"""Merges each run of overlapping neighbours into their mean, as locality-aware suppression does.

A box joins the run before it if it overlaps that run's mean so far, so each decision rests on the
earlier ones. All of them are guessed, and then checked at once. The first wrong guess of each
stretch is put right in every round, until the guesses confirm themselves.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.ops.detection.overlaps import Floats, overlaps, with_room

#: How many boxes are guessed at once, which bounds the work of a round.
_WINDOW = 2048


def _means(boxes: Floats, scores: Floats, joins: NDArray[Any]) -> tuple[Floats, Floats]:
    """The mean and the total score of each box's run, up to that box."""
    own = np.arange(len(boxes))
    heads = np.maximum.accumulate(np.where(joins, 0, own))
    sums = np.concatenate([boxes * scores[:, None], scores[:, None]], 1)
    # Differences of running sums would lose small scores, and spread a NaN.
    later, reach = np.flatnonzero(joins), 1
    while len(later):
        sums[later] += sums.take(later - reach, 0)
        reach *= 2
        later = later[later - heads[later] >= reach]
    means, totals = boxes.take(heads, 0), sums[:, -1]
    mixed = np.flatnonzero(joins & (totals != 0))
    means[mixed] = sums[mixed, :-1] / totals[mixed, None]
    return means, totals


def _runs(
    boxes: Floats, scores: Floats, threshold: float, normalized: bool
) -> tuple[NDArray[Any], Floats, Floats]:
    """Whether each box joins the run before it, and `_means` of that."""
    joins, means, totals = np.zeros(len(boxes), bool), boxes, scores
    stale = np.arange(len(boxes) - 1)
    while len(stale):
        found = overlaps(boxes.take(stale + 1, 0), means.take(stale, 0), normalized) > threshold
        if (found == joins[stale + 1]).all():
            break
        joins[stale + 1], earlier = found, means
        means, totals = _means(boxes, scores, joins)
        stale = np.flatnonzero((means[:-1] != earlier[:-1]).any(1))
    return joins, means, totals


def merge_neighbours(boxes: Floats, scores: Floats, threshold: float, normalized: bool) -> None:
    """The first of each run takes its mean and its total score, and the others minus infinity."""
    head = 0
    for start in range(1, len(boxes), _WINDOW):
        # The run that is still open comes first, as one box.
        rows = np.arange(start - 1, min(start + _WINDOW, len(boxes)))
        rows[0] = head
        with np.errstate(all="ignore"):
            joins, means, totals = _runs(
                with_room(boxes[rows]),
                with_room(scores[rows]),
                float(np.float32(threshold)),
                normalized,
            )
        heads, lasts = rows[~joins], np.flatnonzero(np.append(~joins[1:], True))
        scores[rows] = -np.inf
        boxes[heads], scores[heads], head = means[lasts], totals[lasts], heads[-1]
