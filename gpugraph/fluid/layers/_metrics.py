"""Scores of one batch. The classes of `fluid.metrics` add them up."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import integer, integers
from gpugraph.fluid.layers._creation import create_global_var
from gpugraph.fluid.metrics import _check_curve
from gpugraph.ops.nn import metrics
from gpugraph.ops.sequence import lod_movement, padded_sequences

__all__ = ["auc", "chunk_eval", "edit_distance", "mean_iou"]


def mean_iou(input: Tensor, label: Tensor, num_classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean overlap of the classes that occur, and each class's wrong and correct counts."""
    return metrics.mean_iou(input, label, num_classes=integer(num_classes))


def auc(
    input: Tensor,
    label: Tensor,
    curve: str = "ROC",
    num_thresholds: int = 4095,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The area under the ROC curve, twice, and its counts.

    In a static graph the counts persist: the first area covers all runs, and the second the last
    `slide_steps`. In dygraph mode each call starts them afresh.
    """
    _check_curve(curve)
    bins, slots = integer(num_thresholds) + 1, integer(slide_steps)
    counts = partial(create_global_var, value=0, dtype="int64", persistable=state.place is None)
    window = [counts([(slots + 1) * bins + (slots > 0)]) for _ in range(2)]
    overall = [counts([1, bins]) for _ in range(2)]
    area, recent = (
        metrics.auc(input, label, hits, misses, num_thresholds=bins - 1, slide_steps=steps)[0]
        for (hits, misses), steps in ((overall, 0), (window, slots))
    )
    return area, recent, window + overall


def chunk_eval(
    input: Tensor,
    label: Tensor,
    chunk_scheme: str,
    num_chunk_types: int,
    excluded_chunk_types: Sequence[int] | None = None,
    seq_length: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Precision, recall and F1, and the numbers of inferred, labelled and correct chunks."""
    return metrics.chunk_eval(
        input,
        label,
        seq_length,
        num_chunk_types=integer(num_chunk_types),
        chunk_scheme=chunk_scheme,
        excluded_chunk_types=[] if excluded_chunk_types is None else integers(excluded_chunk_types),
    )


def edit_distance(
    input: Tensor,
    label: Tensor,
    normalized: bool = True,
    ignored_tokens: Sequence[int] | None = None,
    input_length: Tensor | None = None,
    label_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each pair's Levenshtein distance, by default over the label's length; and their number."""
    ours, theirs = input_length, label_length
    ignored = [] if ignored_tokens is None else integers(ignored_tokens)
    if ours is None or theirs is None:
        ours = theirs = None
        if ignored:
            input, label = (lod_movement.sequence_erase(x, tokens=ignored) for x in (input, label))
    else:
        for token in ignored:
            erase = partial(padded_sequences.ctc_align, blank=token, merge_repeated=False)
            (input, ours), (label, theirs) = erase(input, ours), erase(label, theirs)
    count, distances = metrics.edit_distance(input, label, ours, theirs, normalized=normalized)
    return distances, count
