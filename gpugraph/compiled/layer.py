"""A compiled Layer: planned while guards show that it would repeat its trace, else run eagerly."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.compiled.arguments import StandIns, form_of
from gpugraph.compiled.guards import WEIGHT, Guards
from gpugraph.compiled.model import CompiledModel, Signature, remember
from gpugraph.compiled.reach import Reach
from gpugraph.compiled.tracing import LayerTracer, Storing
from gpugraph.compiled.watch import Watch
from gpugraph.core.collector import collector_paused
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import PerformanceWarning, ShapeError
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.executable import Executable
from gpugraph.graph.passes.fold import fuse_bn
from gpugraph.graph.program import Program
from gpugraph.graph.tracer import returned_tensors

#: After this many calls in a row that no plan outlived, tracing is tried ever more rarely.
_PATIENCE, _LONGEST_PAUSE = 4, 1024
_Make = Callable[..., Executable]


def _is_worth_tracing(misses: int) -> bool:
    return misses <= _PATIENCE or misses.bit_count() == 1 or misses % _LONGEST_PAUSE == 0


def _kind(signature: Signature) -> Hashable:
    return signature.form, *((len(shape), dtype) for shape, dtype in signature.feeds)


class CompiledLayer(CompiledModel):
    _source: Layer

    def __init__(self, source: Layer, place: Place, allowed: DType = FLOAT32) -> None:
        super().__init__(source, place, allowed)
        #: The latest folded trace for each form of the inputs, to be tried on new shapes.
        self._programs: OrderedDict[Hashable, tuple[Program, _Make]] = OrderedDict()
        self._guards = Guards()
        #: How many calls in a row have found no plan to hold.
        self._misses = 0
        self._has_warned = False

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
        self._executables.clear()
        self._programs.clear()
        self._guards = Guards()

    def _miss(self) -> int:
        self._misses += 1
        return self._misses

    def _prepare(self, inputs: Sequence[Any], signature: Signature) -> Executable | list[Tensor]:
        names = self._guards.attributes  # those that the signature was made with
        if changed := self._guards.broken():
            self._forget()
            if changed != WEIGHT and self._miss() > _PATIENCE:
                self._warn(f"{changed} keeps changing; pass it as a tensor instead")
        elif executable := self._planned(signature):
            self._misses = 0
            return executable
        if known := self._programs.get(_kind(signature)):
            self._misses = 0
            with suppress(ShapeError):  # a baked size, or an error that `forward` may catch
                return self._plan(known[0], signature, known[1])
        home = _home(self._source) or self.place
        stand_ins = StandIns(inputs, home, names)
        with switched(place=home, inference=True, recording=False):
            if _is_worth_tracing(self._misses):
                with collector_paused():
                    return self._trace(inputs, stand_ins, signature, home)
            self._miss()
            outputs = self._source(*stand_ins.arguments)
            stand_ins.write_back()
            return self._results(outputs)

    def _trace(
        self, inputs: Sequence[Any], stand_ins: StandIns, signature: Signature, home: Place
    ) -> Executable | list[Tensor]:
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
                self._warn(f"forward {obstacle or f'keeps changing {changed}'}", 5)
            return self._results(outputs)
        fetched = results + [store.read() for store in stores]
        program, _ = fuse_bn(tracer.finish(stand_ins.feeds, fetched, describe=False))
        returned = set(map(id, fetched))
        for source in tracer.sources.values():
            if (tensor := source.tensor()) is not None and id(tensor) not in returned:
                reach.guard_tensor(tensor)
        self._guards.update(guards)
        if self._feeds(inputs)[1] != signature.form:  # it read attributes of its arguments
            return self._results(outputs)
        writes = [store.write for store in stores if store.write]
        make: _Make = partial(Storing, writes) if writes else Executable
        executable = self._plan(program, signature, make)
        if executable._rest is not None and executable._rest._assumptions:
            del self._executables[signature]
            self._miss()
            line = executable._rest._assumptions[0].line
            self._warn(f"forward reads a shape that depends on a tensor's values at {line}", 5)
            return self._results(outputs)
        if tracer.saw_all_uses:
            remember(self._programs, _kind(signature), (program, make))
        # The trace has drawn this call's random numbers.
        return self._results(outputs) if executable.draws else executable

    def _results(self, outputs: Any) -> list[Tensor]:
        place = self.place
        return [
            with_lod(wrap(x._value_on(place), place), lod_of(x)) for x in returned_tensors(outputs)
        ]
