"""Adapters for operators that send elements to computed places, where several may meet."""

from __future__ import annotations

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, Computed, Unsupported
from gpugraph.formats.paddle.importers.expressions import Expr, number, zeros
from gpugraph.formats.paddle.importers.movement import shape_of, wrapped
from gpugraph.formats.paddle.importers.node import Node, Result, adapter

_REDUCTIONS = {"multiply": "mul", "amax": "max", "amin": "min", "sum": "add"}
_MESSAGES = {"ADD": "elementwise_add", "MUL": "elementwise_mul"}


def added_at(x: Expr, index: Expr, values: Expr, axis: int = 0) -> Expr:
    """`x`, with each slice of `values` added to the slice that the vector `index` names."""
    x, values = x.swapped(0, axis), values.swapped(0, axis)
    return x.op("scatter_nd_add", index.shaped(-1, 1), values).swapped(0, axis)


def places_of(x: Expr) -> Expr:
    """The position of each element in the flattened tensor."""
    places = x.op("size").counting()
    return places.op("reshape2", shape=shape_of(x.g, x.var))


def _combined(x: Expr, places: Expr, values: Expr, how: str, with_old: bool) -> Expr:
    """`x`, where each of `values` has gone to the element at its place in the flattened `x`."""
    old, places, values = x.shaped(-1), places.shaped(-1), values.shaped(-1)
    if how == "assign":
        return old.op("scatter", places, values).op("reshape2", shape=shape_of(x.g, x.var))
    hits = added_at(old.cast(VarType.INT32).filled(0), places, places.cast(VarType.INT32).filled(1))
    if how in ("max", "min"):
        # The last value to arrive stays.
        ranked, order = x.g.results("argsort", values.var, descending=how == "min")
        new = old.op("scatter", places.taken(Expr(x.g, order), 0), Expr(x.g, ranked))
        new = new.op(f"elementwise_{how}", old) if with_old else new
    elif how in ("add", "mean"):
        new = added_at(old if with_old else old.filled(0), places, values)
        if how == "mean":
            new = new / (hits + int(with_old)).at_least(1).cast(x.var.dtype)
    elif how == "mul":
        wide, blank = values.cast(VarType.FP64), old.cast(VarType.FP64).filled(0)
        flips = added_at(blank, places, (wide < 0).cast(VarType.FP64)) % 2
        new = added_at(blank, places, abs(wide).op("log")).op("exp") * (1 - flips * 2)
        new = (new if x.var.is_float else new.op("round")).cast(x.var.dtype)
        new = new * old if with_old else new
    else:
        raise Unsupported(f"the reduction {how[:20]!r} is unknown")
    return old.unless(hits > 0, new).op("reshape2", shape=shape_of(x.g, x.var))


def _put(x: Expr, index: Expr, values: Expr, axis: int, how: str, with_old: bool = True) -> Expr:
    """Each of `values` goes to its own place in `x`, but for its position on `axis`."""
    places, step = index.cast(VarType.INT32), number(x.g, 1)
    # Looking a position up refuses one outside the axis, which would land in another row.
    steps = x.length(axis).counting()
    chosen = steps.taken(Expr(x.g, wrapped(x.g, places.shaped(-1).var, x.length(axis).var)), 0)
    chosen, offsets = chosen.op("reshape2", shape=shape_of(x.g, index.var)), number(x.g, 0)
    for i in reversed(range(x.var.rank)):
        if i == axis:
            places = chosen * step
        else:
            line = x.length(i).counting().taken(index.length(i).counting(), 0)
            offsets = offsets + (line * step).shaped(-1, *[1] * (x.var.rank - 1 - i))
        step = step * x.length(i)
    return _combined(x, places + offsets, values, how, with_old)


@adapter("put_along_axis")
def _put_along_axis(g: Builder, n: Node) -> Result:
    x, index, values = (Expr(g, n.input(slot)) for slot in ("Input", "Index", "Value"))
    how, rank = n.get("Reduce", "str", "assign"), x.var.rank
    if index.var.rank != rank:
        raise Unsupported(f"its index has {index.var.rank} axes, and its input {rank}")
    values = values.cast(x.var.dtype).op(
        "slice", axes=list(range(rank)), starts=[0] * rank, ends=shape_of(g, index.var)
    )
    with_old = n.get("Include_self", "bool", True)
    out = _put(x, index, values, n.axis("Axis", rank), _REDUCTIONS.get(how, how), with_old)
    return {"Result": out.var}


