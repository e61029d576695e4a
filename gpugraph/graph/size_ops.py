"""Writes expressions over lengths as operators, which compute them whenever a program runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.graph.program import Op, Var
from gpugraph.graph.sizes import Apply, Assumption, Dim, Expression
from gpugraph.ops.declare import OPERATORS

_WIDE = VarType.INT64
_LARGEST = 2**31 - 1
_ARITHMETIC = {name: f"elementwise_{name}" for name in ("add", "sub", "mul", "floordiv", "mod")}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}


def _is_signed(expression: Expression) -> bool:
    if isinstance(expression, Apply):
        return expression.function == "sub" or any(map(_is_signed, expression[1:]))
    return isinstance(expression, int) and expression < 0


class SizeOps:
    """Collects the operators in `ops`, and adds their results to `variables`."""

    def __init__(self, variables: dict[str, Var]) -> None:
        self.ops: list[Op] = []
        self._variables = variables
        self._made: dict[tuple[Any, ...], str] = {}

    def _declare(self, var: Var) -> str:
        name = f"{var.name}.{len(self._variables)}"
        while name in self._variables:
            name += "_"
        self._variables[name] = replace(var, name=name)
        return name

    def twin(self, name: str) -> str:
        return self._declare(self._variables[name])

    def _emit(
        self, type: str, dtype: VarType, /, *inputs: str, length: int = 1, **attrs: Any
    ) -> str:
        key = type, inputs, repr(attrs)
        if key not in self._made:
            out = self._made[key] = self._declare(Var("size", (length,), dtype))
            slots = zip(OPERATORS[type].inputs, inputs, strict=False)
            self.ops.append(Op(type, {s.name: [x] for s, x in slots}, {"Out": [out]}, attrs))
        return self._made[key]

    def _apply(self, function: str, left: str, right: str) -> str:
        return self._emit(_ARITHMETIC[function], _WIDE, left, right)

    def value(self, expression: Expression) -> str:
        """A variable of one int64."""
        if isinstance(expression, Dim):
            name, axis = expression
            rank = len(self._variables[name].shape)
            shape = self._emit("shape", VarType.INT32, name, length=rank)
            types: dict[str, Any] = {
                "in_dtype": int(VarType.INT32),
                "out_dtype": int(_WIDE),
            }
            wide = self._emit("cast", _WIDE, shape, length=rank, **types)
            return self._emit("slice", _WIDE, wide, axes=[0], starts=[axis], ends=[axis + 1])
        if not isinstance(expression, Apply):
            dtype = _WIDE
            attrs: dict[str, Any] = {"shape": [1], "dtype": int(dtype), "value": int(expression)}
            return self._emit("fill_constant", dtype, **attrs)
        function, a, b = expression.function, *map(self.value, expression[1:])
        if function not in ("floordiv", "mod") or not _is_signed(expression):
            return self._apply(function, a, b)
        # Python rounds a quotient down, and Paddle toward zero.
        rest = self._apply("mod", self._apply("add", self._apply("mod", a, b), b), b)
        return rest if function == "mod" else self._apply(function, self._apply("sub", a, rest), b)

    def number(self, expression: Expression, dtype: VarType = VarType.INT32) -> str:
        """A variable of one element."""
        types: dict[str, Any] = {"in_dtype": int(_WIDE), "out_dtype": int(dtype)}
        if isinstance(expression, int):  # a slice may run to the largest int64
            expression = max(-_LARGEST, min(expression, _LARGEST))
        return self._emit("cast", dtype, self.value(expression), **types)

    def vector(self, expressions: Sequence[Expression]) -> str:
        out = self._declare(Var("size", (len(expressions),), VarType.INT32))
        parts = [self.number(expression) for expression in expressions]
        self.ops.append(Op("concat", {"X": parts}, {"Out": [out]}))
        return out

    def holds(self, assumption: Assumption) -> str:
        """A variable of one bool."""
        test, answer = assumption.expression, assumption.value
        if not (isinstance(test, Apply) and test.function in _COMPARISONS):
            test, answer = Apply("eq", test, answer), True
        found = self._emit(_COMPARISONS[test.function], VarType.BOOL, *map(self.value, test[1:]))
        return found if answer else self._emit("logical_not", VarType.BOOL, found)
