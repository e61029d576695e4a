"""Sorting, gather, scatter-add, and the rows of sparse tables."""

from __future__ import annotations

import math
from typing import Any

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import (
    INT64,
    aligned,
    index_type,
    packs_along,
    placed,
    steps,
)
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import Layout

#: The length of the runs that the first pass sorts by counting; a power of two.
_FIRST_RUN = 128


def _plan_sort(x: Layout, descending: bool) -> list[Launch]:
    length, count = x.shape[1], math.prod(x.shape)
    runs = [_FIRST_RUN]
    while _FIRST_RUN << len(runs) - 1 < length:
        runs.append(_FIRST_RUN << len(runs) - 1)
    row_stride, stride = steps(x)
    sort = kernel("sort", Index=index_type(x, 2 * length), Value=x.dtype)
    return [
        sort.over(
            count,
            count=count,
            run=run,
            row_stride=row_stride,
            stride=stride,
            length=length,
            descending=descending,
        )
        for run in runs
    ]


def argsort(gpu: Launcher, x: Array, descending: bool, out: Array | None = None) -> Array:
    if out is None:
        out = gpu.empty(x.shape, INT64)
    rows = gpu.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    passes = gpu.planned(_plan_sort, placed(rows), descending)
    spare = gpu.empty(x.shape, INT64) if len(passes) > 1 else None
    previous = None
    for i, launch in enumerate(passes):
        target = out if (len(passes) - i) % 2 else spare  # the last pass writes `out`
        gpu.run(launch, [rows, previous, target])
        previous = target
    return out


def _plan_gather(x: Layout, index: Layout, out: Layout, scatter: bool) -> Launch:
    inner = x.shape[2]
    width = 4 if packs_along(x, 2) and aligned(out, 4) else 1
    packs = max(inner // width, 1)  # with nothing to move, the index is still checked
    count = math.prod(index.shape) * packs
    return kernel(
        "gather",
        Index=index_type(x, index, out, out.shape[1], x.shape[1], count),
        Value=x.dtype,
        Position=index.dtype,
        SCATTER=scatter,
        WIDTH=width,
    ).over(
        count,
        count=count,
        length=(out if scatter else x).shape[1],
        inner=inner,
        packs=packs,
        picks=index.shape[1],
        x_strides=steps(x),
        index_strides=steps(index),
    )


def _for_each_row(gpu: Launcher, index: Array, x: Array) -> Array:
    shape = (x.shape[0], index.shape[1])
    return index if index.shape == shape else gpu.broadcast_to(index, shape)


def gather(gpu: Launcher, x: Array, index: Array, what: str, out: Array | None = None) -> Array:
    index = _for_each_row(gpu, index, x)
    if out is None:
        out = gpu.empty((*index.shape, x.shape[2]), x.dtype)
    launch = gpu.planned(_plan_gather, placed(x), placed(index), placed(out), False)
    gpu.run(launch, [x, index, None, out, gpu.complaints.mailbox], [gpu.complaints.of_index(what)])
    return out


def scatter_add(
    gpu: Launcher, updates: Array, index: Array, length: int, what: str, out: Array | None = None
) -> Array:
    index = _for_each_row(gpu, index, updates)
    if out is None:
        out = gpu.empty((updates.shape[0], length, updates.shape[2]), updates.dtype)
    gpu.fill(0, out=out)
    order = argsort(gpu, index, False, None) if index.shape[1] > 1 else None
    launch = gpu.planned(_plan_gather, placed(updates), placed(index), placed(out), True)
    arrays = [updates, index, order, out, gpu.complaints.mailbox]
    gpu.run(launch, arrays, [gpu.complaints.of_index(what)])
    return out


def _plan_rows(gpu: Launcher, ids: Layout, rows: Layout, out: Layout, length: int | None) -> Launch:
    """With a `length` the rows are merged, and without one they are put into `out`."""
    inner = rows.shape[1]
    packed = packs_along(rows, 1) and packs_along(out, 1)
    fast = memory_bound_cases.table_rows
    width = 4 if packed and memory_bound_cases.passes(fast, gpu, rows.dtype) else 1
    packs = max(inner // width, 1)  # with nothing to move, the ids are still merged
    count = rows.shape[0] * packs
    return kernel(
        "table_rows",
        Index=index_type(ids, rows, out, count),
        Value=rows.dtype,
        MERGE=length is not None,
        WIDTH=width,
    ).over(
        count,
        length=out.shape[0] if length is None else length,
        count=count,
        picks=rows.shape[0],
        inner=inner,
        id_stride=steps(ids)[0],
        packs=packs,
        row_strides=steps(rows),
        out_stride=steps(out)[0],
    )


def merge_rows(gpu: Launcher, ids: Array, rows: Array, length: int, out: Any = None) -> list[Array]:
    kept, sums = out or (gpu.empty(ids.shape, INT64), gpu.empty(rows.shape, rows.dtype))
    launch = gpu.planned(_plan_rows, gpu, placed(ids), placed(rows), placed(sums), length)
    gpu.run(launch, [ids, argsort(gpu, ids, False), rows, kept, sums])
    return [kept, sums]


def write_rows(gpu: Launcher, ids: Array, rows: Array, table: Array) -> None:
    launch = gpu.planned(_plan_rows, gpu, placed(ids), placed(rows), placed(table), None)
    gpu.run(launch, [ids, None, rows, None, table])
