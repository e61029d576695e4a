"""A Program specialised to one place and one set of input shapes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from gpugraph.backends.base import Array
from gpugraph.core.modes import switched
from gpugraph.core.places import Place
from gpugraph.core.tensor import wrap
from gpugraph.graph.fusion import fuse
from gpugraph.graph.memory import lay_out
from gpugraph.graph.program import Program
from gpugraph.graph.recorder import RANDOM, RecordingPlace, constant
from gpugraph.ops.primitives.declare import Spec


class Executable:
    def __init__(self, program: Program, place: Place, feeds: Sequence[Spec]) -> None:
        program._check_feeds(feeds)
        backend = place._backend
        recording = RecordingPlace(backend)
        inputs = [recording.given(*feed) for feed in feeds]
        weights = {name: constant(array) for name, array in program._weights_on(place).items()}
        with switched(tracer=None):
            fetched = program._run(recording, [wrap(x, recording) for x in inputs], weights)
        outputs = [tensor._data for tensor in fetched]
        values = fuse(recording.recorder.values, outputs, backend)

        self.arena = lay_out(values, outputs, backend)
        arrays = self.arena.arrays
        self._place = place
        self._inputs = [arrays[x] for x in inputs]
        self._outputs = [arrays[x] for x in outputs]
        # Random numbers are drawn outside the plan, whose arguments are fixed.
        self._draws = [(arrays[x], x.args[0]) for x in values if x.kernel == RANDOM]
        self._replay: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """New arrays, which the next call leaves alone."""
        backend = self._place._backend
        with self._lock:
            for array, feed in zip(self._inputs, feeds, strict=True):
                backend.copy(feed, out=array)
            for array, seed in self._draws:
                backend.copy(self._place._draw(array.shape, seed), out=array)
            if self._replay is None:
                self._replay = backend.plan(self.arena.calls)
            self._replay()
            return [backend.copy(array) for array in self._outputs]
