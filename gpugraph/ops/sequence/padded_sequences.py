"""Operators on padded batches of sequences, and the checks of their lengths.

Some also take rows with a LoD.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.base import Window
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.core.dtypes import INT32, INT64, numpy_dtype
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import numbers_in, operator
from gpugraph.ops.host import adopted, is_at_hand
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.sequence.layout import column, sequences, summed_at
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part


def length_column(lengths: Tensor, batch: int, steps: int, what: str) -> Tensor:
    """`lengths` as int64 of shape [batch, 1]. One that exceeds `steps` raises."""
    name = what.partition(": ")[2]
    checks.indices(name, lengths)
    if lengths._shape != (batch, 1):
        checks.shape(name, lengths, (batch,), "for one length per sequence")
    allowed = P.positions(lengths._place, steps + 1, INT64)
    return P.reshape(pick(allowed, P.reshape(lengths, (batch,)), what), (batch, 1))


def within(lengths: Tensor, steps: int) -> Tensor:
    """Which steps are no padding, for lengths whose last axis is 1."""
    return P.less(P.positions(lengths._place, steps, lengths._dtype), lengths)


def token_matrix(name: str, x: Tensor) -> Tensor:
    """Integers of shape [batch, steps], which may come with a last axis of 1."""
    checks.indices(name, x)
    if len(x._shape) < 2 or x._shape[2:] not in ((), (1,)):
        raise ShapeError(f"{name} has shape {list(x._shape)}, expected [batch, steps]")
    return P.reshape(x, x._shape[:2])


def _mask(x: Tensor, *, maxlen: int, out_dtype: int) -> Spec:
    given = not P.is_free(maxlen) and maxlen > 0  # a free one may turn out negative
    return spec(numpy_dtype(out_dtype), *x._shape, maxlen if given else None)


@operator(
    "sequence_mask", outputs="Y", overrides={"MaxLenTensor": "maxlen"}, result=_mask, shares_lod=""
)
def sequence_mask(x: Tensor, *, maxlen: int = -1, out_dtype: int) -> Tensor:
    checks.numbers("X", x)
    if maxlen == 0:
        raise ArgumentError("maxlen is 0, expected a positive number, or None for the longest")
    if maxlen < 0:
        maxlen = max(int(max(numbers_in("X", [x]), default=0)), 0)
    wide = x if x._dtype.itemsize >= 4 else P.cast(x, INT32)
    return P.cast(within(P.reshape(wide, (*x._shape, 1)), maxlen), numpy_dtype(out_dtype))


def _followed(chosen: NDArray[Any]) -> NDArray[Any]:
    """The beams of each path, a step at a time. One that does not exist is left to be refused."""
    steps, batch, beams = chosen.shape
    firsts = np.repeat(np.arange(batch) * beams, beams)
    cells = firsts + chosen.reshape(steps, -1).clip(0, beams - 1)
    read = [np.arange(batch * beams)]
    for step in cells[:0:-1]:
        read.append(step[read[-1]])
    at = np.array(read[::-1]) + np.arange(steps)[:, None] * (batch * beams)
    return np.reshape(chosen.take(at), chosen.shape)


@operator("gather_tree", "Ids Parents", result=like_input, shares_lod="")
def gather_tree(ids: Tensor, parents: Tensor) -> Tensor:
    checks.indices("Ids", ids)
    checks.indices("Parents", parents)
    checks.rank("Ids", ids, 3, 3, "[steps, batch, beams]")
    checks.shape("Parents", parents, ids._shape, "like Ids")
    if 0 in ids._shape:
        return P.identity(ids)
    (steps, batch, beams), place, what = ids._shape, ids._place, "gather_tree: Parents"
    last = P.broadcast_to(P.positions(place, beams, parents._dtype), (1, batch, beams))
    # For each cell of a step, the beam that the same cell of the next step came from.
    chosen = P.concat([part(parents, 0, 1, steps), last], 0)
    if is_at_hand(chosen):
        return pick(ids, adopted(chosen, _followed(chosen._data)), what)
    # `chosen` leads to each step from the one `reach` later. Every round doubles that.
    reach = 1
    while reach < steps - 1:
        early, late = part(chosen, 0, 0, steps - reach), part(chosen, 0, reach, steps)
        chosen = P.concat([pick(early, late, what), part(chosen, 0, steps - reach, steps)], 0)
        reach *= 2
    return pick(ids, chosen, what)


@operator("add_position_encoding", result=like_input)
def add_position_encoding(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    checks.floats("X", x)
    checks.rank("X", x, 2, 3, "[batch, steps, features], or rows with a LoD")
    features = x._shape[-1]
    if features % 2:
        raise ShapeError(f"X has {features} features, expected an even number")
    periods = np.geomspace(1, 1e4, features // 2) if features > 2 else np.full(features // 2, 1e4)
    steps = np.arange(x._shape[1]) if len(x._shape) == 3 else sequences("X", x).position
    angles = steps[:, None] / periods
    waves = beta * np.hstack([np.sin(angles), np.cos(angles)])
    return P.multiply_add(x, alpha, P.constant(x._place, waves.astype(x._dtype)))


@operator("row_conv", "X Filter", result=like_input, paddle_dtypes="float32", saved_for=1)
def row_conv(x: Tensor, weights: Tensor) -> Tensor:
    checks.floats("X", x)
    checks.same_dtype("X", x, "Filter", weights)
    checks.rank("X", x, 2, 3, "[batch, steps, features], or rows with a LoD")
    checks.rank("Filter", weights, 2, 2, "[context, features]")
    checks.shape("Filter", weights, (weights._shape[0], x._shape[-1]), "for X's features")
    context, features = weights._shape
    if not context or 0 in x._shape:
        return P.multiply(x, P.reduce(weights, "sum", (0,)))

    def convolved(batch: Tensor) -> Tensor:
        """A depthwise convolution over images of one row, which lie channels last."""
        images = P.transpose(
            P.reshape(batch, (batch._shape[0], 1, *batch._shape[1:])), (0, 3, 1, 2)
        )
        filters = P.reshape(P.flip(weights), (features, 1, 1, context))
        out = P.conv2d(images, filters, Window((1, context), after=(0, context - 1)), features)
        return P.reshape(P.transpose(out, CHANNELS_LAST), batch._shape)

    if len(x._shape) == 3:
        return convolved(x)
    # Rows of zeros keep each sequence from seeing the next.
    given = sequences("X", x)
    spaced = np.arange(given.rows) + given.owner * (context - 1)
    line = summed_at(x, spaced, length := int(spaced[-1]) + 1)
    out = P.reshape(convolved(P.reshape(line, (1, length, features))), line._shape)
    return with_lod(rows_at(out, spaced), lod_of(x))


def _aligned_by_lod(x: Tensor, blank: int, merge_repeated: bool) -> tuple[Tensor, Tensor]:
    """As in Paddle, a lone -1 stands for a batch of which nothing is left."""
    checks.indices("Input", x)
    given = sequences("Input", x)
    column("Input", x)
    tokens = x._host().ravel()
    kept = tokens != blank
    if merge_repeated:
        kept[1:] &= (tokens[1:] != tokens[:-1]) | (given.position[1:] == 0)
    left = given.where(kept)
    if left.rows:
        out = rows_at(P.reshape(x, (given.rows, 1)), np.flatnonzero(kept))
    else:
        out = P.full(x._place, (1, 1), -1, x._dtype)
    return with_lod(out, left.lod), P.constant(x._place, left.lengths[:, None].astype(x._dtype))


def _aligned(x: Tensor, lengths: Tensor | None = None, **_: Any) -> list[Spec]:
    if lengths is None:
        return [spec(x._dtype, None, 1)] * 2
    return [like_input(x), spec(x._dtype, *x._shape[:1], 1)]


def _aligned_levels(levels: Mapping[str, list[int]], _: Any) -> dict[str, int]:
    return {} if levels["InputLength"] else {"Output": 1}


@operator(
    "ctc_align",
    "Input InputLength?",
    "Output OutputLength",
    result=_aligned,
    shares_lod="",
    lod_level=_aligned_levels,
    saved_for=1,
)
def ctc_align(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    blank: int = 0,
    merge_repeated: bool = True,
    padding_value: int = 0,
) -> tuple[Tensor, Tensor]:
    if lengths is None:
        return _aligned_by_lod(x, blank, merge_repeated)
    tokens = token_matrix("Input", x)
    batch, steps = tokens._shape
    live = within(length_column(lengths, batch, steps, "ctc_align: InputLength"), steps)
    kept = P.logical_and(live, P.not_equal(tokens, blank))
    if merge_repeated and steps > 1:
        before = [P.full(x._place, (batch, 1), blank, x._dtype), part(tokens, 1, 0, steps - 1)]
        kept = P.logical_and(kept, P.not_equal(tokens, P.concat(before, 1)))
    flags = P.cast(kept, x._dtype)
    counts = P.reduce(flags, "sum", (1,))
    packed = pick(tokens, P.argsort(flags, True), "ctc_align: order")
    return P.reshape(P.where(within(counts, steps), packed, padding_value), x._shape), counts
