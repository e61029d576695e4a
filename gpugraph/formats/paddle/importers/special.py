"""Adapters for Paddle 2's rarer elementwise functions: inverse, special and bitwise ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Unsupported
from gpugraph.formats.paddle.importers.expressions import Expr
from gpugraph.formats.paddle.importers.node import Node, Result, adapter
from gpugraph.formats.paddle.importers.selection import alike

#: The Bernoulli numbers B2, B4 and so on, for Stirling's series.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730
#: From here on those terms give the precision of float64.
_STIRLING_FROM = 12
#: From M. Giles, "Approximating the erfinv function", highest power first.
_ERFINV_MIDDLE = [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087]
_ERFINV_MIDDLE += [-0.00125372503, -0.00417768164, 0.246640727, 1.50140941]
_ERFINV_TAIL = [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773]
_ERFINV_TAIL += [-0.0076224613, 0.00943887047, 1.00167406, 2.83297682]


def _function(type: str, wide: bool = False) -> Callable[[Callable[[Expr], Expr]], None]:
    """Register a function of one float tensor. A `wide` one is computed in float64."""

    def register(formula: Callable[[Expr], Expr]) -> None:
        @adapter(type)
        def adapt(g: Builder, n: Node) -> Result:
            x = Expr(g, n.input()).floats()
            return formula(x.cast(VarType.FP64) if wide else x).cast(x.var.dtype).var

    return register


def _pair(g: Builder, n: Node, first: str = "X", second: str = "Y") -> list[Expr]:
    return [Expr(g, x) for x in alike(g, [n.input(first), n.input(second)])]


def _has_minus(x: Expr) -> Expr:
    """True for -0 too."""
    return (x < 0) | (1 / x < 0)


def _signed(size: Expr, like: Expr) -> Expr:
    return size.unless(_has_minus(like), -size)


def angle(y: Expr, x: Expr) -> Expr:
    """`atan2`, of two tensors of one shape."""
    rise, run = abs(y), abs(x)
    # The ratio of two zeros, or of two infinities, is NaN.
    slope = (rise / run).unless(rise.equals(run), rise.at_most(1).op("ceil"))
    acute = slope.op("atan")
    return _signed(acute.unless(_has_minus(x), math.pi - acute), y)


@adapter("atan2")
def _atan2(g: Builder, n: Node) -> Result:
    y, x = (v if v.var.is_float else v.cast(VarType.FP64) for v in _pair(g, n, "X1", "X2"))
    return angle(y, x).var


@adapter("copysign")
def _copysign(g: Builder, n: Node) -> Result:
    x, y = _pair(g, n)
    return _signed(abs(x), y.floats()).var


@_function("angle")
def _angle_of_real(x: Expr) -> Expr:
    return x.filled(0).unless(x < 0, math.pi).unless(x.is_nan(), x)


@_function("acosh")
def _acosh(x: Expr) -> Expr:
    over = x - 1
    return (over + over.op("sqrt") * (x + 1).op("sqrt")).op("log1p")


@_function("asinh")
def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = (size + size * size / (1 + (size * size + 1).op("sqrt"))).op("log1p")
    far = 200 if x.var.dtype == VarType.FP16 else 1e8  # before the square overflows
    return _signed(near.unless(size > far, size.op("log") + math.log(2)), x)


@_function("atanh")
def _atanh(x: Expr) -> Expr:
    return (x.op("log1p") - (-x).op("log1p")) * 0.5


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.filled(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@_function("erfinv")
def _erfinv(given: Expr) -> Expr:
    """Giles's approximation, which Newton's method refines for float64."""
    is_wide = given.var.dtype == VarType.FP64
    x = given if is_wide else given.cast(VarType.FP32)
    gap = -((1 - x) * (1 + x)).op("log")
    tail = _polynomial(gap.op("sqrt") - 3, _ERFINV_TAIL)
    y = _polynomial(gap - 2.5, _ERFINV_MIDDLE).unless(gap >= 5, tail) * x
    if is_wide:
        # Beyond the reach of float32, the start comes from erf's asymptote.
        far = (gap - (gap * (math.pi / 4)).op("log") * 0.5).op("sqrt")
        y = y.unless(gap > 16, far * x.op("sign"))
        for _ in range(4):
            y = y - (y.op("erf") - x) * (y * y).op("exp") * (math.sqrt(math.pi) / 2)
    return y.unless(abs(x).equals(1), x * math.inf)


def _series(z: Expr, coefficients: list[float]) -> Expr:
    """The sum of each coefficient over z^2, z^4 and so on."""
    return _polynomial(1 / (z * z), [*reversed(coefficients), 0])


def _turn(x: Expr) -> Expr:
    """π times the distance to the nearest whole number, so that a pole is exact."""
    return (x - x.op("round")) * math.pi


@_function("lgamma", wide=True)
def _lgamma(x: Expr) -> Expr:
    """Stirling's series, after a shift upward. What is not positive is reflected."""
    start = x.unless(x <= 0, 1 - x)
    z, shift = start + _STIRLING_FROM, start.op("log")
    for k in range(1, _STIRLING_FROM):
        shift = shift + (start + k).op("log")
    tail = _series(z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) * z
    out = (z - 0.5) * z.op("log") - z + math.log(2 * math.pi) / 2 + tail - shift
    out = out.unless(x <= 0, (math.pi / abs(_turn(x).op("sin"))).op("log") - out)
    return out.unless(abs(x) >= math.inf, math.inf)


