"""The private helpers of Paddle's layers, which programs call from layers of their own."""

from __future__ import annotations

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import activate
from gpugraph.ops.math import binary

__all__ = ["_append_activation_in_dygraph", "_append_bias_in_dygraph"]


def _append_activation_in_dygraph(
    input: Tensor,
    act: str | None = None,
    use_cudnn: bool | None = None,
    use_mkldnn: bool | None = None,
) -> Tensor:
    return activate(input, act)


def _append_bias_in_dygraph(input: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
    return input if bias is None else binary.elementwise_add(input, bias, axis=axis)
