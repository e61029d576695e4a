"""The arithmetic of loss scaling, none of which waits for the device.

A step's *verdict* is a tensor without axes: NaN if a gradient has overflowed, and otherwise at
least 0. So `verdict.above(-1, new, old)` takes a step or leaves it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.row_gradient import restored, stored
from gpugraph.core.tensor import Tensor
from gpugraph.primitives import multi_tensor
from gpugraph.primitives.multi_tensor import Rule, Term
from gpugraph.primitives.upcasting import upcast

#: A scale that reached 0 or infinity could never come back.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-24, 2.0**127


def _unscale(grad: Term, scale: Term) -> tuple[Term]:
    plain = grad / scale
    return (plain * 0 + plain,)


def unscaled(grads: Sequence[Tensor], scale: Tensor | None) -> list[Tensor]:
    """The gradients divided by `scale`, if there is one, and with NaN in place of infinity."""
    wide = list(map(upcast, stored(grads)))
    scales: list[Any] = [1.0] * len(wide) if scale is None else multi_tensor.each(scale, wide)
    found = multi_tensor.apply_to_tensors(_unscale, list(zip(wide, scales, strict=True)))
    return [restored(g, P.cast(x, g._dtype)) for (x,), g in zip(found, grads, strict=True)]


def verdict_on(grads: Sequence[Tensor]) -> Tensor:
    """For results of `unscaled`. Large finite numbers make the sum infinite, but never NaN."""
    return P.reshape(multi_tensor.total_of_squares(stored(grads)), ())


def either(new: Term, old: Term, verdict: Term) -> tuple[Term]:
    return (verdict.above(-1, new, old),)


@cache
def skipping(rule: Rule) -> Rule:
    """An optimizer's `rule`, with a verdict as its last operand."""

    def step(*operands: Term) -> list[Term]:
        *own, verdict = operands
        pairs = zip(rule(*own), (own[0], *own[3:]), strict=False)
        return [verdict.above(-1, new, old) for new, old in pairs]

    return step


def rescale(scale: Term, good: Term, bad: Term, verdict: Term, *settings: Term) -> Sequence[Term]:
    """The next scale, and the counts of the good and of the bad steps in a row."""
    up, down, most_good, most_bad = settings
    good, bad = verdict.above(-1, good + 1, 0), verdict.above(-1, 0, bad + 1)
    grown = (scale * up).above(_GREATEST_SCALE, scale, scale * up)
    shrunk = (scale * down).above(_LEAST_SCALE, scale * down, scale)
    return (
        good.above(most_good, grown, bad.above(most_bad, shrunk, scale)),
        good.above(most_good, 0, good),
        bad.above(most_bad, 0, bad),
    )
