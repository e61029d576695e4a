"""Pooling and its gradients, as modes of pool.cu."""

from __future__ import annotations

import math

from gpugraph.backends.base import Array, Pair, Window
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import (
    INT32,
    aligned,
    index_type,
    packs_along,
    placed,
    require_int,
    steps,
)
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout


def _plan(
    gpu: Launcher, mode: str, x: Layout, other: Layout, out: Layout, window: Window, exclusive: bool
) -> Launch:
    image, positions = x.shape[2:], out.shape[2:]
    if mode.endswith("GRAD"):
        image, positions = positions, image
    require_int("pooling", "height times width", math.prod(image))
    # The other modes keep an index for each channel, which leaves no registers for 8.
    widths = (8, 4) if x.dtype.itemsize == 2 and mode in ("MAX", "AVERAGE") else (4,)
    width = next((n for n in widths if packs_along(x, 1, n) and aligned(out, n)), 1)
    if (
        width > 1
        and 0 not in out.shape
        and not memory_bound_cases.passes(memory_bound_cases.pooling, gpu, x.dtype, mode)
    ):
        width = 1
    count = math.prod(out.shape) // width
    return kernel(
        "pool", Index=index_type(x, other, out), Value=x.dtype, MODE=mode, WIDTH=width
    ).over(
        count,
        count=count,
        packs=out.shape[1] // width,
        columns=out.shape[3],
        rows=out.shape[2],
        x_strides=steps(x),
        other_strides=steps(other),
        stride=window.stride,
        image=image,
        positions=positions,
        size=window.size,
        before=window.before,
        exclusive=exclusive,
    )


def _images(gpu: Launcher, like: Array, size: Pair, dtype: DType) -> Array:
    return gpu.empty((*like.shape[:2], *size), dtype, CHANNELS_LAST)


def _run(
    gpu: Launcher,
    mode: str,
    x: Array,
    window: Window,
    out: Array | None = None,
    *,
    other: Array | None = None,
    winners: Array | None = None,
    exclusive: bool = False,
) -> Array:
    if out is None:
        out = _images(gpu, x, window.positions(x.shape[2:]), x.dtype)
    second = placed(x if other is None else other)
    launch = gpu.planned(_plan, gpu, mode, placed(x), second, placed(out), window, exclusive)
    complaint, what = gpu.complaints.thread.overflow
    results = (out, None) if mode == "WINNERS" else (winners, out)
    gpu.run(launch, [x, other, *results, complaint], [what])
    return out


def _is_global(x: Array, window: Window) -> bool:
    """One window per image is a reduction, where many threads can share it."""
    return bool(window.size == x.shape[2:] and window.before == window.after == (0, 0))


def max_pool(gpu: Launcher, x: Array, window: Window, out: Array | None = None) -> Array:
    if _is_global(x, window):
        return gpu.reduce(x, "max", (2, 3), out=out)
    return _run(gpu, "MAX", x, window, out)


def max_pool_pick(
    gpu: Launcher, x: Array, values: Array, window: Window, out: Array | None = None
) -> Array:
    return _run(gpu, "PICK", x, window, out, other=values)


def max_pool_grad(
    gpu: Launcher, x: Array, dy: Array, window: Window, out: Array | None = None
) -> Array:
    winners = _run(gpu, "WINNERS", x, window, _images(gpu, x, dy.shape[2:], INT32))
    out = _images(gpu, x, x.shape[2:], dy.dtype) if out is None else out
    return _run(gpu, "MAX_GRAD", dy, window, out, winners=winners)


def avg_pool(
    gpu: Launcher, x: Array, window: Window, exclusive: bool, out: Array | None = None
) -> Array:
    if _is_global(x, window):
        return gpu.reduce(x, "mean", (2, 3), out=out)
    return _run(gpu, "AVERAGE", x, window, out, exclusive=exclusive)


def avg_pool_grad(
    gpu: Launcher, dy: Array, window: Window, exclusive: bool, image: Pair, out: Array | None = None
) -> Array:
    out = _images(gpu, dy, image, dy.dtype) if out is None else out
    return _run(gpu, "AVERAGE_GRAD", dy, window, out, exclusive=exclusive)
