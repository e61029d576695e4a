"""Running a product in a vendor's library, with kernels of ours for what that leaves undone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpugraph.backends import layout
from gpugraph.backends.base import Array, Epilogue, Window
from gpugraph.backends.cuda.launch.geometry import INT32, ceil_div, index_type, wide
from gpugraph.backends.cuda.launch.kernel import THREADS, Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products import gemm
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.cuda.products.problems import Product
from gpugraph.backends.cuda.runtime.library import (
    Addresses,
    LibraryError,
    Method,
    Offers,
    Task,
    Vendor,
)
from gpugraph.backends.layout import Layout, Order

#: Of each form, so many of a library's favourites enter a contest.
_METHODS = 3
_WORKSPACE_ALIGNMENT = 256
_WATCHED_WIDTH, _WATCHING_BLOCKS = 8, 4  # elements per load, and blocks per multiprocessor


class Job(NamedTuple):
    """All that tells one contest from another."""

    kind: str  # as in Task; empty for a product that only our kernels know
    product: Product
    a: Layout
    b: Layout
    out: Layout
    order: Order | None
    convolution: tuple[Window, int] | tuple[()]  # its window and groups
    form: Form
    has_bias: bool
    has_residual: bool
    parameters: tuple[float, ...]
    tf32: bool
    #: Whether an overflow of float16 must be reported.
    watched: bool = False


class Way(NamedTuple):
    """A library's method. It either applies the epilogue, or leaves unrounded sums to `finish`."""

    name: str
    vendor: str
    method: Method
    finish: Launch | None
    watch: Launch | None


def _tasks(job: Job) -> Iterator[Task]:
    """The bare product, in each way that it can be stated."""
    if job.convolution:
        yield Task(job.kind, job.a, job.b, job.out, job.tf32, *job.convolution)
    if (product := job.product).kind == "Matmul":
        a, b = (x for x in product.extents if isinstance(x, Layout))
        out = layout.dense((product.batches, product.m, product.n), job.out.dtype)
        yield Task("Matmul", a, layout.transposed(b, (0, 2, 1)), out, job.tf32)


def overflow_watch(
    gpu: Launcher, size: int, factor_sizes: tuple[int, int], form: Form, columns: int
) -> Launch:
    """overflow.cu, for a result of `size` elements."""
    packs = size // _WATCHED_WIDTH
    blocks = min(ceil_div(packs, THREADS), _WATCHING_BLOCKS * gpu.device.processors)
    return kernel("overflow", Index=INT32, Bias=form.bias, Residual=form.residual).over(
        blocks * THREADS,
        packs=packs,
        a_size=factor_sizes[0],
        b_size=factor_sizes[1],
        columns=columns,
        threads=blocks * THREADS,
    )


def watching(gpu: Launcher, job: Job) -> Launch | None:
    """None where overflow.cu cannot read the arrays."""
    size, factors = math.prod(job.out.shape), (job.a, job.b)
    readable = (
        x.dtype == job.out.dtype and layout.is_dense(x, layout.order_of(x)) for x in factors
    )
    if size % _WATCHED_WIDTH or not all(readable):
        return None
    sizes = math.prod(job.a.shape), math.prod(job.b.shape)
    return overflow_watch(gpu, size, sizes, job.form, job.product.columns)


def _forms(gpu: Launcher, job: Job) -> Iterator[tuple[str, Task, Launch | None, Launch | None]]:
    """A label, the library's task, and our `finish` and `watch`."""
    form, sums = job.form, wide(job.out.dtype)
    watch = watching(gpu, job) if job.watched else None
    for bare in _tasks(job):
        whole = bare._replace(
            bias=form.bias if job.has_bias else None,
            residual=form.residual if job.has_residual else None,
            activation=form.activation,
            parameters=job.parameters,
        )
        if watch or not job.watched:
            yield "whole", whole, None, watch
        if whole != bare or job.watched:
            out = layout.dense(bare.out.shape, sums, job.order if bare.window else None)
            finish = gemm.finishing(job.product, job.out, form, 1, INT32)
            yield "sums", bare._replace(out=out), finish, None


def suits(job: Job) -> bool:
    """Libraries get only plain cases: floats, aligned, and within the reach of a 32-bit index."""
    arrays = job.a, job.b, job.out
    plain = all(x.offset == 0 and 0 not in x.shape and min(x.strides) >= 0 for x in arrays)
    return bool(job.kind) and plain and job.a.dtype == job.b.dtype and index_type(*arrays) == INT32


def favourites(
    gpu: Launcher, prefix: str, ask: Callable[[Any], Offers], only: str | None
) -> Iterator[tuple[str, Method]]:
    """The first methods that `ask(stream)` offers, or `only` the one of that name."""
    if only is not None and not only.startswith(prefix):
        return
    with gpu.device.in_library() as stream:
        offers, wanted = ask(stream), _METHODS
    for name, build in offers.items():
        if wanted and only in (None, prefix + name):
            try:
                with gpu.device.in_library():
                    method = build()
            except LibraryError:  # as libraries say that a method does not apply
                continue
            wanted -= 1
            yield prefix + name, method


def ways(gpu: Launcher, vendor: Vendor, job: Job, only: str | None = None) -> Iterator[Way]:
    """The library's favourites, or `only` the one of that name. It may raise a LibraryError."""
    library = gpu.device.library(vendor)
    for label, task, finish, watch in _forms(gpu, job):

        def ask(stream: Any, task: Task = task) -> Offers:
            return library.offers(task, stream)

        for name, method in favourites(gpu, f"{vendor.name} {label} ", ask, only):
            yield Way(name, vendor.name, method, finish, watch)


def call(gpu: Launcher, way: Way, names: Callable[..., Any], arrays: list[Array | None]) -> None:
    """Queue the library's own part. `names` makes its addresses from those of the arrays."""
    addresses = names(*(0 if x is None else gpu.address(x) for x in arrays))
    gpu.call_library(way.vendor, lambda stream: way.method.enqueue(stream, addresses), arrays)


def _workspace(way: Way) -> int:
    return ceil_div(way.method.workspace, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT


def in_scratch(gpu: Launcher, where: Layout, way: Way | None = None) -> Array:
    """A dense array for the next launch to read, beyond the workspace that `way` will take."""
    start = 0 if way is None else _workspace(way)
    scratch = gpu.scratch(start + layout.byte_size(where.shape, where.dtype))
    return gpu.view(scratch, where._replace(offset=start))


def run(
    gpu: Launcher,
    way: Way,
    a: Array,
    b: Array,
    epilogue: Epilogue,
    out: Array,
    order: Order | None,
) -> Array:
    """As `gemm.run`. After a LibraryError or an OutOfMemoryError, that may still do the work."""
    bias, residual, parameters = epilogues.arguments(gpu, epilogue, order)
    complaint, what = gpu.complaints.thread.overflow
    operands = [a, b, out, bias, residual]
    if way.finish is not None:
        sums = in_scratch(gpu, layout.dense(out.shape, wide(out.dtype), order), way)
        operands[2:] = sums, None, None
    operands.append(gpu.scratch(room) if (room := _workspace(way)) else None)
    call(gpu, way, Addresses, operands)
    if way.finish is not None:
        gpu.run(way.finish, [bias, residual, operands[2], out, complaint], (what, *parameters))
    elif way.watch is not None and what:
        gpu.run(way.watch, [out, a, b, bias, residual, complaint], [what])
    return out
