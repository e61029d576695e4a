"""Functions that make their own parameters.

As in Paddle, each call in dygraph mode makes new ones, so nothing is learned from call to call.
A static graph shares those that a `ParamAttr` names alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid import _arguments, _parameters
from gpugraph.fluid._arguments import activate, extents, integer, integers, pair
from gpugraph.fluid._parameters import Extent, creator, finish, require, shape_of
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.nn import bilinear, convolution, convolution3d
from gpugraph.ops.vision import grid_sampling

__all__ = [
    "bilinear_tensor_product",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "deformable_conv",
    "embedding",
    "fc",
]


def fc(
    input: Tensor | Sequence[Tensor],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Attr | Sequence[Attr] = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A new fully connected layer, on one input or a list, each flattened at `num_flatten_dims`."""
    require("fc", param_attr=param_attr)
    widths = _parameters.fc_widths("fc", input, num_flatten_dims)
    create, dtype = creator("fc", name), _parameters.as_list(input)[0].dtype
    weights = _parameters.fc_weights(create, widths, size, param_attr, dtype)
    bias = create([size], bias_attr, dtype, True)
    return _parameters.fully_connected(input, weights, bias, num_flatten_dims, act)


def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    dtype: Any = "float32",
) -> Tensor:
    """Rows of a new table, in place of the input's last axis, whose length is 1."""
    require("embedding", param_attr=param_attr)
    row = _parameters.padding_row("embedding", size, is_distributed, padding_idx)
    table = creator("embedding")(integers(size), param_attr, dtype)
    return _parameters.look_up_column("embedding", table, input, row, bool(is_sparse))


_CONVOLUTIONS: dict[str, Callable[..., Tensor]] = {
    "conv2d": convolution.conv2d,
    "conv2d_transpose": convolution.conv2d_transpose,
    "conv3d": convolution3d.conv3d,
    "conv3d_transpose": convolution3d.conv3d_transpose,
}


def _convolve(
    kind: str,
    x: Tensor,
    count: int,
    output_size: Extent | None,
    filter_size: Extent | None,
    stride: Extent,
    padding: Any,
    dilation: Extent,
    groups: int | None,
    param_attr: Attr,
    bias_attr: Attr,
    use_cudnn: bool,
    act: str | None,
    name: str | None,
    data_format: str,
) -> Tensor:
    axes, transposed = 2 if "2d" in kind else 3, kind.endswith("transpose")
    formats = ("NCHW", "NHWC") if axes == 2 else ("NCDHW", "NDHWC")
    checks.one_of(f"{kind}: data_format", data_format, *formats)
    require(kind, param_attr=param_attr)
    shape, last = shape_of(kind, x, axes + 2, axes + 2), data_format.endswith("C")
    channels, image = (shape[-1], shape[1:-1]) if last else (shape[1], shape[2:])
    attrs = {
        "strides": extents("stride", stride, axes),
        "dilations": extents("dilation", dilation, axes),
        "groups": 1 if groups is None else groups,
        "data_format": data_format.replace("D", "") if transposed else data_format,
        **_arguments.padding(padding, data_format, axes),
    }
    if output_size is not None:
        attrs["output_size"] = extents("output_size", output_size, axes)
    if filter_size is None and transposed:
        filter_size = _parameters.filter_size_for(
            *(attrs.get("output_size"), image, attrs["strides"]),
            *(attrs["paddings"], attrs["dilations"]),
        )
    # Paddle names the parameters after the kernel that it picks.
    whole = count == channels if transposed else count % max(channels, 1) == 0
    depthwise = axes == 2 and channels == groups and whole and not use_cudnn
    create = creator(f"depthwise_{kind}" if depthwise else kind, name)
    size = extents("filter_size", filter_size, axes)
    weight = _parameters.filters(
        create, channels, count, size, groups, param_attr, x.dtype, transposed
    )
    out = _CONVOLUTIONS[kind](x, weight, **attrs)
    return finish(out, create([count], bias_attr, x.dtype, True), -1 if last else 1, act)


