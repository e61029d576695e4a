"""Convolutions with one filter per channel, which would leave a product's tiles almost empty."""

from __future__ import annotations

import math

from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue, Window
from gpugraph.backends.cuda.checks import memory_bound_cases
from gpugraph.backends.cuda.launch.geometry import (
    aligned,
    ceil_div,
    index_type,
    placed,
    require_int,
    wide,
)
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import epilogue as epilogues
from gpugraph.backends.cuda.products.epilogue import Form
from gpugraph.backends.layout import CHANNELS_LAST, Layout, Order, Shape

_TAPS_FIRST: Order = (1, 2, 3, 0)
_THREADS = 128
#: Threads per multiprocessor below which a thread should rather do less.
_BUSY = 512


def serves(weight: Shape, window: Window, groups: int) -> bool:
    """A row of the window must fit in registers."""
    small = max(window.size) <= 11 and window.size[1] * window.dilation[1] <= 128
    return groups > 1 and weight[:2] == (groups, 1) and small


def _width(out: Layout) -> int:
    widths = (8, 4) if out.dtype.itemsize == 2 else (4,)
    return next((n for n in widths if out.shape[1] % n == 0 and aligned(out, n)), 1)


def _run(x: Layout, window: Window) -> int:
    """Several pixels, where their windows overlap and still fit in registers."""
    overlap = window.dilation[1] == 1 and window.stride[1] <= 2
    if not overlap or window.size[1] > 7 or x.dtype.itemsize > 4:
        return 1
    return 2 if _width(x) == 8 and 3 * window.stride[1] + window.size[1] > 6 else 4


def _share(gpu: Launcher, kind: str, grid: Layout, run: int) -> tuple[int, int]:
    """The channels and pixels of a thread: one of each, unless more have passed their check."""
    share = _width(grid), run
    fast = share != (1, 1) and 0 not in grid.shape
    return (
        share
        if fast and memory_bound_cases.passes(memory_bound_cases.depthwise, gpu, grid.dtype, kind)
        else (1, 1)
    )


def _bind(
    kind: str,
    source: Layout,
    grid: Layout,
    window: Window,
    parts: int,
    width: int,
    *,
    run: int = 1,
    chunk: int = 0,
    form: Form | None = None,
) -> Launch:
    """`grid` has the pixels that threads move over, and each of `parts` has a thread per pack."""
    batch, channels, rows, columns = grid.shape
    require_int("conv", "height and width", *source.shape[2:], rows, columns)
    packs = channels // width
    return kernel(
        "depthwise",
        _THREADS,
        Index=index_type(source, grid, parts * channels * math.prod(window.size) if chunk else 0),
        PASS=kind,
        WIDTH=width,
        RUN=run,
        TAPS_Y=window.size[0],
        TAPS_X=window.size[1],
        STRIDE_Y=window.stride[0],
        STRIDE_X=window.stride[1],
        GAP_Y=window.dilation[0],
        GAP_X=window.dilation[1],
        **(form or Form.plain(grid.dtype)).settings(source.dtype),
    ).over(
        parts * packs,
        count=parts * packs,
        runs=batch * rows * ceil_div(columns, run),
        packs=packs,
        columns=ceil_div(columns, run),
        rows=rows,
        height=source.shape[2],
        width=source.shape[3],
        out_width=columns,
        top=window.before[0],
        left=window.before[1],
        chunk=chunk,
    )


def _plan_forward(gpu: Launcher, x: Layout, out: Layout, window: Window, form: Form) -> Launch:
    batch, _, rows, columns = out.shape
    plenty = math.prod(out.shape) // _width(out) >= 4 * gpu.device.processors * _BUSY
    width, run = _share(gpu, "forward", out, _run(x, window) if plenty or gpu.on_trial else 1)
    parts = batch * rows * ceil_div(columns, run)
    return _bind("forward", x, out, window, parts, width, run=run, form=form)


def _convolve(
    gpu: Launcher, x: Array, taps: Array, window: Window, epilogue: Epilogue, out: Array
) -> Array:
    x = gpu.packed(x, CHANNELS_LAST)
    bias, residual, parameters = epilogues.arguments(gpu, epilogue, CHANNELS_LAST)
    key = gpu, placed(x), placed(out), window, epilogues.form(epilogue, out)
    complaint, what = gpu.complaints.thread.overflow
    arrays = [x, taps, bias, residual, None, out, complaint]
    gpu.run(gpu.planned(_plan_forward, *key), arrays, (what, *parameters))
    return out


def forward(
    gpu: Launcher, x: Array, weight: Array, window: Window, epilogue: Epilogue, out: Array
) -> Array:
    return _convolve(gpu, x, gpu.packed(weight, _TAPS_FIRST), window, epilogue, out)


def _flipped(gpu: Launcher, weight: Array) -> Array:
    channels, one, down, across = map(range, weight.shape)
    backwards = gpu.slice(weight, (channels, one, down[::-1], across[::-1]))
    return gpu.copy(backwards, out=gpu.empty(weight.shape, weight.dtype, _TAPS_FIRST))


def _plan_data_grad(gpu: Launcher, dy: Layout, out: Layout, window: Window) -> Launch:
    width, _ = _share(gpu, "data_grad", out, 1)
    return _bind("data_grad", dy, out, window, out.shape[0] * out.shape[2] * out.shape[3], width)


def data_grad(gpu: Launcher, dy: Array, weight: Array, window: Window, out: Array) -> Array:
    if window.stride == (1, 1):  # then it is a convolution with the taps reversed
        top, left = (
            dilation * (size - 1) - before
            for size, _, before, _, dilation in zip(*window, strict=True)
        )
        taps = gpu.derived(weight, "flipped", lambda: _flipped(gpu, weight))
        return _convolve(gpu, dy, taps, window._replace(before=(top, left)), NO_EPILOGUE, out)
    dy, taps = gpu.packed(dy, CHANNELS_LAST), gpu.packed(weight, _TAPS_FIRST)
    launch = gpu.planned(_plan_data_grad, gpu, placed(dy), placed(out), window)
    complaint, what = gpu.complaints.thread.overflow
    gpu.run(launch, [dy, taps, None, None, None, out, complaint], (what, *epilogues.NO_PARAMETERS))
    return out


def _plan_weight_grad(gpu: Launcher, x: Layout, dy: Layout, window: Window) -> tuple[Launch, int]:
    batch, channels, rows, columns = dy.shape
    width, run = _share(gpu, "weight_grad", dy, _run(x, window))
    window_rows = window.size[0]
    runs = batch * rows * ceil_div(columns, run)
    work = runs * window_rows * channels // width
    chunk = min(max(work // (2 * gpu.device.processors * _BUSY), 8 // run), 256)
    chunks = ceil_div(runs, chunk)
    parts = chunks * window_rows
    return _bind("weight_grad", x, dy, window, parts, width, run=run, chunk=chunk), chunks


def weight_grad(gpu: Launcher, x: Array, dy: Array, window: Window) -> Array:
    x, dy = gpu.packed(x, CHANNELS_LAST), gpu.packed(dy, CHANNELS_LAST)
    launch, chunks = gpu.planned(_plan_weight_grad, gpu, placed(x), placed(dy), window)
    shape = (*window.size, x.shape[1])
    partials = gpu.empty((chunks, *shape), wide(x.dtype))
    gpu.run(launch, [x, dy, None, None, partials, None, None], (0, *epilogues.NO_PARAMETERS))
    total = gpu.reduce(partials, "sum", (0,), out=gpu.empty((1, *shape), x.dtype))
    return gpu.transpose(total, (3, 0, 1, 2))
