"""Collects our operators as the adapters ask for them, and checks their attributes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, numpy_dtype, var_type
from gpugraph.errors import Error
from gpugraph.graph.program import Op
from gpugraph.graph.shapes import Inference, Shaped, static
from gpugraph.ops.declare import OPERATORS, Operator

INT32_MAX = 2**31 - 1
#: More axes than any tensor has.
HIGHEST_RANK = 32


class Unsupported(Exception):
    """Carries the reason, worded to stand in brackets after the operator's type."""


def lacking(attribute: str) -> Unsupported:
    return Unsupported(f"the file does not state its {attribute}")


def miscounted(slot: str, count: int) -> Unsupported:
    """For an input that must be one tensor."""
    if count:
        return Unsupported(f"the file gives it {count} tensors as {slot}, where it takes one")
    return Unsupported(f"it is supported only with a tensor as {slot}, and the file gives it none")


@dataclass(eq=False)
class ImportedVar:
    """A variable that is written once. -1 in `shape` is an unknown length."""

    shape: Shape
    dtype: VarType
    name: str | None = None
    #: Whether it has no axes in the file. Paddle 1.8 has no such tensors, so ours has shape [1].
    scalar: bool = False
    #: Its elements, if it is a short vector of constants.
    numbers: list[Any] | None = None
    #: Whether it is a tensor array. The fields above then describe its items.
    array: bool = False
    #: Whether the file gives it the wrong number of axes, and so perhaps what is made of it.
    misstated: bool = False
    #: The squeezes of free axes, which may leave it more axes than `shape` has.
    squeezes: tuple[Step, ...] = ()
    #: If it is complex, its imaginary part. It is then itself the real one.
    imaginary: ImportedVar | None = None

    def fix_rank(self) -> None:
        """Make those squeezes remove their axes or fail."""
        for step in self.squeezes:
            step.lenient = None

    @property
    def rank(self) -> int:
        """Whoever asks relies on it."""
        self.fix_rank()
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in (VarType.FP16, VarType.FP32, VarType.FP64)


@dataclass(frozen=True)
class Computed:
    """An attribute that the program works out as it runs: the elements of these variables."""

    values: list[ImportedVar]

    @property
    def count(self) -> int:
        """The number of elements; negative if the file does not tell."""
        first, *others = self.values
        first.fix_rank()
        return len(self.values) if others else math.prod(first.shape)


@dataclass(eq=False)
class Step:
    type: str
    inputs: dict[str, list[ImportedVar]]
    outputs: dict[str, list[ImportedVar]]
    attrs: dict[str, Any]
    #: What takes the place of a squeeze's result, for as long as nothing relies on its rank.
    lenient: ImportedVar | None = None


