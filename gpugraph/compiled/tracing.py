"""What the trace and the plan of a compiled Layer do beyond those of a Program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.backends.base import Array
from gpugraph.compiled.guards import Guard, Guards
from gpugraph.core.tensor import Tensor
from gpugraph.graph.executable import Executable
from gpugraph.graph.tracer import Tracer


class LayerTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._measured: set[int] = set()

    def sizes(self, tensor: Tensor) -> list[Any]:
        """The user's code gets true integers, which it may test by type or keep anywhere.

        That bakes them, at the cost of one more trace for each shape.
        """
        self._measured.add(id(tensor))
        sizes, reader = super().sizes(tensor), sys._getframe(2).f_globals.get("__name__", "")
        return sizes if reader.startswith("gpugraph.") else list(map(int, sizes))

    def stores(self, guards: Guards, results: Sequence[Tensor]) -> list[Guard]:
        """Where the pass replaced a tensor without reading it. Those guards are loosened."""
        replaced = {k: x for k, x in guards.replaced_tensors().items() if type(x.value) is Tensor}
        weights = [source.tensor() for source in self.sources.values()]
        stored = [guard.read() for guard in replaced.values()]
        read = self._measured.union(map(id, [*weights, *results, *stored]))
        unread = {key: guard for key, guard in replaced.items() if id(guard.value) not in read}
        for key in unread:
            guards.loosen(key)
        return list(unread.values())


class Storing(Executable):
    """A plan whose last results are the tensors that `forward` keeps for the user."""

    def __init__(self, writes: Sequence[Callable[[Tensor], None]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writes = writes

    def __call__(self, feeds: Sequence[Array]) -> list[Tensor]:
        results = super().__call__(feeds)
        for write in reversed(self._writes):
            write(results.pop())
        return results
