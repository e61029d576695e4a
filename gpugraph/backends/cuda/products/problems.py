"""Matmul and the three passes of convolution, as the products of matmul.cu and conv.cu.

Each takes the layouts of the operands `a` and `b` and of the result. Weights, and `dy` where it is
no window, are dense, channels-last and aligned.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpugraph.backends import layout
from gpugraph.backends.base import Window
from gpugraph.backends.cuda.launch.geometry import ceil_div, packs_along, steps
from gpugraph.backends.cuda.launch.signature import Fixed
from gpugraph.backends.layout import CHANNELS_LAST, DType, Layout, Shape


class Access(NamedTuple):
    """How an operand is loaded: along the depth or across lines, and how many elements at once."""

    along_k: bool
    width: int


class Product(NamedTuple):
    """`batches` products of [m, k] by [k, n], as one file of `cuda/` finds their elements."""

    kind: str  # Matmul, Forward, DataGrad, StridedDataGrad or WeightGrad
    dtype: DType
    batches: int
    m: int
    n: int
    k: int
    a: Access
    b: Access
    columns: int  # the length of the bias
    extents: tuple[Layout | int, ...]  # what an Index must reach, beside the output
    fixed: Mapping[str, Fixed]
    #: Whether the kernel that reads the result adds the parts of a split, at no further launch.
    summed_by_reader: bool = False


def _dividing(length: int) -> int:
    return math.gcd(length, 8)


def _pack_width(x: Layout, axis: int) -> int:
    return next((width for width in (8, 4, 2) if packs_along(x, axis, width)), 1)


def _access(x: Layout) -> Access:
    _, line, depth = steps(x)
    along_k = line == 0 or 0 < abs(depth) <= abs(line)
    return Access(along_k, _pack_width(x, 2 if along_k else 1))


def of_matrices(a: Layout, b: Layout) -> Product:
    """Both operands are [batch, line, depth]."""
    (batches, m, k), n = a.shape, b.shape[1]
    fixed = {"a_strides": steps(a), "b_strides": steps(b)}
    return Product("Matmul", a.dtype, batches, m, n, k, _access(a), _access(b), n, (a, b), fixed)


def matmul(a: Layout, b: Layout, out: Layout) -> Product:
    if len(out.shape) == 2:
        a, b = (x._replace(shape=(1, *x.shape), strides=(0, *x.strides)) for x in (a, b))
    return of_matrices(a, layout.transposed(b, (0, 2, 1))._replace(offset=b.offset))


def matmul_in_parts(a: Layout, b: Layout, out: Layout) -> Product:
    return matmul(a, b, out)._replace(summed_by_reader=True)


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
    width = min(_dividing(images.shape[1] // groups), _pack_width(images, 1))
    return Access((along_channels or width > 1) == channels_are_depth, width)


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


def forward(x: Layout, weight: Layout, out: Layout, window: Window, groups: int) -> Product:
    if _is_pointwise(x, window, groups):
        return of_matrices(_matrix(x), _matrix(weight))
    depth = math.prod(weight.shape[1:])
    return Product(
        "Forward",
        x.dtype,
        batches=groups,
        m=out.shape[0] * out.shape[2] * out.shape[3],
        n=out.shape[1] // groups,
        k=depth,
        a=_window_access(x, groups, channels_are_depth=True),
        b=Access(along_k=True, width=_dividing(depth)),
        columns=out.shape[1],
        extents=(x, weight, _reach(x, window)),
        fixed=_geometry(x, window, groups, x.shape[2:], out.shape[2:]),
    )


def data_grad(dy: Layout, weight: Layout, out: Layout, window: Window, groups: int) -> Product:
    if _is_pointwise(dy, window, groups):
        return of_matrices(_matrix(dy), _matrix(weight, transposed=True))
    image = out.shape[2:]
    # The sizes of the largest phase.
    rows, columns = map(ceil_div, image, window.stride)
    taps_down, taps_across = (
        ceil_div(size, stride // math.gcd(stride, dilation))
        for size, stride, dilation in zip(window.size, window.stride, window.dilation, strict=True)
    )
    fixed = _geometry(dy, window, groups, image, dy.shape[2:])
    return Product(
        "DataGrad" if window.stride == (1, 1) else "StridedDataGrad",
        dy.dtype,
        batches=groups * math.prod(window.stride),
        m=out.shape[0] * rows * columns,
        n=weight.shape[1],
        k=taps_down * taps_across * (dy.shape[1] // groups),
        a=_window_access(dy, groups, channels_are_depth=True),
        b=Access(along_k=False, width=_dividing(weight.shape[1])),
        columns=out.shape[1],
        extents=(dy, weight, _reach(dy, window)),
        fixed={**fixed, "rows": rows, "columns": columns, "taps_across": taps_across},
    )


def weight_grad(dy: Layout, x: Layout, out: Layout, window: Window, groups: int) -> Product:
    if _is_pointwise(x, window, groups):
        return of_matrices(_matrix(dy, transposed=True), _matrix(x, transposed=True))
    filters, taps = out.shape[0] // groups, math.prod(out.shape[1:])
    return Product(
        "WeightGrad",
        x.dtype,
        batches=groups,
        m=filters,
        n=taps,
        k=dy.shape[0] * dy.shape[2] * dy.shape[3],
        a=Access(along_k=False, width=_dividing(filters)),
        b=_window_access(x, groups, channels_are_depth=False),
        columns=taps,
        extents=(x, dy, _reach(x, window)),
        fixed=_geometry(x, window, groups, x.shape[2:], dy.shape[2:]),
    )


#: By the name that a library's Task has for each.
PASSES: dict[str, Callable[..., Product]] = {
    "Matmul": matmul,
    "Forward": forward,
    "DataGrad": data_grad,
    "WeightGrad": weight_grad,
}