def _unpooled_sides(g: Builder, n: Node, x: Expr) -> Expr:
    """Those that the file states, or else the least that the pool may have been given."""
    size, names = n.sizes("output_size"), ("ksize", "strides", "paddings")
    if isinstance(size, Computed) or min(size, default=0) > 0:
        n.ignore(*names)
        return Expr(g, g.vector(size))
    window, strides, margins = (Expr(g, g.vector(n.get(name, "Sequence[int]"))) for name in names)
    return (x.op("shape").part(0, 2, x.var.rank) - 1) * strides - margins * 2 + window


@adapter("unpool", "unpool3d")
def _unpool(g: Builder, n: Node) -> Result:
    n.ignore("unpooling_type", "data_format")  # Paddle has only maxima, and channels first
    x, index = Expr(g, n.input()), Expr(g, n.input("Indices"))
    sides = _unpooled_sides(g, n, x)
    blank = zeros(g, x.var.dtype, x.length(0), x.length(1), sides.op("reduce_prod"))
    out = _put(blank, index.shaped(0, 0, -1), x, 2, "assign")
    return out.shaped(0, 0, *(sides.part(0, i, i + 1) for i in range(x.var.rank - 2))).var


@adapter("index_add")
def _index_add(g: Builder, n: Node) -> Result:
    x, index = Expr(g, n.input()), n.input("Index")
    axis = n.axis("axis", x.var.rank, 0)
    index = wrapped(g, index, x.length(axis).cast(index.dtype).var)
    return added_at(x, Expr(g, index), Expr(g, n.input("AddValue")), axis).var


@adapter("reduce_as")
def _reduce_as(g: Builder, n: Node) -> Result:
    """Sums over the axes that broadcasting `Y` would add or stretch."""
    x, like = Expr(g, n.input()), n.input("Y")
    target = Expr(g, g.raised(like, x.var.rank))
    for axis, size in enumerate(target.var.shape):
        if size == 1:
            x = x.op("reduce_sum", dim=[axis], keep_dim=True)
        elif size == -1:  # it may turn out to be 1
            steps = target.length(axis).counting()
            index = x.length(axis).counting() % target.length(axis)
            x = added_at(x.taken(steps, axis).filled(0), index, x, axis)
    return x.op("reshape2", shape=shape_of(g, like)).var


# Graphs


def _pooled(rows: Expr, targets: Expr, count: Expr, how: str) -> Expr:
    """`count` rows, of which those that are no row's target are 0."""
    rest = [rows.length(axis) for axis in range(1, rows.var.rank)]
    blank, how = zeros(rows.g, rows.var.dtype, count, *rest), _REDUCTIONS.get(how, how)
    if how == "add":
        return added_at(blank, targets, rows)
    return _combined(blank, places_of(blank).taken(targets, 0), rows, how, False)


@adapter("segment_pool")
def _segment_pool(g: Builder, n: Node) -> Result:
    ids = Expr(g, n.input("SegmentIds"))
    count = ids.op("reduce_max", reduce_all=True).cast(VarType.INT32) + 1
    return _pooled(Expr(g, n.input()), ids, count, n.get("pooltype", "str", "SUM").lower()).var


def _message(n: Node, first: Expr, second: Expr) -> Expr:
    """Their features broadcast, behind the axis of the edges."""
    if (how := n.get("message_op", "str", "ADD")) not in _MESSAGES:
        raise Unsupported(f"the message {how[:20]!r} is unknown")
    rank = max(first.var.rank, second.var.rank)
    first, second = (
        x.op("unsqueeze2", axes=[1] * (rank - x.var.rank)) if x.var.rank < rank else x
        for x in (first, second)
    )
    return first.op(_MESSAGES[how], second)


@adapter("graph_send_recv", "graph_send_ue_recv")
def _send_and_receive(g: Builder, n: Node) -> Result:
    x, sources, targets = (Expr(g, n.input(slot)) for slot in ("X", "Src_index", "Dst_index"))
    rows = x.taken(sources, 0)
    if n.type == "graph_send_ue_recv":
        rows = _message(n, rows, Expr(g, n.input("Y")))
    size = n.sizes("out_size", "Out_size") or [0]
    given = Expr(g, size.values[0]) if isinstance(size, Computed) else number(g, size[0])
    count = given.cast(VarType.INT32).unless(given <= 0, x.length(0))
    return _pooled(rows, targets, count, n.get("reduce_op", "str", "SUM").lower()).var


@adapter("graph_send_uv")
def _send_along_edges(g: Builder, n: Node) -> Result:
    x, y, sources, targets = (Expr(g, n.input(s)) for s in ("x", "y", "src_index", "dst_index"))
    return {"out": _message(n, x.taken(sources, 0), y.taken(targets, 0)).var}


# Counting


