"""The record that gradients are computed from, and the walk back over it.

A tensor points to its node and a node to the nodes of its inputs, never the other way, so a
graph is freed with its outputs without help from the cycle collector.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Sequence
from operator import attrgetter
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.errors import GradientError

#: An input's node, the rule that carries a gradient to it, and what the rule saved.
Edge = tuple["Node", Any, Sequence[Any]]

#: The live ones among the nodes that a thread made over some time.
Span = set[weakref.ref["Node"]]

#: By thread, the span that new nodes join. Empty while training, which then pays nothing.
open_spans: dict[int, Span] = {}
#: For whoever opens spans, to note what has run since the last walk.
seen_since_walk: set[int] = set()

#: Stands for a gradient that would have passed through a dropped node. Reading it raises.
LOST: Any = type("Lost", (), {})()

tick = itertools.count().__next__
_time = attrgetter("time")


class Node:
    """A value that gradients flow to. A leaf has no edges; `edges` is None once they are freed."""

    __slots__ = (
        "__weakref__",
        "behind",
        "edges",
        "grad",
        "origin",
        "owners",
        "shape",
        "stopped",
        "time",
    )
    #: Set on a dropped node: at least those nodes that it came from and that were not dropped.
    behind: weakref.WeakSet[Node]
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
        if open_spans:
            join_span(self)


class Junction(Node):
    """Where the results of one operation meet. It stands for no tensor, and is never freed.

    Each result has an edge `(junction, None, (position,))`. The junction's own rule gets the
    gradients of those that have one, in a dict by position. Where one rule finds the gradients of
    all inputs at once, it gives a junction their list, from which the junction's rules pick.
    """

    __slots__ = ()


class Dropped(Node):
    """A node that was freed before any walk, because a validation loop kept it."""

    __slots__ = ()


def join_span(node: Node) -> None:
    if (span := open_spans.get(threading.get_ident())) is not None:
        span.add(weakref.ref(node, span.discard))


def unfreed(span: Span) -> list[Node]:
    return [node for member in span.copy() if (node := member()) and node.edges]


def drop(nodes: Collection[Node]) -> None:
    history = _history(nodes, ())
    reached = _behind(history).union(history)
    behind: weakref.WeakSet[Node] = weakref.WeakSet()
    for node in nodes:
        node.__class__, node.edges, node.grad, node.behind = Dropped, None, LOST, behind
    behind.update(node for node in reached if type(node) is not Dropped)


def _behind(history: Collection[Node]) -> set[Node]:
    """The dropped nodes of a history, and all that they may have come from."""
    dropped = [node for node in history if type(node) is Dropped]
    sets = {id(node.behind): node.behind for node in dropped}
    return {*dropped, *(node for each in sets.values() for node in each if not node.stopped)}


def lost_gradient() -> GradientError:
    return GradientError(
        "this gradient needs a graph that was dropped: a layer in eval() ran many times with no "
        "backward(), as in a validation loop. If that layer needs no gradients, run it under "
        "no_grad(). If it does, differentiate after fewer calls, with backward(accumulate=True), "
        "or call train() on it and eval() only on its batch norms and dropouts"
    )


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


def leaves(root: Node) -> set[Node]:
    """Those that gradients reach from `root`."""
    return {node for node in _history([root], ()) if node.edges == ()}


def _hastened(history: list[Node], early: Collection[Node]) -> list[Node]:
    """The history with each of the `early` leaves just before the oldest node made from it."""
    found: list[Node] = []
    waiting = {node for node in history[:-1] if node in early}
    for node in [node for node in history if node not in waiting]:
        for parent, _, _ in node.edges or ():
            if parent in waiting:
                waiting.remove(parent)
                found.append(parent)
        found.append(node)
    return [node for node in history if node in waiting] + found


def is_whole(root: Node) -> bool:
    """Whether no walk has freed any of the graph that leads to `root`."""
    return root.edges is not None and all(x.edges is not None for x in _history([root], ()))


def was_walked(root: Node) -> bool:
    """Whether a `backward` that retained its graph has passed through any of that of `root`."""
    return any(x.edges and x.grad is not None for x in _history([root], ()))


def sources(root: Node) -> list[Any]:
    """The tensors of the leaves that gradients reach, or have reached, from `root`."""
    # The nodes that one walk has freed share one list.
    history = _history([root], ())
    lists = {id(n.owners): n.owners for n in (*history, *_behind(history)) if hasattr(n, "owners")}
    found = (owner() for owners in lists.values() for owner in owners)
    return list({id(tensor): tensor for tensor in found if tensor is not None}.values())


def needed(roots: Collection[Node], wants_gradient: Callable[[Any], bool]) -> set[Node]:
    """The history of those nodes, up to `roots`, that come from a tensor that wants a gradient."""
    found: set[Node] = set()
    for node in _history(roots, ()):
        if node.edges:
            if any(parent in found for parent, _, _ in node.edges):
                found.add(node)
        elif node.edges is not None:
            tensors = (owner() for owner in getattr(node, "owners", ()))
            if any(x is not None and wants_gradient(x) for x in tensors):
                found.add(node)
    return set(_history(found, ()))


def _leading_to(history: list[Node], targets: Collection[Node], oldest: Node) -> list[Node]:
    """The part of a history that lies between `targets` and its roots."""
    kept: dict[Node, None] = {}
    for node in history:
        if type(node) is Dropped:
            leads = any(t in node.behind or type(t) is Dropped for t in targets)
        elif node.edges is None:
            # What a freed node was made from is unknown, unless it is older than every target.
            leads = node.time > oldest.time
        else:
            leads = any(parent in kept for parent, _, _ in node.edges)
        if leads or node in targets:
            kept[node] = None
    return list(kept)


class Parts:
    """Holds back the gradients of parts of values, so that each is not padded to its value's size.

    `rule` is that of an edge from a part. `joint(gradient, others, saved)` does its work for
    several, given what each of their edges saved.
    """

    __slots__ = ("held", "joint", "rule", "sizes")

    def __init__(self, rule: Any, joint: Any) -> None:
        self.rule, self.joint = rule, joint
        self.held: dict[Node, list[tuple[Node, Edge, Any]]] = {}
        self.sizes: dict[Node, int] = {}

    def hold(self, node: Node, edge: Edge, gradient: Any) -> bool:
        """Whether there is room for more. Parts that overlap must not pile up."""
        self.held.setdefault(parent := edge[0], []).append((node, edge, gradient))
        size = self.sizes[parent] = self.sizes.get(parent, 0) + math.prod(node.shape)
        return type(room := 2 * math.prod(parent.shape) - size) is int and room > 0

    def release(self, parent: Node) -> tuple[Node, Edge, Any]:
        """What to carry in place of all that is held for `parent`."""
        *others, (node, edge, gradient) = held = self.held.pop(parent)
        del self.sizes[parent]
        if others:
            edge = parent, self.joint, ([g for _, _, g in others], [e[2] for _, e, _ in held])
        return node, edge, gradient


def walk(
    seeds: dict[Node, Any],
    carry: Callable[[Node, Edge, Any], Any],
    add: Callable[[Any, Any], Any],
    parts: Parts,
    *,
    retain: bool,
    targets: Collection[Node] | None = None,
    barriers: Collection[Node] = (),
    early: Collection[Node] = (),
) -> Generator[tuple[Node, Any], None, None]:
    """Yield each node with its whole gradient, newest first.

    `carry(node, edge, gradient)` gives an input's share. With `targets`, only what leads to them
    is visited. Unless `retain`, saved values are freed as soon as they have been used. A node
    behind a dropped one comes first, with `LOST`. An `early` leaf comes as soon as its gradient
    is whole.
    """
    open_spans.pop(threading.get_ident(), None)
    seen_since_walk.clear()
    history = _history(seeds, barriers)
    # Only the oldest target can do without its edges: any other may have been made from a target.
    oldest = None
    if targets is not None:
        oldest = min(targets, key=_time)
        history = _leading_to(history, targets, oldest)
    if [node for node in history if node.edges is None and node is not oldest]:
        lost = _behind(history)
        history = [node for node in history if node not in lost]
        if lost and (targets is not None or not any(node.edges == () for node in history)):
            raise lost_gradient()
        if any(node.edges is None and node is not oldest for node in history):
            raise GradientError(
                "an earlier backward() or grad() has freed part of this graph: pass "
                "retain_graph=True to it, or detach() the value that both use"
            )
        # The other leaves get their gradients, as a head does that follows a frozen backbone.
        yield from ((node, LOST) for node in lost)
    if early:
        history = _hastened(history, early)
    # Each node's gradient so far; a node that is not here is not wanted.
    pending = dict.fromkeys(history) | seeds
    held, of_part = parts.held, parts.rule
    while history:
        node = history.pop()
        gradient = pending.pop(node)
        if node in held:
            share = carry(*parts.release(node))
            gradient = share if gradient is None else add(gradient, share)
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
                elif edge[1] is not of_part:
                    share = carry(node, edge, gradient)
                    pending[parent] = share if earlier is None else add(earlier, share)
                elif not parts.hold(node, edge, gradient):
                    share = carry(*parts.release(parent))
                    pending[parent] = share if earlier is None else add(earlier, share)
                if is_value and not retain:
                    node.edges = None
