"""Python's arithmetic on the variables of a Builder, for adapters that are long formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar


def _binary(type: str, swapped: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    def method(x: Expr, y: Expr | float) -> Expr:
        other = y.var if isinstance(y, Expr) else x.g.number(y, x.var.dtype)
        return Expr(x.g, x.g.op(type, *((other, x.var) if swapped else (x.var, other))))

    return method


@dataclass(frozen=True, eq=False)
class Expr:
    """A number takes the type of the other operand. `//` and `%` round toward zero."""

    g: Builder
    var: ImportedVar

    __add__ = __radd__ = _binary("elementwise_add")
    __mul__ = __rmul__ = _binary("elementwise_mul")
    __sub__, __rsub__ = _binary("elementwise_sub"), _binary("elementwise_sub", True)
    __truediv__, __rtruediv__ = _binary("elementwise_div"), _binary("elementwise_div", True)
    __floordiv__, __mod__ = _binary("elementwise_floordiv"), _binary("elementwise_mod")
    __lt__, __le__ = _binary("less_than"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater_than"), _binary("greater_equal")
    __and__, __or__ = _binary("logical_and"), _binary("logical_or")
    at_least, at_most = _binary("elementwise_max"), _binary("elementwise_min")

    def op(self, type: str, /, *others: Expr, **attrs: Any) -> Expr:
        return Expr(self.g, self.g.op(type, self.var, *(x.var for x in others), **attrs))

    def __neg__(self) -> Expr:
        return self * -1

    def __invert__(self) -> Expr:
        return self.op("logical_not")

    def __abs__(self) -> Expr:
        return self.op("abs") if self.var.is_float else self.at_least(-self)

    def equals(self, other: Expr | float) -> Expr:
        """Exactly, where the operator `equal` has a tolerance."""
        return (self <= other) & (self >= other)

    def is_nan(self) -> Expr:
        return ~(self <= math.inf)

    def cast(self, dtype: int) -> Expr:
        return Expr(self.g, self.g.cast(self.var, dtype))

    def floats(self) -> Expr:
        """Paddle 2 takes a function of integers in float32."""
        return self if self.var.is_float else self.cast(VarType.FP32)

    def filled(self, value: float) -> Expr:
        return self.op("fill_any_like", value=value)

    def unless(self, condition: Expr, other: Expr | float) -> Expr:
        """`other` where `condition` holds. The tensors have one shape."""
        return condition.op("where", other if isinstance(other, Expr) else self.filled(other), self)

    def shaped(self, *lengths: int | Expr) -> Expr:
        """As in `reshape2`, 0 keeps a length and -1 takes what is left."""
        if all(isinstance(n, int) for n in lengths):
            return self.op("reshape2", shape=list(lengths))
        sizes = self.g.sizes([n.var if isinstance(n, Expr) else n for n in lengths])
        return self.op("reshape2", shape=sizes)

    def length(self, axis: int) -> Expr:
        return Expr(self.g, self.g.length(self.var, axis % self.var.rank))

    def counting(self) -> Expr:
        return Expr(self.g, self.g.counting(self.var))

    def part(self, axis: int, start: int, end: int) -> Expr:
        return Expr(self.g, self.g.part(self.var, axis, start, end))

    def taken(self, index: Expr, axis: int) -> Expr:
        return self.op("index_select", index, dim=axis)

    def swapped(self, first: int, second: int) -> Expr:
        return Expr(self.g, self.g.swapped(self.var, first, second))


def number(g: Builder, value: float, dtype: int = VarType.INT32) -> Expr:
    return Expr(g, g.number(value, dtype))


def zeros(g: Builder, dtype: int, *lengths: int | Expr) -> Expr:
    sizes = g.sizes([n.var if isinstance(n, Expr) else n for n in lengths])
    return Expr(g, g.op("fill_constant", shape=sizes, dtype=int(dtype)))
