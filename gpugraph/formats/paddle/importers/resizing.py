"""Adapters for resizing sequences, images and volumes."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers import volumes
from gpugraph.formats.paddle.importers.builder import Builder, Computed, ImportedVar, Unsupported
from gpugraph.formats.paddle.importers.expressions import Expr
from gpugraph.formats.paddle.importers.node import Node, Result, adapter

_RANKS = {"linear": 3, "nearest": 4, "bilinear": 4, "bicubic": 4, "trilinear": 5}
#: The weights of the four pixels around a position, as polynomials in its fraction.
_CUBIC_WEIGHTS = {
    -1: (-0.75, 1.5, -0.75, 0.0),
    0: (1.25, -2.25, 0.0, 1.0),
    1: (-1.25, 1.5, 0.75, 0.0),
    2: (0.75, -0.75, 0.0, 0.0),
}


def _scaled_length(g: Builder, x: ImportedVar, axis: int, scale: float) -> ImportedVar:
    length = g.cast(g.length(x, axis), VarType.FP32)
    return g.cast(g.op("scale", length, scale=scale), VarType.INT32)


def _grows(g: Builder, x: ImportedVar, scales: dict[int, float]) -> ImportedVar:
    """1 if some axis gets longer, and otherwise 0."""
    gains = [
        g.op("elementwise_sub", _scaled_length(g, x, axis, scale), g.length(x, axis))
        for axis, scale in scales.items()
    ]
    return g.op("sign", g.cast(g.op("reduce_max", g.joined(gains)), VarType.FP32))


def _sources(
    g: Builder, steps: ImportedVar, scale: float, method: str, centred: bool, even_alone: bool
) -> ImportedVar:
    """Steps of 1 / scale along an axis, where Paddle 1.8 steps by the ratio of the lengths."""
    if method == "bicubic" or (centred and method != "nearest"):
        centres = g.op("scale", steps, scale=1 / scale, bias=0.5 / scale)
        if not even_alone:
            # A lone pixel is taken from the start, not from the centre.
            several = g.op("sign", g.op("reduce_max", steps, reduce_all=True))
            centres = g.op("elementwise_mul", centres, several)
        source = g.op("scale", centres, bias=-0.5)
        return source if method == "bicubic" else g.op("relu", source)
    return g.op("scale", steps, scale=1 / scale)


def _resampled(
    g: Builder, x: ImportedVar, axis: int, source: ImportedVar, method: str
) -> ImportedVar:
    """`x` at the fractional positions `source` of an axis."""
    last, low = g.op("scale", g.length(x, axis), bias=-1.0), g.op("floor", source)

    def at(step: int) -> ImportedVar:
        positions = g.op("relu", g.op("scale", low, bias=float(step)))
        return g.taken(x, g.op("elementwise_min", g.cast(positions, VarType.INT32), last), axis)

    if method == "nearest":
        return at(0)
    share = g.cast(g.op("elementwise_sub", source, low), x.dtype)
    if method != "bicubic":
        first = at(0)
        rise = g.op("elementwise_sub", at(1), first)
        return g.op("elementwise_add", first, g.op("elementwise_mul", rise, share, axis=axis))
    terms = []
    for step, (highest, second, *others) in _CUBIC_WEIGHTS.items():
        weight = g.op("scale", share, scale=highest, bias=second)
        for coefficient in others:
            weight = g.op("scale", g.op("elementwise_mul", weight, share), bias=coefficient)
        terms.append(g.op("elementwise_mul", at(step), weight, axis=axis))
    return g.op("sum", terms)


def _centred_if_lone(
    g: Builder, n: Node, method: str, sizes: list[ImportedVar], first: int
) -> ImportedVar:
    """Resize to computed lengths. Where one is 1, the result is the middle of three pixels."""
    given, one = g.joined(sizes), g.number(1)
    lone = g.cast(g.op("equal", given, one), VarType.INT32)
    n.inputs["OutSize"] = [g.op("sum", [given, lone, lone])]
    out = n.direct(g, f"{method}_interp")["Out"][0]
    for i in range(out.rank - 2):
        steps = g.counting(g.part(given, 0, i, i + 1))
        out = g.taken(out, g.op("elementwise_add", steps, g.part(lone, 0, i, i + 1)), first + i)
    return out


def _resized(g: Builder, n: Node, method: str, first: int, flat: bool) -> ImportedVar:
    """A `flat` image stands for a sequence, and keeps its height of 1."""

    def direct(**attrs: float) -> ImportedVar:
        return n.direct(g, f"{method}_interp", **attrs)["Out"][0]

    x = n.peek()
    names = ["out_d", "out_h", "out_w"][2 - x.rank :]
    corners, centred = n.attrs.get("align_corners", True), n.attrs.get("align_mode", 1) == 0
    # For sequences and volumes, Paddle 3 takes even a lone pixel from the centre.
    even_alone = n.release >= (3, 0) and centred and not corners and (flat or x.rank == 5)
    n.override("scale", "Scale")
    scales = [s for s in n.get("scale", "Sequence[float]", []) if 0 < s < math.inf]
    n.override("size", "OutSize", "SizeTensor")
    if "size" not in n.attrs and not scales:
        n.attrs["size"] = [n.get(name, "int") for name in names[flat:]]
    if "size" in n.attrs:
        size = n.sizes("size")
        if isinstance(size, Computed):
            values = [g.number(1)] * flat + [g.cast(each, VarType.INT32) for each in size.values]
            if even_alone:
                return _centred_if_lone(g, n, method, values, first)
            n.inputs["OutSize" if len(values) == 1 else "SizeTensor"] = values
            return direct()
        if len(size) + flat != len(names):
            raise Unsupported(f"the output's size has {len(size)} numbers")
        lone = [axis for axis, k in enumerate(size, first + flat) if k == 1 and even_alone]
        size = [1] * flat + [3 if k == 1 and even_alone else k for k in size]
        out = direct(**dict(zip(names, size, strict=True)))
        for axis in lone:
            out = g.part(out, axis, 1, 2)
        return out

    scales = [1.0, scales[0]] if flat else scales * len(names) if len(scales) == 1 else scales
    if len(scales) != len(names):
        raise Unsupported(f"scale has {len(scales)} numbers")
    axes = dict(enumerate(scales, first))
    if corners or all(scale % 1 == 0 for scale in scales):
        if len(set(scales)) == 1:
            return direct(scale=scales[0])
        n.inputs["SizeTensor"] = [_scaled_length(g, x, *item) for item in axes.items()]
        return direct()
    n.ignore("X", "out_d", "out_h", "out_w", "data_layout", "interp_method", "align_mode")
    # An image whose size stays is copied, whatever the scale.
    grows = _grows(g, x, axes) if all(1 <= scale < 2 for scale in scales) else None
    for axis, scale in axes.items():
        if scale == 1:
            continue
        steps = g.cast(g.counting(_scaled_length(g, x, axis, scale)), VarType.FP32)
        source = _sources(g, steps, scale, method, centred, even_alone)
        if grows is not None:
            still = g.op("elementwise_mul", steps, g.op("scale", grows, scale=-1.0, bias=1.0))
            source = g.op("elementwise_add", g.op("elementwise_mul", source, grows), still)
        x = _resampled(g, x, axis, source, method)
    return x


def _nearest_voxels(g: Builder, n: Node, first: int) -> ImportedVar:
    x, corners = Expr(g, n.input()), n.get("align_corners", "bool", True)
    n.override("scale", "Scale")
    scales = [s for s in n.get("scale", "Sequence[float]", []) if 0 < s < math.inf]
    stated = [n.get(name, "int", -1) for name in ("out_d", "out_h", "out_w")]
    size = n.sizes("size", "OutSize", "SizeTensor")
    n.ignore("data_layout", "interp_method", "align_mode")
    sizes: list[Expr | float] = (scales * 3)[:3]
    if size or not scales:
        lengths = Expr(g, g.vector(size or stated))
        sizes = [lengths.part(0, i, i + 1) for i in range(3)]
    for axis, wanted in enumerate(sizes, first):
        x = volumes.nearest(x, axis, wanted, corners)
    return x.var


@adapter(*(f"{method}_interp_v2" for method in _RANKS))
def _interpolate(g: Builder, n: Node) -> Result:
    method, x = n.type.partition("_")[0], n.peek()
    is_volume = (method, x.rank) == ("nearest", 5)
    if x.rank != _RANKS[method] and not is_volume:
        raise Unsupported(f"its input has {x.rank} axes, expected {_RANKS[method]}")
    last = n.get("data_layout", "str", "NCHW").endswith("C")
    n.attrs["data_layout"], first = ("NHWC", 1) if last else ("NCHW", 2)
    if is_volume:
        return _nearest_voxels(g, n, first)
    if method != "linear":
        return _resized(g, n, method, first, flat=False)
    n.inputs["X"] = [g.op("unsqueeze2", x, axes=[first])]
    n.attrs.update(interp_method="bilinear")
    out = _resized(g, n, "bilinear", first, flat=True)
    return g.op("squeeze2", out, axes=[first])
