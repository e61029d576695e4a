"""Translates formulas for the native interpreter, which computes in float32."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpugraph.backends.base import Array
from gpugraph.backends.cpu._native import FUNCTIONS, MAX_OPERANDS, Program
from gpugraph.backends.formula import BOOL, RESULT_DTYPES, Formula, Scalar
from gpugraph.backends.updates import Update

FLOAT32 = np.dtype(np.float32)

_KINDS = {FLOAT32: "f", BOOL: "b"}
#: Functions that mean the same on booleans as on the floats 0 and 1.
_ON_BOOLEANS = {"logical_and", "logical_or", "logical_xor", "logical_not", "to_float32", "to_bool"}


def program_for(formula: Formula, operands: Sequence[Array | Scalar]) -> Program | None:
    kinds = [_KINDS.get(x.dtype, "?") if isinstance(x, np.ndarray) else "s" for x in operands]
    return _translate(formula, "".join(kinds))


def programs_for(formula: Formula) -> list[Program]:
    """A formula's programs for the usual mixes of operands, the likeliest first."""
    kinds = "fsb" if formula.arity <= 3 else "fs" if formula.arity <= 5 else "f"
    mixes = map("".join, itertools.product(kinds, repeat=formula.arity))
    return [program for kinds in mixes if (program := _translate(formula, kinds)) is not None]


@lru_cache(maxsize=256)
def update_program(update: Update, types: tuple[type, ...]) -> Program | None:
    """For jobs whose operands have these types. It declines arrays that are not float32."""
    kinds = "".join("f" if issubclass(kind, np.ndarray) else "s" for kind in types)
    return _translate(update.formula, kinds + "s" * len(update.literals))


@lru_cache(maxsize=4096)
def _translate(formula: Formula, kinds: str) -> Program | None:
    if "?" in kinds or len(kinds) > MAX_OPERANDS:
        return None
    values = list(kinds)
    for function, args in formula.steps:
        numbers = {values[a] for a in (args[1:] if function == "where" else args)}
        on_floats = numbers - {"s"} == {"f"}
        on_booleans = numbers == {"b"} and function in _ON_BOOLEANS
        if function not in FUNCTIONS or not (on_floats or on_booleans):
            return None
        values.append(_KINDS[RESULT_DTYPES.get(function, FLOAT32)])
    return Program(formula.steps, kinds, values[-1] == "b")
