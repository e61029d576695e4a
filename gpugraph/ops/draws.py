"""Random operators that choose: integers, orders, classes and crops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import FLOAT32, INT32, INT64, numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, DTypeError, ShapeError
from gpugraph.ops import checks, creation
from gpugraph.ops import primitives as P
from gpugraph.ops.operator import operator
from gpugraph.ops.reductions import running_sums

#: A float32 draw has 24 random bits, and an integer is made of two.
_DIGIT = 2**24
#: Beyond this many choices, the remainder of such an integer would be measurably uneven.
_WIDEST = 2**40


def _integers(shape: Shape, seed: int) -> Tensor:
    """Int64 numbers of 48 random bits."""
    count = math.prod(shape)
    numbers = P.uniform(current_place("a random operator"), (2 * count,), seed or None)
    digits = P.cast(P.multiply(numbers, _DIGIT), INT64)
    high, low = (P.slice(digits, (range(start, start + count),)) for start in (0, count))
    return P.reshape(P.multiply_add(high, _DIGIT, low), shape)


def _as_indices(x: Tensor, dtype: int, low: int, high: int) -> Tensor:
    kind = numpy_dtype(dtype)
    if kind not in (INT32, INT64):
        raise DTypeError(f"dtype is {kind}, expected int32 or int64")
    if low < np.iinfo(kind).min or high - 1 > np.iinfo(kind).max:
        raise ArgumentError(f"{kind} cannot hold the numbers from {low} to {high}")
    return P.cast(x, kind)


@operator("randint", "", overrides={"ShapeTensorList*": "shape", "ShapeTensor": "shape"})
def randint(
    *, shape: Sequence[int] = (), low: int, high: int, dtype: int = 3, seed: int = 0
) -> Tensor:
    if not 0 < high - low <= _WIDEST:
        raise ArgumentError(f"low is {low} and high is {high}, expected 1 to 2**40 between them")
    numbers = _integers(checks.sizes("shape", shape), seed)
    return _as_indices(P.add(P.remainder(numbers, high - low), low), dtype, low, high)


@operator("randperm", "")
def randperm(*, n: int, dtype: int = 3, seed: int = 0) -> Tensor:
    return _as_indices(P.argsort(_integers(checks.sizes("n", [n], 1), seed), False), dtype, 0, n)


@operator("sampling_id")
def sampling_id(x: Tensor, *, min: float = 0.0, max: float = 1.0, seed: int = 0) -> Tensor:
    """The first class at which a row's running sum passes the draw, or else the last."""
    checks.floats("X", x)
    if len(x._shape) != 2 or not x._shape[1]:
        raise ShapeError(f"X has shape {list(x._shape)}, expected [batch, classes]")
    if not min < max:
        raise ArgumentError(f"min is {min}, expected less than max, which is {max}")
    rows, classes = x._shape
    sums = running_sums(P.cast(P.detach(x), np.promote_types(x._dtype, FLOAT32)), 1)
    draws = P.cast(P.uniform(x._place, (rows, 1), seed or None), sums._dtype)
    # Rounding can lift a sum where the class adds nothing, and such a class must not be drawn.
    passed = P.logical_and(P.greater(sums, P.multiply_add(draws, max - min, min)), P.greater(x, 0))
    first = P.argmax(P.cast(passed, FLOAT32), False)
    return P.reshape(P.where(P.reduce(passed, "max", (1,)), first, classes - 1), (rows,))


@operator("random_crop", overrides={"Seed": "startup_seed"})
def random_crop(x: Tensor, *, shape: Sequence[int], startup_seed: int = 0) -> Tensor:
    """`shape` is that of the last axes. Each item on the axes before them has its own offsets."""
    sizes = checks.sizes("shape", shape, 1)
    outer = len(x._shape) - len(sizes)
    if outer < 0 or any(m > n for m, n in zip(sizes, x._shape[outer:], strict=True)):
        raise ShapeError(f"shape is {list(sizes)}, which does not fit in X's {list(x._shape)}")
    items, out = math.prod(x._shape[:outer]), P.detach(x)
    numbers = _integers((len(sizes), items), startup_seed)
    for i, size in enumerate(sizes):
        before, (length, *after) = math.prod(sizes[:i]), x._shape[outer + i :]
        if size < length:
            own = P.reshape(P.slice(numbers, (range(i, i + 1), range(items))), (items, 1, 1))
            kept = P.add(P.remainder(own, length - size + 1), P.constant(x._place, np.arange(size)))
            kept = P.reshape(P.broadcast_to(kept, (items, before, size)), (items * before, size))
            table = P.reshape(out, (items * before, length, math.prod(after)))
            out = P.gather(table, kept, "random_crop: offsets")
    return P.reshape(out, (*x._shape[:outer], *sizes))


@operator("uniform_random_batch_size_like", "Input")
def uniform_random_batch_size_like(
    x: Tensor,
    *,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    dtype: int = 5,
) -> Tensor:
    sizes = creation.with_batch(shape, x, input_dim_idx, output_dim_idx)
    return creation.uniform(sizes, min, max, seed, numpy_dtype(dtype))


@operator("gaussian_random_batch_size_like", "Input")
def gaussian_random_batch_size_like(
    x: Tensor,
    *,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: int = 5,
) -> Tensor:
    sizes = creation.with_batch(shape, x, input_dim_idx, output_dim_idx)
    return creation.normal(sizes, mean, std, seed, numpy_dtype(dtype))
