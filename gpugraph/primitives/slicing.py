"""Parts of a tensor along one axis, and stacks of them, for the formulas of all families."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor


def part(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return P.slice(x, P.along(x._shape, axis, P.span(start, stop - start)))


def row(x: Tensor, index: int) -> Tensor:
    return P.reshape(part(x, 0, index, index + 1), x._shape[1:])


def rows(x: Tensor) -> list[Tensor]:
    return [P.reshape(piece, x._shape[1:]) for piece in P.split(x, 0, [1] * x._shape[0])]


def stack_rows(xs: Sequence[Tensor]) -> Tensor:
    return P.concat([P.reshape(x, (1, *x._shape)) for x in xs], 0)


def take(x: Tensor, axis: int, index: Tensor | NDArray[Any], what: str = "a position") -> Tensor:
    """The slices on `axis` at a vector of positions. `what` names those in an error."""
    if not isinstance(index, Tensor):
        index = P.constant(x._place, index.astype(np.int64))
    before, after, count = x._shape[:axis], x._shape[axis + 1 :], index._shape[0]
    table = P.reshape(x, (math.prod(before), x._shape[axis], math.prod(after)))
    positions = P.broadcast_to(P.reshape(index, (1, count)), (table._shape[0], count))
    return P.reshape(P.gather(table, positions, what), (*before, count, *after))
