"""Functions that resize, pad and mix the channels of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import activate, integer, integers, number
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.param_attr import Attr, _create_parameter
from gpugraph.ops import checks, images, norms, sampling

__all__ = [
    "affine_channel",
    "grid_sampler",
    "image_resize",
    "lrn",
    "pad2d",
    "pixel_shuffle",
    "prelu",
    "resize_bilinear",
    "resize_nearest",
    "shuffle_channel",
]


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
    checks.one_of("resample", resample, "BILINEAR", "NEAREST")
    attrs: dict[str, Any] = {}
    size = out_shape if isinstance(out_shape, Tensor) else actual_shape
    if size is None and out_shape is not None:
        if len(lengths := integers(out_shape)) != 2:
            raise ArgumentError(f"out_shape is {out_shape!r}, expected a height and a width")
        attrs["out_h"], attrs["out_w"] = lengths
    elif size is None:
        if scale is None:
            raise ArgumentError("image_resize: give out_shape or scale")
        attrs["scale"] = number(scale)
    resize = images.bilinear_interp if resample == "BILINEAR" else images.nearest_interp
    return resize(
        input,
        size,
        interp_method=resample.lower(),
        align_corners=align_corners,
        align_mode=align_mode,
        data_layout=data_format,
        **attrs,
    )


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
    return sampling.grid_sampler(x, grid)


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
        paddings=integers(paddings),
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
    shape = {"all": [1], "channel": [1, *x._shape[1:2], 1, 1], "element": [1, *x._shape[1:]]}[mode]
    owner = name or state.names("prelu")
    slopes = _create_parameter(owner, shape, param_attr, x.dtype, False, Constant(0.25))
    if slopes is None:
        raise ArgumentError("prelu: param_attr cannot be False")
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
