"""Paddle 2's decoder for linear-chain CRFs."""

from __future__ import annotations

from typing import Any

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT64
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.sequence.crf_ctc import best_path, path_score
from gpugraph.ops.sequence.padded_sequences import length_column, within
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part


def _decoded(emission: Tensor, *_: Any, **__: Any) -> tuple[Spec, Spec]:
    return spec(emission._dtype, *emission._shape[:1]), spec(INT64, *emission._shape[:1], None)


@operator(
    "viterbi_decode",
    "Input Transition Length",
    "Scores Path",
    result=_decoded,
    counts=True,
    reads_int64=True,
    saved_for=2,
    shares_lod="",
)
def viterbi_decode(
    emission: Tensor, transition: Tensor, lengths: Tensor, *, include_bos_eos_tag: bool = True
) -> tuple[Tensor, Tensor]:
    """The paths are as long as the longest sequence, and padded with 0.

    With `include_bos_eos_tag`, the last row of `transition` scores the first tag of a path, and
    the row before it the last tag.
    """
    checks.floats("Input", emission)
    checks.rank("Input", emission, 3, 3, "[batch, steps, tags]")
    batch, steps, tags = emission._shape
    checks.sizes("[steps, tags]", [steps, tags - include_bos_eos_tag], 1)
    checks.same_dtype("Input", emission, "Transition", transition)
    checks.shape("Transition", transition, (tags, tags), "for each pair of tags")
    lengths = length_column(lengths, batch, steps, "viterbi_decode: Length")
    longest = int(lengths._host().max(initial=0))
    emission, moves = part(P.detach(emission), 1, 0, max(longest, 1)), P.detach(transition)
    start = end = P.full(moves._place, (1, tags), 0, moves._dtype)
    if include_bos_eos_tag:
        start, end = part(moves, 0, tags - 1, tags), part(moves, 0, tags - 2, tags - 1)
    moves = P.concat([start, end, moves], 0)
    # As in Paddle, an empty sequence has the score of its first step.
    counted = P.maximum(lengths, 1)
    path = best_path(emission, moves, None, counted)
    scores = P.cast(P.reshape(path_score(emission, moves, path, counted), (batch,)), moves._dtype)
    return scores, P.where(within(lengths, longest), part(path, 1, 0, longest), 0)
