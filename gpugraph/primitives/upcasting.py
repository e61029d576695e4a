"""Float16 in formulas. It ends at 65,504, so sums, counts and positions are kept in float32."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.backends.precision import HALVES
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import Tensor


def upcast(x: Tensor) -> Tensor:
    """`x` itself, unless it is float16 or bfloat16."""
    return P.cast(x, FLOAT32) if x._dtype in HALVES else x
