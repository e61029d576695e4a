"""Operators that rearrange, join and split tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import INT32
from gpugraph.core.lod import Lod, joined_lod, lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator

_MOST_PARTS = 2**16


@operator(
    "reshape2",
    overrides={"Shape": "shape", "ShapeTensor*": "shape"},
    side_outputs="XShape",
    precision="follow",
)
def reshape2(x: Tensor, *, shape: Sequence[int] = ()) -> Tensor:
    """0 copies the input's size on that axis, and one -1 takes what is left."""
    wanted = checks.sizes("shape", shape, -1)
    if wanted.count(-1) > 1 or 0 in wanted[len(x._shape) :]:
        raise ArgumentError(
            f"shape is {list(wanted)}, expected at most one -1, and 0 only on X's "
            f"{len(x._shape)} axes"
        )
    sizes = [n or x._shape[i] for i, n in enumerate(wanted)]
    count = math.prod(x._shape)
    if -1 in sizes:
        # An empty batch leaves nothing to divide, so its axis is left out of both sides.
        free = sizes.index(-1)
        known = math.prod(n for n in sizes if n > 0)
        sizes[free] = (math.prod(n for n in x._shape if n) if 0 in sizes else count) // known
    if math.prod(sizes) != count and not P.may_equal([math.prod(sizes)], [count]):
        raise ShapeError(
            f"X has shape {list(x._shape)}, whose {count} elements do not fit shape {list(wanted)}"
        )
    return P.reshape(x, tuple(sizes))


@operator("flatten2", side_outputs="XShape", precision="follow")
def flatten2(x: Tensor, *, axis: int = 1) -> Tensor:
    if not 0 <= axis <= len(x._shape):
        raise ShapeError(f"axis {axis} is out of range, expected 0 to {len(x._shape)}")
    return P.reshape(x, (math.prod(x._shape[:axis]), math.prod(x._shape[axis:])))


