"""The kernels of backends/trellis.py. Each is one launch, with a block for each sequence."""

from __future__ import annotations

import math

import numpy as np

from gpugraph.backends import trellis
from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import trellis_cases
from gpugraph.backends.cuda.launch.geometry import index_type
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import DType, Shape

_THREADS = _MOST_DENSE_STATES = 128
_INT32 = np.dtype(np.int32)
#: For each kernel, its pass of trellis.cu, and the pointers that its other arrays stand for.
_PASSES = {
    "path_sums": ("SUMS", ("totals", "alphas")),
    "path_sums_grad": ("GRADIENT", ("alphas", "totals", "cells", "counts")),
    "best_path": ("BEST", ("path", "cells", "sources")),
}


def _plan_paths(name: str, scores: Shape, moves: Shape, dtype: DType) -> Launch:
    batch, steps, states = scores
    index = index_type(math.prod(scores) + _THREADS, batch * moves[-2] * states + _THREADS)
    chosen = kernel("trellis", _THREADS, Index=index, Value=dtype, PASS=name, BANDED=len(moves) > 2)
    return Launch(chosen, batch, {"steps": steps, "states": states, "band": moves[-2] - 2})


def _plan_edits(batch: int, steps: int, width: int) -> Launch:
    index = index_type(batch * (steps + 3 * width + 3) + _THREADS)
    chosen = kernel("edit_distance", _THREADS, Index=index)
    return Launch(chosen, batch, {"steps": steps, "width": width})


class CudaTrellises(Launcher, trellis.Trellises):
    def offers(self, kernel: str, x: Array, axis: int) -> bool:
        if kernel not in trellis.KERNELS:
            return super().offers(kernel, x, axis)
        if not trellis.suits(kernel, x, _MOST_DENSE_STATES):
            return False
        if kernel == "edit_distance":
            return trellis_cases.edits.passes(self)
        return trellis_cases.paths.passes(self, kernel, x.dtype)

    def _walk(self, kernel: str, given: list[Array], results: list[Array]) -> None:
        first, second, *_ = arrays = [*map(self.packed, given), *results]
        if kernel == "edit_distance":
            (batch, steps), width = first.shape, second.shape[1]
            arrays.append(self.empty((batch, 3, width + 1), _INT32))
            self.run(self.planned(_plan_edits, batch, steps, width), arrays)
            return
        if kernel == "best_path":
            arrays += self.empty(first.shape, first.dtype), self.empty(first.shape, _INT32)
        name, others = _PASSES[kernel]
        launch = self.planned(_plan_paths, name, first.shape, second.shape, first.dtype)
        named = dict(zip(("scores", "moves", "lengths", *others), arrays, strict=False))
        self.run(launch, [named.get(field.name) for field in launch.pointers])