def conv2d(
    input: Tensor,
    num_filters: int,
    filter_size: Extent,
    stride: Extent = 1,
    padding: Any = 0,
    dilation: Extent = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """A convolution of images with new filters."""
    window = None, filter_size, stride, padding, dilation, groups
    rest = param_attr, bias_attr, use_cudnn, act, name, data_format
    return _convolve("conv2d", input, num_filters, *window, *rest)


def conv3d(
    input: Tensor,
    num_filters: int,
    filter_size: Extent,
    stride: Extent = 1,
    padding: Any = 0,
    dilation: Extent = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCDHW",
) -> Tensor:
    """A convolution of volumes with new filters."""
    window = None, filter_size, stride, padding, dilation, groups
    rest = param_attr, bias_attr, use_cudnn, act, name, data_format
    return _convolve("conv3d", input, num_filters, *window, *rest)


def conv2d_transpose(
    input: Tensor,
    num_filters: int,
    output_size: Extent | None = None,
    filter_size: Extent | None = None,
    padding: Any = 0,
    stride: Extent = 1,
    dilation: Extent = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """A transposed convolution of images with new filters, which `output_size` can size."""
    window = output_size, filter_size, stride, padding, dilation, groups
    rest = param_attr, bias_attr, use_cudnn, act, name, data_format
    return _convolve("conv2d_transpose", input, num_filters, *window, *rest)


def conv3d_transpose(
    input: Tensor,
    num_filters: int,
    output_size: Extent | None = None,
    filter_size: Extent | None = None,
    padding: Any = 0,
    stride: Extent = 1,
    dilation: Extent = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCDHW",
) -> Tensor:
    """A transposed convolution of volumes with new filters, which `output_size` can size."""
    window = output_size, filter_size, stride, padding, dilation, groups
    rest = param_attr, bias_attr, use_cudnn, act, name, data_format
    return _convolve("conv3d_transpose", input, num_filters, *window, *rest)


def deformable_conv(
    input: Tensor,
    offset: Tensor,
    mask: Any,
    num_filters: int,
    filter_size: Extent,
    stride: Extent = 1,
    padding: Extent = 0,
    dilation: Extent = 1,
    groups: int | None = None,
    deformable_groups: int | None = None,
    im2col_step: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    modulated: bool = True,
    name: str | None = None,
) -> Tensor:
    """A convolution with new filters, whose taps move by `offset` and are weighted by `mask`."""
    require("deformable_conv", param_attr=param_attr)
    channels, size = shape_of("deformable_conv", input, 4, 4)[1], pair("filter_size", filter_size)
    create, dtype = creator("deformable_conv", name), input.dtype
    weight = _parameters.filters(create, channels, num_filters, size, groups, param_attr, dtype)
    attrs: dict[str, Any] = {
        "strides": pair("stride", stride),
        "paddings": pair("padding", padding),
        "dilations": pair("dilation", dilation),
        "groups": 1 if groups is None else groups,
        "deformable_groups": 1 if deformable_groups is None else integer(deformable_groups),
        "im2col_step": 1,
    }
    if modulated:
        out = grid_sampling.deformable_conv(input, offset, mask, weight, **attrs)
    else:
        out = grid_sampling.deformable_conv_v1(input, offset, weight, **attrs)
    return finish(out, create([num_filters], bias_attr, dtype, True), 1, None)


def bilinear_tensor_product(
    x: Tensor,
    y: Tensor,
    size: int,
    act: str | None = None,
    name: str | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
) -> Tensor:
    """`x @ weight[i] @ y + bias[0, i]` for each row of the inputs, with new parameters."""
    owner = "bilinear_tensor_product"
    require(owner, param_attr=param_attr)
    shape = [size, *(shape_of(owner, each, 2, 2)[1] for each in (x, y))]
    create = creator(owner, name)
    weight, bias = create(shape, param_attr, x.dtype), create([1, size], bias_attr, x.dtype, True)
    return activate(bilinear.bilinear_tensor_product(x, y, weight, bias), act)
