"""Softmax and its logarithm."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.backends.norms import Norms
from gpugraph.core.dtypes import FLOAT16, VarType
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.ops import checks, fast_kernels
from gpugraph.ops.declare import operator
from gpugraph.ops.math import unary
from gpugraph.primitives.upcasting import upcast

#: Paddle's floor on a logit below the largest, which keeps log(softmax(x)) finite.
_LOWEST_LOGIT = -64.0


def below_largest(x: Tensor, axis: int) -> Tensor:
    """`x` less its maximum along `axis`, which a softmax does not depend on."""
    if x._shape[axis] == 0:
        raise ShapeError(f"axis {axis} of shape {list(x._shape)} is empty")
    return P.subtract(x, P.reduce(P.detach(x), "max", (axis,)))


def row_kernels(name: str, x: Tensor, axis: int) -> Norms | None:
    """The backend, if `axis` is the last and it offers this kernel."""
    rank = len(x._shape)
    is_last = rank and type(axis) is int and axis in (-1, rank - 1)
    return fast_kernels.kernels(name, x, rank - 1) if is_last else None


@operator("softmax", activation=True)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if row_kernels("softmax", x, axis):
        return P.softmax(x, _LOWEST_LOGIT, False)
    checks.floats("X", x)
    axis = checks.axis(axis, len(x._shape))
    powers = P.floored_exp(below_largest(upcast(x), axis), _LOWEST_LOGIT)
    return P.cast(P.divide(powers, P.reduce(powers, "sum", (axis,))), x._dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The operators `softmax` and `log`, merged where that cannot be seen."""
    if fast_kernels.unobserved(x) and row_kernels("softmax", x, axis):
        return P.softmax(x, _LOWEST_LOGIT, True)
    if isinstance(x, Tensor) and x._dtype == FLOAT16:
        # A probability that float16 rounds to 0 has a logarithm that it holds well.
        wide = unary.cast(x, in_dtype=VarType.FP16, out_dtype=VarType.FP32)
        return unary.cast(log_softmax(wide, axis), in_dtype=VarType.FP32, out_dtype=VarType.FP16)
    return unary.log(softmax(x, axis=axis))
