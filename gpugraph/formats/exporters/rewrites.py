"""Spells out the operators to which the target would give another result than ours.

A rewrite returns False to leave its operator as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.exporters.builder import Builder, Inexpressible
from gpugraph.graph.program import Op
from gpugraph.ops.binary import aligned_shape
from gpugraph.ops.norms import channel_axis, uses_batch_statistics

Rewrite = Callable[[Builder, Op], bool]
REWRITES: dict[str, Rewrite] = {}
_END = 2**31 - 1
_FLOATS = (VarType.FP16, VarType.FP32, VarType.FP64)


def _rewrite(*types: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(types, function))
        return function

    return register


def _ends(op: Op) -> tuple[str, str]:
    """The input and the output of an operator that has one of each."""
    return op.input_arg_names[0], op.output_arg_names[0]


def _with(b: Builder, op: Op, **attrs: object) -> bool:
    b.add(replace(op, attrs={**op.attrs, **attrs}))
    return True


@_rewrite("leaky_relu", "elu")
def _steep_rectifier(b: Builder, op: Op) -> bool:
    """Paddle takes the larger of the two branches, which is right only for a gentle slope."""
    x, out = _ends(op)
    if 0 <= op.attr("alpha") <= 1:
        return False
    below = b.scale(b.emit("relu", b.scale(x, -1)), -1)
    below = b.emit("elu", below) if op.type == "elu" else below
    b.emit("elementwise_add", b.emit("relu", x), b.scale(below, op.attr("alpha")), out=out)
    return True


@_rewrite("relu6", "hard_swish", "swish")
def _tuned_activation(b: Builder, op: Op) -> bool:
    """Paddle 2 ignores their attributes."""
    x, out = _ends(op)
    attrs = op.all_attrs()
    if not b.modern or attrs == replace(op, attrs={}).all_attrs():
        return False
    if op.type == "relu6":
        b.emit("clip", x, out=out, min=0.0, max=attrs["threshold"])
    elif op.type == "swish":
        b.emit("elementwise_mul", x, b.emit("sigmoid", b.scale(x, attrs["beta"])), out=out)
    else:
        gate = b.emit("clip", b.scale(x, bias=attrs["offset"]), min=0.0, max=attrs["threshold"])
        b.emit("elementwise_mul", x, b.scale(gate, 1 / attrs["scale"]), out=out)
    return True


@_rewrite("round")
def _round(b: Builder, op: Op) -> bool:
    """Halves go away from 0."""
    x, out = _ends(op)
    size = b.emit("abs", x)
    whole = b.emit("floor", size)
    carry = b.compare("greater_equal", b.emit("elementwise_sub", size, whole), 0.5)
    b.emit("elementwise_mul", b.emit("elementwise_add", whole, carry), b.emit("sign", x), out=out)
    return True


@_rewrite(
    *(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "pow", "max", "min")),
    *("elementwise_mod", "elementwise_floordiv", "equal", "not_equal", "less_than"),
    *("less_equal", "greater_than", "greater_equal"),
)
def _binary(b: Builder, op: Op) -> bool:
    (x,), (y,), (out,) = op.input("X"), op.input("Y"), op.output("Out")
    axis, rank = op.attr("axis"), max(b.rank(x), b.rank(y))
    small = x if b.rank(x) < b.rank(y) else y
    if axis != -1 and axis + b.rank(small) > rank:
        # Only lengths of 1 may hang over the end.
        kept = b.emit("reshape2", small, shape=[0] * (rank - axis))
        x, y = (kept, y) if small == x else (x, kept)
    elif b.modern and axis != -1 and not op.type.startswith("elementwise_"):
        # Paddle 2 has no axis in comparisons.
        shape = aligned_shape(b.shape(small), rank, axis) or ()
        padded = (
            b.emit(
                "unsqueeze2", small, axes=[*range(axis), *range(axis + b.rank(small), len(shape))]
            )
            if b.rank(small) < rank
            else small
        )
        x, y, axis = (padded, y, -1) if small == x else (x, padded, -1)
    if b.modern and b.dtype(x) not in _FLOATS and op.type.endswith(("_mod", "_floordiv")):
        # Paddle 2 rounds these down, and only its plain division toward zero.
        if op.type == "elementwise_floordiv":
            b.emit("elementwise_div", x, y, out=out, axis=axis)
            return True
        quotient = b.emit("elementwise_div", x, y, axis=axis)
        taken = b.emit("elementwise_mul", quotient, y, axis=axis if b.rank(y) < rank else -1)
        b.emit("elementwise_sub", x, taken, out=out, axis=axis if b.rank(x) < rank else -1)
    else:
        b.emit(op.type, x, y, out=out, axis=axis)
    return True


@_rewrite(*(f"reduce_{how}" for how in ("sum", "mean", "prod", "max", "min", "all", "any")))
def _reduction(b: Builder, op: Op) -> bool:
    """Paddle 1.8 is wrong when every axis is listed, and reads no axes as all."""
    x, out = _ends(op)
    rank = b.rank(x)
    axes = sorted(range(rank) if op.attr("reduce_all") else {a % rank for a in op.attr("dim")})
    if not axes:
        b.emit("assign", x, out=out)
        return True
    return _with(b, op, dim=axes, reduce_all=len(axes) == rank)


def _clamped(position: int) -> int:
    return max(-_END, min(position, _END))


@_rewrite("slice", "strided_slice")
def _slice(b: Builder, op: Op) -> bool:
    """Paddle's strided slices clamp and count wrongly, so they get only whole axes to step over."""
    if len(op.input_arg_names) > 1:
        return False
    x, out = _ends(op)
    rank = b.rank(x)
    axes = [axis % rank for axis in op.attr("axes")]
    dropped = sorted(axis % rank for axis in op.attr("decrease_axis"))
    steps = op.attr("strides") if op.type == "strided_slice" else [1] * len(axes)
    starts, ends, backward, stepped = [], [], [], {}
    for axis, start, end, step in zip(axes, op.attr("starts"), op.attr("ends"), steps, strict=True):
        if axis in dropped:
            end, step = (start + 1) or _END, 1
        elif step < 0:
            backward.append(axis)
            start, end, step = -1 - start, _END if end == -1 else -1 - end, -step
        starts.append(_clamped(start))
        ends.append(_clamped(end))
        if step > 1:
            stepped[axis] = step
    for axis in backward:
        x = b.emit("strided_slice", x, axes=[axis], starts=[-1], ends=[-_END], strides=[-1])
    for axis, step in stepped.items():
        at = axes.index(axis)
        x = b.emit("slice", x, axes=[axis], starts=[starts[at]], ends=[ends[at]])
        x = b.emit("strided_slice", x, axes=[axis], starts=[0], ends=[_END // 2], strides=[step])
        starts[at], ends[at] = 0, _END
    if axes:
        b.emit("slice", x, out=out, axes=axes, starts=starts, ends=ends, decrease_axis=dropped)
    else:
        b.emit("assign", x, out=out)
    return True


def _spread_like(b: Builder, x: str, other: str) -> str:
    """`x`, with its batch axes broadcast against those of `other`."""
    rank = b.rank(other)
    corner = b.emit("slice", other, axes=[rank - 2, rank - 1], starts=[0, 0], ends=[1, 1])
    return b.emit("elementwise_add", x, b.emit("fill_any_like", corner, value=0.0))


@_rewrite("matmul")
def _matmul(b: Builder, op: Op) -> bool:
    """This operator does not broadcast batch axes in any Paddle."""
    (x,), (y,) = op.input("X"), op.input("Y")
    if min(b.rank(x), b.rank(y)) < 3 or b.shape(x)[:-2] == b.shape(y)[:-2]:
        return False
    b.add(replace(op, inputs={"X": [_spread_like(b, x, y)], "Y": [_spread_like(b, y, x)]}))
    return True


@_rewrite("softmax_with_cross_entropy")
def _softmax_loss(b: Builder, op: Op) -> bool:
    """Paddle caps the loss at 64."""
    (logits,), (label,) = op.input("Logits"), op.input("Label")
    rank, dtype = b.rank(logits), b.dtype(logits)
    axis = op.attr("axis") % rank

    def reduced(how: str, x: str, out: str = "") -> str:
        return b.emit(how, x, out=out, dim=[axis], keep_dim=True, reduce_all=rank == 1)

    shifted = b.emit("elementwise_sub", logits, reduced("reduce_max", logits))
    powers = b.emit("exp", shifted)
    total = reduced("reduce_sum", powers)
    for out in op.output("Softmax"):
        b.emit("elementwise_div", powers, total, out=out)
    surprise = b.scale(b.emit("elementwise_sub", shifted, b.emit("log", total)), -1)
    # Finite, so that a masked class adds nothing.
    largest = 65504.0 if dtype == VarType.FP16 else 3.4e38
    surprise = b.emit("clip", surprise, min=0.0, max=largest)
    weights = label
    if not op.attr("soft_label"):
        if (classes := b.shape(logits)[axis]) < 0:
            raise Inexpressible("the number of classes is not fixed")
        counted = b.compare("not_equal", label, op.attr("ignore_index"))
        order = [*range(axis), *range(axis + 1, rank), axis]
        column = b.emit("transpose2", b.emit("elementwise_mul", label, counted), axis=order)
        hot = b.cast(b.emit("one_hot", column, depth=classes), dtype)
        hot = b.emit("transpose2", hot, axis=[order.index(i) for i in range(rank)])
        weights = b.emit("elementwise_mul", hot, b.cast(counted, dtype))
    for out in op.output("Loss"):
        reduced("reduce_sum", b.emit("elementwise_mul", weights, surprise), out)
    return True


def trains(op: Op) -> bool:
    """Whether the operator is in training mode."""
    if op.type == "batch_norm":
        flags = "is_test", "use_global_stats", "trainable_statistics"
        return uses_batch_statistics(*map(op.attr, flags))
    return op.type == "dropout" and not op.attr("is_test") and op.attr("dropout_prob") > 0


@_rewrite("batch_norm")
def _batch_norm(b: Builder, op: Op) -> bool:
    """Paddle's predictor would switch one in training mode to the stored statistics."""
    if not trains(op):
        return _with(b, op, is_test=True, use_global_stats=False, trainable_statistics=False)
    (x,), (out,) = op.input("X"), op.output("Y")
    axis = channel_axis(b.rank(x), op.attr("data_layout"))
    others = [i for i in range(b.rank(x)) if i != axis]
    if math.prod(b.shape(x)[i] for i in others) == 1:
        b.emit("assign", x, out=out)
        return True
    centred = b.emit("elementwise_sub", x, b.emit("reduce_mean", x, dim=others), axis=axis)
    variance = b.emit("reduce_mean", b.emit("square", centred), dim=others)
    deviation = b.emit("sqrt", b.scale(variance, bias=op.attr("epsilon")))
    factor = b.emit("elementwise_div", op.input("Scale"), deviation)
    scaled = b.emit("elementwise_mul", centred, factor, axis=axis)
    b.emit("elementwise_add", scaled, op.input("Bias"), out=out, axis=axis)
    return True


@_rewrite("fill_any_like")
def _fill_like(b: Builder, op: Op) -> bool:
    """Its value is a float32 in the file, which Paddle also wants to be finite."""
    x, out = _ends(op)
    if abs(op.attr("value")) <= 2**24:
        return False
    value = b.emit("fill_constant", shape=[1], dtype=int(b.dtype(x)), value=op.attr("value"))
    b.emit("elementwise_add", b.emit("fill_any_like", x, value=0.0), value, out=out)
    return True


@_rewrite("scale")
def _integer_scale(b: Builder, op: Op) -> bool:
    """A float32 attribute cannot hold a large integer."""
    x, out = _ends(op)
    steps = [("elementwise_mul", op.attr("scale")), ("elementwise_add", op.attr("bias"))]
    if b.dtype(x) in _FLOATS or all(abs(value) <= 2**24 for _, value in steps):
        return False
    for last, (type, value) in enumerate(steps if op.attr("bias_after_scale") else steps[::-1]):
        number = b.emit("fill_constant", shape=[1], dtype=int(b.dtype(x)), value=value)
        x = b.emit(type, x, number, out=out if last else "")
    return True
