"""Where the sequences of a LoD lie among a tensor's rows, as index tables on the host.

The tables follow from the LoD alone, so a formula that gathers by them can be planned for that LoD.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64
from gpugraph.core.lod import Lod, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.sequence.lod import rows_among, rows_at

Indices = NDArray[Any]

#: Padding may multiply a batch's rows by this, or fill so many, before the batch is parted.
_MOST_PADDING, _FEW_CELLS = 8, 1 << 14


class Sequences:
    """Consecutive runs of rows. Nobody changes its arrays, since operators share them."""

    def __init__(self, lengths: Sequence[int] | Indices) -> None:
        self.lengths = np.asarray(lengths, INT64)
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.count, self.rows = len(self.lengths), int(self.lengths.sum())
        self.longest = int(self.lengths.max(initial=0))

    @cached_property
    def lod(self) -> Lod:
        return ((0, *self.ends.tolist()),)

    @cached_property
    def owner(self) -> Indices:
        """Each row's sequence."""
        return np.repeat(np.arange(self.count), self.lengths)

    @cached_property
    def position(self) -> Indices:
        """Each row's step in its sequence."""
        return np.arange(self.rows) - self.starts[self.owner]

    @cached_property
    def remaining(self) -> Indices:
        """How many rows follow each in its sequence."""
        found: Indices = self.lengths[self.owner] - 1 - self.position
        return found

    def taken(self, x: Tensor, firsts: Indices) -> Tensor:
        """These sequences, filled with the rows of `x` from each one's row in `firsts` on."""
        index = np.repeat(firsts - self.starts, self.lengths) + np.arange(self.rows)
        return with_lod(rows_at(x, index), self.lod)

    def where(self, kept: Indices) -> Sequences:
        """What is left of the sequences, given whether each row is kept."""
        return Sequences(np.bincount(self.owner[kept], minlength=self.count))

    def length_tensor(self, like: Tensor) -> Tensor:
        return P.constant(like._place, self.lengths)

    def padded(self, x: Tensor) -> Tensor:
        """The rows of `x` as [sequences, steps, ...], with zeros after each one's end."""
        steps = max(self.longest, 1)
        cells = summed_at(x, self.owner * steps + self.position, self.count * steps)
        return P.reshape(cells, (self.count, steps, *x._shape[1:]))

    def unpadded(self, x: Tensor) -> Tensor:
        """The rows that `padded` would make `x` from."""
        batch, steps, *rest = x._shape
        return self.taken(P.reshape(x, (batch * steps, *rest)), np.arange(batch) * steps)

    def windows(self, x: Tensor, start: int, length: int, fill: int = 0) -> Tensor:
        """[rows, length, ...]: for each row, those from `start` rows after it, or else `fill`."""
        shifts = np.arange(start, start + length)
        inside = (-self.position[:, None] <= shifts) & (shifts <= self.remaining[:, None])
        filled = [x, P.full(x._place, (1, *x._shape[1:]), fill, x._dtype)]
        return rows_among(
            filled, np.where(inside, np.arange(self.rows)[:, None] + shifts, self.rows)
        )


def by_length(
    run: Callable[..., Sequence[Tensor]], by_row: int, *inputs: tuple[Sequences, Tensor]
) -> Sequence[Tensor]:
    """`run(sequences, tensor, ...)`, for a `run` that pads. Sequences of very different lengths in
    the first input go to separate calls, or one long one would cost its length for all.

    The first `by_row` results have a row for each of that input's, and the rest for each sequence.
    """
    given = inputs[0][0]
    if given.count * given.longest <= max(_MOST_PADDING * (given.rows + given.count), _FEW_CELLS):
        return run(*(each for pair in inputs for each in pair))
    bands, found = np.frexp(given.lengths)[1] // 2, []
    for band in np.unique(bands):
        chosen, arguments = bands == band, list[Any]()
        for own, x in inputs:
            some = Sequences(own.lengths[chosen])
            arguments += some, some.taken(x, own.starts[chosen])
        found.append(run(*arguments))
    rows, places = (np.argsort(np.argsort(x, kind="stable")) for x in (bands[given.owner], bands))
    return [
        rows_at(P.concat(list(parts), 0), rows if i < by_row else places)
        for i, parts in enumerate(zip(*found, strict=True))
    ]


def summed_at(x: Tensor, index: Indices, count: int) -> Tensor:
    """`count` rows, each the sum of those of `x` that `index` sends to it."""
    rows, *rest = x._shape
    where = P.constant(x._place, index.reshape(1, rows))
    total = P.scatter_add(P.reshape(x, (1, rows, math.prod(rest))), where, count, "a row")
    return P.reshape(total, (count, *rest))


# The layers of a network all see one batch's LoD.
@lru_cache(maxsize=16)
def at_offsets(offsets: tuple[int, ...]) -> Sequences:
    lengths = np.diff(np.array(offsets, INT64))
    if offsets[:1] != (0,) or lengths.min(initial=0) < 0:
        raise ShapeError(f"a LoD has the offsets {list(offsets)}, expected them to ascend from 0")
    return Sequences(lengths)


def sequences(name: str, x: Tensor, most_levels: int | None = None) -> Sequences:
    """Those that the last level of the LoD of `x` marks out."""
    checks.rank(name, x, 1, None, "rows")
    if not (lod := lod_of(x)):
        raise ArgumentError(
            f"{name} has no LoD to say where its sequences start; feed a LoDTensor, or give it "
            "one with lod_reset"
        )
    if most_levels is not None and len(lod) > most_levels:
        raise ArgumentError(f"{name} has {len(lod)} levels of LoD, expected {most_levels}")
    found = at_offsets(lod[-1])
    if found.rows != x._shape[0]:
        raise ShapeError(f"{name} has {x._shape[0]} rows, but its LoD ends at {found.rows}")
    return found


def same_count(name: str, found: int, other: str, expected: int) -> None:
    if found != expected:
        raise ShapeError(f"{name} has {found} sequences, expected {expected} like {other}")


def same_lengths(name: str, x: Tensor, other: str, expected: Sequences) -> None:
    """`x` has a row for each of those sequences' rows, and no LoD that says otherwise."""
    checks.shape(name, x, (expected.rows, *x._shape[1:]), f"for the rows of {other}")
    if (lod := lod_of(x)) and lod[-1] != expected.lod[0]:
        raise ShapeError(
            f"the sequences of {name} start at {list(lod[-1])}, expected {list(expected.lod[0])} "
            f"like those of {other}"
        )


def column(name: str, x: Tensor) -> None:
    checks.shape(name, x, (*x._shape[:1], 1)[: max(len(x._shape), 1)], "for one value a row")


def token_rows(name: str, x: Tensor) -> tuple[Sequences, Tensor]:
    """The sequences of a column of integers, and those as a vector."""
    checks.indices(name, x)
    column(name, x)
    found = sequences(name, x)
    return found, P.reshape(x, (found.rows,))
