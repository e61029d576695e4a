"""What compiled Layers and Programs share: a place, and a plan for each set of input shapes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gpugraph.backends import precision
from gpugraph.backends.layout import DType
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.core.collector import collector_paused
from gpugraph.core.display import counted
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import state, switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.graph.executable import Executable
from gpugraph.graph.nesting import leaves
from gpugraph.graph.program import Program, arrays_on_place, on_place, one_or_list
from gpugraph.primitives.declare import Spec

#: Each input shape has an arena of its own; the least recently used ones are dropped.
_MOST_SHAPES = 8


def remember(cache: OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _MOST_SHAPES:
        cache.popitem(last=False)


class Signature(NamedTuple):
    """All about a call that its plan depends on."""

    form: Hashable
    switches: Hashable
    feeds: tuple[Spec, ...]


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
        self._executables: OrderedDict[Signature, Executable] = OrderedDict()
        self._lock = fork_safe_lock()

    @abstractmethod
    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        """The arrays among the inputs, and whatever else about them needs its own executable."""

    @abstractmethod
    def _prepare(self, inputs: Sequence[Any], signature: Signature) -> Executable | list[Tensor]:
        """The plan for a call, or its results if they had to be computed without one."""

    def _planned(self, signature: Signature) -> Executable | None:
        if (executable := self._executables.get(signature)) is not None:
            self._executables.move_to_end(signature)
        return executable

    def _plan(
        self, program: Program, signature: Signature, make: Callable[..., Executable] = Executable
    ) -> Executable:
        with switched(place=self.place, recording=False), collector_paused():
            executable = make(program, self.place, signature.feeds, self._allowed)
        remember(self._executables, signature, executable)
        return executable

    def __call__(self, *inputs: Any) -> Tensor | list[Tensor]:
        """Run on tensors or arrays in feed order. Returns one new Tensor, or a list of them."""
        place = self.place
        is_recorded = state.tracer is not None or state.capture is not None
        given, form = ([], None) if is_recorded else self._feeds(inputs)
        # A recording has to see the operators, and a plan would hold for one LoD only.
        if is_recorded or any(map(lod_of, given)):
            with switched(place=place, inference=True, recording=False):
                outputs = self._source(*arrays_on_place(inputs, place))
            return one_or_list([x for x in leaves(outputs) if x is not None])
        arrays = [on_place(value, place)._data for value in given]
        specs = tuple([Spec(x.shape, x.dtype) for x in arrays])
        with self._lock:
            found = self._prepare(inputs, Signature(form, precision.switches, specs))
        return one_or_list(found if isinstance(found, list) else found(arrays))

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

    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        return self._source._in_feed_order(inputs), None

    def _prepare(self, inputs: Sequence[Any], signature: Signature) -> Executable:
        return self._planned(signature) or self._plan(self._source, signature)
