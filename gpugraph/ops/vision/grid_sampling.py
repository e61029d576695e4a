"""Operators that read images between their pixels, at positions that a network computes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.base import Pair, Window
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.dtypes import INT64
from gpugraph.core.places import CUDAPlace
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.nn.convolution import channels_first, check_filter, sliding
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast

#: For the pixel before a position and the one after: its distance from the first, and the slope
#: and base of its weight.
_SIDES = (0, 1), (-1, 1), (1, 0)


@one_pass
def _if_inside(pixel: Tensor, length: int, value: Tensor) -> Tensor:
    return P.where(P.logical_and(P.greater_equal(pixel, 0), P.less(pixel, length)), value, 0)


def _neighbours(positions: Tensor, length: int, axis: int) -> tuple[Tensor, Tensor]:
    """The pixel on either side of each position, and its weight: 0 outside the image.

    Both are [batch, down, across, count], with the two sides on `axis`.
    """
    batch, count = positions._shape
    positions = P.reshape(positions, (batch, 1, 1, count))

    sides = P.table(positions._place, (6,), positions._dtype, partial(np.array, _SIDES))
    onward, slope, base = (P.reshape(x, (2, *[1] * (3 - axis))) for x in P.split(sides, 0, [2] * 3))
    low = P.floor(P.detach(positions))
    pixels = P.add(low, onward)
    slope, base = (_if_inside(pixels, length, x) for x in (slope, base))
    weights = P.multiply_add(P.subtract(positions, low), slope, base)
    return P.cast(_if_inside(pixels, length, pixels), INT64), weights


def _sample(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear samples at [batch, count] positions, as [batch, count, channels]."""
    (batch, channels, height, width), count = x._shape, rows._shape[1]
    table = P.reshape(P.transpose(x, CHANNELS_LAST), (batch, height * width, channels))
    (row, down), (column, across) = _neighbours(rows, height, 1), _neighbours(columns, width, 2)
    index = P.reshape(P.add(P.multiply(row, width), column), (batch, 4 * count))
    weights = P.reshape(P.cast(P.multiply(down, across), x._dtype), (batch, 4 * count, 1))
    if isinstance(x._place, CUDAPlace):  # the gradient of each gather takes several launches
        taps = P.multiply(P.gather(table, index, "a position"), weights)
        total = P.reduce(P.reshape(taps, (batch, 4, count, channels)), "sum", (1,))
        return P.reshape(total, (batch, count, channels))
    total = P.full(x._place, (1,), 0, x._dtype)
    for at, weight in zip(*(P.split(y, 1, [count] * 4) for y in (index, weights)), strict=True):
        total = P.multiply_add(P.gather(table, at, "a position"), weight, total)
    return total


def _coordinate(pairs: Tensor, axis: int, which: int, shape: tuple[int, int]) -> Tensor:
    return P.reshape(part(pairs, axis, which, which + 1), shape)


@operator("grid_sampler", "X Grid", "Output")
def grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    """`grid` holds pairs (x, y), in which -1 and 1 are the centres of the outermost pixels."""
    x = channels_first("X", x, "NCHW")
    checks.same_dtype("Grid", grid, "X", x)
    checks.rank("Grid", grid, 4, 4, "[batch, height, width, 2]")
    (batch, channels, height, width), (_, tall, wide, _) = x._shape, grid._shape
    checks.shape("Grid", grid, (batch, tall, wide, 2), f"for X of shape {list(x._shape)}")
    grid = upcast(grid)
    columns, rows = (
        P.multiply(P.add(_coordinate(grid, 3, i, (batch, tall * wide)), 1), (length - 1) / 2)
        for i, length in enumerate((width, height))
    )
    out = P.reshape(_sample(x, rows, columns), (batch, tall, wide, channels))
    return P.transpose(out, (0, 3, 1, 2))


@operator("deformable_conv", "Input Offset Mask Filter", "Output")
def deformable_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    """A convolution whose taps each move by an offset (y, x) and are weighted by the mask."""
    return _deformable_conv(
        x, offset, mask, weight, strides, paddings, dilations, groups, deformable_groups
    )


@operator("deformable_conv_v1", "Input Offset Filter", "Output", paddle_dtypes="float32")
def deformable_conv_v1(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    return _deformable_conv(
        x, offset, None, weight, strides, paddings, dilations, groups, deformable_groups
    )


def _origins(window: Window, size: Pair, axis: int) -> NDArray[Any]:
    """Where on an axis each tap lies for each output pixel, before it moves."""
    taps, pixels = np.indices((*window.size, *size), sparse=True)[axis::2]
    start = taps * window.dilation[axis] + pixels * window.stride[axis] - window.before[axis]
    return np.broadcast_to(start, (*window.size, *size))


def _deformable_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    parts: int,
) -> Tensor:
    x = channels_first("Input", x, "NCHW")
    check_filter(x, weight, groups, transposed=False)
    batch, channels, *image = x._shape
    if parts < 1 or channels % parts:
        raise ShapeError(f"deformable_groups is {parts}, expected a divisor of {channels} channels")
    settings = tuple(strides), tuple(paddings), tuple(dilations), "EXPLICIT"
    window = sliding(tuple(image), weight._shape[2:], *settings)
    size, taps = window.positions(image), window.size[0] * window.size[1]
    for name, tensor, depth in (("Offset", offset, 2 * taps), ("Mask", mask, taps)):
        if tensor is not None:
            checks.same_dtype(name, tensor, "Input", x)
            checks.shape(
                name, tensor, (batch, parts * depth, *size), "for each tap and output pixel"
            )

    flat = batch * parts, taps * size[0] * size[1]
    pairs = P.reshape(upcast(offset), (flat[0], taps, 2, *size))
    moved = []
    for i in (0, 1):
        origins = P.table(x._place, flat[1:], pairs._dtype, partial(_origins, window, size, i))
        at = P.add(_coordinate(pairs, 2, i, flat), origins)
        # Offsets start at 0, which puts padded taps at exactly -1: no gradient there in Paddle.
        moved.append(P.where(P.greater(at, -1), at, P.detach(at)))
    samples = _sample(P.reshape(x, (flat[0], channels // parts, *image)), *moved)
    if mask is not None:
        samples = P.multiply(samples, P.reshape(mask, (*flat, 1)))
    patches = P.reshape(P.flip(samples), (batch, channels * taps, *size))
    filters = P.reshape(weight, (weight._shape[0], weight._shape[1] * taps, 1, 1))
    return P.conv2d(patches, filters, Window((1, 1)), groups)


@operator("affine_grid", "Theta", "Output", overrides={"OutputShape": "output_shape"})
def affine_grid(theta: Tensor, *, output_shape: Sequence[int] = ()) -> Tensor:
    """The grid, for `grid_sampler`, of each affine map. The batch size is Theta's."""
    checks.floats("Theta", theta)
    checks.shape("Theta", theta, (*theta._shape[:1], 2, 3), "for a batch of affine maps")
    if len(output_shape) != 4:
        raise ShapeError(
            f"out_shape is {list(output_shape)}, expected [batch, channels, height, width]"
        )
    height, width = checks.sizes("the grid's size", output_shape[2:], 1)

    def plain() -> NDArray[Any]:
        return np.array(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height), [1.0]))

    points = P.table(theta._place, (3, height * width), theta._dtype, plain)
    batch = theta._shape[0]
    moved = P.matmul(P.reshape(theta, (batch * 2, 3)), points)
    return P.transpose(P.reshape(moved, (batch, 2, height, width)), CHANNELS_LAST)
