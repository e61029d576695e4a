"""GRU and LSTM steps that take their input's width from the first call."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._parameters import finish, require, shape_of
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.param_attr import Attr, _as_attr
from gpugraph.ops.math import products, unary
from gpugraph.ops.tensor import shapes

Activation = Callable[[Tensor], Tensor]


def _suffixed(attr: Attr, suffix: str) -> Attr:
    if attr is False:
        return attr
    own = copy.copy(_as_attr(attr))
    own.name = own.name and own.name + suffix
    return own


def _projected(x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return finish(products.matmul(shapes.concat([x, hidden], axis=1), weight), bias, -1, None)


class _Unit(Layer):
    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name_scope, dtype)
        require(type(self).__name__, param_attr=param_attr)
        # These two kept the names of Paddle 1.6.
        self._full_name = self._gpugraph_old_name or self._full_name
        self._hidden_size = hidden_size
        self._param_attr = param_attr
        self._bias_attr = bias_attr
        self._gate_activation = gate_activation
        self._activation = activation

    def _gpugraph_weight(self, x: Tensor, gates: int, suffix: str = "") -> Any:
        width = shape_of(type(self).__name__, x, 2, 2)[1] + self._hidden_size
        attr = _suffixed(self._param_attr, suffix)
        return self.create_parameter([width, gates * self._hidden_size], attr, self._dtype)

    def _gpugraph_bias(self, gates: int, suffix: str = "") -> Any:
        attr = _suffixed(self._bias_attr, suffix)
        return self.create_parameter([gates * self._hidden_size], attr, self._dtype, True)


class BasicGRUUnit(_Unit):
    """Maps an input and a hidden state to the next hidden state."""

    def _build_once(self, input: Tensor, pre_hidden: Tensor) -> None:
        self._gate_weight = self._gpugraph_weight(input, 2, "_gate")
        self._candidate_weight = self._gpugraph_weight(input, 1, "_candidate")
        self._gate_bias = self._gpugraph_bias(2, "_gate")
        self._candidate_bias = self._gpugraph_bias(1, "_candidate")

    def forward(self, input: Tensor, pre_hidden: Tensor) -> Tensor:
        gates = _projected(input, pre_hidden, self._gate_weight, self._gate_bias)
        reset, keep = shapes.split((self._gate_activation or unary.sigmoid)(gates), num=2, axis=-1)
        new = _projected(input, reset * pre_hidden, self._candidate_weight, self._candidate_bias)
        new = (self._activation or unary.tanh)(new)
        return new + keep * (pre_hidden - new)


class BasicLSTMUnit(_Unit):
    """Maps an input, a hidden state and a cell state to the next two states."""

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(name_scope, hidden_size, param_attr, bias_attr, dtype=dtype)
        given = {"sigmoid": gate_activation, "tanh": activation}
        if any(f and getattr(f, "__name__", None) != usual for usual, f in given.items()):
            # To honour them would change what the weights that Paddle trained compute.
            warnings.warn(
                "BasicLSTMUnit: activations have no effect, as in Paddle 1.8", stacklevel=2
            )
        self._forget_bias = forget_bias

    def _build_once(self, input: Tensor, pre_hidden: Tensor, pre_cell: Tensor) -> None:
        self._weight = self._gpugraph_weight(input, 4)
        self._bias = self._gpugraph_bias(4)

    def forward(self, input: Tensor, pre_hidden: Tensor, pre_cell: Tensor) -> tuple[Tensor, Tensor]:
        admit, new, forget, emit = shapes.split(
            _projected(input, pre_hidden, self._weight, self._bias), num=4, axis=-1
        )
        kept = pre_cell * unary.sigmoid(forget + self._forget_bias)
        cell = kept + unary.sigmoid(admit) * unary.tanh(new)
        return unary.tanh(cell) * unary.sigmoid(emit), cell
