"""What a traced program checks about values, because Python acted on them during the trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import FLOAT16, FLOAT32, INT64, var_type
from gpugraph.core.lines import Line
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentError
from gpugraph.graph.program import Op
from gpugraph.ops.declare import operator
from gpugraph.ops.math import binary, predicates, reductions, unary
from gpugraph.ops.tensor import shapes
from gpugraph.primitives.declare import Spec

#: Another place, or folded weights, round otherwise on the very input that was traced.
_ROUNDING = 1e-5


class ConditionError(ArgumentError):
    """A program is run on values that its trace does not hold for."""


@operator("check", "X Cond*", on_host=True, result=lambda x, *_, **__: Spec(x._shape, x._dtype))
def check(x: Tensor, conditions: Sequence[Tensor], *, lines: Sequence[str]) -> Tensor:
    """`x`, if each of the conditions is true."""
    for condition, line in zip(conditions, lines, strict=True):
        if not condition._host().all():
            raise ConditionError(
                f"Python acted on a tensor's value at {line} when the program was traced, and "
                "would act otherwise on these inputs; call or compile the layer itself, or write "
                "that step in operators"
            )
    return with_lod(P.identity(x), lod_of(x))


def checked(source: str, target: str, conditions: Mapping[str, Line]) -> Op:
    """The operator that passes a variable on under another name, if the conditions hold."""
    if not conditions:
        return Op("assign", {"X": [source]}, {"Out": [target]})
    lines = [str(line) for line in conditions.values()]
    return Op("check", {"X": [source], "Cond": [*conditions]}, {"Out": [target]}, {"lines": lines})


def _comparable(x: Tensor) -> Tensor:
    """`x` in a type that every format compares."""
    dtype = FLOAT32 if x._dtype == FLOAT16 else x._dtype if x._dtype.kind == "f" else INT64
    return unary.cast(x, in_dtype=x.dtype, out_dtype=var_type(dtype))


def has_truth(x: Tensor, answer: bool) -> Tensor:
    """Whether `bool(x)` is `answer`."""
    if x._dtype != BOOL:
        x = _comparable(x)
        x = binary.greater_than(x, wrap(x._place._upload(np.zeros(1, x._dtype)), x._place))
    return x if answer else unary.logical_not(x)


def is_unchanged(x: Tensor) -> Tensor:
    """Whether `x` has the values that it has now."""
    x = shapes.reshape2(_comparable(x), shape=[-1])
    now = wrap(x._data, x._place)
    if x._dtype.kind != "f":
        return reductions.reduce_all(binary.equal(x, now), reduce_all=True)
    values = np.abs(x._host())
    noise = _ROUNDING * float(np.median(values[np.isfinite(values)].tolist() or 0))
    return predicates.allclose(x, now, rtol=_ROUNDING, atol=noise, equal_nan=True)
