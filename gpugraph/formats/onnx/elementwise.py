"""The elementwise functions of `backends/cpu/functions.py`, in ONNX's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpugraph.backends.formula import BOOL, RESULT_DTYPES
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT64, INT32
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.paddle.exporters.builder import Inexpressible

_RENAMED = {
    **{name: name.title() for name in ("abs", "sign", "exp", "log", "sqrt", "sin", "cos", "asin")},
    **{name: name.title() for name in ("acos", "atan", "tanh", "erf", "floor", "ceil")},
    **{name: name.title() for name in ("add", "equal", "less", "greater", "where")},
    **{f"logical_{name}": name.title() for name in ("and", "or", "xor", "not")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}
_ON_LENGTHS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": lambda x, y, z: x * y + z,
}


def _number(x: OnnxValue) -> float | None:
    return float(x.array) if x.array is not None and not x.rank else None


def _remainder(g: Graph, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    if x.dtype.kind != "f":
        return g("Mod", x, y)
    rest = g("Mod", x, y, fmod=1)
    return g("Where", g("Less", g("Mul", rest, g("Sign", y)), 0), g("Add", rest, y), rest)


def _power(g: Graph, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    if x.dtype.kind == "f":
        return g("Pow", x, y)
    whole = g("Round", g("Pow", g.cast(x, FLOAT64), g.cast(g("Abs", y), FLOAT64)))
    kept = g("Or", g("GreaterOrEqual", y, 0), g("Equal", g("Abs", x), 1))
    return g("Where", kept, g.cast(whole, x.dtype), 0)


def _round(g: Graph, x: OnnxValue) -> OnnxValue:
    """ONNX rounds halves to even numbers, and Paddle away from zero."""
    even = g("Round", x)
    half = g("Equal", g("Abs", g("Sub", x, even)), 0.5)
    return g("Where", half, g("Add", x, g("Mul", g("Sign", x), 0.5)), even)


def _log1p(g: Graph, x: OnnxValue) -> OnnxValue:
    """Near zero, what the sum lost to rounding is put back."""
    total = g("Add", x, 1)
    lost = g("Div", g("Sub", x, g("Sub", total, 1)), total)
    return g("Add", g("Log", total), g("Where", g("Less", g("Abs", x), 1), lost, 0))


def _clip(g: Graph, x: OnnxValue, low: OnnxValue, high: OnnxValue) -> OnnxValue:
    if low.rank or high.rank or x.dtype.kind != "f":
        return g("Min", g("Max", x, low), high)
    return g("Clip", x, low, high)


def _leaky_relu(g: Graph, x: OnnxValue, slope: OnnxValue) -> OnnxValue:
    if _number(slope) is None or x.dtype == FLOAT64:
        return g("Where", g("Greater", x, 0), x, g("Mul", x, slope))
    return g("LeakyRelu", x, alpha=_number(slope))


def _sigmoid(g: Graph, x: OnnxValue) -> OnnxValue:
    """Runtimes approximate their own, down to zero."""
    return g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1)) if g.magnified else g("Sigmoid", x)


def _swish(g: Graph, x: OnnxValue, beta: OnnxValue) -> OnnxValue:
    return g("Mul", x, g("Sigmoid", x if _number(beta) == 1 else g("Mul", x, beta)))


def _hard_swish(
    g: Graph, x: OnnxValue, threshold: OnnxValue, scale: OnnxValue, offset: OnnxValue
) -> OnnxValue:
    if [*map(_number, (threshold, scale, offset))] == [6, 6, 3] and x.dtype != FLOAT64:
        return g("HardSwish", x)
    return g("Div", g("Mul", x, g("Clip", g("Add", x, offset), 0, threshold)), scale)


_COMPOSED: dict[str, Callable[..., OnnxValue]] = {
    "remainder": _remainder,
    "power": _power,
    "round": _round,
    "log1p": _log1p,
    "clip": _clip,
    "leaky_relu": _leaky_relu,
    "sigmoid": _sigmoid,
    "swish": _swish,
    "hard_swish": _hard_swish,
    "relu": lambda g, x: g("Relu", x) if x.dtype.kind == "f" else g("Max", x, 0),
    "rsqrt": lambda g, x: g("Reciprocal", g("Sqrt", x)),
    "multiply_add": lambda g, x, y, z: g("Add", g("Mul", x, y), z),
    "not_equal": lambda g, x, y: g("Not", g("Equal", x, y)),
}


def computable(dtype: DType) -> DType:
    """Runtimes have few kernels for booleans and narrow integers."""
    return INT32 if dtype.kind != "f" and dtype.itemsize < 4 else dtype


def apply(g: Graph, function: str, *operands: Any) -> OnnxValue:
    """`function` of tensors and numbers."""
    conditions = operands[: function == "where"]
    numbers = operands[len(conditions) :]
    dtype = next(x.dtype for x in numbers if isinstance(x, OnnxValue))
    result = RESULT_DTYPES.get(function, dtype)
    if function.startswith("to_"):
        return g.cast(operands[0], result)
    working = BOOL if function.startswith("logical_") else computable(dtype)
    values = [g.cast(g.operand(x, dtype), working) for x in numbers]
    if function in _RENAMED:
        out = g(_RENAMED[function], *conditions, *values)
    elif function in _COMPOSED:
        out = _COMPOSED[function](g, *values)
    else:
        raise Inexpressible(f"ONNX has no counterpart of {function}")
    if function in _ON_LENGTHS and all(x.items is not None and x.rank < 2 for x in values):
        columns = np.broadcast_arrays(*(np.array(x.items, object) for x in values))
        out.items = list(map(_ON_LENGTHS[function], *columns))
    return g.cast(out, result)
