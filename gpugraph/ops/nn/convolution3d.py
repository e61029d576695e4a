"""Convolution and pooling of volumes, over the primitives for images, and pooling with indices.

A volume is taken as a batch of planes. Convolution stacks the planes that a filter covers as more
channels, so that one product does all the arithmetic. Pooling goes within planes, then across them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.base import Window
from gpugraph.backends.layout import CHANNELS_LAST, Shape
from gpugraph.core.dtypes import FLOAT64, INT32
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.nn.convolution import (
    Pool,
    channels_first,
    check_filter,
    pool_adaptive,
    pool_window,
    sliding,
    unextended,
)
from gpugraph.ops.tensor.shapes import pad_constant
from gpugraph.primitives.slicing import in_c_order, part
from gpugraph.primitives.upcasting import upcast

_LAST, _FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)
#: Float32 holds every position in an image of up to this many pixels.
_MOST_EXACT = 2**24


def to_channels_last(name: str, x: Tensor, data_format: str) -> Tensor:
    checks.one_of("data_format", data_format, "NCDHW", "NDHWC", "NCHW", "NHWC", "AnyLayout")
    last = data_format.endswith("C")
    axes = "depth, height, width, channels" if last else "channels, depth, height, width"
    checks.rank(name, x, 5, 5, f"[batch, {axes}]")
    checks.floats(name, x)
    return x if last else P.transpose(x, _LAST)


def from_channels_last(x: Tensor, data_format: str) -> Tensor:
    return x if data_format.endswith("C") else P.transpose(x, _FIRST)


def _three(name: str, values: Sequence[int]) -> Shape:
    if len(values) != 3:
        raise ArgumentError(f"{name} is {list(values)}, expected a depth, a height and a width")
    return checks.sizes(name, values, 1)


def _windows(
    make: Callable[..., Window],
    volume: Shape,
    size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *more: str | bool,
) -> tuple[Window, Window]:
    """The window across planes, whose width is 1, and the one within a plane."""
    if len(paddings) not in (3, 6):
        raise ArgumentError(f"paddings is {list(paddings)}, expected three numbers or six")
    sides = tuple(n for n in paddings for _ in range(6 // len(paddings)))
    named = ("the window's size", size), ("strides", strides), ("dilations", dilations)
    k, s, d = (_three(*pair) for pair in named)
    try:
        across = make((volume[0], 1), (k[0], 1), (s[0], 1), (*sides[:2], 0, 0), (d[0], 1), *more)
        return across, make(volume[1:], k[1:], s[1:], sides[2:], d[1:], *more)
    except ShapeError:
        raise ShapeError(
            f"the volume is {list(volume)}, smaller than the window {list(k)} with its padding "
            "and dilation; use a larger input"
        ) from None


def _on_images(x: Tensor, shape: Shape, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply an NCHW function to `x`, seen as NHWC images of `shape`."""
    return P.transpose(apply(P.transpose(P.reshape(x, shape), (0, 3, 1, 2))), CHANNELS_LAST)


