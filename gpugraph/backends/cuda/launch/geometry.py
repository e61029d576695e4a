"""How kernels walk over arrays. Strides here count elements, and axes start with the fastest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpugraph.backends import layout
from gpugraph.backends.base import Array
from gpugraph.backends.cuda.runtime.device import byte_range
from gpugraph.backends.layout import DType, Layout, Shape
from gpugraph.backends.precision import HALVES
from gpugraph.errors import ShapeError

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

#: Half the range of an int, so that a kernel may step some way past the end without overflow.
NARROW_LIMIT = 2**30


def placed(x: Array) -> Layout:
    """All that a launch depends on. The offset is the distance from a 16-byte boundary."""
    # Twice as fast as Layout(...), and every call pays for it once per array.
    return tuple.__new__(Layout, (x.shape, x.strides, x.dtype, x.data.ptr & 15))


def wide(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def steps(x: Layout) -> Shape:
    """The strides in elements; zero on axes of length 1, where they mean nothing."""
    size = x.dtype.itemsize
    return tuple(s // size if n > 1 else 0 for n, s in zip(x.shape, x.strides, strict=True))


def index_type(*extents: Layout | int) -> DType:
    """The type that can count and reach all elements of these arrays, and hold these numbers."""
    largest = max(
        x if isinstance(x, int) else max(math.prod(x.shape), len(byte_range(x)) // x.dtype.itemsize)
        for x in extents
    )
    return INT32 if largest < NARROW_LIMIT else INT64


def require_int(operation: str, what: str, *sizes: int) -> None:
    """For sizes that a kernel keeps in 32 bits, whatever its `Index`."""
    if max(sizes) >= 2**30:
        raise ShapeError(f"{operation}: {what} must be below 2**30 on CUDA, but got {max(sizes)}")


def aligned(x: Layout, width: int, other_steps: Iterable[int] = ()) -> bool:
    """Whether every run of `width` elements that these steps lead to is one aligned pack."""
    return x.offset % min(16, width * x.dtype.itemsize) == 0 and not any(
        step % width for step in other_steps
    )


def packs_along(x: Layout, axis: int, width: int = 4) -> bool:
    """Whether `axis` of `x` can be read in aligned packs."""
    others = list(steps(x))
    return others.pop(axis) == 1 and x.shape[axis] % width == 0 and aligned(x, width, others)


class Walk(NamedTuple):
    """The axes over which several arrays move together, as `locate` in index.cuh takes them."""

    sizes: Shape
    steps: tuple[Shape, ...]

    @staticmethod
    def of(shape: Shape, steps: Sequence[Shape]) -> Walk:
        """As few axes as possible, but at least one, in the memory order of the first array."""
        order = sorted(range(len(shape)), key=lambda axis: -abs(steps[0][axis]))
        sizes, merged = layout.coalesce(
            tuple(shape[axis] for axis in order),
            [tuple(each[axis] for axis in order) for each in steps],
        )
        return Walk(sizes[::-1] or (1,), tuple(each[::-1] or (0,) for each in merged))

    @property
    def rank(self) -> int:
        """The number of axes to compile for: rounded up, so that few variants serve all shapes."""
        return 1 if len(self.sizes) == 1 else max(len(self.sizes), 4)

    def padded(self, rank: int) -> tuple[Shape, Shape]:
        """The sizes, and all the steps in one row, with axes of length 1 added."""
        extra = rank - len(self.sizes)
        flat = tuple(step for each in self.steps for step in each + (0,) * extra)
        return self.sizes + (1,) * extra, flat
