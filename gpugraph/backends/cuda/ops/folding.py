"""Batch-norm folding: a table of all the folds, and one launch of fold.cu."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Fold
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import ceil_div, placed, require_int, steps
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.errors import DTypeError

_CHUNK = 4096
_AXES = 4
_ENTRY = struct.Struct("<34qd")  # fold.cu's Fold


def _float_address(gpu: Launcher, x: Array) -> int:
    if x.dtype.kind != "f":
        raise DTypeError(f"folding a batch norm needs float arrays, got {x.dtype}")
    return gpu.address(x)


def _vector(gpu: Launcher, x: Array | None) -> tuple[int, int, int]:
    return (0, 0, 0) if x is None else (_float_address(gpu, x), x.dtype.itemsize, x.strides[0])


def _axes(weight: Array) -> tuple[int, ...]:
    """The sizes, then the strides, from the last axis."""
    sizes, (strides,) = layout.coalesce(weight.shape, [steps(placed(weight))])
    extra = _AXES - len(sizes)
    return sizes[::-1] + (1,) * extra + strides[::-1] + (0,) * extra


def fold_batch_norms(gpu: Launcher, folds: Sequence[Fold]) -> list[tuple[Array, Array]]:
    results, entries, sources = [], [], []
    blocks = 0
    for fold in folds:
        groups, outer, channels, inner = fold.split
        require_int(
            "folding a batch norm", "each side of the weight", groups * outer * channels, inner
        )
        weight = fold.weight if len(fold.weight.shape) <= _AXES else gpu.packed(fold.weight)
        new_weight = gpu.empty(weight.shape, weight.dtype)
        new_bias = gpu.empty((groups * channels,), weight.dtype)
        weight_blocks = ceil_div(groups * outer * channels * inner, _CHUNK)
        address = _float_address(gpu, weight)
        packed = inner % 4 == 0 and address % 16 == 0 and layout.is_dense(weight)
        vectors = fold.bias, fold.scale, fold.offset, fold.mean, fold.variance
        entries.append(
            _ENTRY.pack(
                blocks,
                weight_blocks,
                address,
                new_weight.data.ptr,
                new_bias.data.ptr,
                weight.dtype.itemsize,
                packed and memory_bound_cases.passes(memory_bound_cases.fold, gpu, weight.dtype),
                *_axes(weight),
                *fold.split,
                *(word for x in vectors for word in _vector(gpu, x)),
                fold.epsilon,
            )
        )
        blocks += weight_blocks + ceil_div(groups * channels, THREADS)
        results.append((new_weight, new_bias))
        sources.append(weight)
    table = gpu.from_host(np.frombuffer(b"".join(entries), np.int64))
    launch = Launch(kernel("fold", CHUNK=_CHUNK), blocks, {})
    arguments = launch.arguments([table.data.ptr], [len(folds)])
    gpu.submit(launch, arguments, (table, folds, sources, results))
    return results
