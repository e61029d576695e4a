"""Adapters for products, diagonals and tests of values."""

from __future__ import annotations

import math
from string import ascii_letters

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    Computed,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.node import Node, Result, adapter

#: An operand of `einsum`, with a letter for each axis.
Term = tuple[ImportedVar, str]
#: The letter for the axis of length 1 that stands in where there would be none.
_SPARE = "#"


@adapter("dot")
def _dot(g: Builder, n: Node) -> Result:
    out = g.op("dot", n.input(), n.input("Y"))
    # Later releases of Paddle 2 drop the last axis.
    stated = n.outputs.get("Out") or [()]
    return g.op("squeeze2", out, axes=[1]) if (out.rank, len(stated[0])) == (2, 1) else out


@adapter("trace")
def _trace(g: Builder, n: Node) -> Result:
    if n.release >= (2, 0):
        rank = n.peek("Input").rank
        n.attrs |= {"dim1": n.axis("axis1", rank, 0), "dim2": n.axis("axis2", rank, 1)}
        if n.release >= (3, 0) and n.attrs["dim1"] > n.attrs["dim2"]:
            # Until then the earlier axis held the rows, as ours does.
            n.attrs["offset"] = -n.get("offset", "int", 0)
    return n.direct(g, "trace")


@adapter("frobenius_norm")
def _frobenius_norm(g: Builder, n: Node) -> Result:
    n.inputs["X"] = [g.op("square", n.input())]
    return g.op("sqrt", n.direct(g, "reduce_sum")["Out"][0])


@adapter("squared_l2_norm", "l1_norm")
def _whole_norm(g: Builder, n: Node) -> Result:
    sizes = g.op("abs" if n.type == "l1_norm" else "square", n.input())
    return g.op("reduce_sum", sizes, reduce_all=True)


@adapter("eye")
def _eye(g: Builder, n: Node) -> Result:
    sizes = [n.attrs.get(name) for name in ("num_rows", "num_columns")]
    if not any(isinstance(size, Computed) for size in sizes):
        return n.direct(g, "eye")
    rows, columns = (
        g.counting(
            g.cast(size.values[0], VarType.INT32)
            if isinstance(size := n.attrs.get(name), Computed)
            else g.number(n.get(name, "int"))
        )
        for name in ("num_rows", "num_columns")
    )
    n.ignore("num_rows", "num_columns")
    gaps = g.op("elementwise_sub", g.raised(columns, 2), g.op("unsqueeze2", rows, axes=[1]))
    dtype = element_type(n.get("dtype", "int", int(VarType.FP32)))
    return g.cast(g.op("equal", gaps, g.number(0)), dtype)


def diagonal(g: Builder, x: ImportedVar, offset: int = 0) -> ImportedVar:
    """Of the first two axes, which it replaces."""
    starts = max(-offset, 0), max(offset, 0)
    room = [g.op("scale", g.length(x, axis), bias=-start) for axis, start in enumerate(starts)]
    steps = g.counting(g.op("elementwise_min", *room))
    index = g.op("stack", [g.op("scale", steps, bias=start) for start in starts], axis=1)
    return g.op("gather_nd", x, index)


@adapter("diag_v2")
def _diag(g: Builder, n: Node) -> Result:
    x, offset, padding = n.input(), n.get("offset", "int", 0), n.get("padding_value", "float", 0.0)
    if x.rank == 2:
        return diagonal(g, x, offset)
    out = g.op("diag_embed", x, offset=offset)
    if padding == 0:
        return out
    on = g.op("diag_embed", g.op("fill_any_like", x, value=1.0), offset=offset)
    return g.op("where", g.cast(on, VarType.BOOL), out, g.op("fill_any_like", out, value=padding))


@adapter("isnan_v2", "isinf_v2", "isfinite_v2")
def _classified(g: Builder, n: Node) -> Result:
    """Comparisons of order only, since Paddle's test for equality has a tolerance."""
    x = n.input()
    size = g.op("abs", x if x.is_float else g.cast(x, VarType.FP32))
    infinity = g.number(math.inf, size.dtype)
    if n.type == "isnan_v2":
        return g.op("logical_not", g.op("less_equal", size, infinity))
    return g.op("less_than" if n.type == "isfinite_v2" else "greater_equal", size, infinity)


