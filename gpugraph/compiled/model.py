"""What compiled Layers and Programs share: a place, and a plan for each set of input shapes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gpugraph.backends import precision
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.collector import collector_paused
from gpugraph.core.display import counted
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import Lod, lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.graph.executable import Executable
from gpugraph.graph.nesting import leaves
from gpugraph.graph.plan_cache import Shelf, Shelves, Thrift
from gpugraph.graph.program import Program, arrays_on_place, on_place, one_or_list
from gpugraph.primitives.declare import Spec

#: How many plans may be made in a row, and how many shapes get theirs at the first call.
_BURST, _AT_ONCE = 12, 2


class Signature(NamedTuple):
    """All about a call that its plan depends on."""

    form: Hashable
    switches: Hashable
    #: The shape and the dtype of each.
    feeds: tuple[tuple[Shape, DType], ...]
    lods: tuple[Lod, ...]


class Compiled:
    """To the guards of other compiled code, it is no more than these two."""

    _source: Any
    _precision: Any = None


class CompiledModel(Compiled, ABC):
    """What `compile` returns. It keeps its place, needs no guard, and records no gradients."""

    def __init__(self, source: Any, place: Place, allowed: DType = FLOAT32) -> None:
        self.place = place
        self._allowed = allowed
        self._source = source
        self._forget()

    def _forget(self) -> None:
        self._shelves: Shelves[Executable] = Shelves(Thrift(_BURST, _AT_ONCE))

    @property
    def _executables(self) -> dict[Hashable, Executable]:
        return {key: x for shelf in self._shelves.every for key, x in list(shelf.plans.items())}

    @abstractmethod
    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The results of a call that nothing records."""

    def _signature(self, feeds: Sequence[Tensor], form: Hashable = None) -> Signature:
        specs = tuple([(x._data.shape, x._data.dtype) for x in feeds])
        return Signature(form, precision.switches, specs, tuple(map(lod_of, feeds)))

    def _plan(
        self,
        program: Program,
        signature: Signature,
        shelf: Shelf[Executable],
        make: Callable[..., Executable] = Executable,
    ) -> Executable:
        with switched(place=self.place, recording=False), collector_paused():
            feeds = list(map(Spec._make, signature.feeds))
            given = feeds, self._allowed, signature.lods, shelf.workspace
            return shelf.put(signature, make(program, self.place, *given))

    def _unplanned(self, program: Program, feeds: Sequence[Tensor]) -> list[Tensor]:
        with switched(place=self.place, recording=False):
            outputs = program(*feeds)
        return self._results(outputs if isinstance(outputs, list) else [outputs])

    def _results(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """As new tensors on its place."""
        place = self.place
        return [with_lod(wrap(x._value_on(place), place), lod_of(x)) for x in outputs]

    def _of_source(self, inputs: Sequence[Any]) -> list[Tensor]:
        with switched(place=self.place, inference=True, recording=False):
            outputs = self._source(*arrays_on_place(inputs, self.place))
        return [x for x in leaves(outputs) if x is not None]

    def __call__(self, *inputs: Any) -> Tensor | list[Tensor]:
        """Run on tensors or arrays in feed order. Returns one new Tensor, or a list of them."""
        # A recording has to see the operators.
        is_recorded = state.tracer is not None or state.capture is not None
        modes = vars(state).copy()
        try:
            return one_or_list(self._of_source(inputs) if is_recorded else self._run(inputs))
        except KeyboardInterrupt:  # it may have come just as a mode was being switched
            vars(state).clear()
            vars(state).update(modes)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self.place, self._allowed)

    def __repr__(self) -> str:
        source = self._source
        what = repr(source) if isinstance(source, Program) else type(source).__name__
        dtype = "bfloat16" if self._allowed == precision.BFLOAT16 else self._allowed.name
        plans = counted(len(self._executables), "input shape")
        return f"CompiledModel({what}, place={self.place}, dtype={dtype}, {plans} planned)"


class CompiledProgram(CompiledModel):
    _source: Program

    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        feeds = [on_place(value, self.place) for value in self._source._in_feed_order(inputs)]
        signature, shelves = self._signature(feeds), self._shelves
        shelf, plan = shelves.take(signature)
        try:
            if plan is None:
                if not shelves.allows(signature, any(signature.lods)):
                    return self._unplanned(self._source, feeds)
                plan = self._plan(self._source, signature, shelf)
            return plan([x._data for x in feeds])
        finally:
            shelves.give_back(shelf)
