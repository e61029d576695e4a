"""The record that gradients are computed from, and the walk back over it.

A tensor points to its node and a node to the nodes of its inputs, never the other way, so a
graph is freed with its outputs without help from the cycle collector.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.errors import GradientError

#: An input's node, the rule that carries a gradient to it, and what the rule saved.
Edge = tuple["Node", Any, Sequence[Any]]

tick = itertools.count().__next__
_time = attrgetter("time")


class Node:
    """A value that gradients flow to. A leaf has no edges; `edges` is None once they are freed."""

    __slots__ = ("edges", "grad", "origin", "owners", "shape", "stopped", "time")
    #: The operator and line that made it. Set only while NaNs are watched for.
    origin: str
    #: Weak references: for a leaf, to its tensor; for a node that `backward` has freed, to the
    #: tensors of the leaves that it reached. Unset on other nodes.
    owners: list[Callable[[], Any]]

    def __init__(self, shape: Shape, edges: Sequence[Edge] = ()) -> None:
        self.shape = shape
        self.edges: Sequence[Edge] | None = edges
        self.time = tick()
        self.stopped = False
        self.grad: Any = None


class Junction(Node):
    """Where the results of one operation meet. It stands for no tensor, and is never freed.

    Each result has an edge `(junction, None, (position,))`. The junction's own rule gets the
    gradients of those that have one, in a dict by position.
    """

    __slots__ = ()


def _history(roots: Collection[Node], barriers: Collection[Node]) -> list[Node]:
    """Every node that gradients reach from `roots`, oldest first."""
    seen, found = {*roots, *barriers}, list(roots)
    for node in found:
        if node.edges:
            for parent, _, _ in node.edges:
                if parent not in seen and not parent.stopped:
                    seen.add(parent)
                    found.append(parent)
    found.sort(key=_time)
    return found


def sources(root: Node) -> list[Any]:
    """The tensors of the leaves that gradients reach, or have reached, from `root`."""
    # The nodes that one walk has freed share one list.
    lists = {id(n.owners): n.owners for n in _history([root], ()) if hasattr(n, "owners")}
    found = (owner() for owners in lists.values() for owner in owners)
    return list({id(tensor): tensor for tensor in found if tensor is not None}.values())


def _leading_to(history: list[Node], targets: Collection[Node], oldest: Node) -> list[Node]:
    """The part of a history that lies between `targets` and its roots."""
    kept: dict[Node, None] = {}
    for node in history:
        if node.edges is None:
            # What a freed node was made from is unknown, unless it is older than every target.
            leads = node.time > oldest.time
        else:
            leads = any(parent in kept for parent, _, _ in node.edges)
        if leads or node in targets:
            kept[node] = None
    return list(kept)


def walk(
    seeds: dict[Node, Any],
    carry: Callable[[Node, Edge, Any], Any],
    add: Callable[[Any, Any], Any],
    *,
    retain: bool,
    targets: Collection[Node] | None = None,
    barriers: Collection[Node] = (),
) -> Iterator[tuple[Node, Any]]:
    """Yield each node with its whole gradient, newest first.

    `carry(node, edge, gradient)` gives an input's share. With `targets`, only what leads to them
    is visited. Unless `retain`, saved values are freed as soon as they have been used.
    """
    history = _history(seeds, barriers)
    # Only the oldest target can do without its edges: any other may have been made from a target.
    oldest = None
    if targets is not None:
        oldest = min(targets, key=_time)
        history = _leading_to(history, targets, oldest)
    if [node for node in history if node.edges is None and node is not oldest]:
        raise GradientError(
            "an earlier backward() or grad() has freed part of this graph: pass "
            "retain_graph=True to it, or detach() the value that both use"
        )
    # Each node's gradient so far; a node that is not here is not wanted.
    pending = dict.fromkeys(history) | seeds
    while history:
        node = history.pop()
        gradient = pending.pop(node)
        if gradient is None:
            continue
        if is_value := type(node) is not Junction:
            yield node, gradient
        for edge in node.edges or ():
            parent = edge[0]
            if parent in pending:
                earlier = pending[parent]
                if edge[1] is None:
                    pending[parent] = gathered = earlier or {}
                    gathered[edge[2][0]] = gradient
                else:
                    share = carry(node, edge, gradient)
                    pending[parent] = share if earlier is None else add(earlier, share)
                if is_value and not retain:
                    node.edges = None
