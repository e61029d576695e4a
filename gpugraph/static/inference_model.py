"""What a static program can do once it has known inputs and outputs, as a traced one has."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, cast

from gpugraph.errors import ArgumentError
from gpugraph.static import freezing

if TYPE_CHECKING:
    from os import PathLike

    from gpugraph.graph import program as graph
    from gpugraph.static.operator import Operator
    from gpugraph.static.program import Program


class InferenceModel:
    """The part of `Program` for one that was loaded, or cut with `_prune`."""

    #: `global_scope`, which fluid provides.
    _current_scope: ClassVar[Callable[[], Any]]
    #: For a loaded model, the scope that its weights were last loaded into.
    _scope: Any = None
    #: The feeds and the targets that it was cut to.
    _cut: tuple[list[str], list[str]] = ([], [])

    @property
    def ops(self) -> list[Operator]:
        """Those of the global block that compute, without `feed` and `fetch`."""
        every = cast("Program", self).global_block().ops
        return [op for op in every if op.type not in ("feed", "fetch")]

    def _marked(self, kind: str) -> list[str]:
        """The variables of its `feed` or `fetch` operators, in the order of their columns."""
        ops = [op for op in cast("Program", self).global_block().ops if op.type == kind]
        ops.sort(key=lambda op: op.attrs.get("col", 0))
        return [(op.output("Out") if kind == "feed" else op.input("X"))[0] for op in ops]

    @property
    def feed_names(self) -> list[str]:
        """Those that it was saved or cut with, and then its other data, in order of declaration."""
        variables = cast("Program", self).global_block().vars.values()
        data = (var.name for var in variables if var.is_data)
        return self._marked("feed") or list(dict.fromkeys([*self._cut[0], *data]))

    @property
    def fetch_names(self) -> list[str]:
        """Those that it was saved or cut with."""
        return self._marked("fetch") or list(self._cut[1])

    def _frozen(self) -> graph.Program:
        """As a Program of its own, with the weights that the scope has now."""
        program = cast("Program", self)
        if (frozen := program._derived.get(InferenceModel)) is None:
            if not self.fetch_names:
                raise ArgumentError(
                    "the program does not say what its outputs are; cut it to them with "
                    "program.clone(for_test=True)._prune(targets)"
                )
            frozen = freezing.without_weights(program, self.feed_names, self.fetch_names)
            program._derived[InferenceModel] = frozen
        return freezing.with_weights(frozen, self._scope or type(self)._current_scope())

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as an inference model, as `gpugraph.Program.save` does."""
        self._frozen().save(path)

    def __call__(self, *inputs: Any) -> Any:
        """Run it once on tensors or arrays in feed order. `gpugraph.compile` is faster."""
        return self._frozen()(*inputs)