@adapter("allclose")
def _allclose(g: Builder, n: Node) -> Result:
    return n.direct(g, "allclose", rtol=n.tolerance("rtol"), atol=n.tolerance("atol"))


def _terms(equation: str, operands: list[ImportedVar]) -> tuple[list[Term], str]:
    """The operands with their letters, and those of the result. Digits replace an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    parts, terms, spread = left.split(","), [], ""
    problem = Unsupported(f"the equation {equation[:40]!r} does not fit its operands")
    if len(parts) != len(operands):
        raise problem
    for x, part in zip(operands, parts, strict=True):
        named, rank = part.replace("...", "", 1), 0 if x.scalar else x.rank
        digits = "9876543210"[10 - max(rank - len(named), 0) :]
        letters, spread = part.replace("...", digits, 1), max(spread, digits, key=len)
        if len(letters) != rank or not set(named) <= set(ascii_letters):
            raise problem
        terms.append((x, letters or _SPARE))
    if not arrow:
        result = "..." + "".join(sorted(c for c in ascii_letters if left.count(c) == 1))
    result = result.replace("...", spread, 1)
    if len(set(result)) < len(result) or not set(result) <= {*left, *spread} - {",", "."}:
        raise problem
    return terms, result


def _ordered(g: Builder, term: Term, wanted: str) -> ImportedVar:
    x, letters = term
    return x if letters == wanted else g.op("transpose2", x, axis=[*map(letters.index, wanted)])


def _reduced(g: Builder, term: Term, needed: str) -> Term:
    """With each letter once, and summed over those that are not `needed`."""
    x, letters = term
    while repeated := next((c for c in letters if letters.count(c) > 1), ""):
        pair = [axis for axis, c in enumerate(letters) if c == repeated][:2]
        others = [axis for axis in range(len(letters)) if axis not in pair]
        x = diagonal(g, g.op("transpose2", x, axis=pair + others))
        letters = repeated + "".join(letters[axis] for axis in others)
    if axes := [axis for axis, c in enumerate(letters) if c not in needed]:
        x = g.op("reduce_sum", x, dim=axes)
    return x, "".join(c for c in letters if c in needed) or _SPARE


def _contracted(g: Builder, first: Term, second: Term, needed: str) -> Term:
    """The product of two terms, as one of batches of matrices."""
    a, b = _reduced(g, first, needed + second[1]), _reduced(g, second, needed + first[1])
    shared = [c for c in a[1] if c in b[1]]
    batch, inner = ("".join(c for c in shared if (c in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(c for c in letters if c not in shared) for _, letters in (a, b))

    def lengths(term: Term, letters: str) -> list[ImportedVar]:
        return [g.length(term[0], term[1].index(c)) for c in letters]

    def matrices(term: Term, *groups: str) -> ImportedVar:
        x = _ordered(g, term, batch + "".join(groups))
        sizes = [g.op("reduce_prod", g.joined([g.number(1), *lengths(term, s)])) for s in groups]
        return g.op("reshape2", x, shape=g.sizes([*[0] * len(batch), *sizes]))

    product = g.op("matmul", matrices(a, rows, inner), matrices(b, inner, columns))
    shape: list[int | ImportedVar] = [*[0] * len(batch), *lengths(a, rows), *lengths(b, columns)]
    return g.op("reshape2", product, shape=g.sizes(shape or [1])), batch + rows + columns or _SPARE


@adapter("einsum")
def _einsum(g: Builder, n: Node) -> Result:
    operands = n.many("Operands")
    (term, *others), result = _terms(n.get("equation", "str"), operands)
    if others and not all(x.is_float for x in operands):
        raise Unsupported("it multiplies integers")
    for i, other in enumerate(others, 1):
        term = _contracted(g, term, other, result + "".join(letters for _, letters in others[i:]))
    return _ordered(g, _reduced(g, term, result), result or _SPARE)
