"""Sums and maxima over the paths through padded sequences, as backends/trellis.py defines them.

Each is one kernel where the backend has it, and else a formula that takes the steps one by one.
Lengths are int64 [batch, 1]. Results mean nothing for an empty sequence, or on padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops.fast_kernels import fast_primitive, offered
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.sequence.padded_sequences import within
from gpugraph.primitives import trellis
from gpugraph.primitives.scan import Cell, Tensors, scan
from gpugraph.primitives.slicing import part, rows

#: The logarithm of an impossible path's probability. Minus infinity would give NaN gradients.
IMPOSSIBLE = -1e30
#: Keeps a step on padding, which may have no way on, from dividing by zero.
_TINY = {FLOAT32: 1e-30, FLOAT64: 1e-300}
#: With no transition score beyond this, what underflows in float32 can never come to matter.
_MILD = 20.0


def largest(x: Tensor, axis: int = -1) -> Tensor:
    return P.reduce(P.detach(x), "max", (axis % len(x._shape),))


def _sum(x: Tensor, axis: int = -1) -> Tensor:
    return P.reduce(x, "sum", (axis % len(x._shape),))


def log_sum_exp(x: Tensor, axis: int = -1) -> Tensor:
    top = largest(x, axis)
    return P.add(top, P.log(_sum(P.exp(P.subtract(x, top)), axis)))


def _is_mild(transition: Tensor) -> bool:
    """Whether float32 will do. Only values on the host can tell without a wait."""
    values = transition._data
    return isinstance(values, np.ndarray) and values.dtype == FLOAT32 and abs(values).max() < _MILD


def _normalised(alpha: Tensor) -> Tensors:
    # Any divisor will do, as long as the total counts it. So it needs no gradient.
    norm = P.add(_sum(P.detach(alpha)), _TINY[alpha._dtype])
    return P.divide(alpha, norm), norm


def _crf_steps(
    settings: None, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    found = [states]
    for emitted in P.split(fed, 0, sizes):
        found.append(_normalised(P.multiply(P.matmul(found[-1][0], weights[0]), emitted)))
    return found[1:]


def _dense_formula(scores: Tensor, moves: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities are normalised at each step, which makes a step one matrix product. Float64
    keeps them from underflowing where the likeliest state is forbidden."""
    batch, steps, tags = scores._shape
    live = within(lengths, steps)
    dtype = FLOAT32 if _is_mild(moves) else FLOAT64
    scores = P.cast(P.where(P.reshape(live, (batch, steps, 1)), scores, 0), dtype)
    tops, factors = largest(scores), P.exp(P.cast(moves, dtype))
    between = part(factors, 0, 2, tags + 2)
    emitted = P.transpose(P.exp(P.subtract(scores, tops)), (1, 0, 2))
    emitted = P.reshape(emitted, (steps * batch, tags))
    opening, later = P.split(emitted, 0, [batch, (steps - 1) * batch])
    stacked, norms = first = _normalised(P.multiply(part(factors, 0, 0, 1), opening))
    if steps > 1:
        cell = Cell(_crf_steps, None, 2)
        rest = scan(cell, [batch] * (steps - 1), later, None, first, [between], is_bounded=True)
        stacked, norms = (P.concat(list(pair), 0) for pair in zip(first, rest, strict=True))
    ends = P.reshape(P.maximum(P.subtract(lengths, 1), 0), (batch,))
    lasts = rows_at(stacked, P.multiply_add(ends, batch, P.positions(live._place, batch, INT64)))
    ending = P.cast(P.log(_sum(P.multiply(lasts, part(factors, 0, 1, 2)))), FLOAT64)
    logs = P.cast(P.log(P.flip(P.reshape(norms, (steps, batch)))), FLOAT64)
    logs = P.add(logs, P.cast(P.reshape(tops, (batch, steps)), FLOAT64))
    shares = P.transpose(P.reshape(P.detach(stacked), (steps, batch, tags)), (1, 0, 2))
    return P.add(ending, _sum(P.where(live, logs, 0))), shares


