"""Primitives that make, view, move, reduce and order elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Reduction
from gpugraph.backends.formula import Scalar
from gpugraph.backends.layout import DType, FreeLength, Index, Order, Shape
from gpugraph.backends.precision import HALVES
from gpugraph.core.dtypes import FLOAT32, INT64
from gpugraph.core.modes import state
from gpugraph.core.places import Place
from gpugraph.core.tape import Edge, Junction, Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.primitives import arithmetic
from gpugraph.primitives.calls import Rule
from gpugraph.primitives.declare import SHAPE_RULES, Operand, Spec, primitive
from gpugraph.primitives.lengths import count_of, greatest, span, table, whole


def full(place: Place, shape: Shape, value: Scalar, dtype: DType) -> Tensor:
    return wrap(place._backend.full(shape, value, dtype), place)


def constant(place: Place, values: NDArray[Any]) -> Tensor:
    return wrap(place._backend.from_host(values), place)


def positions(place: Place, count: int, dtype: DType) -> Tensor:
    """0, 1, ... up to, but without, `count`."""
    if isinstance(count, FreeLength):
        symbolic: Any = place._backend
        return wrap(symbolic.positions(count, dtype), place)
    return table(place, (count,), dtype, lambda: np.arange(count, dtype=dtype))


def uniform(place: Place, shape: Shape, seed: int | None) -> Tensor:
    """Float32 in [0, 1): the next draw of the process's stream, or the only one of `seed`."""
    return wrap(place._draw(shape, seed), place)


def detach(x: Tensor) -> Tensor:
    return wrap(x._value_on(x._place), x._place)


def _on_tape(out: Tensor, edges: list[Edge]) -> Tensor:
    if edges and state.recording:
        out._node = Node(out._shape, edges)
    return out


def identity(x: Tensor) -> Tensor:
    """A new tensor with the same values, through which gradients flow."""
    return _on_tape(detach(x), [(x._node, lambda g: g, ())] if x._node else [])


def with_gradients(value: Tensor, rules: Sequence[tuple[Tensor, Rule]]) -> Tensor:
    """`value` in a new tensor, from which `rule(gradient)` flows to each rule's tensor."""
    return _on_tape(detach(value), [(x._node, rule, ()) for x, rule in rules if x._node])


def _inverse(axes: Order) -> Order:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


@primitive(view=True, x=lambda g, x_shape: reshape(g, x_shape))
def reshape(x: Operand, shape: Shape) -> Spec:
    return Spec(shape, x.dtype)


@primitive(view=True, x=lambda g, axes: transpose(g, _inverse(axes)))
def transpose(x: Operand, axes: Order) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)


# The walk sums a broadcast gradient back to its input's shape.
@primitive(view=True, x=lambda g: g)
def broadcast_to(x: Operand, shape: Shape) -> Spec:
    return Spec(shape, x.dtype)


@primitive(view=True)
def frames(x: Operand, size: int) -> Spec:
    """Every run of `size` neighbours in a vector, as a row. It has no gradient."""
    return Spec((greatest(x.shape[0] - size + 1, 0), size), x.dtype)


def slice_gradient(g: Tensor, x_shape: Shape, index: Index) -> Tensor:
    return unslice(g, x_shape, index)


@primitive(view=True, x=slice_gradient)
def slice(x: Operand, index: Index) -> Spec:
    return Spec(tuple(map(count_of, index)), x.dtype)


@primitive(x=lambda g, index: slice(g, index))
def unslice(x: Operand, shape: Shape, index: Index) -> Spec:
    return Spec(shape, x.dtype)


def along(shape: Shape, axis: int, positions: range) -> Index:
    """The index that takes `positions` on one axis and the whole of the others."""
    return tuple([positions if i == axis else whole(n) for i, n in enumerate(shape)])


def _concat_shape(parts: Sequence[Operand], axis: int) -> Spec:
    shape = parts[0].shape
    length = sum(part.shape[axis] for part in parts)
    return Spec((*shape[:axis], length, *shape[axis + 1 :]), parts[0].dtype)


SHAPE_RULES["concat"] = _concat_shape


def _edges_to(parts: Sequence[Tensor], axis: int, shape: Shape) -> list[Edge]:
    """From their concatenation, which has this shape."""
    edges: list[Edge] = []
    start = 0
    for part in parts:
        length = part._shape[axis]
        if part._node is not None:
            edges.append((part._node, slice, [along(shape, axis, span(start, length))]))
        start += length
    return edges


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    place = parts[0]._place
    out = wrap(place._backend.concat([part._data for part in parts], axis), place)
    return _on_tape(out, _edges_to(parts, axis, out._shape))


