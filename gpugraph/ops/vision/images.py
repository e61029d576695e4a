"""Operators that pad images, and that mix or move their channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.nn.convolution import channels_first, sliding, to_data_format
from gpugraph.ops.nn.norms import per_channel
from gpugraph.ops.tensor.shapes import pad_constant
from gpugraph.primitives.slicing import take
from gpugraph.primitives.upcasting import upcast


def _pad_from_inside(x: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    """Gathers whole pixels, so the result lies channels last."""
    (batch, channels, height, width), (top, bottom, left, right) = x._shape, widths
    size = top + height + bottom, left + width + right
    if x._place._infers_shapes:
        return P.blank(x, (batch, channels, *size))

    def sources(before: int, last: int, after: int) -> NDArray[Any]:
        steps = np.arange(-before, last + 1 + after)
        return steps.clip(0, last) if mode == "edge" else last - abs(last - abs(steps))

    at = sources(top, height - 1, bottom)[:, None] * width + sources(left, width - 1, right)
    pixels = P.reshape(P.transpose(x, CHANNELS_LAST), (batch, height * width, channels))
    return P.transpose(
        P.reshape(take(pixels, 1, at.ravel()), (batch, *size, channels)), (0, 3, 1, 2)
    )


@operator("pad2d", overrides={"Paddings": "paddings"}, precision="follow")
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
    x = channels_first("X", x, data_format, checks.numbers)
    if mode == "constant":
        return to_data_format(pad_constant(x, (0, 0, 0, 0, *widths), pad_value), data_format)
    for axis, (before, after) in ((2, widths[:2]), (3, widths[2:])):
        last = x._shape[axis] - 1
        if not P.may_fit(P.greatest(before, after) if mode == "reflect" else 0, last):
            raise ShapeError(f"an axis of length {last + 1} is too short for {mode} {list(widths)}")
    return to_data_format(_pad_from_inside(x, widths, mode), data_format)


@operator("prelu", "X Alpha", precision="follow")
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


@operator("lrn", paddle_dtypes="float32", side_outputs="MidOut")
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
    dtype, x = x._dtype, upcast(channels_first("X", x, data_format))
    if x._place._infers_shapes:
        return to_data_format(P.cast(P.blank(x, x._shape), dtype), data_format)
    channels = x._shape[1]
    reach = min(n // 2, channels)
    squares = pad_constant(P.multiply(x, x), (0, 0, reach, reach, 0, 0, 0, 0))
    total, *others = (
        P.slice(squares, P.along(squares._shape, 1, range(start, start + channels)))
        for start in range(2 * reach + 1)
    )
    for other in others:
        total = P.add(total, other)
    out = P.multiply(x, P.power(P.multiply_add(total, alpha, k), -beta))
    return to_data_format(P.cast(out, dtype), data_format)


def _channels_per_part(x: Tensor, parts: int) -> int:
    checks.rank("X", x, 4, 4, "[batch, channels, height, width]")
    if parts < 1 or x._shape[1] % parts:
        raise ShapeError(f"X has {x._shape[1]} channels, which do not split into {parts} parts")
    return x._shape[1] // parts


@operator("shuffle_channel", precision="follow", shares_lod="")
def shuffle_channel(x: Tensor, *, group: int = 1) -> Tensor:
    size = _channels_per_part(x, group)
    grouped = P.reshape(x, (x._shape[0], group, size, *x._shape[2:]))
    return P.reshape(P.transpose(grouped, (0, 2, 1, 3, 4)), x._shape)


@operator("pixel_shuffle", paddle_dtypes="floats", precision="follow", shares_lod="")
def pixel_shuffle(x: Tensor, *, upscale_factor: int = 1) -> Tensor:
    (factor,) = checks.sizes("upscale_factor", [upscale_factor], 1)
    channels = _channels_per_part(x, factor * factor)
    batch, _, height, width = x._shape
    cells = P.reshape(x, (batch, channels, factor, factor, height, width))
    spread = P.transpose(cells, (0, 1, 4, 2, 5, 3))
    return P.reshape(spread, (batch, channels, height * factor, width * factor))


@operator("space_to_depth")
def space_to_depth(x: Tensor, *, blocksize: int = 2) -> Tensor:
    """YOLOv2's reorg. It spreads channels over pixels, and reads the result in the other shape."""
    (block,) = checks.sizes("blocksize", [blocksize], 2)
    part = _channels_per_part(x, block * block)
    batch, channels, height, width = x._shape
    if height % block or width % block:
        raise ShapeError(f"the image is {[height, width]}, expected multiples of {block}")
    cells = P.transpose(
        P.reshape(x, (batch, block, block, part, height, width)), (0, 3, 4, 1, 5, 2)
    )
    return P.reshape(cells, (batch, channels * block * block, height // block, width // block))


@operator("temporal_shift", paddle_dtypes="floats")
def temporal_shift(x: Tensor, *, seg_num: int, shift_ratio: float = 0.25) -> Tensor:
    """A share of the channels comes from the frame before, and as many from the frame after."""
    checks.rank("X", x, 4, 4, "[clips * seg_num, channels, height, width]")
    frames, channels, height, width = x._shape
    if seg_num < 1 or frames % seg_num:
        raise ShapeError(f"seg_num is {seg_num}, expected a divisor of {frames} frames")
    if not 0 <= shift_ratio <= 0.5:
        raise ArgumentError(f"shift_ratio is {shift_ratio}, expected 0 to 0.5")
    if x._place._infers_shapes:
        return P.blank(x, x._shape)
    first, second = (int(np.float32(n * channels) * np.float32(shift_ratio)) for n in (1, 2))
    clips = P.reshape(
        P.transpose(x, CHANNELS_LAST), (frames // seg_num, seg_num, height * width, channels)
    )
    parts = []
    for shift, span in (
        (1, range(first)),
        (-1, range(first, second)),
        (0, range(second, channels)),
    ):
        part = P.slice(clips, P.along(clips._shape, 3, span))
        if shift:
            source, target = (range(max(n, 0), seg_num + min(n, 0)) for n in (-shift, shift))
            shape = part._shape
            part = P.slice(part, P.along(shape, 1, source))
            part = P.unslice(part, shape, P.along(shape, 1, target))
        parts.append(part)
    out = P.reshape(P.concat(parts, 3), (frames, height, width, channels))
    return P.transpose(out, (0, 3, 1, 2))


@operator("unfold", "X", "Y", shares_lod="")
def unfold(
    x: Tensor,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Each window as a column. `paddings` is [top, left, bottom, right]."""
    x = channels_first("X", x, "NCHW")
    if len(paddings) != 4:
        raise ArgumentError(f"paddings is {list(paddings)}, expected [top, left, bottom, right]")
    top, left, bottom, right = paddings
    settings = tuple(strides), (top, bottom, left, right), tuple(dilations), "EXPLICIT"
    window = sliding(x._shape[2:], tuple(kernel_sizes), *settings)
    counts, (batch, channels) = window.positions(x._shape[2:]), x._shape[:2]
    shape = batch, channels * math.prod(window.size), math.prod(counts)
    if x._place._infers_shapes:
        return P.blank(x, shape)
    x = pad_constant(x, (0, 0, 0, 0, top, window.after[0], left, window.after[1]))
    rows, columns = (
        [range(start, start + (count - 1) * step + 1, step) for start in range(0, k * gap, gap)]
        for count, k, step, gap in zip(counts, window.size, strides, dilations, strict=True)
    )
    taps = [P.slice(x, (P.whole(batch), range(channels), i, j)) for i in rows for j in columns]
    return P.reshape(P.concat(taps, 2), shape)
