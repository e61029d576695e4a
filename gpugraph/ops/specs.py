"""For the `result` rules of operators. A rule may meet inputs of any rank, from a damaged file."""

from __future__ import annotations

from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.declare import Spec


def spec(dtype: DType, *lengths: Any) -> Spec:
    """A length may be free, or None where it depends on values."""
    return Spec(lengths, dtype)


def like_input(x: Tensor, /, *_: Any, **__: Any) -> Spec:
    """The rule of an operator whose result has the shape and type of its first input."""
    return Spec(x._shape, x._dtype)


def any_rows(x: Tensor, /, *_: Any, **__: Any) -> Spec:
    """The same, but for the number of rows."""
    return spec(x._dtype, None, *x._shape[1:])
