"""Runs a recurrent cell along sequences that step together, longest first.

A small cell costs far more in Python than in kernels, and no plan of a whole run fits lengths that
change. So the steps go in chunks of a few shapes, each replayed from a plan. A chunk's gradient has
a plan too, which computes the chunk again, so that nothing but the states is kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.base import Backend
from gpugraph.core.modes import recording, state
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.slicing import part

Tensors = Sequence[Tensor]
#: `(settings, sizes, fed, states, weights)` gives the states after each step. A step takes the next
#: so many rows of `fed`, and as many of the first rows of each state.
Steps = Callable[[Any, Sequence[int], Tensor, Tensors, Tensors], Sequence[Tensors]]

_LONGEST_CHUNK, _SHORTEST_CHUNK = 16, 4
#: With more multiplications a step, a CPU loses more to padding and repeating than it saves.
_SMALL_STEP = 2_000_000


class Cell(NamedTuple):
    steps: Steps
    settings: Hashable
    state_count: int


class Hooks:
    """What graph/chunks.py provides."""

    #: `(function, key, inputs)` is `function(key, inputs)` off the tape, from a plan if it recurs.
    replayed: Callable[..., list[Tensor]] | None = None
    #: `(seeds, inputs)` gives each input's gradient, from pairs of an output and its gradient.
    gradients: Callable[..., list[Tensor]]


def _rows(x: Tensor, index: NDArray[Any]) -> Tensor:
    count, width = len(index), x._shape[1]
    where = P.constant(x._place, index.astype(np.int64).reshape(1, count))
    return P.reshape(P.gather(P.reshape(x, (1, *x._shape)), where, "a row"), (count, width))


def _rounded(rows: int) -> int:
    """Up to one of four sizes between two powers of two, and from 4 on to a multiple of 4."""
    unit = 1 if rows <= 2 else max(4, 1 << (rows - 1).bit_length() >> 3)
    return -(-rows // unit) * unit


def _chunks(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The steps and the rows of each."""
    found, start = [], 0
    while (left := len(sizes) - start) > 0:
        length = min(_LONGEST_CHUNK, max(_SHORTEST_CHUNK, 1 << (left - 1).bit_length()))
        found.append((length, _rounded(sizes[start])))
        start += length
    return found


def _joined(steps: Sequence[Tensors]) -> list[Tensor]:
    if len(steps) == 1:
        return list(steps[0])
    return [P.concat(list(column), 0) for column in zip(*steps, strict=True)]


