"""`paddle.fluid` of Paddle 1.8: `import gpugraph.fluid as fluid` ports a dygraph script."""

from gpugraph.fluid import (
    contrib,
    core,
    dataloader,
    dygraph,
    executor,
    framework,
    initializer,
    io,
    layers,
    optimizer,
    param_attr,
    reader,
    regularizer,
    unique_name,
)
from gpugraph.fluid.core import CPUPlace, CUDAPinnedPlace, CUDAPlace, is_compiled_with_cuda
from gpugraph.fluid.dygraph.base import disable_dygraph, enable_dygraph
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.nn import (
    FC,
    BatchNorm,
    BilinearTensorProduct,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
    Dropout,
    Embedding,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    Linear,
    Pool2D,
    PRelu,
    SpectralNorm,
    TreeConv,
)
from gpugraph.fluid.executor import Executor, LoDTensor, Scope, global_scope, scope_guard
from gpugraph.fluid.framework import (
    Program,
    Variable,
    default_main_program,
    default_startup_program,
    in_dygraph_mode,
)
from gpugraph.fluid.input import one_hot
from gpugraph.fluid.io import load, load_program_state, set_program_state
from gpugraph.fluid.param_attr import ParamAttr

#: Under this name Paddle has the holder of values in a scope, not the dygraph tensor.
Tensor = LoDTensor

__all__ = [
    "FC",
    "BatchNorm",
    "BilinearTensorProduct",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dropout",
    "Embedding",
    "Executor",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "LoDTensor",
    "PRelu",
    "ParamAttr",
    "Pool2D",
    "Program",
    "Scope",
    "SpectralNorm",
    "Tensor",
    "TreeConv",
    "Variable",
    "contrib",
    "core",
    "dataloader",
    "default_main_program",
    "default_startup_program",
    "disable_dygraph",
    "dygraph",
    "enable_dygraph",
    "executor",
    "framework",
    "global_scope",
    "in_dygraph_mode",
    "initializer",
    "io",
    "is_compiled_with_cuda",
    "layers",
    "load",
    "load_dygraph",
    "load_program_state",
    "one_hot",
    "optimizer",
    "param_attr",
    "reader",
    "regularizer",
    "save_dygraph",
    "scope_guard",
    "set_program_state",
    "unique_name",
]
