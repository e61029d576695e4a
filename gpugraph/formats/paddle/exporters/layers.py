"""Rewrites of reductions, products, pooling, resizing and normalisation."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.errors import TraceWarning
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import (
    END,
    broadcast,
    input_and_output,
    rewrite,
    with_attributes,
)
from gpugraph.graph.control import every_op
from gpugraph.graph.program import Op, Program
from gpugraph.ops.nn.norms import channel_axis, uses_batch_statistics


@rewrite(*(f"reduce_{how}" for how in ("sum", "mean", "prod", "max", "min", "all", "any")))
def _reduction(b: Builder, op: Op) -> bool:
    """Paddle 1.8 is wrong when every axis is listed, and reads no axes as all."""
    x, out = input_and_output(op)
    rank = b.rank(x)
    axes = sorted(range(rank) if op.attr("reduce_all") else {a % rank for a in op.attr("dim")})
    if not axes:
        b.emit("assign", x, out=out)
        return True
    return with_attributes(b, op, dim=axes, reduce_all=len(axes) == rank)


def _spread_like(b: Builder, x: str, other: str) -> str:
    """`x`, with its batch axes broadcast against those of `other`."""
    rank = b.rank(other)
    corner = b.emit("slice", other, axes=[rank - 2, rank - 1], starts=[0, 0], ends=[1, 1])
    return broadcast(b, x, corner)


@rewrite("matmul")
def _matmul(b: Builder, op: Op) -> bool:
    """This operator does not broadcast batch axes in any Paddle."""
    (x,), (y,) = op.input("X"), op.input("Y")
    if min(b.rank(x), b.rank(y)) < 3 or b.shape(x)[:-2] == b.shape(y)[:-2]:
        return False
    b.add(replace(op, inputs={"X": [_spread_like(b, x, y)], "Y": [_spread_like(b, y, x)]}))
    return True


@rewrite("softmax_with_cross_entropy")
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
        hot = b.emit(
            "one_hot_v2", b.emit("reshape2", column, shape=[0] * (rank - 1) or [1]), depth=classes
        )
        hot = b.cast(hot if rank > 1 else b.emit("reshape2", hot, shape=[classes]), dtype)
        hot = b.emit("transpose2", hot, axis=[order.index(i) for i in range(rank)])
        weights = b.emit("elementwise_mul", hot, b.cast(counted, dtype))
    for out in op.output("Loss"):
        reduced("reduce_sum", b.emit("elementwise_mul", weights, surprise), out)
    return True


@rewrite("sigmoid_cross_entropy_with_logits")
def _sigmoid_loss(b: Builder, op: Op) -> bool:
    """Paddle cuts off a label's fraction before it looks for ignored ones."""
    (x,), (label,), (out,) = op.input("X"), op.input("Label"), op.output("Out")
    if op.attr("ignore_index") != 0:
        return False
    counted = b.compare("greater_than", b.emit("abs", label), 0)
    kept = "" if op.attr("normalize") else out
    loss = b.emit("elementwise_mul", b.emit(op.type, x, label, ignore_index=END), counted, out=kept)
    if op.attr("normalize"):
        count = b.emit("clip", b.emit("reduce_sum", counted, reduce_all=True), min=1.0, max=3e38)
        b.emit("elementwise_div", loss, count, out=out)
    return True


@rewrite("nearest_interp", "bilinear_interp", "bicubic_interp", "trilinear_interp")
def _resize(b: Builder, op: Op) -> bool:
    """Given a scale, Paddle 2 steps by it, and not by the ratio of the sizes that it leads to."""
    if not b.modern or op.input("OutSize") or op.input("SizeTensor"):
        return False
    (x,), first = op.input("X"), 1 if op.attr("data_layout") == "NHWC" else 2
    if op.type == "trilinear_interp" and not op.input("Scale") and op.attr("scale") <= 0:
        # Paddle 3 would take a lone pixel from the centre, and not from the start.
        for axis, name in enumerate(("out_d", "out_h", "out_w"), first):
            x = b.part(x, axis, 0, 1) if op.attr(name) == 1 else x
        b.add(replace(op, inputs={"X": [x]}))
        return True
    if not op.input("Scale") and (op.attr("scale") <= 0 or op.attr("scale") % 1 == 0):
        return False
    image = b.part(b.emit("shape", x), 0, first, first + b.rank(x) - 2)
    old = b.cast(image, VarType.FP32)
    scale = op.input("Scale") or b.number(op.attr("scale"), VarType.FP32)
    size = b.cast(b.emit("elementwise_mul", old, scale), VarType.INT32)
    b.add(replace(op, inputs={"X": [x], "OutSize": [size]}))
    return True


def _mean_padded_same(b: Builder, op: Op) -> bool:
    """The exclusive mean, times the share of each window that lies in the image."""
    (x, out), attrs = input_and_output(op), op.all_attrs()
    if attrs["ceil_mode"]:
        raise Inexpressible("an inclusive mean with ceil_mode and SAME padding")
    size, channels = attrs["ksize"], b.rank(x) - 1 if attrs["data_format"].endswith("C") else 1
    plane = b.emit("slice", x, axes=[0, channels], starts=[0, 0], ends=[1, 1])
    window = b.emit(
        "fill_constant", shape=[1, 1, *size], dtype=int(b.dtype(x)), value=1 / math.prod(size)
    )
    alike = {name: attrs[name] for name in ("strides", "padding_algorithm", "data_format")}
    ones = b.emit("fill_any_like", plane, value=1.0)
    shares = b.emit(op.type.replace("pool", "conv"), ones, window, **alike)
    attrs["exclusive"] = True
    b.emit("elementwise_mul", b.emit(op.type, x, **attrs), shares, out=out)
    return True


