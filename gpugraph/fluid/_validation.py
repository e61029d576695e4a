"""Bounds the graphs that a validation loop keeps alive, as with `total += loss`.

Paddle's `eval()` stops all recording until the next `train()`. Here recording goes on, so that
gradients flow, and the oldest graphs that nothing seems to need are dropped instead. A gradient
that needed one of them raises.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict, deque
from functools import partial
from typing import TYPE_CHECKING, Any

from gpugraph.core import tape
from gpugraph.core.modes import state
from gpugraph.core.tape import Node, Span
from gpugraph.core.tensor import Parameter, Tensor

if TYPE_CHECKING:
    from gpugraph.fluid.dygraph.layers import Layer

#: The graphs of each layer's latest calls are kept whatever their size. A triplet loss makes three.
LATEST_CALLS = 3
#: The bytes that earlier calls may hold in all.
BUDGET = 32 << 20
#: About what a node's Python objects take.
_NODE_BYTES = 600

#: The layers that have been in eval, by id.
_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
#: Whether `eval()` is more recent than `train()` in any thread. If not, Paddle keeps graphs too.
_evaluating = False


class _Calls(threading.local):
    """A call's span runs until the next call, so it also has the loss computed from its result."""

    def __init__(self) -> None:
        self.latest: defaultdict[int, deque[Span]] = defaultdict(deque)
        self.earlier: deque[tuple[Span, int]] = deque()
        self.earlier_bytes = 0


_calls = _Calls()


def note_train() -> None:
    global _evaluating
    _evaluating = False
    tape.open_spans.clear()


def note_eval(layer: Layer | None) -> None:
    global _evaluating
    _evaluating = True
    if layer is not None:
        _enrol(layer)


def _enrol(layer: Layer) -> None:
    """With its sublayers, since the copy of a layer in eval has had no `eval()`."""
    if id(layer) not in _layers:
        _layers[id(layer)] = layer
        for child in layer._sub_layers.values():
            if child is not None:
                _enrol(child)


def note_call(layer: Layer, outermost: bool) -> None:
    """`layer` is about to run in eval, and no layer around it is in eval."""
    if not (_evaluating and state.recording):
        return
    # The frozen parts of a network in training run once between two walks, and stay unwatched.
    if not outermost and id(layer) not in tape.seen_since_walk:
        tape.seen_since_walk.add(id(layer))
        return
    calls = _calls
    _enrol(layer)
    aged = []
    if id(layer) not in calls.latest:  # a loop may make a new layer for each batch
        dead = [key for key in calls.latest if key not in _layers]
        aged = [span for key in dead for span in calls.latest.pop(key)]
    latest = calls.latest[id(layer)]
    latest.append(tape.open_span())
    if len(latest) > LATEST_CALLS:
        aged.append(latest.popleft())
    for span in aged:
        if size := _size(span):
            calls.earlier.append((span, size))
            calls.earlier_bytes += size
    if calls.earlier_bytes > BUDGET:
        _drop_oldest(calls)


def _is_weight(array: Any) -> bool:
    return state.place is not None and state.place._backend.is_frozen(array)


def _size(span: Span) -> int:
    """The bytes that a span holds, less the weights."""
    nodes, sizes = tape.unfreed(span), {}
    for node in nodes:
        for _, rule, saved in node.edges or ():
            for array in [x._data for x in saved if isinstance(x, Tensor)]:
                base = getattr(array, "base", None)  # a view holds all of it
                whole: Any = base if type(base) is type(array) else array
                if not (_is_weight(array) or _is_weight(whole)):
                    sizes[id(whole)] = whole.nbytes
            if isinstance(rule, partial) or getattr(rule, "__closure__", None):
                sizes[id(node)] = 4 * math.prod(node.shape)  # a guess at what it hides
    return len(nodes) * _NODE_BYTES + sum(sizes.values())


def _drop_oldest(calls: _Calls) -> None:
    resting = {
        id(parameter)
        for layer in list(_layers.values())
        if state.all_in_eval or not layer.training
        for parameter in layer._parameters.values()
    }

    def wants_gradient(x: Tensor) -> bool:
        return not isinstance(x, Parameter) or (x.trainable and id(x) not in resting)

    spans = [span for span, _ in calls.earlier]
    spans += [span for latest in calls.latest.values() for span in latest]
    needed = tape.needed([node for span in spans for node in tape.unfreed(span)], wants_gradient)
    oldest: list[Node] = []
    # Going well below the budget makes the search above rare.
    while calls.earlier_bytes > BUDGET * 3 // 4:
        span, size = calls.earlier.popleft()
        calls.earlier_bytes -= size
        oldest += tape.unfreed(span)
    tape.drop([node for node in oldest if node not in needed])
