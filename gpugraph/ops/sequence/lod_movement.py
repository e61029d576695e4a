"""Operators that move the rows of sequences: they join, cut, repeat, pad and reverse them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.sequence.layout import (
    Indices,
    Sequences,
    at_offsets,
    column,
    same_count,
    sequences,
)
from gpugraph.ops.sequence.lod import rows_among, rows_at
from gpugraph.ops.specs import any_rows, like_input, spec
from gpugraph.primitives.declare import Spec


def _per_sequence(name: str, x: Tensor, count: int) -> Indices:
    checks.indices(name, x)
    if x._shape != (count, 1):
        checks.shape(name, x, (count,), "for one number per sequence")
    return x._host().reshape(count).astype(INT64)


@operator("sequence_expand", "X Y", needs_lod=True, gradient_slots="X", result=any_rows)
def sequence_expand(x: Tensor, y: Tensor, *, ref_level: int = -1) -> Tensor:
    """Each row or sequence of `x`, once for each member of the matching group of `y`."""
    checks.rank("X", x, 1, None, "rows")
    own, levels = lod_of(x), lod_of(y)
    if len(own) > 1 or not -1 <= ref_level < len(levels) or not levels:
        raise ArgumentError(
            f"X has {len(own)} levels of LoD and Y {len(levels)}, expected at most one, and "
            f"level {ref_level}; feed a LoDTensor"
        )
    groups = at_offsets(levels[ref_level])
    count = len(own[0]) - 1 if own else x._shape[0]
    if count != groups.count:
        raise ShapeError(f"X has {count} groups, but Y has {groups.count}")
    if not own:
        return rows_at(x, groups.owner)
    given = sequences("X", x)
    return Sequences(given.lengths[groups.owner]).taken(x, given.starts[groups.owner])


@operator(
    "sequence_expand_as",
    "X Y",
    needs_lod=True,
    shares_lod="Y",
    gradient_slots="X",
    result=lambda x, y: spec(x._dtype, *y._shape[:1], *x._shape[1:]),
    saved_for=1,
)
def sequence_expand_as(x: Tensor, y: Tensor) -> Tensor:
    """Each row of `x`, once for each row of the matching sequence of `y`."""
    groups = sequences("Y", y, 1)
    checks.shape("X", x, (groups.count, *x._shape[1:]), "for one row per sequence of Y")
    return with_lod(rows_at(x, groups.owner), lod_of(y))


@operator("sequence_concat", "X*", needs_lod=True, result=lambda xs: any_rows(xs[0]), saved_for=1)
def sequence_concat(xs: Sequence[Tensor]) -> Tensor:
    """Each sequence of the first input, followed by the matching ones of the others."""
    parts = [sequences(f"X[{i}]", x, 1) for i, x in enumerate(xs)]
    for i, (x, part) in enumerate(zip(xs, parts, strict=True)):
        checks.same_dtype(f"X[{i}]", x, "X[0]", xs[0])
        checks.shape(f"X[{i}]", x, (part.rows, *xs[0]._shape[1:]), "for rows like those of X[0]")
        same_count(f"X[{i}]", part.count, "X[0]", parts[0].count)
    order = np.argsort(np.concatenate([part.owner for part in parts]), kind="stable")
    joined = Sequences(np.sum([part.lengths for part in parts], 0))
    return with_lod(rows_among(xs, order), joined.lod)


@operator(
    "sequence_slice",
    "X Offset Length",
    needs_lod=True,
    counts=True,
    result=any_rows,
    reads_int64=True,
    saved_for=1,
)
def sequence_slice(x: Tensor, offset: Tensor, length: Tensor) -> Tensor:
    given = sequences("X", x, 1)
    firsts = _per_sequence("Offset", offset, given.count)
    lengths = _per_sequence("Length", length, given.count)
    for at in np.flatnonzero((firsts < 0) | (lengths < 0) | (firsts + lengths > given.lengths)):
        raise OutOfRangeError(
            f"sequence {at} has {given.lengths[at]} rows, which do not include {lengths[at]} "
            f"from offset {firsts[at]}"
        )
    return Sequences(lengths).taken(x, given.starts + firsts)


@operator("sequence_reverse", outputs="Y", needs_lod=True, result=like_input, saved_for=1)
def sequence_reverse(x: Tensor) -> Tensor:
    given = sequences("X", x, 1)
    return with_lod(rows_at(x, given.starts[given.owner] + given.remaining), lod_of(x))


@operator(
    "sequence_reshape",
    needs_lod=True,
    result=lambda x, *, new_dim: spec(x._dtype, None, new_dim),
    saved_for=1,
)
def sequence_reshape(x: Tensor, *, new_dim: int) -> Tensor:
    checks.rank("X", x, 2, 2, "[rows, width]")
    checks.sizes("new_dim", [new_dim], 1)
    sizes = sequences("X", x, 1).lengths * x._shape[1]
    for at in np.flatnonzero(sizes % new_dim):
        raise ShapeError(f"sequence {at} has {sizes[at]} values, expected a multiple of {new_dim}")
    made = Sequences(sizes // new_dim)
    return with_lod(P.reshape(x, (made.rows, new_dim)), made.lod)


def _padded(x: Tensor, pad_value: Tensor, *, padded_length: int) -> list[Spec]:
    steps = None if padded_length == -1 else padded_length
    return [spec(x._dtype, None, steps, *x._shape[1:]), spec(INT64, None)]


@operator(
    "sequence_pad",
    "X PadValue",
    "Out Length",
    needs_lod=True,
    shares_lod="",
    gradient_slots="X",
    result=_padded,
    saved_for=1,
)
def sequence_pad(x: Tensor, pad_value: Tensor, *, padded_length: int = -1) -> tuple[Tensor, Tensor]:
    given = sequences("X", x, 1)
    checks.same_dtype("PadValue", pad_value, "X", x)
    if pad_value._shape != (1,):
        checks.shape("PadValue", pad_value, x._shape[1:], "like a row of X, or else [1]")
    steps = given.longest if padded_length == -1 else padded_length
    if steps < given.longest:
        raise ArgumentError(f"maxlen is {steps}, but the longest sequence has {given.longest} rows")
    index = np.full(given.count * steps, given.rows)
    index[given.owner * steps + given.position] = np.arange(given.rows)
    padding = P.broadcast_to(P.detach(pad_value), (1, *x._shape[1:]))
    return rows_among([x, padding], index.reshape(given.count, steps)), given.length_tensor(x)


@operator(
    "sequence_unpad",
    "X Length",
    needs_lod=True,
    counts=True,
    shares_lod="",
    lod_level=fixed_levels(Out=1),
    result=lambda x, length: spec(x._dtype, None, *x._shape[2:] or [1]),
    reads_int64=True,
    saved_for=1,
)
def sequence_unpad(x: Tensor, length: Tensor) -> Tensor:
    checks.rank("X", x, 2, None, "[sequences, steps, ...]")
    batch, steps, *rest = x._shape
    lengths = _per_sequence("Length", length, batch)
    for found in lengths[(lengths < 0) | (lengths > steps)]:
        raise OutOfRangeError(f"Length holds {found}, expected 0 to {steps}, the steps of X")
    return Sequences(lengths).unpadded(x if rest else P.reshape(x, (batch, steps, 1)))


def _enumerated(x: Tensor, *, win_size: int, **_: Any) -> Spec:
    return spec(x._dtype, *x._shape[:1], win_size)


@operator("sequence_enumerate", needs_lod=True, result=_enumerated, saved_for=1)
def sequence_enumerate(x: Tensor, *, win_size: int, pad_value: int = 0) -> Tensor:
    """For each token, itself and those that follow."""
    checks.indices("X", x)
    column("X", x)
    checks.sizes("win_size", [win_size], 1)
    given = sequences("X", x)
    out = given.windows(P.reshape(x, (given.rows,)), 0, win_size, pad_value)
    return with_lod(out, lod_of(x))


@operator("sequence_erase", needs_lod=True, on_host=True, result=any_rows, saved_for=1)
def sequence_erase(x: Tensor, *, tokens: Sequence[int]) -> Tensor:
    checks.indices("X", x)
    column("X", x)
    kept = ~np.isin(x._host().ravel(), tokens)
    lod = lod_of(x)[:-1] + sequences("X", x).where(kept).lod
    return with_lod(rows_at(x, np.flatnonzero(kept)), lod)


@operator(
    "filter_by_instag",
    "Ins Ins_tag Filter_tag",
    "Out LossWeight",
    needs_lod=True,
    on_host=True,
    shares_lod="",
    result=lambda x, *_, **__: [any_rows(x), spec(x._dtype, None, 1)],
    reads_int64=True,
    lod_level=fixed_levels(Out=1, LossWeight=1),
    side_outputs="IndexMap",
    saved_for=1,
)
def filter_by_instag(
    x: Tensor, tags: Tensor, wanted: Tensor, *, is_lod: bool, out_val_if_empty: int = 0
) -> tuple[Tensor, Tensor]:
    checks.rank("Ins", x, 2, 2, "[rows, features]")
    checks.indices("Ins_tag", tags)
    checks.indices("Filter_tag", wanted)
    column("Ins_tag", tags)
    given = sequences("Ins", x) if is_lod else Sequences([1] * x._shape[0])
    tagged = sequences("Ins_tag", tags)
    same_count("Ins_tag", tagged.count, "Ins", given.count)
    chosen = np.flatnonzero(tagged.where(np.isin(tags._host().ravel(), wanted._host())).lengths)
    each = Sequences([1] * max(len(chosen), 1))
    weights = with_lod(P.full(x._place, (each.count, 1), min(len(chosen), 1), x._dtype), each.lod)
    if len(chosen):
        return Sequences(given.lengths[chosen]).taken(x, given.starts[chosen]), weights
    filler = P.full(x._place, (1, x._shape[1]), out_val_if_empty, x._dtype)
    return with_lod(filler, each.lod), weights


@operator(
    "sequence_scatter",
    "X Ids Updates",
    needs_lod=True,
    shares_lod="",
    result=like_input,
    reads_int64=True,
    saved_for=1,
)
def sequence_scatter(x: Tensor, ids: Tensor, updates: Tensor) -> Tensor:
    """`x`, with each sequence of updates added to its row at the matching ids."""
    given = sequences("Ids", ids, 1)
    checks.indices("Ids", ids)
    column("Ids", ids)
    checks.same_dtype("Updates", updates, "X", x)
    checks.shape("Updates", updates, ids._shape, "like Ids")
    checks.shape("X", x, (given.count, *x._shape[1:]), "for one row per sequence of Ids")
    width, what = math.prod(x._shape[1:]), "sequence_scatter: Ids"
    # The lookup refuses an id that would reach into another row.
    columns = rows_at(P.positions(x._place, width, INT64), P.reshape(ids, (1, given.rows)), what)
    at = P.add(columns, P.constant(x._place, given.owner * width))
    added = P.scatter_add(P.reshape(updates, (1, given.rows, 1)), at, given.count * width, what)
    return P.add(x, P.reshape(added, x._shape))
