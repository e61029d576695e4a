"""`paddle.fluid` of Paddle 1.8: `import gpugraph.fluid as fluid` ports a script."""

from gpugraph.fluid import (
    _namespace,
    average,
    backward,
    clip,
    contrib,
    core,
    data_feeder,
    dataloader,
    dygraph,
    dygraph_grad_clip,
    dygraph_utils,
    evaluator,
    executor,
    framework,
    initializer,
    io,
    layer_helper,
    layers,
    lod_tensor,
    log_helper,
    metrics,
    nets,
    optimizer,
    param_attr,
    profiler,
    reader,
    regularizer,
    unique_name,
    wrapped_decorator,
)
from gpugraph.fluid.backward import append_backward, gradients
from gpugraph.fluid.core import CPUPlace, CUDAPinnedPlace, CUDAPlace, VarBase, is_compiled_with_cuda
from gpugraph.fluid.dygraph.base import (
    disable_dygraph,
    disable_imperative,
    enable_dygraph,
    enable_imperative,
)
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.nn import *  # noqa: F403
from gpugraph.fluid.executor import Executor, LoDTensor, Scope, global_scope, scope_guard
from gpugraph.fluid.framework import (
    Program,
    Variable,
    cpu_places,
    cuda_pinned_places,
    cuda_places,
    default_main_program,
    default_startup_program,
    device_guard,
    get_flags,
    in_dygraph_mode,
    name_scope,
    program_guard,
    require_version,
    set_flags,
)
from gpugraph.fluid.input import embedding, one_hot
from gpugraph.fluid.io import load, load_program_state, set_program_state
from gpugraph.fluid.layers import learning_rate_scheduler as learning_rate_decay
from gpugraph.fluid.layers._data import checked_data as data
from gpugraph.fluid.lod_tensor import create_lod_tensor, create_random_int_lodtensor
from gpugraph.fluid.param_attr import ParamAttr

#: Under this name Paddle has the holder of values in a scope, not the dygraph tensor.
Tensor = LoDTensor

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "Executor",
    "Layer",
    "LoDTensor",
    "ParamAttr",
    "Program",
    "Scope",
    "Tensor",
    "VarBase",
    "Variable",
    "append_backward",
    "average",
    "backward",
    "clip",
    "contrib",
    "core",
    "cpu_places",
    "create_lod_tensor",
    "create_random_int_lodtensor",
    "cuda_pinned_places",
    "cuda_places",
    "data",
    "data_feeder",
    "dataloader",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "disable_dygraph",
    "disable_imperative",
    "dygraph",
    "dygraph_grad_clip",
    "dygraph_utils",
    "embedding",
    "enable_dygraph",
    "enable_imperative",
    "evaluator",
    "executor",
    "framework",
    "get_flags",
    "global_scope",
    "gradients",
    "in_dygraph_mode",
    "initializer",
    "io",
    "is_compiled_with_cuda",
    "layer_helper",
    "layers",
    "learning_rate_decay",
    "load",
    "load_dygraph",
    "load_program_state",
    "lod_tensor",
    "log_helper",
    "metrics",
    "name_scope",
    "nets",
    "one_hot",
    "optimizer",
    "param_attr",
    "profiler",
    "program_guard",
    "reader",
    "regularizer",
    "require_version",
    "save_dygraph",
    "scope_guard",
    "set_flags",
    "set_program_state",
    "unique_name",
    "wrapped_decorator",
]
__all__ += dygraph.nn.__all__
__getattr__ = _namespace.explain_missing(__name__)
_namespace.hide_helpers(__name__)
