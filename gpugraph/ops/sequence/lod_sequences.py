"""Sequence operators that loaded models use. A LoD says where each sequence lies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lod import from_lengths, lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.ops import checks
from gpugraph.ops.declare import OPERATORS, operator
from gpugraph.ops.sequence.lod import offsets, owners, rows_at
from gpugraph.ops.sequence.recurrent import ACTIVATIONS
from gpugraph.ops.specs import like_input, spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.slicing import part, rows, stack_rows

Step = Callable[[Tensor, list[Tensor]], list[Tensor]]


def _starts(x: Tensor) -> tuple[int, ...]:
    if not lod_of(x):
        raise ArgumentError(
            "its input has no LoD to say where its sequences start; feed a LoDTensor"
        )
    return offsets("its input", x)


def _scan(
    x: Tensor, first: dict[str, Tensor | None], width: int, backward: bool, step: Step
) -> list[Tensor]:
    """Each state after each row of `x`. Sequences step together; a short one's rest is dropped."""
    starts = np.array(_starts(x))
    lengths, batch = np.diff(starts), len(starts) - 1
    checks.sizes("the number of rows", [x._shape[0]], 1)
    states = []
    for name, given in first.items():
        if given is not None:
            checks.same_dtype("Input", x, name, given)
            checks.shape(name, given, (batch, width), "for one state per sequence")
        states.append(P.full(x._place, (batch, width), 0, x._dtype) if given is None else given)
    owner = owners(starts.tolist())
    time = np.arange(x._shape[0]) - starts[owner]
    time = lengths[owner] - 1 - time if backward else time
    table = np.zeros((lengths.max(), batch), np.int64)
    table[time, owner] = np.arange(x._shape[0])
    history = []
    for fed in rows(rows_at(x, table)):
        states = step(fed, states)
        history.append(states)
    flat = (P.reshape(stack_rows(each), (table.size, width)) for each in zip(*history, strict=True))
    return [with_lod(rows_at(each, time * batch + owner), lod_of(x)) for each in flat]


def _activation(name: str, value: str) -> Callable[[Tensor], Tensor]:
    checks.one_of(name, value, *ACTIVATIONS)
    return ACTIVATIONS[value]


def _width(x: Tensor, weight: Tensor, gates: int) -> int:
    checks.floats("Input", x)
    checks.same_dtype("Input", x, "Weight", weight)
    checks.rank("Input", x, 2, 2, "[steps, gates]")
    checks.rank("Weight", weight, 2, 2, "[width, gates]")
    width = weight._shape[0]
    checks.shape("Weight", weight, (width, gates * width), f"for {gates} gates")
    checks.shape("Input", x, (x._shape[0], gates * width), f"for {gates} gates")
    return width


def _states(x: Tensor, weight: Tensor) -> Spec:
    return spec(x._dtype, *x._shape[:1], *weight._shape[:1])


@operator(
    "lstm",
    "Input H0? C0? Weight Bias",
    "Hidden Cell",
    needs_lod=True,
    result=lambda x, h0, c0, weight, *_, **__: [_states(x, weight)] * 2,
    side_outputs="BatchGate BatchCellPreAct",
    saved_for=1,
)
def lstm(
    x: Tensor,
    hidden: Tensor | None,
    memory: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
) -> tuple[Tensor, Tensor]:
    """`x` is already projected onto the candidate and the input, forget and output gates."""
    width = _width(x, weight, 4)
    checks.same_dtype("Input", x, "Bias", bias)
    checks.shape("Bias", bias, (1, (7 if use_peepholes else 4) * width), "for gates and peepholes")
    gate = _activation("gate_activation", gate_activation)
    propose = _activation("candidate_activation", candidate_activation)
    squash = _activation("cell_activation", cell_activation)

    def column(of: Tensor, index: int) -> Tensor:
        return part(of, 1, index * width, (index + 1) * width)

    def step(fed: Tensor, states: list[Tensor]) -> list[Tensor]:
        total = P.add(fed, P.matmul(states[0], weight))

        def opened(index: int, seen: Tensor) -> Tensor:
            own = column(total, index)
            return gate(
                P.multiply_add(seen, column(bias, 3 + index), own) if use_peepholes else own
            )

        added = P.multiply(propose(column(total, 0)), opened(1, states[1]))
        cell = P.multiply_add(opened(2, states[1]), states[1], added)
        return [P.multiply(opened(3, cell), squash(cell)), cell]

    biased = with_lod(P.add(x, part(bias, 1, 0, 4 * width)), lod_of(x))
    out, cells = _scan(biased, {"H0": hidden, "C0": memory}, width, is_reverse, step)
    return out, cells


@operator(
    "gru",
    "Input H0? Weight Bias?",
    "Hidden",
    needs_lod=True,
    result=lambda x, h0, weight, *_, **__: _states(x, weight),
    side_outputs="BatchGate BatchResetHiddenPrev BatchHidden",
    saved_for=1,
)
def gru(
    x: Tensor,
    hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Tensor:
    """`gru_unit` along each sequence."""
    width, codes = _width(x, weight, 3), {}
    for name, value in (("activation", activation), ("gate_activation", gate_activation)):
        checks.one_of(name, value, *ACTIVATIONS)
        codes[name] = list(ACTIVATIONS).index(value)
    unit = OPERATORS["gru_unit"].formula

    def step(fed: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [unit(fed, states[0], weight, bias, origin_mode=origin_mode, **codes)[2]]

    return _scan(x, {"H0": hidden}, width, is_reverse, step)[0]


@operator("sequence_softmax", needs_lod=True, result=like_input, saved_for=1)
def sequence_softmax(x: Tensor) -> Tensor:
    checks.floats("X", x)
    starts = _starts(x)
    checks.shape("X", x, (starts[-1], 1)[: len(x._shape)], "for one value a row")
    softmax = OPERATORS["softmax"].formula
    parts = [softmax(part(x, 0, a, b), axis=0) for a, b in pairwise(starts) if a < b]
    return with_lod(P.concat(parts, 0) if parts else P.identity(x), lod_of(x))


@operator("im2sequence", needs_lod=True, saved_for=1)
def im2sequence(
    x: Tensor,
    *,
    kernels: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
) -> Tensor:
    """A row for each window, and a sequence for each image."""
    columns = OPERATORS["unfold"].formula(
        x, kernel_sizes=kernels, strides=strides, paddings=paddings, dilations=(1, 1)
    )
    batch, features, windows = columns._shape
    out = P.reshape(P.flip(columns), (batch * windows, features))
    return out if x._place._infers_shapes else with_lod(out, from_lengths([windows] * batch))
