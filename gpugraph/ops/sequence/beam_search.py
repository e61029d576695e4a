"""Beam search with the beams in a LoD of two levels: sources, and each prefix's survivors."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.dtypes import INT32, INT64
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.facts import fixed_levels
from gpugraph.ops.sequence.layout import Indices, Sequences, at_offsets
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec


def _sources(scores: Tensor, level: int) -> Sequences:
    """The rows of each source sentence."""
    lod = lod_of(scores)
    if not 0 <= level < len(lod):
        raise ArgumentError(
            f"scores has {len(lod)} levels of LoD, expected level {level} to tell the sources "
            "apart; give it that of pre_ids with lod_reset"
        )
    offsets = np.array(lod[level])
    for inner in lod[level + 1 :]:
        offsets = np.array(inner)[offsets]
    if offsets[-1] != scores._shape[0]:
        raise ShapeError(f"scores has {scores._shape[0]} rows, but its LoD ends at {offsets[-1]}")
    return Sequences(np.diff(offsets))


def _best(
    totals: Indices, ended: Indices, sources: Sequences, beam_size: int
) -> tuple[Indices, Indices]:
    """The prefix and column of each source's best candidates, best first.

    An ended prefix has only its first column. Ties go as in Paddle: to the later prefix, and then
    to the earlier column, except that a later one takes the last place if nothing better follows.
    """
    rank = max(totals.shape[1] - beam_size, 0)
    hopeful = ~(totals < np.partition(totals, rank, 1)[:, rank : rank + 1])
    hopeful[ended] = np.arange(totals.shape[1]) == 0
    rows, columns = np.nonzero(hopeful)
    values, owner = totals[rows, columns], sources.owner[rows]
    ranked = np.lexsort((-rows, -values, owner))
    candidates = Sequences(np.bincount(owner, minlength=sources.count))
    chosen = ranked[candidates.position < beam_size]
    crowded = candidates.lengths > beam_size
    ends = np.cumsum(candidates.lengths.clip(0, beam_size))[crowded]
    # A run of ties within one prefix is consecutive in the ranking.
    differs = (np.diff(rows[ranked]) != 0) | (values[ranked][1:] != values[ranked][:-1])
    run_ends = np.flatnonzero(np.append(differs, True))
    latest = ranked[run_ends[np.searchsorted(run_ends, candidates.starts[crowded] + beam_size - 1)]]
    follows = latest > chosen[ends[:, None] - 1 - np.arange(beam_size)].max(1)
    chosen[ends[follows] - 1] = latest[follows]
    return rows[chosen], columns[chosen]


def _selected(pre_ids: Tensor, pre_scores: Tensor, *_: Any, **__: Any) -> list[Spec]:
    return [spec(INT64, None, 1), spec(pre_scores._dtype, None, 1), spec(INT32, None)]


@operator(
    "beam_search",
    "pre_ids pre_scores ids? scores",
    "selected_ids selected_scores parent_idx",
    on_host=True,
    needs_lod=True,
    shares_lod="",
    lod_level=fixed_levels(selected_ids=2, selected_scores=2),
    gradient_slots="",
    result=_selected,
    reads_int64=True,
    saved_for=1,
)
def beam_search(
    pre_ids: Tensor,
    pre_scores: Tensor,
    ids: Tensor | None,
    scores: Tensor,
    *,
    level: int,
    beam_size: int,
    end_id: int,
    is_accumulated: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step. A source whose prefixes had all ended already gets no rows."""
    checks.sizes("beam_size", [beam_size], 1)
    checks.indices("pre_ids", pre_ids)
    checks.floats("scores", scores)
    checks.same_dtype("pre_scores", pre_scores, "scores", scores)
    checks.rank("scores", scores, 2, 2, "[prefixes, candidates]")
    checks.sizes("the number of candidates", scores._shape[1:], 1)
    sources = _sources(scores, level)
    for name, x in (("pre_ids", pre_ids), ("pre_scores", pre_scores)):
        checks.shape(name, x, (sources.rows, *[1] * len(x._shape[1:])), "for the rows of scores")
    if ids is not None:
        checks.indices("ids", ids)
        checks.shape("ids", ids, scores._shape, "like scores")
    ended, earlier = pre_ids._host().ravel() == end_id, pre_scores._host().reshape(-1, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        totals = scores._host() if is_accumulated else earlier + np.log(scores._host())
    totals = np.where(ended[:, None], earlier, totals)
    rows, columns = _best(totals, ended, sources, beam_size)
    alive = np.bincount(sources.owner[rows[~ended[rows]]], minlength=sources.count) > 0
    kept = np.flatnonzero(alive[sources.owner[rows]])
    kept = kept[np.argsort(rows[kept], kind="stable")]
    rows, columns = rows[kept], columns[kept]
    tokens = np.where(ended[rows], end_id, columns if ids is None else ids._host()[rows, columns])
    lod, place = sources.lod + Sequences(np.bincount(rows, minlength=len(ended))).lod, scores._place
    return (
        with_lod(P.constant(place, tokens.astype(INT64)[:, None]), lod),
        with_lod(P.constant(place, totals[rows, columns][:, None]), lod),
        P.constant(place, rows.astype(INT32)),
    )


def _steps(name: str, array: Tensor) -> tuple[Tensor, ...]:
    steps: tuple[Tensor, ...] | None = getattr(array, "items", None)
    if steps is None:
        raise ArgumentTypeError(f"{name} is a tensor, expected a tensor array with every step's")
    if not steps or any(x is None for x in steps):
        raise ArgumentError(f"{name} is empty, or nothing was written to one of its positions")
    return steps


@operator(
    "beam_search_decode",
    "Ids Scores",
    "SentenceIds SentenceScores",
    on_host=True,
    needs_lod=True,
    shares_lod="",
    lod_level=fixed_levels(SentenceIds=2, SentenceScores=2),
    gradient_slots="",
    result=lambda ids, scores, **_: [spec(INT64, None), spec(scores._dtype, None)],
    saved_for=1,
)
def beam_search_decode(
    ids: Tensor, scores: Tensor, *, beam_size: int, end_id: int
) -> tuple[Tensor, Tensor]:
    """Each source's sentences, best first, traced back from the last step that has any of its."""
    step_ids, step_scores = _steps("Ids", ids), _steps("Scores", scores)
    if len(step_ids) != len(step_scores):
        raise ShapeError(f"Ids has {len(step_ids)} steps, but Scores has {len(step_scores)}")
    if any(len(lod_of(x)) != 2 for x in step_ids):
        raise ArgumentError("each step of Ids needs a LoD of two levels, as beam_search gives")
    started = np.zeros(len(lod_of(step_ids[0])[0]) - 1, bool)
    # For each sentence so far, its source and its row in the step at hand.
    owner, rows = np.zeros((2, 0), INT64)
    sentences, tokens, values = [], [], []
    for step in reversed(range(len(step_ids))):
        words, chances = step_ids[step]._host().ravel(), step_scores[step]._host().ravel()
        sources, prefixes = map(at_offsets, lod_of(step_ids[step]))
        fits = (sources.count, sources.rows) == (len(started), prefixes.count)
        if not (fits and rows.max(initial=-1) < prefixes.rows == len(words) == len(chances)):
            raise ShapeError(
                f"step {step} has {len(words)} ids, {len(chances)} scores and the LoD "
                f"{list(map(list, lod_of(step_ids[step])))}, which do not fit the other steps"
            )
        source = sources.owner[prefixes.owner]
        new = np.flatnonzero(~started[source])
        started[source] = True
        # An ended sentence repeats its last token until its source ends.
        kept = np.flatnonzero(np.append(words[rows] != end_id, np.ones(len(new), bool)))
        owner, rows = np.append(owner, source[new]), np.append(rows, new)
        sentences.append(kept)
        tokens.append(words[rows[kept]])
        values.append(chances[rows[kept]])
        rows = prefixes.owner[rows]
    sentence, token, value = (np.concatenate(x[::-1]) for x in (sentences, tokens, values))
    written = Sequences(np.bincount(sentence, minlength=len(owner)))
    order = np.argsort(sentence, kind="stable")
    ranked = np.lexsort((-value[order][written.ends - 1], owner))
    made = Sequences(written.lengths[ranked])
    order = order[written.starts[ranked][made.owner] + made.position]
    lod = Sequences(np.bincount(owner, minlength=len(started))).lod + made.lod
    return (
        with_lod(P.constant(ids._place, token[order].astype(INT64)), lod),
        with_lod(P.constant(ids._place, value[order]), lod),
    )
