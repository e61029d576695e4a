"""Matmul: its operands put in order for the product of matmul.cu."""

from __future__ import annotations

from gpugraph.backends import precision
from gpugraph.backends.base import Array, Epilogue
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import problems, selection


def matmul(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array | None) -> Array:
    if out is None:
        out = gpu.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    if gpu.is_frozen(b) and selection.uses_tensor_cores(gpu, b.dtype, precision.switches.tf32):
        # A weight whose rows are ragged, as for a vocabulary, is turned to allow whole copies.
        pack = 16 // b.dtype.itemsize
        if len(b.shape) == 2 and b.shape[1] % pack and not b.shape[0] % pack:
            b = gpu.packed(b, (1, 0))
    return selection.multiply(gpu, problems.matmul, a, b, epilogue, out, None)
