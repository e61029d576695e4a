"""Adapters for operators that reshape, repeat and select."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.blocks import Inner
from gpugraph.formats.paddle.importers.builder import (
    HIGHEST_RANK,
    INT32_MAX,
    Builder,
    Computed,
    ImportedVar,
    Step,
    Unsupported,
)
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, front_axis, renamed

renamed("transpose", "transpose2", "data_format")
renamed("transpose2", "transpose2", "data_format")
renamed("flatten", "flatten2")


@adapter("reshape", "reshape2")
def _reshape(g: Builder, n: Node) -> Result:
    return g.op("reshape2", n.input(), shape=n.sizes("shape", "Shape", "ShapeTensor") or [1])


@adapter("shape")
def _shape(g: Builder, n: Node) -> Result:
    x, dtype = n.input("Input"), n.get("dtype", "int", int(VarType.INT32))
    if x.scalar:
        raise Unsupported("its input has no axes")
    return g.cast(g.op("shape", x), dtype)


@adapter("flatten_contiguous_range")
def _flatten(g: Builder, n: Node) -> Result:
    x = n.input()
    first, last = n.axis("start_axis", x.rank, 1), n.axis("stop_axis", x.rank, 1)
    if last < first:
        raise Unsupported("stop_axis comes before start_axis")
    if last == x.rank - 1:
        return g.op("reshape2", x, shape=[0] * first + [-1])
    rest = [g.length(x, axis) for axis in range(last + 1, x.rank)]
    return g.op("reshape2", x, shape=g.sizes([*[0] * first, -1, *rest]))


def _squeezed_if_one(g: Builder, x: ImportedVar, axis: int) -> ImportedVar:
    is_one = g.op("equal", g.length(x, axis), g.number(1))
    given = ImportedVar(x.shape, x.dtype)
    short, out = (ImportedVar(x.shape[:axis] + x.shape[axis + 1 :], x.dtype) for _ in range(2))
    squeeze = Step("squeeze2", {"X": [given]}, {"Out": [short]}, {"axes": [axis]})
    paths = {"then": Inner([squeeze], [given], [short]), "otherwise": Inner([], [given], [given])}
    g.steps.append(Step("if", {"Cond": [is_one], "X": [x]}, {"Out": [out]}, paths))
    return out


@adapter("squeeze", "squeeze2")
def _squeeze(g: Builder, n: Node) -> Result:
    x, axes = n.input(), n.get("axes", "Sequence[int]", [])
    if not axes:
        return g.op("squeeze2", x, axes=axes)
    rank = x.rank if min(axes) < 0 else len(x.shape)
    listed = sorted({front_axis(axis, rank) for axis in axes}, reverse=True)
    # From Paddle 2 on, an axis of another length than 1 is left alone, even a free one.
    skips, unsure = n.release >= (2, 0), any(step.lenient for step in x.squeezes)
    axes = [axis for axis in axes if not skips or x.shape[axis] in (1, -1)]
    if len(set(axes)) in (0, rank):
        x.fix_rank()
        return g.op("reshape2", x, shape=[1]) if axes else x
    if not (skips and (unsure or any(x.shape[axis] == -1 for axis in axes))):
        return g.op("squeeze2", x, axes=axes)
    lenient = reduce(partial(_squeezed_if_one, g), listed, x)
    out = g.op("squeeze2", x, axes=axes)
    g.steps[-1].lenient = lenient
    out.squeezes += (g.steps[-1],)
    return out


@adapter("unsqueeze", "unsqueeze2")
def _unsqueeze(g: Builder, n: Node) -> Result:
    n.override("axes", "AxesTensor", "AxesTensorList")
    x, axes = n.input(), n.get("axes", "Sequence[int]", [])
    if x.scalar:
        return g.op("reshape2", x, shape=[1] * max(len(axes), 1))
    return g.op("unsqueeze2", x, axes=axes)


@adapter("concat", "split")
def _along_axis(g: Builder, n: Node) -> Result:
    n.override("axis", "AxisTensor")
    return n.direct(g, n.type)


@adapter("partial_concat", "partial_sum")
def _of_some_columns(g: Builder, n: Node) -> Result:
    start, count = n.get("start_index", "int", 0), n.get("length", "int", -1)
    parts = [g.part(x, 1, start) for x in n.many("X")]
    parts = [g.part(x, 1, 0, count) for x in parts] if count >= 0 else parts
    return g.op("sum", parts) if n.type == "partial_sum" else g.op("concat", parts, axis=1)


@adapter("stack")
def _stack(g: Builder, n: Node) -> Result:
    if not any(x.scalar for x in n.inputs.get("X", ())):
        return n.direct(g, "stack")
    n.ignore("axis")
    return g.joined(n.many("X"))


@adapter("unbind", "unstack")
def _unbind(g: Builder, n: Node) -> Result:
    count = len(n.outputs.get("Y") or n.outputs.get("Out", ()))
    attrs = {"axis": n.get("axis", "int", 0), "num": n.get("num", "int", 0) or count}
    return g.emit("unstack", {"X": n.many("X")}, attrs, count)["Y"]


@adapter("slice", "strided_slice")
def _slice(g: Builder, n: Node) -> Result:
    bounds = {}
    for name in ("starts", "ends", "strides")[: 2 if n.type == "slice" else 3]:
        slot = f"{name.title()}Tensor"
        bounds[name] = given = n.sizes(name, f"{slot}List", slot)
        if isinstance(given, list):
            bounds[name] = [min(max(bound, -INT32_MAX), INT32_MAX) for bound in given]
    if n.type == "strided_slice" and n.release >= (3, 0) and isinstance(bounds["ends"], list):
        # Until then, a backward slice that ended at -1 ran to the start.
        steps = bounds["strides"]
        if -1 in bounds["ends"] and isinstance(steps, Computed):
            raise Unsupported("strides is computed while the program runs")
        if isinstance(steps, list) and len(steps) == len(bounds["ends"]):
            pairs = zip(bounds["ends"], steps, strict=True)
            bounds["ends"] = [INT32_MAX if end == -1 and step < 0 else end for end, step in pairs]
    return n.direct(g, n.type, **bounds)


def _divided(g: Builder, x: ImportedVar, axis: int, by: int) -> ImportedVar:
    if not 0 < by <= INT32_MAX:
        raise Unsupported(f"it divides an axis by {by}")
    return g.op("elementwise_floordiv", g.length(x, axis), g.number(by))


def _image(n: Node) -> ImportedVar:
    if (x := n.input()).rank != 4:
        raise Unsupported(f"its input has {x.rank} axes")
    return x


@adapter("pixel_unshuffle")
def _pixel_unshuffle(g: Builder, n: Node) -> Result:
    x, by = _image(n), n.get("downscale_factor", "int", 1)
    last = n.get("data_format", "str", "NCHW") == "NHWC"
    x = g.op("transpose2", x, axis=[0, 3, 1, 2]) if last else x
    height, width = _divided(g, x, 2, by), _divided(g, x, 3, by)
    blocks = g.op("reshape2", x, shape=g.sizes([0, 0, height, by, width, by]))
    blocks = g.op("transpose2", blocks, axis=[0, 1, 3, 5, 2, 4])
    out = g.op("reshape2", blocks, shape=g.sizes([0, -1, height, width]))
    return g.op("transpose2", out, axis=[0, 2, 3, 1]) if last else out


# Repeating


def _count(sizes: Any) -> int:
    if not isinstance(sizes, Computed):
        return len(sizes)
    if not 0 < sizes.count <= HIGHEST_RANK:
        raise Unsupported("the number of axes is computed while the program runs")
    return sizes.count


def _vector(g: Builder, sizes: Any, rank: int, filler: int) -> ImportedVar:
    """The sizes as one int32 variable, with `filler` put in front up to `rank` elements."""
    front = [filler] * (rank - _count(sizes))
    if isinstance(sizes, Computed):
        parts = [*map(g.number, front), *(g.cast(x, VarType.INT32) for x in sizes.values)]
        return g.joined(parts)
    return g.op("assign_value", shape=[rank], dtype=2, int32_values=front + sizes)


@adapter("tile")
def _tile(g: Builder, n: Node) -> Result:
    times = n.sizes("repeat_times", "repeat_times_tensor", "RepeatTimes")
    x = g.raised(n.input(), _count(times))
    if isinstance(times, Computed):
        return g.op("expand", x, expand_times=Computed([_vector(g, times, x.rank, 1)]))
    return g.op("expand", x, expand_times=[1] * (x.rank - len(times)) + times)


def broadcast(g: Builder, x: ImportedVar, shape: Any) -> ImportedVar:
    """A negative length in `shape` keeps that of `x`."""
    x = g.raised(x, _count(shape))
    wanted, one = _vector(g, shape, x.rank, -1), g.number(1)
    times = g.op("elementwise_floordiv", wanted, g.op("elementwise_max", g.op("shape", x), one))
    filled = g.cast(g.op("not_equal", wanted, g.number(0)), VarType.INT32)
    return g.op("expand", x, expand_times=Computed([g.op("elementwise_max", times, filled)]))


def shape_of(g: Builder, x: ImportedVar) -> Computed:
    return Computed([g.op("shape", x)])


@adapter("expand_v2")
def _expand(g: Builder, n: Node) -> Result:
    return broadcast(g, n.input(), n.sizes("shape", "expand_shapes_tensor", "Shape"))


@adapter("expand_as_v2")
def _expand_as(g: Builder, n: Node) -> Result:
    shape, targets = n.sizes("target_shape"), n.many("Y") or n.many("target_tensor")
    return broadcast(g, n.input(), shape_of(g, targets[0]) if targets else shape)


# Selecting


def wrapped(g: Builder, position: ImportedVar, length: ImportedVar) -> ImportedVar:
    """A negative position counts from the end."""
    negative = g.cast(g.op("less_than", position, g.number(0, position.dtype)), position.dtype)
    return g.op("elementwise_add", position, g.op("elementwise_mul", negative, length))


@adapter("gather", "index_select")
def _gather(g: Builder, n: Node) -> Result:
    x, index = n.input(), n.input("Index")
    n.override("axis", "Axis")
    axis = n.axis("axis" if n.type == "gather" else "dim", x.rank, 0)
    positions = index
    if n.release >= (3, 0) and (index.numbers is None or min(index.numbers, default=0) < 0):
        positions = wrapped(g, index, g.cast(g.length(x, axis), index.dtype))
    if axis:
        out = g.op("index_select", x, positions, dim=axis)
    else:
        out = g.op("gather", x, positions, overwrite=False)
    return g.op("squeeze2", out, axes=[axis]) if index.scalar and x.rank > 1 else out


@adapter("lookup_table")
def _lookup_table(g: Builder, n: Node) -> Result:
    n.inputs["Ids"] = [g.op("squeeze2", n.input("Ids"), axes=[-1])]
    return n.direct(g, "lookup_table_v2")


@adapter("flip")
def _flip(g: Builder, n: Node) -> Result:
    return g.op(
        "flip", n.input(), dims=n.get("dims" if "dims" in n.attrs else "axis", "Sequence[int]")
    )


def _rolled(g: Builder, x: ImportedVar, shifts: Any, axes: list[int]) -> ImportedVar:
    if not isinstance(shifts, Computed):
        return g.op("roll", x, shifts=shifts, dims=axes)
    vector = _vector(g, shifts, len(axes), 0)
    for i, axis in enumerate([front_axis(axis, x.rank) for axis in axes]):
        length = g.length(x, axis)
        shift = g.op("elementwise_mod", g.part(vector, 0, i, i + 1), length)
        ahead = g.op("elementwise_add", g.counting(length), g.op("elementwise_sub", length, shift))
        x = g.op("index_select", x, g.op("elementwise_mod", ahead, length), dim=axis)
    return x


@adapter("roll")
def _roll(g: Builder, n: Node) -> Result:
    n.override("shifts", "ShiftsTensor")
    x, shifts = n.input(), n.sizes("shifts")
    axes = n.get("dims" if "dims" in n.attrs else "axis", "Sequence[int]", [])
    if _count(shifts) != (len(axes) or 1):
        raise Unsupported("it does not name one axis for each shift")
    if axes:
        return _rolled(g, x, shifts, axes)
    flat = _rolled(g, g.op("reshape2", x, shape=[-1]), shifts, [0])
    return g.op("reshape2", flat, shape=shape_of(g, x))


@adapter("repeat_interleave")
def _repeat_interleave(g: Builder, n: Node) -> Result:
    x = n.input()
    axis = n.axis("dim", x.rank, 0)
    n.ignore("output_size")  # a hint, which the repeats must agree with
    if given := n.many("RepeatsTensor"):
        n.ignore("Repeats")
        repeats = g.cast(given[0], VarType.INT32)
        # The source moves on by one wherever a run ends.
        ends = g.op("unsqueeze2", g.op("cumsum", repeats), axes=[1])
        room = g.sizes([g.op("scale", g.op("reduce_sum", repeats), bias=1)])
        zeros = g.op("fill_constant", shape=room, dtype=int(VarType.INT32))
        moves = g.op("scatter_nd_add", zeros, ends, g.op("fill_any_like", repeats, value=1))
        index = g.part(g.op("cumsum", moves), 0, 0, -1)
    else:
        if not 0 < (times := n.get("Repeats", "int")) <= INT32_MAX:
            raise Unsupported(f"Repeats={times}")
        positions = g.counting(g.op("elementwise_mul", g.length(x, axis), g.number(times)))
        index = g.op("elementwise_floordiv", positions, g.number(times))
    return g.op("index_select", x, index, dim=axis)
