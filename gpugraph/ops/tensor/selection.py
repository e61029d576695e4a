"""Operators that read or write the elements which other tensors name, or that find them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32, INT64, numpy_dtype
from gpugraph.core.places import CUDAPlace
from gpugraph.core.tensor import Tensor
from gpugraph.errors import DTypeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.fast_kernels import offered
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.sequence.lod import in_range, rows_among
from gpugraph.ops.tensor.indexing import addressed, check_positions, without_repeats
from gpugraph.primitives import table_rows
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import take


@operator("index_select", "X Index")
def index_select(x: Tensor, index: Tensor, *, dim: int = 0) -> Tensor:
    check_positions("Index", index)
    return take(x, checks.axis(dim, len(x._shape)), index, "index_select: Index")


@operator("index_sample", "X Index", shares_lod="Index X")
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    checks.rank("X", x, 2, 2, "a matrix")
    checks.indices("Index", index)
    checks.rank("Index", index, 2, 2, "a matrix")
    checks.shape("Index", index, (x._shape[0], index._shape[1]), "for the rows of X")
    return pick(x, index, "index_sample: Index")


@operator("multiplex", "X* Ids", shares_lod="")
def multiplex(xs: Sequence[Tensor], ids: Tensor) -> Tensor:
    shape = xs[0]._shape
    checks.rank("X[0]", xs[0], 1, None, "at least one axis")
    for i, x in enumerate(xs):
        checks.same_dtype(f"X[{i}]", x, "X[0]", xs[0])
        checks.shape(f"X[{i}]", x, shape, "like X[0]")
    checks.indices("Ids", ids)
    checks.shape("Ids", ids, (shape[0], 1), "for one choice per row")
    count, what = shape[0], "multiplex: Ids"
    if not offered("gather_joined", xs[0], 0):
        # Joined side by side, they need no kernels that number the rows.
        choices = P.concat([P.reshape(x, (count, 1, math.prod(shape[1:]))) for x in xs], 1)
        return P.reshape(P.gather(choices, ids, what), shape)
    chosen = in_range(P.cast(P.reshape(ids, (count,)), INT64), len(xs), what)
    return rows_among(xs, P.multiply_add(chosen, count, P.positions(ids._place, count, INT64)))


def _as_rows(x: Tensor, updates: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Updates to some `rows` of `x`, and those rows, in the shapes of `P.scatter_add`."""
    checks.same_dtype("Updates", updates, "X", x)
    checks.shape("Updates", updates, (*rows._shape, *x._shape[1:]), "for one part of X per index")
    count = math.prod(rows._shape)
    return P.reshape(updates, (1, count, math.prod(x._shape[1:]))), P.reshape(rows, (1, count))


