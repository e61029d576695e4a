"""Makes and adds the gradients of sparse tables. core/row_gradient.py says how they are held."""

from __future__ import annotations

import math

from gpugraph import primitives as P
from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import INT64
from gpugraph.core.modes import state
from gpugraph.core.row_gradient import RowGradient, has_rows
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.primitives.declare import SHAPE_RULES, Spec

SHAPE_RULES.update(
    merge_rows=lambda ids, rows, length: [Spec(ids.shape, INT64), Spec(rows.shape, rows.dtype)],
    put_rows=lambda table, ids, rows: Spec(table.shape, table.dtype),
)


def take(table: Tensor, ids: Tensor, what: str) -> Tensor:
    """`table[ids]`, off the tape. Its view of the table is gone at once, so it copies none."""
    backend, (length, width) = table._place._backend, table._shape
    index = backend.reshape(ids._data, (1, math.prod(ids._shape)))
    found = backend.gather(backend.reshape(table._data, (1, length, width)), index, what)
    return wrap(backend.reshape(found, (*ids._shape, width)), table._place)


def put(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """`table` with `rows` at the `ids`, which are distinct or outside it. Off the tape."""
    return wrap(table._place._backend.put_rows(table._data, ids._data, rows._data), table._place)


def lookup_gradient(g: Tensor, ids: Tensor, shape: Shape, padding: int, what: str) -> Tensor:
    """For a table of `shape`, from that of its rows at the flat `ids`. `padding` gets no row."""
    (count,), (length, width) = ids._shape, shape
    if state.recording:  # it will be differentiated in turn
        rows, index = P.reshape(g, (1, count, width)), P.reshape(ids, (1, count))
        return P.reshape(P.scatter_add(rows, index, length, what), shape)
    ids = P.cast(ids, INT64)
    if padding != -1:
        ids = P.where(P.equal(ids, padding), -1, ids)
    return RowGradient(shape, [(ids, P.reshape(g, (count, width)))])


def add(x: Tensor, y: Tensor) -> Tensor:
    """The sum of two gradients, which has rows if both have."""
    if type(x) is RowGradient and x.parts and has_rows(y):
        return RowGradient(x._shape, [*x.parts, *y.parts])
    return P.add(x, y)


def compacted(grad: Tensor) -> Tensor:
    """The same, with no more rows than its table, so that a long accumulation stops growing."""
    if not has_rows(grad) or grad.count <= (length := grad._shape[0]):
        return grad
    place, (ids, _) = grad._place, grad.merged()
    unused, column = P.full(place, (length, 1), -1, INT64), P.reshape(ids, (*ids._shape, 1))
    used = put(unused, ids, column)
    return _whole(P.reshape(used, (length,)), grad)


def nonzero_rows(grad: Tensor) -> RowGradient:
    """A table's dense gradient, as those of its rows that are not all zeros."""
    length, width = grad._shape
    ids = P.positions(grad._place, length, INT64)
    if width:
        sizes = P.reshape(P.reduce(P.abs(grad), "max", (1,)), (length,))
        ids = P.where(P.equal(sizes, 0), -1, ids)
    return _whole(ids, grad)


def _whole(ids: Tensor, dense: Tensor) -> RowGradient:
    grad = RowGradient(dense._shape, [(ids, rows := P.detach(dense))], True)
    grad._dense = rows
    return grad
