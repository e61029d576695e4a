"""Functions that resize, pad and mix the channels of images."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import (
    activate,
    declare_shape,
    integer,
    integers,
    late_integers,
    late_number,
    number,
    pair,
)
from gpugraph.fluid._parameters import creator, require, shape_of
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.nn import bilinear, norms
from gpugraph.ops.vision import grid_sampling, images, resizing
from gpugraph.static.builder import as_variables

__all__ = [
    "affine_channel",
    "affine_grid",
    "fsp_matrix",
    "grid_sampler",
    "image_resize",
    "image_resize_short",
    "interpolate",
    "lrn",
    "pad2d",
    "pixel_shuffle",
    "prelu",
    "resize_bilinear",
    "resize_nearest",
    "resize_trilinear",
    "shuffle_channel",
    "space_to_depth",
    "temporal_shift",
    "unfold",
]

_RESIZERS = {
    "BILINEAR": resizing.bilinear_interp,
    "NEAREST": resizing.nearest_interp,
    "BICUBIC": resizing.bicubic_interp,
    "TRILINEAR": resizing.trilinear_interp,
}


def image_resize(
    input: Tensor,
    out_shape: Any = None,
    scale: float | Tensor | None = None,
    name: str | None = None,
    resample: str = "BILINEAR",
    actual_shape: Tensor | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    """Resize to `actual_shape`, or else to `out_shape`, or else by `scale`.

    Without `align_corners`, `align_mode=0` lines up the centres of the pixels.
    """
    checks.one_of("resample", resample, *_RESIZERS)
    if align_mode not in (0, 1):
        raise ArgumentError(f"align_mode is {align_mode!r}, expected 0 or 1")
    names, axes = ["out_h", "out_w"], "a height and a width"
    if resample == "TRILINEAR":
        checks.one_of("data_format", data_format, "NCDHW", "NDHWC")
        names, axes = ["out_d", *names], f"a depth, {axes}"
        data_format = data_format.replace("D", "")
    attrs: dict[str, Any] = {}
    size = out_shape if actual_shape is None and isinstance(out_shape, Tensor) else actual_shape
    if isinstance(out_shape, list | tuple) and any(isinstance(n, Tensor) for n in out_shape):
        size = None  # such a list comes before `actual_shape`
    lengths: list[Any] = []
    if out_shape is not None and not isinstance(out_shape, Tensor):
        given = out_shape if isinstance(out_shape, Iterable) else [out_shape]
        lengths = late_integers(
            [int(n) if isinstance(n, float | np.floating) else n for n in given]
        )
        if len(lengths) != len(names):
            raise ArgumentError(f"out_shape is {out_shape!r}, expected {axes}")
    sizes: list[Any] = [size]
    if any(isinstance(n, Tensor) for n in lengths):
        sizes.append(as_variables(lengths))
    elif size is None and lengths:
        attrs.update(zip(names, lengths, strict=True))
    elif size is None:
        if scale is None:
            raise ArgumentError("image_resize: give out_shape or scale")
        attrs["scale"] = late_number(scale)
    out = _RESIZERS[resample](
        input,
        *sizes,
        interp_method=resample.lower(),
        align_corners=align_corners,
        align_mode=align_mode,
        data_layout=data_format,
        **attrs,
    )
    if size is None or not out._is_symbolic:
        return out
    # Until it runs, Paddle expects the size that `out_shape` or `scale` would give.
    first = 1 if data_format == "NHWC" else 2
    expected, image = list(input.shape), slice(first, first + len(names))
    if not lengths and out_shape is None and scale is not None and not isinstance(scale, Tensor):
        lengths = [-1 if n < 0 else int(n * scale) for n in expected[image]]
    expected[image] = lengths
    return declare_shape(out, expected)


interpolate = image_resize


def image_resize_short(input: Tensor, out_short_len: int, resample: str = "BILINEAR") -> Tensor:
    """Resize so that the shorter side is `out_short_len`, keeping the proportions."""
    shape_of("image_resize_short", input, 4, 4)
    if -1 in (sides := input.shape[2:]):
        raise ArgumentError("image_resize_short: the height and width must be known")
    ratio = out_short_len / max(min(sides), 1)
    return image_resize(input, [int(n * ratio + 0.5) for n in sides], resample=resample)


def resize_trilinear(
    input: Tensor,
    out_shape: Any = None,
    scale: float | Tensor | None = None,
    name: str | None = None,
    actual_shape: Tensor | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCDHW",
) -> Tensor:
    """`image_resize` of volumes, by linear interpolation along all three axes."""
    settings = actual_shape, align_corners, align_mode, data_format
    return image_resize(input, out_shape, scale, name, "TRILINEAR", *settings)


def resize_bilinear(
    input: Tensor,
    out_shape: Any = None,
    scale: float | Tensor | None = None,
    name: str | None = None,
    actual_shape: Tensor | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    """`image_resize` by linear interpolation along both axes."""
    settings = actual_shape, align_corners, align_mode, data_format
    return image_resize(input, out_shape, scale, name, "BILINEAR", *settings)


def resize_nearest(
    input: Tensor,
    out_shape: Any = None,
    scale: float | Tensor | None = None,
    name: str | None = None,
    actual_shape: Tensor | None = None,
    align_corners: bool = True,
    data_format: str = "NCHW",
) -> Tensor:
    """`image_resize` by copying pixels."""
    settings = actual_shape, align_corners, 1, data_format
    return image_resize(input, out_shape, scale, name, "NEAREST", *settings)


def grid_sampler(x: Tensor, grid: Tensor, name: str | None = None) -> Tensor:
    """Bilinear samples at the pairs (x, y) of `grid`, from -1 to 1; zeros outside the image."""
    return grid_sampling.grid_sampler(x, grid)


def pad2d(
    input: Tensor,
    paddings: Sequence[int] | Tensor = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Add [top, bottom, left, right] pixels: "constant", "reflect" or "edge" ones."""
    return images.pad2d(
        input,
        paddings=late_integers(paddings),
        mode=mode,
        pad_value=number(pad_value),
        data_format=data_format,
    )


