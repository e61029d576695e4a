"""`paddle.fluid.dygraph`: modes, layers and tracing."""

from gpugraph.fluid.core import BackwardStrategy
from gpugraph.fluid.dygraph import base, container, jit, layers, nn
from gpugraph.fluid.dygraph.base import (
    disable_dygraph,
    enable_dygraph,
    enabled,
    grad,
    guard,
    no_grad,
    to_variable,
)
from gpugraph.fluid.dygraph.container import LayerList, ParameterList, Sequential
from gpugraph.fluid.dygraph.jit import trace
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.nn import (
    BatchNorm,
    Conv2D,
    Conv2DTranspose,
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    Pool2D,
)

__all__ = [
    "BackwardStrategy",
    "BatchNorm",
    "Conv2D",
    "Conv2DTranspose",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "ParameterList",
    "Pool2D",
    "Sequential",
    "base",
    "container",
    "disable_dygraph",
    "enable_dygraph",
    "enabled",
    "grad",
    "guard",
    "jit",
    "layers",
    "nn",
    "no_grad",
    "to_variable",
    "trace",
]
