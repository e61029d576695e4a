"""Adapters for linear systems, and for powers, chains and diagonals of matrices."""

from __future__ import annotations

from functools import partial, reduce

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.algebra import diagonal
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.expressions import Expr, number, zeros
from gpugraph.formats.paddle.importers.node import Node, Result, adapter
from gpugraph.formats.paddle.importers.scattering import places_of


def _matrices(n: Node, slot: str = "X") -> ImportedVar:
    if (x := n.input(slot)).rank < 2:
        raise Unsupported("it is given a vector, where it takes matrices")
    return x


def _flipped(g: Builder, x: ImportedVar) -> ImportedVar:
    return g.swapped(x, x.rank - 2, x.rank - 1)


def _identity_like(x: Expr) -> Expr:
    return x.filled(1).op("tril_triu", lower=True).op("tril_triu", lower=False)


def _solved(g: Builder, x: ImportedVar, y: ImportedVar) -> ImportedVar:
    """Their batches broadcast."""
    a, b = (Expr(g, v) for v in (x, y))
    corner_a, corner_b = (
        v.part(v.var.rank - 1, 0, 1).part(v.var.rank - 2, 0, 1).filled(0) for v in (a, b)
    )
    return (a + corner_b).op("solve", b + corner_a).var


@adapter("solve")
def _solve(g: Builder, n: Node) -> Result:
    x, y = _matrices(n), n.input("Y")
    # As in Paddle, one axis fewer means a batch of vectors, if the other lengths agree.
    agree = all(a == b or -1 in (a, b) for a, b in zip(x.shape, y.shape, strict=False))
    if not (y.rank == 1 or (y.rank == x.rank - 1 and agree)):
        return _solved(g, x, y)
    out = _solved(g, x, g.op("unsqueeze2", y, axes=[y.rank]))
    return g.op("squeeze2", out, axes=[out.rank - 1])


@adapter("triangular_solve")
def _triangular_solve(g: Builder, n: Node) -> Result:
    x, upper = Expr(g, _matrices(n)), n.get("upper", "bool", True)
    unit = n.get("unitriangular", "bool", False)
    half = x.op("tril_triu", lower=not upper, diagonal=unit * (1 if upper else -1))
    matrix = (half + _identity_like(x) if unit else half).var
    matrix = _flipped(g, matrix) if n.get("transpose", "bool", False) else matrix
    return _solved(g, matrix, _matrices(n, "Y"))


@adapter("cholesky_solve")
def _cholesky_solve(g: Builder, n: Node) -> Result:
    factor = _matrices(n, "Y")
    factor = _flipped(g, factor) if n.get("upper", "bool", False) else factor
    lower = g.op("tril_triu", factor, lower=True)
    return _solved(g, _flipped(g, lower), _solved(g, lower, _matrices(n)))


@adapter("matrix_power")
def _matrix_power(g: Builder, n: Node) -> Result:
    x, power = Expr(g, _matrices(n)), n.get("n", "int")
    if power == 0:
        return _identity_like(x).var
    out = x = x.op("inverse") if power < 0 else x
    for bit in f"{abs(power):b}"[1:]:
        out = out.op("matmul", out)
        out = out.op("matmul", x) if bit == "1" else out
    return out.var


@adapter("multi_dot")
def _multi_dot(g: Builder, n: Node) -> Result:
    return reduce(partial(g.op, "matmul"), n.many("X") or [n.input()])


@adapter("baddbmm")
def _baddbmm(g: Builder, n: Node) -> Result:
    base, x, y = (Expr(g, n.input(slot)) for slot in ("Input", "X", "Y"))
    alpha, beta = (float(n.get(name, "float", 1.0)) for name in ("alpha", "beta"))
    return (x.op("bmm", y) * alpha + base * beta).var


def _diagonals(g: Builder, n: Node, x: ImportedVar, first: str, second: str) -> ImportedVar:
    """Those between two axes, as the last axis."""
    pair = [n.axis(first, x.rank, 0), n.axis(second, x.rank, 1)]
    others = [axis for axis in range(x.rank) if axis not in pair]
    found = diagonal(g, g.op("transpose2", x, axis=pair + others), n.get("offset", "int", 0))
    return g.op("transpose2", found, axis=[*range(1, x.rank - 1), 0])


@adapter("diagonal")
def _diagonal(g: Builder, n: Node) -> Result:
    return _diagonals(g, n, _matrices(n, "Input"), "axis1", "axis2")


@adapter("fill_diagonal_tensor")
def _fill_diagonal(g: Builder, n: Node) -> Result:
    x, values = Expr(g, _matrices(n)), Expr(g, n.input("Y"))
    places = Expr(g, _diagonals(g, n, places_of(x).var, "dim1", "dim2"))
    out = x.shaped(-1).op("scatter", places.shaped(-1), values.shaped(-1))
    return out.shaped(*map(x.length, range(x.var.rank))).var


@adapter("tril_indices", "triu_indices")
def _triangle_indices(g: Builder, n: Node) -> Result:
    lower = n.type == "tril_indices"
    sides = [n.get(name + "s" * lower, "int") for name in ("row", "col")]
    ones = zeros(g, VarType.INT32, *sides) + 1
    half = ones.op("tril_triu", lower=lower, diagonal=n.get("offset", "int", 0))
    dtype = element_type(n.get("dtype", "int", int(VarType.INT64)))
    return {"out": half.op("where_index").swapped(0, 1).cast(dtype).var}


@adapter("renorm")
def _renorm(g: Builder, n: Node) -> Result:
    x, order, most = Expr(g, _matrices(n)), n.get("p", "float"), n.get("max_norm", "float")
    if order <= 0:
        raise Unsupported(f"p is {order}, expected more than 0")
    axis = n.axis("axis", x.var.rank)
    others = [i for i in range(x.var.rank) if i != axis]
    total = abs(x).op("pow", factor=order).op("reduce_sum", dim=others, keep_dim=True)
    norm = total.op("pow", factor=1 / order)
    return (x * (number(g, most, x.var.dtype) / norm).unless(norm <= most, 1)).var
