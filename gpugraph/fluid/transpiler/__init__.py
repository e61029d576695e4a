"""`paddle.fluid.transpiler`: rewrites of programs."""

from gpugraph.fluid import _namespace
from gpugraph.fluid.transpiler.distribute_transpiler import (
    DistributeTranspiler,
    DistributeTranspilerConfig,
)
from gpugraph.fluid.transpiler.memory_optimization_transpiler import memory_optimize, release_memory

__all__ = [
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "memory_optimize",
    "release_memory",
]
__getattr__ = _namespace.explain_missing(__name__)
