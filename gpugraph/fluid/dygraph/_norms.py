"""Normalisation layers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.fluid import _parameters
from gpugraph.fluid._arguments import activate, check_activation, integers
from gpugraph.fluid.dygraph._lazy import Lazy
from gpugraph.fluid.dygraph._old import old_constructor
from gpugraph.fluid.dygraph.layers import Layer, OwnParameter
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.nn import norms


class BatchNorm(Layer):
    """Normalises each channel: by the batch in training, by running statistics after `eval()`.

    The statistics are the parameters `_mean` and `_variance`. The variance is the biased one.
    """

    weight: Any = OwnParameter()
    bias: Any = OwnParameter()
    _mean: Any = OwnParameter()
    _variance: Any = OwnParameter()

    @old_constructor(
        "num_channels act is_test momentum epsilon param_attr bias_attr dtype data_layout in_place "
        "moving_mean_name moving_variance_name do_model_average_for_mean_and_var fuse_with_relu "
        "use_global_stats trainable_statistics",
        defaults={"fuse_with_relu": False},
        aliases={"_scale": "weight", "_bias": "bias"},
    )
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
        dtype = _parameters.at_least_single(dtype)
        super().__init__(dtype=dtype)
        _parameters.require("BatchNorm", param_attr=param_attr, bias_attr=bias_attr)
        check_activation(act)
        checks.one_of("BatchNorm: data_layout", data_layout, "NCHW", "NHWC")
        self.weight = self.create_parameter([num_channels], param_attr, dtype, False, Constant(1.0))
        self.bias = self.create_parameter([num_channels], bias_attr, dtype, is_bias=True)
        frozen = use_global_stats and self.weight.optimize_attr["learning_rate"] == 0
        self.weight.stop_gradient = self.bias.stop_gradient = frozen
        names = moving_mean_name, moving_variance_name
        self._mean, self._variance = _parameters.running_statistics(
            self.create_parameter, num_channels, names, dtype, do_model_average_for_mean_and_var
        )
        self._act = act
        self._is_test = is_test
        self._momentum = float(momentum)
        self._epsilon = float(epsilon)
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._data_layout = data_layout
        self._in_place = in_place
        self._use_global_stats = use_global_stats
        self._trainable_statistics = trainable_statistics

    def forward(self, input: Tensor) -> Tensor:
        is_test, trainable = not self.training, self._trainable_statistics
        if state.place is None:
            is_test = self._is_test
        elif self._gpugraph_old:
            # In 1.6 `is_test` counts, and `no_grad` or the caller's `eval()` is inference too.
            if is_test or state.all_in_eval or state.stack_training is False or not state.recording:
                is_test = True
            else:
                is_test, trainable = self._is_test, False
        elif self._is_test and not is_test and not self._use_global_stats:
            warnings.warn(
                "BatchNorm(is_test=True) uses batch statistics until eval() is called, as in "
                "Paddle 1.8; use_global_stats=True keeps the running statistics in training",
                stacklevel=1,
            )
        inputs = input, self.weight, self.bias, self._mean, self._variance
        by_batch = norms.uses_batch_statistics(is_test, self._use_global_stats, trainable)
        out = norms.activated_batch_norm(
            inputs, self._act, by_batch, self._momentum, self._epsilon, self._data_layout
        )
        if out is not None:
            return out
        out, _, _ = norms.batch_norm(
            *inputs,
            is_test=is_test,
            momentum=self._momentum,
            epsilon=self._epsilon,
            data_layout=self._data_layout,
            use_global_stats=self._use_global_stats,
            trainable_statistics=trainable,
        )
        return activate(out, self._act)


class InstanceNorm(Layer):
    """Normalises each channel of each sample. Its parameters are `scale` and `bias`."""

    def __init__(
        self,
        num_channels: int,
        epsilon: float = 1e-5,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        self._epsilon = float(epsilon)
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self.scale = self.create_parameter([num_channels], param_attr, dtype, False, Constant(1.0))
        self.bias = self.create_parameter([num_channels], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        return norms.instance_norm(input, self.scale, self.bias, epsilon=self._epsilon)


class LayerNorm(Lazy):
    """Normalises each sample over its last axes, which have `normalized_shape`."""

    _begin_norm_axis: int

    @old_constructor(
        "scale shift begin_norm_axis epsilon param_attr bias_attr act",
        inferred="normalized_shape",
        defaults={"begin_norm_axis": 1},
        aliases={"_scale_w": "weight", "_bias_w": "bias"},
    )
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
        self._normalized_shape = [] if self._gpugraph_old else integers(normalized_shape)
        self._scale = scale
        self._shift = shift
        self._epsilon = float(epsilon)
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._act = act
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor) -> None:
        axis = checks.axis(self._begin_norm_axis, len(input.shape))
        self._normalized_shape = list(input.shape[axis:])

    def _gpugraph_create(self) -> None:
        shape, dtype = [math.prod(self._normalized_shape)], self._dtype
        scale = self._param_attr if self._scale else False
        self.weight = self.create_parameter(shape, scale, dtype, False, Constant(1.0))
        shift = self._bias_attr if self._shift else False
        self.bias = self.create_parameter(shape, shift, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        expected = self._normalized_shape
        if self._gpugraph_old:
            axis = self._begin_norm_axis
        elif list(input.shape)[-len(expected) :] == expected:
            axis = len(input.shape) - len(expected)
        else:
            raise ShapeError(
                f"LayerNorm: input has shape {list(input.shape)}, expected it to end in "
                f"{expected}; change normalized_shape"
            )
        out = norms.layer_norm(
            input, self.weight, self.bias, epsilon=self._epsilon, begin_norm_axis=axis
        )
        return activate(out, self._act)


class GroupNorm(Lazy):
    """Normalises each sample's channels in groups. Only a given attribute makes its parameter."""

    @old_constructor(
        "groups epsilon param_attr bias_attr act data_layout",
        inferred="channels",
        aliases={"_scale": "weight", "_bias": "bias"},
    )
    def __init__(
        self,
        channels: int,
        groups: int,
        epsilon: float = 1e-5,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        act: str | None = None,
        data_layout: str = "NCHW",
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        check_activation(act)
        checks.one_of("GroupNorm: data_layout", data_layout, "NCHW")
        self._channels = channels
        self._groups = groups
        self._epsilon = float(epsilon)
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._act = act
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor) -> None:
        self._channels = _parameters.shape_of("GroupNorm", input, 2)[1]

    def _gpugraph_create(self) -> None:
        shape, dtype = [self._channels], self._dtype
        scale, shift = self._param_attr or False, self._bias_attr or False
        self.weight = self.create_parameter(shape, scale, dtype, False, Constant(1.0))
        self.bias = self.create_parameter(shape, shift, dtype, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        out = norms.group_norm(
            input, self.weight, self.bias, groups=self._groups, epsilon=self._epsilon
        )
        return activate(out, self._act)


class SpectralNorm(Lazy):
    """Divides a weight by an estimate of its largest singular value, with axis `dim` as rows."""

    @old_constructor(
        "dim power_iters eps name",
        inferred="weight_shape",
        defaults={"name": None},
        aliases={"u": "weight_u", "v": "weight_v"},
    )
    def __init__(
        self,
        weight_shape: Sequence[int],
        dim: int = 0,
        power_iters: int = 1,
        eps: float = 1e-12,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        self._weight_shape = [] if self._gpugraph_old else integers(weight_shape)
        self._dim = dim
        self._power_iters = power_iters
        self._eps = float(eps)
        self._gpugraph_start()

    def _gpugraph_infer(self, weight: Tensor) -> None:
        self._weight_shape = weight.shape

    def _gpugraph_create(self) -> None:
        self.weight_u, self.weight_v = _parameters.singular_vectors(
            self.create_parameter, self._weight_shape, self._dim, self._dtype
        )

    def forward(self, weight: Tensor) -> Tensor:
        return norms.spectral_norm(
            weight,
            self.weight_u,
            self.weight_v,
            dim=self._dim,
            power_iters=self._power_iters,
            eps=self._eps,
        )
