"""Operators that score predictions: overlap, area under the ROC curve, chunks and edits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT32, INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import OutOfRangeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.fast_kernels import offered
from gpugraph.ops.host import host_view
from gpugraph.ops.losses.classification import total
from gpugraph.ops.math.reductions import cumsum, pick
from gpugraph.ops.sequence.layout import (
    Sequences,
    by_length,
    column,
    same_count,
    same_lengths,
    token_rows,
)
from gpugraph.ops.sequence.padded_sequences import length_column, token_matrix
from gpugraph.ops.specs import spec
from gpugraph.primitives import trellis
from gpugraph.primitives.slicing import part
from gpugraph.primitives.upcasting import upcast

#: For each scheme, the number of tags, those that open a chunk, and those that close one.
_SCHEMES: dict[str, tuple[int, list[int], list[int]]] = {
    "IOB": (2, [0], []),
    "IOE": (2, [], [1]),
    "IOBES": (4, [0, 3], [2, 3]),
    "plain": (1, [], []),
}
#: `edit_distance` compares this many tokens with the reference at a time.
_STEPS_AT_ONCE = 64


def _histogram(index: Tensor, counted: Tensor, bins: int, dtype: DType, what: str) -> Tensor:
    size = math.prod(index._shape)
    ones = P.reshape(P.cast(counted, dtype), (1, size, 1))
    return P.reshape(P.scatter_add(ones, P.reshape(index, (1, size)), bins, what), (bins,))


def _with_earlier(name: str, x: Tensor, earlier: Sequence[Tensor] | None) -> Tensor:
    for other in earlier or ():
        checks.same_dtype(name, other, "the result", x)
        checks.shape(name, other, x._shape, "like the result")
        x = P.add(x, other)
    return x


@operator(
    "mean_iou",
    "Predictions Labels InWrongs*? InCorrects*? InMeanIou*?",
    "OutMeanIou OutWrong OutCorrect",
    saved_for=1,
    shares_lod="",
)
def mean_iou(
    predicted: Tensor,
    label: Tensor,
    wrongs: Sequence[Tensor] | None = None,
    corrects: Sequence[Tensor] | None = None,
    means: Sequence[Tensor] | None = None,
    *,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.indices("Predictions", predicted)
    checks.indices("Labels", label)
    checks.sizes("num_classes", [num_classes], 1)
    if math.prod(label._shape) != math.prod(predicted._shape):
        checks.shape("Labels", label, predicted._shape, "like Predictions")
    label = P.cast(P.reshape(label, predicted._shape), INT64)
    missed = P.not_equal(P.cast(predicted, INT64), label)
    correct = _histogram(label, P.logical_not(missed), num_classes, INT32, "mean_iou: Labels")
    wrong = P.add(
        _histogram(label, missed, num_classes, INT32, "mean_iou: Labels"),
        _histogram(predicted, missed, num_classes, INT32, "mean_iou: Predictions"),
    )
    wrong = _with_earlier("InWrongs", wrong, wrongs)
    correct = _with_earlier("InCorrects", correct, corrects)
    union = P.cast(P.add(wrong, correct), FLOAT32)
    overlaps = P.divide(P.cast(correct, FLOAT32), P.maximum(union, 1))
    mean = P.divide(total(overlaps), total(P.sign(union)))
    return _with_earlier("InMeanIou", mean, means), wrong, correct


def _accumulated(name: str, stored: Tensor, counts: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """The next statistics, and the counts that they hold.

    With a window, they are a ring of `slots` histograms, their sum, and the number of batches.
    """
    (bins,) = counts._shape
    size = (slots + 1) * bins + (slots > 0)
    checks.same_dtype(name, stored, "the counts", counts)
    if math.prod(stored._shape) != size:
        raise ShapeError(f"{name} has shape {list(stored._shape)}, expected {size} elements")
    flat = P.reshape(stored, (size,))
    if not slots:
        counts = P.add(flat, counts)
        return P.reshape(counts, stored._shape), counts
    batches = part(flat, 0, size - 1, size)
    turn = P.equal(P.positions(stored._place, slots, INT64), P.remainder(batches, slots))
    ring = P.reshape(part(flat, 0, 0, slots * bins), (slots, bins))
    ring = P.where(P.reshape(turn, (slots, 1)), counts, ring)
    counts = P.reshape(P.reduce(ring, "sum", (0,)), (bins,))
    flat = P.concat([P.reshape(ring, (slots * bins,)), counts, P.add(batches, 1)], 0)
    return P.reshape(flat, stored._shape), counts


@operator(
    "auc",
    "Predict Label StatPos StatNeg",
    "AUC StatPosOut StatNegOut",
    updates={"StatPosOut": "StatPos", "StatNegOut": "StatNeg"},
    saved_for=1,
)
def auc(
    predicted: Tensor,
    label: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    curve: str = "ROC",
    num_thresholds: int = 8191,
    slide_steps: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.one_of("curve", curve, "ROC")
    checks.sizes("[num_thresholds, slide_steps]", [num_thresholds, slide_steps])
    checks.floats("Predict", predicted)
    checks.rank("Predict", predicted, 2, 2, "[samples, 1 or 2 classes]")
    samples, classes = predicted._shape
    checks.indices("Label", label)
    if len(label._shape) == 1:
        label = P.reshape(label, (*label._shape, 1))
    checks.shape("Label", label, (samples, 1), "for one label per sample")
    chance = part(upcast(P.detach(predicted)), 1, classes - 1, classes)
    valid = P.logical_and(P.less_equal(0, chance), P.less_equal(chance, 1))
    bins = P.cast(P.where(valid, P.multiply(chance, num_thresholds), -1), INT64)
    what = "auc: Predict must lie in [0, 1]; its bin"
    hits = _histogram(bins, P.not_equal(label, 0), num_thresholds + 1, INT64, what)
    misses = _histogram(bins, P.equal(label, 0), num_thresholds + 1, INT64, what)
    positives, hits = _accumulated("StatPos", positives, hits, slide_steps)
    negatives, misses = _accumulated("StatNeg", negatives, misses, slide_steps)
    hits, misses = P.cast(hits, FLOAT64), P.cast(misses, FLOAT64)
    # The share of pairs that are in order, where a tie counts half.
    above = P.multiply_add(hits, -0.5, cumsum(hits, reverse=True))
    pairs = P.maximum(P.multiply(total(hits), total(misses)), 1)
    return P.divide(total(P.multiply(above, misses)), pairs), positives, negatives


@lru_cache(16)
def _roles(scheme: str, kinds: int, excluded: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
    """By token: its type, and whether it counts, opens a chunk, and closes one."""
    tags, opening, closing = _SCHEMES[scheme]
    kind, tag = np.divmod(np.arange(kinds * tags + 1), tags)
    return kind, ~np.isin(kind, [kinds, *excluded]), np.isin(tag, opening), np.isin(tag, closing)


def _chunks(
    name: str, tokens: NDArray[Any], ends: NDArray[Any], roles: Sequence[NDArray[Any]]
) -> NDArray[Any]:
    """For each position at which a chunk starts, a number for its end and its type; elsewhere 0."""
    count = len(roles[0])
    if (bad := tokens[(tokens < 0) | (tokens >= count)]).size:
        raise OutOfRangeError(f"{name} has the tag {bad[0]}, expected 0 to {count - 1}")
    kind, counts, opens, closes = (table.take(tokens) for table in roles)
    breaks = np.ones(len(tokens) + 1, bool)
    breaks[1:-1] = (kind[1:] != kind[:-1]) | opens[1:] | closes[:-1]
    breaks[ends] = True
    firsts, lasts = np.flatnonzero(breaks[:-1] & counts), np.flatnonzero(breaks[1:] & counts)
    found = np.zeros(len(tokens), INT64)
    found[firsts] = lasts * count + kind[firsts] + 1
    return found


@operator(
    "chunk_eval",
    "Inference Label SeqLength?",
    "Precision Recall F1-Score NumInferChunks NumLabelChunks NumCorrectChunks",
    on_host=True,
    shares_lod="",
    result=lambda *_, **__: [spec(FLOAT32, 1)] * 3 + [spec(INT64, 1)] * 3,
    reads_int64=True,
    saved_for=1,
)
def chunk_eval(
    inferred: Tensor,
    label: Tensor,
    lengths: Tensor | None = None,
    *,
    num_chunk_types: int,
    chunk_scheme: str = "IOB",
    excluded_chunk_types: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    checks.one_of("chunk_scheme", chunk_scheme, *_SCHEMES)
    if lengths is None:
        given, _ = token_rows("Label", label)
        checks.indices("Inference", inferred)
        column("Inference", inferred)
        same_lengths("Inference", inferred, "Label", given)
        ends, tokens = given.ends, [host_view(x).ravel() for x in (inferred, label)]
    else:
        inferred, label = token_matrix("Inference", inferred), token_matrix("Label", label)
        checks.shape("Label", label, inferred._shape, "like Inference")
        batch, steps = label._shape
        counts = host_view(length_column(lengths, batch, steps, "chunk_eval: SeqLength"))
        ends, live = np.cumsum(counts), np.arange(steps) < counts
        tokens = [host_view(x)[live] for x in (inferred, label)]
    roles = _roles(chunk_scheme, num_chunk_types, tuple(excluded_chunk_types))
    found, wanted = (
        _chunks(name, own, ends, roles)
        for name, own in zip(("Inference", "Label"), tokens, strict=True)
    )
    guessed, true, right = (
        int(np.count_nonzero(x)) for x in (found, wanted, found * (found == wanted))
    )
    sizes = guessed, true, (guessed + true) / 2
    scores = [P.full(label._place, (1,), right / size if right else 0, FLOAT32) for size in sizes]
    return *scores, *(P.full(label._place, (1,), n, INT64) for n in (*sizes[:2], right))


def _hypotheses(hyps: Tensor) -> tuple[Sequences, Tensor]:
    """`token_rows`, without the lone -1 by which `ctc_align` says that nothing is left."""
    if (lod := lod_of(hyps)) and not lod[-1][-1] and hyps._shape == (1, 1):
        hyps = with_lod(part(hyps, 0, 0, 0), lod)
    return token_rows("Hyps", hyps)


def _running_minima(x: Tensor) -> Tensor:
    """Along the rows of a matrix."""
    if offered("running", x, 1):
        return P.running(x, "min", 1)
    width = x._shape[1]
    for reach in (2**i for i in range((width - 1).bit_length())):
        lowered = P.minimum(part(x, 1, reach, width), part(x, 1, 0, width - reach))
        x = P.concat([part(x, 1, 0, reach), lowered], 1)
    return x


def _edits(guess: Tensor, truth: Tensor, guess_sizes: Tensor, truth_sizes: Tensor) -> Tensor:
    """The formula of the kernel `edit_distance`."""
    (batch, steps), width, place = guess._shape, truth._shape[1], guess._place
    # The costs leave out the lengths of both prefixes. Insertions and deletions are then free, a
    # substitution gains 1 and a match 2, and a step that gains nothing changes nothing.
    wide = FLOAT32 if steps + width < 1 << 24 else FLOAT64
    costs, edge = (P.full(place, (batch, n), 0, wide) for n in (width + 1, 1))
    for start in range(0, steps if width else 0, _STEPS_AT_ONCE):
        count = min(_STEPS_AT_ONCE, steps - start)
        some = P.reshape(P.flip(part(guess, 1, start, start + count)), (count, batch, 1))
        times = P.reshape(P.add(P.positions(place, count, INT64), start), (count, 1, 1))
        live = P.negative(P.cast(P.less(times, guess_sizes), wide))
        gains = P.multiply_add(P.cast(P.equal(some, truth), wide), live, live)
        for gain in P.split(P.reshape(gains, (count * batch, width)), 0, [batch] * count):
            diagonal = P.concat([edge, P.add(part(costs, 1, 0, width), gain)], 1)
            costs = _running_minima(P.minimum(costs, diagonal))
    found = pick(costs, truth_sizes, "edit_distance: RefsLength")
    return P.cast(P.add(found, P.cast(P.add(guess_sizes, truth_sizes), wide)), FLOAT32)


def _distances(hyps: Tensor, refs: Tensor, lengths: Any = None, *_: Any, **__: Any) -> list[Any]:
    return [spec(INT64, 1), spec(FLOAT32, *[None] if lengths is None else hyps._shape[:1], 1)]


@operator(
    "edit_distance",
    "Hyps Refs HypsLength? RefsLength?",
    "SequenceNum Out",
    result=_distances,
    shares_lod="",
    reads_int64=True,
    saved_for=1,
)
def edit_distance(
    hyps: Tensor,
    refs: Tensor,
    hyps_length: Tensor | None = None,
    refs_length: Tensor | None = None,
    *,
    normalized: bool = False,
) -> tuple[Tensor, Tensor]:
    def of_rows(guessed: Sequences, x: Tensor, true: Sequences, y: Tensor) -> list[Tensor]:
        sizes = guessed.length_tensor(x), true.length_tensor(y)
        return [_padded_edits(guessed.padded(x), true.padded(y), *sizes, normalized)]

    if hyps_length is None or refs_length is None:
        guesses, truths = _hypotheses(hyps), token_rows("Refs", refs)
        same_count("Refs", truths[0].count, "Hyps", guesses[0].count)
        (distances,) = by_length(of_rows, 0, guesses, truths)
    else:
        distances = _padded_edits(hyps, refs, hyps_length, refs_length, normalized)
    return P.full(hyps._place, (1,), distances._shape[0], INT64), distances


def _padded_edits(
    hyps: Tensor, refs: Tensor, hyps_length: Tensor, refs_length: Tensor, normalized: bool
) -> Tensor:
    guess, truth = (P.cast(token_matrix(*x), INT64) for x in (("Hyps", hyps), ("Refs", refs)))
    (batch, steps), (rows, width), place = guess._shape, truth._shape, hyps._place
    same_count("Refs", rows, "Hyps", batch)
    guess_sizes = length_column(hyps_length, batch, steps, "edit_distance: HypsLength")
    truth_sizes = length_column(refs_length, batch, width, "edit_distance: RefsLength")
    has_kernel = offered("edit_distance", guess, 1) and width
    distances = (trellis.edit_distance if has_kernel else _edits)(
        guess, truth, guess_sizes, truth_sizes
    )
    if normalized:
        # That needs a last token, which the gather checks.
        what = "edit_distance: to be normalized, RefsLength less 1"
        counts = P.add(P.positions(place, width, FLOAT32), 1)
        sizes = pick(counts, P.reshape(P.subtract(truth_sizes, 1), (batch,)), what)
        distances = P.divide(distances, P.reshape(sizes, (batch, 1)))
    return distances
