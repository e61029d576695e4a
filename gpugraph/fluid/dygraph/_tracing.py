"""Traces a Layer, for `trace`, `TracedLayer` and `jit.save`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpugraph.backends.precision import BFLOAT16
from gpugraph.core.modes import current_place, state
from gpugraph.core.tensor import Parameter, Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ModeError, TraceWarning
from gpugraph.fluid.dygraph._snapshot import Snapshot
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.nesting import leaves, map_nested
from gpugraph.graph.program import Op, Program
from gpugraph.graph.tracer import Tracer, warn
from gpugraph.ops.mixing import without_bfloat16

Names = Sequence[str] | None


class Trace(NamedTuple):
    outputs: Any
    program: Program
    #: The parameters that the program's weights were taken from, by variable name.
    parameters: dict[str, Parameter]


def numbered(inputs: Any, outputs: Any) -> tuple[Names, Names]:
    """The names that Paddle's TracedLayer gives."""
    feeds, fetches = (sum(isinstance(x, Tensor) for x in leaves(y)) for y in (inputs, outputs))
    return [f"feed_{i}" for i in range(feeds)], [f"fetch_{i}" for i in range(fetches)]


def picked(argument: str, names: list[str], indices: Sequence[int] | None) -> list[str]:
    if indices is None:
        return names
    if not isinstance(indices, list | tuple) or not all(isinstance(i, int) for i in indices):
        raise ArgumentTypeError(f"{argument} must be a list of positions, got {indices!r}")
    if not all(-len(names) <= i < len(names) for i in indices):
        raise ArgumentError(f"{argument} is {list(indices)}, expected positions in {names}")
    return [names[i] for i in indices]


def warn_of_state(attribute: str) -> None:
    warnings.warn(
        f"forward reads and replaces {attribute}, but a program starts every run from the value "
        "that it was traced with; pass such state in and out instead",
        TraceWarning,
        stacklevel=4,
    )


def record(layer: Layer, inputs: Any, names: Callable[[Any, Any], tuple[Names, Names]]) -> Trace:
    """`names(inputs, outputs)` gives the names of the feeds and of the fetches."""
    current_place("trace")
    if not isinstance(layer, Layer):
        raise ArgumentTypeError(f"trace: layer must be a Layer, got {type(layer).__name__}")
    if state.tracer is not None:
        raise ModeError("trace cannot be called while another trace is running")
    arguments = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if any(isinstance(x, Tensor) and x._dtype == BFLOAT16 for x in leaves(arguments)):
        arguments = map_nested(
            arguments, lambda x: without_bfloat16(x) if isinstance(x, Tensor) else x
        )
    tracer, snapshot = Tracer(), Snapshot(layer)
    outputs = tracer.call(layer, arguments)
    program = tracer.finish(arguments, outputs, *names(arguments, outputs))
    for line, hazard in tracer.hazards.items():
        warn(line, hazard)
    for line in tracer.baked:
        warn(
            line,
            "the batch size is baked into the program here, so it holds for this batch size "
            "only; pass x.shape[0] to operators as it is, with no loop or float arithmetic on it",
        )
    for attribute, carries_state in snapshot.changes(tracer):
        if carries_state:
            warn_of_state(attribute)
    origins = {id(source.value): source.tensor() for source in tracer.sources.values()}
    taken = {name: origins.get(id(weight)) for name, weight in program._weights.items()}
    return Trace(outputs, program, {n: p for n, p in taken.items() if isinstance(p, Parameter)})


def _in_test_mode(op: Op) -> Op:
    return replace(op, attrs={**op.attrs, "is_test": True}) if op.has_attr("is_test") else op


def for_inference(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> Program:
    """The part of `program` that computes `fetches`, with every operator in test mode."""
    ops = [_in_test_mode(op) for op in program.ops]
    keys = {name: program._feeds[name] for name in feeds}
    return Program._assemble(
        ops, program.list_vars(), program._weights, keys, fetches, program._assumptions
    )
