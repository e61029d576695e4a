"""Convolution and its gradients as the implicit products of conv.cu."""

from __future__ import annotations

import math

from gpugraph.backends import layout
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue, Pair, Window
from gpugraph.backends.cuda import depthwise, gemm
from gpugraph.backends.cuda import epilogue as epilogues
from gpugraph.backends.cuda.gemm import Access, Product
from gpugraph.backends.cuda.geometry import ceil_div, packs_along, placed, steps
from gpugraph.backends.cuda.launcher import Launcher
from gpugraph.backends.cuda.signature import Fixed
from gpugraph.backends.layout import CHANNELS_LAST, Layout, Shape


def _is_pointwise(images: Layout, window: Window, groups: int) -> bool:
    """Whether the convolution is a plain product of pixels by channels."""
    plain = window[:4] == ((1, 1), (1, 1), (0, 0), (0, 0))
    return plain and groups == 1 and layout.is_dense(images, CHANNELS_LAST)


def _matrix(x: Layout, transposed: bool = False) -> Layout:
    """A dense channels-last array as one batch of pixels by channels."""
    pixels, channels = x.shape[0] * x.shape[2] * x.shape[3], x.shape[1]
    matrix = layout.dense((1, pixels, channels), x.dtype)
    return (layout.transposed(matrix, (0, 2, 1)) if transposed else matrix)._replace(
        offset=x.offset
    )


def _window_access(images: Layout, groups: int, channels_are_depth: bool) -> Access:
    _, channel, _, across = steps(images)
    along_channels = abs(channel) <= abs(across) or across == 0
    packed = images.shape[1] // groups % 4 == 0 and packs_along(images, 1)
    return Access((along_channels or packed) == channels_are_depth, packed)


def _reach(images: Layout, window: Window) -> int:
    """A bound on the offsets that windows over the padding compute, and do not read."""
    margins = (
        before + after + dilation * size + stride
        for size, stride, before, after, dilation in zip(*window, strict=True)
    )
    sizes = (*images.shape[:2], *(n + m for n, m in zip(images.shape[2:], margins, strict=True)))
    return sum((n - 1) * abs(step) for n, step in zip(sizes, steps(images), strict=True))


