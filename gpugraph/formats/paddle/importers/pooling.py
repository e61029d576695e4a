"""Adapters for the kinds of pooling that came with Paddle 3."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Unsupported
from gpugraph.formats.paddle.importers.expressions import Expr, number
from gpugraph.formats.paddle.importers.node import Node, Result, adapter


@adapter("lp_pool2d")
def _lp_pool(g: Builder, n: Node) -> Result:
    order, window = n.get("norm_type", "float"), n.get("ksize", "Sequence[int]")
    if order == 0 or n.attrs.get("adaptive") or n.attrs.get("global_pooling"):
        raise Unsupported("it needs a window of a fixed size, and a norm_type other than 0")
    n.ignore("pooling_type", "exclusive")
    if math.isinf(order):
        return n.direct(g, "pool2d", pooling_type="max", ksize=window)
    n.inputs["X"] = [g.op("pow", n.input(), factor=order)]
    (mean,) = n.direct(g, "pool2d", pooling_type="avg", ksize=window, exclusive=False)["Out"]
    return g.op("pow", g.op("scale", mean, scale=math.prod(window)), factor=1 / order)


def _fractional_windows(length: Expr, count: int, size: int, u: float) -> tuple[Expr, Expr]:
    """The first and last position of each window. A `size` of 0 makes them meet."""
    side, shift = length.cast(VarType.FP32), number(length.g, u, VarType.FP32)
    stride = (side - size) / max(count - (size > 0), 1)
    if not size:
        base = (length // count).cast(VarType.FP32)
        shift = shift * ((base + 2) / stride - 1).at_most((side + 1 - base) / stride - (count - 1))
    steps = number(length.g, count + 1, VarType.FP32).counting()
    edges = ((steps + shift) * stride).cast(VarType.INT32) - (shift * stride).cast(VarType.INT32)
    starts = edges.part(0, 0, count)
    ends = starts + size if size else edges.part(0, 1, count + 1)
    return starts, ends.at_most(length) - 1


@adapter("fractional_max_pool")
def _fractional_max_pool(g: Builder, n: Node) -> ImportedVar:
    n.ignore("return_mask")  # the outputs say as much
    x, counts = Expr(g, n.input()), n.get("output_size", "Sequence[int]")
    sizes, u = n.get("kernel_size", "Sequence[int]", []), n.get("random_u", "float", 0.0)
    if u == 0:
        raise Unsupported("it draws its windows at random; export it with a random_u")
    if len(counts) != x.var.rank - 2 or min(counts) < 1:
        raise Unsupported(f"output_size is {counts[:8]}, expected a positive size for each axis")
    for axis, (count, size) in enumerate(zip(counts, [*sizes, 0, 0, 0], strict=False), 2):
        starts, lasts = _fractional_windows(x.length(axis), count, size, u)
        # A shorter window repeats its last element.
        steps = ((lasts - starts).op("reduce_max") + 1).counting()
        places = (starts.shaped(-1, 1) + steps).at_most(lasts.shaped(-1, 1)).shaped(-1)
        rest = [x.length(i) for i in range(axis + 1, x.var.rank)]
        windows = x.taken(places, axis).shaped(*[0] * axis, count, -1, *rest)
        x = windows.op("reduce_max", dim=[axis + 1])
    return x.var