def _within_planes(x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    batch, depth, height, width, *channels = x._shape
    out = _on_images(x, (batch * depth, height, width, math.prod(channels)), apply)
    return P.reshape(out, (batch, depth, *out._shape[1:]))


def _across_planes(x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    batch, depth, height, width, channels = x._shape
    out = _on_images(x, (batch, depth, height * width, channels), apply)
    return P.reshape(out, (batch, out._shape[1], height, width, out._shape[3]))


def _taps(window: Window, count: int) -> list[range]:
    """For each plane of the filter, the padded planes that it meets in `count` steps."""
    step, gap = window.stride[0], window.dilation[0]
    return [range(k * gap, k * gap + (count - 1) * step + 1, step) for k in range(window.size[0])]


def _stacked(weight: Tensor) -> Tensor:
    count, channels, depth, *size = weight._shape
    return P.reshape(P.transpose(weight, (0, 2, 1, 3, 4)), (count, depth * channels, *size))


@operator("conv3d", "Input Filter", "Output", precision="low")
def conv3d(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
    dilations: Sequence[int] = (1, 1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCDHW",
) -> Tensor:
    x = to_channels_last("Input", x, data_format)
    check_filter(P.transpose(x, _FIRST), weight, groups, transposed=False)
    settings = strides, paddings, dilations, padding_algorithm
    across, within = _windows(sliding, x._shape[1:4], weight._shape[2:], *settings)
    count, _ = across.positions((x._shape[1], 1))
    if x._place._infers_shapes:
        shape = x._shape[0], count, *within.positions(x._shape[2:4]), weight._shape[0]
        return from_channels_last(P.blank(x, shape), data_format)
    if within == Window((1, 1)):
        column = P.reshape(weight, weight._shape[:4])
        out = _across_planes(x, lambda images: P.conv2d(images, column, across, groups))
        return from_channels_last(out, data_format)
    if across != Window((1, 1)):
        x = P.reshape(x, (*x._shape[:4], groups, weight._shape[1]))
        if across.before[0] or across.after[0]:
            x = pad_constant(x, (0, 0, across.before[0], across.after[0], *[0] * 8))
        x = P.concat([P.slice(x, P.along(x._shape, 1, tap)) for tap in _taps(across, count)], 5)
    out = _within_planes(x, lambda images: P.conv2d(images, _stacked(weight), within, groups))
    return from_channels_last(out, data_format)


@operator("conv3d_transpose", "Input Filter", "Output", precision="low", shares_lod="")
def conv3d_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    output_size: Sequence[int] = (),
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
    dilations: Sequence[int] = (1, 1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = to_channels_last("Input", x, data_format)
    check_filter(P.transpose(x, _FIRST), weight, groups, transposed=True)
    volume, settings = x._shape[1:4], (strides, paddings, dilations, padding_algorithm)
    across, within = _windows(unextended, volume, weight._shape[2:], *settings)
    axes = [next(zip(*across, strict=True)), *zip(*within, strict=True)]
    least = [
        (n - 1) * stride - before - after + dilation * (k - 1) + 1
        for n, (k, stride, before, after, dilation) in zip(volume, axes, strict=True)
    ]
    depth, height, width = size = _three("output_size", output_size or least)
    if not all(0 <= size[i] - least[i] < strides[i] for i in range(3)):
        most = [n + stride - 1 for n, stride in zip(least, strides, strict=True)]
        raise ShapeError(f"output_size is {list(size)}, expected {least} to {most}")

    image, share = (height, width), weight._shape[1]
    shape = x._shape[0], *size, groups * share
    if x._place._infers_shapes:
        return from_channels_last(P.blank(x, shape), data_format)
    out = _within_planes(
        x, lambda images: P.conv2d_data_grad(images, _stacked(weight), within, groups, image)
    )
    out = P.reshape(out, (*out._shape[:4], groups, across.size[0] * share))
    whole = (x._shape[0], across.before[0] + depth + across.after[0], *image, groups, share)
    spread = (
        P.unslice(part(out, 5, k * share, (k + 1) * share), whole, P.along(whole, 1, tap))
        for k, tap in enumerate(_taps(across, volume[0]))
    )
    out = part(reduce(P.add, spread), 1, across.before[0], across.before[0] + depth)
    return from_channels_last(P.reshape(out, shape), data_format)


def _pool_volume(
    x: Tensor,
    pool: Pool,
    ksize: Sequence[int],
    whole: bool,
    adaptive: bool,
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str = "EXPLICIT",
    ceil: bool = False,
    averages: bool = False,
) -> Tensor:
    """Within planes comes first, so that tied maxima fall in reading order."""
    if whole or adaptive:
        depth, height, width = (1, 1, 1) if whole else _three("pool_size", ksize)
        x = _within_planes(x, lambda images: pool_adaptive(images, pool, (height, width), averages))
        return _across_planes(
            x, lambda images: pool_adaptive(images, pool, (depth, height * width), averages)
        )
    settings = strides, paddings, (1, 1, 1), algorithm, ceil
    across, within = _windows(sliding, x._shape[1:4], ksize, *settings)
    if within != Window((1, 1)):
        x = _within_planes(x, lambda images: pool(images, within))
    if across == Window((1, 1)):
        return x
    return _across_planes(x, lambda images: pool(images, across))


@operator("pool3d")
def pool3d(
    x: Tensor,
    *,
    pooling_type: str,
    ksize: Sequence[int],
    global_pooling: bool = False,
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
    exclusive: bool = True,
    adaptive: bool = False,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCDHW",
) -> Tensor:
    checks.one_of("pool_type", pooling_type, "max", "avg")
    x = to_channels_last("X", x, data_format)
    if pooling_type == "avg" and (global_pooling or (adaptive and tuple(ksize) == (1, 1, 1))):
        return from_channels_last(P.reduce(x, "mean", (1, 2, 3)), data_format)
    pool = partial(pool_window, kind=pooling_type, exclusive=exclusive)
    settings = global_pooling, adaptive, strides, paddings, padding_algorithm, ceil_mode
    out = _pool_volume(x, pool, ksize, *settings, averages=pooling_type == "avg")
    return from_channels_last(P.identity(out), data_format)


# Pooling with indices. Through adaptive windows, the positions are a second half of the batch.


def _halves(both: Tensor) -> tuple[Tensor, Tensor]:
    n = both._shape[0] // 2
    return part(both, 0, 0, n), P.detach(part(both, 0, n, 2 * n))


def _pool_pair(values: Tensor, positions: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    return pool_window(values, window, "max"), P.max_pool_pick(P.detach(values), positions, window)


def _pool_both(both: Tensor, window: Window) -> Tensor:
    return P.concat(_pool_pair(*_halves(both), window), 0)


def _channels_adjacent(x: Tensor) -> Tensor:
    """As the pooling kernels want it, so that each need not copy it for itself."""
    return P.transpose(in_c_order(P.transpose(x, CHANNELS_LAST)), (0, 3, 1, 2))


def _numbered(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and their positions, in a dtype that holds both."""
    count = math.prod(x._shape[2:])
    wide = upcast(x) if count <= _MOST_EXACT else P.cast(x, FLOAT64)
    positions = P.table(x._place, x._shape[2:], wide._dtype, lambda: np.arange(count))
    return wide, P.broadcast_to(positions, x._shape)


def _with_index(x: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    values, found = _halves(pool(P.concat(_numbered(x), 0)))
    return P.cast(values, x._dtype), P.cast(found, INT32)


@operator("max_pool2d_with_index", "X", "Out Mask", shares_lod="")
def max_pool2d_with_index(
    x: Tensor,
    *,
    ksize: Sequence[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
) -> tuple[Tensor, Tensor]:
    """`Mask` has the position of each maximum in its flattened image."""
    x = channels_first("X", x, "NCHW")
    if global_pooling or adaptive:
        counts = (1, 1) if global_pooling else ksize
        return _with_index(x, lambda both: pool_adaptive(both, _pool_both, counts))
    settings = tuple(ksize), tuple(strides), tuple(paddings), (1, 1), "EXPLICIT"
    window, (wide, positions) = sliding(x._shape[2:], *settings), _numbered(x)
    values, found = _pool_pair(_channels_adjacent(wide), positions, window)
    return P.cast(values, x._dtype), P.cast(found, INT32)


@operator("max_pool3d_with_index", "X", "Out Mask", shares_lod="")
def max_pool3d_with_index(
    x: Tensor,
    *,
    ksize: Sequence[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
) -> tuple[Tensor, Tensor]:
    """`Mask` has the position of each maximum in its flattened volume."""
    to_channels_last("X", x, "NCDHW")

    def pool(both: Tensor) -> Tensor:
        settings = ksize, global_pooling, adaptive, strides, paddings
        return P.transpose(_pool_volume(P.transpose(both, _LAST), _pool_both, *settings), _FIRST)

    if global_pooling or adaptive:
        return _with_index(x, pool)
    across, within = _windows(
        sliding, x._shape[2:], ksize, strides, paddings, (1, 1, 1), "EXPLICIT"
    )
    (batch, channels, depth, height, width), (wide, positions) = x._shape, _numbered(x)

    def images(y: Tensor, *shape: int) -> Tensor:
        """Of a tensor whose channels are last."""
        return P.transpose(P.reshape(y, (*shape, y._shape[-1])), (0, 3, 1, 2))

    planes = images(in_c_order(P.transpose(wide, _LAST)), batch * depth, height, width)
    numbers = images(P.transpose(part(positions, 1, 0, 1), _LAST), batch * depth, height, width)
    pair = _pool_pair(planes, P.broadcast_to(numbers, planes._shape), within)
    image = pair[0]._shape[2:]
    values, found = (
        images(P.transpose(y, CHANNELS_LAST), batch, depth, math.prod(image)) for y in pair
    )
    values, found = _pool_pair(values, found, across)
    shape = batch, channels, values._shape[2], *image
    return P.cast(P.reshape(values, shape), x._dtype), P.cast(P.reshape(found, shape), INT32)
