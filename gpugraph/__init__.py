"""A GPU-accelerated dygraph runtime for Paddle 1.x code and weights."""

from gpugraph import errors, fluid, models
from gpugraph.backends.cpu import set_num_threads
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace
from gpugraph.core.random import seed
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.fluid.dygraph.jit import trace
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.fold import fuse_bn
from gpugraph.graph.program import Program
from gpugraph.inference import compile

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "Layer",
    "Program",
    "Tensor",
    "compile",
    "errors",
    "fluid",
    "fuse_bn",
    "guard",
    "models",
    "no_grad",
    "seed",
    "set_num_threads",
    "to_variable",
    "trace",
]
