"""Checks that formulas share. The operator's name is put before each message."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from operator import index
from typing import Any

from gpugraph.backends.layout import FreeLength, Shape
from gpugraph.backends.precision import BFLOAT16, is_float
from gpugraph.core.dtypes import FLOAT64, INT32, INT64, conversion_advice
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from gpugraph.primitives.lengths import may_equal


def tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(
            f"{name} must be a Tensor, got {type(x).__name__}; make one with to_variable"
        )


def floats(name: str, x: Tensor) -> None:
    if x._data.dtype.kind != "f" and x._dtype != BFLOAT16:
        raise DTypeError(
            f"{name} is {x._dtype}, expected a float type; convert it with .astype('float32')"
        )


def numbers(name: str, x: Tensor) -> None:
    if x._data.dtype.kind == "b":
        raise DTypeError(f"{name} is bool, expected numbers; convert it with .astype('float32')")


def booleans(name: str, x: Tensor) -> None:
    if x._dtype.kind != "b":
        raise DTypeError(f"{name} is {x._dtype}, expected bool; convert it with .astype('bool')")


def indices(name: str, x: Tensor) -> None:
    if x._dtype not in (INT32, INT64):
        raise DTypeError(f"{name} is {x._dtype}, expected int64; convert it with .astype('int64')")


def same_dtype(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """`x` is blamed, unless it holds floats and the other is the likelier accident."""
    if x._data.dtype == other._data.dtype:
        return
    numpy_default = other._dtype == FLOAT64 and not other.persistable
    if is_float(x._dtype) and (not is_float(other._dtype) or numpy_default):
        name, x, other_name, other = other_name, other, name, x
    raise DTypeError(
        f"{name} is {x._dtype}, expected {other._dtype} like {other_name}; "
        + conversion_advice(x._dtype, other._dtype)
    )


def shape(name: str, x: Tensor, expected: Shape, why: str) -> None:
    if x._shape != expected and not may_equal(x._shape, expected):
        raise ShapeError(f"{name} has shape {list(x._shape)}, expected {list(expected)} {why}")


def rank(name: str, x: Tensor, lowest: int, highest: int | None, meaning: str) -> None:
    if len(x._shape) < lowest or (highest is not None and len(x._shape) > highest):
        raise ShapeError(
            f"{name} has shape {list(x._shape)}, expected {meaning}; reshape or unsqueeze it"
        )


def axis(value: int, rank: int) -> int:
    """The axis counted from the front."""
    if not isinstance(value, Integral):
        raise ArgumentTypeError(f"axis is {value!r}, expected an integer")
    if not -rank <= value < rank:
        raise ShapeError(f"axis {value} is out of range, expected {-rank} to {rank - 1}")
    return index(value) % rank


def axes(values: Sequence[int], rank: int) -> list[int]:
    found = [axis(value, rank) for value in values]
    if len(set(found)) != len(found):
        raise ArgumentError(f"axes {list(values)} name an axis twice")
    return found


def sizes(name: str, values: Sequence[int], lowest: int = 0) -> Shape:
    try:
        result = tuple(map(index, values))
    except TypeError:
        if not (
            isinstance(values, list | tuple) and any(isinstance(n, FreeLength) for n in values)
        ):
            raise ArgumentTypeError(f"{name} is {values!r}, expected integers") from None
        result = tuple(values)
    if any(n < lowest for n in result):
        raise ArgumentError(f"{name} is {list(result)}, expected numbers of at least {lowest}")
    return result


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}, expected {' or '.join(map(repr, choices))}")
