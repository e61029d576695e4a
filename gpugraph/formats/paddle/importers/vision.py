"""Adapters for convolution, pooling, padding and sampling."""

from __future__ import annotations

import math
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers import volumes
from gpugraph.formats.paddle.importers.arithmetic import rounded
from gpugraph.formats.paddle.importers.builder import (
    INT32_MAX,
    Builder,
    Computed,
    ImportedVar,
    Unsupported,
    typed,
)
from gpugraph.formats.paddle.importers.expressions import Expr, number
from gpugraph.formats.paddle.importers.movement import shape_of
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, renamed
from gpugraph.ops.declare import OPERATORS

renamed("depthwise_conv2d", "conv2d")

_EVERY_OTHER_CHANNEL = {"axes": [1], "starts": [0], "ends": [INT32_MAX], "strides": [2]}
#: For a norm that has no scale or bias, since Paddle 1.8 wants both.
_NO_CHANGE = {"Scale": 1.0, "Bias": 0.0}


def _sides(n: Node, axes: int) -> list[int]:
    paddings = n.get("paddings", "Sequence[int]", [0] * axes)
    if len(paddings) not in (axes, 2 * axes):
        raise Unsupported(f"paddings has {len(paddings)} numbers")
    return [side for side in paddings for _ in range(2 * axes // len(paddings))]


def _zero_padded(g: Builder, x: ImportedVar, sides: list[int], layout: object) -> ImportedVar:
    last = str(layout).endswith("C")
    if len(sides) == 4:
        return g.op("pad2d", x, paddings=sides, data_format="NHWC" if last else "NCHW")
    return g.op("pad", x, paddings=[0, 0, *sides, 0, 0] if last else [0, 0, 0, 0, *sides])


@adapter("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def _conv_transpose(g: Builder, n: Node) -> Result:
    ours, axes = n.type.removeprefix("depthwise_"), 3 if "3d" in n.type else 2
    extra = n.get("output_padding", "Sequence[int]", [])
    if not any(extra) or n.attrs.get("output_size"):
        return n.direct(g, ours)
    if len(extra) != axes or n.attrs.get("padding_algorithm", "EXPLICIT") != "EXPLICIT":
        raise Unsupported(f"output_padding={extra} is supported only with paddings in numbers")
    # The extra rows are those that the padding would have cut off, and after them zeros.
    cut, layout = _sides(n, axes), n.attrs.get("data_format", "NCHW")
    cut[1::2] = [after - more for after, more in zip(cut[1::2], extra, strict=True)]
    (out,) = n.direct(g, ours, paddings=[max(side, 0) for side in cut])["Output"]
    zeros = [max(-side, 0) for side in cut]
    return _zero_padded(g, out, zeros, layout) if any(zeros) else out


def _pooled(g: Builder, n: Node, type: str, **attrs: object) -> dict[str, list[ImportedVar]]:
    results = n.direct(g, type, **attrs)
    given = g.steps[-1].attrs
    # Paddle exports a size of None as the input's length, which is -1 if that is free.
    if not given.get("global_pooling") and min(given["ksize"], default=0) < 1:
        raise Unsupported(f"ksize is {given['ksize']}, expected positive sizes")
    return results


def _mean_padded_same(g: Builder, n: Node) -> ImportedVar:
    """Where the padding is odd, the last window has one element fewer on that axis."""
    if n.attrs.get("ceil_mode"):
        raise Unsupported("ceil_mode is not supported with padding='SAME' and exclusive=False")
    x = n.peek()
    (out,) = _pooled(g, n, n.type)["Out"]
    attrs = OPERATORS[n.type].defaults | g.steps[-1].attrs
    first, one = 1 if attrs["data_format"].endswith("C") else 2, g.number(1)
    windows = zip(attrs["ksize"], attrs["strides"], strict=False)
    for axis, (size, stride) in enumerate(windows, first):
        if size == 1 or (stride == 1 and size % 2):
            continue
        last = g.op("elementwise_sub", g.length(x, axis), one)
        covered = g.op("elementwise_mod", last, g.number(stride))
        padding = g.op("elementwise_sub", g.number(size - 1), covered)
        odd = g.op("elementwise_mod", g.op("elementwise_max", padding, g.number(0)), g.number(2))
        count = g.length(out, axis)
        at_end = g.op("equal", g.counting(count), g.op("elementwise_sub", count, one))
        short = g.cast(g.op("elementwise_mul", g.cast(at_end, VarType.INT32), odd), x.dtype)
        out = g.op(
            "elementwise_div", out, g.op("scale", short, scale=-1 / size, bias=1.0), axis=axis
        )
    return out


@adapter("pool2d", "pool3d")
def _pool(g: Builder, n: Node) -> Result:
    """From Paddle 2 on, a mean counts the padding, but not where a window overhangs that.

    It also takes the padding after an axis to be no more than that before.
    """
    attrs, axes = n.attrs, 3 if n.type == "pool3d" else 2
    sliding = not attrs.get("adaptive") and not attrs.get("global_pooling")
    inclusive = attrs.get("pooling_type") == "avg" and not attrs.get("exclusive", True)
    if n.release < (2, 0) or not (sliding and inclusive):
        return _pooled(g, n, n.type)
    algorithm = attrs.get("padding_algorithm", "EXPLICIT")
    if algorithm == "SAME":
        return _mean_padded_same(g, n)
    sides = _sides(n, axes) if algorithm != "VALID" else [0] * 2 * axes
    counted = [min(side, sides[i - i % 2]) for i, side in enumerate(sides)]
    if counted == sides and attrs.get("strides", [1] * axes) == [1] * axes:
        return _pooled(g, n, n.type, paddings=sides)
    if any(counted):
        n.inputs["X"] = [_zero_padded(g, n.input(), counted, attrs.get("data_format"))]
    rest = [side - part for side, part in zip(sides, counted, strict=True)]
    return _pooled(g, n, n.type, paddings=rest, exclusive=True)


@adapter("max_pool2d_with_index", "max_pool3d_with_index")
def _max_pool(g: Builder, n: Node) -> Result:
    """The plain pool is faster, so the other stays in the program only if its mask is read."""
    if n.attrs.get("dilations") in ([1, 1], [1, 1, 1]):
        n.ignore("dilations")
    twin = replace(n, inputs=dict(n.inputs), attrs=dict(n.attrs))
    results = _pooled(g, n, "pool3d" if "3d" in n.type else "pool2d", pooling_type="max")
    if twin.attrs.pop("ceil_mode", False) and not twin.attrs.get("adaptive"):
        return {**results, "Mask": _overhanging_mask(g, twin, results["Out"][0])}
    return {**results, "Mask": twin.direct(g, n.type)["Mask"]}


def _overhanging_mask(g: Builder, n: Node, pooled: ImportedVar) -> ImportedVar:
    """The mask of an input that is padded at its ends, renumbered for the one that is not."""
    x, strides = Expr(g, n.input()), typed("strides", n.attrs.get("strides"), "Sequence[int]")
    sides = [0] * 4 + [side for stride in strides for side in (0, stride - 1)]
    padded = x.op("pad", paddings=sides, pad_value=-math.inf)
    n.inputs["X"] = [padded.var]
    rest = Expr(g, n.direct(g, n.type)["Mask"][0])
    mask, step = rest.filled(0), number(g, 1)
    for axis in reversed(range(2, x.var.rank)):
        mask = mask + rest % padded.length(axis) * step
        rest, step = rest // padded.length(axis), step * x.length(axis)
    axes = list(range(x.var.rank))
    return mask.op("slice", axes=axes, starts=[0] * len(axes), ends=shape_of(g, pooled)).var


@adapter("batch_norm", "sync_batch_norm")
def _batch_norm(g: Builder, n: Node) -> Result:
    for slot, value in _NO_CHANGE.items():
        if not n.inputs.get(slot):
            n.inputs[slot] = [g.op("fill_any_like", n.peek("Mean"), value=value)]
    return n.direct(g, "batch_norm")


@adapter("inplace_abn")
def _activated_batch_norm(g: Builder, n: Node) -> Result:
    kind, alpha = n.get("activation", "str", "") or "identity", n.get("alpha", "float", 0.1)
    if kind not in ("identity", "leaky_relu", "elu"):
        raise Unsupported(f"the activation {kind[:20]!r} is unknown")
    n.ignore("use_sync_bn")
    (out,) = n.direct(g, "batch_norm")["Y"]
    return out if kind == "identity" else g.op(kind, out, alpha=alpha)


@adapter("root_mean_square_norm")
def _rms_norm(g: Builder, n: Node) -> Result:
    x, count = Expr(g, n.input()), len(n.get("normalized_shape", "Sequence[int]", [])) or 1
    wide = x.cast(VarType.FP32) if x.var.dtype == VarType.FP16 else x
    mean = (wide * wide).op("reduce_mean", dim=list(range(-count, 0)), keep_dim=True)
    out = wide * (mean + float(n.get("epsilon", "float", 1e-5))).op("rsqrt")
    for scale in n.many("Scale"):
        out = out * Expr(g, scale).cast(out.var.dtype)
    return out.cast(x.var.dtype).var


@adapter("instance_norm", "group_norm")
def _norm_in_groups(g: Builder, n: Node) -> Result:
    x = n.peek()
    axis = x.rank - 1 if n.attrs.get("data_layout") == "NHWC" else 1
    dtype = VarType.FP64 if x.dtype == VarType.FP64 else VarType.FP32
    for slot, value in _NO_CHANGE.items():
        if not n.inputs.get(slot):
            shape = g.sizes([g.length(x, axis)])
            n.inputs[slot] = [g.op("fill_constant", shape=shape, dtype=int(dtype), value=value)]
    return n.direct(g, n.type)


def _channels_first(g: Builder, n: Node, type: str, **attrs: int) -> Result:
    """An operator that takes only NCHW in Paddle 1.8, on the layout that `n` names."""
    x = n.input()
    last = n.get("data_format", "str", "NCHW").endswith("C") and x.rank > 2
    axes = list(range(1, x.rank - 1))
    n.inputs["X"] = [g.op("transpose2", x, axis=[0, x.rank - 1, *axes]) if last else x]
    (out,) = n.direct(g, type, **attrs)["Out"]
    return g.op("transpose2", out, axis=[0, *(a + 1 for a in axes), 1]) if last else out


@adapter("affine_channel")
def _affine_channel(g: Builder, n: Node) -> Result:
    layout = n.get("data_layout", "str", "AnyLayout")
    return n.direct(g, "affine_channel", data_layout="NHWC" if layout == "AnyLayout" else layout)


@adapter("prelu", "pixel_shuffle", "temporal_shift")
def _any_layout(g: Builder, n: Node) -> Result:
    if n.attrs.get("mode") == "element":
        n.ignore("data_format")
    return _channels_first(g, n, n.type)


@adapter("channel_shuffle")
def _channel_shuffle(g: Builder, n: Node) -> Result:
    return _channels_first(g, n, "shuffle_channel", group=n.get("groups", "int"))


def _extended(
    g: Builder, x: ImportedVar, axis: int, before: ImportedVar, after: ImportedVar, mode: str
) -> ImportedVar:
    """`x` with copies of its own elements around one axis."""
    length = g.length(x, axis)
    steps = g.counting(g.op("elementwise_add", g.op("elementwise_add", before, length), after))
    index, last = g.op("elementwise_sub", steps, before), g.op("scale", length, bias=-1.0)
    if mode == "circular":
        index = g.op("elementwise_mod", g.op("elementwise_add", index, length), length)
    elif mode == "replicate":
        index = g.op("elementwise_min", g.op("elementwise_max", index, g.number(0)), last)
    else:
        index = g.op("elementwise_max", index, g.op("scale", index, scale=-1.0))
        back = g.op(
            "elementwise_add", g.op("scale", index, scale=-1.0), g.op("scale", last, scale=2.0)
        )
        index = g.op("elementwise_min", index, back)
    return g.taken(x, index, axis)


def _padded_by(
    g: Builder, x: ImportedVar, sides: list[ImportedVar], depth: int, mode: str, value: float
) -> ImportedVar:
    """For paddings that are computed, or negative. Each axis is gathered anew."""
    if mode == "constant":
        # Then the outermost elements, which are repeated, have the value.
        x = g.op(
            "pad", x, paddings=[0] * 2 * depth + [1] * 6 + [0, 0] * (2 - depth), pad_value=value
        )
        sides, mode = [g.op("scale", side, bias=-1.0) for side in sides], "replicate"
    for i in (2, 1, 0):
        x = _extended(g, x, depth + 2 - i, sides[2 * i], sides[2 * i + 1], mode)
    return x


@adapter("pad3d")
def _pad3d(g: Builder, n: Node) -> Result:
    """Paddle 2 pads images as volumes of depth 1."""
    x, widths = n.input(), n.sizes("paddings", "Paddings")
    mode, value = n.get("mode", "str", "constant"), n.get("value", "float", 0.0)
    last = n.get("data_format", "str", "NCDHW") == "NDHWC"
    computed, depth = isinstance(widths, Computed), 1 if last else 2
    if (widths.count not in (6, -1) if computed else len(widths) != 6) or x.rank != 5:
        raise Unsupported("expected five axes and six paddings")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise Unsupported(f"the mode {mode[:20]!r} is unknown")
    if computed:
        vector = g.joined([g.cast(each, VarType.INT32) for each in widths.values])
        return _padded_by(g, x, [g.part(vector, 0, i, i + 1) for i in range(6)], depth, mode, value)
    if min(widths) < 0:
        return _padded_by(g, x, list(map(g.number, widths)), depth, mode, value)
    sides = [*widths[2:4], *widths[:2]]
    if mode == "constant":
        around = [0] * 2 * depth + widths[4:] + sides + [0, 0] * last
        return g.op("pad", x, paddings=around, pad_value=value)
    if mode == "circular" or any(widths[4:]) or x.shape[depth] != 1:
        for i in range(3):
            if any(pair := widths[2 * i : 2 * i + 2]):
                x = _extended(g, x, depth + 2 - i, g.number(pair[0]), g.number(pair[1]), mode)
        return x
    image = g.op(
        "pad2d",
        g.op("squeeze2", x, axes=[depth]),
        paddings=sides,
        mode="reflect" if mode == "reflect" else "edge",
        data_format="NHWC" if last else "NCHW",
    )
    return g.op("unsqueeze2", image, axes=[depth])


# Sampling


def _nearest_pixels(
    g: Builder,
    x: ImportedVar,
    grid: ImportedVar,
    corners: bool,
    zeros: bool,
    release: tuple[int, int],
) -> ImportedVar:
    """They are read from the image with a border, which stands for all that lies outside."""
    sizes = g.cast(g.joined([g.length(x, 3), g.length(x, 2)]), grid.dtype)
    halves = g.op("scale", sizes, scale=0.5, bias=-0.5 * corners)
    spots = g.op("elementwise_mul", g.op("scale", grid, bias=1.0), halves)
    spots = rounded(g, spots if corners else g.op("scale", spots, bias=-0.5), release)
    spots = g.op("relu", g.op("scale", g.op("elementwise_min", spots, sizes), bias=1.0))
    pixels = g.cast(g.op("flip", spots, dims=[3]), VarType.INT32)
    blank = g.op("fill_any_like", g.part(pixels, 3, 0, 1))
    images = g.op("elementwise_add", blank, g.counting(g.length(grid, 0)), axis=0)
    x = g.op("pad2d", x, paddings=[1] * 4, mode="constant" if zeros else "edge")
    x = g.op("transpose2", x, axis=[0, 2, 3, 1])
    out = g.op("gather_nd", x, g.op("concat", [images, pixels], axis=3))
    return g.op("transpose2", out, axis=[0, 3, 1, 2])


@adapter("grid_sampler")
def _grid_sample(g: Builder, n: Node) -> Result:
    mode, outside = n.get("mode", "str", "bilinear"), n.get("padding_mode", "str", "zeros")
    x, grid, corners = n.input(), n.input("Grid"), n.get("align_corners", "bool", True)
    if x.rank not in (4, 5):
        raise Unsupported(f"its input has {x.rank} axes, expected images or volumes")
    if mode not in ("bilinear", "nearest"):
        raise Unsupported(f"the mode {mode[:20]!r} is unknown")
    if outside not in ("zeros", "border", "reflection"):
        raise Unsupported(f"the padding_mode {outside[:20]!r} is unknown")
    if outside == "reflection":
        # A triangular wave, which is the identity from -1 to 1.
        turns = g.op("floor", g.op("scale", grid, scale=0.25, bias=0.25))
        phase = g.op("elementwise_sub", grid, g.op("scale", turns, scale=4.0, bias=1.0))
        grid = g.op("scale", g.op("abs", phase), scale=-1.0, bias=1.0)
    if x.rank == 5:
        options = mode == "nearest", corners, outside != "zeros", n.release
        return volumes.sampled(Expr(g, x), Expr(g, grid), *options).var
    if outside != "zeros":
        grid = g.op("clip", grid, min=-1.0, max=1.0)
    if mode == "nearest":
        return _nearest_pixels(g, x, grid, corners, outside == "zeros", n.release)
    if not corners:
        # Then -1 and 1 are the image's edges, which lie inside the centres of a border.
        sizes = g.cast(g.joined([g.length(x, 3), g.length(x, 2)]), grid.dtype)
        shrink = g.op("elementwise_div", sizes, g.op("scale", sizes, bias=1.0))
        x = g.op("pad2d", x, paddings=[1] * 4, mode="constant" if outside == "zeros" else "edge")
        grid = g.op("elementwise_mul", grid, shrink)
    return g.op("grid_sampler", x, grid)


@adapter("affine_grid")
def _affine_grid(g: Builder, n: Node) -> Result:
    theta, size = n.input("Theta"), n.sizes("output_shape", "OutputShape")
    corners, lengths = n.get("align_corners", "bool", True), g.vector(size)
    if theta.shape[1:] == (3, 4) or lengths.shape == (5,):
        depth_to_width = [Expr(g, lengths).part(0, i, i + 1) for i in (2, 3, 4)]
        return volumes.affine_grid(Expr(g, theta), depth_to_width, corners).var
    if not corners:
        # Then the outermost pixels lie half a pixel inside -1 and 1.
        lengths = g.cast(lengths, theta.dtype)
        sides = g.joined([g.part(lengths, 0, 3, 4), g.part(lengths, 0, 2, 3)])
        shrink = g.op("elementwise_div", g.op("scale", sides, bias=-1.0), sides)
        theta = g.op("elementwise_mul", theta, g.joined([shrink, g.number(1, theta.dtype)]))
    return g.op("affine_grid", theta, output_shape=size)


@adapter("deformable_conv", "deformable_conv_v1")
def _deformable_conv(g: Builder, n: Node) -> Result:
    if not n.inputs.get("Mask"):
        half = g.op("strided_slice", n.peek("Offset"), **_EVERY_OTHER_CHANNEL)
        n.inputs["Mask"] = [g.op("fill_any_like", half, value=1.0)]
    return n.direct(g, "deformable_conv")
