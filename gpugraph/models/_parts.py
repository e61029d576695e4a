"""What the networks are built from."""

from __future__ import annotations

from gpugraph.fluid.dygraph.nn import Conv2D
from gpugraph.fluid.initializer import MSRA, Constant, Initializer


def first_values(pretrained: object) -> Initializer:
    """Weights that are about to be replaced need no random numbers."""
    return Constant(0.0) if pretrained else MSRA(uniform=False)


def conv(
    inputs: int, outputs: int, size: int, first: Initializer, stride: int = 1, groups: int = 1
) -> Conv2D:
    """A convolution that keeps the image's size, but for its stride, and has no bias."""
    return Conv2D(
        inputs, outputs, size, stride, size // 2, groups=groups, param_attr=first, bias_attr=False
    )
