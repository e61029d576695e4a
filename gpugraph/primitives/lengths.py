"""What formulas use in place of Python's and NumPy's own, where a length may be free.

A free length takes part in arithmetic and comparisons, and may be an elementwise operand. It is no
number, so `range`, `int`, `float`, `hash` and NumPy refuse it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.layout import DType, FreeLength, Shape
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap

__all__ = ["Span", "count_of", "greatest", "is_free", "least", "may_equal", "numbers", "span"]
__all__ += ["blank", "may_fit", "never_negative", "opaque", "table", "whole"]


class Span(NamedTuple):
    """A `range` that has a free start, count or step."""

    start: Any
    length: Any
    step: Any


def is_free(*lengths: Any) -> bool:
    return any(isinstance(n, FreeLength) for n in lengths)


def span(start: Any, length: Any, step: Any = 1) -> Any:
    """`length` positions of an axis."""
    try:
        return range(start, start + length * step, step)
    except TypeError:
        return Span(start, length, step)


def whole(length: Any) -> Any:
    """Every position of an axis."""
    return Span(0, length, 1) if isinstance(length, FreeLength) else range(length)


def count_of(positions: Any) -> Any:
    return positions.length if type(positions) is Span else len(positions)


def least(a: Any, b: Any) -> Any:
    """`min`, which does not take a free length to be large."""
    free, other = (a, b) if isinstance(a, FreeLength) else (b, a)
    return free.least(other) if isinstance(free, FreeLength) else min(a, b)


def greatest(a: Any, b: Any) -> Any:
    return -least(-a, -b)


def never_negative(n: Any) -> bool:
    """Whether `n >= 0` at every size. Unlike a comparison, it assumes nothing."""
    return not isinstance(low := least(n, 0), FreeLength) and bool(low == 0)


def opaque(*numbers: Any) -> Any:
    """A new free length, for one that follows from some free `numbers` in no way that is stated."""
    return greatest(next(filter(is_free, numbers)) / 1, 0)


def may_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """For a check that two shapes are equal: free lengths are taken to pass it if they can."""
    return len(a) == len(b) and all(
        difference.may_be_zero() if is_free(difference := m - n) else not difference
        for m, n in zip(a, b, strict=True)
    )


def may_fit(a: Any, b: Any) -> bool:
    """For a check that `a <= b`: free lengths are taken to pass it if they can."""
    spare = b - a
    return may_equal([least(spare, 0)], [0]) if isinstance(spare, FreeLength) else bool(spare >= 0)


def table(place: Place, shape: Shape, dtype: DType, make: Callable[[], NDArray[Any]]) -> Tensor:
    """A constant that the host works out from lengths. Shape inference does not call `make`."""
    if place._infers_shapes:
        return wrap(place._backend.empty(shape, dtype), place)
    return wrap(place._backend.from_host(np.asarray(make(), dtype).reshape(shape)), place)


def blank(x: Tensor, shape: Shape) -> Tensor:
    """In shape inference, the result of steps on `x` whose number follows a length."""
    return wrap(x._place._backend.empty(shape, x._dtype), x._place)


def numbers(place: Place, lengths: Sequence[Any], dtype: DType) -> Tensor:
    """A vector of integers, some of which may be free lengths."""
    backend: Any = place._backend
    if is_free(*lengths):
        return wrap(backend.numbers(lengths, dtype), place)
    return wrap(backend.from_host(np.array(lengths, dtype)), place)
