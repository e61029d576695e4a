"""Sums and maxima over all labellings of a sequence: linear-chain CRFs and CTC.

Without lengths, the inputs are rows with a LoD, which are padded first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.losses.classification import with_gradient_of
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.sequence.layout import (
    Sequences,
    column,
    padded_tokens,
    same_count,
    same_lengths,
    sequences,
)
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.sequence.padded_sequences import length_column, token_matrix, within
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.scan import Cell, Tensors, scan
from gpugraph.primitives.slicing import part, rows
from gpugraph.primitives.upcasting import upcast

#: The logarithm of an impossible path's probability. Minus infinity would give NaN gradients.
_IMPOSSIBLE = -1e30
#: Keeps a step on padding, which may have no way on, from dividing by zero.
_TINY = {FLOAT32: 1e-30, FLOAT64: 1e-300}
#: With no transition score beyond this, what underflows in float32 can never come to matter.
_MILD = 20.0


def _largest(x: Tensor, axis: int = -1) -> Tensor:
    return P.reduce(P.detach(x), "max", (axis % len(x._shape),))


def _sum(x: Tensor, axis: int = -1) -> Tensor:
    return P.reduce(x, "sum", (axis % len(x._shape),))


def _log_sum_exp(x: Tensor, axis: int = -1) -> Tensor:
    top = _largest(x, axis)
    return P.add(top, P.log(_sum(P.exp(P.subtract(x, top)), axis)))


def _crf_lengths(type: str, emission: Tensor, transition: Tensor, lengths: Tensor) -> Tensor:
    checks.floats("Emission", emission)
    checks.rank("Emission", emission, 3, 3, "[batch, steps, tags]")
    batch, steps, tags = emission._shape
    checks.sizes("[steps, tags]", [steps, tags], 1)
    checks.same_dtype("Emission", emission, "Transition", transition)
    checks.shape("Transition", transition, (tags + 2, tags), "for starts, ends and each tag")
    return length_column(lengths, batch, steps, f"{type}: Length")


def _tags(label: Tensor, emission: Tensor) -> Tensor:
    label = token_matrix("Label", label)
    checks.shape("Label", label, emission._shape[:2], "for one tag per step")
    return P.cast(label, INT64)


def path_score(emission: Tensor, transition: Tensor, label: Tensor, lengths: Tensor) -> Tensor:
    (batch, steps, tags), what = emission._shape, "linear_chain_crf: Label"
    live = within(lengths, steps)
    label = P.where(live, label, 0)
    emitted = P.reshape(pick(emission, P.reshape(label, (batch, steps, 1)), what), label._shape)
    # Row 0 of the transitions leads to the first tag, and row 1 from the last.
    first = P.full(label._place, (batch, 1), 0, INT64)
    sources = P.concat([first, P.add(part(label, 1, 0, steps - 1), 2)], 1)
    last = pick(label, P.maximum(P.subtract(lengths, 1), 0), what)
    moves = P.concat([P.add(P.multiply(sources, tags), label), P.add(last, tags)], 1)
    flat = P.reshape(transition, ((tags + 2) * tags,))
    moved = P.reshape(pick(flat, P.reshape(moves, (batch * (steps + 1),)), what), moves._shape)
    along = P.where(live, P.add(emitted, part(moved, 1, 0, steps)), 0)
    return P.add(_sum(along), part(moved, 1, steps, steps + 1))


def _emitted(emission: Tensor) -> Sequences:
    checks.rank("Emission", emission, 2, 2, "[rows, tags], as there is no Length")
    return sequences("Emission", emission)


def _padded_tags(label: Tensor, given: Sequences) -> Tensor:
    column("Label", label)
    same_lengths("Label", label, "Emission", given)
    return given.padded(label)


def _likelihood(
    emission: Tensor, transition: Tensor, label: Tensor, lengths: Tensor | None = None
) -> list[Spec]:
    batch = [None] if lengths is None else emission._shape[:1]
    shapes = emission._shape, emission._shape, transition._shape, (*batch, 1)
    return [spec(emission._dtype, *shape) for shape in shapes]


@operator(
    "linear_chain_crf",
    "Emission Transition Label Length?",
    "Alpha EmissionExps TransitionExps LogLikelihood",
    result=_likelihood,
    shares_lod="",
    reads_int64=True,
    saved_for=1,
)
def linear_chain_crf(
    emission: Tensor, transition: Tensor, label: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last output is minus the log-likelihood, whatever Paddle calls it."""
    if lengths is None:
        given = _emitted(emission)
        padded, label = given.padded(emission), _padded_tags(label, given)
        lengths = _crf_lengths("linear_chain_crf", padded, transition, given.length_tensor(label))
        alphas, factors, loss = _padded_crf(padded, transition, label, lengths)
        alphas = with_lod(rows_at(alphas, given.position * given.count + given.owner), given.lod)
    else:
        lengths = _crf_lengths("linear_chain_crf", emission, transition, lengths)
        batch, steps, tags = emission._shape
        cells = P.reshape(within(lengths, steps), (batch, steps, 1))
        alphas, factors, loss = _padded_crf(P.where(cells, emission, 0), transition, label, lengths)
        alphas = P.where(cells, P.transpose(P.reshape(alphas, (steps, batch, tags)), (1, 0, 2)), 0)
    powers = P.exp(P.subtract(P.detach(emission), _largest(emission)))
    return alphas, with_lod(powers, lod_of(alphas)), factors, loss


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


