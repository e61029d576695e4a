"""Operators that make tensors: constants and random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, numpy_dtype
from gpugraph.core.modes import current_place
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, DTypeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops import primitives as P
from gpugraph.ops.operator import numbers_in, operator

_SHAPE = {"ShapeTensorList*": "shape", "ShapeTensor": "shape"}


@operator("fill_constant", "", overrides={**_SHAPE, "ValueTensor": "value"})
def fill_constant(*, shape: Sequence[int] = (), dtype: int = 5, value: float = 0.0) -> Tensor:
    place = current_place("fill_constant")
    return P.full(place, checks.sizes("shape", shape), value, numpy_dtype(dtype))


@operator("fill_constant_batch_size_like", "Input")
def fill_constant_batch_size_like(
    x: Tensor,
    *,
    shape: Sequence[int],
    dtype: int = 5,
    value: float = 0.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    sizes = with_batch(shape, x, input_dim_idx, output_dim_idx)
    return P.full(x._place, sizes, value, numpy_dtype(dtype))


def with_batch(shape: Sequence[int], x: Tensor, source: int, target: int) -> Shape:
    """`shape`, with the length of axis `source` of `x` at `target`."""
    sizes = list(shape)
    sizes[checks.axis(target, len(sizes))] = x._shape[checks.axis(source, len(x._shape))]
    return checks.sizes("shape", sizes)


@operator("fill_any_like")
def fill_any_like(x: Tensor, *, value: float = 0.0, dtype: int = -1) -> Tensor:
    return P.full(x._place, x._shape, value, x._dtype if dtype < 0 else numpy_dtype(dtype))


@operator("assign_value", "")
def assign_value(
    *,
    shape: Sequence[int],
    dtype: int,
    fp32_values: Sequence[float] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
) -> Tensor:
    kind, sizes = numpy_dtype(dtype), checks.sizes("shape", shape)
    values = {FLOAT32: fp32_values, INT32: int32_values, INT64: int64_values}.get(kind, ())
    if len(values) != math.prod(sizes):
        raise ShapeError(f"{len(values)} values of {kind} do not fit shape {list(sizes)}")
    return P.constant(current_place("assign_value"), np.array(values).astype(kind).reshape(sizes))


@operator("range", "Start End Step")
def arange(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    checks.numbers("Start", start)
    bounds = {"Start": start, "End": end, "Step": step}
    first, last, stride = (numbers_in(name, [x], 1)[0] for name, x in bounds.items())
    return counted(start._place, first, last, stride, start._dtype)


def counted(place: Place, first: float, last: float, stride: float, dtype: DType) -> Tensor:
    """The formula of `range`, for bounds that are on the host already."""
    if stride == 0 or not math.isfinite(last - first + stride):
        raise ArgumentError(f"cannot count from {first} to {last} in steps of {stride}")
    # Paddle divides in the tensors' own type, which decides whether the last step fits.
    kind = dtype.type if dtype.kind == "f" else float
    count = max(math.ceil(kind(last - first) / kind(stride)), 0)
    return P.constant(place, (first + stride * np.arange(count)).astype(dtype))


@operator("linspace", "Start Stop Num")
def linspace(start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    checks.floats("Start", start)
    checks.indices("Num", num)
    given = {"Start": start, "Stop": stop, "Num": num}
    first, last, count = (numbers_in(name, [x], 1)[0] for name, x in given.items())
    return spaced(start._place, first, last, count, start._dtype)


def spaced(place: Place, first: float, last: float, count: int, dtype: DType) -> Tensor:
    """The formula of `linspace`, for numbers that are on the host already."""
    checks.sizes("num", [count], 1)
    return P.constant(place, np.linspace(first, last, count).astype(dtype))


def _draw(shape: Shape, seed: int, dtype: DType) -> Tensor:
    """Uniform numbers in [0, 1), in a type wide enough to compute `dtype` from."""
    if dtype.kind != "f":
        raise DTypeError(f"dtype is {dtype}, expected a float type")
    numbers = P.uniform(current_place("a random operator"), shape, seed or None)
    return P.cast(numbers, FLOAT64 if dtype == FLOAT64 else FLOAT32)


@operator("uniform_random", "", overrides=_SHAPE)
def uniform_random(
    *, shape: Sequence[int] = (), min: float = -1.0, max: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    return uniform(checks.sizes("shape", shape), min, max, seed, numpy_dtype(dtype))


def uniform(sizes: Shape, low: float, high: float, seed: int, kind: DType) -> Tensor:
    return P.cast(P.multiply_add(_draw(sizes, seed, kind), high - low, low), kind)


@operator("gaussian_random", "", overrides=_SHAPE)
def gaussian_random(
    *, shape: Sequence[int] = (), mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    return normal(checks.sizes("shape", shape), mean, std, seed, numpy_dtype(dtype))


def normal(sizes: Shape, mean: float, std: float, seed: int, kind: DType) -> Tensor:
    """By the Box-Muller transform, which makes two normal numbers from two uniform ones."""
    count = math.prod(sizes)
    half = (count + 1) // 2
    numbers = _draw((2 * half,), seed, kind)
    first, second = (P.slice(numbers, (range(start, start + half),)) for start in (0, half))
    radius = P.sqrt(P.multiply(P.log(P.subtract(1, first)), -2 * std * std))
    angle = P.multiply(second, 2 * math.pi)
    both = P.concat([P.multiply_add(radius, wave(angle), mean) for wave in (P.cos, P.sin)], 0)
    return P.cast(P.reshape(P.slice(both, (range(count),)), sizes), kind)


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


@operator("dropout")
def dropout(
    x: Tensor,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    fix_seed: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> Tensor:
    checks.floats("X", x)
    checks.one_of(
        "dropout_implementation", dropout_implementation, "downgrade_in_infer", "upscale_in_train"
    )
    if not 0 <= dropout_prob <= 1:
        raise ArgumentError(f"dropout_prob is {dropout_prob}, expected 0 to 1")
    upscale = dropout_implementation == "upscale_in_train"
    if dropout_prob == 0 or (is_test and upscale):
        return P.identity(x)
    if is_test:
        return P.multiply(x, 1 - dropout_prob)
    dropped = P.less(P.uniform(x._place, x._shape, seed if fix_seed else None), dropout_prob)
    if upscale and dropout_prob < 1:
        x = P.multiply(x, 1 / (1 - dropout_prob))
    return P.where(dropped, 0, x)
