"""Operators that compute along the sequences of a LoD: pooling, softmax and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError
from gpugraph.ops import checks
from gpugraph.ops.declare import OPERATORS, operator
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.sequence.layout import Sequences, by_length, column, sequences, summed_at
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.specs import any_rows, like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.upcasting import upcast

#: The power of its length by which each of these poolings divides a sequence's sum.
_SUMS = {"SUM": 0.0, "SQRT": 0.5, "AVERAGE": 1.0}


def _maxima(x: Tensor, given: Sequences) -> Tensor:
    """As in Paddle, the first of several maxima gets the whole gradient."""
    rows, width = x._shape
    spans = np.stack([given.starts, np.ones_like(given.starts), given.lengths], 1)
    found = P.region_argmax(P.detach(x), P.constant(x._place, spans), rows)
    at = P.multiply_add(P.maximum(found, 0), width, P.positions(x._place, width, INT64))
    return rows_at(P.reshape(x, (rows * width,)), at)


def _pooled(x: Tensor, given: Sequences, pooltype: str) -> Tensor:
    """Of a matrix. An empty sequence's row is arbitrary."""
    if pooltype == "SUM" or not given.rows:
        return summed_at(x, given.owner, given.count)
    if pooltype in _SUMS:
        sums = summed_at(upcast(x), given.owner, given.count)
        divisors = np.maximum(given.lengths, 1)[:, None] ** _SUMS[pooltype]
        return P.cast(P.divide(sums, P.constant(x._place, divisors.astype(sums._dtype))), x._dtype)
    if pooltype == "MAX":
        return _maxima(x, given)
    chosen = given.starts if pooltype == "FIRST" else given.ends - 1
    return rows_at(x, np.minimum(np.maximum(chosen, 0), given.rows - 1))


@operator(
    "sequence_pool",
    needs_lod=True,
    shares_lod="",
    lod_level=lambda levels, _: {"Out": max(levels["X"][0] - 1, 0)},
    result=any_rows,
    side_outputs="MaxIndex",
    paddle_dtypes="float32",
    saved_for=1,
)
def sequence_pool(x: Tensor, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Tensor:
    """A row for each sequence of the last level, which the result's LoD lacks."""
    checks.one_of("pooltype", pooltype, *_SUMS, "MAX", "FIRST", "LAST")
    if pooltype not in ("FIRST", "LAST"):
        checks.floats("X", x)
    given, rest = sequences("X", x), x._shape[1:]
    out = _pooled(P.reshape(x, (given.rows, math.prod(rest))), given, pooltype)
    if not given.lengths.all():
        out = P.where(P.constant(x._place, given.lengths[:, None] > 0), out, pad_value)
    return with_lod(P.reshape(out, (given.count, *rest)), lod_of(x)[:-1])


@operator("sequence_softmax", needs_lod=True, result=like_input, saved_for=1)
def sequence_softmax(x: Tensor) -> Tensor:
    checks.floats("X", x)
    column("X", x)
    (shares,) = by_length(_shares, 1, (sequences("X", x), x))
    return with_lod(P.reshape(shares, x._shape), lod_of(x))


def _shares(given: Sequences, x: Tensor) -> list[Tensor]:
    scores = given.padded(P.reshape(x, (given.rows,)))
    live = P.constant(x._place, np.arange(scores._shape[1]) < given.lengths[:, None])
    lowest = float(np.finfo(x._dtype).min)
    return [given.unpadded(OPERATORS["softmax"].formula(P.where(live, scores, lowest)))]


@operator(
    "sequence_conv",
    "X Filter",
    needs_lod=True,
    result=lambda x, filters, **_: spec(x._dtype, *x._shape[:1], *filters._shape[1:]),
    precision="low",
    saved_for=1,
)
def sequence_conv(
    x: Tensor,
    filters: Tensor,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: int = 1,
) -> Tensor:
    """The filters times each row's window of neighbours, with zeros beyond its sequence."""
    if contextStride != 1:
        raise ArgumentError(f"the stride is {contextStride}, expected 1, as Paddle does")
    checks.floats("X", x)
    checks.same_dtype("X", x, "Filter", filters)
    checks.rank("X", x, 2, 2, "[rows, features]")
    checks.rank("Filter", filters, 2, 2, "[context * features, filters]")
    given, width = sequences("X", x), contextLength * x._shape[1]
    checks.shape("Filter", filters, (width, filters._shape[1]), f"for {contextLength} rows of X")
    windows = P.reshape(given.windows(x, contextStart, contextLength), (given.rows, width))
    return with_lod(P.matmul(windows, filters), lod_of(x))


def _windows(x: Tensor, *_: Any, kernels: Sequence[int], **__: Any) -> Spec:
    return spec(x._dtype, None, math.prod([*x._shape[1:2], *kernels]))


@operator(
    "im2sequence",
    "X Y?",
    needs_lod=True,
    shares_lod="",
    lod_level=fixed_levels(Out=1),
    gradient_slots="X",
    result=_windows,
    saved_for=1,
)
def im2sequence(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    kernels: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
    out_stride: Sequence[int] = (1, 1),
) -> Tensor:
    """A row for each window, and a sequence for each image.

    Only the top left of each image counts: its `sizes` over `out_stride`. As in Paddle, they do not
    apply to a lone image.
    """
    columns = OPERATORS["unfold"].formula(
        x, kernel_sizes=kernels, strides=strides, paddings=paddings, dilations=(1, 1)
    )
    batch, features, windows = columns._shape
    out = P.reshape(P.flip(columns), (batch * windows, features))
    if sizes is None or batch == 1:
        return with_lod(out, Sequences([windows] * batch).lod)
    checks.shape("Y", sizes, (batch, 2), "for each image's height and width")
    real = -(-sizes._host().astype(INT64) // checks.sizes("out_stride", out_stride, 1))
    if (real > x._shape[2:]).any():
        raise OutOfRangeError(f"Y gives the sizes {real.tolist()}, beyond {list(x._shape[2:])}")
    spare = np.add(paddings[:2], paddings[2:]) - kernels
    down, across = ((real + spare) // strides + 1).clip(0).T
    made, row = Sequences(down * across), (x._shape[3] + spare[1]) // strides[1] + 1
    line, place = np.divmod(made.position, across[made.owner])
    return with_lod(rows_at(out, made.owner * windows + line * row + place), made.lod)
