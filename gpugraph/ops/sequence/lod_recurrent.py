"""LSTMs and GRUs along the sequences of a LoD.

The sequences step together, longest first, so that a step's rows are consecutive and the batch
shrinks as sequences end.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from gpugraph import primitives as P
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.tensor import Tensor
from gpugraph.ops import checks
from gpugraph.ops.declare import operator
from gpugraph.ops.sequence.layout import Sequences, sequences
from gpugraph.ops.sequence.lod import rows_at
from gpugraph.ops.sequence.recurrent import ACTIVATIONS, gru_matrices, gru_step
from gpugraph.ops.specs import spec
from gpugraph.primitives.declare import Spec
from gpugraph.primitives.recurrence import recurrence
from gpugraph.primitives.scan import Cell, Tensors, scan
from gpugraph.primitives.slicing import part


class _Settings(NamedTuple):
    #: Those of the gates and the candidate; for an LSTM, then of the cell and of any projection.
    activations: tuple[str, ...]
    origin_mode: bool = False
    cell_clip: float = 0.0
    projection_clip: float = 0.0


class _Packing:
    """The rows of some sequences in the order of their steps."""

    def __init__(self, given: Sequences, backward: bool) -> None:
        #: The sequences, longest first.
        self.order = np.argsort(-given.lengths, kind="stable")
        time = given.remaining if backward else given.position
        steps = Sequences(np.bincount(time))
        #: The rows of each step. A batch without rows takes one empty step.
        self.sizes: list[int] = steps.lengths.tolist() or [0]
        #: Where each row goes.
        self.places = steps.starts[time] + np.argsort(self.order)[given.owner]

    def scanned(
        self, cell: Cell, x: Tensor, bias: Tensor | None, states: Tensors, weights: Tensors
    ) -> list[Tensor]:
        """The cell's states after each row of `x`."""
        fed = x if bias is None else P.add(x, bias)
        is_bounded = {"relu", "identity"}.isdisjoint(cast(_Settings, cell.settings).activations)
        found = scan(cell, self.sizes, fed, self.places, states, weights, is_bounded)
        return [with_lod(each, lod_of(x)) for each in found]

    def first_state(self, name: str, given: Tensor | None, width: int, like: Tensor) -> Tensor:
        shape = len(self.order), width
        if given is None:
            return P.full(like._place, shape, 0, like._dtype)
        _check(name, given, shape, like, "for one state per sequence")
        return rows_at(given, self.order)


_packing = lru_cache(maxsize=16)(_Packing)


def _shrunk(state: Tensor, size: int) -> Tensor:
    return state if size == state._shape[0] else part(state, 0, 0, size)


def _activations(**named: str) -> tuple[str, ...]:
    for name, value in named.items():
        checks.one_of(name, value, *ACTIVATIONS)
    return tuple(named.values())


def _clipped(x: Tensor, limit: float) -> Tensor:
    return P.clip(x, -limit, limit) if limit > 0 else x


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


def _lstm_steps(
    settings: _Settings, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    """The weights are the recurrent one, any projection, and any three peepholes."""
    gate, propose, squash, *finish = (ACTIVATIONS[name] for name in settings.activations)
    (hidden, cell), peepholes = states, weights[1 + len(finish) :]
    to_gates = recurrence(fed, weights[0], sizes)
    if finish:
        zeros = P.full(fed._place, (fed._shape[0], hidden._shape[1]), 0, fed._dtype)
        project = recurrence(zeros, weights[1], sizes)

    def opened(total: Tensor, which: int, seen: Tensor) -> Tensor:
        return gate(P.multiply_add(seen, peepholes[which], total) if peepholes else total)

    found: list[Tensors] = []
    for size in sizes:
        new, admit, forget, emit = P.split(to_gates(_shrunk(hidden, size)), 1, [cell._shape[1]] * 4)
        cell = _shrunk(cell, size)
        added = P.multiply(propose(new), opened(admit, 0, cell))
        cell = _clipped(P.multiply_add(opened(forget, 1, cell), cell, added), settings.cell_clip)
        hidden = P.multiply(opened(emit, 2, cell), squash(cell))
        if finish:
            hidden = _clipped(finish[0](project(hidden)), settings.projection_clip)
        found.append((hidden, cell))
    return found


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
    settings: _Settings,
) -> tuple[Tensor, Tensor]:
    """As in Paddle, a gradient enters by the hidden states only."""
    width = _width(x, weight, 4, None if projection is None else projection._shape[1])
    lengths = [4 * width] + [width] * (3 if use_peepholes else 0)
    _check("Bias", bias, (1, sum(lengths)), x, "for the gates and any peepholes")
    packing, weights = _packing(sequences("Input", x), is_reverse), [weight]
    if projection is not None:
        _check("ProjWeight", projection, (width, weight._shape[0]), x, "for the Weight")
        weights.append(projection)
    hidden = packing.first_state("H0", hidden, weight._shape[0], x)
    states = hidden, packing.first_state("C0", cell, width, x)
    bias, *peepholes = P.split(bias, 1, lengths)
    hidden, cell = packing.scanned(
        Cell(_lstm_steps, settings, 2), x, bias, states, weights + peepholes
    )
    return hidden, cell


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
    activations = _activations(
        gate_activation=gate_activation,
        candidate_activation=candidate_activation,
        cell_activation=cell_activation,
    )
    return _lstm(
        *(x, hidden, cell, weight, bias, None),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        settings=_Settings(activations),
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
    *activations, finish = _activations(
        gate_activation=gate_activation,
        candidate_activation=candidate_activation,
        cell_activation=cell_activation,
        proj_activation=proj_activation,
    )
    if finish != "identity":  # Paddle takes the cell's, and models were trained so
        finish = cell_activation
    return _lstm(
        *(x, hidden, cell, weight, bias, projection),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        settings=_Settings((*activations, finish), cell_clip=cell_clip, projection_clip=proj_clip),
    )


def _gru_steps(
    settings: _Settings, sizes: Sequence[int], fed: Tensor, states: Tensors, weights: Tensors
) -> list[Tensors]:
    (hidden,), (gate, propose) = states, (ACTIVATIONS[name] for name in settings.activations)
    columns = P.split(fed, 1, [matrix._shape[1] for matrix in weights])
    to_gates, to_new = (recurrence(*pair, sizes) for pair in zip(columns, weights, strict=True))
    found: list[Tensors] = []
    for size in sizes:
        hidden = _shrunk(hidden, size)
        *_, hidden = gru_step(hidden, to_gates, to_new, gate, propose, settings.origin_mode)
        found.append([hidden])
    return found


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
    activations = _activations(gate_activation=gate_activation, activation=activation)
    packing = _packing(sequences("Input", x), is_reverse)
    states = [packing.first_state("H0", hidden, width, x)]
    cell = Cell(_gru_steps, _Settings(activations, origin_mode), 1)
    return packing.scanned(cell, x, bias, states, gru_matrices(weight))[0]
