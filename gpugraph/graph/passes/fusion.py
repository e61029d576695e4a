"""Merges primitives, so that fewer values are written to memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gpugraph.backends.base import NO_EPILOGUE, Backend, Epilogue
from gpugraph.backends.formula import ACTIVATIONS, Formula, Step
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.tensor import wrap
from gpugraph.graph.recorder import CONSTANT, GIVEN, RecordingPlace, Value, constant
from gpugraph.ops.math.unary import GELUS

#: Per kernel that takes an epilogue: its arguments before it, and its result's channel axis.
PRODUCTS = {"conv2d": (4, 1), "matmul": (2, -1)}
# Longer chains save little more, and take long to compile.
_MOST_STEPS, _MOST_OPERANDS = 16, 12
# A scale or a shift beyond this could overflow a weight, or be there for the sake of its rounding.
_LARGEST_FOLDED = 2.0**16


def live(values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """What each run is given, and what the outputs and the effects depend on, in their order."""
    needed = {*outputs, *(x for x in values if x.kernel in GIVEN or x.has_effect)}
    for value in reversed(values):
        if value in needed:
            needed.update(value.operands)
    return [value for value in values if value in needed]


def count_uses(values: Sequence[Value], outputs: Sequence[Value]) -> Counter[Value]:
    """How often each value is an operand or an output."""
    return Counter([*outputs, *(x for value in values for x in value.operands)])


def find_readers(values: Sequence[Value]) -> dict[Value, list[Value]]:
    """The values that take each as an operand. It is an empty list for any other."""
    readers = defaultdict(list)
    for value in values:
        for x in value.operands:
            readers[x].append(value)
    return readers


def applies(x: Value, formula: Formula) -> bool:
    """Whether `x` is this formula of arrays that all have its shape."""
    if x.kernel != "fused" or x.args[1] != formula:
        return False
    return all(isinstance(each, Value) and each.shape == x.shape for each in x.args[0])


def moderate_number(x: Any, backend: Backend) -> float | None:
    """The one value of a scalar or a constant, if it is of moderate size."""
    if isinstance(x, Value):
        if x.kernel != CONSTANT or math.prod(x.shape) != 1:
            return None
        x = backend.to_host(x.array).item()
    return float(x) if 1 / _LARGEST_FOLDED <= abs(x) <= _LARGEST_FOLDED else None


def _per_channel(x: Value, like: Value, axis: int) -> bool:
    shape = (1,) * (len(like.shape) - len(x.shape)) + x.shape
    return x.kernel == CONSTANT and math.prod(shape) == shape[axis] == like.shape[axis]


@cache
def _gelus() -> dict[tuple[Any, ...], str]:
    """Their names, by the formula and the numbers with which each is recorded."""
    place, names = RecordingPlace(), {}
    for name, function in GELUS.items():
        operands, formula = function(wrap(place.given((1,), FLOAT32), place))._data.args
        names[(formula, *operands[1:])] = name
    return names


class _Epilogues:
    """Moves a bias, a residual and an activation, in that order, into the product before them.

    Constant scales and shifts go into its weight and bias or, after the activation, into `affine`.
    """

    def __init__(self, values: Sequence[Value], outputs: Sequence[Value], backend: Backend) -> None:
        self.backend = backend
        self.uses = count_uses(values, outputs)
        self.result: list[Value] = []
        for value in values:
            if value.kernel == "fused":
                operands, formula = value.args
                if formula.is_single:
                    self._absorb(value, formula.steps[0].function, operands)
                elif backend.products_take_gelu and (
                    name := _gelus().get((formula, *operands[1:]))
                ):
                    self._absorb(value, name, operands[:1])
            self.result.append(value)

    def _product_behind(self, x: Any, reader: Value) -> Value | None:
        """The product that `x` is, or whose rows it regroups, if only `reader` uses it."""
        if not isinstance(x, Value) or x.shape != reader.shape or self.uses[x] > 1:
            return None
        if x.kernel == "reshape":
            inner: Value = x.args[0]
            if inner.kernel == "matmul" and inner.shape[-1:] == x.shape[-1:]:
                return inner if self.uses[inner] == 1 else None
        return x if x.kernel in PRODUCTS else None

    def _reshaped(self, x: Value, like: Value) -> Value:
        if x.shape == like.shape:
            return x
        if x.kernel == CONSTANT:
            return constant(self.backend.freeze(self.backend.reshape(x.array, like.shape)))
        self.result.append(Value(like.shape, x.dtype, "reshape", (x, like.shape)))
        return self.result[-1]

    def _extended(
        self, product: Value, reader: Value, function: str, others: list[Any]
    ) -> Epilogue | None:
        count, axis = PRODUCTS[product.kernel]
        so_far: Epilogue = product.args[count] if len(product.args) > count else NO_EPILOGUE
        if so_far.activation is not None or so_far.affine is not None:
            return None
        is_activation = function in ACTIVATIONS or function in GELUS
        if is_activation and not any(isinstance(x, Value) for x in others):
            return so_far._replace(activation=function, parameters=tuple(map(float, others)))
        if function != "add" or not isinstance(other := others[0], Value):
            return None
        if so_far.bias is None and _per_channel(other, reader, axis):
            flat = self.backend.reshape(other.array, (reader.shape[axis],))
            return so_far._replace(bias=constant(self.backend.freeze(self.backend.copy(flat))))
        if so_far.residual is None and other.shape == reader.shape:
            return so_far._replace(residual=self._reshaped(other, product))
        return None

    def _changed(self, x: Value, function: str, number: float) -> Value:
        """One new constant for all the shapes that a model is compiled for."""
        backend, formula = self.backend, Formula.single(function, 2)

        def build() -> Any:
            return backend.freeze(backend.fused([x.array, number], formula))

        return constant(backend.derived(x.array, (function, number), build))

    def _rescaled(self, product: Value, function: str, other: Any) -> tuple[Any, ...] | None:
        """The product's arguments, with a constant factor or term folded in."""
        if product.dtype != np.float32 or not self.backend.rescales:
            return None
        if (number := moderate_number(other, self.backend)) is None:
            return None
        count, axis = PRODUCTS[product.kernel]
        x, weight, *settings = product.args[:count]
        epilogue: Epilogue = product.args[count] if len(product.args) > count else NO_EPILOGUE
        bias, residual, activation, _, affine = epilogue
        if activation is not None or affine is not None:
            scale, shift = affine or (1.0, -0.0)
            affine = (
                (scale, shift + number) if function == "add" else (scale * number, shift * number)
            )
            if not 1 / _LARGEST_FOLDED <= abs(affine[0]) <= _LARGEST_FOLDED:
                return None
            return x, weight, *settings, epilogue._replace(affine=affine)
        if bias is not None and bias.kernel != CONSTANT:
            return None
        if function == "multiply":
            # A broadcast weight would be written out.
            if residual is not None or weight.kernel != CONSTANT or len(weight.shape) == 3:
                return None
            weight = self._changed(weight, function, number)
        if bias is not None:
            bias = self._changed(bias, function, number)
        elif function == "add":
            filled = self.backend.full((product.shape[axis],), number, product.dtype)
            bias = constant(self.backend.freeze(filled))
        return x, weight, *settings, epilogue._replace(bias=bias)

    def _absorb(self, value: Value, function: str, operands: list[Any]) -> None:
        """Make `value` the product itself, which then runs late enough to have its residual."""
        commutes = function in ("add", "multiply")
        for position in range(2 if commutes else 1):
            if (product := self._product_behind(operands[position], value)) is None:
                continue
            others = operands[:position] + operands[position + 1 :]
            args = self._rescaled(product, function, others[0]) if commutes else None
            if args is None:
                if (epilogue := self._extended(product, value, function, others)) is None:
                    continue
                args = (*product.args[: PRODUCTS[product.kernel][0]], epilogue)
            if product.shape == value.shape:
                value.kernel, value.args, value.operator = product.kernel, args, product.operator
            else:
                merged = Value(product.shape, product.dtype, product.kernel, args, product.operator)
                self.result.append(merged)
                self.uses[merged] = 1
                value.kernel, value.args = "reshape", (merged, value.shape)
            return


