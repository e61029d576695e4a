"""Optional kernels that walk along sequences in one call. Ask `Backend.offers` before using one.

A path takes one state at each step of its sequence, and its score is the sum of the `scores`
[batch, steps, states] and the `moves` that it meets. Both are float32, or both float64. Row 0 of
the moves scores the first state, and row 1 the last. The other rows lead from a source to each
state, in one of two ways:

    dense   [2 + states, states]        row 2 + k leads from state k
    banded  [batch, 2 + band, states]   row 2 + k leads from the state k places before

Lengths are int64 [batch, 1]. Nothing is read beyond them, and results are zero there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.layout import DType, Shape

FLOAT32, FLOAT64, INT64 = map(np.dtype, (np.float32, np.float64, np.int64))
#: The names to ask `offers` for.
KERNELS = frozenset({"path_sums", "banded path_sums", "best_path", "edit_distance"})
Results = list[tuple[Shape, DType]]


def sums_results(scores: Array, *_: Any) -> Results:
    return [((scores.shape[0], 1), FLOAT64), (scores.shape, FLOAT64)]


def grad_results(scores: Array, moves: Array, *_: Any) -> Results:
    of_moves = [((scores.shape[0], *moves.shape), moves.dtype)] if len(moves.shape) == 2 else []
    return [(scores.shape, scores.dtype), *of_moves]


def suits(kernel: str, x: Array, most_dense: int) -> bool:
    """What `offers` may say for scores, or for the hypotheses of `edit_distance`.

    With more than `most_dense` states, a matrix product for each step is faster than `path_sums`.
    """
    if kernel == "edit_distance":
        return True
    return x.dtype in (FLOAT32, FLOAT64) and (kernel != "path_sums" or x.shape[2] <= most_dense)


class Trellises(ABC):
    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def _walk(self, kernel: str, given: list[Array], results: list[Array]) -> None:
        """Run one of these kernels. The results are in C order."""

    def _walked(self, kernel: str, given: list[Array], results: Results, out: Any) -> list[Array]:
        arrays = [self.empty(*x) for x in results] if out is None else list(out)
        self._walk(kernel, given, arrays)
        return arrays

    def path_sums(
        self, scores: Array, moves: Array, lengths: Array, *, out: Any = None
    ) -> list[Array]:
        """In float64, `log(sum(exp(score)))` over each sequence's paths, and then the alphas: the
        same over the paths up to each step and state."""
        return self._walked("path_sums", [scores, moves, lengths], sums_results(scores), out)

    def path_sums_grad(
        self,
        scores: Array,
        moves: Array,
        lengths: Array,
        alphas: Array,
        dy: Array,
        *,
        out: Any = None,
    ) -> list[Array]:
        """The gradient of the scores, and for dense moves each sequence's share of theirs."""
        given = [scores, moves, lengths, alphas, dy]
        return self._walked("path_sums_grad", given, grad_results(scores, moves), out)

    def best_path(self, scores: Array, moves: Array, lengths: Array, *, out: Any = None) -> Array:
        """The int64 states [batch, steps], for dense moves. From the end back, each is the first
        of the best, and NaN beats every number."""
        given, results = [scores, moves, lengths], [(scores.shape[:2], INT64)]
        return self._walked("best_path", given, results, None if out is None else [out])[0]

    def edit_distance(
        self, hyps: Array, refs: Array, hyps_lengths: Array, refs_lengths: Array, *, out: Any = None
    ) -> Array:
        """Levenshtein's, as float32 [batch, 1], between the rows of two int64 matrices."""
        given, results = [hyps, refs, hyps_lengths, refs_lengths], [(hyps_lengths.shape, FLOAT32)]
        return self._walked("edit_distance", given, results, None if out is None else [out])[0]
