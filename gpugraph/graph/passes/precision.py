"""Moves a float32 graph's products, and the activations between them, to 16 bits.

All arithmetic stays in float32: only what is stored is rounded. A value is stored in 16 bits if

- it is only ever a product's factor, so that it would be rounded anyway; or
- it is an activation on its way from products to products, through steps that magnify no error.

Whatever a softmax, a norm, a sum or the caller reads therefore stays float32. float16 has a
short range too: weights beyond it stay float32, and other values are checked as they are stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.backends.base import NO_EPILOGUE, Backend
from gpugraph.backends.formula import ACTIVATIONS, Formula, Step
from gpugraph.backends.layout import DType
from gpugraph.backends.precision import Precision, name_of
from gpugraph.core.dtypes import FLOAT16, FLOAT32
from gpugraph.graph.passes.fusion import PRODUCTS, find_readers, live
from gpugraph.graph.recorder import CONSTANT, Value, constant, substitute
from gpugraph.ops.declare import OPERATORS

#: With how many of their first arguments are factors.
_PRODUCTS = {"matmul": 2, "conv2d": 2, "conv2d_data_grad": 2, "attention": 3}
_VIEWS = frozenset({"reshape", "transpose", "broadcast_to"})
#: Kernels that only move or pick elements, so that rounding before or after them is the same.
_MOVES = _VIEWS | {"slice", "unslice", "concat", "copy", "gather", "max_pool"}
_MILD_FUNCTIONS = ACTIVATIONS | {
    "add",
    "multiply",
    "multiply_add",
    "maximum",
    "minimum",
    "negative",
}
_WHOLE_NUMBERS = frozenset({"floor", "ceil", "round", "remainder"})


def _floats(value: Value) -> list[Value]:
    return [x for x in value.operands if x.dtype == FLOAT32]


def _factors(product: Value) -> tuple[Value, ...]:
    return product.args[: _PRODUCTS[product.kernel]]


def _addends(product: Value) -> list[Value]:
    """A bias and a residual, or a mask."""
    return product.operands[_PRODUCTS[product.kernel] :]


def _is_of_a_layer(product: Value) -> bool:
    """Other operators use products for coordinates, pooling or probabilities."""
    return product.operator in OPERATORS and OPERATORS[product.operator].precision == "low"


def _is_mild(value: Value) -> bool:
    """Whether it can neither magnify the rounding of its operands nor outgrow them much."""
    if value.kernel == "fused":
        return all(step.function in _MILD_FUNCTIONS for step in value.args[1].steps)
    if value.kernel == "reduce":
        return value.args[1] in ("mean", "max", "min")
    return value.kernel in _MOVES or value.kernel == "avg_pool"


def _makes_whole_numbers(value: Value) -> bool:
    if value.kernel != "fused":
        return False
    operands, formula = value.args
    types = formula.dtypes([x.dtype if isinstance(x, Value) else None for x in operands])
    return any(
        working.kind == "f" and (result.kind in "iu" or step.function in _WHOLE_NUMBERS)
        for step, (working, result) in zip(formula.steps, types, strict=True)
    )


def _index_arithmetic(values: Sequence[Value]) -> set[Value]:
    """What is computed from integers alone, or is turned into them before any other product."""
    from_integers: set[Value] = set()
    for value in values:
        sources = [x for x in value.operands if x.kernel != CONSTANT]
        if value.kernel == "gather":  # an embedding is no count, though an integer picks it
            sources = [x for x in sources if x is value.args[0]]
        # uint8 is pixels. A product's result starts afresh.
        if sources and all(
            x.dtype.kind in "bi" or (x in from_integers and x.kernel not in _PRODUCTS)
            for x in sources
        ):
            from_integers.add(value)
    to_integers: set[Value] = set()
    for value in reversed(values):
        if value.kernel in _PRODUCTS:
            if value in to_integers:  # its residual is added as it is
                to_integers.update(set(_floats(value)) - set(_factors(value)))
        elif value in to_integers or _makes_whole_numbers(value):
            to_integers.update(_floats(value))
    return from_integers | to_integers


def _fits(x: Value, dtype: DType, backend: Backend) -> bool:
    """Whether float16 has the range for a constant: folding can make weights huge or tiny."""
    if x.kernel != CONSTANT or dtype != FLOAT16 or 0 in x.shape:
        return True

    def measure() -> bool:
        sizes = backend.fused([x.array], Formula.single("abs", 1))
        largest = backend.to_host(backend.reduce(sizes, "max", tuple(range(len(x.shape))))).item()
        limits = np.finfo(np.float16)
        return bool(largest == 0 or float(limits.tiny) <= largest <= float(limits.max))

    return backend.derived(x.array, "fits float16", measure)


class _Choices:
    """Which products take 16-bit factors, and which values are stored in 16 bits."""

    def __init__(
        self, values: Sequence[Value], outputs: Sequence[Value], offer: Precision, backend: Backend
    ) -> None:
        exact = _index_arithmetic(values)
        self.products = {
            value
            for value in values
            if value.kernel in _PRODUCTS and _is_of_a_layer(value)
            if value.dtype == FLOAT32 and value not in exact
            if all(_fits(x, offer.factors, backend) for x in _factors(value))
        }
        self._readers = find_readers(values)
        inner = [x for x in values if x.dtype == FLOAT32 and x not in outputs]
        only_factors, tolerant = self._by_use(inner)
        self.stored: set[Value] = set()
        if offer.storage == FLOAT32:
            self.stored = {
                x for x in only_factors if x.kernel == "fused" and self._read_by_products(x)
            }
            return
        for value in inner:
            if value in self.products:
                narrow = value in tolerant
            elif value in only_factors and value.kernel == "fused":
                narrow = True
            else:
                sources = _floats(value)
                variable = [x for x in sources if x.kernel != CONSTANT]
                narrow = value in tolerant and _is_mild(value) and bool(variable)
                narrow = narrow and self.stored.issuperset(variable)
                # Only a formula can read a constant in float32 beside 16-bit operands.
                narrow = narrow and (value.kernel == "fused" or len(variable) == len(sources))
            if narrow:
                self.stored.add(value)

    def _read_by_products(self, x: Value) -> bool:
        return self.products.issuperset(self._readers[x])

    def _passes_on(self, reader: Value) -> bool:
        """Whether an operand that is no factor may be rounded. A mask goes into a softmax."""
        return reader.kernel != "attention" if reader in self.products else _is_mild(reader)

    def _by_use(self, inner: Sequence[Value]) -> tuple[set[Value], set[Value]]:
        """The values that end only as factors: unchanged, and after mild steps."""
        only_factors: set[Value] = set()
        tolerant: set[Value] = set()
        for x in reversed(inner):
            others = [
                reader
                for reader in self._readers[x]
                if reader not in self.products or x in _addends(reader)
            ]
            if all(reader.kernel in _MOVES and reader in only_factors for reader in others):
                only_factors.add(x)
            if all(r in tolerant and self._passes_on(r) for r in others):
                tolerant.add(x)
        return only_factors, tolerant


def _with_casts(operands: Sequence[Any], formula: Formula, widen: set[Value], to: DType) -> Formula:
    """`formula`, reading 16-bit operands and giving `to`, unless that is float32."""
    numbers, steps = list(range(formula.arity)), list[Step]()
    for i, x in enumerate(operands):
        if isinstance(x, Value) and x in widen:
            numbers[i] = formula.arity + len(steps)
            steps.append(Step("to_float32", (i,)))
    for function, args in formula.steps:
        numbers.append(formula.arity + len(steps))
        steps.append(Step(function, tuple(numbers[arg] for arg in args)))
    if to != FLOAT32:
        steps.append(Step(f"to_{name_of(to)}", (numbers[-1],)))
    return Formula(formula.arity, tuple(steps))


class _Rewriter:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.result: list[Value] = []
        self._casts: dict[Value, Value] = {}

    def cast(self, x: Value, dtype: DType, reader: Value) -> Value:
        """A value is cast at most once, and beneath its views, so that they stay views."""
        if x.dtype == dtype:
            return x
        if x not in self._casts:
            formula = Formula.single(f"to_{name_of(dtype)}", 1)
            if x.kernel == CONSTANT:
                backend = self.backend
                self._casts[x] = constant(
                    backend.derived(
                        x.array, formula, lambda: backend.freeze(backend.fused([x.array], formula))
                    )
                )
            else:
                if x.kernel in _VIEWS:
                    base = self.cast(x.args[0], dtype, reader)
                    made = Value(x.shape, dtype, x.kernel, (base, x.args[1]))
                else:
                    made = Value(x.shape, dtype, "fused", ([x], formula))
                    made.narrowed = f"an input of {reader.operator}" if dtype == FLOAT16 else ""
                self._casts[x] = made
                self.result.append(made)
        return self._casts[x]


def narrow(
    values: Sequence[Value], outputs: Sequence[Value], offer: Precision, backend: Backend
) -> list[Value]:
    """Rewrite fused values in place, and return them with the casts that they need, in order."""
    if offer.factors == FLOAT32:
        return list(values)
    chosen, rewriter = _Choices(values, outputs, offer, backend), _Rewriter(backend)
    stored, dtype = chosen.stored, offer.factors
    if offer.in_kernel:
        for value in chosen.products:
            if value.kernel in PRODUCTS:
                count, _ = PRODUCTS[value.kernel]
                value.args = (*(*value.args, NO_EPILOGUE)[: count + 1], dtype)
        return list(values)

    def upcast(x: Value) -> Value:
        return rewriter.cast(x, FLOAT32, x) if x in stored else x

    for value in values:
        if value in stored:
            value.dtype = dtype
            if dtype == FLOAT16 and value.kernel not in _MOVES:
                value.narrowed = f"the result of {value.operator}"
        if value in chosen.products:
            factors = [rewriter.cast(x, dtype, value) for x in _factors(value)]
            value.args = (*factors, *value.args[len(factors) :])
        elif value.kernel == "fused":
            operands, formula = value.args
            to = dtype if value in stored else FLOAT32
            value.args = operands, _with_casts(operands, formula, stored, to)
        elif value not in stored:
            value.args = tuple(substitute(arg, upcast) for arg in value.args)
        rewriter.result.append(value)
    return live(rewriter.result, outputs)
