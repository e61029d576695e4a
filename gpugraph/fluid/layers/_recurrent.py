"""Recurrent cells, and the functions that run them over a padded batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ShapeError
from gpugraph.fluid._arguments import gru_attributes
from gpugraph.fluid._parameters import creator, require, shape_of
from gpugraph.fluid.initializer import Initializer
from gpugraph.fluid.layers._creation import fill_constant_batch_size_like
from gpugraph.fluid.layers._nn import dropout
from gpugraph.fluid.layers._sequence import sequence_mask
from gpugraph.fluid.layers._stepping import StaticRNN
from gpugraph.fluid.layers._tensor import (
    concat,
    expand_as,
    reshape,
    reverse,
    split,
    stack,
    transpose,
    unsqueeze,
    unstack,
)
from gpugraph.fluid.layers._tensor import shape as shape_tensor
from gpugraph.fluid.layers._units import Activation, BasicGRUUnit, BasicLSTMUnit
from gpugraph.fluid.layers._weighted import fc
from gpugraph.fluid.layers.utils import (
    assert_same_structure,
    copy_mutable_vars,
    flatten,
    is_sequence,
    map_structure,
    pack_sequence_as,
)
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops.sequence import recurrent
from gpugraph.ops.tensor import indexing

__all__ = ["GRUCell", "LSTMCell", "RNNCell", "gru_unit", "lstm", "lstm_unit", "rnn"]


class _Shape:
    """Keeps a shape in one piece when a structure of shapes is walked."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes if sizes[:1] == [-1] else [-1, *sizes]


def _shapes(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _shapes(item) for key, item in nest.items()}
    if not is_sequence(nest) or all(isinstance(item, Integral) for item in nest):
        return _Shape(flatten(nest))
    return getattr(nest, "_make", type(nest))([_shapes(item) for item in nest])


