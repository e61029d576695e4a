"""`paddle.fluid` of Paddle 1.8: `import gpugraph.fluid as fluid` ports a dygraph script."""

from gpugraph.fluid import (
    core,
    dygraph,
    framework,
    initializer,
    layers,
    optimizer,
    param_attr,
    regularizer,
    unique_name,
)
from gpugraph.fluid.core import CPUPlace, CUDAPinnedPlace, CUDAPlace, is_compiled_with_cuda
from gpugraph.fluid.dygraph.base import disable_dygraph, enable_dygraph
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
from gpugraph.fluid.framework import (
    Program,
    Variable,
    default_main_program,
    default_startup_program,
    in_dygraph_mode,
)
from gpugraph.fluid.input import one_hot
from gpugraph.fluid.param_attr import ParamAttr

__all__ = [
    "BatchNorm",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "Conv2D",
    "Conv2DTranspose",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerNorm",
    "Linear",
    "ParamAttr",
    "Pool2D",
    "Program",
    "Variable",
    "core",
    "default_main_program",
    "default_startup_program",
    "disable_dygraph",
    "dygraph",
    "enable_dygraph",
    "framework",
    "in_dygraph_mode",
    "initializer",
    "is_compiled_with_cuda",
    "layers",
    "one_hot",
    "optimizer",
    "param_attr",
    "regularizer",
    "unique_name",
]
