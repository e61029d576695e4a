"""Operators that slide a window over images: convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.base import Pair, Window
from gpugraph.backends.layout import CHANNELS_LAST, Shape
from gpugraph.backends.precision import BFLOAT16
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.fast_kernels import offered
from gpugraph.primitives.slicing import take
from gpugraph.primitives.upcasting import upcast

Pool = Callable[[Tensor, Window], Tensor]


def _pair(name: str, values: Sequence[int], lowest: int = 1) -> Pair:
    if len(values) != 2:
        raise ArgumentError(f"{name} is {list(values)}, expected a height and a width")
    height, width = checks.sizes(name, values, lowest)
    return height, width


def channels_first(
    name: str, x: Tensor, data_format: str, check: Callable[[str, Tensor], None] = checks.floats
) -> Tensor:
    checks.one_of("data_format", data_format, "NCHW", "NHWC", "AnyLayout")
    last = data_format == "NHWC"
    axes = "height, width, channels" if last else "channels, height, width"
    checks.rank(name, x, 4, 4, f"[batch, {axes}]")
    check(name, x)
    return P.transpose(x, (0, 3, 1, 2)) if last else x


def to_data_format(x: Tensor, data_format: str) -> Tensor:
    return P.transpose(x, CHANNELS_LAST) if data_format == "NHWC" else x


def _same_padding(n: int, k: int, stride: int) -> Any:
    total = (n - 1) // stride * stride + k - n
    # Where it is not needed, clipping would hide that two free lengths are equal.
    if P.never_negative(k - stride):
        return total
    return 0 if P.never_negative(1 - k) else P.greatest(total, 0)


def unextended(
    image: Shape, size: Shape, strides: Shape, paddings: Shape, dilations: Shape, algorithm: str
) -> Window:
    """The window with the padding that was asked for."""
    checks.one_of("padding_algorithm", algorithm, "EXPLICIT", "SAME", "VALID")
    window = Window(
        _pair("the window's size", size),
        _pair("strides", strides),
        dilation=_pair("dilations", dilations),
    )
    if algorithm == "VALID":
        return window
    if algorithm == "SAME":
        tall, wide = map(_same_padding, image, window.size, window.stride)
        # Paddle drops the dilation here.
        return Window(
            window.size, window.stride, (tall // 2, wide // 2), (tall - tall // 2, wide - wide // 2)
        )
    before, after = (paddings[::2], paddings[1::2]) if len(paddings) == 4 else (paddings, paddings)
    return window._replace(before=_pair("paddings", before, 0), after=_pair("paddings", after, 0))


def _extended(
    image: Shape,
    size: Shape,
    strides: Shape,
    paddings: Shape,
    dilations: Shape,
    algorithm: str,
    ceil: bool = False,
) -> Window:
    window = unextended(image, size, strides, paddings, dilations, algorithm)
    extended = []
    for n, k, stride, before, after, dilation in zip(image, *window, strict=True):
        room = n + before + after - dilation * (k - 1) - 1
        # Paddle's division rounds toward zero, so a window may overhang by less than a stride.
        spare = (stride - 1) * ceil
        if n == 0 or room + spare <= -stride:
            raise ShapeError(
                f"the image is {list(image)}, smaller than the window {list(window.size)} with "
                "its padding and dilation; use a larger input"
            )
        if not P.is_free(room, stride):
            spare = max(max(room + spare, 0) // stride * stride - room, 0)
        elif algorithm != "SAME" and not any(
            map(P.never_negative, (1 - stride, room + spare - n + 1))
        ):
            spare = P.greatest(spare, -room)
        extended.append(after + spare)
    # No kernel takes free padding, and ONNX would read it as SAME.
    if P.is_free(*extended) and not current_place("a window")._infers_shapes:
        raise TypeError("the padding follows a free length")
    return window._replace(after=(extended[0], extended[1]))


_cached = lru_cache(maxsize=4096)(_extended)


def sliding(*settings: Any) -> Window:
    """The `unextended` window, padded after the image as far as Paddle's output size implies.

    One more setting says whether that size is rounded up.
    """
    try:
        return _cached(*settings)
    except TypeError:
        pass  # a free length has no hash
    return _extended(*settings)


def check_filter(x: Tensor, weight: Tensor, groups: int, transposed: bool) -> None:
    checks.same_dtype("Input", x, "Filter", weight)
    rank = len(x._shape)
    checks.rank("Filter", weight, rank, rank, "four axes" if rank == 4 else "five axes")
    if groups < 1 or weight._shape[0] % groups:
        raise ShapeError(f"groups is {groups}, expected a divisor of {weight._shape[0]} filters")
    expected = weight._shape[0] if transposed else weight._shape[1] * groups
    if x._shape[1] != expected:
        raise ShapeError(
            f"Input of shape {list(x._shape)} has {x._shape[1]} channels, expected {expected} for "
            f"Filter of shape {list(weight._shape)}; put the channels on axis 1, or change the "
            "layer's num_channels"
        )


@operator("conv2d", "Input Filter", "Output", precision="low")
def conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = channels_first("Input", x, data_format)
    check_filter(x, weight, groups, transposed=False)
    settings = tuple(strides), tuple(paddings), tuple(dilations), padding_algorithm
    window = sliding(x._shape[2:], weight._shape[2:], *settings)
    return to_data_format(P.conv2d(x, weight, window, groups), data_format)


@operator("conv2d_transpose", "Input Filter", "Output", precision="low", shares_lod="")
def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    *,
    output_size: Sequence[int] = (),
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    x = channels_first("Input", x, data_format)
    check_filter(x, weight, groups, transposed=True)
    settings = tuple(strides), tuple(paddings), tuple(dilations), padding_algorithm
    window = unextended(x._shape[2:], weight._shape[2:], *settings)
    least = [
        (n - 1) * stride - before - after + dilation * (k - 1) + 1
        for n, k, stride, before, after, dilation in zip(x._shape[2:], *window, strict=True)
    ]
    image = _pair("output_size", output_size or least)
    if window.positions(image) != x._shape[2:]:
        most = [n + stride - 1 for n, stride in zip(least, window.stride, strict=True)]
        raise ShapeError(f"output_size is {list(image)}, expected {least} to {most}")
    return to_data_format(P.conv2d_data_grad(x, weight, window, groups, image), data_format)


def pool_window(x: Tensor, window: Window, kind: str, exclusive: bool = True) -> Tensor:
    if kind == "avg":
        return P.avg_pool(x, window, exclusive)
    out = P.max_pool(x, window)
    if any(
        max(pads) >= k for k, *pads in zip(window.size, window.before, window.after, strict=True)
    ):
        # For a window that lies wholly in the padding, Paddle gives the lowest finite number.
        lowest = -255 * 2.0**120 if x._dtype == BFLOAT16 else float(np.finfo(x._dtype).min)
        return P.maximum(out, lowest)
    return out


def _edges(length: int, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each of `count` bands starts and ends, as columns."""
    numbers = np.arange(count, dtype=np.int64)[:, None]
    return numbers * length // count, -(-(numbers + 1) * length // count)


