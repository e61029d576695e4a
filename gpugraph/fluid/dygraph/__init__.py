"""`paddle.fluid.dygraph`: modes, layers and tracing."""

from gpugraph.fluid.core import BackwardStrategy
from gpugraph.fluid.dygraph import (
    base,
    checkpoint,
    container,
    jit,
    layers,
    learning_rate_scheduler,
    nn,
    parallel,
)
from gpugraph.fluid.dygraph.base import (
    disable_dygraph,
    enable_dygraph,
    enabled,
    grad,
    guard,
    no_grad,
    to_variable,
)
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.container import LayerList, ParameterList, Sequential
from gpugraph.fluid.dygraph.jit import TracedLayer, trace
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.learning_rate_scheduler import (
    LearningRateDecay,
    NoamDecay,
    PiecewiseDecay,
)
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
from gpugraph.fluid.dygraph.parallel import DataParallel, ParallelEnv, prepare_context

__all__ = [
    "BackwardStrategy",
    "BatchNorm",
    "Conv2D",
    "Conv2DTranspose",
    "DataParallel",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerList",
    "LayerNorm",
    "LearningRateDecay",
    "Linear",
    "NoamDecay",
    "ParallelEnv",
    "ParameterList",
    "PiecewiseDecay",
    "Pool2D",
    "Sequential",
    "TracedLayer",
    "base",
    "checkpoint",
    "container",
    "disable_dygraph",
    "enable_dygraph",
    "enabled",
    "grad",
    "guard",
    "jit",
    "layers",
    "learning_rate_scheduler",
    "load_dygraph",
    "nn",
    "no_grad",
    "parallel",
    "prepare_context",
    "save_dygraph",
    "to_variable",
    "trace",
]
