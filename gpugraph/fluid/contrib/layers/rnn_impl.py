"""Stacks of GRU or LSTM layers over padded batches, in one direction or both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid import _namespace, layers
from gpugraph.fluid.layers._units import Activation, BasicGRUUnit, BasicLSTMUnit, _suffixed
from gpugraph.fluid.param_attr import Attr

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm"]
__getattr__ = _namespace.explain_missing(__name__)


class _Stack:
    """A cell of several units. Each has a list of states, and outputs the first of them."""

    def __init__(self, units: Sequence[Any], dropout: Callable[[Tensor], Tensor]) -> None:
        self._units, self._dropout = units, dropout

    def call(self, inputs: Sequence[Any], states: Any) -> tuple[Tensor, Any]:
        (x, *live), following = inputs, []
        for unit, own in zip(self._units, states, strict=True):
            new = unit(x, *own)
            new = list(new) if isinstance(new, tuple) else [new]
            if live:  # on padding the outputs wait too, unlike those of `layers.rnn`
                new = [a * live[0] + b * (1 - live[0]) for a, b in zip(new, own, strict=True)]
            following.append(new)
            x = self._dropout(new[0])
        return x, following


def _units(
    make: Callable[..., Any], name: str, count: int, both: bool, param_attr: Attr, bias_attr: Attr
) -> list[list[Any]]:
    """Those of each direction."""
    if count < 1:
        raise ArgumentError(f"{name}: num_layers is {count}, expected at least 1")
    return [
        [
            make(
                f"{name}{reverse}_layers_{i}",
                param_attr=_suffixed(param_attr, f"_{way}_w_{i}"),
                bias_attr=_suffixed(bias_attr, f"_{way}_b_{i}"),
            )
            for i in range(count)
        ]
        for way, reverse in [("fw", ""), ("bw", "_reverse")][: 1 + bool(both)]
    ]


def _unrolled(
    units: list[list[Any]],
    input: Any,
    first: Sequence[Tensor | None],
    sequence_length: Tensor | None,
    batch_first: bool,
    dropout: tuple[float | None, str],
) -> tuple[Tensor, ...]:
    """The top layer's outputs, then each kind of state as [layers * directions, batch, size]."""
    count, size, (rate, how) = len(units[0]), units[0][0]._hidden_size, dropout
    x = layers.transpose(input, [1, 0, 2]) if batch_first else input
    inputs = [x]
    if sequence_length is not None:
        steps = x.shape[0] if x.shape[0] >= 0 else layers.shape(x)[0]
        live = layers.sequence_mask(layers.reshape(sequence_length, [-1]), steps, x.dtype)
        inputs.append(layers.unsqueeze(layers.transpose(live, [1, 0]), [2]))
    zeros = layers.fill_constant_batch_size_like(x, [-1, size], x.dtype, 0, input_dim_idx=1)
    given = [s if s is None else layers.reshape(s, [count, len(units), -1, size]) for s in first]
    drop = partial(layers.dropout, dropout_prob=rate or 0.0, dropout_implementation=how)
    outputs, ends = [], []
    for way, own in enumerate(units):
        states = [[zeros if s is None else s[i, way] for s in given] for i in range(count)]
        cell = _Stack(own, drop if rate else lambda y: y)
        y, last = layers.rnn(cell, inputs, states, time_major=True, is_reverse=bool(way))
        outputs.append(y)
        ends.append(last)
    y = layers.concat(outputs, 2)
    lasts = [
        layers.stack([end[i][kind] for i in range(count) for end in ends])
        for kind in range(len(first))
    ]
    return layers.transpose(y, [1, 0, 2]) if batch_first else y, *lasts


def basic_gru(
    input: Tensor,
    init_hidden: Tensor | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Tensor | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    dtype: Any = "float32",
    name: str = "basic_gru",
) -> tuple[Tensor, ...]:
    """The outputs and the last hidden states. The two directions meet only in the outputs."""
    settings = {"gate_activation": gate_activation, "activation": activation, "dtype": dtype}
    make = partial(BasicGRUUnit, hidden_size=hidden_size, **settings)
    units = _units(make, name, num_layers, bidirectional, param_attr, bias_attr)
    dropout = dropout_prob, "downgrade_in_infer"
    return _unrolled(units, input, [init_hidden], sequence_length, batch_first, dropout)


def basic_lstm(
    input: Tensor,
    init_hidden: Tensor | None,
    init_cell: Tensor | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Tensor | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    forget_bias: float = 1.0,
    dtype: Any = "float32",
    name: str = "basic_lstm",
) -> tuple[Tensor, ...]:
    """As `basic_gru`, with the last cell states too."""
    settings = {"gate_activation": gate_activation, "activation": activation, "dtype": dtype}
    make = partial(BasicLSTMUnit, hidden_size=hidden_size, forget_bias=forget_bias, **settings)
    units = _units(make, name, num_layers, bidirectional, param_attr, bias_attr)
    dropout = dropout_prob, "upscale_in_train"
    return _unrolled(units, input, [init_hidden, init_cell], sequence_length, batch_first, dropout)