def _slice_first(values: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Apply a function to the slices that formulas read of its result, such as a cell's gates.

    It then joins those formulas, and skips what none of them reads.
    """
    readers, kept, result = find_readers(values), set(outputs), []
    sunk: set[Value] = set()
    for value in values:
        parts = readers[value]
        is_unary = value.kernel == "fused" and len(value.operands) == 1
        if is_unary and value not in kept and value.operands[0].kernel != CONSTANT:
            only_sliced = all(
                x.kernel == "slice" and [y.kernel for y in readers[x]] == ["fused"] for x in parts
            )
            if only_sliced and sum(x.nbytes for x in parts) <= value.nbytes:
                sunk.add(value)
        elif value.kernel == "slice" and value.args[0] in sunk:
            whole, index = value.args
            (source,), (operands, formula) = whole.operands, whole.args
            result.append(Value(value.shape, source.dtype, "slice", (source, index)))
            value.kernel, value.operator = "fused", whole.operator
            value.args = [result[-1] if x is source else x for x in operands], formula
        result.append(value)
    return live(result, outputs)


def _merged(chain: Sequence[Value]) -> tuple[list[Any], Formula]:
    """The operands and formula of elementwise values, given in order; the last is the result."""
    inside = set(chain)
    operands: list[Any] = []
    slots: dict[Any, int] = {}

    def key(x: Any) -> Any:
        return x if isinstance(x, Value) else repr(x)  # tells 0.0 from -0.0, and 1 from 1.0

    for value in chain:
        for x in value.args[0]:
            if key(x) not in slots and key(x) not in inside:
                slots[key(x)] = len(operands)
                operands.append(x)
    steps: list[Step] = []
    for value in chain:
        numbers = [slots[key(x)] for x in value.args[0]]
        for function, args in value.args[1].steps:
            numbers.append(len(operands) + len(steps))
            steps.append(Step(function, tuple(numbers[a] for a in args)))
        slots[value] = numbers[-1]
    return operands, Formula(len(operands), tuple(steps))


def _fuse_chains(values: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Inline each elementwise value into the one chain that reads it, unless that repeats work."""
    readers, kept = find_readers(values), set(outputs)
    roots: dict[Value, Value] = {}
    chains: dict[Value, list[Value]] = {}
    for value in reversed(values):
        if value.kernel != "fused":
            continue
        root, *others = {roots.get(reader) for reader in readers[value]} or {None}
        if root is not None and not others and value not in kept and value.shape == root.shape:
            _, formula = _merged([value, *chains[root]])
            if formula.arity <= _MOST_OPERANDS and len(formula.steps) <= _MOST_STEPS:
                roots[value] = root
                chains[root].insert(0, value)
                continue
        roots[value], chains[value] = value, [value]
    for root, chain in chains.items():
        root.args = _merged(chain)


def fuse(values: Sequence[Value], outputs: Sequence[Value], backend: Backend) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    values = live(_Epilogues(live(values, outputs), outputs, backend).result, outputs)
    values = _slice_first(values, outputs)
    _fuse_chains(values, outputs)
    return live(values, outputs)
