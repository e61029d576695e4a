"""`paddle.fluid.dygraph`: modes, layers and tracing."""

from gpugraph.fluid import _namespace, core, framework
from gpugraph.fluid.core import BackwardStrategy
from gpugraph.fluid.dygraph import (
    amp,
    base,
    checkpoint,
    container,
    dygraph_to_static,
    jit,
    layers,
    learning_rate_scheduler,
    nn,
    parallel,
    static_runner,
)
from gpugraph.fluid.dygraph.amp import AmpScaler, amp_guard
from gpugraph.fluid.dygraph.base import (
    disable_dygraph,
    disable_imperative,
    enable_dygraph,
    enable_imperative,
    enabled,
    grad,
    guard,
    no_grad,
    to_variable,
)
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.container import LayerList, ParameterList, Sequential
from gpugraph.fluid.dygraph.jit import (
    ProgramTranslator,
    TracedLayer,
    declarative,
    dygraph_to_static_func,
    trace,
)
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.dygraph.learning_rate_scheduler import *  # noqa: F403
from gpugraph.fluid.dygraph.nn import *  # noqa: F403
from gpugraph.fluid.dygraph.parallel import DataParallel, ParallelEnv, prepare_context
from gpugraph.fluid.dygraph.static_runner import StaticModelRunner

__all__ = [
    "AmpScaler",
    "BackwardStrategy",
    "DataParallel",
    "Layer",
    "LayerList",
    "ParallelEnv",
    "ParameterList",
    "ProgramTranslator",
    "Sequential",
    "StaticModelRunner",
    "TracedLayer",
    "amp",
    "amp_guard",
    "base",
    "checkpoint",
    "container",
    "core",
    "declarative",
    "disable_dygraph",
    "disable_imperative",
    "dygraph_to_static",
    "dygraph_to_static_func",
    "enable_dygraph",
    "enable_imperative",
    "enabled",
    "framework",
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
    "static_runner",
    "to_variable",
    "trace",
]
__all__ += nn.__all__
__all__ += learning_rate_scheduler.__all__
__getattr__ = _namespace.explain_missing(__name__)