@adapter("bincount")
def _bincount(g: Builder, n: Node) -> Result:
    x, weights = Expr(g, n.input()).cast(VarType.INT64), n.many("Weights")
    values = Expr(g, weights[0]) if weights else x.filled(1)
    if weights and values.var.dtype != VarType.FP32:
        values = values.cast(VarType.FP64)
    least = g.number(n.get("minlength", "int", 0) - 1, VarType.INT64)
    count = g.op("reduce_max", g.joined([x.var, least]))
    return added_at(zeros(g, values.var.dtype, Expr(g, count) + 1), x, values).var


@adapter("histogram")
def _histogram(g: Builder, n: Node) -> Result:
    x, bins = Expr(g, n.input()).floats().shaped(-1), n.get("bins", "int", 100)
    bounds = [n.get(name, "float", 0) for name in ("min", "max")]
    if bounds[0] == bounds[1]:
        low, high = x.op("reduce_min"), x.op("reduce_max")
        margin = low.equals(high).cast(x.var.dtype)
        low, high = low - margin, high + margin
    else:
        low, high = (number(g, bound, x.var.dtype) for bound in bounds)
    inside = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).unless(~inside, 0).cast(VarType.INT32)
    counts = zeros(g, VarType.INT64, bins)
    return added_at(counts, places.at_most(bins - 1), inside.cast(VarType.INT64)).var


# Windows


def _window_places(count: Expr, stride: int, size: int, dilation: int = 1) -> Expr:
    """[size, count]: the positions that each of `count` windows covers."""
    return (number(count.g, size).counting() * dilation).shaped(-1, 1) + (
        count.counting() * stride
    ).shaped(1, -1)


def _positive(n: Node, name: str, count: int) -> list[int]:
    values: list[int] = n.get(name, "Sequence[int]")
    if len(values) != count or min(values) < 1:
        raise Unsupported(f"{name} is {values[:8]}, expected {count} positive numbers")
    return values


@adapter("fold")
def _fold(g: Builder, n: Node) -> Result:
    names = "output_sizes", "kernel_sizes", "strides", "dilations"
    sides, kernel, strides, dilations = (_positive(n, name, 2) for name in names)
    margins, x = [*n.get("paddings", "Sequence[int]"), 0, 0][:2], Expr(g, n.input())
    padded = [side + 2 * margin for side, margin in zip(sides, margins, strict=True)]
    rows, columns = (
        _window_places(number(g, (side - step * (size - 1) - 1) // stride + 1), stride, size, step)
        for side, size, stride, step in zip(padded, kernel, strides, dilations, strict=True)
    )
    places = (rows * padded[1]).shaped(0, 1, -1, 1) + columns.shaped(1, kernel[1], 1, -1)
    channels = x.shaped(0, -1, x.length(2) * (kernel[0] * kernel[1]))
    blank = zeros(g, x.var.dtype, x.length(0), channels.length(1), padded[0] * padded[1])
    image = added_at(blank, places, channels, 2).shaped(0, 0, *padded)
    ends = [margin + side for margin, side in zip(margins, sides, strict=True)]
    return image.op("slice", axes=[2, 3], starts=margins, ends=ends).var


@adapter("frame")
def _frame(g: Builder, n: Node) -> Result:
    """The frames' axis is the outermost, on whichever side the signal's was."""
    x, first = Expr(g, n.input()), n.get("axis", "int", -1) == 0
    (size,), (hop,) = _positive(n, "frame_length", 1), _positive(n, "hop_length", 1)
    axis = 0 if first else x.var.rank - 1
    places = _window_places((x.length(axis) - size) // hop + 1, hop, size)
    places = places.swapped(0, 1) if first else places
    lengths = [x.length(i) for i in range(x.var.rank)]
    lengths[axis : axis + 1] = places.length(0), places.length(1)
    return x.taken(places.shaped(-1), axis).shaped(*lengths).var


@adapter("overlap_add")
def _overlap_add(g: Builder, n: Node) -> Result:
    x, first = Expr(g, n.input()), n.get("axis", "int", -1) == 0
    (hop,), axis = _positive(n, "hop_length", 1), 0 if first else x.var.rank - 2
    lengths = [x.length(i) for i in range(x.var.rank)]
    outer, inner = lengths[axis : axis + 2]
    count, size = (outer, inner) if first else (inner, outer)
    starts, steps = count.counting() * hop, size.counting()
    places = starts.shaped(-1, 1) + steps if first else steps.shaped(-1, 1) + starts
    before, after = lengths[:axis], lengths[axis + 2 :]
    blank = zeros(g, x.var.dtype, *before, (count - 1) * hop + size, *after)
    return added_at(blank, places, x.shaped(*before, count * size, *after), axis).var