@operator("scatter", "X Ids Updates", shares_lod="")
def scatter(x: Tensor, ids: Tensor, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    """The named rows are replaced: by their last update, or by the sum of all.

    As in Paddle, the rows and updates that are overwritten get their row's gradient too.
    """
    checks.rank("X", x, 1, None, "at least one axis")
    check_positions("Ids", ids)
    parts, rows = _as_rows(x, updates, P.reshape(ids, ids._shape[:1]))
    (length, *_), count, what = x._shape, ids._shape[0], "scatter: Ids"
    if not count:
        return P.identity(x)
    old, fixed = P.reshape(x, (1, length, parts._shape[2])), P.detach(parts)
    if overwrite:
        at = without_repeats(P.reshape(rows, (count,)), length, what)
        table, new = (P.reshape(P.detach(y), y._shape[1:]) for y in (old, fixed))
        out = P.reshape(table_rows.put(table, at, new), old._shape)
    else:
        checks.numbers("X", x)
        hits = P.scatter_add(P.full(x._place, (1, count, 1), 1, INT32), rows, length, what)
        out = P.where(P.greater(hits, 0), P.scatter_add(fixed, rows, length, what), P.detach(old))
    rules = [(old, lambda g: g), (parts, lambda g: P.gather(g, rows, what))]
    return P.reshape(P.with_gradients(out, rules), x._shape)


@operator("scatter_nd_add", "X Index Updates", paddle_dtypes="floats")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    checks.numbers("X", x)
    if x._place._infers_shapes and P.is_free(*index._shape[-1:]):
        return P.blank(x, x._shape)
    table, rows, what = addressed("scatter_nd_add", x, index)
    if not rows._shape and updates._shape == (1, *table._shape[1:]):
        rows = P.reshape(rows, (1,))  # a single element has shape [1]
    added = P.scatter_add(*_as_rows(table, updates, rows), table._shape[0], what)
    return P.add(x, P.reshape(added, x._shape))


def true_positions(mask: Tensor, count: int | None = None) -> Tensor:
    """Where the flattened `mask` is true. A GPU is asked only for their `count`, unless given."""
    if not isinstance(mask._place, CUDAPlace):
        return P.constant(mask._place, np.flatnonzero(mask._host()).astype(INT64))
    flat = P.reshape(mask, (math.prod(mask._shape),))
    if count is None:
        count = P.reduce(P.cast(flat, INT64), "sum", (0,))._host().item()
    return P.slice(P.argsort(flat, True), (range(count),))


def _where_index_result(condition: Tensor) -> Spec:
    shape: Any = None, len(condition._shape)
    return Spec(shape, INT64)


@operator("where_index", "Condition", result=_where_index_result, counts=True, shares_lod="")
def where_index(condition: Tensor) -> Tensor:
    if not isinstance(condition._place, CUDAPlace):
        # NumPy finds true booleans in a flat array several times as fast as anything else.
        at = np.flatnonzero(condition._host().astype(bool, copy=False))
        if not condition._shape:
            return P.constant(condition._place, np.empty((len(at), 0), INT64))
        return P.constant(condition._place, np.stack(np.unravel_index(at, condition._shape), 1))
    found, shape = true_positions(P.cast(condition, np.dtype(np.bool_))), condition._shape
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides, sizes = (P.constant(found._place, np.array(x, INT64)) for x in (steps, shape))
    return P.remainder(P.divide(P.reshape(found, (*found._shape, 1)), strides), sizes)


def _distinct_result(x: Tensor, *, dtype: int) -> list[Spec]:
    checks.rank("X", x, 1, 1, "a vector")
    if (kind := numpy_dtype(dtype)) not in (INT32, INT64):
        raise DTypeError(f"dtype is {kind}, expected int32 or int64")
    some: Any = (None,)
    return [Spec(some, x._dtype), Spec(x._shape, kind), Spec(some, kind)]


def _distinct(x: Tensor, dtype: int) -> list[NDArray[Any]]:
    """The values in order of appearance, each element's place among them, and their counts."""
    kind, values = _distinct_result(x, dtype=dtype)[1].dtype, x._host()
    size = len(values)
    if size and values.dtype.kind == "i" and int(values.max()) - int(values.min()) < 4 * size:
        labels = np.subtract(values, values.min(), dtype=np.intp)  # which need no sorting
    else:  # asked for the first positions, `unique` would take a much slower sort
        labels = np.unique(values, return_inverse=True, equal_nan=False)[1]
    counts = np.bincount(labels)
    firsts, places = np.full(len(counts), size), np.empty(len(counts), kind)
    np.minimum.at(firsts, labels, np.arange(size))
    firsts = np.sort(firsts[counts > 0])
    places[labels[firsts]] = np.arange(len(firsts))
    return [values[firsts], places.take(labels), counts[labels[firsts]].astype(kind)]


@operator(
    "unique",
    outputs="Out Index",
    on_host=True,
    gradient_slots="",
    result=lambda x, dtype: _distinct_result(x, dtype=dtype)[:2],
    shares_lod="",
    saved_for=1,
)
def unique(x: Tensor, *, dtype: int) -> tuple[Tensor, ...]:
    return tuple(P.constant(x._place, array) for array in _distinct(x, dtype)[:2])


@operator(
    "unique_with_counts",
    outputs="Out Index Count",
    on_host=True,
    gradient_slots="",
    result=_distinct_result,
    shares_lod="",
    saved_for=1,
)
def unique_with_counts(x: Tensor, *, dtype: int) -> tuple[Tensor, ...]:
    return tuple(P.constant(x._place, array) for array in _distinct(x, dtype))
