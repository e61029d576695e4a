"""Levels of detail (LoD): which rows of a tensor belong to which sequence or image.

A LoD is host data like a shape, in a slot that stays unset on other tensors. Only the operators
that make or need one touch it, so that the others pay nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from gpugraph.core.tensor import Tensor

#: For each level, where its groups start in the next, and where the last ends.
Lod = tuple[tuple[int, ...], ...]


class Holder:
    """Base class of LoDTensor, which may be given wherever a program takes an input."""

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError


def lod_of(x: object) -> Lod:
    return getattr(x, "_lod", ())


def with_lod(x: Tensor, lod: Lod) -> Tensor:
    """Give `x` itself that LoD."""
    x._lod = lod
    return x


def from_lengths(*levels: Iterable[int]) -> Lod:
    return tuple((0, *accumulate(map(int, level))) for level in levels)


def is_valid(lod: Lod, rows: int | None) -> bool:
    """Whether each level ascends from 0 to the size of the next, and the last to `rows`."""
    ends = [*(len(level) - 1 for level in lod[1:]), rows]
    return all(
        len(level) > 1
        and level[0] == 0
        and end in (None, level[-1])
        and all(a <= b for a, b in pairwise(level))
        for level, end in zip(lod, ends, strict=False)
    )


def joined_lod(xs: Sequence[Tensor]) -> Lod:
    """That of the rows of all, one after another; none unless they have equally many levels."""
    lods = [lod_of(x) for x in xs]
    if len({len(lod) for lod in lods}) > 1:
        return ()
    by_level = zip(*lods, strict=True)
    return from_lengths(
        *([b - a for level in levels for a, b in pairwise(level)] for levels in by_level)
    )


def inherit(outputs: Iterable[Tensor], inputs: Sequence[Tensor]) -> None:
    """Give each output that has no LoD that of the first input with as many rows."""
    for out in outputs:
        if not lod_of(out):
            for x in inputs:
                if (lod := lod_of(x)) and out._shape[:1] == x._shape[:1]:
                    out._lod = lod
                    break
