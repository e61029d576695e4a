"""Recurrent cells and layers. `rnn` is Paddle 2's; Paddle 1.8 lacks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks, mixing
from gpugraph.ops.declare import operator
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part, row, rows, stack_rows

Function = Callable[[Tensor], Tensor]

#: For each mode, the number of gates and of states.
MODES = {"LSTM": (4, 2), "GRU": (3, 1), "RNN_TANH": (1, 1), "RNN_RELU": (1, 1)}
#: The activations of `gru_unit`, in the order of their codes.
ACTIVATIONS = {"identity": P.identity, "sigmoid": P.sigmoid, "tanh": P.tanh, "relu": P.relu}


def _columns(x: Tensor, width: int, first: int, count: int = 1) -> Tensor:
    """`count` gates of a matrix that has them side by side."""
    return part(x, 1, first * width, (first + count) * width)


def gru_matrices(weight: Tensor) -> list[Tensor]:
    """Despite its shape, the weight's memory holds the gates' matrix and then the candidate's."""
    width = weight._shape[0]
    both = P.split(P.reshape(weight, (3 * width * width,)), 0, [2 * width * width, width * width])
    return [P.reshape(both[0], (width, 2 * width)), P.reshape(both[1], (width, width))]


def gru_step(
    hidden: Tensor,
    to_gates: Function,
    to_new: Function,
    gate: Function,
    propose: Function,
    origin_mode: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gates, the candidate, the reset state and the next state."""
    gates = gate(to_gates(hidden))
    update, keep = P.split(gates, 1, [hidden._shape[1]] * 2)
    reset = P.multiply(keep, hidden)
    new = propose(to_new(reset))
    closed, opened = (new, hidden) if origin_mode else (hidden, new)
    return gates, new, reset, P.multiply_add(update, P.subtract(opened, closed), closed)


@operator(
    "gru_unit",
    "Input HiddenPrev Weight Bias?",
    "Gate ResetHiddenPrev Hidden",
    precision="low",
    saved_for=1,
    recurrent=True,
    shares_lod="",
)
def gru_unit(
    x: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int = 2,
    gate_activation: int = 1,
    origin_mode: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is already projected onto the update gate, the reset gate and the candidate."""
    functions = dict(enumerate(ACTIVATIONS.values()))
    if not {activation, gate_activation} <= functions.keys():
        raise ArgumentError(f"the activations are {activation}, {gate_activation}; expected 0 to 3")
    checks.floats("Input", x)
    checks.rank("Input", x, 2, 2, "[batch, 3 * width]")
    checks.rank("Weight", weight, 2, 2, "[width, 3 * width]")
    checks.same_dtype("HiddenPrev", hidden, "Weight", weight)
    checks.same_dtype("Input", x, "Weight", weight)
    batch, width = x._shape[0], weight._shape[0]
    checks.shape("Weight", weight, (width, 3 * width), "for three gates")
    checks.shape("Input", x, (batch, 3 * width), "for three gates")
    checks.shape("HiddenPrev", hidden, (batch, width), "for the Input and the Weight")
    if bias is not None:
        checks.same_dtype("Bias", bias, "Weight", weight)
        checks.shape("Bias", bias, (1, 3 * width), "for three gates")
        x = P.add(x, bias)
    for_gates, for_new = map(mixing.times, gru_matrices(mixing.factor(weight)))
    to_gates, to_new = P.split(x, 1, [2 * width, width])
    gates, new, reset, out = gru_step(
        hidden,
        lambda state: P.add(to_gates, for_gates(state)),
        lambda state: P.add(to_new, for_new(state)),
        functions[gate_activation],
        functions[activation],
        origin_mode,
    )
    return P.concat([gates, new], 1), reset, out


@operator("lstm_unit", "X C_prev", "C H", saved_for=1, shares_lod="")
def lstm_unit(x: Tensor, memory: Tensor, *, forget_bias: float = 0.0) -> tuple[Tensor, Tensor]:
    """`x` holds the input, forget and output gates, and then the candidate."""
    checks.floats("X", x)
    checks.same_dtype("X", x, "C_prev", memory)
    checks.rank("C_prev", memory, 2, 2, "[batch, width]")
    batch, width = memory._shape
    checks.shape("X", x, (batch, 4 * width), "for four gates")
    admit, forget, emit, new = (_columns(x, width, gate) for gate in range(4))
    added = P.multiply(P.sigmoid(admit), P.tanh(new))
    memory = P.multiply_add(P.sigmoid(P.add(forget, forget_bias)), memory, added)
    return memory, P.multiply(P.sigmoid(emit), P.tanh(memory))


def _cell(mode: str, fed: Tensor, carried: Tensor, states: list[Tensor]) -> list[Tensor]:
    """The next states, from what the input and the last hidden state add to the gates."""

    def gate(x: Tensor, index: int) -> Tensor:
        return _columns(x, states[0]._shape[1], index)

    total = P.add(fed, carried)
    if mode.startswith("RNN"):
        return [P.tanh(total) if mode == "RNN_TANH" else P.relu(total)]
    opened = P.sigmoid(total)
    if mode == "GRU":
        new = P.tanh(P.multiply_add(gate(opened, 0), gate(carried, 2), gate(fed, 2)))
        return [P.multiply_add(gate(opened, 1), P.subtract(states[0], new), new)]
    new = P.multiply(gate(opened, 0), P.tanh(gate(total, 2)))
    memory = P.multiply_add(gate(opened, 1), states[1], new)
    return [P.multiply(gate(opened, 3), P.tanh(memory)), memory]


def _sweep(
    mode: str,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    live: Tensor | None,
    backward: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction. Where `live` is false, the states wait and the output is 0."""
    (steps, batch, features), width = x._shape, states[0]._shape[1]
    gates = MODES[mode][0] * width
    shapes = (gates, features), (gates, width), (gates,), (gates,)
    for weight, shape in zip(weights, shapes, strict=True):
        checks.same_dtype("Input", x, "WeightList", weight)
        checks.shape("a weight", weight, shape, f"for a layer's input of shape {list(x._shape)}")
    from_input, from_hidden, input_bias, hidden_bias = weights
    fed = mixing.times(P.flip(from_input))(P.reshape(x, (steps * batch, features)))
    fed = P.reshape(P.add(fed, input_bias), (steps, batch, gates))
    feeds, outputs, recur = rows(fed), [], mixing.times(P.flip(from_hidden))
    for step in reversed(range(steps)) if backward else range(steps):
        carried = P.add(recur(states[0]), hidden_bias)
        new = _cell(mode, feeds[step], carried, states)
        if live is not None:
            new = [P.where(row(live, step), *pair) for pair in zip(new, states, strict=True)]
        states = new
        outputs.append(states[0])
    out = stack_rows(outputs[::-1] if backward else outputs)
    return out if live is None else P.where(live, out, 0), states


def flat_lstm_shapes(features: int, width: int, layers: int, is_bidirec: bool) -> list[list[int]]:
    """The weights of an LSTM, in the order in which cuDNN keeps them in one vector."""
    directions, gates = 1 + is_bidirec, 4 * width
    fed = [features] + [directions * width] * (layers - 1)
    matrices = [[gates, n] for each in fed for n in [each, width] * directions]
    return matrices + [[gates]] * len(matrices)


def _swept(
    x: Tensor, states: Sequence[Tensor], *_: Any, hidden_size: int, is_bidirec: bool, **__: Any
) -> tuple[Spec, list[Spec]]:
    out = spec(x._dtype, *x._shape[:2], hidden_size * (1 + is_bidirec))
    return out, list(map(like_input, states))


@operator(
    "rnn",
    "Input PreState* WeightList* SequenceLength?",
    "Out State*",
    result=_swept,
    precision="low",
    saved_for=2,
    recurrent=True,
)
def rnn(
    x: Tensor,
    first_states: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: Tensor | None = None,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """`weights` has two matrices for each layer and direction, and then two biases for each."""
    checks.one_of("mode", mode, *MODES)
    checks.floats("Input", x)
    checks.rank("Input", x, 3, 3, "[steps, batch, features]")
    (steps, batch, _), directions = x._shape, 1 + is_bidirec
    checks.sizes("[steps, num_layers]", [steps, num_layers], 1)
    sweeps = num_layers * directions
    if (len(first_states), len(weights)) != (MODES[mode][1], 4 * sweeps):
        raise ArgumentError(
            f"it has {len(first_states)} states and {len(weights)} weights, "
            f"expected {MODES[mode][1]} and {4 * sweeps}"
        )
    for state in first_states:
        checks.same_dtype("Input", x, "PreState", state)
        checks.shape("PreState", state, (sweeps, batch, hidden_size), "for its layers and batch")
    live = None
    if lengths is not None:
        checks.indices("SequenceLength", lengths)
        checks.shape("SequenceLength", lengths, (batch,), "for one length per sequence")
        times = P.constant(x._place, np.arange(steps, dtype=lengths._dtype).reshape(steps, 1, 1))
        live = P.less(times, P.reshape(lengths, (1, batch, 1)))

    last_states = []
    for layer in range(num_layers):
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            own = [weights[2 * (start + at) + i] for start in (0, sweeps) for i in (0, 1)]
            states = [row(state, at) for state in first_states]
            out, states = _sweep(mode, x, states, own, live, backward=direction == 1)
            outputs.append(out)
            last_states.append(states)
        x = P.concat(outputs, 2) if is_bidirec else outputs[0]
    return x, [stack_rows(states) for states in zip(*last_states, strict=True)]
