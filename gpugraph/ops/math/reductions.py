"""Operators that reduce or order elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.base import Reduction
from gpugraph.core.dtypes import FLOAT32, INT32, INT64
from gpugraph.core.lod import Lod, lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.fast_kernels import offered


def _not_empty(x: Tensor, axes: Sequence[int]) -> None:
    if any(x._shape[axis] == 0 for axis in axes):
        raise ShapeError(f"X has shape {list(x._shape)}, but an empty axis has no extreme")


def _reduced_lod(xs: Sequence[Tensor], attrs: Mapping[str, Any]) -> Lod:
    along_rows = attrs["reduce_all"] or any(axis % len(xs[0]._shape) == 0 for axis in attrs["dim"])
    return () if along_rows else lod_of(xs[0])


def _reduction(
    type: str, how: Reduction, check: Callable[[str, Tensor], None] = checks.numbers
) -> Callable[..., Tensor]:
    @operator(
        type,
        paddle_dtypes="any" if check is checks.booleans else "numbers",
        paddle_scalar=True,
        lod=_reduced_lod,
    )
    def formula(
        x: Tensor, *, dim: Sequence[int] = (0,), keep_dim: bool = False, reduce_all: bool = False
    ) -> Tensor:
        check("X", x)
        rank = len(x._shape)
        axes = tuple(range(rank) if reduce_all else sorted(checks.axes(dim, rank)))
        if how in ("max", "min"):
            _not_empty(x, axes)
        out = P.reduce(x, how, axes)
        if keep_dim:
            return out
        return P.reshape(out, tuple(n for i, n in enumerate(x._shape) if i not in axes) or (1,))

    return formula


reduce_sum = _reduction("reduce_sum", "sum")
reduce_mean = _reduction("reduce_mean", "mean")
reduce_prod = _reduction("reduce_prod", "prod")
reduce_max = _reduction("reduce_max", "max")
reduce_min = _reduction("reduce_min", "min")
reduce_all = _reduction("reduce_all", "min", checks.booleans)
reduce_any = _reduction("reduce_any", "max", checks.booleans)


@operator("mean", paddle_scalar=True, shares_lod="")
def mean(x: Tensor) -> Tensor:
    checks.floats("X", x)
    return P.reshape(P.reduce(x, "mean", tuple(range(len(x._shape)))), (1,))


@operator("cumsum")
def cumsum(x: Tensor, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    checks.numbers("X", x)
    return running_sums(x, checks.axis(axis, len(x._shape)), exclusive, reverse)


def _mirrored(x: Tensor, axis: int) -> Tensor:
    return P.slice(x, P.along(x._shape, axis, range(x._shape[axis] - 1, -1, -1)))


def running_sums(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if x._place._infers_shapes:
        return P.blank(x, x._shape)
    length = x._shape[axis]

    def shifted(x: Tensor, by: int) -> Tensor:
        front, back = (P.along(x._shape, axis, range(i, i + length - by)) for i in (0, by))
        source, target = (back, front) if reverse else (front, back)
        return P.unslice(P.slice(x, source), x._shape, target)

    total, reach = shifted(x, 1) if exclusive and length else P.identity(x), 1
    if offered("running", total, axis):
        sums = P.running(_mirrored(total, axis) if reverse else total, "sum", axis)
        rule = partial(running_sums, axis=axis, reverse=not reverse)
        return P.with_gradients(_mirrored(sums, axis) if reverse else sums, [(total, rule)])
    # Each round adds the sums from twice as far back as the round before.
    while reach < length:
        total, reach = P.add(total, shifted(total, reach)), 2 * reach
    return total


def swap_with_last(x: Tensor, axis: int) -> Tensor:
    order = list(range(len(x._shape)))
    if axis == order[-1]:
        return x
    order[axis], order[-1] = order[-1], order[axis]
    return P.transpose(x, tuple(order))


def pick(x: Tensor, index: Tensor, what: str) -> Tensor:
    """The elements at `index` on the last axis; the other axes of the two agree."""
    rows = math.prod(x._shape[:-1])
    picked = P.gather(
        P.reshape(x, (rows, x._shape[-1], 1)), P.reshape(index, (rows, index._shape[-1])), what
    )
    return P.reshape(picked, index._shape)


def _arg_extreme(type: str, smallest: bool) -> Callable[..., Tensor]:
    @operator(type, paddle_axes=(6, 6), shares_lod="")
    def formula(x: Tensor, *, axis: int, keepdims: bool = False) -> Tensor:
        axis = checks.axis(axis, len(x._shape))
        _not_empty(x, [axis])
        others = [i for i in range(len(x._shape)) if i != axis]
        out = P.argmax(x if axis == len(others) else P.transpose(x, (*others, axis)), smallest)
        return P.reshape(out, (*x._shape[:axis], *(1,) * keepdims, *x._shape[axis + 1 :]))

    return formula


arg_max = _arg_extreme("arg_max", smallest=False)
arg_min = _arg_extreme("arg_min", smallest=True)


@operator("argsort", outputs="Out Indices")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    axis = checks.axis(axis, len(x._shape))
    rows = swap_with_last(x, axis)
    order = P.argsort(rows, descending)
    return swap_with_last(pick(rows, order, "argsort: order"), axis), swap_with_last(order, axis)


@operator("top_k", outputs="Out Indices", overrides={"K": "k"}, paddle_dtypes="floats")
def top_k(x: Tensor, *, k: int = 1) -> tuple[Tensor, Tensor]:
    checks.rank("X", x, 1, None, "at least one axis")
    if k < 1 or not P.may_fit(k, x._shape[-1]):
        raise ShapeError(f"k is {k}, expected 1 to {x._shape[-1]}, the length of X's last axis")
    if k == 1:
        best = P.argmax(x, False)
    elif offered("largest", x, len(x._shape) - 1) and 4 * k <= x._shape[-1]:
        best = P.largest(x, k)
    else:
        best = P.slice(P.argsort(x, True), P.along(x._shape, len(x._shape) - 1, P.whole(k)))
    return pick(P.detach(x), best, "top_k: order"), best


@operator(
    "accuracy",
    "Out Indices Label",
    "Accuracy Correct Total",
    paddle_dtypes="floats",
    reads_int64=True,
    paddle_scalar=True,
    own_dtype=True,
)
def accuracy(out: Tensor, indices: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.rank("Indices", indices, 2, 2, "[samples, k]")
    samples = indices._shape[0]
    checks.indices("Label", label)
    checks.shape("Label", label, (samples, 1), "for one class per sample")
    hits = P.cast(P.equal(indices, P.cast(label, INT64)), INT32)
    correct = P.reshape(P.reduce(hits, "sum", (0, 1)), (1,))
    share = P.divide(P.cast(correct, FLOAT32), max(samples, 1))
    return share, correct, P.full(out._place, (1,), samples, INT32)