def affine_channel(
    x: Tensor,
    scale: Any = None,
    bias: Any = None,
    data_layout: str = "NCHW",
    name: str | None = None,
    act: str | None = None,
) -> Tensor:
    """`x * scale + bias`, with one scale and bias per channel."""
    layout = "NHWC" if data_layout == "AnyLayout" else data_layout
    return activate(norms.affine_channel(x, scale, bias, data_layout=layout), act)


def prelu(x: Tensor, mode: str, param_attr: Attr = None, name: str | None = None) -> Tensor:
    """A leaky ReLU whose slopes are a new parameter: one in "all", per "channel" or "element"."""
    checks.one_of("mode", mode, "all", "channel", "element")
    shape_of("prelu", x, 1)
    shape = {"all": [1], "channel": [1, *x._shape[1:2], 1, 1], "element": [1, *x._shape[1:]]}[mode]
    require("prelu", param_attr=param_attr)
    slopes = creator("prelu", name)(shape, param_attr, x.dtype, False, Constant(0.25))
    return images.prelu(x, slopes, mode=mode)


def lrn(
    input: Tensor,
    n: int = 5,
    k: float = 1.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """`input / (k + alpha * s) ** beta`, where s sums the squares of `n` adjacent channels."""
    return images.lrn(
        input,
        n=integer(n),
        k=number(k),
        alpha=number(alpha),
        beta=number(beta),
        data_format=data_format,
    )


def shuffle_channel(x: Tensor, group: int, name: str | None = None) -> Tensor:
    """Interleave the channels of `group` equal groups."""
    return images.shuffle_channel(x, group=integer(group))


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    """Turn each `upscale_factor ** 2` channels into one, that much larger."""
    return images.pixel_shuffle(x, upscale_factor=integer(upscale_factor))


def space_to_depth(x: Tensor, blocksize: int, name: str | None = None) -> Tensor:
    """YOLOv2's reorg: `blocksize ** 2` times the channels, in an image that much smaller."""
    return images.space_to_depth(x, blocksize=integer(blocksize))


def temporal_shift(
    x: Tensor, seg_num: int, shift_ratio: float = 0.25, name: str | None = None
) -> Tensor:
    """In clips of `seg_num` frames, move a share of the channels a frame on, and as many back."""
    return images.temporal_shift(x, seg_num=integer(seg_num), shift_ratio=number(shift_ratio))


def unfold(
    x: Tensor,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    name: str | None = None,
) -> Tensor:
    """Each window as a column: [batch, channels * window, positions]."""
    sides = integers(paddings)
    return images.unfold(
        x,
        kernel_sizes=pair("kernel_sizes", kernel_sizes),
        strides=pair("strides", strides),
        paddings=sides * (4 // len(sides)) if len(sides) in (1, 2) else sides,
        dilations=pair("dilations", dilations),
    )


def affine_grid(theta: Tensor, out_shape: Any, name: str | None = None) -> Tensor:
    """The grid, for `grid_sampler`, of each 2 by 3 map; `out_shape` is that of NCHW images."""
    if isinstance(out_shape, Tensor):
        return grid_sampling.affine_grid(theta, out_shape)  # type: ignore[call-arg, arg-type]
    shape = late_integers(out_shape)
    # The batch size is theta's, so a trace need not depend on the one that is given.
    return grid_sampling.affine_grid(
        theta, output_shape=[1, 1, *shape[2:]] if len(shape) == 4 else shape
    )


def fsp_matrix(x: Tensor, y: Tensor) -> Tensor:
    """For each channel of `x` and each of `y`, the mean of their product over the image."""
    return bilinear.fsp(x, y)
