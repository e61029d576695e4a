"""Runs a training step once while its kernels are captured, and makes a plan of them if it can."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gpugraph.backends import precision
from gpugraph.backends.base import Array
from gpugraph.compiled.arguments import StandIns
from gpugraph.compiled.guards import Guard, Guards, Key
from gpugraph.compiled.lines import ANY
from gpugraph.compiled.step_plan import (
    ALIVE,
    KEPT,
    RESULT,
    RETAINED,
    Leaf,
    RowsResult,
    StepPlan,
    rebuilt,
    standing,
)
from gpugraph.compiled.step_reach import StepReach, at_line
from gpugraph.compiled.watch import Watch
from gpugraph.core import tape
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import current_place, state
from gpugraph.core.row_gradient import RowGradient, has_rows
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.core.undo import Journal
from gpugraph.errors import Error
from gpugraph.graph.capture import Capture, tensors_alive
from gpugraph.graph.executable import Plan
from gpugraph.graph.homes import home_of
from gpugraph.graph.nesting import leaves
from gpugraph.graph.passes.fusion import live
from gpugraph.graph.passes.memory import Workspace
from gpugraph.graph.recorder import INPUT, Value

#: The modes that `train()` and `eval()` set.
_LAYER_MODES = ("last_training", "all_in_eval")
_MODES = attrgetter("place", "recording", "inference", "stack_training", "amp", *_LAYER_MODES)
_PLAIN = (Tensor, int, float, str, type(None))


def modes() -> tuple[tuple[Any, ...], Hashable]:
    """Those that decide what a step computes."""
    return _MODES(state), precision.switches


@dataclass
class Lessons:
    """What the recordings of a step have found out, for the later ones."""

    #: Tensors that the step uses, though no guard leads to them.
    hidden: weakref.WeakValueDictionary[int, Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )
    #: The latest guards, and the variables and attributes that got new tensors between calls.
    guards: Guards = field(default_factory=Guards)
    rebound: set[Key] = field(default_factory=set)
    #: Whether a gradient has passed through a graph from before its call.
    joins_graphs: bool = False


class AliasError(Exception):
    """The step wrote to a tensor that it had both as an argument and in another way. The
    recording took those for two tensors."""


class _Declared(NamedTuple):
    """A tensor as the step found it, and the inputs that stand for it and for its gradient."""

    tensor: Tensor
    array: Array
    shared: Any
    standing: Any
    value: Value
    gradient: Any
    gradient_input: Tensor | None = None
    #: For a sparse gradient, the inputs that stand for its ids and rows.
    row_inputs: Sequence[Value] = ()
    #: For a dense one, the input that stands for it.
    dense_input: Value | None = None

    def keeps_gradient(self, node: tape.Node) -> bool:
        if self.gradient_input is None:
            return node.grad is self.gradient
        is_edited = self.dense_input and self.gradient_input._data is not self.dense_input
        return node.grad is self.gradient_input and not is_edited


def _leaf_node(x: Tensor) -> tape.Node | None:
    node = x._any_node()
    return node if node is not None and node.edges == () else None


def _is_alive(x: Any) -> bool:
    node = x._node if isinstance(x, Tensor) else None
    return node is not None and bool(node.edges) and tape.is_whole(node)


def _is_parameter(x: Any) -> bool:
    return isinstance(x, Parameter)


def _placeholder(x: Any) -> Any:
    return RETAINED if _is_alive(x) else RESULT if isinstance(x, Tensor) else x


def _nth(read: Callable[[], Any], at: int) -> Any:
    return leaves(read())[at]


def _put_back(stores: Iterable[Guard]) -> None:
    for store in stores:
        assert store.write is not None
        store.write(store.value)


def _make_dense(given: Iterable[Any]) -> None:
    """A sparse gradient that a step hands out needs its array while kernels are still recorded."""
    for x in given:
        if type(x) is RowGradient:
            x._value_on(x._place)


class StepRecording:
    def __init__(
        self,
        function: Callable[..., Any],
        amp: object,
        inputs: Any,
        lessons: Lessons,
    ) -> None:
        self.journal = Journal()
        self.leaves: list[tape.Node] = []
        #: What no plan can repeat.
        self.obstacle: str | None = None
        #: By label, what the step changed other than tensors, as a warning would put it.
        self.changed: dict[str, str] = {}
        self._function, self._amp, self._lessons = function, amp, lessons
        self._capture = Capture(current_place("a compiled step"))
        self._stand_ins = StandIns(inputs, self._capture.place, {ANY}, _is_parameter)
        self._declared: dict[int, _Declared] = {}
        #: The variables and attributes that it gives new tensors, or whose flags it flips.
        self._stores: list[Guard] = []
        #: The tensors that the plan's loads gave in this call.
        self._loaded: list[Tensor] = []

    def _declare(self, x: Tensor, is_feed: bool = False) -> bool:
        capture = self._capture
        if x._place is not capture.place or type(x) is RowGradient:
            return False
        if id(x) in self._declared or type(x._data) is Value:
            return True
        self.journal.note(x)
        node = _leaf_node(x)
        value = capture.input(x._data, bool(x._shared))
        found = _Declared(x, x._data, x._shared, standing(x), value, node and node.grad)
        if node is not None:
            self.leaves.append(node)
            self.journal.keep_gradients([node])
        if not capture.is_abandoned:
            x._data, x._shared = value, False
            if node is not None and has_rows(rows := node.grad) and not is_feed:
                parts = [(self._input(ids), self._input(values)) for ids, values in rows.parts]
                node.grad = RowGradient(rows._shape, parts, rows.is_merged)
                inputs = [each._data for part in parts for each in part]
                found = found._replace(gradient_input=node.grad, row_inputs=inputs)
            elif node is not None and isinstance(grad := node.grad, Tensor) and not is_feed:
                node.grad = self._input(grad)
                found = found._replace(gradient_input=node.grad, dense_input=node.grad._data)
        self._declared[id(x)] = found
        return True

    def _input(self, x: Tensor) -> Tensor:
        return wrap(self._capture.input(x._data, bool(x._shared)), x._place)

    def run(
        self, call: Callable[..., Any], feeds: Sequence[Tensor], workspace: Workspace
    ) -> tuple[Any, StepPlan | None]:
        """The step's results, and what later calls can go by."""
        capture, twins, before = self._capture, self._stand_ins.feeds, modes()
        for twin, x in zip(twins, feeds, strict=True):
            twin._node, twin._parked = x._node, getattr(x, "_parked", None)
            self._declare(with_lod(twin, lod_of(x)), is_feed=True)
            capture.passing.add(twin._data)
        for x in list(self._lessons.hidden.values()):
            self._declare(x)
        self._lessons.rebound.update(self._lessons.guards.replaced_tensors())
        reach = StepReach(self._function, self._declare)
        guards = reach.guards
        for value in (*self._stand_ins.objects, self._amp):
            reach.add(value, "an argument")
        args, kwargs = self._stand_ins.arguments
        self.journal.undos.append(
            lambda: _put_back([*self._stores, *guards.replaced_tensors().values()])
        )
        try:
            with capture.recording():
                results = Watch(reach).run(partial(call, *args, **kwargs))
                stored = [store.read() for store in guards.replaced_tensors().values()]
                _make_dense(given := leaves([results, stored]))
            for pair in zip(feeds, twins, strict=True):
                if id(pair[0]) in self._declared and any(map(self._is_written, pair)):
                    raise AliasError
        except BaseException:
            with suppress(Error):  # so that the tensors that it has kept can be looked at
                capture.abandon()
            raise

        self._lessons.guards = guards
        self._lessons.joins_graphs |= capture.joins_graphs
        known = self._guarded(reach, given)
        self._judge(reach, known, given, before)
        if self.obstacle or self.changed or capture.is_abandoned or self._starts_gradients():
            self._finish_eagerly(feeds)
            return results, known if self.obstacle and not self.changed else None
        if modes() != before:
            known.stores += [(partial(setattr, state, x), getattr(state, x)) for x in _LAYER_MODES]
        plan = self._planner(known, results, workspace)
        del results, stored, given
        self._restore(everything=True)
        _put_back(self._stores)
        self._move_home(known)
        known.plan = plan()
        return known.run(feeds, self.journal), known

    # Whether a plan would do what the step does

    def _guarded(self, reach: StepReach, given: Sequence[Any]) -> StepPlan:
        """Tensors that come and go in variables are passed to the plan, and the others are its
        state. `given` is what the step returns or stores."""
        guards, declared = reach.guards, self._declared
        written = [x.tensor for x in declared.values() if self._is_written(x.tensor)]
        used = {id(x) for value in self._capture.values for x in value.operands}
        used.update(id(x._data) for x in (*given, *written) if isinstance(x, Tensor))
        gone, loads, unloaded = set(map(id, self._stand_ins.feeds)), [], reach.unloaded()
        for key, guard in guards.replaced_tensors(self._lessons.rebound).items():
            if key not in guards:  # its container has been loosened
                continue
            others, olds = guards.held_apart_from(key), leaves(guard.value)
            own = {at: x for at, x in enumerate(olds) if id(x) in declared}
            is_stored = guard.read() is not guard.value
            if any(
                self._is_written(x)
                or (id(x._data) in used and (id(x) in others or [*map(id, olds)].count(id(x)) > 1))
                or (_leaf_node(x) and not is_stored)
                for x in own.values()
            ):
                continue
            guards.loosen(key)
            gone.update(set(map(id, olds)) - others)
            self._stores += [guard] * is_stored
            if key in unloaded and used.isdisjoint(id(x._data) for x in own.values()):
                continue  # so that their shapes do not matter
            self._loaded += own.values()
            is_bare = type(guard.value) is Tensor
            loads += [guard.read if is_bare else partial(_nth, guard.read, at) for at in own]
        self._stores += guards.flipped()
        kept = [found.tensor for key, found in declared.items() if key not in gone]
        standings = [declared[id(x)].standing for x in (*kept, *self._loaded)]
        return StepPlan(guards, kept, loads, standings, reach.lines)

    def _judge(self, reach: StepReach, known: StepPlan, given: Sequence[Any], before: Any) -> None:
        blame, stores = partial(at_line, reach.lines), set(map(id, self._stores))
        for guard in known.guards.all_broken():
            if id(guard) not in stores:
                self.changed[guard.label] = blame(f"changes {guard.label}", guard.label)
        (now, switches), count = modes(), len(_LAYER_MODES)
        if (now[:-count], switches) != (before[0][:-count], before[1]):
            self.changed["mode"] = blame("leaves another mode than it found", "")
        self.obstacle = self._capture.obstacle
        if reach.obstacle:
            self.obstacle = self.obstacle or blame(reach.obstacle, reach.culprit)
        elif not self.obstacle and not self._capture.is_abandoned:
            if problem := self._problem(given):
                self.obstacle = f"{problem} at {reach.last_line}" if reach.last_line else problem
            elif self._finds_hidden_state(given):
                self.changed["hidden"] = blame("uses tensors that it cannot track", "")

    def _problem(self, given: Sequence[Any]) -> str | None:
        declared, twins = self._declared.values(), self._stand_ins.feeds
        if odd := [type(x).__name__ for x in given if not isinstance(x, _PLAIN)]:
            return f"returns a {odd[0]}"
        if any(lod_of(x) for x in (*given, *twins)):
            return "takes or returns a LoD"
        if any(x.standing[-1] == ALIVE and x.tensor._node is None for x in declared):
            return "stops the gradient of a tensor whose graph is alive"
        tensors = [*(x for x in given if isinstance(x, Tensor)), *(x.tensor for x in declared)]
        written = (x.tensor for x in declared if self._is_written(x.tensor))
        is_done = not self._lessons.joins_graphs
        if any(map(_is_alive, written)) or any(
            _is_alive(x) and not (is_done and tape.was_walked(x._node)) for x in given
        ):
            return "gives a tensor whose graph is still alive, and is not detached,"
        if any(x._place is not self._capture.place for x in tensors):
            return "returns a tensor on another place"
        if any(x.standing[:2] != standing(x.tensor)[:2] for x in declared):
            return "changes the shape or dtype of a tensor"
        unchanged = {id(x): self._declared[id(x)].array for x in twins if not self._is_written(x)}
        return "writes to its arguments" if self._stand_ins.differ(unchanged) else None

    def _is_written(self, x: Tensor) -> bool:
        value = self._declared[id(x)].value
        return x._data is not value and x._data is not self._capture.computed(value)

    def _finds_hidden_state(self, given: Sequence[Any]) -> bool:
        """Whether a tensor that outlives the step was written, or taken for a constant, without
        being declared. The next recording will declare it."""
        place, undeclared = self._capture.place, self._capture.undeclared
        changed = [reference() for reference, *_ in self.journal.changed.values()]
        found = [x for x in changed if x is not None and id(x) not in self._capture.on_host]
        if undeclared:
            found += [x for x in tensors_alive() if id(x._data) in undeclared]
        nodes = filter(None, (_leaf_node(x.tensor) for x in self._declared.values()))
        own = {*self._declared, *map(id, given), *(id(node.grad) for node in nodes)}
        hidden = {id(x): x for x in found if id(x) not in own and x._place is place}
        self._lessons.hidden.update(hidden)
        return bool(hidden)

    def _starts_gradients(self) -> bool:
        """A parameter gets its first gradient only once, which is not worth a plan."""
        nodes = ((x, _leaf_node(x.tensor)) for x in self._declared.values() if x.tensor.persistable)
        return any(node and x.gradient is None and node.grad is not None for x, node in nodes)

    # Finishing the step

    def _restore(self, everything: bool) -> None:
        """Give tensors and gradients their own arrays back: all, or those that are unchanged."""
        for x in self._declared.values():
            if everything or x.tensor._data is x.value:
                x.tensor._data, x.tensor._shared = x.array, x.shared
            node = _leaf_node(x.tensor)
            if node and (everything or x.keeps_gradient(node)):
                node.grad = x.gradient

    def _move_home(self, known: StepPlan) -> None:
        """Free the state's old arrays before the arena is used, so that there is only one copy."""
        self._declared.clear()
        self._capture.forget_inputs()
        for home, x in known.written:
            home.lend(x)
            self.journal.note_again(x)

    def _finish_eagerly(self, feeds: Sequence[Tensor]) -> None:
        capture = self._capture
        self._restore(everything=False)
        capture.abandon()
        if capture.failure:  # which the step caught in another place than an eager one would
            raise capture.failure
        for x in self._declared.values():
            if x.tensor._data is capture.computed(x.value):  # it was read after the abandonment
                x.tensor._data, x.tensor._shared = x.array, x.shared
            elif x.shared is True and x.tensor._data is not x.array:
                new, x.tensor._data, x.tensor._shared = x.tensor._data, x.array, True
                x.tensor._assign(new)
        self._stand_ins.write_back()
        for twin, feed in zip(self._stand_ins.feeds, feeds, strict=True):
            feed._node, feed._parked = twin._node, twin._parked

    def _planner(self, known: StepPlan, results: Any, workspace: Workspace) -> Callable[[], Plan]:
        """Fills in `known`. The plan itself is made once the recording's tensors can be freed."""
        capture, twins = self._capture, self._stand_ins.feeds
        known.results = rebuilt(results, _placeholder)
        stored = [store.read() for store in self._stores]
        outputs = [x for x in leaves([results, stored]) if isinstance(x, Tensor)]
        for store, value in zip(self._stores, stored, strict=True):
            assert store.write is not None
            known.stores.append((store.write, rebuilt(value, _placeholder)))
        known.marks = [(at, y) for at, x in enumerate(twins) if (y := self._stand_ins.marks(x))]
        writes: list[tuple[Array, Value]] = []
        for at, x in enumerate([*twins, *known.state]):
            found, is_feed = self._declared[id(x)], at < len(twins)
            if self._is_written(x):
                known.written.append((home := home_of(x), x))
                writes.append((home.array, capture.lifted(x._data)))
            if (node := _leaf_node(x)) is None:
                continue
            grad = KEPT if found.keeps_gradient(node) else node.grad
            if has_rows(rows := grad):
                outputs += [each for part in rows.parts for each in part]
                grad = RowsResult(len(rows.parts), rows.is_merged)
            elif isinstance(grad, Tensor) and is_feed:
                outputs.append(grad)
                grad = RESULT
            elif isinstance(grad, Tensor):
                value, grad = capture.lifted(grad._data), home_of(x, gradient=True)
                writes.append((grad.array, value))
            if grad is not KEPT or standing(x)[-1] != found.standing[-1]:
                known.leaves.append(Leaf(at if is_feed else x, x._node is None, grad))
        fetched = [capture.lifted(x._data) for x in outputs]

        ends = [*fetched, *(value for _, value in writes)]
        values = live(capture.values, ends)
        used = {*ends, *(x for value in values for x in value.operands)}
        passing = [self._declared[id(x)].value for x in (*twins, *self._loaded)]
        for x in known.state:
            found = self._declared[id(x)]
            if found.value in used:
                found.value.home = (home := home_of(x)).array
                if not self._is_written(x):
                    known.read.append((home, x))
            if found.row_inputs:
                if used.intersection(found.row_inputs):
                    passing += found.row_inputs
                    known.read_rows.append((x, found.gradient.sizes()))
            elif found.dense_input is not None and found.dense_input in used:
                found.dense_input.home = (home := home_of(x, gradient=True)).array
                known.read_gradients.append((home, x))
        values = [x for x in values if x.kernel != INPUT or x in used]
        known.inputs = [passing.index(x) for x in values if x.kernel == INPUT and x.home is None]
        return partial(Plan, values, fetched, capture.place, writes=writes, workspace=workspace)
