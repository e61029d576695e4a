"""LSTMs and GRUs over the sequences of a LoD. An `fc` must project the input onto their gates."""

from __future__ import annotations

from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid._arguments import integer, number
from gpugraph.fluid._parameters import creator, require, shape_of
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import lod_recurrent

__all__ = ["dynamic_gru", "dynamic_lstm", "dynamic_lstmp"]


def _check_gates(owner: str, input: Tensor, gates: int, width: int) -> None:
    if (found := shape_of(owner, input, 2, 2)[1]) not in (-1, gates * width):
        raise ShapeError(
            f"{owner}: the input has {found} features, expected {gates * width} for {gates} gates "
            f"of width {width}; project it with fc"
        )


def dynamic_lstm(
    input: Tensor,
    size: int,
    h_0: Tensor | None = None,
    c_0: Tensor | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The hidden and cell states after each row. `size` is four times their width."""
    require("dynamic_lstm", param_attr=param_attr, bias_attr=bias_attr)
    _check_gates("dynamic_lstm", input, 4, width := integer(size) // 4)
    create = creator("lstm", name)
    weight = create([width, 4 * width], param_attr, dtype)
    bias = create([1, (7 if use_peepholes else 4) * width], bias_attr, dtype, True)
    return lod_recurrent.lstm(
        *(input, h_0, c_0, weight, bias),
        use_peepholes=bool(use_peepholes),
        is_reverse=bool(is_reverse),
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )


def dynamic_lstmp(
    input: Tensor,
    size: int,
    proj_size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
    h_0: Tensor | None = None,
    c_0: Tensor | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`dynamic_lstm` with its hidden state projected to `proj_size` at each step."""
    require("dynamic_lstmp", param_attr=param_attr, bias_attr=bias_attr)
    _check_gates("dynamic_lstmp", input, 4, width := integer(size) // 4)
    clips = [float(number(clip or 0)) for clip in (cell_clip, proj_clip)]
    if min(clips) < 0:
        raise ArgumentError(f"dynamic_lstmp: the clips are {clips}, expected none to be negative")
    create = creator("lstmp", name)
    weight = create([proj_size, 4 * width], param_attr, dtype)
    projection = create([width, proj_size], param_attr, dtype)
    bias = create([1, (7 if use_peepholes else 4) * width], bias_attr, dtype, True)
    return lod_recurrent.lstmp(
        *(input, h_0, c_0, weight, projection, bias),
        use_peepholes=bool(use_peepholes),
        is_reverse=bool(is_reverse),
        cell_clip=clips[0],
        proj_clip=clips[1],
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
        proj_activation=proj_activation,
    )


def dynamic_gru(
    input: Tensor,
    size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Tensor | None = None,
    origin_mode: bool = False,
) -> Tensor:
    """The hidden state after each row. `size` is its width, a third of the input's."""
    require("dynamic_gru", param_attr=param_attr)
    _check_gates("dynamic_gru", input, 3, width := integer(size))
    create = creator("gru")
    weight = create([width, 3 * width], param_attr, input.dtype)
    bias = create([1, 3 * width], bias_attr, input.dtype, True)
    return lod_recurrent.gru(
        *(input, h_0, weight, bias),
        activation=candidate_activation,
        gate_activation=gate_activation,
        is_reverse=bool(is_reverse),
        origin_mode=bool(origin_mode),
    )
