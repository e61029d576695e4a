"""The operators that step through the sequences of a LoD, longest first, or part them by a mask.

A rank table is a tensor without elements, whose LoD ends with the level that it ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT32, INT64
from gpugraph.core.lod import Lod, joined_lod, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, DTypeError, ShapeError
from gpugraph.graph.control import _array, _position, written_items
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.sequence.layout import Indices, Sequences, at_offsets
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.specs import any_rows, spec
from gpugraph.ops.tensor import shapes


class Ranking:
    def __init__(self, sequences: Sequences) -> None:
        self.sequences = sequences
        self.order = np.argsort(-sequences.lengths, kind="stable")
        #: For each step, how many sequences have it.
        self.sizes: list[int] = np.bincount(sequences.position).tolist()

    @cached_property
    def packing(self) -> Indices:
        """The members of the sequences, step by step."""
        steps = Sequences(self.sizes)
        found: Indices = self.sequences.starts[self.order][steps.position] + steps.owner
        return found


@lru_cache(maxsize=16)
def _ranking(offsets: tuple[int, ...]) -> Ranking:
    return Ranking(at_offsets(offsets))


def ranking(table: Tensor) -> Ranking:
    if not (lod := lod_of(table)):
        raise ArgumentError("RankTable is no result of lod_rank_table")
    return _ranking(lod[-1])


def _count(x: Tensor, level: int = 0) -> int:
    """Of the sequences at that level. Below the last level, each row counts as one."""
    checks.rank("X", x, 1, None, "rows")
    lod = lod_of(x)
    if lod and lod[-1][-1] != x._shape[0]:
        raise ShapeError(f"X has {x._shape[0]} rows, but its LoD ends at {lod[-1][-1]}")
    return len(lod[level]) - 1 if level < len(lod) else x._shape[0]


def _picked(x: Tensor, chosen: Indices, level: int = 0) -> Tensor:
    """Those sequences of a level, with the levels from there on."""
    lod: Lod = ()
    for each in map(at_offsets, lod_of(x)[level:]):
        kept = Sequences(each.lengths[chosen])
        chosen, lod = each.starts[chosen][kept.owner] + kept.position, lod + kept.lod
    return with_lod(rows_at(x, chosen), lod)


def _inverse(order: Indices) -> Indices:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


def _window(lod: Lod, start: int, end: int) -> tuple[Lod, int]:
    """The LoD of those outermost sequences, and how many rows they have."""
    levels = []
    for offsets in lod:
        levels.append(tuple(n - offsets[start] for n in offsets[start : end + 1]))
        start, end = offsets[start], offsets[end]
    return tuple(levels), end - start


def parts(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Consecutive runs of so many outermost sequences, or rows."""
    if not (lod := lod_of(x)):
        return P.split(x, 0, sizes)
    windows = [_window(lod, *ends) for ends in pairwise(Sequences(sizes).lod[0])]
    pieces = P.split(x, 0, [rows for _, rows in windows])
    return [with_lod(piece, own) for piece, (own, _) in zip(pieces, windows, strict=True)]


def joined(steps: Sequence[Tensor]) -> Tensor:
    return with_lod(shapes.concat(steps, axis=0), joined_lod(steps))


def leading(x: Tensor, count: int) -> Tensor:
    """`x` itself, or its first `count` outermost sequences or rows."""
    if (found := _count(x)) == count:
        return x
    if found < count:
        raise ShapeError(
            f"a memory or static input has {found} rows or sequences, expected at least {count}"
        )
    lod, rows = _window(lod_of(x), 0, count)
    return with_lod(P.slice(x, (range(rows), *map(range, x._shape[1:]))), lod)


def packed(x: Tensor, table: Tensor) -> Tensor:
    """The members of the table's sequences, step by step."""
    level, ranked = len(lod_of(table)), ranking(table)
    if lod_of(x)[level - 1 : level] != ranked.sequences.lod or (
        _count(x, level) != ranked.sequences.rows
    ):
        raise ShapeError(
            f"an input has {x._shape[0]} rows and the LoD {list(map(list, lod_of(x)))}, expected "
            f"sequences that start at {list(lod_of(table)[-1])} like those that were ranked"
        )
    return _picked(x, ranked.packing, level)


def unpacked(x: Tensor, table: Tensor) -> Tensor:
    """What `packed` would make `x` from."""
    order = ranking(table).packing
    if _count(x) != len(order):
        raise ShapeError(
            f"the steps have {_count(x)} rows or sequences in all, expected {len(order)}: one for "
            "each sequence that is still running"
        )
    out = _picked(x, _inverse(order))
    return with_lod(out, lod_of(table) + lod_of(out))


