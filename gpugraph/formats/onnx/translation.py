"""Turns a Program's operators into nodes: by a rule if there is one, else by their formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from gpugraph.core.display import printable
from gpugraph.core.dtypes import numpy_dtype
from gpugraph.core.lines import Line
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import Error, UnsupportedOperatorError
from gpugraph.formats.onnx import layers, regions, resizing, sequences, tensors  # noqa: F401
from gpugraph.formats.onnx.checks import assume, checked, pins_a_free_length
from gpugraph.formats.onnx.control import CONTROL
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.images import GROUPING, NEEDS_LOD
from gpugraph.formats.onnx.primitives import ON_HOST, ExportPlace
from gpugraph.formats.onnx.rules import RULES
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.control import TensorArray
from gpugraph.graph.program import Op, Program, run_op
from gpugraph.graph.sizes import Assumption, bind
from gpugraph.graph.symbolic import Extent, is_fixed
from gpugraph.ops.declare import OPERATORS, members

#: A free length is no number, which Python and NumPy report in several ways.
_REFUSALS = (Inexpressible, Error, TypeError, ValueError, LookupError)
_NEEDS_NUMBER = "it needs a number for a length that is free; input_shapes fixes an input's"


def _magnified(program: Program) -> set[str]:
    """The variables in which a tiny probability must not be rounded to zero."""
    names: set[str] = set()
    for op in reversed(program.ops):
        # After a layer's product, a tiny number no longer counts.
        mixes = OPERATORS[op.type].precision == "low"
        if OPERATORS[op.type].magnifies or (not mixes and names & {*op.output_arg_names}):
            names.update(op.input_arg_names)
    return names


def _starts(x: Tensor) -> OnnxValue | None:
    """A tensor array has none."""
    return getattr(getattr(x, "_data", None), "starts", None)


class Translation:
    def __init__(self, program: Program, shapes: Mapping[str, Sequence[int]]) -> None:
        variables = program.global_block().vars
        self.g = g = Graph(variables)
        self._place = ExportPlace(g)
        self._problems: list[str] = []
        #: The lines at which a trace baked in a length that is free here.
        self.pinning: dict[Line, None] = {}
        self.inputs = [
            g.value(
                [n if n >= 0 else None for n in shape], numpy_dtype(variables[name].dtype), name
            )
            for name, shape in shapes.items()
        ]
        program._require(program._weights)
        weights = [g.constant(w._host(), name) for name, w in program._weights.items()]
        with switched(place=self._place, tracer=None, amp=None):
            results = self._run(
                program, {x.name: wrap(x, self._place) for x in weights + self.inputs}
            )
        if any(isinstance(x, TensorArray) for x in results):
            self._problems.append("an output is a tensor array")
        if self._problems:
            lines = "\n  ".join(dict.fromkeys(self._problems))
            raise UnsupportedOperatorError(
                f"cannot export this program to ONNX, and nothing was written:\n  {lines}"
            )
        g.stem = "output"
        fetched = checked(g, [x._data for x in results])
        #: The result for each fetch.
        self.outputs: dict[str, OnnxValue] = {}
        for fetch, x in zip(program.fetch_names, fetched, strict=True):
            name = fetch  # which a program may repeat, and ONNX may not
            while name in self.outputs or (name != fetch and name in variables):
                name += ".again"
            self.outputs[name] = x

    def _run(self, program: Program, values: dict[str, Tensor]) -> list[Tensor]:
        g, variables = self.g, program.global_block().vars
        magnified, unmet = _magnified(program), dict.fromkeys(program._assumptions)
        read = set(program.fetch_names).union(*(op.input_arg_names for op in program.ops))
        for op in program.ops:
            g.stem = g.lengths.asker = op.type
            g.magnified = not magnified.isdisjoint(op.output_arg_names)
            try:
                if (sizes := program._bindings(op)) and self._unbaked(op, sizes, values):
                    for assumption in sizes:
                        del unmet[assumption]
                else:
                    self._translate(op, values)
                for slot, names in op.outputs.items():
                    if any(name in read and name not in values for name in names):
                        raise Inexpressible(f"ONNX does not give its output {slot}")
            except _REFUSALS as error:
                self._note_refusal(op, error)
                # Carry on with what the program declares, to list every problem at once.
                for var in (variables[name] for name in op.output_arg_names):
                    shape = [n if n >= 0 else None for n in var.shape]
                    values[var.name] = wrap(g.value(shape, numpy_dtype(var.dtype)), self._place)
        shapes = {name: x._shape for name, x in values.items()}
        for assumption in unmet:
            if not assume(g, assumption, shapes):
                self._problems.append(f"{assumption.line} baked other sizes in; trace it again")
            elif pins_a_free_length(assumption, shapes):
                self.pinning[assumption.line] = None
        return [values[name] for name in program.fetch_names]

    def _note_refusal(self, op: Op, error: Exception) -> None:
        if isinstance(error, TypeError) and not isinstance(error, Error):
            # It met a free length. Fixing that would not help an operator that reads values too.
            reads_values = OPERATORS[op.type].reads_values
            cause = ON_HOST if reads_values and op.type not in RULES else _NEEDS_NUMBER
        elif isinstance(error, Inexpressible) or not self._problems:
            cause = getattr(error, "reason", "") or str(error)
        else:
            return  # it may fail only because what it reads is a stand-in
        self._problems.append(printable(f"{op.type}: {cause}"))

    def _unbaked(self, op: Op, sizes: Sequence[Assumption], values: dict[str, Tensor]) -> bool:
        """Translate `op` with the lengths that its traced numbers stood for, if it takes them."""
        assumed = dict(self.g.lengths.assumed)
        shapes = {name: values[name]._shape for size in sizes for name in size.variables}
        try:
            self._translate(replace(op, attrs=bind(op.all_attrs(), sizes, shapes)), values)
        except _REFUSALS:
            self.g.lengths.assumed = assumed
            return False
        return True

    def _inner(self, program: Program, feeds: Sequence[Tensor]) -> list[Tensor]:
        return self._run(program, dict(zip(program.feed_names, feeds, strict=True)))

    def _attributes(self, op: Op, values: Mapping[str, Tensor]) -> dict[str, Any]:
        """The attributes, with what tensors put in their place."""
        declared = OPERATORS[op.type]
        attrs = {**declared.defaults, **op.attrs}
        for slot, name in declared.overrides.items():
            if not (given := [values[n]._data for n in op.input(slot)]):
                continue
            numbers: list[Extent]
            if all(x.array is not None for x in given):
                numbers = [n for x in given for n in x.array.ravel().tolist()]
            elif declared.attributes[name] == "float":
                numbers = [self.g.reshape(given[0], ())]
            else:
                numbers = [n for x in given for n in self.g.items(x)]
            attrs[name] = numbers if declared.attributes[name].startswith("Seq") else numbers[0]
        return attrs

    def _translate(self, op: Op, values: dict[str, Tensor]) -> None:
        declared, attrs = OPERATORS[op.type], self._attributes(op, values)
        if op.type in CONTROL:
            inputs = [values[name] for slot in declared.inputs for name in op.input(slot.name)]
            results = CONTROL[op.type](self.g, self._inner, op, inputs)
            values.update(zip(op.output_arg_names, results, strict=True))
            return
        own = {slot: names for slot, names in op.inputs.items() if slot not in declared.overrides}
        op = replace(op, inputs=own, attrs=attrs)
        self.g.lengths.search(lambda: self._by_rule(op, values) or self._by_formula(op, values))
        self._share_starts(op, values)

    def _share_starts(self, op: Op, values: dict[str, Tensor]) -> None:
        """As `run_op` shares a LoD. Whether the rows are as many is checked where it is used."""
        declared = OPERATORS[op.type]
        sources = [name for slot in declared.lod_slots for name in op.input(slot)[:1]]
        starts = next(filter(None, (_starts(values[name]) for name in sources)), None)
        for name in op.output_arg_names if starts else ():
            if name in values and values[name]._shape and not _starts(values[name]):
                values[name] = wrap(replace(values[name]._data, starts=starts), self._place)

    def _operand(self, x: Tensor) -> OnnxValue:
        lod = lod_of(x)
        return replace(x._data, starts=self.g.ints(lod[-1])) if lod else cast(OnnxValue, x._data)

    def _by_rule(self, op: Op, values: dict[str, Tensor]) -> bool:
        given, declared = [values[name] for name in op.input_arg_names], OPERATORS[op.type]
        settings = [n for a in op.attrs.values() for n in (a if isinstance(a, list) else [a])]
        constant = all(x._data.array is not None and not x._data.starts for x in given)
        constant = constant and is_fixed(*settings)
        if op.type not in RULES or (any(map(lod_of, given)) and op.type not in GROUPING):
            return False
        if constant and not any(isinstance(n, OnnxValue) for n in settings):
            return False
        inputs: list[Any] = []
        for slot in declared.inputs:
            if slot.name not in declared.overrides:
                found = [self._operand(values[name]) for name in op.input(slot.name)]
                inputs.append(None if not found else found if slot.many else found[0])
        returned = RULES[op.type](self.g, *inputs, **op.attrs)
        if returned is None:
            return False
        for slot, result in declared.results(returned):
            results = [wrap(x, self._place) for x in members(slot, result)]
            values.update(zip(op.output(slot.name), results, strict=False))
        return True

    def _by_formula(self, op: Op, values: dict[str, Tensor]) -> bool:
        if any(isinstance(attribute, OnnxValue) for attribute in op.attrs.values()):
            raise Inexpressible("one of its attributes follows the inputs")
        if OPERATORS[op.type].needs_lod and any(_starts(values[n]) for n in op.input_arg_names):
            raise Inexpressible(NEEDS_LOD)
        run_op(op, values)
        return True
