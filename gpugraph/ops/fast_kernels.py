"""How an operator runs a fast kernel in place of its formula.

The kernel's result gets one node on the tape, which saves only the inputs. A second kernel finds
all their gradients at once. Under `create_graph` the formula is run again and differentiated
instead, so that the gradients have gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from gpugraph import primitives as P
from gpugraph.backends.base import Array
from gpugraph.backends.norms import Norms
from gpugraph.core.modes import state
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import observers
from gpugraph.ops import autograd

#: Given the result's gradient and the inputs, as arrays, it returns a gradient for each input.
Backward = Callable[..., Sequence[Array | None]]


def kernels(name: str, x: Tensor, axis: int) -> Norms | None:
    """The backend, if it offers this kernel for `x`."""
    backend, data = x._place._backend, x._data
    offered = 0 not in data.shape and backend.offers(name, data, axis)
    return cast(Norms, backend) if offered else None


def unobserved(*inputs: Any) -> bool:
    """Whether operators on these inputs may be merged: nothing lists them, and they may run."""
    if state.tracer is not None or observers:
        return False
    place = state.place
    for x in inputs:  # noqa: SIM110 (a generator would double the cost)
        if not isinstance(x, Tensor) or x._place is not place:
            return False
    return True


def is_tracked(x: Tensor | None) -> bool:
    return x is not None and x._node is not None and not x._node.stopped


class _Gradients:
    """The rule of all the edges of one node."""

    __slots__ = ("arrays", "backward", "formula", "nodes", "pending", "source")

    def __init__(
        self, inputs: Sequence[Tensor | None], backward: Backward, formula: Callable[..., Tensor]
    ) -> None:
        self.arrays: list[Array | None] = []
        self.nodes: dict[int, Node] = {}
        for i, x in enumerate(inputs):
            self.arrays.append(None if x is None else x._value_on(x._place))
            if x is not None and (node := x._node) and not node.stopped:
                self.nodes[i] = node
        self.backward, self.formula = backward, formula
        #: The gradients that no edge has taken yet, and the one that they came from.
        self.pending: dict[int, Any] = {}
        self.source: Tensor | None = None

    def __call__(self, g: Tensor, position: int) -> Tensor:
        if g is not self.source:
            if state.recording:
                self.pending = self._from_formula(g)
            else:
                found = self.backward(g._data, *self.arrays)
                self.pending = {i: wrap(found[i], g._place) for i in self.nodes}
        share: Tensor = self.pending.pop(position)
        self.source = g if self.pending else None
        return share

    def _from_formula(self, g: Tensor) -> dict[int, Any]:
        inputs: list[Any] = [None if x is None else wrap(x, g._place) for x in self.arrays]
        originals = []
        for i, node in self.nodes.items():
            inputs[i]._node = node
            originals.append(inputs[i])
            # With nodes of their own, the inputs are independent even if one came from another.
            inputs[i] = P.identity(inputs[i])
        found = autograd.grad(
            self.formula(*inputs),
            [inputs[i] for i in self.nodes],
            g,
            create_graph=True,
            no_grad_vars=originals,
        )
        return dict(zip(self.nodes, found, strict=True))


def result(
    array: Array,
    inputs: Sequence[Tensor | None],
    backward: Backward,
    formula: Callable[..., Tensor],
) -> Tensor:
    """`formula(*inputs)`, whose values a kernel has found. The first input is never None."""
    out = wrap(array, cast(Tensor, inputs[0])._place)
    if state.recording and any(map(is_tracked, inputs)):
        rule = _Gradients(inputs, backward, formula)
        edges = [(node, rule, (i,)) for i, node in rule.nodes.items()]
        out._node = Node(array.shape, edges)
    return out
