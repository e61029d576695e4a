"""Convolution and pooling, over images and volumes of any size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import INT32
from gpugraph.formats.onnx.elementwise import computable
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import rule
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.symbolic import Extent, is_fixed, same

#: The fields of `backends.base.Window`, for any number of axes. Padding may be free.
Window = Sequence[Sequence[Extent]]


def channels_first(g: Graph, x: OnnxValue, layout: str) -> OnnxValue:
    return g.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if layout[-1] == "C" else x


def to_data_format(g: Graph, x: OnnxValue, layout: str) -> OnnxValue:
    return g.transpose(x, [0, *range(2, x.rank), 1]) if layout[-1] == "C" else x


def padded(
    g: Graph,
    x: OnnxValue,
    before: Sequence[Extent],
    after: Sequence[Extent],
    value: float = 0,
    mode: str = "constant",
) -> OnnxValue:
    """The widths are those of the last axes."""
    none = [0] * (x.rank - len(before))
    before, after = [*none, *before], [*none, *after]
    if is_fixed(*before, *after) and not any(before + after):
        return x
    shape = [a + n + b for a, n, b in zip(before, x.shape, after, strict=True)]
    wide = g.cast(x, computable(x.dtype))
    return g.cast(g("Pad", wide, before + after, value, mode=mode, shape=shape), x.dtype)


def counts(x: OnnxValue, window: Window) -> list[Extent]:
    return [
        (n + before + after - dilation * (k - 1) - 1) // stride + 1
        for n, k, stride, before, after, dilation in zip(x.shape[2:], *window, strict=True)
    ]


def attributes(window: Window) -> dict[str, Any]:
    size, strides, before, after, _ = window
    pads = [*before, *after]
    padding = {"pads": pads} if is_fixed(*pads) else {"auto_pad": "SAME_UPPER"}
    return {"kernel_shape": list(size), "strides": list(strides), **padding}


def convolve(g: Graph, x: OnnxValue, weight: OnnxValue, window: Window, groups: int) -> OnnxValue:
    shape = [x.shape[0], weight.shape[0], *counts(x, window)]
    settings = {"dilations": list(window[4]), "group": groups, **attributes(window)}
    return g("Conv", x, weight, shape=shape, **settings)


def spread(
    g: Graph, x: OnnxValue, weight: OnnxValue, window: Window, groups: int, image: Sequence[Extent]
) -> OnnxValue:
    """A transposed convolution, whose result has the size `image`."""
    extra = [n - least for n, least in zip(image, _least(x, window), strict=True)]
    if not is_fixed(*extra, *window[2], *window[3]):
        raise TypeError("the padding follows a free length")
    shape = [x.shape[0], weight.shape[1] * groups, *image]
    settings = {"dilations": list(window[4]), "group": groups, **attributes(window)}
    return g("ConvTranspose", x, weight, shape=shape, output_padding=extra, **settings)


def _least(x: OnnxValue, window: Window) -> list[Extent]:
    return [
        (n - 1) * stride - before - after + dilation * (k - 1) + 1
        for n, k, stride, before, after, dilation in zip(x.shape[2:], *window, strict=True)
    ]


def _pads_within(window: Window) -> bool:
    return all(max(before, after) < k for k, _, before, after, _ in zip(*window, strict=True))


def pooled(g: Graph, x: OnnxValue, window: Window, kind: str, exclusive: bool) -> OnnxValue:
    size, strides, before, after, dilations = window
    shape = [*x.shape[:2], *counts(x, window)]
    if not is_fixed(*before, *after) or _pads_within(window):
        if kind == "max":
            return g("MaxPool", x, shape=shape, **attributes(window))
        include = int(not exclusive)
        return g("AveragePool", x, shape=shape, count_include_pad=include, **attributes(window))
    # ONNX Runtime takes no padding as wide as the window, and would fuse a Pad of zeros into it.
    bare = size, strides, [0] * len(size), [0] * len(size), dilations
    ones = g.expand(g.operand(1, x.dtype), [1, 1, *x.shape[2:]])
    inside = g("Greater", padded(g, ones, before, after), 0)
    filler = float(np.finfo(x.dtype).min) if kind == "max" else 0
    out = pooled(g, g("Where", inside, padded(g, x, before, after), filler), bare, kind, False)
    if kind == "avg" and exclusive:
        return g("Div", out, pooled(g, g.cast(inside, x.dtype), bare, kind, False))
    return out


def _window(x: OnnxValue, size: Sequence[int], attrs: dict[str, Any]) -> list[list[Extent]]:
    """The window with the padding that was asked for."""
    strides, paddings, axes = attrs["strides"], attrs["paddings"], len(size)
    if not is_fixed(*size):
        raise TypeError("the window's size is free")
    dilations = attrs.get("dilations", [1] * axes)
    before, after = (
        (paddings, paddings) if len(paddings) == axes else (paddings[::2], paddings[1::2])
    )
    if attrs["padding_algorithm"] == "VALID":
        before = after = [0] * axes
    elif attrs["padding_algorithm"] == "SAME":
        totals = []
        for n, k, stride in zip(x.shape[2:], size, strides, strict=True):
            total = (n - 1) // stride * stride + k - n if k > 1 else 0
            if not is_fixed(total) and k < stride:
                raise TypeError("the padding follows a free length")
            totals.append(max(total, 0) if is_fixed(total) else total)
        before, after, dilations = (
            [n // 2 for n in totals],
            [n - n // 2 for n in totals],
            [1] * axes,
        )
    return [list(part) for part in (size, strides, before, after, dilations)]


def _sliding(g: Graph, x: OnnxValue, size: Sequence[int], attrs: dict[str, Any]) -> Window:
    """The window, with as much padding after the image as Paddle's output size implies."""
    window, ceil = _window(x, size, attrs), attrs.get("ceil_mode", False)
    for axis, (n, k, stride, before, after, gap) in enumerate(
        zip(x.shape[2:], *window, strict=True)
    ):
        room = n + before + after - gap * (k - 1) - 1
        if is_fixed(room):
            steps = int((room + (stride - 1) * ceil) / stride)
            g.require(steps, "the image is smaller than the window")
            window[3][axis] += max(steps * stride - room, 0)
        elif attrs["padding_algorithm"] != "SAME":
            # Paddle lets a window overhang a smaller image, on which runtimes disagree.
            window[3][axis] += (stride - 1) * ceil
            if before + window[3][axis] < gap * (k - 1):
                g.require(room + (stride - 1) * ceil, "the image is smaller than the window")
        elif ceil and k == 1:  # with a wider window, SAME leaves nothing to round
            window[3][axis] += stride - 1
    if not is_fixed(*window[2], *window[3]) and any(
        k < stride for k, stride in zip(size, window[1], strict=True)
    ):
        raise TypeError("the padding follows a free length")
    return window


