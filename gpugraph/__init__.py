"""A GPU-accelerated dygraph runtime for Paddle 1.x code and weights."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from gpugraph import errors, fluid, reader
from gpugraph.backends.cpu import set_num_threads
from gpugraph.backends.precision import set_deterministic, set_tf32
from gpugraph.batch import batch
from gpugraph.core.modes import guard, no_grad
from gpugraph.core.places import CPUPlace, CUDAPinnedPlace, CUDAPlace
from gpugraph.core.random import seed
from gpugraph.core.tensor import Tensor, to_variable
from gpugraph.fluid import io
from gpugraph.fluid.dygraph.checkpoint import load_dygraph, save_dygraph
from gpugraph.fluid.dygraph.jit import trace
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.formats.paddle.programs import load_program
from gpugraph.graph.passes.fold import fuse_bn
from gpugraph.graph.program import Program
from gpugraph.weights import load_weights, read_weights

if _typing.TYPE_CHECKING:
    from gpugraph import dataset, inference, models, pretrained, v2
    from gpugraph._export import export_onnx
    from gpugraph._summary import summary
    from gpugraph.compiled import compile, compile_step
    from gpugraph.porting import install_as_paddle
else:
    _ON_DEMAND = {
        "compile": "compiled",
        "compile_step": "compiled",
        "export_onnx": "_export",
        "install_as_paddle": "porting",
        "summary": "_summary",
    }

    def __getattr__(name):
        """Imports the packages that most programs do without at their first use."""
        if name in ("dataset", "inference", "models", "pretrained", "v2"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in _ON_DEMAND:
            return getattr(_importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        """Leaves out the internal packages, which importing makes attributes of this one."""
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


# So that `from gpugraph.io import ...` works, as it does under `paddle`.
_sys.modules[f"{__name__}.io"] = io

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "Layer",
    "Program",
    "Tensor",
    "batch",
    "compile",
    "compile_step",
    "dataset",
    "errors",
    "export_onnx",
    "fluid",
    "fuse_bn",
    "guard",
    "inference",
    "install_as_paddle",
    "io",
    "load_dygraph",
    "load_program",
    "load_weights",
    "models",
    "no_grad",
    "pretrained",
    "read_weights",
    "reader",
    "save_dygraph",
    "seed",
    "set_deterministic",
    "set_num_threads",
    "set_tf32",
    "summary",
    "to_variable",
    "trace",
    "v2",
]
