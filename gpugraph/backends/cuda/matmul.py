"""Matmul: our own product or, for large plain ones in eager mode, cuBLAS where that is faster."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from gpugraph.backends import layout, precision
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.backends.cuda import epilogue as epilogues
from gpugraph.backends.cuda import problems, selection, tuning
from gpugraph.backends.cuda.device import Device
from gpugraph.backends.cuda.geometry import FLOAT32
from gpugraph.backends.cuda.launcher import Launcher
from gpugraph.backends.cuda.selfcheck import Need, Outcome, sample, variant
from gpugraph.backends.layout import DType

#: Multiply-adds below which CuPy's own time on the host outweighs any gain.
LARGE = 2**30


def _own(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array) -> Array:
    if gpu.is_frozen(b) and selection.uses_tensor_cores(gpu, b.dtype, precision.switches.tf32):
        # A weight whose rows are ragged, as for a vocabulary, is turned to allow whole copies.
        pack = 16 // b.dtype.itemsize
        if len(b.shape) == 2 and b.shape[1] % pack and not b.shape[0] % pack:
            b = gpu.packed(b, (1, 0))
    return selection.multiply(gpu, problems.matmul, a, b, epilogue, out, None)


def _has_library(device: Device) -> bool:
    """CuPy loads cuBLAS at its first use, so only a product can tell."""
    where, size = layout.dense((8, 8), FLOAT32), layout.byte_size((8, 8), FLOAT32)
    factor, out = device.allocate(where, size), device.allocate(where, size)
    device.upload(np.zeros(where.shape, FLOAT32), factor)
    return device.library_matmul(factor, factor, out)


def _trial(gpu: Launcher, dtype: DType) -> list[Outcome]:
    """The factors use all their bits, so a library that rounds them to TF32 fails.

    CuPy leaves cuBLAS to choose its kernel by size, so the case is as large as those it will serve.
    """
    rows = math.isqrt(LARGE // 264) // 8 * 8 + 8
    left, right = sample((rows, 264), dtype), sample((rows + 8, 264), dtype, seed=1)
    a, b = gpu.from_host(left), gpu.transpose(gpu.from_host(right), (1, 0))
    out = gpu.from_host(np.full((rows, rows + 8), np.nan, dtype))
    if CUBLAS.passes(gpu, dtype):
        gpu.device.library_matmul(a, b, out)
    else:
        _own(gpu, a, b, NO_EPILOGUE, out)
    return [Outcome(out, left.astype(np.float64) @ right.T)]


CUBLAS = variant(
    "cuBLAS product",
    [(np.dtype(name),) for name in ("float32", "float16", "float64")],
    Need("cuBLAS, with CUPY_TF32 unset", _has_library),
)(_trial)


def _library_is_faster(gpu: Launcher, a: Array, b: Array, out: Array) -> bool:
    """Decided once for each power of two, so that lengths which vary are not timed for ever."""
    orders = layout.order_of(a), layout.order_of(b)
    if not (layout.is_dense(a, orders[0]) and layout.is_dense(b, orders[1])):
        return False
    sizes = [(n.bit_length(), n % 8 == 0) for n in (*a.shape, b.shape[1])]
    subject = f"cuBLAS {a.dtype} {sizes} {orders} {precision.switches.tf32}"
    if subject not in gpu.verdicts:
        # `out` is new, and serves as scratch.
        entrants: list[tuning.Entrant] = [
            lambda scratch: partial(_own, scratch, a, b, NO_EPILOGUE, out),
            lambda scratch: partial(scratch.device.library_matmul, a, b, out),
        ]
        usable = gpu.device.library_matmul(a, b, out) and CUBLAS.passes(gpu, a.dtype)
        gpu.verdicts[subject] = usable and tuning.fastest(gpu, subject, entrants) == 1
    return gpu.verdicts[subject]


def matmul(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array | None) -> Array:
    if out is None:  # so this is no part of a plan
        out = gpu.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
        large = len(a.shape) == 2 and a.shape[0] * a.shape[1] * b.shape[1] >= LARGE
        if large and a.dtype.kind == "f" and epilogues.does_nothing(epilogue):
            for operand in (a, b):
                gpu.address(operand)
            allowed = tuning.is_allowed(gpu) and not gpu.is_recording()
            if (
                allowed
                and _library_is_faster(gpu, a, b, out)
                and gpu.device.library_matmul(a, b, out)
            ):
                return out
    return _own(gpu, a, b, epilogue, out)
