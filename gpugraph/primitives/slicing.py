"""Parts of a tensor along one axis, and stacks of them, for the formulas of all families."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import Index, Shape
from gpugraph.core.tensor import Tensor


def part(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return P.slice(x, P.along(x._shape, axis, P.span(start, stop - start)))


def row(x: Tensor, index: int) -> Tensor:
    return P.reshape(part(x, 0, index, index + 1), x._shape[1:])


def rows(x: Tensor) -> list[Tensor]:
    return [P.reshape(piece, x._shape[1:]) for piece in P.split(x, 0, [1] * x._shape[0])]


def stack_rows(xs: Sequence[Tensor]) -> Tensor:
    return P.concat([P.reshape(x, (1, *x._shape)) for x in xs], 0)


def in_c_order(x: Tensor) -> Tensor:
    """The same values, lying as the axes come. A vector can view no others, so they are copied."""
    return P.reshape(P.reshape(x, (math.prod(x._shape),)), x._shape)


def take(x: Tensor, axis: int, index: Tensor | NDArray[Any], what: str = "a position") -> Tensor:
    """The slices on `axis` at a vector of positions. `what` names those in an error."""
    if not isinstance(index, Tensor):
        index = P.constant(x._place, index.astype(np.int64))
    before, after, count = x._shape[:axis], x._shape[axis + 1 :], index._shape[0]
    table = P.reshape(x, (math.prod(before), x._shape[axis], math.prod(after)))
    positions = P.broadcast_to(P.reshape(index, (1, count)), (table._shape[0], count))
    return P.reshape(P.gather(table, positions, what), (*before, count, *after))


#: A tensor, and where it lies in a larger one.
_Piece = tuple[Tensor, Index]


def _side_by_side(pieces: list[_Piece], axis: int, length: int) -> Iterator[Tensor]:
    """As few tensors as it takes to hold pieces that differ on `axis` alone, with zeros between."""
    lanes: list[list[tuple[Tensor, range]]] = []
    for x, index in sorted(pieces, key=lambda piece: piece[1][axis].start):
        at = index[axis]
        free = (lane for lane in lanes if lane[-1][1].step == 1 and lane[-1][1].stop <= at.start)
        if at and at.step == 1 and (lane := next(free, None)):
            lane.append((x, at))
        else:
            lanes.append([(x, at)])
    some = pieces[0][0]

    def shape(n: int) -> Shape:
        return (*some._shape[:axis], n, *some._shape[axis + 1 :])

    for lane in lanes:
        if len(lane) == 1:
            yield P.unslice(lane[0][0], shape(length), P.along(shape(length), axis, lane[0][1]))
            continue
        parts, end = [], 0
        for x, at in lane:
            if at.start > end:
                parts.append(P.full(x._place, shape(at.start - end), 0, x._dtype))
            parts.append(x)
            end = at.stop
        if end < length:
            parts.append(P.full(some._place, shape(length - end), 0, some._dtype))
        yield P.concat(parts, axis)


def slices_gradient(g: Tensor, others: list[Tensor], saved: list[tuple[Shape, Index]]) -> Tensor:
    """The sum of the gradients of several slices of one tensor, of which `g` is the last."""
    shape, pieces = saved[0][0], [(x, at) for x, (_, at) in zip([*others, g], saved, strict=True)]
    if any(type(at) is not range for _, index in pieces for at in index):
        return functools.reduce(P.add, (P.unslice(x, shape, index) for x, index in pieces))
    for axis, length in enumerate(shape):
        if all(index[axis] == pieces[0][1][axis] for _, index in pieces):
            continue
        groups: dict[Index, list[_Piece]] = {}
        for x, index in pieces:
            rest = (*index[:axis], range(length), *index[axis + 1 :])
            groups.setdefault(rest, []).append((x, index))
        pieces = [
            (functools.reduce(P.add, _side_by_side(group, axis, length)), rest)
            for rest, group in groups.items()
        ]
    total, index = functools.reduce(P.add, (x for x, _ in pieces)), pieces[0][1]
    return total if index == tuple(map(range, shape)) else P.unslice(total, shape, index)
