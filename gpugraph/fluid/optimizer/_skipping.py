"""An optimizer's step under loss scaling, which takes effect only if no gradient overflowed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from gpugraph import primitives as P
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.primitives import loss_scaling, multi_tensor

T = TypeVar("T")
Pairs = list[tuple[Parameter, Tensor]]


def unless_overflow(
    optimizer: Any, pairs: Pairs, step: Callable[[Pairs], T], adds: bool = False
) -> T:
    """`step(pairs)`. It `adds` if it may change the parameters beyond the optimizer's rule."""
    if state.amp is None or (scaler := state.amp.scaler) is None:
        return step(pairs)
    with switched(amp=None, recording=False):
        pairs = [(p, g) for p, g in pairs if g is not None and p.trainable]
        # Whatever else is no gradient, the step refuses.
        if not pairs or not all(
            isinstance(g, Tensor) and g._place is state.place for _, g in pairs
        ):
            return step(pairs)
        grads = scaler._unscaled(pairs)
        pairs = [(p, g) for (p, _), g in zip(pairs, grads, strict=True)]
        verdict = loss_scaling.verdict_on(grads)
        if optimizer._is_extended():  # its hooks may change anything, so the host has to decide
            result = step([] if math.isnan(float(verdict)) else pairs)
        else:
            before = {p: P.detach(p) for p, _ in pairs if adds}
            try:
                optimizer._verdict = verdict
                result = step(pairs)
            finally:
                vars(optimizer).pop("_verdict", None)
            rows = [(p, old, verdict) for p, old in before.items()]
            kept = multi_tensor.apply_to_tensors(loss_scaling.either, rows)
            for p, (value,) in zip(before, kept, strict=True):
                p._assign(value._data)
        scaler._update(verdict)
        return result
