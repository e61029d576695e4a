"""One recording of a training step: when it holds, and how it is replayed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, cast

from gpugraph.compiled.guards import Guards
from gpugraph.compiled.step_reach import at_line
from gpugraph.core import tape
from gpugraph.core.interrupts import uninterrupted
from gpugraph.core.lines import Line
from gpugraph.core.lod import lod_of
from gpugraph.core.row_gradient import RowGradient, has_rows
from gpugraph.core.tensor import LENT, Tensor, revision
from gpugraph.core.undo import Journal
from gpugraph.errors import GradientError
from gpugraph.graph.executable import Plan
from gpugraph.graph.homes import Home

#: In `standing`, for a tensor that `backward` can still pass through.
ALIVE = "alive"
#: In the place of a tensor among a step's results.
RESULT = object()
#: Likewise, for one whose graph was retained.
RETAINED = object()
#: For a gradient that a step leaves alone.
KEPT = object()
#: If these are as they were, so is the `standing` of a weight.
_LOOKS, _GRADIENT = attrgetter("_data.shape", "_data.dtype", "_place", "_node"), attrgetter("grad")


def standing(x: Tensor) -> tuple[Any, ...]:
    """All about a tensor that a step may depend on, but for its values."""
    data, node = x._data, x._node or x._any_node()
    gradients: Any = None
    if node is not None and node.edges == ():
        grad = node.grad
        if isinstance(grad, Tensor):
            grad = (RowGradient, grad.count > 0) if has_rows(grad) else Tensor
        gradients = x._node is None, grad
    elif x._node is not None and tape.is_whole(x._node):
        gradients = ALIVE
    return data.shape, data.dtype, x._place, lod_of(x), gradients


def rebuilt(nested: Any, change: Callable[[Any], Any]) -> Any:
    """`nested` with `change` applied to each leaf, in new containers of the same types."""
    if isinstance(nested, tuple):
        return getattr(nested, "_make", type(nested))([rebuilt(x, change) for x in nested])
    if not isinstance(nested, list | dict):
        return change(nested)
    twin = copy.copy(nested)
    for key in nested if isinstance(nested, dict) else range(len(nested)):
        twin[key] = rebuilt(nested[key], change)
    return twin


def _no_graph(gradient: Tensor) -> Tensor:
    raise GradientError(
        "a compiled step keeps no graph for its results, even with retain_graph=True: move this "
        "backward() or grad() into the step, or detach() the result"
    )


def _filled(outputs: list[Tensor], item: Any) -> Any:
    if item is RETAINED:
        x = outputs.pop()
        x._node = tape.Node(x._shape, [(tape.Node(x._shape), _no_graph, ())])
        return x
    return outputs.pop() if item is RESULT else item


def _rows(table: Tensor) -> RowGradient:
    return cast(RowGradient, table._grad_ivar())


class RowsResult(NamedTuple):
    """For a sparse gradient whose parts are among a plan's results."""

    parts: int
    is_merged: bool


@dataclass
class Leaf:
    """What a step leaves in a tensor that takes gradients."""

    #: A tensor, or the position of a feed.
    tensor: Any
    stops: bool
    #: A Home, a RowsResult, RESULT, KEPT, or else what its node is to hold.
    gradient: Any