@operator("squeeze2", side_outputs="XShape", paddle_axes=(6, 6), precision="follow")
def squeeze2(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    named = {checks.axis(axis, len(x._shape)) for axis in axes}
    if any(x._shape[axis] != 1 for axis in named):
        raise ShapeError(f"X has shape {list(x._shape)}, expected length 1 on axes {list(axes)}")
    kept = (n for i, n in enumerate(x._shape) if (i not in named if named else n != 1))
    return P.reshape(x, tuple(kept))


@operator("unsqueeze2", side_outputs="XShape", paddle_axes=(6, 6), precision="follow")
def unsqueeze2(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    shape = list(x._shape)
    for axis in axes:
        shape.insert(checks.axis(axis, len(shape) + 1), 1)
    return P.reshape(x, tuple(shape))


@operator(
    "transpose2", side_outputs="XShape", paddle_axes=(6, 9), precision="follow", shares_lod=""
)
def transpose2(x: Tensor, *, axis: Sequence[int]) -> Tensor:
    rank = len(x._shape)
    if len(axis) != rank:
        raise ShapeError(f"perm is {list(axis)}, expected {rank} axes for shape {list(x._shape)}")
    return P.transpose(x, tuple(checks.axes(axis, rank)))


@operator(
    "expand",
    overrides={"expand_times_tensor*": "expand_times", "ExpandTimes": "expand_times"},
    paddle_dtypes="any",
    paddle_axes=(6, 6),
    precision="follow",
)
def expand(x: Tensor, *, expand_times: Sequence[int] = ()) -> Tensor:
    times = checks.sizes("expand_times", expand_times, 0)
    if len(times) != len(x._shape):
        raise ShapeError(
            f"expand_times is {list(times)}, expected one number per axis of {list(x._shape)}"
        )
    return _tile(x, times)


def _tile(x: Tensor, times: Sequence[int]) -> Tensor:
    pairs = list(zip(times, x._shape, strict=True))
    spread = P.reshape(x, tuple(size for _, n in pairs for size in (1, n)))
    spread = P.broadcast_to(spread, tuple(size for pair in pairs for size in pair))
    return P.reshape(spread, tuple(t * n for t, n in pairs))


@operator("expand_as", "X target_tensor", paddle_axes=(6, 9), shares_lod="")
def expand_as(x: Tensor, target: Tensor) -> Tensor:
    pairs = list(zip(x._shape, target._shape, strict=False))
    if len(x._shape) != len(target._shape) or any(n == 0 or m % n for n, m in pairs):
        raise ShapeError(
            f"target_tensor has shape {list(target._shape)}, expected a multiple of X's "
            f"{list(x._shape)} on each axis"
        )
    return _tile(x, [m // n for n, m in pairs])


@operator("shape", "Input", shares_lod="", reads_only_shape=True, precision="follow")
def shape_of(x: Tensor) -> Tensor:
    return P.numbers(x._place, x._shape, INT32)


@operator("pad", paddle_axes=(6, 6), precision="follow")
def pad(x: Tensor, *, paddings: Sequence[int], pad_value: float = 0.0) -> Tensor:
    widths = checks.sizes("paddings", paddings)
    if len(widths) != 2 * len(x._shape):
        raise ShapeError(
            f"paddings is {list(widths)}, expected two numbers per axis of {list(x._shape)}"
        )
    return pad_constant(x, widths, pad_value)


def pad_constant(x: Tensor, widths: Sequence[int], value: float = 0.0) -> Tensor:
    """`widths` has the numbers of elements to put before and after each axis in turn."""
    axes = list(zip(widths[::2], x._shape, widths[1::2], strict=True))
    shape = tuple(before + n + after for before, n, after in axes)
    index = tuple(P.span(before, n) for before, n, _ in axes)
    out = P.unslice(x, shape, index)
    if value == 0:
        return out
    return P.where(P.unslice(P.full(x._place, x._shape, True, BOOL), shape, index), out, value)


def _join(xs: Sequence[Tensor], axis: int) -> Tensor:
    for i, x in enumerate(xs):
        checks.same_dtype(f"X[{i}]", x, "X[0]", xs[0])
    return P.concat(xs, axis)


def _joined_lod(xs: Sequence[Tensor], attrs: Mapping[str, Any]) -> Lod:
    return lod_of(xs[0]) if attrs["axis"] % len(xs[0]._shape) else joined_lod(xs)


@operator("concat", "X*", precision="follow", lod=_joined_lod)
def concat(xs: Sequence[Tensor], *, axis: int = 0) -> Tensor:
    first = xs[0]._shape
    axis = checks.axis(axis, len(first))
    for i, x in enumerate(xs):
        length = x._shape[axis] if len(x._shape) == len(first) else first[axis]
        expected = (*first[:axis], length, *first[axis + 1 :])
        checks.shape(f"X[{i}]", x, expected, f"to match X[0] off axis {axis}")
    return _join(xs, axis)


@operator("stack", "X*", "Y", precision="follow")
def stack(xs: Sequence[Tensor], *, axis: int = 0) -> Tensor:
    first = xs[0]._shape
    axis = checks.axis(axis, len(first) + 1)
    for i, x in enumerate(xs):
        checks.shape(f"X[{i}]", x, first, "like X[0]")
    return _join([P.reshape(x, (*first[:axis], 1, *first[axis:])) for x in xs], axis)


def _repeat(x: Tensor, length: int, count: int) -> list[int]:
    """The lengths of equal parts. Shape inference sees counts that an untrusted file chose."""
    if x._place._infers_shapes and (P.is_free(count) or count > _MOST_PARTS):
        raise ArgumentError(f"num is {count}, expected a fixed number of at most {_MOST_PARTS}")
    return [length] * count


@operator(
    "split", outputs="Out*", overrides={"SectionsTensorList*": "sections"}, precision="follow"
)
def split(x: Tensor, *, sections: Sequence[int] = (), num: int = 0, axis: int = 0) -> list[Tensor]:
    axis = checks.axis(axis, len(x._shape))
    total = x._shape[axis]
    lengths = (
        _repeat(x, total // num, num) if num > 0 else list(checks.sizes("sections", sections, -1))
    )
    if lengths.count(-1) == 1:
        lengths[lengths.index(-1)] = total - sum(lengths) - 1
    fits = sum(lengths) == total or P.may_equal([sum(lengths)], [total])
    if not (lengths and fits and P.may_fit(0, min(lengths))):
        parts = f"sections {list(sections)}" if sections else f"{num} equal parts"
        raise ShapeError(f"axis {axis} of X has length {total}, which does not split into {parts}")
    return P.split(x, axis, lengths)


@operator("unstack", outputs="Y*", precision="follow", shares_lod="")
def unstack(x: Tensor, *, axis: int = 0, num: int) -> list[Tensor]:
    axis = checks.axis(axis, len(x._shape))
    if not P.may_equal([num], [x._shape[axis]]):
        raise ShapeError(f"num is {num}, expected {x._shape[axis]}, the length of axis {axis}")
    shape = x._shape[:axis] + x._shape[axis + 1 :]
    return [P.reshape(piece, shape) for piece in P.split(x, axis, _repeat(x, 1, num))]
