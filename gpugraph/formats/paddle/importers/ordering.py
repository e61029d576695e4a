"""Adapters for running results and order statistics."""

from __future__ import annotations

import math

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.arithmetic import flattened_if_asked
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.expressions import Expr
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, front_axis
from gpugraph.formats.paddle.importers.selection import along_axis


@adapter("cumprod", "logcumsumexp")
def _running(g: Builder, n: Node) -> Result:
    x, name = flattened_if_asked(g, n), "dim" if n.type == "cumprod" else "axis"
    axis, backward = n.axis(name, x.rank, -1), n.get("reverse", "bool", False)
    x = g.op("flip", x, dims=[axis]) if backward else x
    if n.get("exclusive", "bool", False):
        neutral = 1.0 if n.type == "cumprod" else -math.inf
        first = g.op("fill_any_like", g.part(x, axis, 0, 1), value=neutral)
        x = g.part(g.op("concat", [first, x], axis=axis), axis, 0, -1)
    out = g.op(n.type, x, **{name: axis})
    return g.op("flip", out, dims=[axis]) if backward else out


@adapter("searchsorted")
def _searchsorted(g: Builder, n: Node) -> Result:
    slots = "SortedSequence", "Values"
    if len({n.peek(slot).dtype for slot in slots}) > 1:
        n.inputs |= {slot: [g.cast(n.input(slot), VarType.FP64)] for slot in slots}
    return n.direct(g, n.type)


def _unless_kept(g: Builder, n: Node, axes: list[int], *results: ImportedVar) -> list[ImportedVar]:
    """The results without `axes`, whose lengths are 1, unless `keepdim` is set."""
    if n.get("keepdim", "bool", False):
        return list(results)
    if len(axes) == results[0].rank:
        return [g.op("reshape2", x, shape=[1]) for x in results]
    return [g.op("squeeze2", x, axes=axes) for x in results]


@adapter("kthvalue")
def _kth_value(g: Builder, n: Node) -> Result:
    x, k = n.input(), n.get("k", "int", 1)
    axis = n.axis("axis", x.rank, -1)
    both = [g.taken(v, g.number(k - 1), axis) for v in g.results("argsort", x, axis=axis)]
    return dict(zip(("Out", "Indices"), _unless_kept(g, n, [axis], *both), strict=True))


@adapter("mode")
def _mode(g: Builder, n: Node) -> Result:
    """The least of the commonest values, at its last position."""
    x = n.input()
    axis, last = n.axis("axis", x.rank, -1), x.rank - 1
    ranked, order = g.results("argsort", g.swapped(x, axis, last))
    start, end = (Expr(g, g.op("searchsorted", ranked, ranked, right=r)) for r in (False, True))
    run = (end - start).op("arg_max", axis=last, keepdims=True)
    at = along_axis(g, (end - 1).var, run.var, last)
    both = [g.swapped(along_axis(g, v, at, last), axis, last) for v in (ranked, order)]
    return dict(zip(("Out", "Indices"), _unless_kept(g, n, [axis], *both), strict=True))


@adapter("median", "nanmedian")
def _median(g: Builder, n: Node) -> Result:
    x = Expr(g, n.input())
    rank, lower = x.var.rank, n.get("mode", "str", "avg") == "min"
    axes = sorted({front_axis(axis, rank) for axis in n.sizes("axis")}) or list(range(rank))
    kept = [axis for axis in range(rank) if axis not in axes]
    rows = (x if lower else x.floats()).op("transpose2", axis=kept + axes)
    rows, last = rows.shaped(*[0] * len(kept), -1), len(kept)
    missing = rows.floats().is_nan()
    count = (~missing).cast(VarType.INT32).op("reduce_sum", dim=[last], keep_dim=True)
    ranked, order = g.results(
        "argsort", (rows.unless(missing, math.inf) if rows.var.is_float else rows).var
    )
    below, above = ((count - 1).at_least(0) // 2).var, (count // 2).var
    out = Expr(g, along_axis(g, ranked, below, last))
    out = out if lower else (out + Expr(g, along_axis(g, ranked, above, last))) * 0.5
    if out.var.is_float:
        out = out.unless(count < (1 if n.type == "nanmedian" else rows.length(last)), math.nan)
    found = {"Out": out}
    if lower:
        found["MedianIndex"] = Expr(g, along_axis(g, order, below, last))
    shape = [1 if axis in axes else x.length(axis) for axis in range(rank)]
    results = _unless_kept(g, n, axes, *(v.shaped(*shape).var for v in found.values()))
    return dict(zip(found, results, strict=True))


@adapter("unique_consecutive")
def _unique_consecutive(g: Builder, n: Node) -> Result:
    n.ignore("return_inverse", "return_counts")  # the outputs say as much
    x, dtype = Expr(g, n.input()), element_type(n.get("dtype", "int"))
    if n.get("axis", "Sequence[int]", []) and x.var.rank > 1:
        raise Unsupported("it compares whole slices, and only axis=None is supported")
    x = x.shaped(-1)
    steps = x.length(0).counting()
    is_first = ~x.equals(x.taken((steps - 1).at_least(0), 0)) | (steps < 1)
    starts = is_first.op("where_index").shaped(-1).cast(dtype)
    ends = Expr(g, g.part(g.joined([starts.var, x.length(0).cast(dtype).var]), 0, 1))
    places = is_first.cast(dtype).op("cumsum") - 1
    return {"Out": x.taken(starts, 0).var, "Index": places.var, "Counts": (ends - starts).var}