@rule("conv2d", "conv3d")
def _conv(
    g: Graph, x: OnnxValue, weight: OnnxValue, *, groups: int, data_format: str, **attrs: Any
) -> OnnxValue:
    x = channels_first(g, x, data_format)
    if is_fixed(x.shape[1], weight.shape[1]) and x.shape[1] != weight.shape[1] * groups:
        raise Inexpressible(f"Input has {x.shape[1]} channels, which do not fit its Filter")
    window = _sliding(g, x, weight.shape[2:], attrs)
    return to_data_format(g, convolve(g, x, weight, window, groups), data_format)


@rule("conv2d_transpose", "conv3d_transpose")
def _conv_transpose(
    g: Graph, x: OnnxValue, weight: OnnxValue, *, groups: int, data_format: str, **attrs: Any
) -> OnnxValue:
    x = channels_first(g, x, data_format)
    window = _window(x, weight.shape[2:], attrs)
    image = attrs.get("output_size") or _least(x, window)
    return to_data_format(g, spread(g, x, weight, window, groups, image), data_format)


def _adaptive(g: Graph, x: OnnxValue, sizes: Sequence[int], kind: str) -> OnnxValue:
    image = x.shape[2:]
    if all(count == 1 for count in sizes):
        return g("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    if is_fixed(*image) and not any(n % count for n, count in zip(image, sizes, strict=True)):
        size, zeros = [n // count for n, count in zip(image, sizes, strict=True)], [0] * len(sizes)
        return pooled(g, x, (size, size, zeros, zeros, [1] * len(sizes)), kind, True)
    for axis, (n, count) in enumerate(zip(image, sizes, strict=True), 2):
        bands, shape = [], [*x.shape[:axis], None, *x.shape[axis + 1 :]]
        for i in range(count):
            start, end = i * n // count, ((i + 1) * n + count - 1) // count
            band = g("Slice", x, [start], [end], [axis], shape=shape)
            bands.append(g("ReduceMax" if kind == "max" else "ReduceMean", band, axes=[axis]))
        x = g("Concat", *bands, axis=axis)
    return x


@rule("pool2d", "pool3d")
def _pool(
    g: Graph,
    x: OnnxValue,
    *,
    pooling_type: str,
    ksize: Sequence[int],
    data_format: str,
    **attrs: Any,
) -> OnnxValue:
    x = channels_first(g, x, data_format)
    # A window that follows the image's size is how many networks spell global pooling.
    unpadded = attrs["padding_algorithm"] != "SAME" and not any(attrs["paddings"])
    whole = unpadded and not attrs["adaptive"] and same(ksize, x.shape[2:])
    if attrs["global_pooling"] or whole:
        out = _adaptive(g, x, [1], pooling_type)
    elif attrs["adaptive"]:
        out = _adaptive(g, x, ksize, pooling_type)
    else:
        out = pooled(g, x, _sliding(g, x, ksize, attrs), pooling_type, attrs["exclusive"])
    return to_data_format(g, out, data_format)


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def _pool_with_index(
    g: Graph,
    x: OnnxValue,
    *,
    ksize: Sequence[int],
    global_pooling: bool,
    adaptive: bool,
    **attrs: Any,
) -> tuple[OnnxValue, OnnxValue] | None:
    if global_pooling or adaptive:
        return None
    window = _sliding(g, x, ksize, {**attrs, "padding_algorithm": "EXPLICIT"})
    if not _pads_within(window):
        return None
    shape = [*x.shape[:2], *counts(x, window)]
    out, index = g.nodes_of("MaxPool", [x], [shape] * 2, **attributes(window))
    # ONNX counts through the whole batch, and Paddle through one image.
    return out, g.cast(g("Mod", index, math.prod(x.shape[2:])), INT32)


@rule("pad2d")
def _pad2d(
    g: Graph,
    x: OnnxValue,
    *,
    paddings: Sequence[Extent],
    mode: str,
    pad_value: float,
    data_format: str,
) -> OnnxValue:
    x = channels_first(g, x, data_format)
    return to_data_format(
        g, padded(g, x, paddings[::2], paddings[1::2], pad_value, mode), data_format
    )


@rule("pad")
def _pad(g: Graph, x: OnnxValue, *, paddings: Sequence[int], pad_value: float) -> OnnxValue:
    return padded(g, x, paddings[::2], paddings[1::2], pad_value)
