"""Adapters for operators that read or replace chosen elements."""

from __future__ import annotations

from functools import partial, reduce

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import (
    INT32_MAX,
    Builder,
    Computed,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.movement import broadcast, shape_of, wrapped
from gpugraph.formats.paddle.importers.node import ADAPTERS, Node, Result, adapter, front_axis


def _zeros_like(g: Builder, x: ImportedVar) -> ImportedVar:
    return g.op("fill_constant", shape=shape_of(g, x), dtype=int(VarType.INT32))


def _replaced(g: Builder, x: ImportedVar, mask: ImportedVar, value: ImportedVar) -> ImportedVar:
    """`x` with `value` where the int32 `mask` is not 0. All three broadcast."""
    mask = g.op("elementwise_add", _zeros_like(g, x), mask)
    x, value = (broadcast(g, each, shape_of(g, mask)) for each in (x, g.cast(value, x.dtype)))
    return g.op("where", g.cast(mask, VarType.BOOL), value, x)


@adapter("masked_fill")
def _masked_fill(g: Builder, n: Node) -> Result:
    return _replaced(g, n.input(), g.cast(n.input("Mask"), VarType.INT32), n.input("Value"))


@adapter("masked_select")
def _masked_select(g: Builder, n: Node) -> Result:
    x, mask = n.input(), g.cast(n.input("Mask"), VarType.INT32)
    mask = g.op("elementwise_add", _zeros_like(g, x), mask)
    x, mask = (g.op("reshape2", v, shape=[-1]) for v in (broadcast(g, x, shape_of(g, mask)), mask))
    return g.op("gather", x, g.op("where_index", mask))


@adapter("unique")
def _unique(g: Builder, n: Node) -> Result:
    """Paddle 2's sorts the values, and can tell where each comes first and how often."""
    n.ignore("return_index", "return_inverse", "return_counts")  # the outputs say as much
    if not n.get("is_sorted", "bool", False):
        return n.direct(g, "unique")
    x, dtype = n.input(), int(element_type(n.get("dtype", "int")))
    if n.get("axis", "Sequence[int]", []) and x.rank > 1:
        raise Unsupported("it compares whole slices, and only axis=None is supported")
    ranked, order = g.results("argsort", g.op("reshape2", x, shape=[-1]))
    values, places, counts = g.results("unique_with_counts", ranked, dtype=dtype)
    return {
        "Out": values,
        "Index": g.op("gather", places, g.results("argsort", order)[1]),
        "Indices": g.cast(g.op("gather", order, g.op("cumsum", counts, exclusive=True)), dtype),
        "Counts": counts,
    }


def along_axis(g: Builder, x: ImportedVar, index: ImportedVar, along: int) -> ImportedVar:
    """For each element of `index`, the one of `x` at its place but for that axis."""
    if index.rank != x.rank:
        raise Unsupported(f"its index has {index.rank} axes, and its input {x.rank}")
    index, zeros = g.cast(index, VarType.INT32), _zeros_like(g, index)
    coordinates = [
        wrapped(g, index, g.length(x, axis))
        if axis == along
        else g.op("elementwise_add", zeros, g.counting(g.length(index, axis)), axis=axis)
        for axis in range(x.rank)
    ]
    return g.op("gather_nd", x, g.op("stack", coordinates, axis=x.rank))


@adapter("take_along_axis")
def _take_along_axis(g: Builder, n: Node) -> Result:
    x = n.input("Input")
    return {"Result": along_axis(g, x, n.input("Index"), n.axis("Axis", x.rank))}


def _bounds(g: Builder, n: Node, name: str, count: int) -> list[ImportedVar]:
    given = n.sizes(name, f"{name.title()}TensorList")
    if (given.count if isinstance(given, Computed) else len(given)) != count:
        raise Unsupported(f"{name} does not have one number for each axis")
    if not isinstance(given, Computed):
        return [g.number(min(max(bound, -INT32_MAX), INT32_MAX)) for bound in given]
    vector = g.joined([g.cast(g.clamped(value), VarType.INT32) for value in given.values])
    return [g.part(vector, 0, i, i + 1) for i in range(count)]


def _assigned(g: Builder, n: Node, x: ImportedVar) -> ImportedVar:
    """What `set_value` writes, which is an input or else is listed as for `assign_value`."""
    n.ignore("dtype")
    if n.inputs.get("ValueTensor"):
        n.ignore("shape")
        return n.input("ValueTensor")
    n.attrs["dtype"] = int(x.dtype)
    value = ADAPTERS["assign_value"](g, n)
    assert isinstance(value, ImportedVar)
    return value


def _walk(
    g: Builder,
    length: ImportedVar,
    start: ImportedVar,
    end: ImportedVar,
    backward: bool,
    release: tuple[int, int],
) -> tuple[ImportedVar, ImportedVar]:
    """For each position of an axis, how far past `start` it lies, and whether before `end`."""
    positions, zero = g.counting(length), g.number(0)
    first, stop = wrapped(g, start, length), wrapped(g, end, length)
    if not backward or release < (3, 0):
        first = g.op("elementwise_max", first, zero)
    if not backward:
        return g.op("elementwise_sub", positions, first), g.op("less_than", positions, stop)
    if release < (3, 0):  # then an end of -1 lies before the first element
        stop = g.op("where", g.op("equal", end, g.number(-1)), end, stop)
    first = g.op("elementwise_min", first, g.op("elementwise_sub", length, g.number(1)))
    return g.op("elementwise_sub", first, positions), g.op("greater_than", positions, stop)


@adapter("set_value")
def _set_value(g: Builder, n: Node) -> Result:
    """`x[start:end:step] = value`: each position works out whether it is hit, and by what."""
    x = n.input("Input")
    axes, dropped = (
        [front_axis(axis, x.rank) for axis in n.get(name, "Sequence[int]", [])]
        for name in ("axes", "decrease_axes")
    )
    starts, ends = (_bounds(g, n, name, len(axes)) for name in ("starts", "ends"))
    n.override("steps", "StepsTensorList")
    steps = n.get("steps", "Sequence[int]", [1] * len(axes))
    if len(steps) != len(axes) or not all(0 < abs(step) <= INT32_MAX for step in steps):
        raise Unsupported(
            f"the steps of its slices are {steps[:8]}, expected one for each axis, and not 0"
        )
    value = _assigned(g, n, x)
    single = value.scalar or (value.numbers is not None and len(value.numbers) == 1)
    added = sorted(n.get("none_axes", "Sequence[int]", []))
    if not single:
        kept = x.rank - len(dropped)
        if added:  # each `None` in the index gives the value an axis of length 1
            axes_before = [sum(i not in dropped for i in range(min(at, x.rank))) for at in added]
            spare = [count + i for i, count in enumerate(axes_before)]
            value = g.raised(value, kept + len(added))
            value = g.op("squeeze2", value, axes=[i - kept - len(added) for i in spare])
        if value.rank > max(kept, 1):
            value = g.op("squeeze2", value, axes=list(range(value.rank - max(kept, 1))))
        if kept and dropped:
            value = g.op("unsqueeze2", g.raised(value, kept), axes=sorted(dropped))
    value, zero = g.raised(value, x.rank), g.number(0)

    mask = g.raised(g.number(1), x.rank)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length, stride = g.length(x, axis), g.number(abs(step))
        offsets, before_end = _walk(g, length, start, end, step < 0, n.release)
        if axis in dropped:
            tests = [g.op("equal", offsets, zero)]
        else:
            tests = [
                g.op("greater_equal", offsets, zero),
                before_end,
                g.op("equal", g.op("elementwise_mod", offsets, stride), zero),
            ]
        line = [-1 if i == axis else 1 for i in range(x.rank)]
        for test in tests:
            hits = g.op("reshape2", g.cast(test, VarType.INT32), shape=line)
            mask = g.op("elementwise_mul", mask, hits)
        if not single and axis not in dropped:
            source = g.op("elementwise_floordiv", g.op("elementwise_max", offsets, zero), stride)
            last = g.op("elementwise_sub", g.length(value, axis), g.number(1))
            value = g.taken(value, g.op("elementwise_min", source, last), axis)
    return _replaced(g, x, mask, value)


def alike(g: Builder, xs: list[ImportedVar]) -> list[ImportedVar]:
    """Broadcast against each other."""
    if len(xs) < 2:
        return xs
    zeros = reduce(partial(g.op, "elementwise_add"), (_zeros_like(g, x) for x in xs))
    return [broadcast(g, x, shape_of(g, zeros)) for x in xs]


@adapter("broadcast_tensors")
def _broadcast_tensors(g: Builder, n: Node) -> Result:
    return alike(g, n.many("X"))


@adapter("gather_nd")
def _gather_nd(g: Builder, n: Node) -> Result:
    """From Paddle 3 on, a negative position counts from the end."""
    if n.release >= (3, 0) and (index := n.peek("Index")).rank and index.shape[-1] > 0:
        lengths = g.cast(g.part(g.op("shape", n.peek()), 0, 0, index.shape[-1]), index.dtype)
        n.inputs["Index"] = [wrapped(g, index, lengths)]
    return n.direct(g, n.type)


@adapter("index_put")
def _index_put(g: Builder, n: Node) -> Result:
    """`x[indices] = value`, where a mask stands for the coordinates of its true elements."""
    x, given, value = n.input("x"), n.many("indices"), n.input("value")
    adds = n.get("accumulate", "bool", False)
    if [i.dtype for i in given] == [VarType.BOOL] and set(value.shape) == {1} and not adds:
        mask, extra = g.cast(given[0], VarType.INT32), list(range(given[0].rank, x.rank))
        mask = g.op("unsqueeze2", mask, axes=extra) if extra else mask
        return {"out": _replaced(g, x, mask, g.op("reshape2", value, shape=[1]))}
    indices = []
    for index in given:
        if index.dtype != VarType.BOOL:
            indices.append(g.cast(index, VarType.INT64))
            continue
        found = g.op("where_index", index)
        indices += [
            g.op("squeeze2", g.part(found, 1, i, i + 1), axes=[1]) for i in range(index.rank)
        ]
    if not 0 < len(indices) <= x.rank:
        raise Unsupported(f"{len(indices)} indices for {x.rank} axes")
    lengths = [g.cast(g.length(x, axis), VarType.INT64) for axis in range(x.rank)]
    # The coordinates of one mask agree already, and there may be none.
    indices = alike(g, indices) if len(given) > 1 else indices
    indices = [wrapped(g, *pair) for pair in zip(indices, lengths, strict=False)]
    dtype = VarType.INT32 if x.dtype == VarType.BOOL else x.dtype
    numbers, coordinates = g.cast(x, dtype), g.op("stack", indices, axis=indices[0].rank)
    # Reading the old values gives the new ones their shape, and checks the indices.
    old = g.op("gather_nd", numbers, coordinates)
    new = g.op("elementwise_add", g.op("fill_any_like", old), g.cast(value, dtype))
    if adds:
        return {"out": g.cast(g.op("scatter_nd_add", numbers, coordinates, new), x.dtype)}
    row = indices[0]
    for index, length in zip(indices[1:], lengths[1:], strict=False):
        row = g.op("elementwise_add", g.op("elementwise_mul", row, length), index)
    rest = g.sizes([-1, *lengths[len(indices) :]])
    rows, new = (g.op("reshape2", each, shape=rest) for each in (numbers, new))
    out = g.op("scatter", rows, g.op("reshape2", row, shape=[-1]), new)
    return {"out": g.cast(g.op("reshape2", out, shape=shape_of(g, x)), x.dtype)}
