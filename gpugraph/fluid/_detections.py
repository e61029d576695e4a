"""Which rows of a fetched detection result belong to which image: Paddle's LoD for it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpugraph.core.tensor import Tensor
from gpugraph.graph.program import Op, Program, run_op

_SUPPRESSIONS = ("multiclass_nms", "multiclass_nms2", "matrix_nms")


def suppression_behind(program: Program, name: str) -> Op | None:
    """The operator whose rows the variable holds, if it is a suppression's result."""
    for op in reversed(program.ops):
        if name in op.output("Out"):
            if op.type not in ("scale", "assign"):
                return op if op.type in _SUPPRESSIONS else None
            (name,) = op.input("X")
    return None


def row_offsets(op: Op, values: dict[str, Tensor]) -> list[int]:
    """Where each image's rows start, and the last one's end. `values` holds the inputs of `op`."""
    type = "multiclass_nms2" if op.type == "multiclass_nms" else op.type
    run_op(replace(op, type=type, outputs={"Index": [""]}), values)
    images, boxes = values[op.input("BBoxes")[0]]._shape[:2]
    positions = values[""]._host().ravel()
    if op.type == "multiclass_nms" and not len(positions):
        return [0, 1]  # for the lone -1 that stands for no detection
    return [0, *np.bincount(positions // boxes, minlength=images).cumsum().tolist()]
