"""The standard layers, with the arguments, parameter names and first values of Paddle 1.8."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from gpugraph.core.dtypes import FLOAT16, numpy_dtype
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid import _arguments
from gpugraph.fluid._arguments import activate, check_activation, integers, pair
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.initializer import Constant, Normal
from gpugraph.fluid.layers._nn import _dropout
from gpugraph.fluid.param_attr import Attr, ParamAttr
from gpugraph.ops import binary, checks, convolution, indexing, linear, norms

__all__ = [
    "BatchNorm",
    "Conv2D",
    "Conv2DTranspose",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Pool2D",
]

#: One number for both height and width, or one for each.
Extent = int | Sequence[int]


class _Weighted(Layer):
    """A layer with a weight, usually a bias, and perhaps an activation."""

    def __init__(self, param_attr: Attr, act: str | None, dtype: Any) -> None:
        super().__init__(dtype=dtype)
        if param_attr is False:
            raise ArgumentError(f"{type(self).__name__}: param_attr cannot be False")
        check_activation(act)
        self._act = act

    def _finish(self, x: Tensor, axis: int) -> Tensor:
        if self.bias is not None:
            x = binary.elementwise_add(x, self.bias, axis=axis)
        return activate(x, self._act)


class Linear(_Weighted):
    """`act(input @ weight + bias)`; the weight is [input_dim, output_dim]."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        act: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(param_attr, act, dtype)
        self.weight = self.create_parameter([input_dim, output_dim], param_attr, dtype)
        self.bias = self.create_parameter([output_dim], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(linear.matmul(input, self.weight), -1)


def _window_attributes(
    stride: Extent, padding: Any, dilation: Extent, groups: int | None, **channels: int
) -> dict[str, Any]:
    groups = 1 if groups is None else groups
    for name, count in channels.items():
        checks.sizes(f"{name} with groups", [count, groups], 1)
        if count % groups:
            raise ArgumentError(f"{name} is {count}, expected a multiple of groups, {groups}")
    return {
        "strides": pair("stride", stride),
        "dilations": pair("dilation", dilation),
        "groups": groups,
        **_arguments.padding(padding),
    }


class Conv2D(_Weighted):
    """A convolution of NCHW images; the weight is [num_filters, num_channels / groups, h, w]."""

    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Extent,
        stride: Extent = 1,
        padding: Extent | str = 0,
        dilation: Extent = 1,
        groups: int | None = None,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        use_cudnn: bool = True,
        act: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(param_attr, act, dtype)
        self._attributes = _window_attributes(
            stride, padding, dilation, groups, num_channels=num_channels, num_filters=num_filters
        )
        size = pair("filter_size", filter_size)
        shape = [num_filters, num_channels // self._attributes["groups"], *size]
        initializer = Normal(0.0, math.sqrt(2 / max(num_channels * math.prod(size), 1)))
        self.weight = self.create_parameter(shape, param_attr, dtype, False, initializer)
        self.bias = self.create_parameter([num_filters], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(convolution.conv2d(input, self.weight, **self._attributes), 1)


class Conv2DTranspose(_Weighted):
    """A transposed convolution; the weight is [num_channels, num_filters / groups, h, w]."""

    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Extent,
        output_size: Extent | None = None,
        padding: Extent | str = 0,
        stride: Extent = 1,
        dilation: Extent = 1,
        groups: int | None = None,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        use_cudnn: bool = True,
        act: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(param_attr, act, dtype)
        self._attributes = _window_attributes(
            stride, padding, dilation, groups, num_channels=num_channels, num_filters=num_filters
        )
        if output_size is not None:
            self._attributes["output_size"] = pair("output_size", output_size)
        size = pair("filter_size", filter_size)
        shape = [num_channels, num_filters // self._attributes["groups"], *size]
        self.weight = self.create_parameter(shape, param_attr, dtype)
        self.bias = self.create_parameter([num_filters], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(convolution.conv2d_transpose(input, self.weight, **self._attributes), 1)


class Pool2D(Layer):
    """The maximum or mean of each window. An `exclusive` mean leaves the padding out."""

    def __init__(
        self,
        pool_size: Extent = -1,
        pool_type: str = "max",
        pool_stride: Extent = 1,
        pool_padding: Extent | str = 0,
        global_pooling: bool = False,
        use_cudnn: bool = True,
        ceil_mode: bool = False,
        exclusive: bool = True,
    ) -> None:
        super().__init__()
        checks.one_of("Pool2D: pool_type", pool_type, "max", "avg")
        size = [1, 1] if global_pooling else pair("pool_size", pool_size)
        if min(size) < 1:
            raise ArgumentError("Pool2D needs a positive pool_size, or global_pooling=True")
        self._attributes = {
            "pooling_type": pool_type,
            "ksize": size,
            "strides": pair("pool_stride", pool_stride),
            "global_pooling": global_pooling,
            "ceil_mode": ceil_mode,
            "exclusive": exclusive,
            **_arguments.padding(pool_padding),
        }

    def forward(self, input: Tensor) -> Tensor:
        return convolution.pool2d(input, **self._attributes)


class BatchNorm(_Weighted):
    """Normalises each channel: by the batch in training, by running statistics after `eval()`.

    The statistics are the parameters `_mean` and `_variance`. The variance is the biased one.
    """

    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        dtype: Any = "float32",
        data_layout: str = "NCHW",
        in_place: bool = False,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        do_model_average_for_mean_and_var: bool = True,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        dtype = "float32" if numpy_dtype(dtype) == FLOAT16 else dtype
        super().__init__(param_attr, act, dtype)
        if bias_attr is False:
            raise ArgumentError("BatchNorm: bias_attr cannot be False")
        checks.one_of("BatchNorm: data_layout", data_layout, "NCHW", "NHWC")
        shape = [num_channels]
        self.weight = self.create_parameter(shape, param_attr, dtype, False, Constant(1.0))
        self.bias = self.create_parameter(shape, bias_attr, dtype, is_bias=True)
        frozen = use_global_stats and self.weight.optimize_attr["learning_rate"] == 0
        self.weight.stop_gradient = self.bias.stop_gradient = frozen

        def statistic(name: str | None, value: float) -> Tensor:
            attr = ParamAttr(name, Constant(value), trainable=False)
            attr.do_model_average = do_model_average_for_mean_and_var
            parameter: Tensor = self.create_parameter(shape, attr, dtype)
            parameter.stop_gradient = True
            return parameter

        self._mean = statistic(moving_mean_name, 0.0)
        self._variance = statistic(moving_variance_name, 1.0)
        self._is_test = is_test
        self._momentum = float(momentum)
        self._epsilon = float(epsilon)
        self._data_layout = data_layout
        self._use_global_stats = use_global_stats
        self._trainable_statistics = trainable_statistics

    def forward(self, input: Tensor) -> Tensor:
        training = self.training
        if training and self._is_test and not self._use_global_stats:
            warnings.warn(
                "BatchNorm(is_test=True) uses batch statistics until eval() is called, as in "
                "Paddle 1.8; use_global_stats=True keeps the running statistics in training",
                stacklevel=1,
            )
        out, _, _ = norms.batch_norm(
            input,
            self.weight,
            self.bias,
            self._mean,
            self._variance,
            is_test=not training,
            momentum=self._momentum,
            epsilon=self._epsilon,
            data_layout=self._data_layout,
            use_global_stats=self._use_global_stats,
            trainable_statistics=self._trainable_statistics,
        )
        return activate(out, self._act)


class LayerNorm(Layer):
    """Normalises each sample over its last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        scale: bool = True,
        shift: bool = True,
        epsilon: float = 1e-5,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        act: str | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        check_activation(act)
        self._act = act
        self._epsilon = float(epsilon)
        self._normalized_shape = integers(normalized_shape)
        shape = [math.prod(self._normalized_shape)]
        self.weight = self.create_parameter(
            shape, param_attr if scale else False, dtype, False, Constant(1.0)
        )
        self.bias = self.create_parameter(shape, bias_attr if shift else False, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        expected = self._normalized_shape
        if list(input.shape)[-len(expected) :] != expected:
            raise ShapeError(
                f"LayerNorm: input has shape {list(input.shape)}, expected it to end in "
                f"{expected}; change normalized_shape"
            )
        axis = len(input.shape) - len(expected)
        out = norms.layer_norm(
            input, self.weight, self.bias, epsilon=self._epsilon, begin_norm_axis=axis
        )
        return activate(out, self._act)


class Embedding(_Weighted):
    """The rows of a table of shape `size` that the input names; zeros for `padding_idx`.

    Gradients are dense, whatever `is_sparse` says.
    """

    def __init__(
        self,
        size: Sequence[int],
        is_sparse: bool = False,
        is_distributed: bool = False,
        padding_idx: int | None = None,
        param_attr: Attr = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(param_attr, None, dtype)
        shape = integers(size)
        if len(shape) != 2:
            raise ArgumentError(f"Embedding: size is {size}, expected [vocabulary, width]")
        if is_distributed:
            raise ArgumentError("Embedding: is_distributed needs a parameter server")
        if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
            raise ArgumentError(
                f"Embedding: padding_idx {padding_idx} is not one of {shape[0]} rows"
            )
        self._padding_idx = -1 if padding_idx is None else int(padding_idx) % shape[0]
        self.weight = self.create_parameter(shape, param_attr, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return indexing.lookup_table_v2(self.weight, input, padding_idx=self._padding_idx)


class Dropout(Layer):
    """Zeroes elements with probability `p` in training; by default, inference scales instead."""

    def __init__(
        self,
        p: float = 0.5,
        seed: int | None = None,
        dropout_implementation: str = "downgrade_in_infer",
        is_test: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ArgumentError(f"Dropout: p is {p}, expected 0 to 1")
        self._dropout_prob = p
        self._seed = seed
        self._dropout_implementation = dropout_implementation
        self._is_test = is_test

    def forward(self, input: Tensor) -> Tensor:
        is_test = self._is_test or not self.training
        return _dropout(
            input, self._dropout_prob, is_test, self._seed, self._dropout_implementation
        )
