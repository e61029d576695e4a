"""What each elementwise function means, in NumPy: the reference for every other backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.formula import DTYPES
from gpugraph.errors import ArgumentError

Values = NDArray[Any]

#: With more elements than this, a few more calls of NumPy are worth a faster loop.
_MANY = 512


def _divisor(x: Values, y: Values) -> Values:
    if y.dtype.kind != "f" and x.size and not y.all():
        raise ArgumentError("cannot divide integers by zero, but the divisor holds 0")
    return y


def _divide(x: Values, y: Values) -> Any:
    """Integers round toward zero, as in C."""
    if x.dtype.kind == "f":
        return x / y
    _divisor(x, y)
    return (x - np.fmod(x, y)) // y


def _remainder(x: Values, y: Values) -> Any:
    if x.dtype == np.float32 and x.size > _MANY and y.size:
        # float64 holds these quotients' products exactly, and takes a fraction of `fmod`'s time.
        times = np.floor(np.divide(x, y, dtype=np.float64))
        if max(times.max(), -times.min()) < 2**28 and np.isfinite(y).all():
            times *= y
            return np.copysign(np.subtract(x, times, out=times).astype(np.float32), y)
    return np.remainder(x, _divisor(x, y))


def _power(x: Values, y: Values) -> Any:
    """Integers wrap as their products do, and a negative exponent gives a truncated fraction."""
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.power(x, np.where(y < 0, y & 1, y)) * ((y >= 0) | (abs(x) == 1))


def _round(x: Values) -> Any:
    """Halves round away from zero."""
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sigmoid(x: Values) -> Any:
    return 1 / (1 + np.exp(-x))


def _hard_swish(x: Values, threshold: Values, scale: Values, offset: Values) -> Any:
    return x * np.minimum(np.maximum(x + offset, 0), threshold) / scale


def _cast_to(dtype: np.dtype[Any]) -> Callable[[Values], Any]:
    return lambda x: x.astype(dtype)


_erf = np.frompyfunc(math.erf, 1, 1)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    # Any number type
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negative": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "multiply_add": lambda x, y, z: x * y + z,
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    # Floats
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": lambda x: np.asarray(_erf(x), x.dtype),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": _round,
    "sigmoid": _sigmoid,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "swish": lambda x, beta: x * _sigmoid(x * beta),
    "hard_swish": _hard_swish,
    # Booleans
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "logical_not": np.logical_not,
    # Any type
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "where": np.where,
    **{f"to_{dtype.name}": _cast_to(dtype) for dtype in DTYPES},
}

#: What an epilogue may apply.
EPILOGUE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "gelu": lambda x: x * ((np.asarray(_erf(x * math.sqrt(0.5)), x.dtype) + 1) / 2),
    "approximate_gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
