"""Cutting tensors along an axis and stacking them again, for formulas that go step by step."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.ops import primitives as P

_FEW_PIECES = 4


def part(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return P.slice(x, P.along(x._shape, axis, range(start, stop)))


def pieces_of(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    x = P.identity(x) if x._shared else x  # one copy rather than one per piece
    if len(lengths) > _FEW_PIECES:
        # A slice's gradient is as large as its source, so halving avoids a quadratic backward.
        front, back = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
        first, second = pieces_of(x, axis, [sum(front), sum(back)])
        return pieces_of(first, axis, front) + pieces_of(second, axis, back)
    pieces, start = [], 0
    for length in lengths:
        pieces.append(part(x, axis, start, start + length))
        start += length
    return pieces


def row(x: Tensor, index: int) -> Tensor:
    return P.reshape(part(x, 0, index, index + 1), x._shape[1:])


def rows(x: Tensor) -> list[Tensor]:
    return [P.reshape(piece, x._shape[1:]) for piece in pieces_of(x, 0, [1] * x._shape[0])]


def stacked(xs: Sequence[Tensor]) -> Tensor:
    return P.concat([P.reshape(x, (1, *x._shape)) for x in xs], 0)
