"""The end of a residual block, `elementwise_add` and then `relu`, in one pass over memory."""

from __future__ import annotations

from gpugraph import primitives as P
from gpugraph.backends.precision import is_float
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.ops.fast_kernels import as_declared, may_merge, reported


def add_relu(x: Tensor, y: Tensor) -> Tensor | None:
    """`relu(x + y)`; None if the two operators must run apart."""
    if not may_merge(x, y):
        return None
    a, b = x._data, y._data
    if a.shape != b.shape or a.dtype != b.dtype or not is_float(a.dtype):
        return None
    if state.amp is not None and not as_declared("elementwise_add", "relu"):
        return None
    run = reported(P.add_relu, "elementwise_add", "relu") if listeners else P.add_relu
    return run(x, y)