def _stepped(cell: Cell, inputs: Tensors) -> Sequence[Tensors]:
    fed, states, weights = (
        inputs[0],
        inputs[1 : 1 + cell.state_count],
        inputs[1 + cell.state_count :],
    )
    rows = states[0]._shape[0]
    return cell.steps(cell.settings, [rows] * (fed._shape[0] // rows), fed, states, weights)


def _chunk(cell: Cell, inputs: Tensors) -> list[Tensor]:
    return _joined(_stepped(cell, inputs))


def _chunk_gradients(cell: Cell, given: Tensors) -> list[Tensor]:
    """Takes the gradients of the first state at each step and of the last states, then inputs."""
    every, lasts, inputs = given[0], given[1 : 1 + cell.state_count], given[1 + cell.state_count :]
    inputs = [P.detach(x) for x in inputs]
    for x in inputs:
        x.stop_gradient = False
    with recording(True):
        steps = _stepped(cell, inputs)
    shares = P.split(every, 0, [lasts[0]._shape[0]] * len(steps))
    seeds = [*zip((x[0] for x in steps), shares, strict=True), *zip(steps[-1], lasts, strict=True)]
    return Hooks.gradients(seeds, inputs)


def _resized(x: Tensor, rows: int) -> Tensor:
    """Its first rows, or all of them and then zeros."""
    if (more := rows - x._shape[0]) <= 0:
        return part(x, 0, 0, rows) if more else x
    return P.concat([x, P.full(x._place, (more, x._shape[1]), 0, x._dtype)], 0)


def _by_chunks(
    cell: Cell, chunks: Sequence[tuple[int, int]], fed: Tensor, first: Tensors, weights: Tensors
) -> list[Tensor]:
    replayed, lengths = Hooks.replayed, [length * rows for length, rows in chunks]
    assert replayed is not None
    # The gradients read these later, when an optimizer may have changed the tensors themselves.
    first, weights = [P.identity(x) for x in first], [P.identity(x) for x in weights]
    calls: list[Tensors] = []
    results: list[Tensors] = []
    with recording(False):
        states = [P.detach(_resized(x, chunks[0][1])) for x in first]
        constants = [P.detach(x) for x in weights]
        for (_, rows), piece in zip(chunks, P.split(fed, 0, lengths), strict=True):
            if results:
                start = calls[-1][0]._shape[0] - calls[-1][1]._shape[0]  # of the last step's rows
                states = [part(x, 0, start, start + rows) for x in results[-1]]
            calls.append([piece, *states, *constants])
            results.append(replayed(_chunk, cell, calls[-1]))
        outputs = _joined(results)
    if not state.recording:
        return outputs
    count, inputs = cell.state_count, [fed, *first, *weights]

    @functools.lru_cache(maxsize=1)  # each input asks in turn
    def gradients(g: Tensor) -> list[Tensor]:
        if state.recording:  # they will be differentiated again
            own, sizes = list(map(P.identity, inputs)), [n for k, n in chunks for _ in range(k)]
            starts = [_resized(x, sizes[0]) for x in own[1 : 1 + count]]
            steps = cell.steps(cell.settings, sizes, own[0], starts, own[1 + count :])
            return Hooks.gradients([(_joined(steps)[0], g)], own)
        lasts: Tensors = [P.full(x._place, (0, x._shape[1]), 0, x._dtype) for x in first]
        pieces, totals = [], list[Tensor]()
        for call, share in zip(calls[::-1], P.split(g, 0, lengths)[::-1], strict=True):
            lasts = [_resized(x, call[1]._shape[0]) for x in lasts]
            piece, *rest = replayed(_chunk_gradients, cell, [share, *lasts, *call])
            lasts, shares = rest[:count], rest[count:]
            totals = list(map(P.add, totals, shares)) if totals else shares
            pieces.append(piece)
        starts = [_resized(g, x._shape[0]) for g, x in zip(lasts, first, strict=True)]
        return [P.concat(pieces[::-1], 0), *starts, *totals]

    rules = [(x, functools.partial(_item, gradients, i)) for i, x in enumerate(inputs)]
    return [P.with_gradients(outputs[0], rules), *outputs[1:]]


def _item(gradients: Callable[[Tensor], Tensors], index: int, g: Tensor) -> Tensor:
    return gradients(g)[index]


def _is_chunked(sizes: Sequence[int], fed: Tensor, weights: Tensors) -> bool:
    backend = fed._place._backend
    if Hooks.replayed is None or not isinstance(backend, Backend) or len(sizes) < _SHORTEST_CHUNK:
        return False
    if state.capture is not None or state.amp is not None or not sizes[0]:
        return False
    work = sum(sizes) / len(sizes) * sum(x._data.size for x in weights)
    return work < _SMALL_STEP or not backend.has_cheap_calls


def scan(
    cell: Cell,
    sizes: Sequence[int],
    fed: Tensor,
    places: NDArray[Any] | None,
    states: Tensors,
    weights: Tensors,
    is_bounded: bool,
) -> list[Tensor]:
    """Each state after each row of `fed`. Only the first passes on a gradient.

    `sizes` has the rows of each step, and `places` where each row comes in that order,
    unless it is there already.
    If the cell `is_bounded`, its states stay finite whatever it is fed, so steps may be padded.
    """
    chunks = _chunks(sizes) if is_bounded and _is_chunked(sizes, fed, weights) else []
    if places is None:
        if not chunks:  # which also serves lengths that are not known
            first, *others = _joined(cell.steps(cell.settings, sizes, fed, states, weights))
            return [first, *map(P.detach, others)]
        if all(rows == sizes[-1] for _, rows in chunks):  # all padding comes last
            padded_fed = _resized(fed, sum(length * rows for length, rows in chunks))
            found = _by_chunks(cell, chunks, padded_fed, states, weights)
            return [_resized(x, fed._shape[0]) for x in found]
        places = np.arange(sum(sizes))
    total = len(places)
    if chunks:
        padded = np.repeat([rows for _, rows in chunks], [length for length, _ in chunks])
        total, spare = int(padded.sum()), padded[: len(sizes)] - sizes
        places = places + np.repeat(np.cumsum(spare) - spare, sizes)[places]
    sources = np.zeros(total, np.int64)
    sources[places] = np.arange(len(places))
    packed = _rows(fed, sources)
    if chunks:
        first, *others = _by_chunks(cell, chunks, packed, states, weights)
    else:
        first, *others = _joined(cell.steps(cell.settings, sizes, packed, states, weights))
    return [_rows(first, places), *(_rows(P.detach(x), places) for x in others)]