def _geometry(
    images: Layout, window: Window, groups: int, image: Shape, positions: Shape
) -> dict[str, Fixed]:
    """conv.cu's own fields, for windows that move over `images` in the forward direction."""
    common = [math.gcd(*pair) for pair in zip(window.stride, window.dilation, strict=True)]
    return {
        "strides": steps(images),
        "channels": images.shape[1] // groups,
        "taps_across": window.size[1],
        "rows": positions[0],
        "columns": positions[1],
        "groups": groups,
        "image": image,
        "positions": positions,
        "size": window.size,
        "stride": window.stride,
        "before": window.before,
        "dilation": window.dilation,
        "tap_step": [n // d for n, d in zip(window.stride, common, strict=True)],
        "position_step": [n // d for n, d in zip(window.dilation, common, strict=True)],
    }


def _plan_forward(
    x: Layout,
    weight: Layout,
    out: Layout,
    window: Window,
    groups: int,
    activation: str,
    processors: int,
) -> gemm.Plan:
    if _is_pointwise(x, window, groups):
        return gemm.plan(gemm.of_matrices(_matrix(x), _matrix(weight)), out, activation, processors)
    depth = math.prod(weight.shape[1:])
    product = Product(
        "conv",
        batches=groups,
        m=out.shape[0] * out.shape[2] * out.shape[3],
        n=out.shape[1] // groups,
        k=depth,
        a=_window_access(x, groups, channels_are_depth=True),
        b=Access(along_k=True, packed=depth % 4 == 0),
        columns=out.shape[1],
        extents=(x, weight, _reach(x, window)),
        settings={"PASS": "Forward", "STRIDED": False},
        fixed=_geometry(x, window, groups, x.shape[2:], out.shape[2:]),
    )
    return gemm.plan(product, out, activation, processors)


def _plan_data_grad(
    dy: Layout, weight: Layout, out: Layout, window: Window, groups: int, processors: int
) -> gemm.Plan:
    if _is_pointwise(dy, window, groups):
        product = gemm.of_matrices(_matrix(dy), _matrix(weight, transposed=True))
        return gemm.plan(product, out, epilogues.NO_ACTIVATION, processors)
    image = out.shape[2:]
    # The sizes of the largest phase.
    rows, columns = map(ceil_div, image, window.stride)
    taps_down, taps_across = (
        ceil_div(size, stride // math.gcd(stride, dilation))
        for size, stride, dilation in zip(window.size, window.stride, window.dilation, strict=True)
    )
    fixed = _geometry(dy, window, groups, image, dy.shape[2:])
    product = Product(
        "conv",
        batches=groups * math.prod(window.stride),
        m=out.shape[0] * rows * columns,
        n=weight.shape[1],
        k=taps_down * taps_across * (dy.shape[1] // groups),
        a=_window_access(dy, groups, channels_are_depth=True),
        b=Access(along_k=False, packed=weight.shape[1] % 4 == 0),
        columns=out.shape[1],
        extents=(dy, weight, _reach(dy, window)),
        settings={"PASS": "DataGrad", "STRIDED": window.stride != (1, 1)},
        fixed={**fixed, "rows": rows, "columns": columns, "taps_across": taps_across},
    )
    return gemm.plan(product, out, epilogues.NO_ACTIVATION, processors)


def _plan_weight_grad(
    x: Layout, dy: Layout, out: Layout, window: Window, groups: int, processors: int
) -> gemm.Plan:
    if _is_pointwise(x, window, groups):
        product = gemm.of_matrices(_matrix(dy, transposed=True), _matrix(x, transposed=True))
        return gemm.plan(product, out, epilogues.NO_ACTIVATION, processors)
    filters, taps = out.shape[0] // groups, math.prod(out.shape[1:])
    product = Product(
        "conv",
        batches=groups,
        m=filters,
        n=taps,
        k=dy.shape[0] * dy.shape[2] * dy.shape[3],
        a=Access(along_k=False, packed=filters % 4 == 0),
        b=_window_access(x, groups, channels_are_depth=False),
        columns=taps,
        extents=(x, dy, _reach(x, window)),
        settings={"PASS": "WeightGrad", "STRIDED": False},
        fixed=_geometry(x, window, groups, x.shape[2:], dy.shape[2:]),
    )
    return gemm.plan(product, out, epilogues.NO_ACTIVATION, processors)


def _for_windows(gpu: Launcher, images: Array, groups: int) -> Array:
    """Channels-last where that allows 16-byte loads. Others, such as RGB, are read in place."""
    return gpu.packed(images, CHANNELS_LAST) if images.shape[1] // groups % 4 == 0 else images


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
    x, weight = _for_windows(gpu, x, groups), gpu.packed(weight, CHANNELS_LAST)
    key = placed(x), placed(weight), placed(out), window, groups, epilogues.activation(epilogue)
    plan = gpu.planned(_plan_forward, *key, gpu.device.processors)
    return gemm.run(gpu, plan, x, weight, epilogue, out, CHANNELS_LAST)


def data_grad(
    gpu: Launcher,
    dy: Array,
    weight: Array,
    window: Window,
    groups: int,
    image: Pair,
    out: Array | None,
) -> Array:
    if out is None:
        out = gpu.empty((dy.shape[0], weight.shape[1] * groups, *image), dy.dtype, CHANNELS_LAST)
    if depthwise.serves(weight.shape, window, groups):
        return depthwise.data_grad(gpu, dy, weight, window, out)
    dy, weight = _for_windows(gpu, dy, groups), gpu.packed(weight, CHANNELS_LAST)
    key = placed(dy), placed(weight), placed(out), window, groups, gpu.device.processors
    return gemm.run(gpu, gpu.planned(_plan_data_grad, *key), dy, weight, NO_EPILOGUE, out, None)


def weight_grad(gpu: Launcher, x: Array, dy: Array, window: Window, groups: int) -> Array:
    shape = (dy.shape[1], x.shape[1] // groups, *window.size)
    if depthwise.serves(shape, window, groups):
        return depthwise.weight_grad(gpu, x, dy, window)
    out = gpu.empty(shape, x.dtype, CHANNELS_LAST)
    x, dy = _for_windows(gpu, x, groups), gpu.packed(dy, CHANNELS_LAST)
    key = placed(x), placed(dy), placed(out), window, groups, gpu.device.processors
    return gemm.run(gpu, gpu.planned(_plan_weight_grad, *key), dy, x, NO_EPILOGUE, out, None)
