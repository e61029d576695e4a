"""Random operators: uniform and normal numbers, integers, orders, classes and crops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, DTypeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.math.reductions import pick, running_sums
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.tensor import creation
from gpugraph.primitives.one_pass import one_pass
from gpugraph.primitives.slicing import part, row

#: A float32 draw has 24 random bits, and an integer is made of two.
_DIGIT = 2**24
#: Beyond this many choices, the remainder of such an integer would be measurably uneven.
_WIDEST = 2**40


def _draw(shape: Shape, seed: int, dtype: DType) -> Tensor:
    """Uniform numbers in [0, 1), in a type wide enough to compute `dtype` from."""
    if dtype.kind != "f":
        raise DTypeError(f"dtype is {dtype}, expected a float type")
    numbers = P.uniform(current_place("a random operator"), shape, seed or None)
    return P.cast(numbers, FLOAT64 if dtype == FLOAT64 else FLOAT32)


@operator("uniform_random", "", overrides=creation.SHAPE_SLOTS)
def uniform_random(
    *, shape: Sequence[int] = (), min: float = -1.0, max: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    return uniform(checks.sizes("shape", shape), min, max, seed, numpy_dtype(dtype))


def uniform(sizes: Shape, low: float, high: float, seed: int, kind: DType) -> Tensor:
    return P.cast(P.multiply_add(_draw(sizes, seed, kind), high - low, low), kind)


@operator("gaussian_random", "", overrides=creation.SHAPE_SLOTS)
def gaussian_random(
    *, shape: Sequence[int] = (), mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    return normal(checks.sizes("shape", shape), mean, std, seed, numpy_dtype(dtype))


def normal(sizes: Shape, mean: float, std: float, seed: int, kind: DType) -> Tensor:
    """By the Box-Muller transform, which makes two normal numbers from two uniform ones."""
    count = math.prod(sizes)
    half = (count + 1) // 2
    numbers = _draw((2 * half,), seed, kind)
    first, second = (part(numbers, 0, start, start + half) for start in (0, half))
    radius = P.sqrt(P.multiply(P.log(P.subtract(1, first)), -2 * std * std))
    angle = P.multiply(second, 2 * math.pi)
    both = P.concat([P.multiply_add(radius, wave(angle), mean) for wave in (P.cos, P.sin)], 0)
    return P.cast(P.reshape(part(both, 0, 0, count), sizes), kind)


@operator("truncated_gaussian_random", "")
def truncated_gaussian_random(
    *, shape: Sequence[int], mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    """Normal within two standard deviations: solves erf(z) = p for a uniform p."""
    kind = numpy_dtype(dtype)
    reach = math.erf(math.sqrt(2))
    p = P.multiply_add(_draw(checks.sizes("shape", shape), seed, kind), 2 * reach, -reach)
    # A closed form good to 2%, then Newton's method, which squares the error each time.
    z = P.multiply(P.sign(p), P.sqrt(P.multiply(P.log1p(P.multiply(p, P.negative(p))), -0.81)))
    for _ in range(3):
        step = P.multiply(P.subtract(P.erf(z), p), P.exp(P.multiply(z, z)))
        z = P.multiply_add(step, -math.sqrt(math.pi) / 2, z)
    normal = P.clip(P.multiply(z, math.sqrt(2)), -2, 2)
    return P.cast(P.multiply_add(normal, std, mean), kind)


def _integers(shape: Shape, seed: int) -> Tensor:
    """Int64 numbers of 48 random bits."""
    count = math.prod(shape)
    numbers = P.uniform(current_place("a random operator"), (2 * count,), seed or None)
    digits = P.cast(P.multiply(numbers, _DIGIT), INT64)
    high, low = (part(digits, 0, start, start + count) for start in (0, count))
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


@one_pass
def _passed(sums: Tensor, draws: Tensor, chances: Tensor) -> Tensor:
    """1 or 0. Rounding can lift a sum where the class adds nothing, and it must not be drawn."""
    return P.where(P.greater(sums, draws), P.sign(P.where(P.greater(chances, 0), chances, 0)), 0)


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
    passed = _passed(sums, P.multiply_add(draws, max - min, min), P.cast(P.detach(x), sums._dtype))
    first = P.argmax(passed, False)
    found = P.greater(pick(passed, first, "a class"), 0)
    return P.reshape(P.where(found, first, classes - 1), (rows,))


@operator("random_crop", overrides={"Seed": "startup_seed"})
def random_crop(x: Tensor, *, shape: Sequence[int], startup_seed: int = 0) -> Tensor:
    """`shape` is that of the last axes. Each item on the axes before them has its own offsets."""
    sizes = checks.sizes("shape", shape, 1)
    if not sizes:
        return P.detach(x)
    outer = len(x._shape) - len(sizes)
    if outer < 0 or any(m > n for m, n in zip(sizes, x._shape[outer:], strict=True)):
        raise ShapeError(f"shape is {list(sizes)}, which does not fit in X's {list(x._shape)}")
    items = math.prod(x._shape[:outer])
    numbers = _integers((len(sizes), items), startup_seed)
    # Where each row of the result starts among all the elements.
    starts, rows = P.reshape(P.positions(x._place, items, INT64), (items, 1, 1)), 1
    for i, (size, length) in enumerate(zip(sizes, x._shape[outer:], strict=True)):
        offsets = P.remainder(P.reshape(row(numbers, i), (items, 1, 1)), length - size + 1)
        starts = P.multiply_add(starts, length, offsets)
        if i < len(sizes) - 1:
            rows *= size
            starts = P.reshape(P.add(starts, P.positions(x._place, size, INT64)), (items, rows, 1))
    table = P.reshape(P.detach(x), (math.prod(x._shape),))
    if x._place._has_views:
        table = P.frames(table, sizes[-1])
    else:
        starts = P.add(starts, P.positions(x._place, sizes[-1], INT64))
    return P.reshape(rows_at(table, starts, "random_crop: offsets"), (*x._shape[:outer], *sizes))


@operator("uniform_random_batch_size_like", "Input", shares_lod="")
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
    return uniform(sizes, min, max, seed, numpy_dtype(dtype))


@operator("gaussian_random_batch_size_like", "Input", shares_lod="")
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
    return normal(sizes, mean, std, seed, numpy_dtype(dtype))
