"""Rewrites of activations, arithmetic and comparisons."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder
from gpugraph.formats.paddle.exporters.rewrites import (
    broadcast,
    input_and_output,
    rewrite,
)
from gpugraph.graph.program import Op

_FLOATS = (VarType.FP16, VarType.FP32, VarType.FP64)


@rewrite("leaky_relu", "elu")
def _steep_rectifier(b: Builder, op: Op) -> bool:
    """Paddle takes the larger of the two branches, which is right only for a gentle slope."""
    x, out = input_and_output(op)
    if 0 <= op.attr("alpha") <= 1:
        return False
    below = b.scale(b.emit("relu", b.scale(x, -1)), -1)
    below = b.emit("elu", below) if op.type == "elu" else below
    b.emit("elementwise_add", b.emit("relu", x), b.scale(below, op.attr("alpha")), out=out)
    return True


@rewrite("relu6", "hard_swish", "swish")
def _tuned_activation(b: Builder, op: Op) -> bool:
    """Paddle 2 ignores their attributes."""
    x, out = input_and_output(op)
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


@rewrite("mish")
def _mish(b: Builder, op: Op) -> bool:
    """Each Paddle cuts corners of its own beyond the threshold, which show if that is low."""
    (x, out), threshold = input_and_output(op), op.attr("threshold")
    if threshold >= 20:
        return False
    soft = b.emit("softplus", x)
    if threshold > 0:
        gap = b.emit("elementwise_sub", x, soft)
        gap = b.emit("elementwise_mul", gap, b.compare("greater_than", x, threshold))
        soft = b.emit("elementwise_add", soft, gap)
    b.emit("elementwise_mul", x, b.emit("tanh", soft), out=out)
    return True


@rewrite("round")
def _round(b: Builder, op: Op) -> bool:
    """Halves go away from 0."""
    x, out = input_and_output(op)
    size = b.emit("abs", x)
    whole = b.emit("floor", size)
    carry = b.compare("greater_equal", b.emit("elementwise_sub", size, whole), 0.5)
    b.emit("elementwise_mul", b.emit("elementwise_add", whole, carry), b.emit("sign", x), out=out)
    return True


@rewrite("logical_and", "logical_or", "logical_xor")
def _logical(b: Builder, op: Op) -> bool:
    """They do not broadcast in Paddle 1.8."""
    (x,), (y,) = op.input("X"), op.input("Y")
    if b.modern or b.same_shape(x, y):
        return False
    b.add(replace(op, inputs={"X": [broadcast(b, x, y)], "Y": [broadcast(b, y, x)]}))
    return True


@rewrite(
    *(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "pow", "max", "min")),
    *("elementwise_mod", "elementwise_floordiv", "equal", "not_equal", "less_than"),
    *("less_equal", "greater_than", "greater_equal"),
)
def _binary(b: Builder, op: Op) -> bool:
    (x,), (y,), (out,) = op.input("X"), op.input("Y"), op.output("Out")
    axis, rank = op.attr("axis"), max(b.rank(x), b.rank(y))
    swapped = b.rank(x) < b.rank(y)
    small = x if swapped else y
    overhang = set(b.shape(small)[max(rank - axis, 0) :])
    if b.rank(small) == rank and (b.shape(x) == b.shape(y) or overhang != {1}):
        axis = -1  # operands of one shape need none
    if axis >= rank:
        small, axis = b.emit("reshape2", small, shape=[1]), -1
    elif axis != -1 and axis + b.rank(small) > rank:
        # Only lengths of 1 may hang over the end.
        small = b.emit("reshape2", small, shape=[0] * (rank - axis))
    compares = not op.type.startswith("elementwise_")
    if b.rank(small) < rank and (swapped or (compares and axis != -1)):
        # Paddle 1.8 may exchange the operands if X has fewer axes; 2 has no axis in comparisons.
        start = rank - b.rank(small) if axis == -1 else axis
        added = [*range(start), *range(start + b.rank(small), rank)]
        small = b.emit("unsqueeze2", small, axes=added)
    x, y = (small, y) if swapped else (x, small)
    axis = -1 if b.rank(small) == rank else axis
    if compares and not b.modern and set(b.shape(y)) != {1} and not b.same_shape(x, out):
        # In Paddle 1.8 the result has the shape of X.
        x = broadcast(b, x, y, axis)
    if b.modern and b.dtype(x) not in _FLOATS and op.type.endswith(("_mod", "_floordiv")):
        # Paddle 2 rounds these down, and only its plain division toward zero.
        if op.type == "elementwise_floordiv":
            b.emit("elementwise_div", x, y, out=out, axis=axis)
        else:
            quotient = b.emit("elementwise_div", x, y, axis=axis)
            b.emit("elementwise_sub", x, b.emit("elementwise_mul", quotient, y, axis=axis), out=out)
    elif b.modern and op.type in ("equal", "not_equal") and b.dtype(x) in _FLOATS[1:]:
        # Paddle 3 allows no difference of 1e-8.
        gap = b.emit("abs", b.emit("elementwise_sub", x, y))
        limit = b.number(1e-8, b.dtype(x))
        near = b.emit("less_than", gap, limit)
        same = b.emit("equal", x, y)
        either = b.emit("logical_or", near, same, out=out if op.type == "equal" else "")
        if op.type == "not_equal":
            b.emit("logical_not", either, out=out)
    else:
        b.emit(op.type, x, y, out=out, axis=axis)
    return True


@rewrite("fill_any_like")
def _fill_like(b: Builder, op: Op) -> bool:
    """Its value is a float32 in the file, which Paddle also wants to be finite."""
    x, out = input_and_output(op)
    if abs(op.attr("value")) <= 2**24:
        return False
    value = b.number(op.attr("value"), b.dtype(x))
    b.emit("elementwise_add", b.emit("fill_any_like", x, value=0.0), value, out=out)
    return True


@rewrite("scale")
def _exact_scale(b: Builder, op: Op) -> bool:
    """A float32 attribute cannot hold a large integer, nor every float64."""
    x, out = input_and_output(op)
    steps = [("elementwise_mul", op.attr("scale")), ("elementwise_add", op.attr("bias"))]
    small = all(abs(value) <= 2**24 for _, value in steps)
    if b.dtype(x) == VarType.FP64:
        small = small and all(float(np.float32(value)) == value for _, value in steps)
    if small or b.dtype(x) in _FLOATS[:2] or op.input("ScaleTensor"):
        return False
    for last, (type, value) in enumerate(steps if op.attr("bias_after_scale") else steps[::-1]):
        number = b.number(value, b.dtype(x))
        x = b.emit(type, x, number, out=out if last else "")
    return True
