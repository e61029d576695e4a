"""Convolutions along sequences. They take a `name_scope`, and their width from the first input."""

from __future__ import annotations

from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import activate, check_activation
from gpugraph.fluid._parameters import convolved, keeping_lod, require, shape_of
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import padded_sequences


class SequenceConv(Layer):
    """`layers.sequence_conv` with each window centred on its row."""

    def __init__(
        self,
        name_scope: str,
        num_filters: int,
        filter_size: int = 3,
        filter_stride: int = 1,
        padding: Any = None,
        bias_attr: Attr = None,
        param_attr: Attr = None,
        act: str | None = None,
    ) -> None:
        super().__init__(name_scope)
        require("SequenceConv", param_attr=param_attr)
        check_activation(act)
        self._num_filters, self._filter_size = num_filters, filter_size
        self._filter_stride, self._act = filter_stride, act
        self._bias_attr, self._param_attr = bias_attr, param_attr

    def _build_once(self, input: Tensor) -> None:
        shape = [self._filter_size * shape_of("SequenceConv", input, 2, 2)[1], self._num_filters]
        self.weight: Any = self.create_parameter(shape, self._param_attr, input.dtype)
        self.bias = self.create_parameter(shape[1:], self._bias_attr, input.dtype, True)

    def forward(self, input: Tensor) -> Tensor:
        window = self._filter_size, -(self._filter_size // 2), self._filter_stride
        return convolved(input, self.weight, self.bias, *window, self._act)


class RowConv(Layer):
    """`layers.row_conv`: a weighted sum of each step and the `future_context_size` after it."""

    def __init__(
        self,
        name_scope: str,
        future_context_size: int,
        param_attr: Attr = None,
        act: str | None = None,
    ) -> None:
        super().__init__(name_scope)
        require("RowConv", param_attr=param_attr)
        check_activation(act)
        self._future_context_size = future_context_size
        self._param_attr, self._act = param_attr, act

    def _build_once(self, input: Tensor) -> None:
        shape = [self._future_context_size + 1, shape_of("RowConv", input, 2, 3)[-1]]
        self.weight = self.create_parameter(shape, self._param_attr, input.dtype)

    def forward(self, input: Tensor) -> Tensor:
        out = padded_sequences.row_conv(input, self.weight)
        return keeping_lod(activate(out, self._act), input)
