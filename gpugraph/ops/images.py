"""Operators on images that have no window: resizing, padding and mixing channels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.convolution import channels_first, restored
from gpugraph.ops.norms import per_channel
from gpugraph.ops.operator import numbers_in, operator
from gpugraph.ops.shapes import padded


def _taken(x: Tensor, axis: int, positions: NDArray[Any]) -> Tensor:
    """The elements at `positions` on `axis`."""
    before, after = x._shape[:axis], x._shape[axis + 1 :]
    table = P.reshape(x, (math.prod(before), x._shape[axis], math.prod(after)))
    index = P.constant(x._place, positions.astype(np.int64)[None])
    picked = P.gather(table, P.broadcast_to(index, (table._shape[0], len(positions))), "a position")
    return P.reshape(picked, (*before, len(positions), *after))


def _resized(x: Tensor, axis: int, length: int, method: str, corners: bool, mode: int) -> Tensor:
    """Positions are worked out in float32, since Paddle's rounding decides the nearest pixel."""
    old, steps = x._shape[axis], np.arange(length, dtype=np.float32)
    if old == length:
        return P.identity(x)
    ratio = np.float32(0 if length == 1 else (old - corners) / (length - corners))
    if method == "nearest":
        nearest = (ratio * steps).astype(np.float64) + 0.5 * corners
        return _taken(x, axis, np.minimum(nearest, old - 1))
    source = ratio * steps
    if mode == 0 and not corners:
        source = np.maximum(ratio * (steps.astype(np.float64) + 0.5) - 0.5, 0).astype(np.float32)
    low = np.minimum(np.floor(source), old - 1)
    share = (source - low).astype(x._dtype).reshape(length, *[1] * (3 - axis))
    first, second = _taken(x, axis, low), _taken(x, axis, np.minimum(low + 1, old - 1))
    rest = P.multiply(first, P.constant(x._place, 1 - share))
    return P.multiply_add(second, P.constant(x._place, share), rest)


def _interpolation(type: str) -> Callable[..., Tensor]:
    @operator(type, "X OutSize? SizeTensor*?", overrides={"Scale": "scale"})
    def formula(
        x: Tensor,
        out_size: Tensor | None = None,
        sizes: Sequence[Tensor] | None = None,
        *,
        out_h: int = 0,
        out_w: int = 0,
        scale: float = 0.0,
        interp_method: str = "bilinear",
        align_corners: bool = True,
        align_mode: int = 1,
        data_layout: str = "NCHW",
    ) -> Tensor:
        checks.one_of("interp_method", interp_method, "nearest", "bilinear")
        x = channels_first("X", x, data_layout)
        size = [out_h, out_w]
        if sizes:
            size = numbers_in("SizeTensor", sizes, 2)
        elif out_size is not None:
            size = numbers_in("OutSize", [out_size], 2)
        elif 0 < scale < math.inf:
            size = [int(np.float32(n) * np.float32(scale)) for n in x._shape[2:]]
        height, width = checks.sizes("the output's size", size, 1)
        if 0 in x._shape[2:]:
            raise ShapeError(f"the image is {list(x._shape[2:])}, expected at least one pixel")
        # Images lie channels-last in memory, where whole pixels are copied at once.
        out = P.transpose(x, CHANNELS_LAST)
        for axis, length in ((2, width), (1, height)):
            out = _resized(out, axis, length, interp_method, align_corners, align_mode)
        return out if data_layout == "NHWC" else P.transpose(out, (0, 3, 1, 2))

    return formula


nearest_interp = _interpolation("nearest_interp")
bilinear_interp = _interpolation("bilinear_interp")


@operator("pad2d", overrides={"Paddings": "paddings"})
def pad2d(
    x: Tensor,
    *,
    paddings: Sequence[int],
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> Tensor:
    checks.one_of("mode", mode, "constant", "reflect", "edge")
    widths = checks.sizes("paddings", paddings)
    if len(widths) != 4:
        raise ArgumentError(f"paddings is {list(widths)}, expected [top, bottom, left, right]")
    x = channels_first("X", x, data_format)
    if mode == "constant":
        return restored(padded(x, (0, 0, 0, 0, *widths), pad_value), data_format)
    for axis, (before, after) in ((2, widths[:2]), (3, widths[2:])):
        last = x._shape[axis] - 1
        if last < (max(before, after) if mode == "reflect" else 0):
            raise ShapeError(f"an axis of length {last + 1} is too short for {mode} {list(widths)}")
        steps = np.arange(-before, last + 1 + after)
        x = _taken(
            x, axis, steps.clip(0, last) if mode == "edge" else last - abs(last - abs(steps))
        )
    return restored(x, data_format)


@operator("prelu", "X Alpha")
def prelu(x: Tensor, alpha: Tensor, *, mode: str = "all") -> Tensor:
    checks.one_of("mode", mode, "all", "channel", "element")
    checks.floats("X", x)
    checks.same_dtype("X", x, "Alpha", alpha)
    slopes = P.reshape(alpha, (math.prod(alpha._shape),))
    if mode == "channel":
        checks.rank("X", x, 2, None, "a batch axis and a channel axis")
        slopes = per_channel("Alpha", slopes, x, 1)
    else:
        shape = x._shape[1:] if mode == "element" else ()
        checks.shape("Alpha, flattened,", slopes, (math.prod(shape),), f"in mode {mode!r}")
        slopes = P.reshape(slopes, shape)
    return P.where(P.greater(x, 0), x, P.multiply(x, slopes))


@operator("lrn")
def lrn(
    x: Tensor,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "AnyLayout",
) -> Tensor:
    """Divide by a power of the sum of squares over `n` neighbouring channels."""
    if n < 1 or n % 2 == 0:
        raise ArgumentError(f"n is {n}, expected a positive odd number")
    x = channels_first("X", x, data_format)
    channels = x._shape[1]
    reach = min(n // 2, channels)
    squares = padded(P.multiply(x, x), (0, 0, reach, reach, 0, 0, 0, 0))
    total, *others = (
        P.slice(squares, P.along(squares._shape, 1, range(start, start + channels)))
        for start in range(2 * reach + 1)
    )
    for other in others:
        total = P.add(total, other)
    return restored(P.multiply(x, P.power(P.multiply_add(total, alpha, k), -beta)), data_format)


def _channels_per_part(x: Tensor, parts: int) -> int:
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    if parts < 1 or x._shape[1] % parts:
        raise ShapeError(f"X has {x._shape[1]} channels, which do not split into {parts} parts")
    return x._shape[1] // parts


@operator("shuffle_channel")
def shuffle_channel(x: Tensor, *, group: int = 1) -> Tensor:
    size = _channels_per_part(x, group)
    grouped = P.reshape(x, (x._shape[0], group, size, *x._shape[2:]))
    return P.reshape(P.transpose(grouped, (0, 2, 1, 3, 4)), x._shape)


@operator("pixel_shuffle")
def pixel_shuffle(x: Tensor, *, upscale_factor: int = 1) -> Tensor:
    (factor,) = checks.sizes("upscale_factor", [upscale_factor], 1)
    channels = _channels_per_part(x, factor * factor)
    batch, _, height, width = x._shape
    cells = P.reshape(x, (batch, channels, factor, factor, height, width))
    spread = P.transpose(cells, (0, 1, 4, 2, 5, 3))
    return P.reshape(spread, (batch, channels, height * factor, width * factor))
