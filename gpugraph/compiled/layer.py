"""A compiled Layer: planned while guards show that it would repeat its trace, else run eagerly."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from gpugraph.backends.layout import DType
from gpugraph.backends.locks import fork_safe_lock
from gpugraph.compiled.arguments import StandIns, form_of
from gpugraph.compiled.guards import WEIGHT, Guards
from gpugraph.compiled.model import CompiledModel, Signature
from gpugraph.compiled.reach import Reach
from gpugraph.compiled.tracing import LayerTracer, Storing
from gpugraph.compiled.watch import Watch
from gpugraph.core.collector import collector_paused
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import PerformanceWarning, ShapeError
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.executable import Executable
from gpugraph.graph.passes.fold import fuse_bn
from gpugraph.graph.plan_cache import Shelf, Shelves
from gpugraph.graph.program import Program, on_place
from gpugraph.graph.tracer import returned_tensors

#: After this many calls in a row that no plan outlived, tracing is tried ever more rarely.
_PATIENCE, _LONGEST_PAUSE = 4, 1024
#: For how many forms of the inputs a trace is kept.
_TRACES_KEPT = 8
_Make = Callable[..., Executable]


def _is_worth_tracing(misses: int) -> bool:
    return misses <= _PATIENCE or misses.bit_count() == 1 or misses % _LONGEST_PAUSE == 0


def _kind(signature: Signature) -> Hashable:
    return signature.form, *((len(shape), dtype) for shape, dtype in signature.feeds)


class _Trace(NamedTuple):
    program: Program
    make: _Make
    #: Whether a call without a plan is better off with the program than with `forward`.
    beats_forward: bool


class _Call(NamedTuple):
    """One that found no plan, with the caches as they were when it checked the guards."""

    inputs: Sequence[Any]
    feeds: Sequence[Tensor]
    #: The attributes of arguments that its signature was made with.
    names: set[str]
    signature: Signature
    shelves: Shelves[Executable]
    shelf: Shelf[Executable]
    programs: dict[Hashable, _Trace]


class CompiledLayer(CompiledModel):
    _source: Layer

    def __init__(self, source: Layer, place: Place, allowed: DType = FLOAT32) -> None:
        super().__init__(source, place, allowed)
        #: How many calls in a row have found no plan to hold.
        self._misses = 0
        self._has_warned = False
        #: The first is held for a moment, to check or change the guards; the second while
        #: `forward` runs, unless it is known to change nothing.
        self._guarding, self._forwarding = fork_safe_lock(), fork_safe_lock()

    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        feeds: dict[int, tuple[int, Any]] = {}
        form = form_of(inputs, feeds, self._guards.attributes)
        return [value for _, value in feeds.values()], form

    def _warn(self, cause: str, depth: int = 4) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the compiled {type(self._source).__name__} runs eagerly, since {cause}"
            warnings.warn(message, PerformanceWarning, stacklevel=depth)

    def _forget(self) -> None:
        super()._forget()
        #: The latest folded trace for each form of the inputs, to be tried on new shapes.
        self._programs: dict[Hashable, _Trace] = {}
        self._guards = Guards()
        #: Whether the latest trace showed that `forward` changes nothing.
        self._is_pure = False

    def _miss(self) -> int:
        self._misses += 1
        return self._misses

    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        with self._guarding:
            if changed := self._guards.broken():
                self._forget()
                if changed != WEIGHT and self._miss() > _PATIENCE:
                    self._warn(f"{changed} keeps changing; pass it as a tensor instead")
            (given, form), names = self._feeds(inputs), self._guards.attributes
            shelves, programs = self._shelves, self._programs
        if any(map(lod_of, given)):  # `forward` may read it, which no guard would show
            return self._of_source(inputs)
        feeds = [on_place(value, self.place) for value in given]
        signature = self._signature(feeds, form)
        shelf, found = shelves.take(signature)
        try:
            if found is None:
                call = _Call(inputs, feeds, names, signature, shelves, shelf, programs)
                if isinstance(made := self._prepare(call), list):
                    return made
                found = made
            else:
                self._misses = 0
            return found([x._data for x in feeds])
        finally:
            shelves.give_back(shelf)

    def _prepare(self, call: _Call) -> Executable | list[Tensor]:
        """The plan for a call, or its results if they are computed without one."""
        waits = not call.shelves.allows(call.signature) and self._is_pure
        if known := call.programs.get(_kind(call.signature)):
            self._misses = 0
            if waits and not known.beats_forward:
                with switched(amp=None):  # as in a plan
                    return self._results(self._of_source(call.inputs))
            with suppress(ShapeError):  # a baked size, or an error that `forward` may catch
                if waits:
                    return self._unplanned(known.program, call.feeds)
                return self._plan(known.program, call.signature, call.shelf, known.make)
        home = _home(self._source) or self.place
        stand_ins = StandIns(call.inputs, home, call.names)
        turn = nullcontext() if waits else self._forwarding
        with turn, switched(place=home, inference=True, recording=False, amp=None):
            if not waits:
                if _is_worth_tracing(self._misses):
                    with collector_paused():
                        return self._trace(call, stand_ins, home)
                self._miss()
            outputs = self._source(*stand_ins.arguments)
            stand_ins.write_back()
            return self._results(returned_tensors(outputs))

    def _trace(self, call: _Call, stand_ins: StandIns, home: Place) -> Executable | list[Tensor]:
        signature, self._is_pure = call.signature, False
        with self._guarding:
            tracer, reach = LayerTracer(), Reach(self._source, self._guards)
        for value in stand_ins.objects:
            reach.add(value, "an attribute of an argument")
        forward = partial(self._source, *stand_ins.arguments)
        outputs = tracer.call(lambda *_: Watch(reach).run(forward), stand_ins.feeds)
        results, guards, obstacle = returned_tensors(outputs), reach.guards, reach.obstacle
        stores = tracer.stores(guards, results) if home is self.place else []
        if tracer.value_read:
            obstacle = f"reads a tensor's value at {tracer.value_read}"
        if stand_ins.write_back():
            obstacle = "writes to its arguments"
        if obstacle or (changed := guards.broken()):
            # A first call that only fills a cache or makes parameters is no cause to warn.
            if self._miss() > 1 or obstacle:
                self._warn(f"forward {obstacle or f'keeps changing {changed}'}", 6)
            return self._results(results)
        fetched = results + [store.read() for store in stores]
        program, report = fuse_bn(tracer.finish(stand_ins.feeds, fetched, describe=False))
        returned = set(map(id, fetched))
        for source in tracer.sources.values():
            if (tensor := source.tensor()) is not None and id(tensor) not in returned:
                reach.guard_tensor(tensor)
        with self._guarding:
            # The layer has changed meanwhile. New guards would hide that from the earlier plans.
            if call.shelves is not self._shelves or self._guards.broken():
                return self._results(results)
            self._guards.update(guards)
            if self._feeds(call.inputs)[1] != signature.form:  # it read attributes of its arguments
                return self._results(results)
        writes = [store.write for store in stores if store.write]
        make: _Make = partial(Storing, writes) if writes else Executable
        executable = self._plan(program, signature, call.shelf, make)
        if executable._rest is not None and executable._rest._assumptions:
            del call.shelf.plans[signature]
            self._miss()
            line = executable._rest._assumptions[0].line
            self._warn(f"forward reads a shape that depends on a tensor's values at {line}", 6)
            return self._results(results)
        self._is_pure = not writes
        if tracer.saw_all_uses:
            beats_forward = bool(report.folded) or home is not self.place
            call.programs[_kind(signature)] = _Trace(program, make, beats_forward)
            if len(call.programs) > _TRACES_KEPT:
                del call.programs[next(iter(call.programs))]
        # The trace has drawn this call's random numbers.
        return self._results(results) if executable.draws else executable
