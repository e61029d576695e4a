"""Elementwise functions, and chains of them that a backend runs as one kernel.

A step computes in the dtype of its array arguments, which all agree (the condition of `where`
aside). Python scalars are converted to that dtype, or for bfloat16 to float32. NaN propagates
through every function that returns a float, `maximum`, `relu` and `clip` included.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpugraph.backends.layout import DType
from gpugraph.backends.precision import BFLOAT16

Scalar = bool | int | float

BOOL = np.dtype(bool)
DTYPES = tuple(
    np.dtype(name)
    for name in (
        "bool",
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
)

#: Functions whose result has a dtype of its own.
RESULT_DTYPES: dict[str, DType] = {
    **dict.fromkeys(("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"), BOOL),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor", "logical_not"), BOOL),
    **{f"to_{dtype.name}": dtype for dtype in DTYPES},
    "to_bfloat16": BFLOAT16,
}

#: Functions of one array and scalars that a convolution or matmul can apply before it stores.
ACTIVATIONS = frozenset({"relu", "clip", "leaky_relu", "hard_swish", "swish", "sigmoid", "tanh"})


class Step(NamedTuple):
    """One function call. Values are numbered: the operands first, then each step's result."""

    function: str
    args: tuple[int, ...]


class Formula(NamedTuple):
    """A chain of elementwise functions over broadcast operands. The last step is the result."""

    arity: int
    steps: tuple[Step, ...]

    @staticmethod
    def single(function: str, arity: int) -> Formula:
        return Formula(arity, (Step(function, tuple(range(arity))),))

    @property
    def is_single(self) -> bool:
        """Whether it is one function of its operands in order, which `x * x` is not."""
        return len(self.steps) == 1 and self.steps[0].args == tuple(range(self.arity))

    def dtypes(self, operands: Sequence[DType | None]) -> list[tuple[DType, DType]]:
        """Each step's working and result dtype, given the operands' (None for a scalar)."""
        values = list(operands)
        steps = []
        for function, args in self.steps:
            numbers = args[1:] if function == "where" else args
            working = next(d for a in numbers if (d := values[a]) is not None)
            result = RESULT_DTYPES.get(function, working)
            values.append(result)
            steps.append((working, result))
        return steps
