"""Adapters for functions that came with Paddle 2, and that a few of ours can spell out."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder
from gpugraph.formats.paddle.importers.node import ADAPTERS, Node, Result, adapter


@adapter("reduce_amax", "reduce_amin")
def _as_plain_extreme(g: Builder, n: Node) -> Result:
    """Only their gradients differ."""
    n.type = n.type.replace("_a", "_")
    return ADAPTERS[n.type](g, n)


@adapter("log2", "log10")
def _logarithm(g: Builder, n: Node) -> Result:
    """In float64, so that a power of the base gives a whole number."""
    x = n.input()
    base = g.number(math.log(int(n.type.removeprefix("log"))), VarType.FP64)
    wide = g.op("elementwise_div", g.op("log", g.cast(x, VarType.FP64)), base)
    return g.cast(wide, x.dtype if x.is_float else VarType.FP32)


@adapter("tan")
def _tan(g: Builder, n: Node) -> Result:
    x = n.input()
    return g.op("elementwise_div", g.op("sin", x), g.op("cos", x))


@adapter("sinh", "cosh", "expm1")
def _exponential(g: Builder, n: Node) -> Result:
    """By way of tanh, which keeps its digits near 0 where a difference of powers does not."""
    given = n.input()
    x = g.cast(given, VarType.FP64)
    if n.type == "expm1":
        half = g.op("tanh", g.op("scale", x, scale=0.5))
        out = g.op("elementwise_mul", half, g.op("scale", g.op("exp", x), bias=1.0))
    else:
        both = g.op("elementwise_add", g.op("exp", x), g.op("exp", g.op("scale", x, scale=-1.0)))
        out = g.op("scale", both, scale=0.5)
        out = g.op("elementwise_mul", out, g.op("tanh", x)) if n.type == "sinh" else out
    return g.cast(out, given.dtype if given.is_float else VarType.FP32)


@adapter("trunc")
def _trunc(g: Builder, n: Node) -> Result:
    if not (x := n.input()).is_float:
        return x
    negative = g.op("less_than", x, g.number(0, x.dtype))
    return g.op("where", negative, g.op("ceil", x), g.op("floor", x))


@adapter("logit")
def _logit(g: Builder, n: Node) -> Result:
    x = n.input()
    if (margin := n.get("eps", "float", 1e-6)) > 0:
        x = g.op("clip", x, min=margin, max=1 - margin)
    return g.op("log", g.op("elementwise_div", x, g.op("scale", x, scale=-1.0, bias=1.0)))


@adapter("lerp")
def _lerp(g: Builder, n: Node) -> Result:
    x = n.input()
    step = g.op("elementwise_mul", g.op("elementwise_sub", n.input("Y"), x), n.input("Weight"))
    return g.op("elementwise_add", x, step)


@adapter("mv")
def _matrix_times_vector(g: Builder, n: Node) -> Result:
    return g.op("matmul", n.input(), n.input("Vec"))


@adapter("trunc_divide")
def _trunc_divide(g: Builder, n: Node) -> Result:
    x, y = n.input(), n.input("Y")
    n.inputs["X"] = [g.op("elementwise_div" if x.is_float else "elementwise_floordiv", x, y)]
    return _trunc(g, n)


@adapter("swiglu")
def _swiglu(g: Builder, n: Node) -> Result:
    x, given = n.input(), n.many("Y")
    halves = {"num": 2, "axis": x.rank - 1}
    gate, value = (x, given[0]) if given else g.emit("split", {"X": [x]}, halves, 2)["Out"]
    return g.op("elementwise_mul", g.op("swish", gate), value)


@adapter("print")
def _print(g: Builder, n: Node) -> Result:
    """A model that is served prints nothing."""
    n.attrs.clear()
    return n.input("In")


@adapter("assert")
def _assert(g: Builder, n: Node) -> Result:
    """As under `python -O`, it is left out."""
    n.ignore("Cond", "Data", "summarize")
    return {}


@adapter("kldiv_loss")
def _kl_divergence(g: Builder, n: Node) -> Result:
    if n.get("log_target", "bool", False):
        n.inputs["Target"] = [g.op("exp", n.input("Target"))]
    return n.direct(g, n.type)
