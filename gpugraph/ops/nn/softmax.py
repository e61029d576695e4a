"""Softmax and its logarithm."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.backends.precision import HALVES
from gpugraph.core.dtypes import VarType
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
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


def has_row_kernel(name: str, x: Tensor, axis: int) -> bool:
    """Whether `axis` is the last and the backend offers this kernel."""
    last = len(x._data.shape) - 1
    is_last = last >= 0 and type(axis) is int and axis in (-1, last)
    return is_last and fast_kernels.offered(name, x, last)


@operator("softmax", activation=True, takes_halves=True)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if has_row_kernel("softmax", x, axis):
        return P.softmax(x, _LOWEST_LOGIT, False)
    checks.floats("X", x)
    axis = checks.axis(axis, len(x._shape))
    powers = P.floored_exp(below_largest(upcast(x), axis), _LOWEST_LOGIT)
    return P.cast(P.divide(powers, P.reduce(powers, "sum", (axis,))), x._dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The operators `softmax` and `log`, merged unless a trace is running."""
    if state.amp is not None and isinstance(x, Tensor) and x._dtype in HALVES:
        x = unary.cast(x, in_dtype=x.dtype, out_dtype=VarType.FP32)
    if fast_kernels.may_merge(x) and has_row_kernel("softmax", x, axis):
        run = fast_kernels.reported(P.softmax, "softmax", "log") if listeners else P.softmax
        return run(x, _LOWEST_LOGIT, True)
    if isinstance(x, Tensor) and x._dtype in HALVES:
        # A probability that float16 rounds to 0 has a logarithm that it holds well.
        wide = unary.cast(x, in_dtype=x.dtype, out_dtype=VarType.FP32)
        return unary.cast(log_softmax(wide, axis), in_dtype=VarType.FP32, out_dtype=x.dtype)
    return unary.log(softmax(x, axis=axis))