@dataclass(eq=False)
class StepPlan:
    guards: Guards
    #: The tensors that the step can reach, other than its feeds.
    state: list[Tensor]
    #: Each reads a tensor that may be another at every call, from a variable or an attribute.
    loads: list[Callable[[], Tensor]]
    #: Of the state, and then of the loads.
    standings: list[tuple[Any, ...]]
    #: The user's line for each name.
    lines: Mapping[Hashable, Line]
    #: None if the step runs eagerly for as long as this holds.
    plan: Plan | None = None
    #: The positions of the plan's inputs among the feeds, the loads and the parts of `read_rows`.
    inputs: list[int] = field(default_factory=list)
    read: list[tuple[Home, Tensor]] = field(default_factory=list)
    read_gradients: list[tuple[Home, Tensor]] = field(default_factory=list)
    #: The tables whose sparse gradients it reads, with the sizes of those.
    read_rows: list[tuple[Tensor, Hashable]] = field(default_factory=list)
    written: list[tuple[Home, Tensor]] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    #: What sets each variable, attribute or mode that the step changes, and to what.
    stores: list[tuple[Callable[[Any], None], Any]] = field(default_factory=list)
    #: The flags that it sets on feeds, with their positions.
    marks: list[tuple[int, dict[str, bool]]] = field(default_factory=list)
    results: Any = None
    #: The state's quick looks when it last stood as it should.
    _seen: list[Any] = field(default_factory=list)

    @cached_property
    def _parts(self) -> tuple[list[Tensor], list[tape.Node], list[int]]:
        """The weights and accumulators, their nodes, and the positions of the other state."""
        pairs = [*zip(self.state, self.standings, strict=False)]
        stays = [
            x.persistable and not lod and gradients != ALIVE for x, (*_, lod, gradients) in pairs
        ]
        lasting = [*compress(self.state, stays)]
        nodes = [node for x in lasting if (node := x._any_node()) is not None]
        return lasting, nodes, [at for at, is_lasting in enumerate(stays) if not is_lasting]

    @cached_property
    def written_ids(self) -> frozenset[int]:
        return frozenset(id(x) for _, x in self.written)

    def holds(self) -> bool:
        if self.guards.broken():
            return False
        (lasting, nodes, others), state, expected = self._parts, self.state, self.standings
        looks = [*map(_LOOKS, lasting), *map(type, map(_GRADIENT, nodes))]
        if looks != self._seen:
            others = [*range(len(state))]
        for at in others:
            if standing(state[at]) != expected[at]:
                return False
        for at, load in enumerate(self.loads, len(state)):
            if standing(load()) != expected[at]:
                return False
        if looks != self._seen:  # the type of a sparse gradient does not tell whether it has rows
            self._seen = [] if RowGradient in looks else looks
        return not self.read_rows or all(_rows(x).sizes() == sizes for x, sizes in self.read_rows)

    def difference(self) -> str:
        if label := self.guards.broken():
            return at_line(self.lines, label, label)
        return "the shape or the gradient of a tensor that it holds"

    def run(self, feeds: Sequence[Tensor], recording: Journal | None = None) -> Any:
        """Arrays are overwritten here, so Ctrl-C waits for the end of the step, which then stands.
        The first run is given the journal of its `recording`."""
        return uninterrupted(self._run, feeds, recording)

    def _run(self, feeds: Sequence[Tensor], recording: Journal | None) -> Any:
        assert self.plan is not None
        for home, x in self.read:
            if x._data is not home.array:
                # A table that eager steps update in place moves here, to be copied only once.
                (home.lend if x._shared is LENT else home.fill)(x)
        for home, x in self.written:
            if x._data is not home.array:
                home.lend(x)
        self._prepare_gradients()
        passing = [*feeds, *[load() for load in self.loads]]
        for table, _ in self.read_rows:
            passing += [x for part in _rows(table).parts for x in part]
        outputs = Journal().run(self.plan.run, [passing[i]._data for i in self.inputs])
        if recording:
            recording.close()
        outputs.reverse()
        take, fill = outputs.pop, partial(_filled, outputs)
        results = take() if self.results is RESULT else rebuilt(self.results, fill)
        for home, x in self.written:
            if x._data is not home.array:  # its memory is shared with outside code
                x._assign(home.array)
        for write, value in self.stores:
            write(rebuilt(value, fill))
            revision.advance()
        for at, flags in self.marks:
            vars(feeds[at]).update(flags)
        for leaf in self.leaves:
            x = feeds[leaf.tensor] if type(leaf.tensor) is int else leaf.tensor
            node: Any = x._node
            if node is None or leaf.stops:
                x.stop_gradient = False
                node, x.stop_gradient = x._node, leaf.stops
            if type(gradient := leaf.gradient) is Home:
                gradient.lend_gradient(node)
            elif type(gradient) is RowsResult:
                parts = [(take(), take()) for _ in range(gradient.parts)]
                node.grad = RowGradient(x._shape, parts, gradient.is_merged)
            elif gradient is not KEPT:
                node.grad = take() if gradient is RESULT else gradient
        self.guards.accept_revision()
        return results

    def _prepare_gradients(self) -> None:
        for leaf in self.leaves:
            if type(leaf.gradient) is Home:
                leaf.gradient.vacate(leaf.tensor._any_node())
        for home, x in self.read_gradients:
            home.vacate(cast(tape.Node, x._any_node()))
            home.fill(cast(Tensor, x._grad_ivar()))
