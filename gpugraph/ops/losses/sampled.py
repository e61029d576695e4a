"""Losses that look at a few of very many classes: drawn ones, or those on a path in a tree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import FLOAT64, INT64
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.losses.classification import with_gradient_of
from gpugraph.ops.math.reductions import pick
from gpugraph.ops.math.unary import soft_plus
from gpugraph.ops.sequence.lod import in_range
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part, row

#: The samplers of `nce`, in the order of their codes.
SAMPLERS = ("uniform", "log_uniform", "custom_dist")
#: Paddle's bound on a logit in the tree, and what it takes from that of an accidental hit.
_TREE_BOUND, _HIT_PENALTY = 40.0, 1e20


def _looked_up(table: Tensor, index: Tensor, what: str) -> Tensor:
    flat = P.reshape(table, (math.prod(table._shape),))
    return P.reshape(pick(flat, P.reshape(index, (math.prod(index._shape),)), what), index._shape)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, what: str) -> Tensor:
    """`x @ weight.T + bias`, at a few columns of each row."""
    (samples, count), (classes, features) = index._shape, weight._shape
    table = P.reshape(weight, (1, classes, features))
    chosen = P.gather(table, P.reshape(index, (1, samples * count)), what)
    chosen = P.reshape(chosen, (samples, count, features))
    out = P.reshape(P.matmul(chosen, P.reshape(x, (samples, features, 1))), index._shape)
    return out if bias is None else P.add(out, _looked_up(bias, index, what))


def _check_classifier(x: Tensor, weight: Tensor, bias: Tensor | None, label: Tensor) -> None:
    checks.floats("the input", x)
    checks.rank("the input", x, 2, 2, "[samples, features]")
    checks.same_dtype("the input", x, "the weight", weight)
    checks.shape("the weight", weight, (*weight._shape[:1], x._shape[1]), "for the input")
    if bias is not None:
        checks.same_dtype("Bias", bias, "the weight", weight)
        if bias._shape != weight._shape[:1]:
            checks.shape("Bias", bias, (weight._shape[0], 1), "for the weight")
    _check_labels(label, x._shape[0])


def _check_labels(label: Tensor, samples: int) -> None:
    checks.indices("Label", label)
    checks.rank("Label", label, 2, 2, "[samples, true classes]")
    checks.shape("Label", label, (samples, label._shape[1]), "for the input's samples")


def _zipf(classes: Tensor, count: int) -> Tensor:
    """The chance of each class under a log-uniform distribution over `count` of them."""
    ranks = P.add(P.cast(classes, FLOAT64), 1)
    return P.divide(P.log1p(P.divide(1, ranks)), math.log(count + 1))


def _below(values: Tensor, count: int) -> Tensor:
    return P.minimum(P.cast(values, INT64), count - 1)


@operator(
    "nce",
    "Input Label Weight Bias? SampleWeight? CustomDistProbs? CustomDistAlias? "
    "CustomDistAliasProbs?",
    "Cost SampleLogits SampleLabels",
    reads_int64=True,
    saved_for=1,
)
def nce(
    x: Tensor,
    label: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    sample_weight: Tensor | None = None,
    chances: Tensor | None = None,
    aliases: Tensor | None = None,
    own_chances: Tensor | None = None,
    *,
    num_total_classes: int,
    num_neg_samples: int = 10,
    sampler: int = 0,
    seed: int = 0,
    custom_neg_classes: Sequence[int] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    _check_classifier(x, weight, bias, label)
    classes, samples, what = num_total_classes, x._shape[0], "nce: Label"
    checks.shape("Weight", weight, (classes, x._shape[1]), "for num_total_classes")
    checks.sizes("[num_total_classes - 1, num_neg_samples]", [classes - 1, num_neg_samples], 1)
    draws = P.cast(P.uniform(x._place, (2, samples, num_neg_samples), seed or None), FLOAT64)
    if sampler == 1:
        # As in Paddle, this never draws the last class.
        ranks = P.exp(P.multiply(row(draws, 0), math.log(classes)))
        noise = _below(P.subtract(ranks, 1), classes - 1)
    else:
        noise = _below(P.multiply(row(draws, 0), classes), classes)
    if sampler == 2 and chances is not None and aliases is not None and own_chances is not None:
        stays = P.less(row(draws, 1), P.cast(_looked_up(own_chances, noise, what), FLOAT64))
        noise = P.where(stays, noise, P.cast(_looked_up(aliases, noise, what), INT64))
    elif sampler not in (0, 1):
        raise ArgumentError(f"sampler is {sampler}, expected 0, 1, or 2 with its three tables")
    if custom_neg_classes:
        fixed = P.constant(x._place, np.array([custom_neg_classes], INT64))
        noise = P.broadcast_to(fixed, (samples, len(custom_neg_classes)))
    index = P.concat([P.cast(label, INT64), noise], 1)
    if sampler == 2 and chances is not None:
        chance = _looked_up(P.detach(chances), index, what)
    elif sampler == 1:
        chance = _zipf(index, classes - 1)
    else:
        chance = P.full(x._place, (1,), 1 / classes, FLOAT64)
    logits = _logits(x, weight, bias, index, what)
    # The log-odds of noise against data, where Paddle takes the sigmoid for the data's chance.
    expected = P.cast(P.log(P.multiply(chance, num_neg_samples)), x._dtype)
    odds = P.add(expected, soft_plus(P.negative(logits)))
    count = index._shape[1]
    is_true = P.table(x._place, (count,), BOOL, lambda: np.arange(count) < label._shape[1])
    cost = P.reduce(soft_plus(P.where(is_true, odds, P.negative(odds))), "sum", (1,))
    if sample_weight is not None:
        checks.same_dtype("SampleWeight", sample_weight, "Input", x)
        if sample_weight._shape != (samples,):
            checks.shape("SampleWeight", sample_weight, (samples, 1), "for one weight per sample")
        cost = P.multiply(cost, P.reshape(P.detach(sample_weight), cost._shape))
    return cost, P.sigmoid(P.detach(logits)), index


def _heap_paths(label: Tensor, classes: int, what: str) -> tuple[Tensor, Tensor]:
    """The nodes above each leaf of a complete binary tree, then -1; and the turn at each."""
    leaf = P.add(in_range(P.cast(label, INT64), classes, what), classes)
    shifts = 2 ** np.arange((classes - 1).bit_length(), dtype=INT64)
    below = P.divide(leaf, P.constant(label._place, shifts))
    above = P.divide(below, 2)
    return P.subtract(above, 1), P.multiply_add(above, -2, below)


@operator(
    "hierarchical_sigmoid",
    "X W Label PathTable? PathCode? Bias?",
    "Out PreOut",
    reads_int64=True,
    side_outputs="W_Out",
    saved_for=1,
)
def hierarchical_sigmoid(
    x: Tensor,
    weight: Tensor,
    label: Tensor,
    nodes: Tensor | None = None,
    turns: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_classes: int = 2,
) -> tuple[Tensor, Tensor]:
    """As in Paddle, a path pays a constant log(2) for each step that it is shorter by."""
    _check_classifier(x, weight, bias, label)
    checks.shape("Label", label, (x._shape[0], 1), "for one class per sample")
    if nodes is None or turns is None:
        if nodes is not turns or num_classes < 2:
            raise ArgumentError("expected both PathTable and PathCode, or 2 or more num_classes")
        nodes, turns = _heap_paths(label, num_classes, "hierarchical_sigmoid: Label")
    else:
        checks.indices("PathTable", nodes)
        checks.rank("PathTable", nodes, 2, 2, "[samples, depth]")
        checks.shape("PathTable", nodes, (x._shape[0], nodes._shape[1]), "for one path per sample")
        checks.shape("PathCode", turns, nodes._shape, "like PathTable")
    logits = _logits(x, weight, bias, P.maximum(nodes, 0), "hierarchical_sigmoid: PathTable")
    logits = with_gradient_of(P.clip(logits, -_TREE_BOUND, _TREE_BOUND), logits)
    logits = P.where(P.less(nodes, 0), 0, logits)
    soft = soft_plus(logits)
    loss = P.subtract(soft, P.where(P.equal(turns, 0), 0, logits))
    return P.reduce(loss, "sum", (1,)), P.detach(soft)


def _distinct_draws(label: Tensor, classes: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The labels, then `count` distinct log-uniform classes; and each one's chance of being drawn.

    Classes arrive after exponential waits, which orders them as drawing until `count` differ does.
    """
    if count > classes:
        raise ArgumentError(f"num_samples is {count}, expected at most the {classes} classes")
    place, what = label._place, "sample_logits: Labels"
    rates = _zipf(P.positions(place, classes, INT64), classes)
    # Half a step of the generator keeps every wait above 0.
    uniform = P.add(P.cast(P.uniform(place, (classes,), seed or None), FLOAT64), 2.0**-25)
    waits = P.divide(P.negative(P.log(uniform)), rates)
    drawn = part(P.argsort(waits, False), 0, 0, count)
    elapsed = pick(waits, part(drawn, 0, count - 1, count), what)
    shared = P.broadcast_to(drawn, (label._shape[0], count))
    index = P.concat([P.cast(label, INT64), shared], 1)
    absent = P.exp(P.multiply(_looked_up(rates, index, what), P.negative(elapsed)))
    return index, P.subtract(1, absent)


