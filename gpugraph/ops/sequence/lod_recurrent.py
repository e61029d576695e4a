"""LSTMs and GRUs along the sequences of a LoD.

The sequences step together, longest first, so that a step's rows are consecutive and the batch
shrinks as sequences end. Nothing is computed for padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.sequence.layout import Sequences, sequences
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.sequence.recurrent import ACTIVATIONS, Function, gru_matrices, gru_step
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.recurrence import recurrence
from gpugraph.primitives.slicing import part


class _Packing:
    """The rows of some sequences in the order of their steps."""

    def __init__(self, given: Sequences, backward: bool) -> None:
        #: The sequences, longest first.
        self.order = np.argsort(-given.lengths, kind="stable")
        time = given.remaining if backward else given.position
        steps = Sequences(np.bincount(time))
        #: The rows of each step. A batch without rows takes one empty step.
        self.sizes: list[int] = steps.lengths.tolist() or [0]
        #: Where each row goes, and the other way round.
        self.places = steps.starts[time] + np.argsort(self.order)[given.owner]
        self.sources = np.empty_like(self.places)
        self.sources[self.places] = np.arange(given.rows)

    def packed(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = rows_at(x, self.sources)
        return rows if bias is None else P.add(rows, bias)

    def unpacked(self, steps: Sequence[Tensor], like: Tensor) -> Tensor:
        return with_lod(rows_at(P.concat(steps, 0), self.places), lod_of(like))

    def first_state(self, name: str, given: Tensor | None, width: int, like: Tensor) -> Tensor:
        shape = len(self.order), width
        if given is None:
            return P.full(like._place, shape, 0, like._dtype)
        _check(name, given, shape, like, "for one state per sequence")
        return rows_at(given, self.order)


_packing = lru_cache(maxsize=16)(_Packing)


def _shrunk(state: Tensor, size: int) -> Tensor:
    return state if size == state._shape[0] else part(state, 0, 0, size)


def _activation(name: str, value: str) -> Function:
    checks.one_of(name, value, *ACTIVATIONS)
    return ACTIVATIONS[value]


def _check(name: str, given: Tensor, shape: tuple[int, ...], x: Tensor, why: str) -> None:
    checks.same_dtype("Input", x, name, given)
    checks.shape(name, given, shape, why)


def _width(x: Tensor, weight: Tensor, gates: int, carried: int | None = None) -> int:
    """That of one gate. The weight has a row for each `carried` feature, by default as many."""
    checks.floats("Input", x)
    checks.rank("Input", x, 2, 2, "[steps, gates]")
    checks.rank("Weight", weight, 2, 2, "[width, gates]")
    width = weight._shape[1] // gates
    _check("Weight", weight, (carried or width, gates * width), x, f"for {gates} gates")
    checks.shape("Input", x, (x._shape[0], gates * width), f"for {gates} gates of width {width}")
    return width


def _lstm(
    x: Tensor,
    hidden: Tensor | None,
    cell: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None,
    *,
    use_peepholes: bool,
    is_reverse: bool,
    activations: tuple[str, str, str],
    cell_clip: float = 0.0,
    finish: Function = P.identity,
) -> tuple[Tensor, Tensor]:
    """`finish` is applied to the product of each output with `projection`."""
    width = _width(x, weight, 4, None if projection is None else projection._shape[1])
    lengths = [4 * width] + [width] * (3 if use_peepholes else 0)
    _check("Bias", bias, (1, sum(lengths)), x, "for the gates and any peepholes")
    names = "gate_activation", "candidate_activation", "cell_activation"
    gate, propose, squash = map(_activation, names, activations)
    packing = _packing(sequences("Input", x), is_reverse)
    hidden = packing.first_state("H0", hidden, weight._shape[0], x)
    cell = packing.first_state("C0", cell, width, x)
    bias, *peepholes = P.split(bias, 1, lengths)
    to_gates = recurrence(packing.packed(x, bias), weight, packing.sizes)
    if projection is not None:
        _check("ProjWeight", projection, (width, weight._shape[0]), x, "for the Weight")
        zeros = P.full(x._place, (x._shape[0], weight._shape[0]), 0, x._dtype)
        project = recurrence(zeros, projection, packing.sizes)

    def opened(total: Tensor, which: int, seen: Tensor) -> Tensor:
        return gate(P.multiply_add(seen, peepholes[which], total) if peepholes else total)

    hiddens, cells = [], []
    for size in packing.sizes:
        new, admit, forget, emit = P.split(to_gates(_shrunk(hidden, size)), 1, [width] * 4)
        cell = _shrunk(cell, size)
        added = P.multiply(propose(new), opened(admit, 0, cell))
        cell = P.multiply_add(opened(forget, 1, cell), cell, added)
        if cell_clip > 0:
            cell = P.clip(cell, -cell_clip, cell_clip)
        hidden = P.multiply(opened(emit, 2, cell), squash(cell))
        if projection is not None:
            hidden = finish(project(hidden))
        hiddens.append(hidden)
        cells.append(P.detach(cell))  # as in Paddle, a gradient enters by the hidden state only
    return packing.unpacked(hiddens, x), packing.unpacked(cells, x)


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
    cell: Tensor | None,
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
    return _lstm(
        *(x, hidden, cell, weight, bias, None),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        activations=(gate_activation, candidate_activation, cell_activation),
    )


def _projected_states(
    x: Tensor, h0: Any, c0: Any, weight: Tensor, projection: Tensor, *_: Any, **__: Any
) -> list[Spec]:
    return [_states(x, weight), _states(x, projection)]


@operator(
    "lstmp",
    "Input H0? C0? Weight ProjWeight Bias",
    "Projection Cell",
    needs_lod=True,
    result=_projected_states,
    side_outputs="BatchGate BatchCellPreAct BatchHidden",
    saved_for=1,
)
def lstmp(
    x: Tensor,
    hidden: Tensor | None,
    cell: Tensor | None,
    weight: Tensor,
    projection: Tensor,
    bias: Tensor,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
) -> tuple[Tensor, Tensor]:
    """An LSTM that carries a projection of its output."""
    checks.rank("ProjWeight", projection, 2, 2, "[width, projected width]")
    squash = _activation("proj_activation", proj_activation)
    if proj_activation != "identity":  # Paddle takes the cell's, and models were trained so
        squash = _activation("cell_activation", cell_activation)

    def finish(out: Tensor) -> Tensor:
        return P.clip(squash(out), -proj_clip, proj_clip) if proj_clip > 0 else squash(out)

    return _lstm(
        *(x, hidden, cell, weight, bias, projection),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        activations=(gate_activation, candidate_activation, cell_activation),
        cell_clip=cell_clip,
        finish=finish,
    )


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
    width = _width(x, weight, 3)
    if bias is not None:
        _check("Bias", bias, (1, 3 * width), x, "for three gates")
    gate = _activation("gate_activation", gate_activation)
    propose = _activation("activation", activation)
    packing = _packing(sequences("Input", x), is_reverse)
    hidden = packing.first_state("H0", hidden, width, x)
    fed = P.split(packing.packed(x, bias), 1, [2 * width, width])
    to_gates, to_new = (
        recurrence(rows, matrix, packing.sizes)
        for rows, matrix in zip(fed, gru_matrices(weight), strict=True)
    )
    hiddens = []
    for size in packing.sizes:
        *_, hidden = gru_step(_shrunk(hidden, size), to_gates, to_new, gate, propose, origin_mode)
        hiddens.append(hidden)
    return packing.unpacked(hiddens, x)
