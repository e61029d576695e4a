"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.math.binary import align


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x._shape == shape else P.reshape(x, shape)


def _mismatch(x: Tensor, y: Tensor, columns: int, rows: int) -> ShapeError:
    return ShapeError(
        f"X of shape {list(x._shape)} has {columns} columns, expected {rows} to match the rows "
        f"of Y, of shape {list(y._shape)}; reshape X or change the layer's input size"
    )


@operator("matmul", "X Y", precision="low", paddle_scalar=True)
def matmul(
    x: Tensor,
    y: Tensor,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    checks.same_dtype("X", x, "Y", y)
    checks.floats("X", x)
    checks.rank("X", x, 1, None, "at least one axis")
    checks.rank("Y", y, 1, None, "at least one axis")
    x_vector, y_vector = len(x._shape) == 1, len(y._shape) == 1
    a = P.reshape(x, (1, *x._shape)) if x_vector else x
    b = P.reshape(y, (*y._shape, 1)) if y_vector else y
    a, b = (P.flip(a) if transpose_X else a), (P.flip(b) if transpose_Y else b)
    (*batch, m, k), (*b_batch, rows, n) = a._shape, b._shape
    if k != rows:
        raise _mismatch(x, y, k, rows)
    if b_batch:
        try:
            batch = list(np.broadcast_shapes(tuple(batch), tuple(b_batch)))
        except ValueError:
            raise ShapeError(
                f"Y has batch axes {b_batch}, expected {batch} like X, or none"
            ) from None
        except TypeError:
            if not x._place._infers_shapes:
                raise
            # Free lengths broadcast as they do in a sum.
            stacks = P.blank(a, (*batch, 1, 1)), P.blank(b, (*b_batch, 1, 1))
            batch = list(P.add(*align(*stacks, -1))._shape[:-2])
        a = _shaped(P.broadcast_to(a, (*batch, m, k)), (math.prod(batch), m, k))
        b = _shaped(P.broadcast_to(b, (*batch, k, n)), (math.prod(batch), k, n))
    else:
        a = _shaped(a, (math.prod(batch) * m, k))
    product = P.matmul(a, b)
    if alpha != 1:
        product = P.multiply(product, alpha)
    height = [] if x_vector and m == 1 else [m]
    width = [] if y_vector and n == 1 else [n]
    return _shaped(product, (*batch, *height, *width) or (1,))


@operator("mul", "X Y", precision="low")
def mul(x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    """Flatten both inputs to matrices at the given axes, and multiply."""
    checks.same_dtype("X", x, "Y", y)
    checks.floats("X", x)
    for name, tensor, axis in (("X", x, x_num_col_dims), ("Y", y, y_num_col_dims)):
        if not 0 < axis < len(tensor._shape):
            raise ShapeError(f"{name} of shape {list(tensor._shape)} cannot split at axis {axis}")
    outer, columns = x._shape[:x_num_col_dims], math.prod(x._shape[x_num_col_dims:])
    rows, inner = math.prod(y._shape[:y_num_col_dims]), y._shape[y_num_col_dims:]
    if columns != rows:
        raise _mismatch(x, y, columns, rows)
    product = P.matmul(_shaped(x, (math.prod(outer), rows)), _shaped(y, (rows, math.prod(inner))))
    return _shaped(product, outer + inner)
