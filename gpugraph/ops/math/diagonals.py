"""Operators on the diagonals and triangles of matrices.

In a matrix flattened to one axis, a diagonal is a slice whose step is the width plus one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64, numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator


def _positions(rows: int, columns: int, offset: int) -> Any:
    count = P.least(rows + min(offset, 0), columns - max(offset, 0))
    start = offset if offset >= 0 else -offset * columns
    return P.span(start, count, columns + 1) if count > 0 else range(0)


def _embedded(x: Tensor, rows: int, columns: int, offset: int) -> Tensor:
    """Matrices of zeros, with the last axis of `x` on a diagonal."""
    flat = (*x._shape[:-1], rows * columns)
    index = P.along(flat, len(flat) - 1, _positions(rows, columns, offset))
    return P.reshape(P.unslice(x, flat, index), (*flat[:-1], rows, columns))


def _matrix_last(rank: int, dim1: int, dim2: int) -> tuple[int, ...]:
    pair = checks.axes([dim1, dim2], rank)
    return (*(axis for axis in range(rank) if axis not in pair), *pair)


@operator("eye", "")
def eye(*, num_rows: int, num_columns: int = -1, dtype: int = 5) -> Tensor:
    size = [num_rows, num_rows if num_columns == -1 else num_columns]
    rows, columns = checks.sizes("the size", size)
    ones = P.full(current_place("eye"), (P.least(rows, columns),), 1, numpy_dtype(dtype))
    return _embedded(ones, rows, columns, 0)


@operator("diag", "Diagonal", shares_lod="")
def diag(x: Tensor) -> Tensor:
    checks.rank("Diagonal", x, 1, 1, "a vector")
    return _embedded(P.detach(x), x._shape[0], x._shape[0], 0)


@operator("diag_embed", "Input", shares_lod="")
def diag_embed(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    checks.rank("Input", x, 1, None, "at least one axis")
    size, order = x._shape[-1] + abs(offset), _matrix_last(len(x._shape) + 1, dim1, dim2)
    matrices = _embedded(P.detach(x), size, size, offset)
    return P.transpose(matrices, tuple(map(order.index, range(len(order)))))


@operator("trace", "Input", paddle_scalar=True, shares_lod="")
def trace(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    checks.numbers("Input", x)
    checks.rank("Input", x, 2, None, "at least two axes")
    # As in Paddle 1.8, the earlier axis holds the rows, whichever is named first.
    pair = sorted(checks.axes([dim1, dim2], len(x._shape)))
    matrices = P.transpose(x, _matrix_last(len(x._shape), *pair))
    *batch, rows, columns = matrices._shape
    flat = P.reshape(matrices, (*batch, rows * columns))
    diagonal = P.slice(flat, P.along(flat._shape, len(batch), _positions(rows, columns, offset)))
    return P.reshape(P.reduce(diagonal, "sum", (len(batch),)), tuple(batch) or (1,))


@operator("tril_triu")
def tril_triu(x: Tensor, *, diagonal: int = 0, lower: bool) -> Tensor:
    checks.rank("X", x, 2, None, "at least two axes")
    rows, columns = x._shape[-2:]
    limits = P.table(x._place, (rows, 1), INT64, lambda: np.arange(rows) + diagonal)
    side = P.less_equal if lower else P.greater_equal
    return P.where(side(P.positions(x._place, columns, INT64), limits), x, 0)
