"""Operators along sequences of any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, numpy_dtype
from gpugraph.formats.onnx.elementwise import apply, computable
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.primitives import Kernels
from gpugraph.formats.onnx.rules import rule
from gpugraph.graph.symbolic import Extent, is_fixed
from gpugraph.primitives.lengths import whole

#: By mode: ONNX's operator, and where Paddle keeps each of its gates.
_CELLS = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}


@rule("sequence_mask")
def _sequence_mask(g: Graph, x: OnnxValue, *, maxlen: Extent, out_dtype: int) -> OnnxValue:
    wide = g.cast(x, computable(x.dtype))
    if is_fixed(maxlen) and maxlen < 0:
        (maxlen,) = g.items(g.cast(g("Max", g("ReduceMax", wide, keepdims=0), 0), INT64))
    else:
        g.require(maxlen, "maxlen is negative")
    steps = g.cast(g.positions(maxlen), wide.dtype)
    return g.cast(g("Less", steps, g.reshape(wide, [*x.shape, 1])), numpy_dtype(out_dtype))


@rule("add_position_encoding")
def _position_encoding(g: Graph, x: OnnxValue, *, alpha: float, beta: float) -> OnnxValue | None:
    _, steps, features = x.shape
    if is_fixed(steps) or features % 2:
        return None
    periods = np.geomspace(1, 1e4, features // 2) if features > 2 else np.full(features // 2, 1e4)
    column = g.reshape(g.cast(g.positions(steps), FLOAT64), [steps, 1])
    angles = g("Div", column, g.constant(periods))
    waves = g("Mul", g("Concat", g("Sin", angles), g("Cos", angles), axis=1), beta)
    return apply(g, "multiply_add", x, alpha, g.cast(waves, x.dtype))


@rule("rnn")
def _rnn(
    g: Graph,
    x: OnnxValue,
    first_states: Sequence[OnnxValue],
    weights: Sequence[OnnxValue],
    lengths: OnnxValue | None,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int,
    is_bidirec: bool,
) -> tuple[OnnxValue, list[OnnxValue]] | None:
    if x.dtype != FLOAT32:
        return None
    k, (type, gates), directions = Kernels(g), _CELLS[mode], 1 + is_bidirec
    (steps, batch, _), sweeps = x.shape, num_layers * directions
    settings: dict[str, Any] = {"hidden_size": hidden_size}
    settings["direction"] = "bidirectional" if is_bidirec else "forward"
    if mode == "GRU":
        settings["linear_before_reset"] = 1
    if mode == "RNN_RELU":
        settings["activations"] = ["Relu"] * directions
    if lengths:
        lengths = g.cast(g("Min", lengths, steps), INT32)

    def rows(of: OnnxValue, start: int, count: int) -> OnnxValue:
        index = range(start, start + count), *map(whole, of.shape[1:])
        return k.slice(of, index)

    def stacked(first: int) -> OnnxValue:
        """One kind of weight for each direction, with its gates in ONNX's order."""
        own = [weights[first + 2 * direction] for direction in range(directions)]
        parts = [rows(weight, gate * hidden_size, hidden_size) for weight in own for gate in gates]
        return g.reshape(k.concat(parts, 0), [directions, *own[0].shape])

    last_states = []
    state_shape = [directions, batch, hidden_size]
    for at in range(0, sweeps, directions):
        biases = k.concat([stacked(2 * (sweeps + at) + i) for i in (0, 1)], 1)
        given = [rows(state, at, directions) for state in first_states]
        inputs = [x, stacked(2 * at), stacked(2 * at + 1), biases, lengths, *given]
        shapes = [[steps, *state_shape], *[state_shape] * len(given)]
        out, *states = g.nodes_of(type, inputs, shapes, **settings)
        if lengths:  # an empty sequence keeps its first states, which runtimes set to zero
            begun = g.reshape(g("Greater", lengths, 0), [batch, 1])
            states = [g("Where", begun, *pair) for pair in zip(states, given, strict=True)]
        last_states.append(states)
        x = g.reshape(g.transpose(out, [0, 2, 1, 3]), [steps, batch, directions * hidden_size])
    return x, [k.concat(list(states), 0) for states in zip(*last_states, strict=True)]
