"""Dropout."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator


@operator("dropout", side_outputs="Mask", precision="follow")
def dropout(
    x: Tensor,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    fix_seed: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> Tensor:
    checks.floats("X", x)
    checks.one_of(
        "dropout_implementation", dropout_implementation, "downgrade_in_infer", "upscale_in_train"
    )
    if not 0 <= dropout_prob <= 1:
        raise ArgumentError(f"dropout_prob is {dropout_prob}, expected 0 to 1")
    upscale = dropout_implementation == "upscale_in_train"
    if dropout_prob == 0 or (is_test and upscale):
        return P.identity(x)
    if is_test:
        return P.multiply(x, 1 - dropout_prob)
    dropped = P.less(P.uniform(x._place, x._shape, seed if fix_seed else None), dropout_prob)
    if upscale and dropout_prob < 1:
        x = P.multiply(x, 1 / (1 - dropout_prob))
    return P.where(dropped, 0, x)
