"""A compiled Layer: planned while guards show that it would repeat its trace, else run eagerly."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.compiled.arguments import StandIns, form_of
from gpugraph.compiled.guards import WEIGHT, Guards
from gpugraph.compiled.model import CompiledModel, Signature, remember
from gpugraph.compiled.watch import Watch
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import PerformanceWarning
from gpugraph.fluid.dygraph._snapshot import Snapshot
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.executable import Executable
from gpugraph.graph.passes.fold import fuse_bn
from gpugraph.graph.program import Program
from gpugraph.graph.sizes import BakedSizeError
from gpugraph.graph.tracer import Tracer, returned_tensors

#: After this many calls in a row that no plan outlived, tracing is tried ever more rarely.
_PATIENCE, _LONGEST_PAUSE = 4, 1024


def _is_worth_tracing(misses: int) -> bool:
    return misses <= _PATIENCE or misses.bit_count() == 1 or misses % _LONGEST_PAUSE == 0


class CompiledLayer(CompiledModel):
    _source: Layer

    def __init__(self, source: Layer, place: Place, allowed: DType = FLOAT32) -> None:
        super().__init__(source, place, allowed)
        #: The latest folded trace for each form of the inputs, to be tried on new shapes.
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._guards = Guards()
        #: How many calls in a row have found no plan to hold.
        self._misses = 0
        self._has_warned = False

    def _feeds(self, inputs: Sequence[Any]) -> tuple[list[Any], Hashable]:
        feeds: dict[int, tuple[int, Any]] = {}
        form = form_of(inputs, feeds)
        return [value for _, value in feeds.values()], form

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the compiled {type(self._source).__name__} runs eagerly, since {cause}"
            warnings.warn(message, PerformanceWarning, stacklevel=4)

    def _forget(self) -> None:
        self._executables.clear()
        self._programs.clear()
        self._guards = Guards()

    def _miss(self) -> int:
        self._misses += 1
        return self._misses

    def _prepare(self, inputs: Sequence[Any], signature: Signature) -> Executable | list[Tensor]:
        if changed := self._guards.broken():
            self._forget()
            if changed != WEIGHT and self._miss() > _PATIENCE:
                self._warn(f"{changed} keeps changing; pass it as a tensor instead")
        elif executable := self._planned(signature):
            self._misses = 0
            return executable
        kind = signature.form, *((len(shape), dtype) for shape, dtype in signature.feeds)
        if kind in self._programs:
            self._misses = 0
            with suppress(BakedSizeError):
                return self._plan(self._programs[kind], signature)
        home = _home(self._source) or self.place
        stand_ins = StandIns(inputs, home)
        with switched(place=home, inference=True, recording=False):
            if not _is_worth_tracing(self._misses):
                self._miss()
                outputs = self._source(*stand_ins.arguments)
                stand_ins.write_back()
                return self._results(outputs)
            tracer, snapshot = Tracer(), Snapshot(self._source)
            watch = Watch(self._source, self._guards)

            def forward(*feeds: Tensor) -> tuple[Any, str | None]:
                outputs = watch.run(lambda: self._source(*stand_ins.arguments))
                return outputs, watch.guards.broken()

            outputs, changed = tracer.call(forward, stand_ins.feeds)
            snapshot.changes(tracer)  # which turns the sizes that layers have kept into integers
            obstacle = watch.obstacle
            if tracer.value_read:
                obstacle = f"reads a tensor's value at {tracer.value_read}"
            if stand_ins.write_back():
                obstacle = "writes to its arguments"
            if obstacle or changed:
                # A first call that only fills a cache or makes parameters is no cause to warn.
                if self._miss() > 1 or obstacle:
                    self._warn(f"forward {obstacle or f'keeps changing {changed}'}")
                return self._results(outputs)
            program, _ = fuse_bn(tracer.finish(stand_ins.feeds, outputs))
        returned = set(map(id, returned_tensors(outputs)))
        for source in tracer.sources.values():
            if (tensor := source.tensor()) is not None and id(tensor) not in returned:
                watch.guard_tensor(tensor)
        self._guards.update(watch.guards)
        if tracer.saw_all_uses:
            remember(self._programs, kind, program)
        executable = self._plan(program, signature)
        # The trace has drawn this call's random numbers.
        return self._results(outputs) if executable.draws else executable

    def _results(self, outputs: Any) -> list[Tensor]:
        place = self.place
        return [
            with_lod(wrap(x._value_on(place), place), lod_of(x)) for x in returned_tensors(outputs)
        ]
