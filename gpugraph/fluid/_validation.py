"""Bounds the graphs that a validation loop keeps alive, as with `total += loss`.

Paddle's `eval()` stops all recording until the next `train()`. Here recording goes on, so that
gradients flow, and the oldest graphs that nothing seems to need are dropped instead. Those that
something in training may need go much later. A gradient that needed a dropped graph raises.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gpugraph.core import tape
from gpugraph.core.modes import state
from gpugraph.core.tape import Node
from gpugraph.core.tensor import Parameter, Tensor

if TYPE_CHECKING:
    from gpugraph.fluid.dygraph.layers import Layer

#: The graphs of each layer's latest calls are kept whatever their size. A triplet loss makes three.
LATEST_CALLS = 3
#: The bytes that earlier calls may hold in all.
BUDGET = 32 << 20
#: The calls of each layer and the bytes in all that are kept while training may need them.
TRAINING_CALLS, TRAINING_BUDGET = 16, 128 << 20
#: How many budgets a recurrence gets, and a loop that has differentiated since the last `eval()`.
LENIENCE = 16
#: Outside layers, this many live nodes count as a call even if they use no parameter.
LONGEST_SPAN = 256
#: About what a node's Python objects take.
_NODE_BYTES = 600

#: The layers that have been in eval, by id.
_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
#: Whether `eval()` is more recent than `train()` in any thread. If not, Paddle keeps graphs too.
_evaluating = False
#: How many calls of `eval()` there have been.
_evals = 0


class _Caller:
    """A layer, or a parameter that is used outside layers, as by `net.forward(x)`."""

    def __init__(self, owner: object) -> None:
        self.owner = weakref.ref(owner)
        self.latest: deque[_Span] = deque()
        #: Its calls so far. Those within one call of an outer layer are one, having the same step.
        self.count, self.step = 0, -1


class _Span(set["weakref.ref[Node]"]):
    """A call's span runs until the next call, so it also has the loss computed from its result."""

    __slots__ = ("caller", "count", "is_layer", "size")

    def __init__(self, caller: _Caller, is_layer: bool) -> None:
        self.caller, self.count, self.is_layer, self.size = caller, caller.count, is_layer, 0

    def add(self, member: weakref.ref[Node]) -> None:
        if state.stack_training is None and (node := member()) is not None:
            _calls.step += 1
            leaves = _leaves(node)
            if leaves or len(self) >= LONGEST_SPAN:
                owner = next((x for x in leaves if isinstance(x, Parameter)), Tensor)
                span = _begin(owner, is_layer=False)
                set.add(span, weakref.ref(node, span.discard))
                return
        set.add(self, member)

    def is_old(self) -> bool:
        return self.caller.count - self.count >= TRAINING_CALLS or self.caller.owner() is None


class _Queue:
    """Spans that hold something, oldest first, and their bytes when they were last measured."""

    def __init__(self, spans: Iterable[_Span] = ()) -> None:
        self.spans: deque[_Span] = deque()
        self.size = 0
        for span in spans:
            self.put(span)

    def put(self, span: _Span, measured: bool = False) -> None:
        if not measured:
            span.size = _size(tape.unfreed(span))
        if span.size:
            self.spans.append(span)
            self.size += span.size

    def take(self) -> _Span:
        self.size -= self.spans[0].size
        return self.spans.popleft()


class _Calls(threading.local):
    """A span goes from its caller's latest to `fresh`, `earlier` and `training`, in that order."""

    def __init__(self) -> None:
        self.callers: dict[int, _Caller] = {}
        self.fresh, self.earlier, self.training = _Queue(), _Queue(), _Queue()
        #: The bytes that `fresh` may hold, since the next walk is likely to use them.
        self.allowance = 0
        #: The size of `training` below which another search is not worth its time.
        self.next_search = 0
        #: Goes up whenever something runs outside all layers.
        self.step = 0
        #: `_evals` when the latest span began.
        self.evals = -1


_calls = _Calls()


def note_train() -> None:
    global _evaluating
    _evaluating = False
    tape.open_spans.clear()


def note_eval(layer: Layer | None) -> None:
    global _evaluating, _evals
    _evaluating = True
    _evals += 1
    if layer is not None:
        _enrol(layer)
    if threading.get_ident() not in tape.open_spans:
        _begin(Tensor, is_layer=False)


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
    _calls.step += outermost
    _enrol(layer)
    _begin(layer, is_layer=True)


