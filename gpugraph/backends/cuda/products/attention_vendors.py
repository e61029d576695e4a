"""Running attention in a vendor's library."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from gpugraph.backends.cuda.launch.geometry import INT32, index_type, steps
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import vendors
from gpugraph.backends.cuda.products.attention_tiles import Operands, Problem, is_packed
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.vendors import Way
from gpugraph.backends.cuda.runtime.device import byte_range
from gpugraph.backends.cuda.runtime.library import (
    AttentionAddresses,
    AttentionLibrary,
    AttentionTask,
    Offers,
    Vendor,
)
from gpugraph.backends.layout import Layout
from gpugraph.backends.precision import HALVES


class Job(NamedTuple):
    """All that tells one contest from another."""

    problem: Problem
    scale: float
    floor: float
    #: Whether an overflow of float16 must be reported.
    watched: bool = False


def unrepeated(x: Layout) -> Layout:
    """With length 1 on the axes that it is broadcast along."""
    return x._replace(shape=tuple(n if s else 1 for n, s in zip(x.shape, x.strides, strict=True)))


def suits(job: Job) -> bool:
    """Libraries get only plain cases. Their float32 attention would round to TF32."""
    q, k, v, _, out = job.problem
    arrays = list(filter(None, job.problem))
    plain = all(is_packed(x) and min(x.strides) >= 0 and steps(x)[3] == 1 for x in arrays)
    whole = all(x == unrepeated(x) for x in (q, k, v))
    halves = q.dtype in HALVES and out.dtype == q.dtype
    return plain and whole and halves and index_type(*arrays) == INT32


def ways(gpu: Launcher, vendor: Vendor, job: Job, only: str | None = None) -> Iterator[Way]:
    """As `vendors.ways`."""
    q, k, v, mask, out = job.problem
    task = AttentionTask(q, k, v, mask and unrepeated(mask), out, job.scale)
    library, watch = cast(AttentionLibrary, gpu.device.library(vendor)), None
    if job.watched:  # weights that are rounded up can carry the largest values past the limit
        reach = len(byte_range(v)) // v.dtype.itemsize
        form = Form.plain(out.dtype)
        watch = vendors.overflow_watch(gpu, math.prod(out.shape), (reach, 0), form, 1)

    def ask(stream: Any) -> Offers:
        return library.offers_attention(task, stream)

    for name, method in vendors.favourites(gpu, f"{vendor.name} ", ask, only):
        yield Way(name, vendor.name, method, None, watch)


def run(gpu: Launcher, way: Way, operands: Operands) -> None:
    room = way.method.workspace
    vendors.call(gpu, way, AttentionAddresses, [*operands, gpu.scratch(room) if room else None])
    complaint, what = gpu.complaints.thread.overflow
    if way.watch is not None and what:
        gpu.run(way.watch, [operands.out, operands.v, None, None, None, complaint], [what])
