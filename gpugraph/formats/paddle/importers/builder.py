"""Collects our operators as the adapters ask for them, and checks their attributes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, var_type
from gpugraph.formats.paddle.importers import ranks
from gpugraph.ops.declare import OPERATORS, Operator

INT32_MAX = 2**31 - 1


class Unsupported(Exception):
    """Carries the reason, worded to stand in brackets after the operator's type."""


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

    @property
    def rank(self) -> int:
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
        return len(self.values) if len(self.values) > 1 else math.prod(self.values[0].shape)


@dataclass(frozen=True)
class Step:
    type: str
    inputs: dict[str, list[ImportedVar]]
    outputs: dict[str, list[ImportedVar]]
    attrs: dict[str, Any]


def typed(name: str, value: Any, annotation: str) -> Any:
    """An attribute as the type that is declared for it, such as `Sequence[int]`."""
    if isinstance(value, Computed):
        raise Unsupported(f"{name} is computed while the program runs")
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

    def _overriding(
        self, declared: Operator, name: str, given: Computed
    ) -> dict[str, list[ImportedVar]]:
        """The input slot that stands for attribute `name`, holding what is `given`."""
        slots = [slot for slot in declared.inputs if declared.overrides.get(slot.name) == name]
        if not slots:
            raise Unsupported(f"{name} is computed while the program runs")
        values = given.values
        if "slice" in declared.type:
            values = [self.clamped(value) for value in values]
        if "int" in declared.attributes[name]:  # Paddle 1.8 reads sizes as int32
            values = [self.cast(value, VarType.INT32) for value in values]
        slot = next((s for s in slots if s.many == (len(values) > 1)), slots[0])
        return {slot.name: values if slot.many or len(values) == 1 else [self.joined(values)]}

    def clamped(self, bound: ImportedVar) -> ImportedVar:
        """A slice that runs to the end may say so with the largest int64."""
        if bound.dtype != VarType.INT64:
            return bound
        out = self.op("elementwise_min", bound, self.number(INT32_MAX, bound.dtype))
        out = self.op("elementwise_max", out, self.number(-INT32_MAX, bound.dtype))
        out.shape = bound.shape
        return out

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
                    checked[name] = [-1] * min(value.count, ranks.HIGHEST)
                elif name not in declared.defaults:
                    checked[name] = 0.0
            else:
                checked[name] = typed(name, value, annotation)
        if missing := declared.attributes.keys() - declared.defaults.keys() - checked.keys():
            raise Unsupported(f"attribute {min(missing)} is missing")
        for slot in declared.inputs:
            given = len(inputs.get(slot.name, ()))
            if (given == 0 and not slot.optional) or (given > 1 and not slot.many):
                raise Unsupported(f"input {slot.name} has {given} variables")
        operands = [x for slot in declared.inputs for x in inputs.get(slot.name, ())]
        settings = declared.defaults | checked
        shape = (-1,) * ranks.rank(type, [x.rank for x in operands], settings)
        if settings.get("reduce_all"):
            shape = (1,) * len(shape)
        outputs = {}
        for slot in declared.outputs:
            if not slot.optional:
                dtype = ranks.dtype(type, slot.name, [x.dtype for x in operands], settings)
                outputs[slot.name] = [
                    ImportedVar(shape, dtype) for _ in range(count if slot.many else 1)
                ]
        self.steps.append(step := Step(type, inputs, outputs, checked))
        _note_constants(step, operands, settings)
        return outputs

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
        out = self.op("cast", x, in_dtype=int(x.dtype), out_dtype=int(dtype))
        out.shape = x.shape
        return out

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
        values = [x if isinstance(x, ImportedVar) else self.number(x) for x in items]
        for value in values:
            value.shape = (1,)
        return Computed(values)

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


def _note_constants(step: Step, operands: list[ImportedVar], attrs: dict[str, Any]) -> None:
    """Follow short constant vectors, so that they can become attributes again."""
    if not (outs := next(iter(step.outputs.values()))):
        return
    out, known = outs[0], [x.numbers for x in operands if x.numbers is not None]
    if len(known) < len(operands) or out.rank != 1:
        return
    if step.type == "fill_constant" and attrs["shape"] == [1]:
        numbers = [attrs["value"]]
    elif step.type == "assign_value":
        numbers = [*attrs["fp32_values"], *attrs["int32_values"], *attrs["int64_values"]]
    elif step.type in ("concat", "assign", "cast"):
        numbers = [number for part in known for number in part]
    else:
        return
    if out.dtype in (VarType.INT32, VarType.INT64) and all(map(math.isfinite, numbers)):
        numbers = [int(number) for number in numbers]
    elif not out.is_float:
        return
    out.numbers, out.shape = numbers, (len(numbers),)


def element_type(number: int) -> VarType:
    try:
        return var_type(number)
    except TypeError:
        raise Unsupported(f"element type {number}") from None
