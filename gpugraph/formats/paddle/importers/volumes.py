"""Samples volumes, where Paddle 1.8 has operators for images alone."""

from __future__ import annotations

import itertools

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.arithmetic import rounded
from gpugraph.formats.paddle.importers.expressions import Expr, zeros


def sampled(
    x: Expr, grid: Expr, nearest: bool, corners: bool, clamped: bool, release: tuple[int, int]
) -> Expr:
    """`x` at the points of `grid`. Unless they are `clamped` to it, all outside it is 0."""
    g, dtype, choices = x.g, grid.var.dtype, []
    for axis in (2, 3, 4):
        side = x.length(axis).cast(dtype)
        unit = grid.part(4, 4 - axis, 5 - axis) + 1
        spot = unit * ((side - 1) * 0.5) if corners else unit * (side * 0.5) - 0.5
        spot = spot.at_least(0).at_most(side - 1) if clamped else spot
        if nearest:
            around = [(Expr(g, rounded(g, spot.var, release)), spot.filled(1))]
        else:
            low = spot.op("floor")
            around = [(low, low + 1 - spot), (low + 1, spot - low)]
        choices.append(
            [
                (
                    at.at_least(0).at_most(side - 1).cast(VarType.INT32),
                    weight.unless((at < 0) | (at >= side), 0),
                )
                for at, weight in around
            ]
        )
    voxels = x.op("transpose2", axis=[0, 2, 3, 4, 1])
    images = choices[0][0][0].filled(0) + x.length(0).counting().shaped(-1, 1, 1, 1, 1)
    terms = []
    for (deep, a), (high, b), (wide, c) in itertools.product(*choices):
        index = g.op("concat", [v.var for v in (images, deep, high, wide)], axis=4)
        terms.append((voxels.op("gather_nd", Expr(g, index)) * (a * b * c)).var)
    return Expr(g, g.op("sum", terms)).op("transpose2", axis=[0, 4, 1, 2, 3])


def affine_grid(theta: Expr, sides: list[Expr], corners: bool) -> Expr:
    """The points of a volume with these `sides`, from -1 to 1, as each matrix moves them."""
    out = zeros(theta.g, theta.var.dtype, 1, *sides, 1) + theta.part(2, 3, 4).shaped(0, 1, 1, 1, 3)
    for axis, side in enumerate(sides):
        count = side.cast(theta.var.dtype)
        twice = count.counting() * 2
        line = twice / (count - 1).at_least(1) - 1 if corners else (twice + 1) / count - 1
        column = theta.part(2, 2 - axis, 3 - axis).shaped(0, 1, 1, 1, 3)
        out = out + line.shaped(-1, *[1] * (3 - axis)) * column
    return out


def nearest(x: Expr, axis: int, size: Expr | float, corners: bool) -> Expr:
    """`x` with one axis resized: to a length, or by a factor."""
    old = x.length(axis).cast(VarType.FP32)
    new = size.cast(VarType.FP32) if isinstance(size, Expr) else (old * size).op("floor")
    steps = new.counting()
    if corners:
        sources = steps * ((old - 1) / (new - 1).at_least(1)) + 0.5
    else:
        sources = steps * (old / new if isinstance(size, Expr) else 1 / size)
    return x.taken(sources.at_most(old - 1).cast(VarType.INT32), axis)
