"""An estimate of a static graph's memory, from the shapes of its variables."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.static.program import Program

__all__ = ["memory_usage"]


def memory_usage(program: Program, batch_size: int) -> tuple[float, float, str]:
    """The least and the most, and their unit, if every result were kept. A run frees them early."""
    if not isinstance(program, Program):
        raise ArgumentTypeError(f"memory_usage takes a Program, got {type(program).__name__}")
    if batch_size <= 0:
        raise ArgumentError(f"memory_usage: batch_size is {batch_size}, expected at least 1")
    block = program.global_block()
    made = {name for op in block.ops for name in op.output_arg_names}
    size = 0.0
    for var in block.vars.values():
        if var.name in made and var.type == VarType.LOD_TENSOR:
            # Only one unknown length can be the batch's.
            rows = batch_size if -1 in var.shape else 1
            size += rows * abs(math.prod(var.shape)) * var._dtype.itemsize
    power = 2 if size > 1024**2 else 1 if size > 1024 else 0
    size /= 1024**power
    return size * 1.05, size * 1.1, ("B", "KB", "MB")[power]
