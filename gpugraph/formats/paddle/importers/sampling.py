"""Adapters for operators that draw random numbers. The numbers are not those that Paddle draws."""

from __future__ import annotations

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, Unsupported
from gpugraph.formats.paddle.importers.expressions import Expr, zeros
from gpugraph.formats.paddle.importers.movement import shape_of
from gpugraph.formats.paddle.importers.node import Node, Result, adapter


def _uniform(like: Expr) -> Expr:
    """From 0 up to, but without, 1."""
    drawn = like.g.op("uniform_random", shape=shape_of(like.g, like.var), min=0.0, max=1.0)
    return Expr(like.g, drawn).cast(like.var.dtype)


def _gumbel(like: Expr) -> Expr:
    wide = _uniform(like.cast(VarType.FP32)).at_least(1e-10)
    return (-(-wide.op("log")).op("log")).cast(like.var.dtype)


@adapter("uniform_random", "gaussian_random", "randint")
def _drawn(g: Builder, n: Node) -> Result:
    n.attrs["shape"] = n.sizes("shape", "ShapeTensorList", "ShapeTensor") or [1]
    return n.direct(g, n.type)


@adapter("bernoulli")
def _bernoulli(g: Builder, n: Node) -> Result:
    x = Expr(g, n.input())
    wide = x.cast(VarType.FP32)
    return (_uniform(wide) < wide).cast(x.var.dtype).var


@adapter("multinomial")
def _multinomial(g: Builder, n: Node) -> Result:
    x, count = Expr(g, n.input()).cast(VarType.FP32), n.get("num_samples", "int", 1)
    if not n.get("replacement", "bool", False):
        return g.results("top_k", (x.op("log") + _gumbel(x)).var, k=count)[1]
    last, totals = x.var.rank - 1, x.cast(VarType.FP64).op("cumsum")
    draws = _uniform(zeros(g, VarType.FP64, *map(x.length, range(last)), count))
    draws = draws * totals.op("reduce_max", dim=[last], keep_dim=True)
    return totals.op("searchsorted", draws, right=True).var


@adapter("gumbel_softmax")
def _gumbel_softmax(g: Builder, n: Node) -> Result:
    x = Expr(g, n.input())
    axis, scores = n.axis("axis", x.var.rank, -1), x + _gumbel(x)
    out = (scores / float(n.get("temperature", "float", 1.0))).op("softmax", axis=axis)
    if not n.get("hard", "bool", False):
        return out.var
    steps = x.length(axis).counting().shaped(-1, *[1] * (x.var.rank - 1 - axis))
    best = scores.op("arg_max", axis=axis, keepdims=True).cast(VarType.INT32)
    return best.op("equal", steps).cast(x.var.dtype).var


@adapter("rrelu")
def _rrelu(g: Builder, n: Node) -> Result:
    if not n.get("is_test", "bool", False):
        raise Unsupported("it is in training mode; call eval() before exporting")
    slope = (n.get("lower", "float", 1 / 8) + n.get("upper", "float", 1 / 3)) / 2
    return g.op("leaky_relu", n.input(), alpha=slope)
