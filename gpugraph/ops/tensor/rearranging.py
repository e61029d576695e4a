"""Operators that mirror, rotate, crop and spread tensors."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.tensor.shapes import pad_constant
from gpugraph.primitives.slicing import part


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    named = {checks.axis(axis, len(x._shape)) for axis in axes}
    index = (P.span(n - 1, n, -1) if i in named else P.whole(n) for i, n in enumerate(x._shape))
    return P.slice(x, tuple(index))


@operator("reverse", paddle_axes=(6, 9), shares_lod="")
def reverse(x: Tensor, *, axis: Sequence[int]) -> Tensor:
    return _flip(x, axis)


@operator("flip")
def flip(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return _flip(x, dims)


@operator("roll")
def roll(x: Tensor, *, shifts: Sequence[int] = (), dims: Sequence[int] = ()) -> Tensor:
    if len(shifts) != len(dims):
        raise ArgumentError(f"shifts is {list(shifts)}, expected one for each of {list(dims)}")
    out = P.identity(x)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = checks.axis(dim, len(x._shape))
        length = x._shape[axis]
        if cut := -shift % max(length, 1):
            out = P.concat([part(out, axis, cut, length), part(out, axis, 0, cut)], axis)
    return out


@operator("meshgrid", "X*", "Out*", shares_lod="")
def meshgrid(xs: Sequence[Tensor]) -> list[Tensor]:
    for i, x in enumerate(xs):
        checks.rank(f"X[{i}]", x, 1, 1, "a vector")
    shape = tuple(x._shape[0] for x in xs)
    lines = (
        P.reshape(x, tuple(n if axis == i else 1 for axis, n in enumerate(shape)))
        for i, x in enumerate(xs)
    )
    return [P.broadcast_to(line, shape) for line in lines]


def _crop(x: Tensor, shape: Sequence[int], offsets: Sequence[int]) -> Tensor:
    """A length of -1 runs to the end of its axis."""
    rank = len(x._shape)
    starts, lengths = (
        checks.sizes("offsets", offsets or [0] * rank),
        checks.sizes("shape", shape, -1),
    )
    if len(starts) == len(lengths) == rank:
        axes = list(zip(starts, lengths, x._shape, strict=True))
        if all(P.may_fit(start + max(length, 0), n) for start, length, n in axes):
            return P.slice(x, tuple(P.span(i, n - i if m == -1 else m) for i, m, n in axes))
    raise ShapeError(
        f"a part of shape {list(lengths)} at offsets {list(starts)} does not lie inside X, of "
        f"shape {list(x._shape)}"
    )


@operator("crop", "X Y?", overrides={"Offsets": "offsets"}, shares_lod="")
def crop(
    x: Tensor, y: Tensor | None = None, *, offsets: Sequence[int] = (), shape: Sequence[int] = ()
) -> Tensor:
    return _crop(x, shape if y is None else y._shape, offsets)


@operator(
    "crop_tensor",
    overrides={
        "Shape": "shape",
        "ShapeTensor*": "shape",
        "Offsets": "offsets",
        "OffsetsTensor*": "offsets",
    },
    paddle_axes=(6, 6),
    shares_lod="",
)
def crop_tensor(x: Tensor, *, offsets: Sequence[int] = (), shape: Sequence[int] = ()) -> Tensor:
    return _crop(x, shape, offsets)


@operator("pad_constant_like", "X Y", paddle_axes=(6, 9))
def pad_constant_like(x: Tensor, y: Tensor, *, pad_value: float = 0.0) -> Tensor:
    missing = [n - m for n, m in zip(x._shape, y._shape, strict=False)]
    if len(x._shape) != len(y._shape) or any(n < 0 for n in missing):
        raise ShapeError(
            f"Y has shape {list(y._shape)}, which does not fit in X's {list(x._shape)}"
        )
    return pad_constant(y, [width for n in missing for width in (0, n)], pad_value)


@operator("maxout", shares_lod="")
def maxout(x: Tensor, *, groups: int, axis: int = 1) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 4, 4, "an image of four axes")
    axis = checks.axis(axis, 4)
    channels = x._shape[axis]
    if groups < 1 or channels % groups:
        raise ShapeError(f"X has {channels} channels, which do not split into groups of {groups}")
    count = channels // groups
    if x._place._infers_shapes:
        return P.blank(x, (*x._shape[:axis], count, *x._shape[axis + 1 :]))
    best, *others = (
        P.slice(x, P.along(x._shape, axis, P.span(i, count, groups))) for i in range(groups)
    )
    for other in others:
        best = P.maximum(other, best)  # in this order, the first of equals gets the gradient
    return best
