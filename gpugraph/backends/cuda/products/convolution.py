"""Convolution and its gradients: their operands put in order for the products of conv.cu."""

from __future__ import annotations

import math

from gpugraph.backends import precision
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue, Pair, Window
from gpugraph.backends.cuda.launch.geometry import index_type, placed, steps
from gpugraph.backends.cuda.launch.kernel import Launch, kernel
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.products import depthwise, problems, selection
from gpugraph.backends.layout import CHANNELS_LAST, Layout


def _on_tensor_cores(gpu: Launcher, x: Array) -> bool:
    return selection.uses_tensor_cores(gpu, x.dtype, precision.switches.tf32)


def _for_windows(gpu: Launcher, images: Array, groups: int) -> Array:
    """Channels-last where that allows wide loads. Others, such as RGB, are read in place."""
    channels = images.shape[1] // groups
    packs = channels % 4 == 0 or (channels % 2 == 0 and _on_tensor_cores(gpu, images))
    return gpu.packed(images, CHANNELS_LAST) if packs else images


def _room_for_channels(gpu: Launcher, x: Array, window: Window, groups: int) -> int:
    """The channels that `x` should be padded to, where windows would load them many times in small
    pieces. RGB gets one more: a pixel is then one copy, and a 7 x 7 stem is 196 deep, not 392."""
    channels: int = x.shape[1]
    if channels % 4 == 0 or groups > 1 or window.size == (1, 1) or not _on_tensor_cores(gpu, x):
        return channels
    return channels + -channels % (4 if channels < 4 else 16 // int(x.dtype.itemsize))


def _plan_padding(x: Layout, out: Layout) -> Launch:
    width = math.gcd(out.shape[1], 16 // x.dtype.itemsize)
    count = math.prod(out.shape) // width
    return kernel("pad_channels", Index=index_type(x, out), Value=x.dtype, WIDTH=width).over(
        count,
        count=count,
        channels=x.shape[1],
        packs=out.shape[1] // width,
        columns=x.shape[3],
        rows=x.shape[2],
        strides=steps(x),
    )


def _padded(gpu: Launcher, x: Array, channels: int) -> Array:
    def build() -> Array:
        out = gpu.empty((x.shape[0], channels, *x.shape[2:]), x.dtype, CHANNELS_LAST)
        gpu.run(gpu.planned(_plan_padding, placed(x), placed(out)), [x, out])
        return out

    return gpu.derived(x, ("padded", channels), build)


def factors(
    gpu: Launcher, x: Array, weight: Array, window: Window, groups: int
) -> tuple[Array, Array]:
    """As the forward product takes them."""
    if (room := _room_for_channels(gpu, x, window, groups)) > x.shape[1]:
        return _padded(gpu, x, room), _padded(gpu, weight, room)
    return _for_windows(gpu, x, groups), gpu.packed(weight, CHANNELS_LAST)


def conv2d(
    gpu: Launcher,
    x: Array,
    weight: Array,
    window: Window,
    groups: int,
    epilogue: Epilogue,
    out: Array | None,
) -> Array:
    if out is None:
        positions = gpu.planned(Window.positions, window, x.shape[2:])
        out = gpu.empty((x.shape[0], weight.shape[0], *positions), x.dtype, CHANNELS_LAST)
    if depthwise.serves(weight.shape, window, groups):
        return depthwise.forward(gpu, x, weight, window, epilogue, out)
    x, weight = factors(gpu, x, weight, window, groups)
    return selection.multiply(
        gpu, problems.forward, x, weight, epilogue, out, CHANNELS_LAST, window, groups
    )


def data_grad(
    gpu: Launcher,
    dy: Array,
    weight: Array,
    window: Window,
    groups: int,
    image: Pair,
    out: Array | None = None,
) -> Array:
    if out is None:
        out = gpu.empty((dy.shape[0], weight.shape[1] * groups, *image), dy.dtype, CHANNELS_LAST)
    if depthwise.serves(weight.shape, window, groups):
        return depthwise.data_grad(gpu, dy, weight, window, out)
    dy, weight = _for_windows(gpu, dy, groups), gpu.packed(weight, CHANNELS_LAST)
    return selection.multiply(
        gpu, problems.data_grad, dy, weight, NO_EPILOGUE, out, CHANNELS_LAST, window, groups
    )


def weight_grad(
    gpu: Launcher, x: Array, dy: Array, window: Window, groups: int, out: Array | None = None
) -> Array:
    shape = (dy.shape[1], x.shape[1] // groups, *window.size)
    if depthwise.serves(shape, window, groups):
        found = depthwise.weight_grad(gpu, x, dy, window)
        return found if out is None else gpu.copy(found, out=out)
    out = gpu.empty(shape, x.dtype, CHANNELS_LAST) if out is None else out
    if (room := _room_for_channels(gpu, x, window, groups)) > x.shape[1]:
        padded = weight_grad(gpu, _padded(gpu, x, room), dy, window, groups)
        return gpu.copy(gpu.slice(padded, tuple(map(range, shape))), out=out)
    x, dy = _for_windows(gpu, x, groups), gpu.packed(dy, CHANNELS_LAST)
    return selection.multiply(
        gpu, problems.weight_grad, dy, x, NO_EPILOGUE, out, CHANNELS_LAST, window, groups
    )
