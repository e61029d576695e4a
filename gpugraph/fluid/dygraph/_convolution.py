"""Convolution and pooling layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _arguments, _parameters
from gpugraph.fluid._arguments import check_activation, extents, pair
from gpugraph.fluid._parameters import Extent, finish
from gpugraph.fluid.dygraph._lazy import Lazy
from gpugraph.fluid.dygraph._old import old_constructor
from gpugraph.fluid.dygraph.layers import Layer, OwnParameter
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.nn import convolution, convolution3d, fused_layers

_COMMON = "dilation groups param_attr bias_attr use_cudnn act"
T = TypeVar("T")
_OLD = f"num_filters filter_size stride padding {_COMMON}"
_OLD_TRANSPOSED = f"num_filters output_size filter_size padding stride {_COMMON}"
_ALIASES = {"_filter_param": "weight", "_img_filter": "weight", "_bias_param": "bias"}


def _padding(value: Any, axes: int) -> tuple[list[int], str]:
    attributes = _arguments.padding(value, axes=axes)
    return attributes["paddings"], attributes.get("padding_algorithm", "EXPLICIT")


class _Convolution(Lazy):
    _gpugraph_axes: ClassVar[int] = 2
    _gpugraph_transposed: ClassVar[bool] = False
    _output_size: Any = None
    weight: Any = OwnParameter()
    bias: Any = OwnParameter()

    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Extent,
        stride: Extent,
        padding: Extent | str,
        dilation: Extent,
        groups: int | None,
        param_attr: Attr,
        bias_attr: Attr,
        use_cudnn: bool,
        act: str | None,
        dtype: Any,
    ) -> None:
        super().__init__(dtype=dtype)
        _parameters.require(type(self).__name__, param_attr=param_attr)
        check_activation(act)
        axes = self._gpugraph_axes
        self._num_channels = num_channels
        self._num_filters = num_filters
        self._filter_size = filter_size
        self._stride = extents("stride", stride, axes)
        self._padding, self._gpugraph_algorithm = _padding(padding, axes)
        self._dilation = extents("dilation", dilation, axes)
        self._groups = groups
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._use_cudnn = use_cudnn
        self._act = act
        if self._gpugraph_transposed:
            size = self._output_size
            self._output_size = [] if size is None else extents("output_size", size, axes)
            self._groups = 1 if groups is None else groups
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor) -> None:
        rank = self._gpugraph_axes + 2
        _, self._num_channels, *image = _parameters.shape_of(type(self).__name__, input, rank, rank)
        if self._filter_size is None:
            self._filter_size = _parameters.filter_size_for(
                self._output_size, image, self._stride, self._padding, self._dilation
            )

    def _gpugraph_create(self) -> None:
        size = extents("filter_size", self._filter_size, self._gpugraph_axes)
        if self._gpugraph_transposed:
            self._filter_size = size
        self.weight = _parameters.filters(
            self.create_parameter,
            self._num_channels,
            self._num_filters,
            size,
            self._groups,
            self._param_attr,
            self._dtype,
            self._gpugraph_transposed,
        )
        self.bias = self.create_parameter([self._num_filters], self._bias_attr, self._dtype, True)

    def _gpugraph_apply(self, operator: Callable[..., T], x: Tensor, **more: Any) -> T:
        return operator(
            x,
            self.weight,
            strides=self._stride,
            paddings=self._padding,
            dilations=self._dilation,
            groups=self._groups or 1,
            padding_algorithm=self._gpugraph_algorithm,
            **more,
        )


class Conv2D(_Convolution):
    """A convolution of NCHW images; the weight is [num_filters, num_channels / groups, h, w]."""

    @old_constructor(f"{_OLD} dtype", inferred="num_channels", aliases=_ALIASES)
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
        window = filter_size, stride, padding, dilation, groups
        rest = param_attr, bias_attr, use_cudnn, act, dtype
        super().__init__(num_channels, num_filters, *window, *rest)

    def forward(self, input: Tensor) -> Tensor:
        bias, act = self.bias, self._act
        if (
            out := self._gpugraph_apply(fused_layers.convolution, input, bias=bias, act=act)
        ) is not None:
            return out
        return finish(self._gpugraph_apply(convolution.conv2d, input), bias, 1, act)


class Conv3D(_Convolution):
    """A convolution of NCDHW volumes; the weight is [filters, channels / groups, d, h, w]."""

    _gpugraph_axes = 3

    @old_constructor(_OLD, inferred="num_channels", aliases=_ALIASES)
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
        window = filter_size, stride, padding, dilation, groups
        rest = param_attr, bias_attr, use_cudnn, act, dtype
        super().__init__(num_channels, num_filters, *window, *rest)

    def forward(self, input: Tensor) -> Tensor:
        return finish(self._gpugraph_apply(convolution3d.conv3d, input), self.bias, 1, self._act)


class Conv2DTranspose(_Convolution):
    """A transposed convolution; the weight is [num_channels, num_filters / groups, h, w]."""

    _gpugraph_transposed = True

    @old_constructor(
        _OLD_TRANSPOSED, inferred="num_channels", defaults={"filter_size": None}, aliases=_ALIASES
    )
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
        self._output_size = output_size
        window = filter_size, stride, padding, dilation, groups
        rest = param_attr, bias_attr, use_cudnn, act, dtype
        super().__init__(num_channels, num_filters, *window, *rest)

    def forward(self, input: Tensor) -> Tensor:
        size = self._output_size
        out = self._gpugraph_apply(convolution.conv2d_transpose, input, output_size=size)
        return finish(out, self.bias, 1, self._act)


class Conv3DTranspose(_Convolution):
    """A transposed convolution of volumes. Its bias is added only if `bias_attr` is given."""

    _gpugraph_axes = 3
    _gpugraph_transposed = True

    @old_constructor(
        f"{_OLD_TRANSPOSED} name",
        inferred="num_channels",
        defaults={"output_size": None, "filter_size": None, "name": None},
        aliases=_ALIASES,
    )
    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Extent,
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
        if self._gpugraph_old:
            bias_attr = bias_attr or False
        window = filter_size, stride, padding, dilation, groups
        rest = param_attr, bias_attr, use_cudnn, act, dtype
        super().__init__(num_channels, num_filters, *window, *rest)

    def forward(self, input: Tensor) -> Tensor:
        out = self._gpugraph_apply(
            convolution3d.conv3d_transpose, input, output_size=self._output_size
        )
        return finish(out, self.bias if self._bias_attr else None, 1, self._act)


class Pool2D(Layer):
    """The maximum or mean of each window. An `exclusive` mean leaves the padding out."""

    @old_constructor(
        "pool_size pool_type pool_stride pool_padding global_pooling use_cudnn ceil_mode "
        "exclusive dtype",
        defaults={"dtype": "float32"},
    )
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
        self._pool_size = pair("pool_size", pool_size)
        if min(self._pool_size) < 1 and not global_pooling:
            raise ArgumentError("Pool2D needs a positive pool_size, or global_pooling=True")
        self._pool_type = pool_type
        self._pool_stride = pair("pool_stride", pool_stride)
        self._pool_padding, self._gpugraph_algorithm = _padding(pool_padding, 2)
        self._global_pooling = global_pooling
        self._use_cudnn = use_cudnn
        self._ceil_mode = ceil_mode
        self._exclusive = exclusive

    def forward(self, input: Tensor) -> Tensor:
        return convolution.pool2d(
            input,
            pooling_type=self._pool_type,
            ksize=[1, 1] if self._global_pooling else self._pool_size,
            strides=self._pool_stride,
            paddings=self._pool_padding,
            padding_algorithm=self._gpugraph_algorithm,
            global_pooling=self._global_pooling,
            ceil_mode=self._ceil_mode,
            exclusive=self._exclusive,
        )
