"""Layers that act on each element by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError
from gpugraph.fluid._arguments import integers, run_dropout
from gpugraph.fluid._parameters import require, shape_of
from gpugraph.fluid.dygraph._lazy import Lazy
from gpugraph.fluid.dygraph._old import old_constructor
from gpugraph.fluid.dygraph.layers import Layer
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.param_attr import Attr
from gpugraph.ops import checks
from gpugraph.ops.tensor import shapes
from gpugraph.ops.vision import images


def _mode_comes_second(*args: Any, **kwargs: Any) -> bool:
    return bool(args) and isinstance(args[1] if len(args) > 1 else kwargs.get("mode"), str)


class PRelu(Lazy):
    """A leaky ReLU that learns its slopes, from 1: one in "all", per "channel" or "element"."""

    @old_constructor(
        "mode param_attr",
        inferred="channel input_shape",
        aliases={"_alpha": "weight"},
        is_old=_mode_comes_second,
    )
    def __init__(
        self,
        mode: str,
        channel: int | None = None,
        input_shape: Sequence[int] | None = None,
        param_attr: Attr = None,
        dtype: Any = "float32",
    ) -> None:
        super().__init__("prelu", dtype)
        require("PRelu", param_attr=param_attr)
        checks.one_of("PRelu: mode", mode, "all", "channel", "element")
        self._mode = mode
        self._param_attr = param_attr
        # Paddle 1.7 has `input_shape` in second place, and takes the channels from it.
        shape: Any = channel if isinstance(channel, list | tuple) else input_shape
        if shape is not None and (channel is None or channel is shape):
            input_shape, channel = shape, shape[1] if len(shape) > 1 else None
        if mode == "all" or self._gpugraph_old:
            self._alpha_shape = [1]
        elif mode == "channel" and channel is not None:
            self._alpha_shape = [1, channel, 1, 1]
        elif mode == "element" and input_shape is not None:
            self._alpha_shape = [1, *integers(list(input_shape)[1:])]
        else:
            needed = "channel" if mode == "channel" else "input_shape"
            raise ArgumentError(f"PRelu: mode {mode!r} needs the argument {needed}")
        self._gpugraph_start()

    def _gpugraph_infer(self, input: Tensor) -> None:
        if self._mode == "channel":
            self._alpha_shape = [1, shape_of("PRelu", input, 2)[1], 1, 1]
        elif self._mode == "element":
            self._alpha_shape = input.shape

    def _gpugraph_create(self) -> None:
        self.weight = self.create_parameter(
            self._alpha_shape, self._param_attr, self._dtype, False, Constant(1.0)
        )

    def forward(self, input: Tensor) -> Tensor:
        if self._mode == "element" and self._alpha_shape[0] != 1:
            # In 1.6 each sample of the batch has slopes of its own.
            out = images.prelu(shapes.unsqueeze2(input, axes=[0]), self.weight, mode="element")
            return shapes.squeeze2(out, axes=[0])
        return images.prelu(input, self.weight, mode=self._mode)


class Dropout(Layer):
    """Zeroes elements with probability `p` in training; by default, inference scales instead."""

    def __init__(
        self,
        p: float = 0.5,
        seed: int | None = None,
        dropout_implementation: str = "downgrade_in_infer",
        is_test: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ArgumentError(f"Dropout: p is {p}, expected 0 to 1")
        self._dropout_prob = p
        self._seed = seed
        self._dropout_implementation = dropout_implementation
        self._is_test = is_test

    def forward(self, input: Tensor) -> Tensor:
        is_test = self._is_test or (not self.training and state.place is not None)
        return run_dropout(
            input, self._dropout_prob, is_test, self._seed, self._dropout_implementation
        )
