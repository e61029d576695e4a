"""Writes our quantising operators as those of the target, or as arithmetic where it has none."""

from __future__ import annotations

from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.blocks import Final
from gpugraph.formats.paddle.exporters.builder import Builder
from gpugraph.formats.paddle.exporters.rewrites import REWRITES, rewrite
from gpugraph.graph.program import Op
from gpugraph.ops.nn.quantisation import (
    AWAY_FROM_ZERO,
    CLASSIC,
    NUDGE,
    TINY,
    TO_EVEN,
    highest_level,
)


def _linear(b: Builder, op: Op, x: str) -> bool:
    (scale,), attrs = op.input("Scale"), op.all_attrs()
    top = highest_level(attrs["bit_length"])
    inputs = {"X": [x], "Scale": [scale], "ZeroPoint": [b.emit("fill_any_like", scale, value=0.0)]}
    # Paddle 3 goes by the bounds, and Paddle 2 by the bits.
    attrs |= {"qmin": -top - 1, "qmax": top, "is_test": True, "only_observer": False}
    b.ops.append(Final(op.type, inputs, op.outputs, attrs))
    return True


def _as_floats(b: Builder, op: Op) -> str:
    (x,), dtype = op.input("X"), b.dtype(op.output_arg_names[0])
    if b.dtype(x) == VarType.INT8 and not b.modern:  # which cannot cast it
        inputs, wide = {"X": [x], "Scale": [b.number(1, VarType.FP32)]}, b.like(x, VarType.FP32)
        b.ops.append(Final("dequantize_abs_max", inputs, {"Out": [wide]}, {"max_range": 1.0}))
        x = wide
    return x if b.dtype(x) == dtype else b.cast(x, dtype)


@rewrite("fake_dequantize_max_abs")
def _dequantise(b: Builder, op: Op) -> bool:
    b.add(Op(op.type, {**op.inputs, "X": [_as_floats(b, op)]}, op.outputs, op.attrs))
    return True


@rewrite("dequantize_linear")
def _dequantise_linear(b: Builder, op: Op) -> bool:
    """Spelled out: Paddle 1.8 lacks it, and Paddle 3's own executor quantises in its place."""
    x, (out,), axis = _as_floats(b, op), op.output("Y"), op.attr("quant_axis")
    top = b.number(highest_level(op.attr("bit_length")), b.dtype(x))
    scaled = b.emit("elementwise_mul", x, op.input("Scale"), axis=max(axis, -1))
    b.emit("elementwise_div", scaled, top, out=out)
    return True


def _inside(b: Builder, x: str, scale: str, axis: int) -> str:
    low = b.emit("elementwise_max", x, b.scale(scale, -1), axis=axis)
    return b.emit("elementwise_min", low, scale, axis=axis)


def _rounded(b: Builder, x: str, out: str = "") -> str:
    out = out or b.like(x)
    REWRITES["round"](b, Op("round", {"X": [x]}, {"Out": [out]}))
    return out


@rewrite("quantize_linear")
def _quantise(b: Builder, op: Op) -> bool:
    (x,), (scale,), (out,) = op.input("X"), op.input("Scale"), op.output("Y")
    bits, axis, how = op.attr("bit_length"), max(op.attr("quant_axis"), -1), op.attr("round_type")
    if b.modern and how == CLASSIC:
        op = replace(op, attrs={**op.attrs, "round_type": TO_EVEN})
        return _linear(b, op, _inside(b, x, scale, axis))
    if b.modern:
        return _linear(b, op, x)
    if how == CLASSIC and axis < 0 and b.dtype(x) == VarType.FP32:
        inputs, outputs = (
            {"X": [x], "InScale": [scale]},
            {"Out": [out], "OutScale": [b.like(scale)]},
        )
        attrs = {"bit_length": bits, "moving_rate": 0.9, "is_test": True}
        b.ops.append(Final("fake_quantize_moving_average_abs_max", inputs, outputs, attrs))
        return True
    top = highest_level(bits)
    safe = b.emit("elementwise_add", scale, b.scale(b.compare("less_equal", scale, TINY), NUDGE))
    factor = b.scale(b.emit("reciprocal", safe), top)
    x = x if how == TO_EVEN else _inside(b, x, scale, axis)
    levels = b.emit("elementwise_mul", x, factor, axis=axis)
    if how == AWAY_FROM_ZERO:
        _rounded(b, levels, out)
        return True
    # However Paddle 1.8 rounds a half, the result does not depend on it.
    levels = b.emit("clip", levels, min=float(-top - 1), max=float(top))
    nearest, even = b.emit("round", levels), b.scale(b.emit("round", b.scale(levels, 0.5)), 2)
    tie = b.compare("greater_equal", b.emit("abs", b.emit("elementwise_sub", levels, nearest)), 0.5)
    change = b.emit("elementwise_mul", tie, b.emit("elementwise_sub", even, nearest))
    b.emit("elementwise_add", nearest, change, out=out)
    return True
