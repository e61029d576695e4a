"""Small networks made of `fluid.layers` functions. Each call makes new parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid import _namespace, layers
from gpugraph.fluid._parameters import Extent, shape_of
from gpugraph.fluid.param_attr import Attr

__all__ = [
    "glu",
    "img_conv_group",
    "scaled_dot_product_attention",
    "sequence_conv_pool",
    "simple_img_conv_pool",
]
__getattr__ = _namespace.explain_missing(__name__)


def simple_img_conv_pool(
    input: Tensor,
    num_filters: int,
    filter_size: Extent,
    pool_size: Extent,
    pool_stride: Extent,
    pool_padding: Any = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Extent = 1,
    conv_padding: Any = 0,
    conv_dilation: Extent = 1,
    conv_groups: int = 1,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Tensor:
    """`conv2d`, then `pool2d`."""
    window = filter_size, conv_stride, conv_padding, conv_dilation, conv_groups
    x = layers.conv2d(input, num_filters, *window, param_attr, bias_attr, use_cudnn, act)
    return layers.pool2d(x, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Tensor,
    conv_num_filter: Sequence[int],
    pool_size: Extent,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Any = None,
    conv_with_batchnorm: Any = False,
    conv_batchnorm_drop_rate: Any = 0.0,
    pool_stride: Extent = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Tensor:
    """Convolutions, then `pool2d`. A list gives each convolution a setting of its own."""
    count = len(conv_num_filter)
    settings = conv_filter_size, conv_padding, param_attr, conv_with_batchnorm
    columns = [
        each if isinstance(each, list | tuple) else [each] * count
        for each in (*settings, conv_batchnorm_drop_rate)
    ]
    if any(len(column) != count for column in columns):
        raise ArgumentError(f"img_conv_group: each list needs an item for {count} convolutions")
    x = input
    for filters, size, padding, attr, normed, rate in zip(conv_num_filter, *columns, strict=True):
        act = None if normed else conv_act
        x = layers.conv2d(x, filters, size, padding=padding, param_attr=attr, act=act)
        if normed:
            x = layers.batch_norm(x, conv_act)
            x = layers.dropout(x, rate) if abs(rate) > 1e-5 else x
    return layers.pool2d(x, pool_size, pool_type, pool_stride)


def sequence_conv_pool(
    input: Tensor,
    num_filters: int,
    filter_size: int,
    param_attr: Attr = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Attr = None,
) -> Tensor:
    """`sequence_conv`, then `sequence_pool`."""
    x = layers.sequence_conv(
        input, num_filters, filter_size, bias_attr=bias_attr, param_attr=param_attr, act=act
    )
    return layers.sequence_pool(x, pool_type)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    values, gates = layers.split(input, 2, dim)
    out: Tensor = layers.elementwise_mul(values, layers.sigmoid(gates))
    return out


def scaled_dot_product_attention(
    queries: Tensor, keys: Tensor, values: Tensor, num_heads: int = 1, dropout_rate: float = 0.0
) -> Tensor:
    """Attention over [batch, length, width]. For several heads, new `fc` layers come first."""
    owner, inputs = "scaled_dot_product_attention", [queries, keys, values]
    widths = [shape_of(owner, x, 3, 3)[2] for x in inputs]
    if num_heads < 1 or any(width % num_heads for width in widths):
        raise ShapeError(f"{owner}: num_heads is {num_heads}, expected a divisor of {widths}")
    if num_heads > 1:
        for i, width in enumerate(widths):
            heads = layers.reshape(layers.fc(inputs[i], width, 2), [0, 0, num_heads, -1])
            inputs[i] = layers.transpose(heads, [0, 2, 1, 3])
    alpha = (keys.shape[2] // num_heads) ** -0.5
    scores = layers.matmul(inputs[0], inputs[1], transpose_y=True, alpha=alpha)
    weights = layers.softmax(scores)
    out = layers.matmul(
        layers.dropout(weights, dropout_rate) if dropout_rate else weights, inputs[2]
    )
    if num_heads > 1:
        out = layers.reshape(layers.transpose(out, [0, 2, 1, 3]), [0, 0, widths[2]])
    return out
