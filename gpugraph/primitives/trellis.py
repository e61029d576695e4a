"""The optional kernels of backends/trellis.py. Ask `Backend.offers` before using one."""

from __future__ import annotations

from gpugraph.backends.trellis import grad_results, sums_results
from gpugraph.core.dtypes import FLOAT32, INT64
from gpugraph.primitives.declare import SHAPE_RULES, Operand, Spec, primitive


@primitive()
def best_path(scores: Operand, moves: Operand, lengths: Operand) -> Spec:
    return Spec(scores.shape[:2], INT64)


@primitive()
def edit_distance(
    hyps: Operand, refs: Operand, hyps_lengths: Operand, refs_lengths: Operand
) -> Spec:
    return Spec(hyps_lengths.shape, FLOAT32)


# The primitives of these kernels stand beside the formulas that they carry.
SHAPE_RULES.update(
    path_sums=lambda *args: [Spec(*x) for x in sums_results(*args)],
    path_sums_grad=lambda *args: [Spec(*x) for x in grad_results(*args)],
)
