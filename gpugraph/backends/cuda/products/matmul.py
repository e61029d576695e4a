"""Matmul: its operands put in order for the product of matmul.cu."""

from __future__ import annotations

from gpugraph.backends import layout, precision
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.backends.cuda.launch.geometry import FLOAT32
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import gemm, problems, selection, tiling, vendors


def _for_copies(gpu: Launcher, b: Array) -> Array:
    """A weight whose rows are ragged, as for a vocabulary, is turned to allow whole copies."""
    if gpu.is_frozen(b) and selection.uses_tensor_cores(gpu, b.dtype, precision.switches.tf32):
        pack = 16 // b.dtype.itemsize
        if len(b.shape) == 2 and b.shape[1] % pack and not b.shape[0] % pack:
            return gpu.packed(b, (1, 0))
    return b


def matmul(gpu: Launcher, a: Array, b: Array, epilogue: Epilogue, out: Array | None) -> Array:
    if out is None:
        out = gpu.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    return selection.multiply(gpu, problems.matmul, a, _for_copies(gpu, b), epilogue, out, None)


def in_parts(gpu: Launcher, a: Array, b: Array) -> Array:
    """Float32 terms that add up to the product, along a new first axis, in scratch memory."""
    b, shape = _for_copies(gpu, b), (*a.shape[:-1], b.shape[-1])
    like = gpu.empty(shape, FLOAT32)
    usual, winner = selection.select(
        gpu, problems.matmul_in_parts, a, b, NO_EPILOGUE, like, None, ()
    )
    if isinstance(winner, gemm.Plan) and tiling.reader_can_add(winner.splits):
        parts = vendors.in_scratch(gpu, layout.dense((winner.splits, *shape), FLOAT32))
        return gemm.store_parts(gpu, winner, a, b, parts)
    way = winner if isinstance(winner, vendors.Way) else None
    whole = vendors.in_scratch(gpu, layout.dense(shape, FLOAT32), way)
    selection.run(gpu, usual, winner, a, b, NO_EPILOGUE, whole, None)
    return gpu.reshape(whole, (1, *shape))
