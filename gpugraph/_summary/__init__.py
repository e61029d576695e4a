"""`summary`: the layers or operators of a model, with their shapes, parameters and FLOPs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpugraph._summary import _inputs
from gpugraph._summary._report import Row, Summary
from gpugraph._summary._restoring import restored
from gpugraph.backends.layout import Shape
from gpugraph.core import random
from gpugraph.core.modes import state, switched
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor
from gpugraph.debug import profiler
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.dygraph.layers import Layer, _home
from gpugraph.graph.nesting import leaves
from gpugraph.graph.program import Op, Program, frozen, run_op

Meter = Callable[[], int]


@contextmanager
def _metered() -> Iterator[Meter]:
    """A function that gives this thread's FLOPs since its last call, as the profiler counts."""
    was_profiling = profiler.current is not None
    events, thread = profiler.start().events, threading.get_native_id()
    taken = len(events)

    def meter() -> int:
        nonlocal taken
        fresh = events[taken:]
        taken += len(fresh)
        return sum(event.flops for event in fresh if event.thread == thread)

    try:
        yield meter
    finally:
        if not was_profiling:
            profiler.stop()


def _shapes(nested: Any) -> list[Shape]:
    return [x._shape for x in leaves(nested) if isinstance(x, Tensor)]


@dataclass
class _Use:
    """What one layer did in a pass, apart from the layers that it called."""

    calls: int = 0
    flops: int = 0
    shapes: list[Shape] = field(default_factory=list)
    #: How many layers had started before it first did.
    turn: float = math.inf


def _watched(root: Layer, arguments: Sequence[Any]) -> dict[int, _Use]:
    """Run `root`, and give each layer's use by its id. The caller takes the watchers off."""
    layers = [root, *root.sublayers()]
    uses = {id(layer): _Use() for layer in layers}
    running, started = [uses[id(root)]], set[int]()

    def watching(forward: Callable[..., Any], use: _Use) -> Callable[..., Any]:
        def watched(*inputs: Any, **options: Any) -> Any:
            running[-1].flops += meter()
            running.append(use)
            use.turn = min(use.turn, len(started))
            started.add(id(use))
            try:
                outputs = forward(*inputs, **options)
            finally:
                running.pop().flops += meter()
            use.calls, use.shapes = use.calls + 1, use.shapes or _shapes(outputs)
            return outputs

        return watched

    # Not hooks, which would miss a direct call of `forward` and make compiled layers stale.
    for layer in layers:
        vars(layer)["forward"] = watching(layer.forward, uses[id(layer)])
    with _metered() as meter:
        root(*arguments)
        running[-1].flops += meter()
    return uses


def _of_layer(root: Layer, inputs: Any, depth: float) -> Summary:
    place = _home(root) or state.place or CPUPlace()
    with restored(root), switched(place=place, inference=True, amp=None):
        if any(layer._gpugraph_will_build() for layer in (root, *root.sublayers())):
            root(*_inputs.for_layer(root, inputs, place))  # making parameters is not a pass's work
        arguments = _inputs.for_layer(root, inputs, place)
        given, uses = _shapes(arguments), _watched(root, arguments)
        rows: list[Row] = []
        listed: set[int] = set()
        known: dict[int, Any] = {}

        def turn(pair: tuple[str, Layer]) -> float:
            below = (pair[1], *pair[1].sublayers())
            return min(uses.get(id(layer), _Use()).turn for layer in below)

        def visit(path: str, layer: Layer, level: int) -> None:
            if id(layer) in listed:
                return
            listed.add(id(layer))
            use = uses.get(id(layer), _Use())
            own = {id(p): p for p in layer._parameters.values() if p is not None}
            count = sum(math.prod(p._shape) for key, p in own.items() if key not in known)
            known.update(own)
            if level <= depth:
                rows.append(Row(path, type(layer).__name__, use.shapes, 0, 0, use.calls))
            last = rows[-1]
            rows[-1] = last._replace(
                parameters=last.parameters + count, flops=last.flops + use.flops
            )
            children = [(n, child) for n, child in layer._sub_layers.items() if child is not None]
            for name, child in sorted(children, key=turn):
                visit(f"{path}.{name}" if path else name, child, level + 1)

        visit("", root, 0)
        trainable = sum(math.prod(p._shape) for p in known.values() if p.trainable)
    return Summary(rows, given, trainable)


def _of_program(program: Program, inputs: Any) -> Summary:
    place = state.place or CPUPlace()
    feeds, weights = _inputs.for_program(program, inputs, place), program._weights_on(place)
    read = {name for op in program.ops for name in op.input_arg_names}.union(program.fetch_names)
    uncounted = {name: math.prod(w._shape) for name, w in program._weights.items()}
    rows: list[Row] = []

    def step(op: Op, values: dict[str, Tensor]) -> None:
        run_op(op, values)
        made = [name for name in op.output_arg_names if name not in weights]
        names = [name for name in made if name in read] or op.output_arg_names
        count = sum(uncounted.pop(name, 0) for name in op.input_arg_names)
        shapes = [values[name]._shape for name in names]
        rows.append(Row(names[0], op.type, shapes, count, meter(), 1))

    with _metered() as meter:
        program._run(place, feeds, weights, step)
    return Summary(rows, _shapes(feeds), None)


def summary(
    layer_or_program: Layer | Program,
    inputs: Any = None,
    *,
    depth: int | None = None,
    show: bool = True,
) -> Summary:
    """Run a model once for inference, and print its parts with shapes, parameters and FLOPs.

    `inputs` is a tensor, an array or a shape, or a list of them. Layers more than `depth` levels
    down count towards the row above them. The model is left as it was.
    """
    layer_or_program = frozen(layer_or_program)
    if not isinstance(layer_or_program, Layer | Program):
        raise ArgumentTypeError(
            f"summary takes a Layer or a Program, got {type(layer_or_program).__name__}"
        )
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ArgumentError(f"summary: depth is {depth!r}, expected a whole number from 0")
    with random.preserved(), switched(recording=False, tracer=None):
        if isinstance(layer_or_program, Layer):
            report = _of_layer(layer_or_program, inputs, math.inf if depth is None else depth)
        elif depth is None:
            report = _of_program(layer_or_program, inputs)
        else:
            raise ArgumentError("summary: depth is for a Layer; a Program has no levels")
    if show:
        print(report)
    return report
