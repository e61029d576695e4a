"""`paddle.v2.networks`: common groups of image layers, which name their parameters as v2's do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.errors import ArgumentError
from gpugraph.v2._image_layers import batch_norm, img_conv, img_pool
from gpugraph.v2._output import Bias, LayerOutput, named
from gpugraph.v2.activation import Base, Linear
from gpugraph.v2.attr import ExtraAttr, ParamAttr
from gpugraph.v2.pooling import BasePool

__all__ = ["img_conv_group", "simple_img_conv_pool"]


def simple_img_conv_pool(
    input: LayerOutput,
    filter_size: int,
    num_filters: int,
    pool_size: int,
    name: str | None = None,
    pool_type: BasePool | None = None,
    act: Base | None = None,
    groups: int = 1,
    conv_stride: int = 1,
    conv_padding: int = 0,
    bias_attr: Bias = None,
    num_channel: int | None = None,
    param_attr: ParamAttr | None = None,
    shared_bias: bool = True,
    conv_layer_attr: ExtraAttr | None = None,
    pool_stride: int = 1,
    pool_padding: int = 0,
    pool_layer_attr: ExtraAttr | None = None,
) -> LayerOutput:
    """A convolution named `<name>_conv`, then a pool named `<name>_pool`."""
    name = named(name, "conv_pool")
    conv = img_conv(
        input,
        filter_size,
        num_filters,
        f"{name}_conv",
        num_channel,
        act,
        groups,
        conv_stride,
        conv_padding,
        bias_attr=bias_attr,
        param_attr=param_attr,
        shared_biases=shared_bias,
        layer_attr=conv_layer_attr,
    )
    return img_pool(
        conv, pool_size, f"{name}_pool", None, pool_type, pool_stride, pool_padding, pool_layer_attr
    )


def img_conv_group(
    input: LayerOutput,
    conv_num_filter: Sequence[int],
    pool_size: int,
    num_channels: int | None = None,
    conv_padding: int | Sequence[int] = 1,
    conv_filter_size: int | Sequence[int] = 3,
    conv_act: Base | Sequence[Base] | None = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: float | Sequence[float] = 0,
    pool_stride: int = 1,
    pool_type: BasePool | None = None,
    param_attr: ParamAttr | None = None,
) -> LayerOutput:
    """A block of VGG: convolutions, then a pool. A `conv_` setting is one value or a list."""

    def setting(given: Any, index: int) -> Any:
        if isinstance(given, Sequence) and index >= len(given):
            raise ArgumentError(f"{given} is too short for {len(conv_num_filter)} convolutions")
        return given[index] if isinstance(given, Sequence) else given

    layer = input
    for i, filters in enumerate(conv_num_filter):
        act, normalized = setting(conv_act, i), setting(conv_with_batchnorm, i)
        layer = img_conv(
            layer,
            setting(conv_filter_size, i),
            filters,
            num_channels=None if i else num_channels,
            act=Linear() if normalized else act,
            padding=setting(conv_padding, i),
            param_attr=param_attr,
        )
        if normalized:
            dropout = ExtraAttr(drop_rate=setting(conv_batchnorm_drop_rate, i))
            layer = batch_norm(layer, act, layer_attr=dropout)
    return img_pool(layer, pool_size, pool_type=pool_type, stride=pool_stride)
