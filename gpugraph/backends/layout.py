"""Stride arithmetic, shared by the backends and the memory planner. Strides are in bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Shape = tuple[int, ...]
DType = np.dtype[Any]
#: Axes from the slowest in memory to the fastest.
Order = tuple[int, ...]
#: One range of in-bounds positions per axis.
Index = tuple[range, ...]

CHANNELS_LAST: Order = (0, 2, 3, 1)
#: For [batch, heads, rows, depth], so that the heads of a row are adjacent.
HEADS_INSIDE: Order = (0, 2, 1, 3)


class FreeLength:
    """Base class of the lengths that are left open while a formula runs without data."""

    def least(self, other: Any) -> Any:
        raise NotImplementedError

    def may_be_zero(self) -> bool:
        raise NotImplementedError


class Strided(Protocol):
    """What every array, and every description of one, offers."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class Layout(NamedTuple):
    """Where an array's elements lie, relative to the first element of some base array."""

    shape: Shape
    strides: Shape
    dtype: DType
    offset: int = 0


def dense(shape: Shape, dtype: DType, order: Order | None = None) -> Layout:
    """A layout without gaps; C order by default."""
    strides = [0] * len(shape)
    step = dtype.itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(shape, tuple(strides), dtype)


def is_dense(x: Strided, order: Order | None = None) -> bool:
    """Whether `x` lies without gaps in the given order; axes of length 1 are free."""
    step = x.dtype.itemsize
    shape, strides = x.shape, x.strides
    for axis in reversed(order or range(len(shape))):
        if shape[axis] != 1 and strides[axis] != step:
            return 0 in shape
        step *= shape[axis]
    return True


def order_of(x: Strided) -> Order:
    """The axes of `x` from the slowest to the fastest."""
    return tuple(sorted(range(len(x.shape)), key=lambda axis: -abs(x.strides[axis])))


def order_like(shape: Shape, operands: Sequence[Strided]) -> Order | None:
    """The order for an elementwise result: that of its first dense, full-sized operand."""
    for x in operands:
        if x.shape == shape:
            if is_dense(x):
                return None
            if is_dense(x, order := order_of(x)):
                return order
    return None


def transposed(x: Strided, axes: Order) -> Layout:
    return Layout(tuple(x.shape[a] for a in axes), tuple(x.strides[a] for a in axes), x.dtype)


def broadcast(x: Strided, shape: Shape) -> Layout:
    kept = tuple(s if n != 1 else 0 for n, s in zip(x.shape, x.strides, strict=True))
    return Layout(shape, (0,) * (len(shape) - len(kept)) + kept, x.dtype)


def sliced(x: Strided, index: Index) -> Layout:
    shape = tuple(len(r) for r in index)
    pairs = list(zip(index, x.strides, strict=True))
    offset = 0 if 0 in shape else sum(r.start * s for r, s in pairs)
    return Layout(shape, tuple(r.step * s for r, s in pairs), x.dtype, offset)


def framed(x: Strided, size: int) -> Layout:
    """Every run of `size` neighbours in a vector, as overlapping rows."""
    return Layout((max(x.shape[0] - size + 1, 0), size), x.strides * 2, x.dtype)


def reshaped(x: Strided, shape: Shape) -> Layout | None:
    """The same elements under another shape, or None if that takes a copy."""
    if is_dense(x):
        return dense(shape, x.dtype)
    runs, (steps,) = coalesce(x.shape, [x.strides])
    strides = [x.dtype.itemsize] * len(shape)
    run, used = len(runs) - 1, 1
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        strides[axis] = steps[run] * used
        used *= shape[axis]
        if runs[run] % used:
            return None
        if used == runs[run]:
            run, used = run - 1, 1
    return Layout(shape, tuple(strides), x.dtype)


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of length 1 and merge neighbours that every stride list walks as one."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, n in enumerate(shape):
        if n == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if sizes and all(m[-1] == s[axis] * n for m, s in pairs):
            sizes[-1] *= n
            for m, s in pairs:
                m[-1] = s[axis]
        else:
            sizes.append(n)
            for m, s in pairs:
                m.append(s[axis])
    return tuple(sizes), [tuple(m) for m in merged]


def byte_size(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize
