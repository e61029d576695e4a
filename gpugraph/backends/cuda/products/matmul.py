"""Matmul: our own product or, for large plain ones in eager mode, cuBLAS where that is faster."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from gpugraph.backends import layout, precision
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.backends.cuda.checks.selfcheck import Need, Outcome, sample, variant
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.launch.geometry import FLOAT32
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products import problems, selection
from gpugraph.backends.cuda.runtime.device import Device, OutOfMemoryError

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
    return device.library_matmul(factor, factor, out, False)


def _trial(gpu: Launcher, name: str) -> list[Outcome]:
    """The factors use all their bits, so a library that rounds them to TF32 unasked fails.

    cuBLAS chooses its kernel by size, so the case is as large as those it will serve.
    """
    tf32 = name == "tf32"
    dtype = FLOAT32 if tf32 else np.dtype(name)
    rows = math.isqrt(LARGE // 264) // 8 * 8 + 8
    left, right = sample((rows, 264), dtype), sample((rows + 8, 264), dtype, seed=1)
    a, b = gpu.from_host(left), gpu.transpose(gpu.from_host(right), (1, 0))
    out = gpu.from_host(np.full((rows, rows + 8), np.nan, dtype))
    if not CUBLAS.passes(gpu, name):
        _own(gpu, a, b, NO_EPILOGUE, out)
    elif not gpu.device.library_matmul(a, b, out, tf32):
        raise OutOfMemoryError(f"cuBLAS finds no room on GPU {gpu.device.id}.")
    return [Outcome(out, left.astype(np.float64) @ right.T, 2e-3 if tf32 else None)]


CUBLAS = variant(
    "cuBLAS product",
    [("float32",), ("float16",), ("float64",), ("tf32",)],
    Need("cuBLAS", _has_library),
)(_trial)


def _library_is_faster(gpu: Launcher, a: Array, b: Array, out: Array, tf32: bool) -> bool:
    """Decided once for each power of two, so that lengths which vary are not timed for ever."""
    orders = layout.order_of(a), layout.order_of(b)
    if not (layout.is_dense(a, orders[0]) and layout.is_dense(b, orders[1])):
        return False
    sizes = [(n.bit_length(), n % 8 == 0) for n in (*a.shape, b.shape[1])]
    name = "tf32" if tf32 else a.dtype.name
    subject = f"cuBLAS {name} {sizes} {orders}"
    if subject not in gpu.verdicts:
        # `out` is new, and serves as scratch.
        entrants: list[autotune.Entrant] = [
            lambda scratch: partial(_own, scratch, a, b, NO_EPILOGUE, out),
            lambda scratch: partial(scratch.device.library_matmul, a, b, out, tf32),
        ]
        usable = gpu.device.library_matmul(a, b, out, tf32) and CUBLAS.passes(gpu, name)
        gpu.verdicts[subject] = usable and autotune.fastest(gpu, subject, entrants) == 1
    return gpu.verdicts[subject]


def matmul(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array | None) -> Array:
    if out is None:  # so this is no part of a plan
        out = gpu.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
        large = len(a.shape) == 2 and a.shape[0] * a.shape[1] * b.shape[1] >= LARGE
        if large and a.dtype.kind == "f" and epilogues.does_nothing(epilogue):
            for operand in (a, b):
                gpu.address(operand)
            allowed = autotune.is_allowed(gpu) and not gpu.is_recording()
            tf32 = a.dtype == FLOAT32 and selection.uses_tensor_cores(
                gpu, a.dtype, precision.switches.tf32
            )
            if (
                allowed
                and _library_is_faster(gpu, a, b, out, tf32)
                and gpu.device.library_matmul(a, b, out, tf32)
            ):
                return out
    return _own(gpu, a, b, epilogue, out)
