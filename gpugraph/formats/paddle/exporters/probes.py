"""Runs operators without data, to learn the shapes and types that a file must state."""

from __future__ import annotations

from collections.abc import Mapping

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import Error
from gpugraph.graph.control import CONTROL_OPERATORS
from gpugraph.graph.program import Op, Program, run_op
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError

#: Pairs of a batch size and a length for other free axes, tried until two fit the program.
_SIZES = ((2, 320), (3, 640), (12, 48), (24, 96), (1, 224), (1, 32))


class Probe:
    """The values of a program's variables at one size of its feeds, as far as they can be had."""

    def __init__(self, program: Program, shapes: Mapping[str, Shape]) -> None:
        self._place = place = RecordingPlace()
        variables = program.global_block().vars
        given = {name: w._shape for name, w in program._weights.items()} | dict(shapes)
        self.values: dict[str, Tensor] = {
            name: wrap(place.given(shape, numpy_dtype(variables[name].dtype)), place)
            for name, shape in given.items()
        }
        #: False if an operator refused these sizes.
        self.fits = True
        for op in program.ops:
            self.run(op)

    def run(self, op: Op) -> None:
        # At other sizes, a condition may choose other shapes.
        if op.type == "check":
            op = Op("assign", {"X": op.input("X")}, op.outputs)
        if op.type not in CONTROL_OPERATORS and all(n in self.values for n in op.input_arg_names):
            try:
                with switched(place=self._place, tracer=None):
                    run_op(op, self.values)
            except (Error, ValueError) as error:
                self.fits &= isinstance(error, UnknownValueError)


def filled(shape: Shape, batch: int, length: int) -> Shape:
    return tuple(n if n >= 0 else length if axis else batch for axis, n in enumerate(shape))


def probes(program: Program, feeds: Mapping[str, Shape]) -> list[Probe]:
    """Runs at two sizes that differ on every free axis of `feeds`, or none if no two fit."""
    found: dict[tuple[int, int], Probe] = {}
    for batch, length in _SIZES:
        if any(batch == other for other, _ in found):
            continue
        probe = Probe(program, {name: filled(s, batch, length) for name, s in feeds.items()})
        if probe.fits:
            found[batch, length] = probe
        if len(found) == 2:
            return list(found.values())
    return []
