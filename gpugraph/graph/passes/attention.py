"""Joins two products and the softmax between them, so that the scores are never stored whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpugraph.backends.base import Backend
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.graph.passes.fusion import count_uses, live, moderate_number
from gpugraph.graph.recorder import CONSTANT, Value, constant


def _is_batched_product(x: Value) -> bool:
    return x.kernel == "matmul" and len(x.args) == 2 and len(x.shape) == 3 and 0 not in x.shape


def _regrouped(x: Value) -> Value | None:
    """The same matrices in the same order, of which `x` is a view."""
    if x.kernel not in ("reshape", "broadcast_to"):
        return None
    source: Value = x.args[0]
    alike = source.shape[-2:] == x.shape[-2:] and math.prod(source.shape) == math.prod(x.shape)
    return source if alike else None


def _function(x: Value) -> str | None:
    return x.args[1].steps[0].function if x.kernel == "fused" and x.args[1].is_single else None


class _Joiner:
    def __init__(
        self, values: Sequence[Value], outputs: Sequence[Value], factors: DType, backend: Backend
    ) -> None:
        self.backend, self.factors = backend, factors
        self.uses = count_uses(values, outputs)
        self.result: list[Value] = []
        self.joined: set[Value] = set()
        for value in values:
            if _is_batched_product(value):
                self._join(value)
            elif value.kernel == "reshape" and value.args[0] in self.joined:
                value.args = value.args[0].args[0], value.shape  # the heads need not be merged
            self.result.append(value)

    def _view(self, kernel: str, x: Value, shape: Shape, argument: Any = None) -> Value:
        argument = shape if argument is None else argument
        if x.kernel == CONSTANT:
            return constant(self.backend.freeze(getattr(self.backend, kernel)(x.array, argument)))
        self.result.append(Value(shape, x.dtype, kernel, (x, argument), x.operator))
        return self.result[-1]

    def _by_head(self, x: Value, leading: Shape) -> Value:
        """Merging the batch with the heads may have taken a copy, so that is undone."""
        while (source := _regrouped(x)) is not None:
            x = source
        return self._view("reshape", x, (*leading, *x.shape[-2:]))

    def _scaled(self, x: Value) -> tuple[Value, float] | None:
        function = _function(x)
        if function not in ("multiply", "divide"):
            return None
        for source, other in [x.args[0], x.args[0][::-1]][: 1 + (function == "multiply")]:
            number = moderate_number(other, self.backend)
            if number is not None and isinstance(source, Value) and source.shape == x.shape:
                return source, number if function == "multiply" else 1 / number
        return None

    def _behind(self, x: Value) -> tuple[Value, float]:
        """What `x` is a multiple of, through values that nothing else needs, and the factor."""
        factor = 1.0
        while self.uses[x] == 1:
            if (source := _regrouped(x)) is not None:
                x = source
            elif (scaled := self._scaled(x)) is not None:
                x, factor = scaled[0], factor * scaled[1]
            else:
                break
        return x, factor

    def _scores(self, x: Value) -> tuple[Value, float, Value | None, Shape] | None:
        """The product behind a softmax, its scale, its mask, and the shape that the mask fits."""
        total, outer = self._behind(x)
        choices: list[tuple[Any, Any]] = [(x, None)]
        if _function(total) == "add" and self.uses[total] == 1 and outer == 1:
            if len(total.shape) > 4 or not all(isinstance(y, Value) for y in total.args[0]):
                return None
            x, choices = total, [tuple(total.args[0]), tuple(total.args[0][::-1])]
        for scores, mask in choices:
            product, scale = self._behind(scores)
            if scores.shape == x.shape and _is_batched_product(product) and self.uses[product] == 1:
                return product, scale, mask, x.shape
        return None

    def _join(self, value: Value) -> None:
        weights, kept = self._behind(value.args[0])
        if weights.kernel != "softmax" or weights.args[2] or self.uses[weights] > 1:
            return
        if (found := self._scores(weights.args[0])) is None:
            return
        product, scale, mask, shape = found
        heads = shape[-3] if len(shape) > 2 else 1
        leading = value.shape[0] // heads, heads
        scores, depth = (*leading, *shape[-2:]), product.args[0].shape[2]
        if not depth or moderate_number(scale, self.backend) is None:
            return
        if not self.backend.offers_attention(
            scores, depth, value.shape[2], value.dtype, self.factors
        ):
            return

        queries, factor = self._behind(product.args[0])
        if moderate_number(scale * factor, self.backend) is None:
            queries, factor = product.args[0], 1.0
        columns = self._by_head(product.args[1], leading)
        keys = self._view("transpose", columns, (*leading, shape[-1], depth), (0, 1, 3, 2))
        if mask is not None:
            mask = self._view("broadcast_to", mask, scores)
        operands = self._by_head(queries, leading), keys, self._by_head(value.args[1], leading)
        args = (*operands, mask, scale * factor, weights.args[1])
        joined = Value((*leading, *value.shape[1:]), value.dtype, "attention", args, value.operator)
        self.result.append(joined)
        if kept != 1:  # as by a dropout in inference
            times = [joined, kept], Formula.single("multiply", 2)
            self.result.append(Value(joined.shape, joined.dtype, "fused", times, value.operator))
        value.kernel, value.args = "reshape", (self.result[-1], value.shape)
        self.joined.add(value)


def join_attention(
    values: Sequence[Value], outputs: Sequence[Value], factors: DType, backend: Backend
) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order.

    `factors` is the dtype that the plan's products may round their operands to.
    """
    return live(_Joiner(live(values, outputs), outputs, factors, backend).result, outputs)
