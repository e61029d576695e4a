"""Runs a function that is written in elementwise primitives as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.updates import Term, Update
from gpugraph.core.modes import recording, state
from gpugraph.core.tensor import Tensor, wrap


class _Tracing:
    """The place and the backend of tensors that hold terms in place of arrays."""

    def __init__(self) -> None:
        self._backend, self._kernels = self, dict[str, Any]()

    def elementwise(self, function: str, arity: int) -> Callable[..., Term]:
        return functools.partial(Term, function)

    def chained(self, formula: Formula) -> Callable[..., Term]:
        def run(*operands: Term | Scalar) -> Any:
            values = list(operands)
            for function, args in formula.steps:
                values.append(Term(function, *(values[i] for i in args)))
            return values[-1]

        return run


def one_pass(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a function that only passes its tensors and numbers to elementwise primitives.

    Each of those needs a tensor among its arguments. Where the result goes on the tape, they run
    one by one, so that it has a gradient.
    """

    @functools.cache
    def traced(arity: int) -> Update:
        place: Any = _Tracing()
        with recording(False):
            return Update(lambda *terms: [function(*(wrap(x, place) for x in terms))._data], arity)

    @functools.wraps(function)
    def run(first: Tensor, *others: Any) -> Tensor:
        operands, tracked = [first._data], first._node
        for x in others:
            if isinstance(x, Tensor):
                x, tracked = x._data, tracked or x._node
            operands.append(x)
        if (tracked and state.recording) or (place := first._place)._infers_shapes:
            return function(first, *others)
        update = traced(len(operands))
        return wrap(place._backend.fused((*operands, *update.literals), update.formula), place)

    return run