def _padded_crf(
    emission: Tensor, transition: Tensor, label: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From emissions padded with zeros: the alphas by step, the transitions' factors and the loss.

    Probabilities are normalised at each step, which makes a step one matrix product. Float64 keeps
    them from underflowing where the likeliest tag is forbidden.
    """
    batch, steps, tags = emission._shape
    live = within(lengths, steps)
    dtype = FLOAT32 if _is_mild(transition) else FLOAT64
    scores, moves = P.cast(emission, dtype), P.cast(transition, dtype)
    # Every path takes one score a step, so a shift of them all leaves the likelihood as it is.
    scores = P.subtract(scores, _largest(scores))
    factors = P.exp(moves)
    between = part(factors, 0, 2, tags + 2)
    emitted = P.reshape(P.transpose(P.exp(scores), (1, 0, 2)), (steps * batch, tags))
    opening, later = P.split(emitted, 0, [batch, (steps - 1) * batch])
    stacked, norms = first = _normalised(P.multiply(part(factors, 0, 0, 1), opening))
    if steps > 1:
        cell = Cell(_crf_steps, None, 2)
        rest = scan(cell, [batch] * (steps - 1), later, None, first, [between], is_bounded=True)
        stacked, norms = (P.concat(list(pair), 0) for pair in zip(first, rest, strict=True))
    ends = P.reshape(P.maximum(P.subtract(lengths, 1), 0), (batch,))
    lasts = rows_at(stacked, P.multiply_add(ends, batch, P.positions(live._place, batch, INT64)))
    total = P.log(_sum(P.multiply(lasts, part(factors, 0, 1, 2))))
    total = P.add(total, _sum(P.where(live, P.log(P.flip(P.reshape(norms, (steps, batch)))), 0)))
    chosen = path_score(scores, moves, _tags(label, emission), lengths)
    loss = P.where(P.equal(lengths, 0), 0, P.subtract(total, chosen))
    return (
        P.cast(P.detach(stacked), emission._dtype),
        P.cast(P.detach(factors), emission._dtype),
        P.cast(loss, emission._dtype),
    )


def _path(emission: Tensor, transition: Tensor, label: Any = None, lengths: Any = None) -> Spec:
    return Spec((*emission._shape[:1], 1) if lengths is None else emission._shape[:2], INT64)


@operator(
    "crf_decoding",
    "Emission Transition Label? Length?",
    "ViterbiPath",
    result=_path,
    reads_int64=True,
    saved_for=1,
)
def crf_decoding(
    emission: Tensor, transition: Tensor, label: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    """The best tags, or with a label whether each equals it. Padding gives 0."""
    if lengths is not None:
        return best_path(emission, transition, label, lengths)
    given = _emitted(emission)
    tags = None if label is None else _padded_tags(label, given)
    path = best_path(given.padded(emission), transition, tags, given.length_tensor(emission))
    return with_lod(given.unpadded(P.reshape(path, (*path._shape, 1))), lod_of(emission))


def _best_steps(
    settings: None, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    """The score of the best path to each tag."""
    found, (batch, tags) = [states], states[0]._shape
    for emitted in P.split(fed, 0, sizes):
        reached = _largest(P.add(P.reshape(found[-1][0], (batch, tags, 1)), weights[0]), 1)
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


def best_path(
    emission: Tensor, transition: Tensor, label: Tensor | None, lengths: Tensor
) -> Tensor:
    lengths = _crf_lengths("crf_decoding", emission, transition, lengths)
    (batch, steps, tags), place = emission._shape, emission._place
    live, moves = within(lengths, steps), upcast(P.detach(transition))
    starts, ends, between = P.split(moves, 0, [1, 1, tags])
    scores = P.reshape(P.transpose(upcast(P.detach(emission)), (1, 0, 2)), (steps * batch, tags))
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
    path = P.flip(P.reshape(backwards(P.argmax(totals, False)), (steps, batch)))
    if label is not None:
        path = P.cast(P.equal(path, _tags(label, emission)), INT64)
    return P.where(live, path, 0)


def _ctc_graph(label: Tensor, blank: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens with blanks around them; each state's three sources; and what those cost.

    The batch is the last axis of the costs, so that a step gathers and sums whole rows.
    """
    (batch, longest), place = label._shape, label._place
    count = 2 * longest + 1
    odd = (range(batch), range(1, count, 2))
    tokens = P.add(P.unslice(P.subtract(label, blank), (batch, count), odd), blank)
    back = np.arange(count, dtype=INT64) - np.arange(3)[:, None]
    sources = P.constant(place, back.clip(0))
    # A path may skip the blank between two tokens unless they are the same.
    repeats = P.equal(rows_at(P.flip(tokens), sources), P.flip(tokens))
    barred = P.logical_and(repeats, P.constant(place, np.arange(3).reshape(3, 1, 1) == 2))
    barred = P.logical_or(barred, P.constant(place, back[..., None] < 0))
    return tokens, sources, P.multiply(P.cast(barred, like._dtype), _IMPOSSIBLE)


def _ctc_loss(logits: Tensor, label: Tensor, lengths: Any = None, *_: Any, **__: Any) -> Spec:
    return spec(logits._dtype, *[None] if lengths is None else logits._shape[1:2], 1)


@operator(
    "warpctc",
    "Logits Label LogitsLength? LabelLength?",
    "Loss",
    result=_ctc_loss,
    shares_lod="",
    paddle_dtypes="float32",
    reads_int64=True,
    side_outputs="WarpCTCGrad",
    saved_for=1,
)
def warpctc(
    logits: Tensor,
    label: Tensor,
    logits_length: Tensor | None = None,
    label_length: Tensor | None = None,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
) -> Tensor:
    """As in Paddle, a label that is too long for its sequence costs 0."""
    checks.floats("Logits", logits)
    if logits_length is None or label_length is None:
        checks.rank("Logits", logits, 2, 2, "[rows, classes], as it lacks one of the lengths")
        given = sequences("Logits", logits)
        logits, logits_length = (
            P.transpose(given.padded(logits), (1, 0, 2)),
            given.length_tensor(logits),
        )
        label, label_length = padded_tokens("Label", label)
        same_count("Label", label._shape[0], "Logits", given.count)
    checks.rank("Logits", logits, 3, 3, "[steps, batch, classes]")
    steps, batch, classes = logits._shape
    if not 0 <= blank < classes:
        raise ArgumentError(f"blank is {blank}, expected 0 to {classes - 1}")
    label = token_matrix("Label", label)
    longest = label._shape[1]
    checks.shape("Label", label, (batch, longest), "for Logits of [steps, batch, classes]")
    times = length_column(logits_length, batch, steps, "warpctc: LogitsLength")
    sizes = length_column(label_length, batch, longest, "warpctc: LabelLength")
    live = within(times, steps)
    x = P.where(P.reshape(P.flip(live), (steps, batch, 1)), upcast(logits), 0)
    tokens, sources, costs = _ctc_graph(P.where(within(sizes, longest), label, blank), blank, x)
    wanted = P.broadcast_to(tokens, (steps, *tokens._shape))
    scores = P.subtract(pick(x, wanted, "warpctc: Label"), _log_sum_exp(x))
    states = P.positions(x._place, tokens._shape[1], INT64)
    alpha = P.multiply(P.cast(P.greater(states, 0), x._dtype), _IMPOSSIBLE)
    alpha = P.flip(P.broadcast_to(alpha, tokens._shape))
    for emitted, on in zip(rows(P.flip(scores)), rows(P.flip(live)), strict=True):
        reached = _log_sum_exp(P.add(rows_at(alpha, sources), costs), 0)
        alpha = P.where(on, P.add(P.reshape(reached, alpha._shape), emitted), alpha)
    # A path ends on the last token or on the blank after it.
    gap = P.subtract(P.multiply(sizes, 2), states)
    ends = P.logical_or(P.equal(gap, 0), P.equal(gap, 1))
    likelihood = _log_sum_exp(P.where(ends, P.flip(alpha), _IMPOSSIBLE))
    loss = P.where(P.less(likelihood, _IMPOSSIBLE / 2), 0, P.negative(likelihood))
    if norm_by_times:
        loss = with_gradient_of(loss, P.divide(loss, P.cast(P.maximum(times, 1), loss._dtype)))
    return P.cast(loss, logits._dtype)