def _inclusive_mean(b: Builder, op: Op) -> bool:
    """Paddle 2 does not count what overhangs the padding, so that is padded beforehand."""
    x, out = input_and_output(op)
    attrs, layout = op.all_attrs(), op.attr("data_format")
    if attrs["padding_algorithm"] == "SAME":
        return _mean_padded_same(b, op)
    last = layout.endswith("C")
    count = b.rank(x) - 2
    given = [0] * count if attrs["padding_algorithm"] == "VALID" else attrs["paddings"]
    sides = [side for side in given for _ in range(2 * count // len(given))]
    padded, small = list(sides), False
    for axis, (k, stride) in enumerate(zip(attrs["ksize"], attrs["strides"], strict=True)):
        padded[2 * axis + 1] += (stride - 1) * attrs["ceil_mode"]
        # With a stride, an image that is smaller than the window still gives one.
        if stride > 1 and sum(padded[2 * axis : 2 * axis + 2]) < k - 1:
            padded[2 * axis + 1], small = k - 1, True
    if padded == sides and sides[::2] == sides[1::2]:
        return False
    attrs |= {"paddings": [0] * count, "ceil_mode": False}
    around = [0, 0, *padded, 0, 0] if last else [0, 0, 0, 0, *padded]
    means = b.emit(op.type, b.emit("pad", x, paddings=around), out="" if small else out, **attrs)
    if small:  # on a larger image, that much padding gives windows to spare
        shape = b.emit("shape", b.emit(op.type, x, **op.attrs))
        b.emit("crop_tensor", means, shape, out=out, shape=[-1] * b.rank(x))
    return True


@rewrite("pool2d", "pool3d")
def _pool(b: Builder, op: Op) -> bool:
    sliding = not (op.attr("adaptive") or op.attr("global_pooling"))
    if b.modern and sliding and op.attr("pooling_type") == "avg" and not op.attr("exclusive"):
        return _inclusive_mean(b, op)
    # The operator that takes adaptive maxima in Paddle has no channels-last form.
    if not (adaptive_maximum(op) and op.attr("data_format").endswith("C")):
        return False
    x, out = input_and_output(op)
    inner = range(1, b.rank(x) - 1)
    first = b.emit("transpose2", x, axis=[0, b.rank(x) - 1, *inner])
    pooled = b.emit(op.type, first, **{**op.attrs, "data_format": "NCHW"})
    b.emit("transpose2", pooled, out=out, axis=[0, *(axis + 1 for axis in inner), 1])
    return True


@rewrite("affine_grid")
def _affine_grid(b: Builder, op: Op) -> bool:
    """Paddle divides by one less than the grid's height and width, so it gets two at least."""
    theta, (out,), shape = op.input("Theta"), op.output("Output"), op.attr("output_shape")
    bounds: dict[str, Any] = {"axes": [1, 2], "starts": [0, 0]}
    if given := op.input("OutputShape"):
        sizes = b.cast(given[0], VarType.INT32)
        grid = b.emit(op.type, theta, b.emit("elementwise_max", sizes, b.number(2)))
        inputs = {"Input": [grid], "EndsTensor": [b.part(sizes, 0, 2, 4)]}
        b.add(Op("slice", inputs, {"Out": [out]}, {**bounds, "ends": [-1, -1]}))
    elif 1 in shape[2:]:
        grid = b.emit(op.type, theta, output_shape=[max(n, 2) for n in shape])
        b.emit("slice", grid, out=out, ends=shape[2:], **bounds)
    return bool(given) or 1 in shape[2:]


def adaptive_maximum(op: Op) -> bool:
    pools = op.type in ("pool2d", "pool3d")
    return bool(pools and op.attr("adaptive") and op.attr("pooling_type") == "max")


def _trains(op: Op) -> bool:
    """Whether the operator is in training mode."""
    if op.type == "batch_norm":
        flags = "is_test", "use_global_stats", "trainable_statistics"
        return uses_batch_statistics(*map(op.attr, flags))
    return op.type == "dropout" and not op.attr("is_test") and op.attr("dropout_prob") > 0


def warn_of_training(program: Program, done: str, stacklevel: int) -> None:
    if training := sorted({op.type for op in every_op(program) if _trains(op)}):
        warnings.warn(
            f"the program is {done} with {' and '.join(training)} in training mode; call eval() "
            "before tracing a layer for inference",
            TraceWarning,
            stacklevel=stacklevel + 1,
        )


@rewrite("batch_norm")
def _batch_norm(b: Builder, op: Op) -> bool:
    """Paddle's predictor would switch one in training mode to the stored statistics."""
    if not _trains(op):
        return with_attributes(
            b, op, is_test=True, use_global_stats=False, trainable_statistics=False
        )
    (x,), (out,) = op.input("X"), op.output("Y")
    axis = channel_axis(b.rank(x), op.attr("data_layout"))
    others = [i for i in range(b.rank(x)) if i != axis]
    centred = b.emit("elementwise_sub", x, b.emit("reduce_mean", x, dim=others), axis=axis)
    variance = b.emit("reduce_mean", b.emit("square", centred), dim=others)
    deviation = b.emit("sqrt", b.scale(variance, bias=op.attr("epsilon")))
    factor = b.emit("elementwise_div", op.input("Scale"), deviation)
    scaled = b.emit("elementwise_mul", centred, factor, axis=axis)
    y = b.emit("elementwise_add", scaled, op.input("Bias"), axis=axis)
    # A single value per channel passes through unchanged.
    count = b.emit("reduce_sum", b.emit("fill_any_like", x, value=1.0), dim=others)
    single = b.compare("equal", count, 1)
    change = b.emit("elementwise_mul", b.emit("elementwise_sub", x, y), single, axis=axis)
    b.emit("elementwise_add", y, change, out=out)
    return True