def _begin(owner: object, is_layer: bool) -> _Span:
    """Open the span of a new call, and pass on those that are no longer among the latest."""
    calls, thread = _calls, threading.get_ident()
    aged: list[_Span] = []
    if calls.evals != _evals:
        calls.evals, calls.allowance = _evals, 0
    elif thread not in tape.open_spans:  # a walk has closed it
        calls.allowance = max(LENIENCE * BUDGET, 4 * calls.fresh.size)
        _pass_on(calls)
    caller = calls.callers.get(id(owner))
    if caller is None or caller.owner() is None:  # a loop may make a new layer for each batch
        dead = [key for key, each in calls.callers.items() if each.owner() is None]
        for latest in (calls.callers.pop(key).latest for key in dead):
            aged += latest
            latest.clear()
        caller = calls.callers[id(owner)] = _Caller(owner)
    caller.count += caller.step != calls.step
    caller.step = calls.step
    tape.open_spans[thread] = span = _Span(caller, is_layer)
    caller.latest.append(span)
    if len(caller.latest) > LATEST_CALLS:
        aged.append(caller.latest.popleft())
    for each in aged:
        calls.fresh.put(each)
    if calls.fresh.size > calls.allowance:
        calls.allowance = 0
        _pass_on(calls, measured=True)
    return span


def _pass_on(calls: _Calls, measured: bool = False) -> None:
    while calls.fresh.spans:
        span = calls.fresh.take()
        # Without calls to go by, one long pass looks like a loop, so it gets the larger budget.
        (calls.earlier if span.is_layer else calls.training).put(span, measured)
    if calls.earlier.size > BUDGET:
        _drop_unneeded(calls)
    if calls.training.size > max(TRAINING_BUDGET, calls.next_search):
        _drop_unused(calls)


def _leaves(node: Node) -> list[Tensor]:
    """The live tensors among the node's own inputs that were not computed."""
    return [
        x
        for edge in node.edges or ()
        if edge[0].edges == ()
        for owner in getattr(edge[0], "owners", ())
        if (x := owner()) is not None
    ]


def _is_weight(array: Any) -> bool:
    return state.place is not None and state.place._backend.is_frozen(array)


def _size(nodes: list[Node]) -> int:
    """The bytes that the nodes hold, less the weights."""
    sizes = {}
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


def _wants_gradient() -> Callable[[Tensor], bool]:
    resting = {
        id(parameter)
        for layer in list(_layers.values())
        if state.all_in_eval or not layer.training
        for parameter in layer._parameters.values()
    }
    return lambda x: not isinstance(x, Parameter) or (x.trainable and id(x) not in resting)


def _nodes(spans: Iterable[_Span]) -> list[Node]:
    return [node for span in spans for node in tape.unfreed(span)]


def _latest(calls: _Calls) -> list[_Span]:
    return [span for caller in calls.callers.values() for span in caller.latest]


def _drop_unneeded(calls: _Calls) -> None:
    """Drop the oldest graphs that no gradient of anything in training comes through or with."""
    spans = [*calls.training.spans, *calls.earlier.spans, *_latest(calls)]
    needed = tape.needed(_nodes(spans), _wants_gradient())
    oldest = []
    # Going well below the budget makes the search above rare.
    while calls.earlier.size > BUDGET * 3 // 4:
        oldest.append(calls.earlier.take())
    tape.drop([node for node in _nodes(oldest) if node not in needed])
    for span in oldest:
        calls.training.put(span)


def _drop_unused(calls: _Calls) -> None:
    """No backward has come for these graphs. Those of frozen parts go first, recurrences last."""
    calls.training = _Queue(calls.training.spans)  # less what walks have freed
    wants_gradient = _wants_gradient()
    old = _nodes(span for span in calls.training.spans if span.is_old())
    history = sorted(tape.needed(old, wants_gradient), key=attrgetter("time"))
    trained = _downstream({x for x in history if any(map(wants_gradient, _leaves(x)))}, history)
    # A running loss also leads back to the first batch, but no parameter is applied to it.
    applied = [node for node in _nodes(_latest(calls)) if _leaves(node)]
    chain = trained.intersection(old, tape.needed(applied, wants_gradient))
    recurrent = tape.needed(chain, wants_gradient) | _downstream(chain, history)
    _thin(calls.training, trained | recurrent, TRAINING_BUDGET * 3 // 4)
    # However large the recent calls are, a small head keeps its part of the old ones.
    recent = sum(span.size for span in calls.training.spans if not span.is_old())
    _thin(calls.training, recurrent, max(TRAINING_BUDGET * 3 // 4, recent + TRAINING_BUDGET // 2))
    _thin(calls.training, set(), recent + TRAINING_BUDGET * LENIENCE)
    calls.next_search = calls.training.size * 4 // 3


def _downstream(nodes: set[Node], history: list[Node]) -> set[Node]:
    """`nodes`, and what was computed from them in a history that is sorted oldest first."""
    found = set(nodes)
    for node in history:
        if any(edge[0] in found for edge in node.edges or ()):
            found.add(node)
    return found


def _thin(queue: _Queue, spared: set[Node], size: int) -> None:
    """Drop the nodes of old spans that are not `spared`, until the queue has about this size."""
    dropped: list[Node] = []
    for span in queue.spans:
        if queue.size > size and span.is_old():
            dropped += [node for node in tape.unfreed(span) if node not in spared]
            left = _size([node for node in tape.unfreed(span) if node in spared])
            queue.size -= span.size - left
            span.size = left
    tape.drop(dropped)
