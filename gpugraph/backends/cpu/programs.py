"""Translates formulas for the native interpreter, whose floats and integers have 32 or 64 bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cpu._native import (
    FLOAT64_FUNCTIONS,
    FUNCTIONS,
    INTEGER_FUNCTIONS,
    MAX_OPERANDS,
    Program,
    Type,
)
from gpugraph.backends.formula import BOOL, RESULT_DTYPES, Formula, Scalar
from gpugraph.backends.layout import DType
from gpugraph.backends.updates import Update

FLOAT32 = np.dtype(np.float32)

#: An operand's kind is one of these, "s" for a scalar, or "?" for any other array.
_KINDS: dict[DType, str] = {
    FLOAT32: "f",
    np.dtype(np.int32): "i",
    np.dtype(np.int64): "l",
    np.dtype(np.float64): "d",
    BOOL: "b",
}
_TYPES = {"f": Type.FLOAT32, "i": Type.INT32, "l": Type.INT64, "d": Type.FLOAT64, "b": Type.BOOL}
_CASTS = {f"to_{dtype.name}" for dtype in _KINDS}
#: By the kind that they compute in. Booleans are the floats 0 and 1.
_FUNCTIONS = {
    "f": {*FUNCTIONS, *_CASTS},
    "i": set(INTEGER_FUNCTIONS),
    "l": set(INTEGER_FUNCTIONS),
    "d": set(FLOAT64_FUNCTIONS),
    "b": {"logical_and", "logical_or", "logical_xor", "logical_not", *_CASTS},
}


def program_for(formula: Formula, operands: Sequence[Array | Scalar]) -> Program | None:
    kinds = [_KINDS.get(x.dtype, "?") if isinstance(x, np.ndarray) else "s" for x in operands]
    return translate(formula, "".join(kinds))


@lru_cache(maxsize=256)
def update_program(update: Update, types: tuple[type, ...]) -> Program | None:
    """For jobs whose operands have these types. It declines arrays that are not float32."""
    kinds = "".join("f" if issubclass(kind, np.ndarray) else "s" for kind in types)
    return translate(update.formula, kinds + "s" * len(update.literals))


@lru_cache(maxsize=4096)
def translate(formula: Formula, kinds: str) -> Program | None:
    """None if the interpreter lacks a step for operands of these kinds."""
    functions = {step.function for step in formula.steps}
    if "d" in kinds and "exp" in functions and "erf" not in functions:
        return None  # NumPy has float64's exp in vectors, though its erf only through Python
    values, workings = list(kinds), []
    for function, args in formula.steps:
        numbers = {values[a] for a in args[function == "where" :]} - {"s"}
        if len(numbers) != 1 or function not in _FUNCTIONS.get(working := numbers.pop(), ()):
            return None
        if function == "where" and values[args[0]] not in "fb":
            return None
        if working == "b" and any(values[a] == "s" for a in args):
            return None  # a tiny number is true, but not as a float32
        values.append(_KINDS[RESULT_DTYPES[function]] if function in RESULT_DTYPES else working)
        workings.append("f" if working == "b" else working)

    # A scalar is a float32 in its own place, and comes again for each other type that reads it.
    sources = [(i, "f" if kind == "s" else kind) for i, kind in enumerate(kinds)]
    for (_, args), working in zip(formula.steps, workings, strict=True):
        sources += [(a, working) for a in args if values[a] == "s" and (a, working) not in sources]
    if "?" in kinds or len(sources) > MAX_OPERANDS:
        return None

    def number(value: int, working: str) -> int:
        if value >= len(kinds):
            return value + len(sources) - len(kinds)
        return sources.index((value, working)) if kinds[value] == "s" else value

    steps = [
        (function, _TYPES[working], [number(a, working) for a in args])
        for (function, args), working in zip(formula.steps, workings, strict=True)
    ]
    described = [(i, _TYPES[kind], kinds[i] == "s") for i, kind in sources]
    return Program(steps, described, _TYPES[values[-1]])
