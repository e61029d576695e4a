"""Resizing of images and volumes, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator
from gpugraph.ops.nn.convolution import channels_first
from gpugraph.ops.nn.convolution3d import from_channels_last, to_channels_last
from gpugraph.primitives.slicing import in_c_order, take

#: The slope of Keys' cubic at a distance of one pixel.
_CUBIC = -0.75
_FEW_CHANNELS = 4


def _cubic_taps(source: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The four pixels around each position, with their weights."""
    low, taps = np.floor(source), []
    for step in (-1, 0, 1, 2):
        d = abs(source - low - step).astype(np.float64)
        near = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1
        far = _CUBIC * (((d - 5) * d + 8) * d - 4)
        taps.append((low + step, near if step in (0, 1) else far))
    return taps


def _resize_axis(
    x: Tensor, axis: int, length: int, method: str, corners: bool, mode: int
) -> Tensor:
    """Positions are worked out in float32, since Paddle's rounding decides the nearest pixel."""
    old, steps = x._shape[axis], np.arange(length, dtype=np.float32)
    if old == length:
        return P.identity(x)
    ratio = np.float32(0 if length == 1 else (old - corners) / (length - corners))
    if method == "nearest":
        nearest = (ratio * steps).astype(np.float64) + 0.5 * corners
        return take(x, axis, np.minimum(nearest, old - 1))
    source: NDArray[Any] = ratio * steps
    if not corners and (mode == 0 or method == "bicubic"):
        source = (ratio * (steps.astype(np.float64) + 0.5) - 0.5).astype(np.float32)
    if method == "bicubic":
        taps = _cubic_taps(source)
    else:
        source = np.maximum(source, 0)
        low = np.minimum(np.floor(source), old - 1)
        share = (source - low).astype(x._dtype)
        taps = [(low, 1 - share), (low + 1, share)]
    spread, total = (length, *[1] * (len(x._shape) - 1 - axis)), None
    for positions, weights in taps:
        pixels = take(x, axis, positions.clip(0, old - 1))
        factor = P.constant(x._place, weights.astype(x._dtype).reshape(spread))
        total = (
            P.multiply(pixels, factor) if total is None else P.multiply_add(pixels, factor, total)
        )
    assert total is not None
    return total


def _resized(x: Tensor, lengths: Sequence[int], resize: Callable[..., Tensor]) -> Tensor:
    """Of images or volumes whose channels are last."""
    if x._place._infers_shapes:
        return P.blank(x, (x._shape[0], *lengths, x._shape[-1]))
    # A few channels would fill little of a vector, so they go first and vectors lie along rows.
    axes, first = range(1, len(lengths) + 1), int(x._shape[-1] <= _FEW_CHANNELS)
    x = in_c_order(P.transpose(x, (0, len(axes) + 1, *axes)) if first else x)
    # The last axis moves the shortest runs, so it is resized when the others are at their smallest.
    shrinking = [i for i in axes if lengths[i - 1] < x._shape[i + first]]
    for axis in (*shrinking, *(i for i in reversed(axes) if i not in shrinking)):
        x = resize(x, axis + first, lengths[axis - 1])
    return P.transpose(x, (0, *(i + 1 for i in axes), 1)) if first else x


def _scale_length(n: int, scale: float) -> Any:
    """Paddle multiplies in float32, where only whole scales and powers of two are exact."""
    if not P.is_free(n, scale):
        return int(np.float32(n) * np.float32(scale))
    if P.is_free(scale) or 1 not in (ratio := float(scale).as_integer_ratio()):
        return P.opaque(n, scale)
    return n * ratio[0] // ratio[1]


def _interpolation(type: str, **facts: Any) -> Callable[..., Tensor]:
    @operator(type, "X OutSize? SizeTensor*?", overrides={"Scale": "scale"}, shares_lod="", **facts)
    def formula(
        x: Tensor,
        out_size: Tensor | None = None,
        sizes: Sequence[Tensor] | None = None,
        *,
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        scale: float = 0.0,
        interp_method: str = "bilinear",
        align_corners: bool = True,
        align_mode: int = 1,
        data_layout: str = "NCHW",
    ) -> Tensor:
        dtype = x._dtype
        if interp_method in ("nearest", "bilinear") and dtype == np.uint8:
            x = P.cast(x, FLOAT32)
        # Images lie channels-last in memory, where whole pixels are copied at once.
        if volume := type == "trilinear_interp":
            checks.one_of("interp_method", interp_method, "trilinear")
            out, size = to_channels_last("X", x, data_layout), [out_d, out_h, out_w]
        else:
            checks.one_of("interp_method", interp_method, "nearest", "bilinear", "bicubic")
            out = P.transpose(channels_first("X", x, data_layout), CHANNELS_LAST)
            size = [out_h, out_w]
        image = out._shape[1:-1]
        if sizes:
            size = numbers_in("SizeTensor", sizes, len(image))
        elif out_size is not None:
            size = numbers_in("OutSize", [out_size], len(image))
        elif P.is_free(scale) or 0 < scale < math.inf:
            size = [_scale_length(n, scale) for n in image]
        lengths = checks.sizes("the output's size", size, 1)
        if 0 in image:
            raise ShapeError(f"the image is {list(image)}, expected at least one pixel")
        resize = partial(_resize_axis, method=interp_method, corners=align_corners, mode=align_mode)
        out = _resized(out, lengths, resize)
        if volume:
            return from_channels_last(out, data_layout)
        return P.cast(out if data_layout == "NHWC" else P.transpose(out, (0, 3, 1, 2)), dtype)

    return formula


nearest_interp = _interpolation("nearest_interp", paddle_dtypes="floats")
bilinear_interp = _interpolation("bilinear_interp", paddle_dtypes="floats")
bicubic_interp = _interpolation("bicubic_interp")
trilinear_interp = _interpolation("trilinear_interp")
