"""A product in cuBLAS. `cupy.matmul` would let it sum float16 in float16, and knows no TF32 switch
of ours."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}  # cudaDataType
_IN_FLOAT32, _IN_FLOAT64, _IN_TF32 = 68, 70, 77  # cublasComputeType_t
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t
_DEFAULT_ALGORITHM = -1


def _factor(x: Array) -> tuple[int, tuple[int, int, int]]:
    """Whether to transpose it; and its address, type and leading dimension."""
    transposed = not layout.is_dense(x)
    return int(transposed), (x.data.ptr, _DATA_TYPES[x.dtype.name], x.shape[0 if transposed else 1])


def multiply(library: Any, handle: int, a: Array, b: Array, out: Array, tf32: bool) -> None:
    """`library` is `cupy.cuda.cublas`. The factors are dense in either order, and `out` in C's."""
    double = out.dtype == np.float64
    one, zero = (np.array(n, np.float64 if double else np.float32) for n in (1, 0))
    compute = _IN_FLOAT64 if double else _IN_TF32 if tf32 else _IN_FLOAT32
    # cuBLAS reads by columns, so it is asked for the transpose: B'A'.
    (turn_first, first), (turn_second, second), (_, result) = map(_factor, (b, a, out))
    before = library.getMathMode(handle)  # the handle is shared with the user's CuPy code
    library.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        library.gemmEx(
            *(handle, turn_first, turn_second, b.shape[1], *a.shape),
            *(one.ctypes.data, *first, *second, zero.ctypes.data, *result),
            *(compute, _DEFAULT_ALGORITHM),
        )
    finally:
        library.setMathMode(handle, before)
