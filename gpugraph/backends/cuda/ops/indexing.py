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


def _plan_sort(x: Layout, descending: bool, wanted: int) -> list[tuple[Launch, int]]:
    """Each pass, with the length of the rows that it writes."""
    (rows, length), (row_stride, stride) = x.shape, steps(x)
    sort = kernel("sort", Index=index_type(x, 2 * length), Value=x.dtype)
    most, run, joined = 1 << (wanted - 1).bit_length(), _FIRST_RUN, _FIRST_RUN
    passes = []
    while True:
        is_last = length <= joined
        room = wanted if is_last else min(joined, most)
        left = length // joined * room + min(length % joined, room)
        launch = sort.over(
            rows * length,
            count=rows * length,
            run=run,
            room=room,
            out_length=left,
            row_stride=row_stride,
            stride=stride,
            length=length,
            descending=descending,
        )
        passes.append((launch, left))
        if is_last:
            return passes
        length, run, joined = left, room, 2 * room


def _first_in_order(
    gpu: Launcher, x: Array, descending: bool, wanted: int, out: Array | None
) -> Array:
    if out is None:
        out = gpu.empty((*x.shape[:-1], wanted), INT64)
    rows = gpu.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    passes = gpu.planned(_plan_sort, placed(rows), descending, wanted)
    # Passes write these in turns. The last writes `out`, which serves earlier ones if it has room.
    shape = rows.shape[0], passes[0][1]
    spare = gpu.empty(shape, INT64) if len(passes) > 1 else None
    other = gpu.empty(shape, INT64) if len(passes) > 2 and wanted < shape[1] else out
    previous = None
    for later, (launch, _) in zip(reversed(range(len(passes))), passes, strict=True):
        target = spare if later % 2 else other if later else out
        gpu.run(launch, [rows, previous, target])
        previous = target
    return out


def argsort(gpu: Launcher, x: Array, descending: bool, out: Array | None = None) -> Array:
    return _first_in_order(gpu, x, descending, x.shape[-1], out)


def largest(gpu: Launcher, x: Array, count: int, out: Array | None = None) -> Array:
    """The first `count` of a descending `argsort`."""
    return _first_in_order(gpu, x, True, count, out)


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