def _banded_formula(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    """The batch is the last axis here, so that a step gathers and sums whole rows."""
    (batch, steps, count), place = scores._shape, scores._place
    moves, band = P.transpose(moves, (1, 2, 0)), moves._shape[1] - 2
    starts, ends = (P.reshape(part(moves, 0, i, i + 1), (count, batch)) for i in (0, 1))
    back = np.arange(count, dtype=INT64) - np.arange(band)[:, None]
    sources, outside = P.constant(place, back.clip(0)), P.constant(place, back[..., None] < 0)
    costs = P.where(outside, IMPOSSIBLE, part(moves, 0, 2, band + 2))
    alpha, live = starts, rows(P.flip(within(lengths, steps)))
    for step, (emitted, on) in enumerate(
        zip(rows(P.transpose(scores, (1, 2, 0))), live, strict=True)
    ):
        reached = log_sum_exp(P.add(rows_at(alpha, sources), costs), 0) if step else alpha
        alpha = P.where(on, P.add(P.reshape(reached, alpha._shape), emitted), alpha)
    return log_sum_exp(P.flip(P.add(alpha, ends)))


def _sums(backend: Any, scores: Array, moves: Array, lengths: Array) -> Any:
    return backend.path_sums(scores, moves, lengths)


def _gradients(backend: Any, g: Tensor, *saved: Tensor) -> list[Array]:
    dscores, *of_each = backend.path_sums_grad(*(x._data for x in saved), g._data)
    totals = (backend.reshape(backend.reduce(x, "sum", (0,)), x.shape[1:]) for x in of_each)
    return [dscores, *totals]


@fast_primitive(_sums, _gradients, 2, ["alphas"])
def _dense_sums(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    return _dense_formula(scores, moves, lengths)[0]


@fast_primitive(_sums, _gradients, 1, ["alphas"])
def _banded_sums(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    return P.cast(_banded_formula(scores, moves, lengths), FLOAT64)


def dense_sums(scores: Tensor, moves: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 log-sums, and each state's share of the paths up to each step."""
    if not offered("path_sums", scores, 2):
        return _dense_formula(scores, moves, lengths)
    totals, alphas = _dense_sums(scores, moves, lengths)
    powers = P.exp(P.cast(P.subtract(alphas, largest(alphas)), scores._dtype))
    return totals, P.divide(powers, _sum(powers))


def banded_sums(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    """The log-sums, for constant moves."""
    if not offered("banded path_sums", scores, 2):
        return _banded_formula(scores, moves, lengths)
    return P.cast(_banded_sums(scores, moves, lengths)[0], scores._dtype)


def _best_steps(
    settings: None, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    """The score of the best path to each tag."""
    found, (batch, tags) = [states], states[0]._shape
    for emitted in P.split(fed, 0, sizes):
        reached = largest(P.add(P.reshape(found[-1][0], (batch, tags, 1)), weights[0]), 1)
        found.append([P.add(P.reshape(reached, (batch, tags)), emitted)])
    return found[1:]


def _back_steps(
    settings: None, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    """The score of each tag before the chosen next one, and the ways into the best of them."""
    found, (batch, tags) = [states], states[0]._shape
    arriving = P.reshape(weights[0], (1, tags, tags))
    for best in P.split(fed, 0, sizes):
        total = P.add(best, found[-1][1])
        ways = P.gather(arriving, P.reshape(P.argmax(total, False), (1, batch)), "a tag")
        found.append([total, P.reshape(ways, (batch, tags))])
    return found[1:]


def best_states(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    """The best path of each sequence, for dense moves."""
    scores, moves = P.detach(scores), P.detach(moves)
    if offered("best_path", scores, 2):
        return trellis.best_path(scores, moves, lengths)
    (batch, steps, tags), place = scores._shape, scores._place
    live, (starts, ends, between) = within(lengths, steps), P.split(moves, 0, [1, 1, tags])
    scores = P.reshape(P.transpose(scores, (1, 0, 2)), (steps * batch, tags))
    bests = P.add(part(scores, 0, 0, batch), starts)
    if steps > 1:
        cell, later = Cell(_best_steps, None, 1), part(scores, 0, batch, steps * batch)
        (rest,) = scan(cell, [batch] * (steps - 1), later, None, [bests], [between], True)
        bests = P.concat([bests, rest], 0)
    # Only the tags on the best path need their source, so that is found on the way back. Padding
    # has one more tag, which nothing else can have, and the ways into that are the ends' scores.
    on, lowest = P.reshape(P.flip(live), (steps * batch, 1)), -np.inf
    padding = P.where(on, P.full(place, (1, 1), lowest, moves._dtype), 0)
    bests = P.concat([P.where(on, bests, lowest), padding], 1)
    zeros = P.full(place, (tags + 1, 1), 0, moves._dtype)
    arriving = P.concat([P.concat([P.flip(between), ends], 0), zeros], 1)
    last = P.broadcast_to(part(arriving, 0, tags, tags + 1), (batch, tags + 1))

    def backwards(x: Tensor) -> Tensor:
        blocks = P.reshape(x, (steps, batch * x._shape[1]))
        return P.reshape(rows_at(blocks, np.arange(steps)[::-1]), x._shape)

    cell = Cell(_back_steps, None, 2)
    totals, _ = scan(cell, [batch] * steps, backwards(bests), None, [last, last], [arriving], True)
    return P.flip(P.reshape(backwards(P.argmax(totals, False)), (steps, batch)))
