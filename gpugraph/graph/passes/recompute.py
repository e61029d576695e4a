"""Computes large, cheap activations again for the backward pass, instead of keeping them.

What follows a convolution, such as a batch norm, a residual and a relu, is one or two passes over
an image that the norm's gradient keeps anyway. The copies have the same bits as the originals.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

from gpugraph.backends.base import Backend
from gpugraph.graph.recorder import CONSTANT, GIVEN, RESULT, VIEWS, Value, substitute

#: A smaller activation is kept.
_LEAST_BYTES = 3 << 20
#: The multiplications for each element that a weight's gradient must make, to dwarf another pass.
_LEAST_WORK = 64
#: Residuals lead back through many blocks, which would all be in memory again at once.
_MOST_CALLS = 12
_BACKWARD = frozenset({"conv2d_weight_grad", "batch_norm_grad"})


def _recipe(y: Value) -> Value | None:
    """One cheap call that gives `y`."""
    if y.kernel in ("fused", "batch_norm"):
        return y
    if y.kernel != RESULT or (call := y.args[0]).kernel != "batch_norm_training":
        return None
    result, (mean, variance, *_) = call.results
    x, norm, _ = call.args
    args = (x, norm._replace(mean=mean, variance=variance))
    return Value(y.shape, y.dtype, "batch_norm", args, call.operator) if y is result else None


def _work(reader: Value, y: Value) -> int:
    if reader.kernel != "conv2d_weight_grad" or reader.args[0] is not y:
        return 0
    return int(math.prod(reader.shape) // y.shape[1])


class _Recomputing:
    def __init__(self, values: Sequence[Value], outputs: Sequence[Value]) -> None:
        #: The positions of the values that read each.
        self.reads: dict[Value, list[int]] = defaultdict(list)
        #: Those that are not kept, each with the position at which its backward pass begins.
        self.dropped: dict[Value, int] = {}
        self.copies: dict[Value, Value] = {}
        self.result: list[Value] = []
        for time, value in enumerate(values):
            for x in value.operands:
                self.reads[x].append(time)
        turns = [time for time, value in enumerate(values) if value.kernel in _BACKWARD]
        ends = set(outputs)
        for time, y in enumerate(values[: turns[-1]]):
            if y.nbytes < _LEAST_BYTES or y in ends:
                continue
            turn, readers = turns[bisect.bisect(turns, time)], [values[t] for t in self.reads[y]]
            late = [t for t in self.reads[y] if t >= turn]
            pays = sum(_work(values[t], y) for t in late) >= _LEAST_WORK
            is_viewed = any(reader.kernel in VIEWS for reader in readers)
            if pays and not is_viewed and self._fits([y], late[0]):
                self.dropped[y] = turn

    def _is_at_hand(self, x: Value, time: int) -> bool:
        if x.kernel == CONSTANT or x.kernel in GIVEN or x.nbytes * 16 < _LEAST_BYTES:
            return True
        return x not in self.dropped and max(self.reads[x], default=-1) >= time

    def _fits(self, wanted: list[Value], time: int) -> bool:
        """Whether a few cheap calls give these from what is at hand then."""
        for _ in range(_MOST_CALLS):
            if (recipe := _recipe(wanted.pop())) is None:
                return False
            wanted += [x for x in recipe.operands if not self._is_at_hand(x, time)]
            if not wanted:
                return True
        return False

    def again(self, y: Value, time: int) -> Value:
        if self._is_at_hand(y, time) or (recipe := _recipe(y)) is None:
            return y
        if y not in self.copies:
            args = substitute([*recipe.args], lambda x: self.again(x, time))
            self.copies[y] = Value(y.shape, y.dtype, recipe.kernel, (*args,), recipe.operator)
            self.result.append(self.copies[y])
        return self.copies[y]

    def add(self, value: Value, time: int) -> None:
        def read(x: Value) -> Value:
            return self.again(x, time) if self.dropped.get(x, math.inf) <= time else x

        if not self.dropped.keys().isdisjoint(value.operands):
            value.args = tuple(substitute(arg, read) for arg in value.args)
        self.result.append(value)


def recompute(values: Sequence[Value], outputs: Sequence[Value], backend: Backend) -> list[Value]:
    """Rewrite the values in place, and return them in order, with the new ones."""
    if not backend.has_cheap_calls or all(x.kernel != "conv2d_weight_grad" for x in values):
        return list(values)
    plan = _Recomputing(values, outputs)
    for time, value in enumerate(values):
        plan.add(value, time)
    return plan.result
