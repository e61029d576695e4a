"""The layers that see their input as an image. Arguments are widths, unless they end in `_y`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.formats.v2.config import V2, positions
from gpugraph.v2._output import Bias, LayerOutput, count, expect, named
from gpugraph.v2.activation import Base, Linear, Relu
from gpugraph.v2.attr import ExtraAttr, ParamAttr
from gpugraph.v2.pooling import BasePool, Max

Extent = int | Sequence[int]


def _sides(argument: str, x: Extent, y: int | None, least: int = 1) -> tuple[int, int]:
    """The height and the width. A pair that the caller gives has the width first."""
    if isinstance(x, Sequence):
        if len(x) != 2 or y is not None:
            raise ArgumentError(f"{argument} is {x}, expected a number or a width and a height")
        x, y = x
    return count(argument, x if y is None else y, least), count(argument, x, least)


def _shaped(layer: LayerOutput, channels: int, height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise ShapeError(
            f"{layer.name}: the window does not fit the image of {layer.parents[0].name}"
        )
    layer._config.MergeFrom(
        V2.LayerConfig(size=channels * height * width, height=height, width=width)
    )
    layer.num_filters = channels


def img_conv(
    input: LayerOutput,
    filter_size: Extent,
    num_filters: int,
    name: str | None = None,
    num_channels: int | None = None,
    act: Base | None = None,
    groups: int = 1,
    stride: Extent = 1,
    padding: Extent = 0,
    dilation: Extent = 1,
    bias_attr: Bias = None,
    param_attr: ParamAttr | None = None,
    shared_biases: bool = True,
    layer_attr: ExtraAttr | None = None,
    filter_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    dilation_y: int | None = None,
    trans: bool = False,
    layer_type: str | None = None,
) -> LayerOutput:
    """A convolution, followed by relu unless `act` is given. With `trans`, a transposed one."""
    channels, *image = expect("input", input, LayerOutput)._image(num_channels)
    filters, groups = count("num_filters", num_filters), count("groups", groups)
    if channels % groups or filters % groups:
        raise ShapeError(f"groups is {groups}, expected a divisor of {channels} and of {filters}")
    kinds = ("exconvt", "cudnn_convt") if trans else ("exconv", "cudnn_conv")
    if layer_type not in (None, *kinds):
        raise ArgumentError(f"layer_type is {layer_type!r}, expected one of {kinds}")
    size, strides = (
        _sides("filter_size", filter_size, filter_size_y),
        _sides("stride", stride, stride_y),
    )
    paddings, dilations = (
        _sides("padding", padding, padding_y, 0),
        _sides("dilation", dilation, dilation_y),
    )
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)]
    out = [
        (n - 1) * s + k - 2 * p if trans else positions(n, k, p, s, round_up=False)
        for n, k, p, s in zip(image, spans, paddings, strides, strict=True)
    ]
    layer = LayerOutput(
        named(name, "conv"), layer_type or kinds[0], [input], act or Relu(), layer_attr
    )
    _shaped(layer, filters, out[0], out[1])
    layer._config.num_filters, layer._config.shared_biases = filters, bool(shared_biases)
    conf = layer._config.inputs[0].conv_conf
    conf.channels, conf.groups, conf.caffe_mode = channels, groups, True
    conf.filter_size_y, conf.filter_size = size
    conf.stride_y, conf.stride = strides
    conf.padding_y, conf.padding = paddings
    conf.dilation_y, conf.dilation = dilations
    # A transposed convolution is described by the plain one that it undoes.
    conf.img_size_y, conf.img_size = out if trans else image
    conf.output_y, conf.output_x = image if trans else out
    conf.filter_channels = (filters if trans else channels) // groups

    attr = expect("param_attr", param_attr or ParamAttr(), ParamAttr)
    initial = {"initial_smart": False, "initial_std": (2 / (size[1] ** 2 * channels)) ** 0.5}
    values = filters * channels // groups * math.prod(size)
    layer._add_weight(0, attr, values, (), **initial if attr.attr.get("initial_smart") else {})
    layer._add_bias(bias_attr, filters if shared_biases else layer.size, 1)
    return layer


def img_pool(
    input: LayerOutput,
    pool_size: int,
    name: str | None = None,
    num_channels: int | None = None,
    pool_type: BasePool | None = None,
    stride: int = 1,
    padding: int = 0,
    layer_attr: ExtraAttr | None = None,
    pool_size_y: int | None = None,
    stride_y: int | None = None,
    padding_y: int | None = None,
    ceil_mode: bool = True,
    exclude_mode: bool | None = None,
) -> LayerOutput:
    """Pooling, by the maximum unless `pool_type` is given. The output's size is rounded up.

    With `exclude_mode=False` an average divides by the whole window, not by its part in the image.
    """
    channels, *image = expect("input", input, LayerOutput)._image(num_channels)
    kind = expect("pool_type", pool_type or Max(), BasePool)
    size, strides = _sides("pool_size", pool_size, pool_size_y), _sides("stride", stride, stride_y)
    paddings = _sides("padding", padding, padding_y, 0)
    axes = zip(image, size, paddings, strides, strict=True)
    out = [positions(n, k, p, s, ceil_mode) for n, k, p, s in axes]
    layer = LayerOutput(named(name, "pool"), "pool", [input], Linear(), layer_attr)
    _shaped(layer, channels, out[0], out[1])
    conf = layer._config.inputs[0].pool_conf
    conf.pool_type, conf.channels = kind.name, channels
    conf.size_y, conf.size_x = size
    conf.stride_y, conf.stride = strides
    conf.padding_y, conf.padding = paddings
    conf.img_size_y, conf.img_size = image
    conf.output_y, conf.output_x = out
    if exclude_mode is not None:
        conf.exclude_mode = bool(exclude_mode)
    return layer


def batch_norm(
    input: LayerOutput,
    act: Base | None = None,
    name: str | None = None,
    img3D: bool = False,
    num_channels: int | None = None,
    bias_attr: Bias = None,
    param_attr: ParamAttr | None = None,
    layer_attr: ExtraAttr | None = None,
    batch_norm_type: str | None = None,
    epsilon: float = 1e-5,
    moving_average_fraction: float = 0.9,
    use_global_stats: bool | None = None,
    mean_var_names: Sequence[str] | None = None,
) -> LayerOutput:
    """Batch normalization, followed by relu unless `act` is given.

    With `use_global_stats=False` it uses each batch's own statistics, at inference too.
    """
    expect("input", input, LayerOutput)
    if img3D:
        raise ArgumentError("batch_norm: img3D is not supported")
    if batch_norm_type not in (None, "batch_norm", "cudnn_batch_norm"):
        raise ArgumentError(f"batch_norm_type is {batch_norm_type!r}, expected (cudnn_)batch_norm")
    if not epsilon >= 1e-5:
        raise ArgumentError(f"epsilon is {epsilon}, but v2 needs at least 1e-5")
    if mean_var_names is not None and len(mean_var_names) != 2:
        raise ArgumentError(f"mean_var_names is {mean_var_names}, expected two names")
    channels, height, width = input._image(num_channels or input.num_filters or input.size)
    layer = LayerOutput(
        named(name, "batch_norm"),
        batch_norm_type or "batch_norm",
        [input],
        act or Relu(),
        layer_attr,
        channels,
        size=input.size,
        epsilon=epsilon,
        moving_average_fraction=moving_average_fraction,
        use_global_stats=use_global_stats,
    )
    if input.height or input.width:
        layer._config.MergeFrom(V2.LayerConfig(height=height, width=width, depth=1))
    conf = layer._config.inputs[0].image_conf
    conf.channels, conf.img_size_y, conf.img_size = channels, height, width
    layer._add_weight(0, param_attr or ParamAttr(initial_mean=1, initial_std=0), channels)
    # The mean and the variance each hang on another mention of the input.
    for index, given in enumerate(mean_var_names or (None, None), 1):
        layer._config.inputs.add(input_layer_name=input.name)
        attr = ParamAttr(given, is_static=True, initial_std=0)
        layer._add_weight(index, attr, channels, (1, channels), is_shared=True)
    layer._add_bias(bias_attr, 1, channels)
    return layer


def img_cmrnorm(
    input: LayerOutput,
    size: int,
    scale: float = 0.0128,
    power: float = 0.75,
    name: str | None = None,
    num_channels: int | None = None,
    layer_attr: ExtraAttr | None = None,
) -> LayerOutput:
    """Response normalization across `size` channels."""
    channels, height, width = expect("input", input, LayerOutput)._image(num_channels)
    size = count("size", size)
    layer = LayerOutput(named(name, "crmnorm"), "norm", [input], Linear(), layer_attr)
    _shaped(layer, channels, height, width)
    conf = layer._config.inputs[0].norm_conf
    conf.norm_type, conf.channels, conf.blocked = "cmrnorm-projection", channels, False
    conf.size, conf.scale, conf.pow = size, scale / size, power
    conf.img_size_y, conf.img_size = conf.output_y, conf.output_x = height, width
    return layer
