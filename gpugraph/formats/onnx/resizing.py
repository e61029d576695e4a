"""Resizing and sampling of images and volumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT64
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import rule
from gpugraph.formats.onnx.windows import channels_first, to_data_format
from gpugraph.graph.symbolic import Extent, is_fixed, same

#: A free axis is taken to be no longer than this when the rounding of positions is compared.
_LONGEST = 2**14


def _scaled(g: Graph, n: Extent, scale: float | OnnxValue) -> Extent:
    if not isinstance(scale, OnnxValue):
        if is_fixed(n):
            return int(np.float32(n) * np.float32(scale))
        if scale == int(scale):
            return n * int(scale)
    factor = g.cast(g.operand(scale, FLOAT32), FLOAT32)
    return g.items(g.cast(g("Mul", g.operand(n, FLOAT32), factor), INT64))[0]


def _picks_alike(old: Extent, new: Extent, corners: bool) -> bool:
    """Whether Resize takes the pixels that Paddle takes, although they round differently."""
    if not is_fixed(old, new):
        factor = new // old
        if corners or not is_fixed(factor) or not same([factor * old], [new]) or factor > 64:
            return False
        old, new = _LONGEST, _LONGEST * factor
    if new == 1:
        return True
    steps, top, bottom = np.arange(new, dtype=np.float32), old - corners, new - corners
    ours = (np.float32(top / bottom) * steps).astype(np.float64) + 0.5 * corners
    exact = np.arange(new) * top / bottom + 0.5 * corners
    theirs = steps * top / bottom + 0.5 if corners else steps / (np.float32(new) / np.float32(old))
    return all(np.array_equal(np.floor(ours), np.floor(other)) for other in (exact, theirs))


def _nearest(g: Graph, x: OnnxValue, axis: int, new: Extent, corners: bool) -> OnnxValue:
    """Paddle's arithmetic, step by step."""
    old, steps = x.shape[axis], g.cast(g.positions(new), FLOAT32)
    top, bottom = (g.operand(n - corners, FLOAT64) for n in (old, new))
    ratio = g.cast(g("Div", top, g("Max", bottom, 1)), FLOAT32)
    source = g("Add", g.cast(g("Mul", steps, ratio), FLOAT64), 0.5 * corners)
    return g("Gather", x, g.cast(g("Min", source, old - 1), INT64), axis=axis)


@rule("nearest_interp", "bilinear_interp", "bicubic_interp", "trilinear_interp")
def _resize(
    g: Graph,
    x: OnnxValue,
    out_size: OnnxValue | None,
    sizes: Sequence[OnnxValue] | None,
    *,
    scale: float | OnnxValue,
    interp_method: str,
    align_corners: bool,
    data_layout: str,
    **attrs: Any,
) -> OnnxValue | None:
    x = channels_first(g, x, data_layout)
    image, corners = x.shape[2:], bool(align_corners)
    size, factor = [attrs["out_d"], attrs["out_h"], attrs["out_w"]][-len(image) :], None
    if given := sizes or (out_size and [out_size]):
        size = [n for part in given for n in g.items(part)]
    elif isinstance(scale, OnnxValue) or 0 < scale < np.inf:
        size = [_scaled(g, n, scale) for n in image]
        factor = scale if not isinstance(scale, OnnxValue) and scale == int(scale) else None
    if any(is_fixed(n) and n < 1 for n in (*image, *size)):
        return None  # the formula says what is wrong
    settings: dict[str, Any] = {"mode": "linear"}
    transform = "pytorch_half_pixel" if attrs["align_mode"] == 0 else "asymmetric"
    if interp_method == "nearest":
        if not all(_picks_alike(*pair, corners) for pair in zip(image, size, strict=True)):
            for axis, new in enumerate(size, 2):
                x = _nearest(g, x, axis, new, corners)
            return to_data_format(g, x, data_layout)
        rounding = "round_prefer_ceil" if corners else "floor"
        settings, transform = {"mode": "nearest", "nearest_mode": rounding}, "asymmetric"
    elif interp_method == "bicubic":
        # Paddle centres a single pixel in a way that ONNX has no name for.
        if not corners and 1 in size:
            return None
        settings, transform = {"mode": "cubic"}, "half_pixel"
    if x.dtype == FLOAT64:  # which runtimes do not resize
        return None
    settings["coordinate_transformation_mode"] = "align_corners" if corners else transform
    shape = [*x.shape[:2], *size]
    if factor:
        scales = g.constant(np.array([1, 1, *[factor] * len(image)], FLOAT32))
        return to_data_format(g, g("Resize", x, None, scales, shape=shape, **settings), data_layout)
    return to_data_format(
        g, g("Resize", x, None, None, shape, shape=shape, **settings), data_layout
    )


@rule("grid_sampler")
def _grid_sampler(g: Graph, x: OnnxValue, grid: OnnxValue) -> OnnxValue | None:
    if x.dtype != FLOAT32:
        return None
    return g("GridSample", x, grid, align_corners=1, shape=[*x.shape[:2], *grid.shape[1:3]])
