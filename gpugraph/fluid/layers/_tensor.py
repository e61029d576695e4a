"""Functions that describe, rearrange, join and split tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpugraph.core.dtypes import var_type
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import (
    Sizes,
    activate,
    declare_shape,
    integer,
    integers,
    late_integers,
    number,
    renamed,
    shape_for,
    stored,
)
from gpugraph.ops import checks
from gpugraph.ops.math import predicates
from gpugraph.ops.tensor import creation, rearranging, shapes

__all__ = [
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "flip",
    "maxout",
    "meshgrid",
    "pad",
    "pad_constant_like",
    "rank",
    "reshape",
    "reverse",
    "roll",
    "shape",
    "size",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unsqueeze",
    "unstack",
]


def reshape(
    x: Tensor,
    shape: Sizes,
    actual_shape: Tensor | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Tensor:
    """`x` under another shape, in which 0 copies that axis's length and -1 takes the rest.

    In a static graph `actual_shape` replaces a `shape` of plain numbers, which then only says what
    to expect. In dygraph mode it has no effect, as in Paddle, nor has `inplace`,
    with which a static graph's `x` becomes the result.
    """
    sizes = late_integers(shape)
    if actual_shape is None or state.place is not None or not _is_plain(sizes):
        out = shapes.reshape2(x, shape=sizes)
    else:
        out = shapes.reshape2(x, actual_shape, shape=sizes)  # type: ignore[misc, arg-type]
        declare_shape(out, [n or x.shape[i] for i, n in enumerate(sizes)])
    return activate(stored(out, x) if inplace and state.place is None else out, act)


def _is_plain(sizes: Sizes) -> bool:
    return not isinstance(sizes, Tensor) and not any(isinstance(n, Tensor) for n in sizes)


def shape(input: Tensor) -> Tensor:
    """The lengths of the axes as an int32 tensor."""
    return shapes.shape_of(input)


def expand_as(x: Tensor, target_tensor: Tensor, name: str | None = None) -> Tensor:
    """`x` repeated along each axis to the shape of `target_tensor`."""
    return shapes.expand_as(x, target_tensor)


def flatten(x: Tensor, axis: int = 1, name: str | None = None) -> Tensor:
    """A matrix, whose rows are the axes before `axis`."""
    return shapes.flatten2(x, axis=axis)


def squeeze(input: Tensor, axes: Sequence[int], name: str | None = None) -> Tensor:
    """Drop the given axes of length 1, or all of them for `[]`."""
    return shapes.squeeze2(input, axes=integers(axes))


def unsqueeze(input: Tensor, axes: int | Sizes, name: str | None = None) -> Tensor:
    """Insert axes of length 1, one after the other."""
    return shapes.unsqueeze2(input, axes=integers(axes))


def transpose(x: Tensor, perm: Sequence[int], name: str | None = None) -> Tensor:
    """`x` with its axes in the order `perm`."""
    return shapes.transpose2(x, axis=integers(perm))


def expand(x: Tensor, expand_times: Sizes, name: str | None = None) -> Tensor:
    """`x`, repeated along each axis."""
    return shapes.expand(x, expand_times=late_integers(expand_times))


def pad(
    x: Tensor, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Tensor:
    """`x` with a border; `paddings` holds the widths before and after each axis."""
    return shapes.pad(x, paddings=integers(paddings), pad_value=number(pad_value))


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def concat(input: Sequence[Tensor], axis: int | Tensor = 0, name: str | None = None) -> Tensor:
    """Join tensors along an axis that they have.

    One tensor stands for the list of its rows in dygraph mode, and for a list of one otherwise.
    """
    parts = [*input] if isinstance(input, Tensor) and not input._is_symbolic else _listed(input)
    return shapes.concat(parts, axis=integer(axis))


def stack(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return shapes.stack(_listed(x), axis=axis)


def split(
    input: Tensor, num_or_sections: int | Sizes, dim: int | Tensor = -1, name: str | None = None
) -> list[Tensor]:
    """Cut into a number of equal parts, or into the given lengths, of which one may be -1."""
    if isinstance(num_or_sections, int | np.integer):
        return shapes.split(input, num=integer(num_or_sections), axis=integer(dim))
    return shapes.split(input, sections=late_integers(num_or_sections), axis=integer(dim))


def unstack(x: Tensor, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """The slices along `axis`, without that axis."""
    if num is None and isinstance(x, Tensor):
        num = x.shape[checks.axis(axis, len(x._shape))]
        if x._is_symbolic and num < 0:
            raise ArgumentError(f"unstack: the length of axis {axis} is not known yet; give num")
    return shapes.unstack(x, axis=axis, num=num or 0)


def rank(input: Tensor) -> Tensor:
    """The number of axes, as an int32 tensor without axes."""
    checks.tensor("rank: input", input)
    return creation.fill_constant(shape=[], dtype=var_type("int32"), value=len(input._shape))


def size(input: Tensor) -> Tensor:
    """The number of elements, as an int64 tensor of shape [1]."""
    return predicates.size(input)


def reverse(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """`x` backwards along each given axis."""
    return rearranging.reverse(x, axis=integers(axis))


def flip(input: Tensor, dims: Sequence[int], name: str | None = None) -> Tensor:
    """`input` backwards along each of `dims`."""
    return renamed(rearranging.flip(input, dims=integers(dims)), name)


def roll(
    input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    """`input` rotated by `shifts` along `dims`, or else as one flat vector."""
    if dims is not None:
        return rearranging.roll(input, shifts=integers(shifts), dims=integers(dims))
    flat = rearranging.roll(shapes.reshape2(input, shape=[-1]), shifts=integers(shifts), dims=[0])
    return shapes.reshape2(flat, shape=shape_for(input))


def meshgrid(input: Sequence[Tensor], name: str | None = None) -> list[Tensor]:
    """Each vector along an axis of its own, repeated over the axes of the others."""
    return rearranging.meshgrid(input)


def pad_constant_like(
    x: Tensor, y: Tensor, pad_value: float = 0.0, name: str | None = None
) -> Tensor:
    """`y`, padded at the end of each axis to the shape of `x`."""
    return rearranging.pad_constant_like(x, y, pad_value=number(pad_value))


def maxout(x: Tensor, groups: int, name: str | None = None, axis: int = 1) -> Tensor:
    """The maximum of each run of `groups` channels."""
    return rearranging.maxout(x, groups=integer(groups), axis=3 if axis == -1 else axis)
