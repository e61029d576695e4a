"""Adapters for convolution, pooling, resizing and padding."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.formats.importers.builder import INT32_MAX, Builder, Computed, Unsupported, Value
from gpugraph.formats.importers.node import Node, Result, adapter, renamed

renamed("depthwise_conv2d", "conv2d")
renamed("nearest_interp", "nearest_interp", "out_d")
renamed("bilinear_interp", "bilinear_interp", "out_d")

_EVERY_OTHER_CHANNEL = {"axes": [1], "starts": [0], "ends": [INT32_MAX], "strides": [2]}
#: For a norm that has no scale or bias, since Paddle 1.8 wants both.
_NO_CHANGE = {"Scale": 1.0, "Bias": 0.0}


def _four_sides(paddings: list[int]) -> list[int]:
    if len(paddings) not in (2, 4):
        raise Unsupported(f"paddings has {len(paddings)} numbers")
    return paddings if len(paddings) == 4 else [side for n in paddings for side in (n, n)]


@adapter("conv2d_transpose", "depthwise_conv2d_transpose")
def _conv_transpose(g: Builder, n: Node) -> Result:
    extra = n.get("output_padding", "Sequence[int]", [])
    if not any(extra) or n.attrs.get("output_size"):
        return n.direct(g, "conv2d_transpose")
    if len(extra) != 2 or n.attrs.get("padding_algorithm", "EXPLICIT") != "EXPLICIT":
        raise Unsupported(f"output_padding={extra} with this padding")
    # The extra rows are those that the padding would have cut off, and after them zeros.
    top, bottom, left, right = _four_sides(n.get("paddings", "Sequence[int]", [0, 0]))
    bottom, right, layout = bottom - extra[0], right - extra[1], n.attrs.get("data_format", "NCHW")
    cut = [top, max(bottom, 0), left, max(right, 0)]
    (out,) = n.direct(g, "conv2d_transpose", paddings=cut)["Output"]
    zeros = [0, max(-bottom, 0), 0, max(-right, 0)]
    return g.op("pad2d", out, paddings=zeros, data_format=layout) if any(zeros) else out


def _pooled(g: Builder, n: Node, **attrs: str) -> Result:
    results = n.direct(g, "pool2d", **attrs)
    given = g.steps[-1].attrs
    # Paddle exports a size of None as the input's length, which is -1 if that is free.
    if not given.get("global_pooling") and min(given["ksize"], default=0) < 1:
        raise Unsupported(f"ksize is {given['ksize']}, expected positive sizes")
    return results


@adapter("pool2d")
def _pool(g: Builder, n: Node) -> Result:
    attrs = n.attrs
    sliding = not attrs.get("adaptive") and not attrs.get("global_pooling")
    inclusive = attrs.get("pooling_type") == "avg" and not attrs.get("exclusive", True)
    if n.release >= (2, 0) and sliding and inclusive:
        # From Paddle 2 on, a mean counts the padding, but not where a window overhangs that.
        algorithm = attrs.get("padding_algorithm", "EXPLICIT")
        if algorithm == "SAME" and attrs.get("ceil_mode"):
            raise Unsupported("ceil_mode with this padding")
        if algorithm != "SAME" and attrs.get("strides", [1, 1]) != [1, 1]:
            sides = _four_sides(n.get("paddings", "Sequence[int]", [0, 0]))
            if any(sides) and algorithm != "VALID":
                layout = attrs.get("data_format", "NCHW")
                n.inputs["X"] = [g.op("pad2d", n.input(), paddings=sides, data_format=layout)]
            attrs["exclusive"] = True
    return _pooled(g, n)


@adapter("max_pool2d_with_index")
def _max_pool(g: Builder, n: Node) -> Result:
    if n.attrs.get("dilations") == [1, 1]:
        n.ignore("dilations")
    return _pooled(g, n, pooling_type="max")


@adapter("batch_norm", "sync_batch_norm")
def _batch_norm(g: Builder, n: Node) -> Result:
    for slot, value in _NO_CHANGE.items():
        if not n.inputs.get(slot):
            n.inputs[slot] = [g.op("fill_any_like", n.peek("Mean"), value=value)]
    return n.direct(g, "batch_norm")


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


@adapter("prelu", "pixel_shuffle")
def _any_layout(g: Builder, n: Node) -> Result:
    if n.attrs.get("mode") == "element":
        n.ignore("data_format")
    return _channels_first(g, n, n.type)


@adapter("channel_shuffle")
def _channel_shuffle(g: Builder, n: Node) -> Result:
    return _channels_first(g, n, "shuffle_channel", group=n.get("groups", "int"))


@adapter("pad3d")
def _pad3d(g: Builder, n: Node) -> Result:
    """Paddle 2 pads images as volumes of depth 1."""
    n.override("paddings", "Paddings")
    x, widths = n.input(), n.get("paddings", "Sequence[int]")
    mode, value = n.get("mode", "str", "constant"), n.get("value", "float", 0.0)
    last = n.get("data_format", "str", "NCDHW") == "NDHWC"
    if len(widths) != 6 or x.rank != 5:
        raise Unsupported("expected five axes and six paddings")
    sides, depth = [*widths[2:4], *widths[:2]], 1 if last else 2
    if mode == "constant":
        around = [0] * 2 * depth + widths[4:] + sides + [0, 0] * last
        return g.op("pad", x, paddings=around, pad_value=value)
    if mode not in ("reflect", "replicate") or any(widths[4:]) or x.shape[depth] != 1:
        raise Unsupported(f"mode={mode[:20]!r} on these axes")
    image = g.op(
        "pad2d",
        g.op("squeeze2", x, axes=[depth]),
        paddings=sides,
        mode="reflect" if mode == "reflect" else "edge",
        data_format="NHWC" if last else "NCHW",
    )
    return g.op("unsqueeze2", image, axes=[depth])


# Resizing


def _scaled_length(g: Builder, x: Value, axis: int, scale: float) -> Value:
    length = g.cast(g.length(x, axis), VarType.FP32)
    return g.cast(g.op("scale", length, scale=scale), VarType.INT32)


def _resampled(g: Builder, x: Value, axis: int, scale: float, linear: bool, centred: bool) -> Value:
    """Steps of 1 / scale along an axis, where Paddle 1.8 steps by the ratio of the lengths."""
    steps = g.cast(g.counting(_scaled_length(g, x, axis, scale)), VarType.FP32)
    if linear and centred:
        source = g.op("relu", g.op("scale", steps, scale=1 / scale, bias=0.5 / scale - 0.5))
        # A lone pixel is taken from the start, not from the centre.
        several = g.op("sign", g.op("reduce_max", steps, reduce_all=True))
        source = g.op("elementwise_mul", source, several)
    else:
        source = g.op("scale", steps, scale=1 / scale)
    last, low = g.op("scale", g.length(x, axis), bias=-1.0), g.op("floor", source)

    def at(positions: Value) -> Value:
        return g.taken(x, g.op("elementwise_min", g.cast(positions, VarType.INT32), last), axis)

    first = at(low)
    if not linear:
        return first
    rise = g.op("elementwise_sub", at(g.op("scale", low, bias=1.0)), first)
    share = g.cast(g.op("elementwise_sub", source, low), x.dtype)
    return g.op("elementwise_add", first, g.op("elementwise_mul", rise, share, axis=axis))


@adapter("nearest_interp_v2", "bilinear_interp_v2")
def _interpolate(g: Builder, n: Node) -> Result:
    ours, x = n.type.removesuffix("_v2"), n.peek()
    if x.rank != 4:
        raise Unsupported(f"its input has {x.rank} axes")
    n.ignore("out_d")
    n.override("scale", "Scale")
    scales = [s for s in n.get("scale", "Sequence[float]", []) if 0 < s < math.inf]
    n.override("size", "OutSize", "SizeTensor")
    if "size" in n.attrs:
        size = n.sizes("size")
        if isinstance(size, Computed):
            slot = "OutSize" if len(size.values) == 1 else "SizeTensor"
            n.inputs[slot] = [g.cast(value, VarType.INT32) for value in size.values]
            return n.direct(g, ours)
        if len(size) != 2:
            raise Unsupported(f"the output's size has {len(size)} numbers")
        return n.direct(g, ours, out_h=size[0], out_w=size[1])
    if not scales:
        return n.direct(g, ours)

    first = 1 if n.attrs.get("data_layout") == "NHWC" else 2
    axes = {first: scales[0], first + 1: scales[-1]}
    if n.attrs.get("align_corners", True) or all(scale % 1 == 0 for scale in scales):
        if scales[0] == scales[-1]:
            return n.direct(g, ours, scale=scales[0])
        n.inputs["SizeTensor"] = [_scaled_length(g, x, *item) for item in axes.items()]
        return n.direct(g, ours)
    linear = n.get("interp_method", "str", "bilinear") == "bilinear"
    centred = n.get("align_mode", "int", 1) == 0
    n.ignore("X", "out_h", "out_w", "data_layout")
    for axis, scale in axes.items():
        x = _resampled(g, x, axis, scale, linear, centred)
    return x


@adapter("grid_sampler")
def _grid_sample(g: Builder, n: Node) -> Result:
    for name, only in (("mode", "bilinear"), ("padding_mode", "zeros")):
        if n.attrs.get(name) == only:
            n.ignore(name)
    x, grid = n.input(), n.input("Grid")
    if x.rank != 4:
        raise Unsupported(f"its input has {x.rank} axes")
    if not n.get("align_corners", "bool", True):
        # Then -1 and 1 are the image's edges, which lie inside the centres of a border of zeros.
        sizes = g.cast(g.joined([g.length(x, 3), g.length(x, 2)]), grid.dtype)
        shrink = g.op("elementwise_div", sizes, g.op("scale", sizes, bias=1.0))
        x, grid = g.op("pad2d", x, paddings=[1] * 4), g.op("elementwise_mul", grid, shrink)
    return g.op("grid_sampler", x, grid)


@adapter("deformable_conv", "deformable_conv_v1")
def _deformable_conv(g: Builder, n: Node) -> Result:
    if not n.inputs.get("Mask"):
        half = g.op("strided_slice", n.peek("Offset"), **_EVERY_OTHER_CHANNEL)
        n.inputs["Mask"] = [g.op("fill_any_like", half, value=1.0)]
    return n.direct(g, "deformable_conv")
