"""Scores of one batch. The classes of `fluid.metrics` add them up."""

from __future__ import annotations

from collections.abc import Sequence

from gpugraph.core.tensor import Tensor
from gpugraph.fluid._arguments import integer, integers
from gpugraph.fluid.layers._creation import zeros
from gpugraph.fluid.layers._sequence import given_lengths
from gpugraph.fluid.metrics import _check_curve
from gpugraph.ops.nn import metrics
from gpugraph.ops.sequence import padded_sequences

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
    """The area under the ROC curve, twice, and its counts. Each call starts them afresh."""
    _check_curve(curve)
    bins, slots = integer(num_thresholds) + 1, integer(slide_steps)
    window = [zeros([(slots + 1) * bins + (slots > 0)], "int64") for _ in range(2)]
    overall = [zeros([1, bins], "int64") for _ in range(2)]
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
    (length,) = given_lengths("chunk_eval", seq_length=seq_length)
    return metrics.chunk_eval(
        input,
        label,
        length,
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
    ours, theirs = given_lengths(
        "edit_distance", input_length=input_length, label_length=label_length
    )
    for token in [] if ignored_tokens is None else integers(ignored_tokens):
        input, ours = padded_sequences.ctc_align(input, ours, blank=token, merge_repeated=False)
        label, theirs = padded_sequences.ctc_align(label, theirs, blank=token, merge_repeated=False)
    count, distances = metrics.edit_distance(input, label, ours, theirs, normalized=normalized)
    return distances, count
