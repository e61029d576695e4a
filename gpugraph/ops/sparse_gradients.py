"""Tells whether Paddle would hold a table's gradient as rows, for Adam then takes other steps.

Gradients here are always dense. All sparse lookups of a table reach it through one node, so its
gradient came from them alone if it is the very array that passed that node.
"""

from __future__ import annotations

import weakref
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.modes import state
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor, wrap


class _Gate(Node):
    """A node that many graphs share, so that no walk may free it."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "owners" and (name != "edges" or value is not None):
            super().__setattr__(name, value)


#: By the `id` of a table, for as long as it lives.
_gates: dict[int, _Gate] = {}


def looked_up(table: Tensor) -> Tensor:
    """The table, as a sparse lookup should take it."""
    node = table._node
    if node is None or not table.persistable or not state.recording or state.tracer is not None:
        return table
    if id(table) not in _gates:
        _gates[id(table)] = _Gate(node.shape, [(node, lambda g: g, ())])
        weakref.finalize(table, _gates.pop, id(table)).atexit = False
    alias = wrap(table._value_on(table._place), table._place)
    alias._node = _gates[id(table)]
    return alias


def has_rows(table: Tensor) -> bool:
    """Whether only sparse lookups gave the table its present gradient."""
    gate = _gates.get(id(table))
    if gate is None or gate.grad is None:
        return False
    grad = table._grad_ivar()
    return grad is not None and grad._data is gate.grad._data


def replace_gradient(table: Tensor, grad: Tensor) -> None:
    """Give any leaf another gradient, which has rows if the present one has."""
    for node in table._any_node(), _gates[id(table)] if has_rows(table) else None:
        if node is not None:
            node.grad = grad


def row_sizes(grad: Tensor) -> Tensor:
    """For each element, the largest magnitude in its row."""
    return P.broadcast_to(P.reduce(P.abs(grad), "max", (1,)), grad._shape)
