"""The one recurrent layer of `fluid.dygraph`."""

from __future__ import annotations

import warnings
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import gru_attributes
from gpugraph.fluid._parameters import require
from gpugraph.fluid.dygraph._old import old_constructor
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import recurrent


class GRUUnit(Layer):
    """A GRU step on an input that is already `size` wide, three times the hidden state's width.

    It returns the next hidden state, the reset one, and the gates.
    """

    @old_constructor(
        "size param_attr bias_attr activation gate_activation origin_mode dtype",
        aliases={"_weight": "weight", "_bias": "bias"},
    )
    def __init__(
        self,
        size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        origin_mode: bool = False,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype=dtype)
        require("GRUUnit", param_attr=param_attr)
        if origin_mode:
            # To honour it would change what the weights that Paddle trained compute.
            warnings.warn("GRUUnit: origin_mode has no effect, as in Paddle 1.8", stacklevel=3)
        self.activation, self.gate_activation = gru_attributes(activation, gate_activation).values()
        width = size // 3
        self.weight = self.create_parameter([width, 3 * width], param_attr, dtype)
        self.bias = self.create_parameter([1, 3 * width], bias_attr, dtype, is_bias=True)

    def forward(self, input: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return recurrent.gru_unit(
            input,
            hidden,
            self.weight,
            self.bias,
            activation=self.activation,
            gate_activation=self.gate_activation,
        )[::-1]
