"""Running sums and minima, in two more launches for each factor of 32 in the length."""

from __future__ import annotations

import math

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import trellis_cases
from gpugraph.backends.cuda.launch.geometry import FLOAT32, ceil_div, index_type
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import DType, Shape

_PIECE = 32
_FLOAT64 = np.dtype(np.float64)
_FUNCTIONS = {"sum": "add", "min": "minimum"}


def _plan(shape: Shape, dtype: DType, how: str, totals: bool) -> Launch:
    outer, length, inner = shape
    pieces = ceil_div(length, _PIECE)
    index, count = index_type(math.prod(shape)), outer * pieces * inner
    return kernel(
        "running", Index=index, Value=dtype, FUNCTION=_FUNCTIONS[how], TOTALS=totals, PIECE=_PIECE
    ).over(count, count=count, length=length, inner=inner, pieces=pieces)


class CudaRunning(Launcher):
    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if kernel == "running":
            return x.dtype in (FLOAT32, _FLOAT64) and trellis_cases.running.passes(self, x.dtype)
        return super().offers(kernel, x, axis)

    def running(self, x: Array, how: str, axis: int, *, out: Array | None = None) -> Array:
        """The "sum" or "min" of each element and those before it on `axis`."""
        out = self.empty(x.shape, x.dtype) if out is None else out
        outer, length, inner = (
            math.prod(x.shape[:axis]),
            x.shape[axis],
            math.prod(x.shape[axis + 1 :]),
        )
        x, key, totals = self.packed(x), ((outer, length, inner), x.dtype, how), None
        if length > _PIECE:
            totals = self.empty((outer, ceil_div(length, _PIECE), inner), _FLOAT64)
            self.run(self.planned(_plan, *key, True), [x, totals, None])
            totals = self.running(totals, how, 1)
        self.run(self.planned(_plan, *key, False), [x, totals, out])
        return out
