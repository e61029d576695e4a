"""The self-check of the walks along sequences. See selfcheck.py.

Their plain forms are the operators' formulas, so a trial that allows no variant has nothing to run.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.cuda.checks.selfcheck import Outcome, sample, variant
from gpugraph.backends.layout import DType
from gpugraph.backends.trellis import FLOAT32, FLOAT64, INT64

Values = NDArray[Any]


def _square(moves: Values, banded: bool) -> Values:
    """The moves between states, from rows to columns."""
    if not banded:
        return moves[2:]
    columns = np.arange(moves.shape[1])
    back = columns - columns[:, None]
    inside = (back >= 0) & (back < len(moves) - 2)
    return np.where(inside, moves[2 + back * inside, columns], -np.inf)


def expected_sums(scores: Values, moves: Values, banded: bool) -> tuple[float, Values, Values]:
    """For one sequence: its total, and the gradients of its scores and of dense moves."""
    scores, moves = scores.astype(FLOAT64), moves.astype(FLOAT64)
    between, log_sum = _square(moves, banded), np.logaddexp.reduce
    ahead, behind = [moves[0] + scores[0]], [moves[1]]
    for early, late in zip(scores[1:], scores[:0:-1], strict=True):
        ahead.append(log_sum(ahead[-1][:, None] + between, 0) + early)
        behind.append(log_sum(between + late + behind[-1], 1))
    alphas, betas = np.array(ahead), np.array(behind[::-1])
    total = log_sum(alphas[-1] + moves[1])
    chances = np.exp(alphas + betas - total)
    counts = np.exp(alphas[:-1, :, None] + between + (scores + betas)[1:, None] - total).sum(0)
    return total, chances, np.vstack([chances[0], chances[-1], counts])


def expected_path(scores: Values, moves: Values) -> list[int]:
    bests = [moves[0] + scores[0]]
    for row in scores[1:]:
        bests.append((bests[-1][:, None] + moves[2:]).max(0) + row)
    path = [int((bests.pop() + moves[1]).argmax())]
    for best in reversed(bests):
        path.append(int((best + moves[2:, path[-1]]).argmax()))
    return path[::-1]


def expected_distance(guess: Values, truth: Values) -> int:
    row = places = np.arange(len(truth) + 1)
    for token in guess:
        row = np.minimum(row + 1, np.append(row[0] + 1, row[:-1] + (truth != token)))
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])


_KERNELS = "path_sums", "banded path_sums", "best_path"


@variant("trellis", list(itertools.product(_KERNELS, [FLOAT32])))
def paths(gpu: Any, kernel: str, dtype: DType) -> list[Outcome]:
    banded = kernel == "banded path_sums"
    steps, states = 5, 131 if banded else 37
    scores = sample((2, steps, states), dtype)
    moves = sample((2, 5, states) if banded else (states + 2, states), dtype, 1)
    if not gpu.offers(kernel, scores, 2):
        return []
    given = [gpu.from_host(x) for x in (scores, moves, np.full((2, 1), steps, INT64))]
    if kernel == "best_path":
        return [Outcome(gpu.best_path(*given), np.array([expected_path(x, moves) for x in scores]))]
    totals, alphas = gpu.path_sums(*given)
    gradients = gpu.path_sums_grad(*given, alphas, gpu.from_host(np.ones((2, 1))))
    each = [expected_sums(x, moves[i] if banded else moves, banded) for i, x in enumerate(scores)]
    total, *others = map(np.array, zip(*each, strict=True))
    return [Outcome(totals, total[:, None], 1e-6), *map(Outcome, gradients, others)]


@variant("edit distance", [()])
def edits(gpu: Any) -> list[Outcome]:
    hyps, refs = (sample((2, n), INT64, n) for n in (35, 41))
    if not gpu.offers("edit_distance", hyps, 1):
        return []
    lengths = (np.full((2, 1), x.shape[1], INT64) for x in (hyps, refs))
    found = gpu.edit_distance(*map(gpu.from_host, (hyps, refs, *lengths)))
    return [Outcome(found, np.array([*map(expected_distance, hyps, refs)])[:, None], 0)]


@variant("running total", [(FLOAT32,)])
def running(gpu: Any, dtype: DType) -> list[Outcome]:
    x = sample((2, 75, 3), dtype)
    if not gpu.offers("running", x, 1):
        return []
    return [Outcome(gpu.running(gpu.from_host(x), "sum", 1), x.cumsum(1, FLOAT64))]
