"""Functions that read, write and find elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.dtypes import var_type
from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import (
    Sizes,
    integer,
    integers,
    late_integer,
    late_integers,
    renamed,
    stopping,
)
from gpugraph.fluid.layers._creation import zeros
from gpugraph.ops import checks
from gpugraph.ops.math import diagonals
from gpugraph.ops.tensor import indexing, rearranging, selection

__all__ = [
    "crop",
    "crop_tensor",
    "gather",
    "gather_nd",
    "index_sample",
    "index_select",
    "multiplex",
    "nonzero",
    "one_hot",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "slice",
    "strided_slice",
    "tril",
    "triu",
    "unique",
    "unique_with_counts",
    "where",
]


def slice(input: Tensor, axes: Sequence[int], starts: Sizes, ends: Sizes) -> Tensor:
    """`input[start:end]` on each of `axes`."""
    return indexing.slice(
        input, axes=integers(axes), starts=late_integers(starts), ends=late_integers(ends)
    )


def strided_slice(
    input: Tensor, axes: Sequence[int], starts: Sizes, ends: Sizes, strides: Sizes
) -> Tensor:
    """`input[start:end:stride]` on each of `axes`."""
    return indexing.strided_slice(
        input,
        axes=integers(axes),
        starts=late_integers(starts),
        ends=late_integers(ends),
        strides=late_integers(strides),
    )


def gather(input: Tensor, index: Tensor, overwrite: bool = True) -> Tensor:
    """The rows at `index`. With `overwrite`, only the last use of a row sends it a gradient."""
    return indexing.gather(input, index, overwrite=bool(overwrite))


def gather_nd(input: Tensor, index: Tensor, name: str | None = None) -> Tensor:
    """The parts of `input` at the coordinates that the last axis of `index` holds."""
    return indexing.gather_nd(input, index)


def one_hot(input: Tensor, depth: int | Tensor, allow_out_of_range: bool = False) -> Tensor:
    """Float32 rows of length `depth`, in place of the last axis, which has length 1."""
    rows = indexing.one_hot(input, depth=late_integer(depth), allow_out_of_range=allow_out_of_range)
    return stopping(rows)


def index_select(input: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """The slices at `index` along axis `dim`."""
    return selection.index_select(input, index, dim=dim)


def index_sample(x: Tensor, index: Tensor) -> Tensor:
    """`x[i, index[i, j]]` for each `i` and `j`."""
    return selection.index_sample(x, index)


def multiplex(inputs: Sequence[Tensor], index: Tensor) -> Tensor:
    """Each row from the one of `inputs` that `index`, of shape [rows, 1], names."""
    return selection.multiplex(inputs, index)


def scatter(
    input: Tensor, index: Tensor, updates: Tensor, name: str | None = None, overwrite: bool = True
) -> Tensor:
    """`input` with the rows at `index` replaced by their last update, or else by the sum of all."""
    return selection.scatter(input, index, updates, overwrite=overwrite)


def scatter_nd_add(ref: Tensor, index: Tensor, updates: Tensor, name: str | None = None) -> Tensor:
    """`ref` with `updates` added at the coordinates that the last axis of `index` holds."""
    return selection.scatter_nd_add(ref, index, updates)


def scatter_nd(index: Tensor, updates: Tensor, shape: Sizes, name: str | None = None) -> Tensor:
    """`scatter_nd_add` into zeros of `shape`."""
    checks.tensor("scatter_nd: updates", updates)
    return scatter_nd_add(zeros(shape, updates.dtype), index, updates)


def crop(
    x: Tensor, shape: Sizes | None = None, offsets: Sizes | None = None, name: str | None = None
) -> Tensor:
    """The part of `shape` at `offsets`. A tensor given as `shape` lends its own shape."""
    if isinstance(shape, Tensor):
        return rearranging.crop(x, shape, offsets=_part(x, None, offsets)["offsets"])
    return rearranging.crop(x, **_part(x, shape, offsets))


def crop_tensor(
    x: Tensor, shape: Sizes | None = None, offsets: Sizes | None = None, name: str | None = None
) -> Tensor:
    """The part of `shape` at `offsets`. A length of -1 runs to the end of its axis."""
    return rearranging.crop_tensor(x, **_part(x, shape, offsets))


def _part(x: Tensor, shape: Sizes | None, offsets: Sizes | None) -> dict[str, Any]:
    checks.tensor("crop: x", x)
    return {
        "shape": [-1] * len(x._shape) if shape is None else late_integers(shape),
        "offsets": [0] * len(x._shape) if offsets is None else late_integers(offsets),
    }


def tril(input: Tensor, diagonal: int = 0, name: str | None = None) -> Tensor:
    """The matrices on the last two axes, with zeros above `diagonal`."""
    return renamed(diagonals.tril_triu(input, diagonal=integer(diagonal), lower=True), name)


def triu(input: Tensor, diagonal: int = 0, name: str | None = None) -> Tensor:
    """The matrices on the last two axes, with zeros below `diagonal`."""
    return renamed(diagonals.tril_triu(input, diagonal=integer(diagonal), lower=False), name)


def where(condition: Tensor) -> Tensor:
    """The int64 coordinates of the true elements, one row each."""
    return selection.where_index(condition)


def nonzero(input: Tensor, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the elements other than 0: rows, or a column for each axis."""
    rows = selection.where_index(input)
    if not as_tuple:
        return rows
    return tuple(slice(rows, [1], [axis], [axis + 1]) for axis in range(len(input._shape)))


def unique(x: Tensor, dtype: Any = "int32") -> tuple[Tensor, ...]:
    """A vector's values in order of appearance, and each element's position among them."""
    return selection.unique(x, dtype=var_type(dtype))


def unique_with_counts(x: Tensor, dtype: Any = "int32") -> tuple[Tensor, ...]:
    """What `unique` gives, and how often each value occurs."""
    return selection.unique_with_counts(x, dtype=var_type(dtype))
