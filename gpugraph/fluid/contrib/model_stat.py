"""A table of the parameters and the arithmetic of a static graph's usual layers."""

from __future__ import annotations

from math import prod
from typing import Any

from gpugraph.core.display import table_lines
from gpugraph.errors import ArgumentTypeError
from gpugraph.static.operator import Operator
from gpugraph.static.program import Program

__all__ = ["summary"]

_ACTIVATIONS = "sigmoid", "tanh", "relu", "leaky_relu", "prelu"


def _row(op: Operator) -> tuple[Any, ...] | None:
    """A sample's shapes before and after, the parameters and the FLOPs, if `op` is counted."""

    def shape(slots: dict[str, list[str]], slot: str) -> tuple[int, ...]:
        return op.block._var_recursive(slots[slot][0]).shape

    is_convolution = op.type in ("conv2d", "depthwise_conv2d")
    if not is_convolution and op.type not in ("mul", "pool2d", "batch_norm", *_ACTIVATIONS):
        return None
    before = shape(op.inputs, "Input" if is_convolution else "X")[1:]
    after = shape(op.outputs, next(s for s in ("Output", "Y", "Out") if s in op.outputs))[1:]
    size = abs(prod(after))
    if is_convolution:
        weights = shape(op.inputs, "Filter")
        return before, after, prod(weights), 2 * size * prod(weights[1:])
    if op.type == "mul":
        count = abs(prod(shape(op.inputs, "Y")))
        return before, after, count, count
    if op.type == "pool2d":
        is_global = op.attr("global_pooling") or op.attr("adaptive")
        return before, after, 0, abs(prod(before)) if is_global else size * prod(op.attr("ksize"))
    if op.type == "batch_norm":
        return before, after, 2 * prod(shape(op.inputs, "Scale")), 2 * size
    return before, after, prod(shape(op.inputs, "Alpha")) if op.type == "prelu" else 0, size


def summary(main_prog: Program) -> None:
    """Print each convolution, `mul`, pooling, batch norm and activation, and the totals."""
    if not isinstance(main_prog, Program):
        raise ArgumentTypeError(f"summary takes a Program, got {type(main_prog).__name__}")
    counted = [
        (op.type, row) for block in main_prog.blocks for op in block.ops if (row := _row(op))
    ]
    rows = [(i, type, str(x), str(y), *counts) for i, (type, (x, y, *counts)) in enumerate(counted)]
    print("\n".join(table_lines(["No.", "TYPE", "INPUT", "OUTPUT", "PARAMs", "FLOPs"], rows)))
    parameters, flops = (sum(row[column] for _, row in counted) for column in (2, 3))
    print(f"Total PARAMs: {parameters}({parameters / 1e6:.4f}M)")
    print(f"Total FLOPs: {flops}({flops / 1e9:.2f}G)")
