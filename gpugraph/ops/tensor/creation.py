"""Operators that make tensors: constants and sequences of numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32, INT32, INT64, numpy_dtype
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import current_place
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator

SHAPE_SLOTS = {"ShapeTensorList*": "shape", "ShapeTensor": "shape"}


@operator(
    "fill_constant", "", overrides={**SHAPE_SLOTS, "ValueTensor": "value"}, paddle_dtypes="any"
)
def fill_constant(*, shape: Sequence[int] = (), dtype: int = 5, value: float = 0.0) -> Tensor:
    place = current_place("fill_constant")
    return P.full(place, checks.sizes("shape", shape), value, numpy_dtype(dtype))


@operator(
    "fill_constant_batch_size_like", "Input", paddle_dtypes="any", precision="follow", shares_lod=""
)
def fill_constant_batch_size_like(
    x: Tensor,
    *,
    shape: Sequence[int],
    dtype: int = 5,
    value: float = 0.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    """As in Paddle, the batch of rows with a LoD is the number of their sequences."""
    sizes = list(with_batch(shape, x, input_dim_idx, output_dim_idx))
    if input_dim_idx == 0 and (lod := lod_of(x)):
        sizes[output_dim_idx] = len(lod[-1]) - 1
    return P.full(x._place, tuple(sizes), value, numpy_dtype(dtype))


def with_batch(shape: Sequence[int], x: Tensor, source: int, target: int) -> Shape:
    """`shape`, with the length of axis `source` of `x` at `target`."""
    sizes = list(shape)
    sizes[checks.axis(target, len(sizes))] = x._shape[checks.axis(source, len(x._shape))]
    return checks.sizes("shape", sizes)


@operator("fill_any_like", paddle_dtypes="any", precision="follow")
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
    return make_range(start._place, first, last, stride, start._dtype)


def make_range(place: Place, first: float, last: float, stride: float, dtype: DType) -> Tensor:
    """The formula of `range`, for bounds that are on the host already."""
    free = P.is_free(first, last, stride)
    if stride == 0 or not (free or math.isfinite(last - first + stride)):
        raise ArgumentError(f"cannot count from {first} to {last} in steps of {stride}")
    if not free:
        # Paddle divides in the tensors' own type, which decides whether the last step fits.
        kind = dtype.type if dtype.kind == "f" else float
        count = max(math.ceil(kind(last - first) / kind(stride)), 0)
    elif dtype.kind == "f" or any(isinstance(n, float) for n in (first, last, stride)):
        count = P.opaque(first, last, stride)
    else:
        count = P.greatest(-((first - last) // stride), 0)
    return P.table(place, (count,), dtype, lambda: first + stride * np.arange(count))


@operator("linspace", "Start Stop Num")
def linspace(start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    checks.floats("Start", start)
    checks.indices("Num", num)
    given = {"Start": start, "Stop": stop, "Num": num}
    first, last, count = (numbers_in(name, [x], 1)[0] for name, x in given.items())
    return make_linspace(start._place, first, last, count, start._dtype)


def make_linspace(place: Place, first: float, last: float, count: int, dtype: DType) -> Tensor:
    """The formula of `linspace`, for numbers that are on the host already."""
    checks.sizes("num", [count], 1)
    return P.table(place, (count,), dtype, lambda: np.linspace(first, last, count))
