"""Sums and maxima over all labellings of a sequence: linear-chain CRFs and CTC.

Without lengths, the inputs are rows with a LoD, which are padded first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT64, INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.fast_kernels import offered
from gpugraph.ops.losses.classification import with_gradient_of
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.sequence import paths
from gpugraph.ops.sequence.layout import (
    Sequences,
    by_length,
    column,
    same_count,
    same_lengths,
    sequences,
    token_rows,
)
from gpugraph.ops.sequence.padded_sequences import length_column, token_matrix, within
from gpugraph.ops.sequence.paths import IMPOSSIBLE
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast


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
    """In float64, since a likelihood is a small difference of such sums."""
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
    emitted, moved = P.cast(emitted, FLOAT64), P.cast(moved, FLOAT64)
    along = P.where(live, P.add(emitted, part(moved, 1, 0, steps)), 0)
    return P.add(P.reduce(along, "sum", (1,)), part(moved, 1, steps, steps + 1))


def _emitted(emission: Tensor) -> Sequences:
    checks.rank("Emission", emission, 2, 2, "[rows, tags], as there is no Length")
    return sequences("Emission", emission)


def _tag_rows(label: Tensor, given: Sequences) -> tuple[Sequences, Tensor]:
    column("Label", label)
    same_lengths("Label", label, "Emission", given)
    return given, label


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

    def of_rows(given: Sequences, x: Tensor, _: Sequences, tags: Tensor) -> list[Tensor]:
        sizes = given.length_tensor(x)
        alphas, loss = _padded_crf(given.padded(x), transition, given.padded(tags), sizes)
        return [given.unpadded(alphas), loss]

    if lengths is None:
        given = _emitted(emission)
        alphas, loss = by_length(of_rows, 1, (given, emission), _tag_rows(label, given))
        alphas = with_lod(alphas, given.lod)
    else:
        alphas, loss = _padded_crf(emission, transition, label, lengths)
    powers = P.exp(P.subtract(P.detach(emission), paths.largest(emission)))
    return alphas, with_lod(powers, lod_of(alphas)), P.exp(P.detach(transition)), loss


def _padded_crf(
    emission: Tensor, transition: Tensor, label: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The alphas and the loss."""
    lengths = _crf_lengths("linear_chain_crf", emission, transition, lengths)
    (batch, steps, _), dtype = emission._shape, emission._dtype
    scores, moves = upcast(emission), upcast(transition)
    total, alphas = paths.dense_sums(scores, moves, lengths)
    chosen = path_score(scores, moves, _tags(label, emission), lengths)
    loss = P.where(P.equal(lengths, 0), 0, P.subtract(total, chosen))
    cells = P.reshape(within(lengths, steps), (batch, steps, 1))
    return P.where(cells, P.cast(alphas, dtype), 0), P.cast(loss, dtype)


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

    def of_rows(given: Sequences, x: Tensor, *labelled: Any) -> list[Tensor]:
        tags = given.padded(labelled[1]) if labelled else None
        path = best_path(given.padded(x), transition, tags, given.length_tensor(x))
        return [given.unpadded(P.reshape(path, (*path._shape, 1)))]

    given = _emitted(emission)
    labelled = [] if label is None else [_tag_rows(label, given)]
    return with_lod(by_length(of_rows, 1, (given, emission), *labelled)[0], lod_of(emission))


def best_path(
    emission: Tensor, transition: Tensor, label: Tensor | None, lengths: Tensor
) -> Tensor:
    lengths = _crf_lengths("crf_decoding", emission, transition, lengths)
    path = paths.best_states(upcast(emission), upcast(transition), lengths)
    if label is not None:
        path = P.cast(P.equal(path, _tags(label, emission)), INT64)
    return P.where(within(lengths, emission._shape[1]), path, 0)


def _ctc_graph(label: Tensor, sizes: Tensor, blank: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The tokens with blanks around them, which are the states, and their banded moves."""
    (batch, longest), place = label._shape, label._place
    count = 2 * longest + 1
    label = P.where(within(sizes, longest), P.subtract(label, blank), 0)
    # Two more blanks come first, for each state to have one two places before it.
    tokens = P.unslice(label, (batch, count + 2), (range(batch), range(3, count + 2, 2)))
    tokens, earlier = part(tokens, 1, 2, count + 2), part(tokens, 1, 0, count)
    states = P.positions(place, count, INT64)
    # A path starts on the first token or on the blank before it, and ends likewise.
    late = P.broadcast_to(P.greater(states, 1), (batch, count))
    gap = P.subtract(P.multiply(sizes, 2), states)
    early = P.logical_and(P.not_equal(gap, 0), P.not_equal(gap, 1))
    # It may stay or step on, and skip the blank between two tokens unless they are the same.
    free = P.full(place, (batch, 2 * count), False, late._dtype)
    barred = P.concat([late, early, free, P.equal(tokens, earlier)], 1)
    moves = P.multiply(P.cast(P.reshape(barred, (batch, 5, count)), dtype), IMPOSSIBLE)
    return P.add(tokens, blank), moves


def _log_chances(x: Tensor, wanted: Tensor) -> Tensor:
    if offered("softmax", x, 2):
        return pick(P.softmax(x, -np.inf, True), wanted, "warpctc: Label")
    return P.subtract(pick(x, wanted, "warpctc: Label"), paths.log_sum_exp(x))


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
    if logits_length is not None and label_length is not None:
        return _padded_ctc(logits, label, logits_length, label_length, blank, norm_by_times)

    def of_rows(given: Sequences, x: Tensor, spelt: Sequences, tokens: Tensor) -> list[Tensor]:
        padded = P.transpose(given.padded(x), (1, 0, 2)), spelt.padded(tokens)
        sizes = given.length_tensor(x), spelt.length_tensor(tokens)
        return [_padded_ctc(*padded, *sizes, blank, norm_by_times)]

    checks.rank("Logits", logits, 2, 2, "[rows, classes], as it lacks one of the lengths")
    given, (spelt, tokens) = sequences("Logits", logits), token_rows("Label", label)
    same_count("Label", spelt.count, "Logits", given.count)
    return by_length(of_rows, 0, (given, logits), (spelt, tokens))[0]


def _padded_ctc(
    logits: Tensor,
    label: Tensor,
    logits_length: Tensor,
    label_length: Tensor,
    blank: int,
    norm_by_times: bool,
) -> Tensor:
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
    tokens, moves = _ctc_graph(label, sizes, blank, x._dtype)
    scores = _log_chances(x, P.broadcast_to(tokens, (steps, *tokens._shape)))
    likelihood = paths.banded_sums(P.transpose(scores, (1, 0, 2)), moves, times)
    is_void = P.logical_or(P.less(likelihood, IMPOSSIBLE / 2), P.equal(times, 0))
    loss = P.where(is_void, 0, P.negative(likelihood))
    if norm_by_times:
        loss = with_gradient_of(loss, P.divide(loss, P.cast(P.maximum(times, 1), loss._dtype)))
    return P.cast(loss, logits._dtype)
