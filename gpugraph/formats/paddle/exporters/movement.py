"""Rewrites of operators that slice, repeat and reshape."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import (
    END,
    input_and_output,
    rewrite,
    with_attributes,
)
from gpugraph.graph.program import Op


def _clamped(position: int) -> int:
    return max(-END, min(position, END))


def _computed_slice(b: Builder, op: Op) -> bool:
    """A slice whose bounds are tensors."""
    (x,), (out,) = op.input("Input"), op.output("Out")
    axes = [axis % b.rank(x) for axis in op.attr("axes")]
    steps = op.attr("strides") if op.type == "strided_slice" else [1] * len(axes)
    dropped = op.attr("decrease_axis")
    if any(slot.startswith("Strides") for slot in op.inputs) or min(steps) < 1:
        raise Inexpressible("its bounds are computed, and its strides are not fixed and positive")
    if dropped and max(steps) > 1:
        raise Inexpressible("its bounds are computed, and it both steps and drops axes")
    attrs = {"axes": axes, "decrease_axis": dropped}
    for name in ("starts", "ends"):
        computed = any(slot.startswith(name.title()) for slot in op.inputs)
        attrs[name] = [-1] * len(axes) if computed else list(map(_clamped, op.attr(name)))
    cut = out if max(steps) == 1 else b.fresh("tmp", (-1,) * b.rank(x), b.dtype(x))
    b.add(Op("slice", op.inputs, {"Out": [cut]}, attrs))
    if cut != out:
        bounds = {"starts": [0] * len(axes), "ends": [END // 2] * len(axes)}
        b.emit("strided_slice", cut, out=out, axes=axes, strides=steps, **bounds)
    return True


@rewrite("slice", "strided_slice")
def _slice(b: Builder, op: Op) -> bool:
    """Paddle's strided slices clamp and count wrongly, so they get only whole axes to step over."""
    if len(op.input_arg_names) > 1:
        return _computed_slice(b, op)
    x, out = input_and_output(op)
    rank = b.rank(x)
    axes = [axis % rank for axis in op.attr("axes")]
    dropped = sorted(axis % rank for axis in op.attr("decrease_axis"))
    steps = op.attr("strides") if op.type == "strided_slice" else [1] * len(axes)
    starts, ends, backward, stepped = [], [], [], {}
    for axis, start, end, step in zip(axes, op.attr("starts"), op.attr("ends"), steps, strict=True):
        if axis in dropped:
            end, step = (start + 1) or END, 1
        elif step < 0:
            backward.append(axis)
            start, end, step = -1 - start, END if end == -1 else -1 - end, -step
        starts.append(_clamped(start))
        ends.append(_clamped(end))
        if step > 1:
            stepped[axis] = step
    for axis in backward:
        x = b.emit("strided_slice", x, axes=[axis], starts=[-1], ends=[-END], strides=[-1])
    for axis, step in stepped.items():
        at = axes.index(axis)
        x = b.emit("slice", x, axes=[axis], starts=[starts[at]], ends=[ends[at]])
        x = b.emit("strided_slice", x, axes=[axis], starts=[0], ends=[END // 2], strides=[step])
        starts[at], ends[at] = 0, END
    if axes:
        b.emit("slice", x, out=out, axes=axes, starts=starts, ends=ends, decrease_axis=dropped)
    else:
        b.emit("assign", x, out=out)
    return True


@rewrite("expand_as")
def _expand_as(b: Builder, op: Op) -> bool:
    """Paddle 2 lacks it, and 1.8 wants both inputs in one type."""
    (x,), (target,) = op.input("X"), op.input("target_tensor")
    if not b.modern and b.dtype(x) == b.dtype(target):
        return False
    times = b.emit("elementwise_div", b.emit("shape", target), b.emit("shape", x))
    b.add(Op("expand", {"X": [x], "ExpandTimes": [times]}, op.outputs))
    return True


@rewrite("reshape2")
def _scalar(b: Builder, op: Op) -> bool:
    """Paddle 1.8 cannot reshape to no axes, so there a scalar keeps one."""
    if b.modern or op.attr("shape") or len(op.input_arg_names) > 1:
        return False
    (out,) = op.output("Out")
    b.vars[out] = replace(b.vars[out], shape=(1,))
    return with_attributes(b, op, shape=[1])


@rewrite("split")
def _split(b: Builder, op: Op) -> bool:
    """Paddle 2 leaves negative axes to its Python side."""
    return with_attributes(b, op, axis=op.attr("axis") % b.rank(op.input("X")[0]))


@rewrite("one_hot", "one_hot_v2")
def _one_hot(b: Builder, op: Op) -> bool:
    """Paddle 2 has only the second, in float32, and strict about the range."""
    if not b.modern:
        return False
    if op.input("depth_tensor"):
        raise Inexpressible("its depth is computed")
    x, out = input_and_output(op)
    depth, lenient = op.attr("depth"), op.attr("allow_out_of_range")
    if lenient:
        inside = b.emit(
            "elementwise_mul", b.compare("greater_equal", x, 0), b.compare("less_than", x, depth)
        )
        x = b.emit("elementwise_mul", x, inside)
    hot = b.emit("one_hot_v2", x, depth=depth)
    if lenient:
        hot = b.emit("elementwise_mul", hot, b.cast(inside, VarType.FP32), axis=0)
    if op.type == "one_hot":
        hot = b.emit("squeeze2", hot, axes=[b.rank(x) - 1])
    b.cast(hot, b.dtype(out), out=out)
    return True