def split(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    """Consecutive slices. Their gradients are joined at once, and not each padded to `x`'s size."""
    values, shape, pieces, start = detach(x), x._shape, [], 0
    for length in lengths:
        pieces.append(slice(values, along(shape, axis, span(start, length))))
        start += length
    if state.recording and x._node is not None and not x._node.stopped:
        junction = Junction(shape, [(x._node, _concat_gradients, (axis, tuple(lengths)))])
        for position, piece in enumerate(pieces):
            piece._node = Node(piece._shape, [(junction, None, (position,))])
    return pieces


def _concat_gradients(gradients: dict[int, Tensor], axis: int, lengths: Sequence[int]) -> Tensor:
    some, parts = next(iter(gradients.values())), []
    for reached, run in itertools.groupby(range(len(lengths)), gradients.__contains__):
        if reached:
            parts += [gradients[i] for i in run]
        else:
            shape = (*some._shape[:axis], sum(lengths[i] for i in run), *some._shape[axis + 1 :])
            parts.append(full(some._place, shape, 0, some._dtype))
    return concat(parts, axis)


@primitive(x=lambda g, x_shape, index, what: scatter_add(g, index, x_shape[1], what))
def gather(x: Operand, index: Operand, what: str) -> Spec:
    return Spec((x.shape[0], index.shape[1], x.shape[2]), x.dtype)


@primitive(updates=lambda g, index, what: gather(g, index, what))
def scatter_add(updates: Operand, index: Operand, length: int, what: str) -> Spec:
    return Spec((updates.shape[0], length, updates.shape[2]), updates.dtype)


def _reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def _total_gradient(g: Tensor, x_shape: Shape, how: Reduction, axes: Shape) -> Tensor:
    if how == "mean":
        count = math.prod([x_shape[axis] for axis in axes])
        if (dtype := g._data.dtype) in HALVES:  # which cannot hold the count
            g = arithmetic.cast(arithmetic.divide(arithmetic.cast(g, FLOAT32), count), dtype)
        else:
            g = arithmetic.divide(g, count)
    return broadcast_to(g, x_shape)


def _extreme_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    # As in Paddle, every element that ties gets the whole gradient.
    return arithmetic.where(arithmetic.equal(x, out), g, 0)


def _product_gradient(g: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """The product of the other elements, found without dividing by zero."""
    is_zero = arithmetic.equal(x, 0)
    safe = arithmetic.where(is_zero, 1, x)
    zero = arithmetic.cast(is_zero, x._dtype)
    alone = arithmetic.equal(reduce(zero, "sum", axes), zero)
    others = arithmetic.divide(reduce(safe, "prod", axes), safe)
    return arithmetic.where(alone, arithmetic.multiply(g, others), 0)


def _reduction(rule: Any) -> Any:
    @primitive(x=rule)
    def reduce(x: Operand, how: Reduction, axes: Shape) -> Spec:
        return Spec(_reduced_shape(x.shape, axes), x.dtype)

    return reduce


# Each rule saves different values; a sum saves none.
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean"), _reduction(_total_gradient)),
    **dict.fromkeys(("max", "min"), _reduction(_extreme_gradient)),
    "prod": _reduction(_product_gradient),
}


def reduce(x: Tensor, how: Reduction, axes: Shape) -> Tensor:
    """Reduce the sorted `axes` to length 1."""
    out: Tensor = _REDUCTIONS[how](x, how, axes) if axes else identity(x)
    return out


@primitive()
def argmax(x: Operand, smallest: bool) -> Spec:
    return Spec((*x.shape[:-1], 1), INT64)


@primitive()
def region_argmax(pixels: Operand, windows: Operand, width: int) -> Spec:
    return Spec((windows.shape[0], pixels.shape[1]), INT64)


def _other_factor(
    g: Tensor, others: list[Tensor], spans: Tensor, wanted: int, operand: int, shape: Shape
) -> Tensor:
    """The product is linear in each factor, so `g` stands in for the result, and an operand is
    wanted in its turn."""
    factor = operand + (operand >= wanted)
    others.insert(wanted - (factor < wanted), g)
    a, b, c = others
    return region_product(a, b, c, spans, factor, shape)


@primitive(
    a=lambda g, a_shape, b, c, spans, wanted: _other_factor(g, [b, c], spans, wanted, 0, a_shape),
    b=lambda g, a, b_shape, c, spans, wanted: _other_factor(g, [a, c], spans, wanted, 1, b_shape),
    c=lambda g, a, b, c_shape, spans, wanted: _other_factor(g, [a, b], spans, wanted, 2, c_shape),
)
def region_product(
    a: Operand, b: Operand, c: Operand, spans: Operand, wanted: int, shape: Shape
) -> Spec:
    return Spec(shape, a.dtype)


@primitive()
def argsort(x: Operand, descending: bool) -> Spec:
    return Spec(x.shape, INT64)


# Optional kernels: ask `Backend.offers` before using one.


@primitive()
def largest(x: Operand, count: int) -> Spec:
    return Spec((*x.shape[:-1], count), INT64)


@primitive()
def running(x: Operand, how: Reduction, axis: int) -> Spec:
    return Spec(x.shape, x.dtype)


SHAPE_RULES["gather_joined"] = lambda tables, index, what: Spec(
    (index.shape[1], tables[0].shape[1]), tables[0].dtype
)


def _joined_gradient(g: Tensor, index: Tensor, shape: Shape, what: str) -> Tensor:
    return reshape(scatter_add(reshape(g, (1, *g._shape)), index, shape[0], what), shape)


def gather_joined(tables: Sequence[Tensor], index: Tensor, what: str) -> Tensor:
    """The rows at `index`, which is [1, n], of a concatenation of matrices that is never made."""
    place, shape = index._place, _concat_shape([x._data for x in tables], 0).shape
    backend: Any = place._backend
    out = wrap(backend.gather_joined([x._data for x in tables], index._data, what), place)
    if state.recording and (edges := _edges_to(tables, 0, shape)):
        _on_tape(out, [(Node(shape, edges), _joined_gradient, (detach(index), shape, what))])
    return out
