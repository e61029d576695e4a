"""Adapters for complex tensors, which become two real ones, and for Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.expressions import Expr, number
from gpugraph.formats.paddle.importers.node import (
    ADAPTERS,
    Adapter,
    Node,
    Result,
    adapter,
    front_axis,
)
from gpugraph.formats.paddle.importers.selection import alike
from gpugraph.formats.paddle.importers.special import angle

#: The operators that take a complex input.
COMPLEX_ADAPTERS: dict[str, Adapter] = {}
#: By Paddle's number for each complex type, the type of its parts.
PARTS = {23: VarType.FP32, 24: VarType.FP64}
_DATA_SLOTS = "X", "Y", "Input"


def _takes_complex(*types: str) -> Callable[[Adapter], Adapter]:
    def register(function: Adapter) -> Adapter:
        COMPLEX_ADAPTERS.update(dict.fromkeys(types, function))
        return function

    return register


def _parts(g: Builder, x: ImportedVar) -> tuple[Expr, Expr]:
    """To every other operator, a complex variable is its real part."""
    real = Expr(g, x)
    return real, Expr(g, x.imaginary) if x.imaginary else real.filled(0)


def _joined(real: Expr, imaginary: Expr) -> ImportedVar:
    out = real.op("assign").var
    out.imaginary = imaginary.var
    return out


def _plainly(g: Builder, n: Node) -> Result:
    return ADAPTERS[n.type](g, n) if n.type in ADAPTERS else n.direct(g, n.type)


def _paired(g: Builder, real: Result, imaginary: Result) -> Result:
    if isinstance(real, ImportedVar) and isinstance(imaginary, ImportedVar):
        return _joined(Expr(g, real), Expr(g, imaginary))
    if isinstance(real, Mapping) and isinstance(imaginary, Mapping):
        real, imaginary = (next(iter(x.values())) for x in (real, imaginary))
        return _paired(g, real, imaginary)
    assert isinstance(real, list)
    assert isinstance(imaginary, list)
    return [_joined(Expr(g, a), Expr(g, b)) for a, b in zip(real, imaginary, strict=True)]


def _with_parts(g: Builder, n: Node, *imaginary_slots: str) -> Result:
    """The result of a copy of `n`, which reads the imaginary parts in some slots."""
    inputs = {
        slot: [_parts(g, x)[1].var for x in values] if slot in imaginary_slots else values
        for slot, values in n.inputs.items()
    }
    return _plainly(g, replace(n, inputs=inputs, attrs=dict(n.attrs)))


@_takes_complex(
    *("assign", "reshape2", "transpose2", "squeeze2", "unsqueeze2", "flatten_contiguous_range"),
    *("slice", "strided_slice", "gather", "index_select", "flip", "roll", "tile", "expand_v2"),
    *(
        "concat",
        "stack",
        "split",
        "elementwise_add",
        "elementwise_sub",
        "reduce_sum",
        "reduce_mean",
    ),
)
def _linear(g: Builder, n: Node) -> Result:
    imaginary = _with_parts(g, n, *_DATA_SLOTS)
    return _paired(g, _plainly(g, n), imaginary)


@_takes_complex("scale", "pad")
def _with_a_real_constant(g: Builder, n: Node) -> Result:
    constant = "bias" if n.type == "scale" else "pad_value"
    imaginary = _with_parts(g, replace(n, attrs=n.attrs | {constant: 0.0}), "X")
    return _paired(g, _plainly(g, n), imaginary)


def _only(result: Result) -> ImportedVar:
    found = next(iter(result.values())) if isinstance(result, Mapping) else result
    return found if isinstance(found, ImportedVar) else found[0]


@_takes_complex("elementwise_mul", "matmul_v2")
def _product(g: Builder, n: Node) -> Result:
    first, second, both = (Expr(g, _only(_with_parts(g, n, *slots))) for slots in ("X", "Y", "XY"))
    return _joined(Expr(g, _only(_plainly(g, n))) - both, first + second)


@_takes_complex("elementwise_div")
def _quotient(g: Builder, n: Node) -> Result:
    real, imaginary = _parts(g, n.input("Y"))
    square = real * real + imaginary * imaginary
    n.type, n.inputs["Y"] = "elementwise_mul", [_joined(real / square, -imaginary / square)]
    return _product(g, n)


@adapter("cast")
@_takes_complex("cast")
def _cast(g: Builder, n: Node) -> Result:
    dtype = n.get("out_dtype", "int")
    n.ignore("in_dtype")
    if dtype in PARTS:
        return _joined(*(part.cast(PARTS[dtype]) for part in _parts(g, n.input())))
    if n.peek().imaginary and dtype == VarType.BOOL:
        raise Unsupported("it turns complex numbers into truth values")
    return n.direct(g, "cast", in_dtype=int(n.peek().dtype), out_dtype=int(element_type(dtype)))


@adapter("complex")
def _complex(g: Builder, n: Node) -> Result:
    return _joined(*(Expr(g, x) for x in alike(g, [n.input(), n.input("Y")])))


@adapter("as_complex")
def _as_complex(g: Builder, n: Node) -> Result:
    x = Expr(g, n.input())
    last = x.var.rank - 1
    parts = [x.part(last, i, i + 1) for i in (0, 1)]
    return _joined(*(part.op("squeeze2", axes=[last]) if last else part for part in parts))


@adapter("as_real")
@_takes_complex("as_real")
def _as_real(g: Builder, n: Node) -> Result:
    x = n.input()
    return g.op("stack", [part.var for part in _parts(g, x)], axis=x.rank)


@adapter("real", "imag", "conj")
@_takes_complex("real", "imag", "conj", "abs", "angle", "exp")
def _function(g: Builder, n: Node) -> Result:
    real, imaginary = _parts(g, x := n.input())
    if n.type == "conj" and x.imaginary:
        return _joined(real, -imaginary)
    if n.type == "exp":
        return _joined(*(real.op("exp") * imaginary.op(wave) for wave in ("cos", "sin")))
    if n.type == "abs":
        return (real * real + imaginary * imaginary).op("sqrt").var
    if n.type == "angle":
        return angle(imaginary, real).var
    return (imaginary if n.type == "imag" else real).op("assign").var


COMPLEX_ADAPTERS["shape"] = _plainly


def _waves(n: Node, size: Expr, rows: Expr, columns: Expr, dtype: int) -> list[Expr]:
    """The real and imaginary part of the matrix of a transform of `size` points."""
    forward, scaling = n.attrs.get("forward"), n.attrs.get("normalization")
    count = size.cast(VarType.FP64)
    turns = count.counting() * (2 * math.pi) / count
    parts = [turns.op("cos"), turns.op("sin") * (-1 if forward else 1)]
    if scaling == "ortho":
        parts = [part / count.op("sqrt") for part in parts]
    elif scaling == ("forward" if forward else "backward"):
        parts = [part / count for part in parts]
    down, across = (length.cast(VarType.INT64).counting() for length in (rows, columns))
    index = (down.shaped(-1, 1) * across % size.cast(VarType.INT64)).shaped(0, 0, 1)
    return [part.cast(dtype).op("gather_nd", index) for part in parts]


def _transformed(g: Builder, n: Node, x: ImportedVar, axis: int, halved: bool) -> ImportedVar:
    """Along one axis, as a product with a matrix."""
    real, last = Expr(g, x), x.rank - 1
    size = real.length(axis)
    cosines, sines = _waves(n, size, size, size // 2 + 1 if halved else size, x.dtype)
    real = real.swapped(axis, last)
    parts = [real.op("matmul", cosines), real.op("matmul", sines)]
    if x.imaginary:
        other = Expr(g, x.imaginary).swapped(axis, last)
        parts = [parts[0] - other.op("matmul", sines), parts[1] + other.op("matmul", cosines)]
    return _joined(*(part.swapped(axis, last) for part in parts))


def _restored(g: Builder, n: Node, x: ImportedVar, axis: int) -> ImportedVar:
    """The real signal of half a spectrum. A frequency with a mirror image counts twice."""
    (real, imaginary), last = _parts(g, x), x.rank - 1
    bins, given = real.length(axis), n.get("last_dim_size", "int", 0)
    size = number(g, given) if given > 0 else (bins - 1) * 2
    doubled = bins.counting() * 2
    counts = (doubled <= size).cast(x.dtype) + ((doubled > 0) & (doubled < size)).cast(x.dtype)
    cosines, sines = (w * counts.shaped(-1, 1) for w in _waves(n, size, bins, size, x.dtype))
    real, imaginary = real.swapped(axis, last), imaginary.swapped(axis, last)
    return (real.op("matmul", cosines) - imaginary.op("matmul", sines)).swapped(axis, last).var


@adapter("fft_r2c", "fft_c2c", "fft_c2r")
@_takes_complex("fft_c2c", "fft_c2r")
def _fourier(g: Builder, n: Node) -> Result:
    x = n.input()
    *others, last = [front_axis(axis, x.rank) for axis in n.get("axes", "Sequence[int]") or [-1]]
    if n.type != "fft_c2r":
        x = _transformed(g, n, x, last, n.get("onesided", "bool", False))
    for axis in others:
        x = _transformed(g, n, x, axis, False)
    x = _restored(g, n, x, last) if n.type == "fft_c2r" else x
    n.ignore("forward", "normalization")
    return x
