"""Runs a function that is written in elementwise primitives as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.updates import Term, Update
from gpugraph.core.modes import recording, state
from gpugraph.core.tape import Node, leaves
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.primitives.calls import restored, saved, with_node

Function = Callable[..., Tensor]


class _Tracing:
    """The place and the backend of tensors that hold terms in place of arrays."""

    _infers_shapes = True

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


def _traced(function: Function, arity: int) -> Update:
    place: Any = _Tracing()
    with recording(False):
        return Update(lambda *terms: [function(*(wrap(x, place) for x in terms))._data], arity)


def _has_gradient(function: Function, arity: int, position: int) -> bool:
    place: Any = _Tracing()
    given, start = [wrap(Term(), place) for _ in range(arity)], Node(())
    given[position]._node = start
    with recording(True):
        end = function(*given)._node
    return end is not None and start in leaves(end)


def _gradient(function: Function, position: int, g: Tensor, *operands: Tensor) -> Tensor:
    """That of one operand, by the primitives' rules. The tensors hold terms."""
    x, given = operands[position], list(operands)
    start = Node((), [(x._node, lambda g: g, ())] if x._node else [])
    given[position] = with_node(x, start)
    with recording(True):
        end = function(*given)._node
    assert end is not None
    pending = {end: g}
    while (node := max(pending, key=lambda node: node.time)) is not start:
        gradient = pending.pop(node)
        for parent, rule, kept in node.edges or ():
            if parent.time >= start.time:
                share = rule(gradient, *restored(kept, node))
                pending[parent] = P.add(pending[parent], share) if parent in pending else share
    return P.multiply(g, 1) if pending[start] is g else pending[start]  # a formula needs a step


def one_pass(function: Function) -> Function:
    """Decorate a function that only passes its tensors and numbers to elementwise primitives.

    Each of those needs a tensor among its arguments, and none may be a cast or a power. The tape
    saves the operands alone, and each one's gradient is a kernel that computes the rest again.
    """
    traced = functools.cache(functools.partial(_traced, function))

    @functools.cache
    def gradient(arity: int, position: int) -> Function | None:
        """None for an operand that is only compared, so that no zeros flow through its history."""
        if not _has_gradient(function, arity, position):
            return None
        return one_pass(functools.partial(_gradient, function, position))

    @functools.wraps(function)
    def run(first: Tensor, *others: Any) -> Tensor:
        if (place := first._place)._infers_shapes:
            return function(first, *others)
        operands, tracked = [first._data], first._node
        for x in others:
            if isinstance(x, Tensor):
                x, tracked = x._data, tracked or x._node
            operands.append(x)
        update = traced(len(operands))
        try:
            kernel = place._kernels[update]
        except KeyError:
            kernel = place._kernels[update] = place._backend.chained(update.formula)
        out = wrap(kernel(*operands, *update.literals), place)
        if tracked and state.recording:
            kept = [saved(x) if isinstance(x, Tensor) else x for x in (first, *others)]
            nodes = (getattr(x, "_node", None) for x in kept)
            edges = [
                (x, rule, kept)
                for i, x in enumerate(nodes)
                if x and not x.stopped and (rule := gradient(len(kept), i))
            ]
            if edges:
                out._node = Node(out._data.shape, edges)
        return out

    return run