def _bands(length: int, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each band's positions, with its last repeated up to the longest; and which are its own."""
    first, end = _edges(length, count)
    positions = first + np.arange((end - first).max())
    return np.minimum(positions, end - 1), positions < end


def _pool_regions(x: Tensor, kind: str, rows: int, columns: int) -> Tensor:
    """Adaptive pooling that takes each image as a region, and reads its pixels where they lie."""
    (batch, channels, height, width), place = x._shape, x._place
    (top, bottom), (left, right) = down, across = _edges(height, rows), _edges(width, columns)
    pixels, images = P.transpose(x, CHANNELS_LAST), np.arange(batch)[:, None, None]
    shape = batch, rows, columns, channels
    if kind == "max":
        sizes = (images * height + top) * width + left.T, bottom - top, (right - left).T
        windows = P.constant(place, np.stack(np.broadcast_arrays(*sizes), 3).reshape(-1, 3))
        flat = P.reshape(pixels, (math.prod(x._shape),))
        table = P.reshape(P.detach(flat), (batch * height * width, channels))
        winners = P.region_argmax(table, windows, width)
        at = P.multiply_add(winners, channels, P.positions(place, channels, winners._dtype))
        out = P.reshape(take(flat, 0, P.reshape(at, (math.prod(shape),))), shape)
    else:
        spans = np.empty((batch, 3 + rows + columns, 2), np.int64)
        spans[:, :1] = images + np.arange(2)
        spans[:, 1:] = np.vstack([(0, height), (0, width), np.hstack(down), np.hstack(across)])
        downward, sideways = (
            P.broadcast_to(P.constant(place, (1 / (b - a)).astype(x._dtype)), (batch, len(a), n))
            for (a, b), n in ((down, height), (across, width))
        )
        out = P.region_product(pixels, downward, sideways, P.constant(place, spans), 0, shape)
    return P.transpose(out, (0, 3, 1, 2))


def _is_uneven(x: Tensor, counts: Sequence[int]) -> bool:
    rows, columns = _pair("pool_size", counts)
    return bool(x._shape[2] % rows or x._shape[3] % columns)


def pool_adaptive(x: Tensor, pool: Pool, counts: Sequence[int], averages: bool = False) -> Tensor:
    (height, width), (rows, columns) = _pair("the image", x._shape[2:]), _pair("pool_size", counts)
    if x._place._infers_shapes:
        return P.blank(x, (*x._shape[:2], rows, columns))
    if not _is_uneven(x, counts):
        size = height // rows, width // columns
        return pool(x, Window(size) if rows == columns == 1 else Window(size, size))
    # Uneven windows are gathered side by side, at one size. A repeat never wins a maximum.
    (ys, own_ys), (xs, own_xs) = _bands(height, rows), _bands(width, columns)
    (batch, channels), size = x._shape[:2], (ys.shape[1], xs.shape[1])
    pixels = P.reshape(P.transpose(x, CHANNELS_LAST), (batch, height * width, channels))
    tiles = take(pixels, 1, (ys.reshape(-1, 1) * width + xs.ravel()).ravel())
    tiles = P.transpose(P.reshape(tiles, (batch, ys.size, xs.size, channels)), (0, 3, 1, 2))
    if not averages or (own_ys.all() and own_xs.all()):
        return pool(tiles, Window(size, size))
    own = P.constant(x._place, own_ys.reshape(-1, 1) & own_xs.ravel())
    means = upcast(pool(P.where(own, tiles, 0), Window(size, size)))
    shares = np.outer(own_ys.mean(1), own_xs.mean(1)).astype(means._dtype)
    return P.cast(P.divide(means, P.constant(x._place, shares)), x._dtype)


@operator("pool2d", precision="follow")
def pool2d(
    x: Tensor,
    *,
    pooling_type: str,
    ksize: Sequence[int],
    global_pooling: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    exclusive: bool = True,
    adaptive: bool = False,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    checks.one_of("pool_type", pooling_type, "max", "avg")
    x = channels_first("X", x, data_format)
    if global_pooling or adaptive:
        counts = (1, 1) if global_pooling else tuple(ksize)
        # A reduction would give every tied maximum the gradient; pooling gives it to the first.
        if counts == (1, 1) and pooling_type == "avg":
            out = P.reduce(x, "mean", (2, 3))
        elif offered("regions", x, 1) and _is_uneven(x, counts):
            out = _pool_regions(x, pooling_type, *counts)
        else:
            out = pool_adaptive(
                x, partial(pool_window, kind=pooling_type), counts, pooling_type == "avg"
            )
    else:
        settings = tuple(ksize), tuple(strides), tuple(paddings), (1, 1), padding_algorithm
        out = pool_window(x, sliding(x._shape[2:], *settings, ceil_mode), pooling_type, exclusive)
    return to_data_format(out, data_format)
