"""Tracing a Layer into a Program."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import current_place, state
from gpugraph.errors import ArgumentTypeError, ModeError, TraceWarning
from gpugraph.fluid.dygraph._snapshot import Snapshot
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.graph.program import Program
from gpugraph.graph.tracer import Tracer, warn

__all__ = ["trace"]


def trace(
    layer: Layer,
    inputs: Any,
    feed_names: Sequence[str] | None = None,
    fetch_names: Sequence[str] | None = None,
) -> tuple[Any, Program]:
    """Run `layer(*inputs)`, and return its outputs with a Program that repeats its operators.

    The tensors in `inputs` and in the outputs, at any depth of lists, tuples and dicts, become the
    feeds and fetches. The program keeps the weights as they are now. Python's own control flow is
    not recorded: a TraceWarning names each line that may not hold for other inputs.
    """
    current_place("trace")
    if not isinstance(layer, Layer):
        raise ArgumentTypeError(f"trace: layer must be a Layer, got {type(layer).__name__}")
    if state.tracer is not None:
        raise ModeError("trace cannot be called while another trace is running")
    arguments = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    tracer, snapshot = Tracer(), Snapshot(layer)
    outputs = tracer.call(layer, arguments)
    program = tracer.finish(arguments, outputs, feed_names, fetch_names)
    for line in tracer.baked:
        warn(
            line,
            "the batch size is baked into the program here, so it holds for this batch size "
            "only; write 0 or -1 for it in reshape, or use fill_constant_batch_size_like",
        )
    for attribute, carries_state in snapshot.changes(tracer):
        if carries_state:
            warnings.warn(
                f"forward reads and replaces {attribute}, but a program starts every run from "
                "the value that it was traced with; pass such state in and out instead",
                TraceWarning,
                stacklevel=2,
            )
    return outputs, program
