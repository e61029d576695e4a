"""Adapters for quantised models, whose many operators all quantise, dequantise or do both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Unsupported
from gpugraph.formats.paddle.importers.node import Node, Result, adapter
from gpugraph.graph.program import Op, Var
from gpugraph.ops.nn.quantisation import AWAY_FROM_ZERO, CLASSIC, TO_EVEN, highest_level

_OBSERVER = "moving_average_abs_max_scale"
_BY_CHANNEL = "fake_channel_wise_quantize_abs_max"
_LINEAR = ("quantize_linear", "dequantize_linear")
#: These learn their scale in training.
_LEARNING = (
    "fake_quantize_range_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
)
_STATE = ("InAccum", "InState", "Iter", "OutAccum", "OutState", "OutScale", "OutScales")
_PRODUCTS = ("conv2d", "depthwise_conv2d", "conv2d_transpose", "mul", "matmul", "matmul_v2")


def stateless(op: Op, variables: Mapping[str, Var]) -> Op:
    """`op` without the stored variables that only training changes."""
    if op.type not in (*_LEARNING, *_LINEAR, _OBSERVER, _BY_CHANNEL, "quantize"):
        return op
    inputs, outputs = (
        {
            slot: names
            for slot, names in slots.items()
            if slot not in _STATE
            or not all(n in variables and variables[n].persistable for n in names)
        }
        for slots in (op.inputs, op.outputs)
    )
    if op.type == _BY_CHANNEL:
        if not op.attrs.get("is_test") or "OutScale" in outputs:
            return op
        inputs["InScale"] = op.output("OutScale")  # Paddle 2 reads what training left there
    return replace(op, inputs=inputs, outputs=outputs)


def widen_weights(g: Builder, n: Node) -> None:
    """A model that was frozen for Paddle-Lite multiplies floats by weights of int8."""
    for slot in ("Filter", "Y") if n.type in _PRODUCTS else ():
        others = n.inputs.get("X") or n.inputs.get("Input") or []
        if [x.dtype for x in n.inputs.get(slot, ())] == [VarType.INT8] and others[:1]:
            one = g.number(1, others[0].dtype)
            n.inputs[slot] = [g.op("fake_dequantize_max_abs", n.input(slot), one, max_range=1.0)]


def _require_inference(n: Node, default: bool) -> None:
    if not n.get("is_test", "bool", default):
        raise Unsupported("it was saved in training mode, where its scale changes from run to run")
    n.ignore("moving_rate", "window_size", *_STATE)


def _faked(g: Builder, n: Node, x: ImportedVar, scale: ImportedVar, axis: int) -> Result:
    bits = n.get("bit_length", "int", 8)
    rounding = n.get("round_type", "int", CLASSIC if n.release < (2, 0) else AWAY_FROM_ZERO)
    out = g.op("quantize_linear", x, scale, quant_axis=axis, bit_length=bits, round_type=rounding)
    if "dequantize" in n.type and rounding == CLASSIC and axis < 0:
        # Paddle 1.8 divides the scale, and not the product. The last digit can decide a later tie.
        step = g.op("elementwise_div", scale, g.number(highest_level(bits), scale.dtype))
        out = g.op("fake_dequantize_max_abs", out, step, max_range=1.0)
    elif "dequantize" in n.type:
        out = g.op("dequantize_linear", out, scale, quant_axis=axis, bit_length=bits)
    return {"Out": out, "OutScale": scale}


@adapter(*_LEARNING)
def _by_learnt_scale(g: Builder, n: Node) -> Result:
    _require_inference(n, False)
    return _faked(g, n, n.input(), n.input("InScale"), -1)


@adapter("fake_quantize_abs_max", "fake_quantize_dequantize_abs_max")
def _by_largest(g: Builder, n: Node) -> Result:
    x = n.input()
    return _faked(g, n, x, g.op("reduce_max", g.op("abs", x), reduce_all=True), -1)


@adapter(_BY_CHANNEL, "fake_channel_wise_quantize_dequantize_abs_max")
def _by_largest_of_channel(g: Builder, n: Node) -> Result:
    x = n.input()
    axis = n.axis("quant_axis", x.rank, 0)
    if "InScale" in n.inputs:
        return _faked(g, n, x, n.input("InScale"), axis)
    scale, others = g.op("abs", x), [i for i in range(x.rank) if i != axis]
    return _faked(g, n, x, g.op("reduce_max", scale, dim=others) if others else scale, axis)


@adapter(_OBSERVER)
def _observer(g: Builder, n: Node) -> Result:
    n.ignore("moving_rate", *_STATE)
    return {"Out": n.input()}


@adapter("fake_dequantize_max_abs", "dequantize_abs_max")
def _dequantise(g: Builder, n: Node) -> Result:
    return n.direct(g, "fake_dequantize_max_abs")


@adapter("fake_channel_wise_dequantize_max_abs")
def _dequantise_channels(g: Builder, n: Node) -> Result:
    """One scale is for a weight. Two are for a product: the weight's, and the input's."""
    x, scales, bits = n.input(), n.many("Scales"), n.get("quant_bits", "Sequence[int]", [8])
    axis, rows = n.axis("quant_axis", x.rank, 0), n.get("x_num_col_dims", "int", 1)
    if not 0 < len(scales) <= min(len(bits), 2):
        raise Unsupported(f"{len(scales)} scales and {len(bits)} numbers of bits")
    if len(scales) == 1:
        return g.op("dequantize_linear", x, scales[0], quant_axis=axis, bit_length=bits[0])
    top = float(highest_level(bits[0]) * highest_level(bits[1]))
    scaled = g.op("elementwise_mul", x, scales[0], axis=max(rows, 1))
    return g.op("fake_dequantize_max_abs", scaled, scales[1], max_range=top)


@adapter(*_LINEAR)
def _linear(g: Builder, n: Node) -> Result:
    """Paddle's kernels ignore the zero point."""
    n.ignore("ZeroPoint", "qmin", "moving_rate", *_STATE)
    x, scale, axis = n.input(), n.input("Scale"), n.get("quant_axis", "int", 0)
    bits, rounding = n.get("bit_length", "int", 8), n.get("round_type", "int", TO_EVEN)
    if "qmax" in n.attrs:  # Paddle 3 goes by this
        top = n.get("qmax", "int")
        if top != highest_level(bits := top.bit_length() + 1):
            raise Unsupported(f"qmax is {top}, as for floats of 8 bits")
    if n.get("only_observer", "bool", False) and x.is_float:
        return {"Y": x}
    if n.type == "dequantize_linear":
        return {"Y": g.op(n.type, x, scale, quant_axis=axis, bit_length=bits)}
    _require_inference(n, True)
    return {"Y": g.op(n.type, x, scale, quant_axis=axis, bit_length=bits, round_type=rounding)}


@adapter("dequantize_log")
def _by_table(g: Builder, n: Node) -> Result:
    """The highest bit of each int8 is its sign, and the others are its place in the table."""
    x, table = n.input(), n.input("Dict")
    codes = g.op("fake_dequantize_max_abs", x, g.number(1, table.dtype), max_range=1.0)
    rows = g.cast(g.op("scale", codes, bias=128.0), VarType.INT64)
    signed = g.op("reshape2", g.joined([g.op("scale", table, scale=-1.0), table]), shape=[-1, 1])
    return g.op("squeeze2", g.op("lookup_table_v2", signed, rows), axes=[x.rank])


@adapter("quantize", "dequantize")
def _for_mobile(g: Builder, n: Node) -> Result:
    """A pass for Paddle-Mobile gives the others these types. Those of oneDNN have no slot `X`."""
    if "X" not in n.inputs:
        raise Unsupported("it belongs to a model that was optimised for oneDNN")
    if n.type == "dequantize":
        return (_dequantise_channels if "Scales" in n.inputs else _dequantise)(g, n)
    return (_by_learnt_scale if "InScale" in n.inputs else _by_largest)(g, n)
