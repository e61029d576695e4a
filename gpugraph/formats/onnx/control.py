"""Branches and loops: inlined where the condition is constant, else as ONNX's If and Loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx
from onnx import helper

from gpugraph.backends.formula import BOOL
from gpugraph.core.dtypes import INT64
from gpugraph.core.lod import lod_of
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.formats.onnx.checks import checked
from gpugraph.formats.onnx.graph import Graph, OnnxValue, described, pruned
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.graph.control import TensorArray
from gpugraph.graph.program import Op, Program
from gpugraph.graph.symbolic import Extent, is_fixed, same

#: Translates an inner program for its feeds.
Run = Callable[[Program, Sequence[Tensor]], list[Tensor]]
_MOST_UNROLLED = 1024


def _plain(tensors: Sequence[Tensor]) -> list[OnnxValue]:
    if any(isinstance(x, TensorArray) or lod_of(x) for x in tensors):
        raise Inexpressible("it carries a tensor array or a LoD, and its path follows the inputs")
    return [x._data for x in tensors]


def _tensors(values: Sequence[OnnxValue]) -> list[Tensor]:
    return [wrap(x, current_place("export_onnx")) for x in values]


def _truth(g: Graph, x: OnnxValue) -> OnnxValue:
    return g.reshape(g.cast(x, BOOL), ())


def subgraph(
    g: Graph, inputs: Sequence[OnnxValue], build: Callable[[], list[OnnxValue]]
) -> tuple[onnx.GraphProto, list[OnnxValue]]:
    with g.nested() as known:
        results = [g("Identity", x) for x in checked(g, build(), known)]
        nodes, _ = pruned(g.nodes, [x.name for x in results])
    taken, given = ([described(x.name, x, {}) for x in values] for values in (inputs, results))
    return helper.make_graph(nodes, "block", taken, given), results


def _common(first: OnnxValue, second: OnnxValue) -> list[Extent | None]:
    """The shape that covers both."""
    if (first.rank, first.dtype) != (second.rank, second.dtype):
        raise Inexpressible(
            f"a value is {first.dtype} of shape {list(first.shape)} on one path, but "
            f"{second.dtype} of shape {list(second.shape)} on another"
        )
    pairs = zip(first.shape, second.shape, strict=True)
    return [n if is_fixed(n) and same([n], [m]) else None for n, m in pairs]


def _either(
    g: Graph,
    condition: OnnxValue,
    then: Callable[[], list[OnnxValue]],
    otherwise: Callable[[], list[OnnxValue]],
) -> list[OnnxValue]:
    (first, ones), (second, others) = subgraph(g, [], then), subgraph(g, [], otherwise)
    results = [g.value(_common(*pair), pair[0].dtype) for pair in zip(ones, others, strict=True)]
    inputs, outputs = [_truth(g, condition).name], [x.name for x in results]
    g.nodes.append(helper.make_node("If", inputs, outputs, then_branch=first, else_branch=second))
    return results


def _if(g: Graph, run: Run, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    condition, *xs = inputs
    then, otherwise = (partial(run, op.attrs[name], xs) for name in ("then", "otherwise"))
    if condition._data.array is not None:
        return then() if condition._data.array.item() else otherwise()
    return _tensors(
        _either(g, condition._data, lambda: _plain(then()), lambda: _plain(otherwise()))
    )


def _select_input(g: Graph, run: Run, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    *xs, mask = inputs
    if mask._data.array is not None:
        return [xs[mask._data.array.item()]]

    def chosen(first: int) -> list[OnnxValue]:
        own = partial(_plain, xs[first : first + 1])
        if first == len(xs) - 1:
            return own()
        return _either(g, g("Equal", mask._data, first), own, partial(chosen, first + 1))

    return _tensors(chosen(0))


def _loop(g: Graph, run: Run, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    count = len(op.input("State"))
    states, xs, body = inputs[:count], inputs[count:], op.attrs["body"]
    # Tensor arrays exist only while the model is written, so a loop that has one is unrolled.
    for _ in range(_MOST_UNROLLED if any(isinstance(x, TensorArray) for x in states) else 0):
        if (condition := states[0]._data.array) is None:
            break
        if not condition.item():
            return states
        states = run(body, [*states, *xs])

    def turn(given: list[OnnxValue]) -> list[OnnxValue]:
        results = _plain(run(body, [*_tensors(given), *xs]))
        return [_truth(g, results[0]), *results]

    first = _plain(states)
    shapes, entered = [_common(x, x) for x in first], _truth(g, first[0])
    while True:  # until no further length turns out to change from turn to turn
        given = [g.value(shape, x.dtype) for shape, x in zip(shapes, first, strict=True)]
        counters = [g.value((), INT64), g.value((), BOOL)]
        graph, results = subgraph(g, counters + given, partial(turn, given))
        if entered.array is not None and entered.array.item():
            # What the body writes without reading it starts as a placeholder of any type.
            read = pruned(graph.node, [x.name for x in results])[1]
            unlike = [
                i
                for i, (x, out) in enumerate(zip(given, results[1:], strict=True))
                if x.name not in read and (x.rank, x.dtype) != (out.rank, out.dtype)
            ]
            for i in unlike:
                out = results[1 + i]
                first[i] = g.constant(np.zeros([1] * out.rank, out.dtype))
                shapes[i] = _common(first[i], first[i])
            if unlike:
                continue
        before, shapes = shapes, [_common(*pair) for pair in zip(given, results[1:], strict=True)]
        if shapes == before:
            break
    last = [g.value(shape, x.dtype) for shape, x in zip(shapes, first, strict=True)]
    names = ["", entered.name, *(x.name for x in first)]
    g.nodes.append(helper.make_node("Loop", names, [x.name for x in last], body=graph))
    return _tensors(last)


#: Each takes the operator's inputs in the order of its slots.
CONTROL = {"if": _if, "select_input": _select_input, "loop": _loop}