def typed(name: str, value: Any, annotation: str) -> Any:
    """An attribute as the type that is declared for it, such as `Sequence[int]`."""
    if isinstance(value, Computed):
        raise Unsupported(
            f"its {name} is computed while the program runs, and only a constant is supported"
        )
    if annotation.startswith("Sequence["):
        items = value if isinstance(value, list | tuple) else [value]
        return [typed(name, item, annotation[len("Sequence[") : -1]) for item in items]
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if annotation == "str":
        if isinstance(value, str):
            return value
    elif isinstance(value, int | float):
        if annotation == "float" and (isinstance(value, float) or -(2**63) <= value < 2**63):
            return int(value) if isinstance(value, bool) else value
        if annotation == "bool" and value in (0, 1):
            return bool(value)
        if annotation == "int" and abs(value) < 2**63 and value == int(value):
            return int(value)
    raise Unsupported(f"{name} is {reprlib.repr(value)}, expected {annotation}")


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._inference = Inference()
        self._inferred: dict[str, list[ImportedVar] | None] = {}

    def _overriding(
        self, declared: Operator, name: str, given: Computed
    ) -> dict[str, list[ImportedVar]]:
        """The input slot that stands for attribute `name`, holding what is `given`."""
        slots = [slot for slot in declared.inputs if declared.overrides.get(slot.name) == name]
        if not slots:
            raise Unsupported(
                f"its {name} is computed while the program runs, and only a constant is supported"
            )
        values = given.values
        if "slice" in declared.type:
            values = [self.clamped(value) for value in values]
        if "int" in declared.attributes[name]:  # Paddle 1.8 reads sizes as int32
            values = [self.cast(value, VarType.INT32) for value in values]
        slot = next((s for s in slots if s.many == (len(values) > 1)), slots[0])
        if slot.many and len(values) == 1 and 1 < given.count <= 1024:  # one number to a tensor
            values = [self.part(values[0], 0, i, i + 1) for i in range(given.count)]
        return {slot.name: values if slot.many or len(values) == 1 else [self.joined(values)]}

    def clamped(self, bound: ImportedVar) -> ImportedVar:
        """A slice that runs to the end may say so with the largest int64."""
        if bound.dtype != VarType.INT64:
            return bound
        out = self.op("elementwise_min", bound, self.number(INT32_MAX, bound.dtype))
        return self.op("elementwise_max", out, self.number(-INT32_MAX, bound.dtype))

    def _infer(self, op: Op, operands: Sequence[ImportedVar]) -> list[ImportedVar] | None:
        """The results of `op`, or None if it refuses operands like these."""
        key = repr((op.type, op.inputs, op.outputs, op.attrs))
        key += repr([(x.shape, x.dtype.value, x.numbers) for x in operands])
        if key not in self._inferred:
            self._inferred[key] = None
            # The attributes come from a file, and may be anything.
            refusals = Error, TypeError, ValueError, LookupError, ArithmeticError
            with suppress(*refusals), np.errstate(all="ignore"):
                for name, x in zip(op.input_arg_names, operands, strict=True):
                    dtype = numpy_dtype(x.dtype)
                    items = None if x.numbers is None else np.array(x.numbers, dtype)
                    self._inference.give(
                        name, x.shape if items is None else items.shape, dtype, items
                    )
                self._inference.run(op)
                # Lengths are no constants: a file may state those of one example.
                constant = all(x.numbers is not None for x in operands)
                found = map(self._inference.values.pop, op.output_arg_names)
                self._inferred[key] = [_described(x._data, constant) for x in found]
        return self._inferred[key]

    def _results(self, step: Step, counts: dict[str, int]) -> list[ImportedVar]:
        """New variables for so many results in each output slot."""
        operands = [x for values in step.inputs.values() for x in values]
        inputs = {slot: [f"{slot} {i}" for i in range(len(x))] for slot, x in step.inputs.items()}
        outputs = {slot: [f"{slot}.{i}" for i in range(n)] for slot, n in counts.items()}
        op = Op(step.type, inputs, outputs, step.attrs)
        found = self._infer(op, operands)
        if found is None:  # a stated length may be wrong
            free = [x if x.numbers else replace(x, shape=(-1,) * len(x.shape)) for x in operands]
            found = self._infer(op, free)
        if found is None:  # it may yet run, on other ranks than the file states
            rank = max((x.rank for x in operands), default=1)
            dtype = operands[0].dtype if operands else VarType.FP32
            dtype = dtype if (n := step.attrs.get("dtype", -1)) == -1 else element_type(n)
            found = [ImportedVar((-1,) * rank, dtype)] * sum(counts.values())
        if any(s.lenient for x in operands for s in x.squeezes):
            longer = [
                replace(x, shape=(-1,) * (len(x.shape) + 1)) if x.squeezes else x for x in operands
            ]
            if self._infer(op, longer) is None:  # it takes only these ranks anyway
                for x in operands:
                    x.fix_rank()
        squeezes = tuple({s: None for x in operands for s in x.squeezes if s.lenient})
        return [ImportedVar(x.shape, x.dtype, numbers=x.numbers, squeezes=squeezes) for x in found]

    def emit(
        self, type: str, inputs: dict[str, list[ImportedVar]], attrs: dict[str, Any], count: int = 1
    ) -> dict[str, list[ImportedVar]]:
        """Add an operator. An output slot that holds a list gets `count` variables."""
        declared = OPERATORS[type]
        checked: dict[str, Any] = {}
        inputs = {slot: values for slot, values in inputs.items() if values}
        for name, value in attrs.items():
            annotation = declared.attributes[name]
            if isinstance(value, Computed):
                inputs |= self._overriding(declared, name, value)
                if annotation.startswith("Sequence"):
                    checked[name] = [-1] * min(value.count, HIGHEST_RANK)
                elif name not in declared.defaults:
                    checked[name] = 0.0
            else:
                checked[name] = typed(name, value, annotation)
        if missing := declared.attributes.keys() - declared.defaults.keys() - checked.keys():
            raise lacking(min(missing))
        for slot in declared.inputs:
            given = len(inputs.get(slot.name, ()))
            if (given == 0 and not slot.optional) or (given > 1 and not slot.many):
                raise miscounted(slot.name, given)
        counts = {s.name: count if s.many else 1 for s in declared.outputs if not s.optional}
        self.steps.append(step := Step(type, inputs, {}, checked))
        results = iter(self._results(step, counts))
        step.outputs = {slot: [next(results) for _ in range(n)] for slot, n in counts.items()}
        return step.outputs

    def results(
        self, type: str, /, *inputs: ImportedVar | list[ImportedVar], **attrs: Any
    ) -> list[ImportedVar]:
        """The outputs of an operator whose inputs are given in the order of its slots."""
        slots = zip(OPERATORS[type].inputs, inputs, strict=False)
        given = {slot.name: x if isinstance(x, list) else [x] for slot, x in slots}
        return [x for values in self.emit(type, given, attrs).values() for x in values]

    def op(
        self, type: str, /, *inputs: ImportedVar | list[ImportedVar], **attrs: Any
    ) -> ImportedVar:
        return self.results(type, *inputs, **attrs)[0]

    # What adapters often need

    def cast(self, x: ImportedVar, dtype: int) -> ImportedVar:
        if x.dtype == dtype:
            return x
        return self.op("cast", x, in_dtype=int(x.dtype), out_dtype=int(dtype))

    def number(self, value: float, dtype: int = VarType.INT32) -> ImportedVar:
        return self.op("fill_constant", shape=[1], dtype=int(dtype), value=value)

    def joined(self, values: list[ImportedVar]) -> ImportedVar:
        return self.op("concat", values, axis=0)

    def part(self, x: ImportedVar, axis: int, start: int, end: int = INT32_MAX) -> ImportedVar:
        return self.op("slice", x, axes=[axis], starts=[start], ends=[end])

    def length(self, x: ImportedVar, axis: int) -> ImportedVar:
        """The length of an axis when the program runs; a file may state that of one example."""
        return self.part(self.op("shape", x), 0, axis, axis + 1)

    def sizes(self, items: Sequence[int | ImportedVar]) -> Computed:
        return Computed([x if isinstance(x, ImportedVar) else self.number(x) for x in items])

    def vector(self, sizes: Sequence[int] | Computed) -> ImportedVar:
        """An attribute of integers as one int32 variable."""
        if isinstance(sizes, Computed):
            return self.joined([self.cast(x, VarType.INT32) for x in sizes.values])
        return self.op("assign_value", shape=[len(sizes)], dtype=2, int32_values=sizes)

    def counting(self, end: ImportedVar) -> ImportedVar:
        """0, 1, and so on up to `end`."""
        return self.op("range", self.number(0, end.dtype), end, self.number(1, end.dtype))

    def swapped(self, x: ImportedVar, first: int, second: int) -> ImportedVar:
        if first == second:
            return x
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.op("transpose2", x, axis=order)

    def taken(self, x: ImportedVar, index: ImportedVar, axis: int) -> ImportedVar:
        rows = self.op("gather", self.swapped(x, 0, axis), index, overwrite=False)
        return self.swapped(rows, 0, axis)

    def raised(self, x: ImportedVar, rank: int) -> ImportedVar:
        """`x` with axes of length 1 put in front, up to `rank`."""
        return self.op("unsqueeze2", x, axes=list(range(rank - x.rank))) if rank > x.rank else x


def _described(x: Shaped, constant: bool) -> ImportedVar:
    if len(x.shape) > HIGHEST_RANK:
        raise Unsupported(f"its result has {len(x.shape)} axes")
    numbers = x.items.tolist() if constant and x.items is not None and x.items.ndim == 1 else None
    return ImportedVar(
        tuple(max(n, -1) for n in static(x.shape)), var_type(x.dtype), numbers=numbers
    )


def element_type(number: int) -> VarType:
    try:
        return var_type(number)
    except TypeError:
        raise Unsupported(f"Paddle's element type number {number} is not supported") from None