def _sampled(
    logits: Tensor, label: Tensor, index: Tensor | None = None, *_: Any, **attrs: Any
) -> list[Spec]:
    shape = (*logits._shape[:1], *(trues + attrs["num_samples"] for trues in label._shape[1:]))
    kind = index._dtype if index is not None and attrs["use_customized_samples"] else INT64
    return [Spec(shape, kind), *[Spec(shape, logits._dtype)] * 2, Spec(label._shape, INT64)]


@operator(
    "sample_logits",
    "Logits Labels CustomizedSamples? CustomizedProbabilities?",
    "Samples Probabilities SampledLogits SampledLabels",
    gradient_slots="Logits",
    result=_sampled,
    reads_int64=True,
    side_outputs="LogitsDim LabelsDim",
    saved_for=1,
)
def sample_logits(
    logits: Tensor,
    label: Tensor,
    index: Tensor | None = None,
    chances: Tensor | None = None,
    *,
    use_customized_samples: bool = False,
    remove_accidental_hits: bool = True,
    num_samples: int,
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    checks.floats("Logits", logits)
    checks.rank("Logits", logits, 2, 2, "[samples, classes]")
    checks.sizes("num_samples", [num_samples], 1)
    samples, classes = logits._shape
    _check_labels(label, samples)
    trues = label._shape[1]
    shape = samples, trues + num_samples
    if not use_customized_samples:
        index, chances = _distinct_draws(label, classes, num_samples, seed)
    elif index is None or chances is None:
        raise ArgumentError("use_customized_samples needs the samples and their probabilities")
    elif not index._shape == chances._shape == shape:
        raise ShapeError(
            f"the samples and probabilities have shapes {list(index._shape)} and "
            f"{list(chances._shape)}, expected {list(shape)}: the labels, then num_samples more"
        )
    checks.indices("CustomizedSamples", index)
    chances = P.cast(P.detach(chances), logits._dtype)
    out = P.subtract(pick(logits, index, "sample_logits: Samples"), P.log(chances))
    if remove_accidental_hits:
        true = P.reshape(part(index, 1, 0, trues), (samples, 1, trues))
        hit = P.reduce(P.equal(P.reshape(index, (*shape, 1)), true), "max", (2,))
        drawn = P.constant(logits._place, np.arange(shape[1]) >= trues)
        out = P.where(P.logical_and(P.reshape(hit, shape), drawn), -_HIT_PENALTY, out)
    first = P.broadcast_to(P.positions(logits._place, trues, INT64), label._shape)
    return P.identity(index), chances, out, first
