"""The kernels of detectors: searching and summing the bins of regions, and suppressing boxes."""

from __future__ import annotations

import math

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.launch.geometry import INT64, ceil_div, index_type, placed
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.layout import DType, Layout, Shape

#: The channels of a pixel for which one thread looks through the regions.
_LANES = 8


def _plan_argmax(pixels: Layout, windows: int, width: int) -> Launch:
    count = windows * pixels.shape[1]
    index = index_type(pixels, count, 3 * windows)
    return kernel("region_argmax", Index=index, Value=pixels.dtype).over(
        count, count=count, width=width, channels=max(pixels.shape[1], 1)
    )


def region_argmax(
    gpu: Launcher, pixels: Array, windows: Array, width: int, out: Array | None = None
) -> Array:
    if out is None:
        out = gpu.empty((windows.shape[0], pixels.shape[1]), INT64)
    pixels, windows = gpu.packed(pixels), gpu.packed(windows)
    launch = gpu.planned(_plan_argmax, placed(pixels), windows.shape[0], width)
    gpu.run(launch, [pixels, windows, out])
    return out


def _plan_product(dtype: DType, wanted: int, *shapes: Shape) -> Launch:
    (regions, down, across, depth), (batch, height, width, channels) = shapes[:2]
    groups = ceil_div(channels, _LANES)
    count = batch * height * width * groups if wanted == 1 else math.prod(shapes[wanted])
    index = index_type(*map(math.prod, shapes), channels + _LANES)
    return kernel("region_product", Index=index, Value=dtype, WANTED=wanted, LANES=_LANES).over(
        count,
        count=count,
        regions=regions,
        channels=channels,
        down=down,
        across=across,
        depth=max(depth, 1),
        height=max(height, 1),
        width=max(width, 1),
        groups=max(groups, 1),
    )


def region_product(
    gpu: Launcher, given: list[Array], spans: Array, wanted: int, shape: Shape, out: Array | None
) -> Array:
    if out is None:
        out = gpu.empty(shape, given[0].dtype)
    arrays = [gpu.packed(x) for x in (*given, spans)]
    if not all(math.prod(x.shape) for x in arrays):
        gpu.fill(0, out=out)
        return out
    arrays.insert(wanted, out)
    gpu.run(gpu.planned(_plan_product, out.dtype, wanted, *(x.shape for x in arrays)), arrays)
    return out


def _plan_suppression(boxes: Layout, most: int, extra: int) -> Launch:
    images, length, _ = boxes.shape
    suppress = kernel("suppress", Index=index_type(boxes), Value=boxes.dtype)
    return Launch(suppress, images, {"length": length, "most": most, "extra": extra})


def suppress(
    gpu: Launcher,
    boxes: Array,
    eligible: Array,
    threshold: float,
    eta: float,
    extra: int,
    most: int,
) -> Array:
    boxes, eligible = gpu.packed(boxes), gpu.packed(eligible)
    out = gpu.full(eligible.shape, False, np.dtype(np.bool_))
    survivors = gpu.empty((boxes.shape[0], most, 4), boxes.dtype)
    launch = gpu.planned(_plan_suppression, placed(boxes), most, extra)
    gpu.run(launch, [boxes, eligible, survivors, out], [threshold, eta])
    return out