class RNNCell:
    """Subclass it: `call` maps inputs and states, each perhaps nested, to outputs and states."""

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        """One step."""
        raise NotImplementedError(f"{type(self).__name__} has no call method")

    def __call__(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.call(inputs, states, **kwargs)

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = "float32",
        init_value: float = 0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """States full of `init_value`, for the batch of `batch_ref`."""
        shapes = _shapes(self.state_shape if shape is None else shape)
        try:
            dtypes = flatten(self.state_dtype if dtype is None else dtype)
        except NotImplementedError:
            dtypes = ["float32"]
        if len(dtypes) == 1:
            dtypes *= len(flatten(shapes))

        def filled(shape: _Shape, dtype: Any) -> Tensor:
            first = flatten(batch_ref)[0]
            return fill_constant_batch_size_like(
                first, shape.sizes, dtype, init_value, batch_dim_idx
            )

        return map_structure(filled, shapes, dtypes)

    @property
    def state_shape(self) -> Any:
        """The shape of each state, without the batch."""
        raise NotImplementedError(f"{type(self).__name__} has no state_shape")

    @property
    def state_dtype(self) -> Any:
        """The type of each state, or of all."""
        raise NotImplementedError(f"{type(self).__name__} has no state_dtype")


class GRUCell(RNNCell):
    """A GRU step. The layer `gru_unit` holds its parameters, from the first call on."""

    def __init__(
        self,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: Any = "float32",
        name: str = "GRUCell",
    ) -> None:
        self.hidden_size = hidden_size
        self.gru_unit = BasicGRUUnit(
            name, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )

    def call(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        hidden = self.gru_unit(inputs, states)
        return hidden, hidden

    @property
    def state_shape(self) -> list[int]:
        return [self.hidden_size]


class LSTMCell(RNNCell):
    """An LSTM step on `[hidden, cell]`. The layer `lstm_unit` holds its parameters."""

    def __init__(
        self,
        hidden_size: int,
        param_attr: Attr = None,
        bias_attr: Attr = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: Any = "float32",
        name: str = "LSTMCell",
    ) -> None:
        self.hidden_size = hidden_size
        self.lstm_unit = BasicLSTMUnit(
            name,
            hidden_size,
            param_attr,
            bias_attr,
            gate_activation,
            activation,
            forget_bias,
            dtype,
        )

    def call(self, inputs: Tensor, states: Any) -> tuple[Tensor, list[Tensor]]:  # type: ignore[override]
        hidden, cell = self.lstm_unit(inputs, *states)
        return hidden, [hidden, cell]

    @property
    def state_shape(self) -> list[list[int]]:
        return [[self.hidden_size], [self.hidden_size]]


def choose(mask: Tensor, chosen: Any, other: Any) -> Any:
    """Of two structures, `chosen` where a mask over the leading axes holds."""

    def one(x: Tensor, y: Tensor) -> Tensor:
        axes = list(range(len(mask._shape), len(x._shape)))
        spread: Any = expand_as(unsqueeze(mask, axes) if axes else mask, x)
        return indexing.where(spread if mask._dtype.kind == "b" else spread.astype("bool"), x, y)

    return map_structure(one, chosen, other)


def joined(steps: list[Any], axis: int) -> Any:
    """One structure of tensors with a time axis, from a structure for each step."""
    return map_structure(lambda *xs: stack(xs, axis), *steps)


def rnn(
    cell: Any,
    inputs: Any,
    initial_states: Any = None,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Each step's outputs, and the last states. On padding the states wait, but outputs go on."""
    axis = 0 if time_major else 1
    counts = {shape_of("rnn", x, 2)[axis] for x in flatten(inputs)}
    if len(counts - {-1}) > 1 or not counts or 0 in counts:
        raise ShapeError(
            f"rnn: the inputs have {sorted(counts)} steps, expected one number above 0"
        )
    states, fed = initial_states, flatten(inputs)
    if states is None:
        states = cell.get_initial_states(batch_ref=inputs, batch_dim_idx=1 - axis)
    if sequence_length is not None:
        count = max(counts) if max(counts) > 0 else shape_tensor(fed[0])[axis]
        kind = "int32" if state.place is None else "bool"  # Paddle cannot rearrange booleans
        live = sequence_mask(reshape(sequence_length, [-1]), count, kind)
        fed.append(swapped(live) if time_major else live)

    def step(fed: list[Tensor], states: Any) -> tuple[Any, Any]:
        live = None if sequence_length is None else fed.pop()
        call = getattr(cell, "call", cell)
        output, new = call(pack_sequence_as(inputs, fed), copy_mutable_vars(states), **kwargs)
        assert_same_structure(states, new, check_types=False)
        return output, new if live is None else choose(live, new, states)

    if state.place is None:
        return _in_block(step, fed, states, axis, is_reverse)
    steps, outputs = list(zip(*(unstack(x, axis) for x in fed), strict=True)), []
    for each in steps[::-1] if is_reverse else steps:
        output, states = step(list(each), states)
        outputs.append(output)
    return joined(outputs[::-1] if is_reverse else outputs, axis), states


def swapped(x: Tensor) -> Tensor:
    """With time and batch exchanged."""
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def _in_block(
    step: Callable[..., Any], fed: list[Any], states: Any, axis: int, is_reverse: bool
) -> tuple[Any, Any]:
    """`rnn` in a static graph, where the cell is called once and so makes its parameters once."""
    fed = [swapped(x) if axis else x for x in fed]
    fed = [reverse(x, 0) if is_reverse else x for x in fed]
    block = StaticRNN()
    with block.step():
        present, memories = list(map(block.step_input, fed)), map_structure(block.memory, states)
        output, new = step(present, memories)
        for memory, value in zip(flatten(memories), flatten(new), strict=True):
            block.update_memory(memory, value)
        block.output(*flatten(output))
        last = map_structure(block._last, new)
    outputs = [reverse(x, 0) if is_reverse else x for x in flatten(block())]
    return pack_sequence_as(output, [swapped(x) if axis else x for x in outputs]), last


def gru_unit(
    input: Tensor,
    hidden: Tensor,
    size: int,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """A step of a new `GRUUnit`: the next hidden state, the reset one, and the gates."""
    require("gru_unit", param_attr=param_attr)
    shape_of("gru_unit", input, 2, 2)
    create, width = creator("gru_unit"), size // 3
    weight = create([width, 3 * width], param_attr, input.dtype)
    bias = create([1, 3 * width], bias_attr, input.dtype, True)
    attributes = gru_attributes(activation, gate_activation) | {"origin_mode": origin_mode}
    return recurrent.gru_unit(input, hidden, weight, bias, **attributes)[::-1]


def lstm_unit(
    x_t: Tensor,
    hidden_t_prev: Tensor,
    cell_t_prev: Tensor,
    forget_bias: float = 0.0,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states of an LSTM with new weights."""
    require("lstm_unit", param_attr=param_attr)
    gates = 4 * shape_of("lstm_unit", cell_t_prev, 2, 2)[1]
    fed = fc(concat([x_t, hidden_t_prev], 1), gates, param_attr=param_attr, bias_attr=bias_attr)
    return recurrent.lstm_unit(fed, cell_t_prev, forget_bias=float(forget_bias))[::-1]


def lstm(
    input: Tensor,
    init_h: Tensor,
    init_c: Tensor,
    max_len: int,
    hidden_size: int,
    num_layers: int,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    is_test: bool = False,
    name: str | None = None,
    default_initializer: Initializer | None = None,
    seed: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """A new LSTM over [steps, batch, features], with one weight in cuDNN's order."""
    steps, _, features = shape_of("lstm", input, 3, 3)
    if steps > max_len:
        raise ArgumentError(f"lstm: the input has {steps} steps, expected at most {max_len}")
    directions = 1 + bool(is_bidirec)
    shapes = recurrent.flat_lstm_shapes(features, hidden_size, num_layers, bool(is_bidirec))
    sizes = [math.prod(shape) for shape in shapes]
    flat = creator("cudnn_lstm", name)([sum(sizes)], None, input.dtype, False, default_initializer)
    weights = [reshape(x, shape) for x, shape in zip(split(flat, sizes), shapes, strict=True)]
    firsts = zip(split(init_h, num_layers, 0), split(init_c, num_layers, 0), strict=True)
    out, lasts, each = input, [], 2 * directions
    for layer, states in enumerate(firsts):
        if layer:
            own_seed = None if seed < 0 else seed + layer
            out = dropout(out, dropout_prob, is_test, own_seed, None, "upscale_in_train")
        own = [weights[at * each + i] for at in (layer, num_layers + layer) for i in range(each)]
        out, last = recurrent.rnn(
            out, states, own, mode="LSTM", hidden_size=hidden_size, is_bidirec=is_bidirec
        )
        lasts.append(last)
    last_h, last_c = (concat(states) for states in zip(*lasts, strict=True))
    return out, last_h, last_c