def _shifted(by: int) -> Any:
    return lambda levels, _: {"Out": max(levels["X"][0] + by, 0)}


_FACTS: dict[str, Any] = {"shares_lod": "", "needs_lod": True, "saved_for": 1}
_ROWS: dict[str, Any] = _FACTS | {"result": any_rows}


@operator("lod_rank_table", result=lambda x, **_: spec(FLOAT32, 0), **_FACTS)
def lod_rank_table(x: Tensor, *, level: int = 0) -> Tensor:
    if not 0 <= level < len(lod := lod_of(x)):
        raise ArgumentError(
            f"X has {len(lod)} levels of LoD, expected level {level} to mark its sequences; feed "
            "a LoDTensor"
        )
    return with_lod(P.constant(x._place, np.zeros(0, FLOAT32)), lod[: level + 1])


@operator("max_sequence_len", "RankTable", result=lambda _: spec(INT64, 1), **_FACTS)
def max_sequence_len(table: Tensor) -> Tensor:
    return P.constant(table._place, np.array([len(ranking(table).sizes)], INT64))


@operator("lod_tensor_to_array", "X RankTable", lod_level=_shifted(-1), **_ROWS)
def lod_tensor_to_array(x: Tensor, table: Tensor) -> Tensor:
    return _array(table, parts(packed(x, table), ranking(table).sizes))


@operator("array_to_lod_tensor", "X RankTable", lod_level=_shifted(1), **_ROWS)
def array_to_lod_tensor(array: Tensor, table: Tensor) -> Tensor:
    return unpacked(joined(written_items(array)), table)


@operator("shrink_rnn_memory", "X RankTable I", lod_level=_shifted(0), **_ROWS)
def shrink_rnn_memory(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    sizes = [*ranking(table).sizes, 0]
    out = leading(x, sizes[_position("I", index, len(sizes))])
    return with_lod(P.identity(out), lod_of(out))


@operator("reorder_lod_tensor_by_rank", "X RankTable", lod_level=_shifted(0), **_ROWS)
def reorder_lod_tensor_by_rank(x: Tensor, table: Tensor) -> Tensor:
    if _count(x) != len(order := ranking(table).order):
        raise ShapeError(f"X has {_count(x)} rows or sequences, expected {len(order)} as ranked")
    return _picked(x, order)


def _sides(mask: Tensor, x: Tensor, level: int) -> tuple[Indices, Indices]:
    """Where the mask holds, and where it does not."""
    if mask._dtype.kind != "b":
        raise DTypeError(f"Mask is {mask._dtype}, expected bool")
    if len(holds := mask._host().ravel()) != _count(x, level):
        raise ShapeError(
            f"Mask has {len(holds)} elements, expected {_count(x, level)}: one for each row or "
            "sequence of X"
        )
    return np.flatnonzero(holds), np.flatnonzero(~holds)


@operator(
    "split_lod_tensor",
    "X Mask",
    "OutTrue OutFalse",
    on_host=True,
    result=lambda x, *_, **__: [any_rows(x)] * 2,
    lod_level=lambda levels, _: dict.fromkeys(("OutTrue", "OutFalse"), levels["X"][0]),
    **_FACTS,
)
def split_lod_tensor(x: Tensor, mask: Tensor, *, level: int = 0) -> tuple[Tensor, Tensor]:
    true, false = _sides(mask, x, level)
    return _picked(x, true, level), _picked(x, false, level)


@operator(
    "merge_lod_tensor",
    "X Mask InTrue InFalse",
    on_host=True,
    result=lambda x, mask, true, *_, **__: any_rows(true),
    lod_level=lambda levels, _: {"Out": levels["InTrue"][0]},
    **_FACTS,
)
def merge_lod_tensor(
    x: Tensor, mask: Tensor, true: Tensor, false: Tensor, *, level: int = 0
) -> Tensor:
    sides, taken = _sides(mask, x, level), []
    for name, side, y in zip(("InTrue", "InFalse"), sides, (true, false), strict=True):
        if len(side) and _count(y) != len(side):
            raise ShapeError(f"{name} has {_count(y)} rows or sequences, expected {len(side)}")
        taken += [y] if len(side) else []
    out = _picked(joined(taken or [true]), _inverse(np.concatenate(sides)))
    return with_lod(out, lod_of(x)[:level] + lod_of(out))
