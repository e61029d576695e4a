"""Operators whose sizes come from tensors, or whose formulas count along an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, numpy_dtype
from gpugraph.formats.onnx.elementwise import apply, computable
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.primitives import LARGEST, Kernels, checked_index
from gpugraph.formats.onnx.rules import rule
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.symbolic import Extent, is_fixed, same
from gpugraph.ops import checks


def _with(shape: Sequence[Extent], axis: int, length: Extent | None) -> list[Extent | None]:
    return [*shape[:axis], length, *shape[axis + 1 :]]


@rule("fill_constant")
def _fill_constant(g: Graph, *, shape: Sequence[Extent], dtype: int, value: Any) -> OnnxValue:
    return Kernels(g).full(tuple(shape), value, numpy_dtype(dtype))


@rule("reshape2")
def _reshape(g: Graph, x: OnnxValue, *, shape: Sequence[Extent]) -> OnnxValue | None:
    """0 and -1 mean in ONNX what they mean in Paddle."""
    if is_fixed(*x.shape, *shape):
        return None
    target, lengths = list(shape), []
    for axis, n in enumerate(shape):
        if same([n], [0]) or (not is_fixed(n) and same([n], x.shape[axis : axis + 1])):
            target[axis], n = 0, x.shape[axis]
        elif not g.lengths.never_negative(n):
            n = None
        lengths.append(n)
    unknown = [axis for axis, n in enumerate(lengths) if n is None]
    known = math.prod(n for n in lengths if n is not None)
    if len(unknown) == 1 and not same([known], [0]):
        rest = math.prod(x.shape) // known
        if same([rest * known], [math.prod(x.shape)]):
            lengths[unknown[0]] = rest
    out = g("Reshape", x, target, shape=lengths)
    out.items = x.items
    return out


@rule("squeeze2")
def _squeeze(g: Graph, x: OnnxValue, *, axes: Sequence[int]) -> OnnxValue | None:
    return g("Squeeze", x, sorted({a % x.rank for a in axes})) if axes and not x.items else None


@rule("concat")
def _concat(g: Graph, xs: Sequence[OnnxValue], *, axis: int) -> OnnxValue:
    return Kernels(g).concat(list(xs), checks.axis(axis, xs[0].rank))


@rule("stack")
def _stack(g: Graph, xs: Sequence[OnnxValue], *, axis: int) -> OnnxValue:
    axis = checks.axis(axis, xs[0].rank + 1)
    return Kernels(g).concat(
        [g.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in xs], axis
    )


@rule("expand")
def _expand(g: Graph, x: OnnxValue, *, expand_times: Sequence[Extent]) -> OnnxValue:
    shape = [n * times for n, times in zip(x.shape, expand_times, strict=True)]
    return g.cast(g("Tile", g.cast(x, computable(x.dtype)), [*expand_times], shape=shape), x.dtype)


@rule("split")
def _split(
    g: Graph, x: OnnxValue, *, sections: Sequence[Extent], num: int, axis: int
) -> list[OnnxValue]:
    axis = checks.axis(axis, x.rank)
    total = x.shape[axis]
    lengths = [total // num] * num if num > 0 else list(sections)
    lengths = [total - sum(lengths) - 1 if n == -1 else n for n in lengths]
    shapes = [_with(x.shape, axis, n) for n in lengths]
    return g.nodes_of("Split", [x, g.ints(lengths)], shapes, axis=axis)


def _short_of_open(g: Graph, end: Extent) -> Extent:
    """ONNX Runtime reads the largest int32 or int64 as "all the way", even going backward."""
    most = 2**31 - 2
    return min(end, most) if is_fixed(end) else g.items(g("Min", g.ints([end]), most))[0]


@rule("slice", "strided_slice")
def _slice(
    g: Graph,
    x: OnnxValue,
    *,
    axes: Sequence[int],
    starts: Sequence[Extent],
    ends: Sequence[Extent],
    decrease_axis: Sequence[int],
    strides: Sequence[Extent] = (),
) -> OnnxValue | None:
    if is_fixed(*x.shape, *starts, *ends, *strides):
        return None
    dropped = checks.axes(decrease_axis, x.rank)
    steps = strides or [1] * len(axes)
    for axis, start, end, step in zip(checks.axes(axes, x.rank), starts, ends, steps, strict=True):
        n, count = x.shape[axis], None
        if axis in dropped:
            x = g("Gather", x, [start], axis=axis)
            continue
        if step < 0:
            end = -LARGEST if end == -1 else _short_of_open(g, end)
            # From before the first element ONNX takes that element, and Python nothing.
            if not is_fixed(start, n):
                g.require(start + n, "a backward slice starts before the axis")
            elif start < -n:
                start, end, step = 0, 0, 1
        if is_fixed(n, start, end, step):
            count = len(range(n)[start:end:step])
        x = g("Slice", x, [start], [end], [axis], [step], shape=_with(x.shape, axis, count))
    kept = [n for axis, n in enumerate(x.shape) if axis not in dropped]
    return g.reshape(x, kept or [1]) if dropped else x


@rule("flip", "reverse")
def _flip(g: Graph, x: OnnxValue, **attrs: Sequence[int]) -> OnnxValue:
    (axes,) = attrs.values()
    for axis in checks.axes(axes, x.rank):
        x = g("Slice", x, [-1], [-LARGEST], [axis], [-1], shape=x.shape)
    return x


@rule("roll")
def _roll(g: Graph, x: OnnxValue, *, shifts: Sequence[int], dims: Sequence[int]) -> OnnxValue:
    for shift, dim in zip(shifts, dims, strict=True):
        n = x.shape[dim]
        x = g("Gather", x, g("Mod", g("Sub", g.positions(n), shift), n), axis=dim)
    return x


@rule("crop", "crop_tensor")
def _crop(
    g: Graph,
    x: OnnxValue,
    y: OnnxValue | None = None,
    *,
    offsets: Sequence[Extent],
    shape: Sequence[Extent],
) -> OnnxValue:
    starts = list(offsets or [0] * x.rank)
    axes = list(zip(starts, y.shape if y else shape, x.shape, strict=True))
    lengths = [n - start if length == -1 else length for start, length, n in axes]
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    for spare in (*starts, *lengths, *(n - end for n, end in zip(x.shape, ends, strict=True))):
        g.require(spare, "the part does not lie inside X")
    return g("Slice", x, starts, ends, shape=lengths)


@rule("tril_triu")
def _triangle(g: Graph, x: OnnxValue, *, diagonal: int, lower: bool) -> OnnxValue:
    rows, columns = x.shape[-2:]
    limits = g("Add", g.reshape(g.positions(rows), [rows, 1]), diagonal)
    kept = g("LessOrEqual" if lower else "GreaterOrEqual", g.positions(columns), limits)
    return apply(g, "where", kept, x, 0)


@rule("cumsum")
def _cumsum(g: Graph, x: OnnxValue, *, axis: int, exclusive: bool, reverse: bool) -> OnnxValue:
    settings: dict[str, Any] = {"exclusive": int(exclusive), "reverse": int(reverse)}
    out = g("CumSum", g.cast(x, computable(x.dtype)), g.operand(axis, INT64), **settings)
    return g.cast(out, x.dtype)


@rule("top_k")
def _top_k(g: Graph, x: OnnxValue, *, k: Extent) -> tuple[OnnxValue, OnnxValue]:
    inputs = [g.cast(x, computable(x.dtype)), g.ints([k])]
    values, indices = g.nodes_of("TopK", inputs, [[*x.shape[:-1], k]] * 2)
    return g.cast(values, x.dtype), indices


@rule("range")
def _range(g: Graph, start: OnnxValue, end: OnnxValue, step: OnnxValue) -> OnnxValue:
    first, last, stride = (g.reshape(g.cast(x, start.dtype), ()) for x in (start, end, step))
    if start.dtype.kind != "f":
        counting = first.items is not None and same(first.items + g.items(stride), [0, 1])
        count = g.items(last)[0] if counting else None
        known = counting and g.lengths.never_negative(count)
        return g("Range", first, last, stride, shape=[count if known else None])
    # Range would add up its steps, and their errors.
    count = g("Relu", g("Ceil", g("Div", g("Sub", last, first), stride)))
    steps = g.cast(g.positions(g.items(g.cast(count, INT64))[0]), FLOAT64)
    out = g("Add", g.cast(first, FLOAT64), g("Mul", steps, g.cast(stride, FLOAT64)))
    return g.cast(out, start.dtype)


@rule("linspace")
def _linspace(g: Graph, start: OnnxValue, stop: OnnxValue, num: OnnxValue) -> OnnxValue:
    first, last = (g.reshape(g.cast(x, FLOAT64), ()) for x in (start, stop))
    (count,) = g.items(num)
    stride = g("Div", g("Sub", last, first), g("Max", g.operand(count - 1, FLOAT64), 1))
    steps = g.cast(g.positions(count), FLOAT64)
    return g.cast(g("Add", first, g("Mul", steps, stride)), start.dtype)


@rule("lookup_table_v2")
def _lookup(
    g: Graph, table: OnnxValue, ids: OnnxValue, *, padding_idx: int, is_sparse: bool = False
) -> OnnxValue:
    """`is_sparse` changes only the gradient."""
    out = g("Gather", table, checked_index(g, ids))
    if padding_idx == -1:
        return out
    return apply(g, "where", g("Equal", g.reshape(ids, [*ids.shape, 1]), padding_idx), 0, out)


@rule("gather", "index_select")
def _gather(
    g: Graph, x: OnnxValue, index: OnnxValue, *, dim: int = 0, overwrite: bool = True
) -> OnnxValue:
    """`overwrite` changes only the gradient."""
    return g("Gather", x, checked_index(g, g.reshape(index, index.shape[:1])), axis=dim)


@rule("gather_nd")
def _gather_nd(g: Graph, x: OnnxValue, index: OnnxValue) -> OnnxValue | None:
    depth = index.shape[-1]
    if not is_fixed(depth) or not depth:
        return None
    shape = [*index.shape[:-1], *x.shape[depth:]]
    return g("GatherND", x, checked_index(g, g.cast(index, INT64)), shape=shape)


@rule("scatter")
def _scatter(
    g: Graph, x: OnnxValue, ids: OnnxValue, updates: OnnxValue, *, overwrite: bool
) -> OnnxValue:
    count, dtype = ids.shape[0], x.dtype
    rows = checked_index(g, g.cast(g.reshape(ids, [count]), INT64))
    working = FLOAT32 if dtype == FLOAT16 else computable(dtype)
    x, updates = g.cast(x, working), g.cast(updates, working)
    if not overwrite:
        index = g.reshape(rows, [count, 1])
        cleared = g("ScatterND", x, index, g.expand(g.operand(0, x.dtype), updates.shape))
        return g.cast(g("ScatterND", cleared, index, updates, reduction="add"), dtype)
    # ONNX leaves open which update of a repeated row stays, so only the last is given to it.
    ranked, order = g.nodes_of("TopK", [rows, g.ints([count])], [[count]] * 2, largest=0)
    following = g("Slice", g("Pad", ranked, [0, 1], -1), [1], [LARGEST], shape=[count])
    last = g("Compress", order, g("Not", g("Equal", ranked, following)), shape=[None])
    index = g("Unsqueeze", g("Gather", rows, last), [1])
    return g.cast(g("ScatterND", x, index, g("Gather", updates, last)), dtype)


@rule("scatter_nd_add")
def _scatter_nd_add(
    g: Graph, x: OnnxValue, index: OnnxValue, updates: OnnxValue
) -> OnnxValue | None:
    depth = index.shape[-1]
    if not is_fixed(depth) or not depth or x.dtype.itemsize < 4:
        return None
    updates = g.reshape(updates, [*index.shape[:-1], *x.shape[depth:]])
    return g("ScatterND", x, checked_index(g, g.cast(index, INT64)), updates, reduction="add")


@rule("where_index")
def _where_index(g: Graph, condition: OnnxValue) -> OnnxValue:
    if not condition.rank:
        raise Inexpressible("Condition has no axes")
    found = g("NonZero", g.cast(condition, np.dtype(bool)), shape=[condition.rank, None])
    return g.transpose(found, [1, 0])