@_function("digamma", wide=True)
def _digamma(x: Expr) -> Expr:
    start = x.unless(x <= 0, 1 - x)
    z = start + _STIRLING_FROM
    out = z.op("log") - 0.5 / z - _series(z, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    for k in range(_STIRLING_FROM):
        out = out - 1 / (start + k)
    turn = _turn(x)
    out = out.unless(x <= 0, out - math.pi * turn.op("cos") / turn.op("sin"))
    return out.unless((x <= 0) & turn.equals(0), math.nan)


@adapter("elementwise_fmax", "elementwise_fmin")
def _extreme_of_numbers(g: Builder, n: Node) -> Result:
    n.ignore("axis")
    x, y = _pair(g, n)
    out = x.at_least(y) if n.type.endswith("max") else x.at_most(y)
    return (out.unless(x.is_nan(), y).unless(y.is_nan(), x) if x.var.is_float else out).var


@adapter("elementwise_heaviside")
def _heaviside(g: Builder, n: Node) -> Result:
    n.ignore("axis")
    x, y = _pair(g, n)
    return (x > 0).cast(x.var.dtype).unless(x.equals(0), y).var


@adapter("isclose")
def _isclose(g: Builder, n: Node) -> Result:
    x, y = (v.cast(VarType.FP64) for v in _pair(g, n, "Input", "Other"))
    relative, absolute = (n.tolerance(name) for name in ("rtol", "atol"))
    out = x.equals(y) | (abs(x - y) <= abs(y) * relative + absolute)
    return (out | (x.is_nan() & y.is_nan()) if n.get("equal_nan", "bool", False) else out).var


@adapter("equal_all")
def _equal_all(g: Builder, n: Node) -> Result:
    """Tensors of different shapes are unequal, so only as much as both have is compared."""
    x, y = Expr(g, n.input()), Expr(g, n.input("Y"))
    if x.var.rank != y.var.rank:
        return g.number(0, VarType.BOOL)
    kind = VarType.INT32 if x.var.dtype == VarType.BOOL else x.var.dtype
    a, b = (v.cast(kind).shaped(-1) for v in (x, y))
    shared = a.length(0).at_most(b.length(0)).counting()
    same = [x.op("shape").equals(y.op("shape")), a.taken(shared, 0).op("equal", b.taken(shared, 0))]
    return g.op("reduce_all", g.joined([v.var for v in same]), reduce_all=True)


# Integers as bits


def _powers_of_two(g: Builder, count: int) -> Expr:
    values = [2**k for k in range(count)]
    return Expr(g, g.op("assign_value", shape=[count], dtype=3, int64_values=values))


def _floor_divided(x: Expr, divisor: Expr) -> Expr:
    """For a positive divisor."""
    negative = (x < 0).cast(x.var.dtype)
    return (x + negative) // divisor - negative


def _both(x: Expr, y: Expr, width: int) -> Expr:
    """The bitwise and of int64 tensors whose values fit `width` bits beside the sign."""
    powers, rank = _powers_of_two(x.g, width), max(x.var.rank, y.var.rank)
    first, second = (
        abs(_floor_divided(v.op("unsqueeze2", axes=[v.var.rank]), powers) % 2) for v in (x, y)
    )
    half_sign = ((x < 0) & (y < 0)).cast(VarType.INT64) * (1 << width - 1)
    return (first * second * powers).op("reduce_sum", dim=[rank]) - half_sign - half_sign


def _width(x: ImportedVar) -> int:
    return {VarType.INT64: 63, VarType.INT32: 31}.get(x.dtype, 15)


@adapter("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
def _bitwise(g: Builder, n: Node) -> Result:
    if (given := n.peek()).dtype == VarType.BOOL:
        return n.direct(g, n.type.replace("bitwise", "logical"))
    x = Expr(g, n.input()).cast(VarType.INT64)
    if n.type == "bitwise_not":
        return (-1 - x).cast(given.dtype).var
    y = Expr(g, n.input("Y")).cast(VarType.INT64)
    out = both = _both(x, y, _width(given))
    if n.type != "bitwise_and":
        out = (x - both) + (y if n.type == "bitwise_or" else y - both)
    return out.cast(given.dtype).var


@adapter("bitwise_left_shift", "bitwise_right_shift")
def _shift(g: Builder, n: Node) -> Result:
    """A shift by less than 0 or more than 62 is an error when it runs."""
    if not n.get("is_arithmetic", "bool", True):
        raise Unsupported("only arithmetic shifts are supported, not is_arithmetic=False")
    given, by = n.input(), Expr(g, n.input("Y")).cast(VarType.INT64)
    x = Expr(g, given).cast(VarType.INT64)
    factor = _powers_of_two(g, 63).op("gather_nd", by.op("unsqueeze2", axes=[by.var.rank]))
    return (x * factor if "left" in n.type else _floor_divided(x, factor)).cast(given.dtype).var
