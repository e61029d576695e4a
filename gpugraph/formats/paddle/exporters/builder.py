"""Collects the operators of a program being written, with a description of each variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, numpy_dtype
from gpugraph.graph.program import Op, Program, Var
from gpugraph.graph.shapes import Inference, static
from gpugraph.ops.declare import OPERATORS


class Inexpressible(Exception):
    """The target cannot compute what an operator does here. The message says why."""


class Builder:
    def __init__(self, program: Program, modern: bool) -> None:
        #: Whether the target is Paddle 2 and 3, and not 1.8.
        self.modern = modern
        self.ops: list[Op] = []
        self.vars = dict(program.global_block().vars)
        #: The variables that are fetched, or that some operator reads.
        self.read = set(program.fetch_names).union(*(op.input_arg_names for op in program.ops))
        #: The empty tensors that a loop starts from, as a decoder's cache does.
        self.seeds: set[str] = set()
        self._inference = Inference()
        self._inference.start(program, {n: self.vars[n].shape for n in program.feed_names})
        for name, weight in program._weights.items():
            self.vars[name] = Var(name, weight._shape, weight.dtype, True)
        for op in program.ops:
            self._infer(op)

    def _infer(self, op: Op) -> None:
        inference = self._inference
        for var in map(self.vars.__getitem__, op.input_arg_names):
            if var.name not in inference.values:  # as in a block, whose variables change
                inference.give(var.name, (-1,) * len(var.shape), numpy_dtype(var.dtype))
        if inference.attempt(op, self.vars) is None:
            return
        for name in op.output_arg_names:
            x = inference.values[name]
            if not self.vars[name].persistable:
                self.vars[name] = replace(self.vars[name], shape=static(x._shape), dtype=x.dtype)

    def shape(self, name: str) -> Shape:
        return self.vars[name].shape

    def same_shape(self, first: str, second: str) -> bool:
        """Whether two variables have one shape, whatever their free lengths turn out to be."""
        known = self._inference.values.keys() >= {first, second}
        return known and self._inference.same(first, second)

    def rank(self, name: str) -> int:
        return len(self.vars[name].shape)

    def dtype(self, name: str) -> VarType:
        return self.vars[name].dtype

    def fresh(self, stem: str, shape: Shape, dtype: VarType) -> str:
        count = len(self.vars)
        while f"{stem}.{count}" in self.vars:
            count += 1
        name = f"{stem}.{count}"
        self.vars[name] = Var(name, shape, dtype)
        return name

    def like(self, name: str, dtype: VarType | None = None) -> str:
        return self.fresh("tmp", self.shape(name), self.dtype(name) if dtype is None else dtype)

    def add(self, op: Op) -> None:
        """Append one of our operators, whose outputs are declared."""
        self.ops.append(replace(op, attrs=op.all_attrs()))
        if not self._inference.values.keys() >= {*op.output_arg_names}:
            self._infer(op)

    def emit(self, type: str, *inputs: str | Sequence[str], out: str = "", **attrs: Any) -> str:
        """Append one of our operators with a single result, and return that variable."""
        declared = OPERATORS[type]
        slots = {
            slot.name: [names] if isinstance(names, str) else list(names)
            for slot, names in zip(declared.inputs, inputs, strict=False)
        }
        if not out:
            # This stands where inference refuses the inputs' type, which a later pass widens.
            sources = [name for names in slots.values() for name in names]
            rank = max(map(self.rank, sources), default=1)
            out = self.fresh(
                "tmp", (-1,) * rank, self.dtype(sources[0]) if sources else VarType.FP32
            )
        self.add(Op(type, slots, {declared.outputs[0].name: [out]}, attrs))
        return out

    def cast(self, x: str, dtype: VarType, out: str = "") -> str:
        return self.emit("cast", x, out=out, in_dtype=int(self.dtype(x)), out_dtype=int(dtype))

    def scale(self, x: str, scale: float = 1.0, bias: float = 0.0, out: str = "") -> str:
        return self.emit("scale", x, out=out, scale=scale, bias=bias)

    def number(self, value: float, dtype: VarType = VarType.INT32) -> str:
        return self.emit("fill_constant", shape=[1], dtype=int(dtype), value=value)

    def part(self, x: str, axis: int, start: int, end: int) -> str:
        return self.emit("slice", x, axes=[axis], starts=[start], ends=[end])

    def compare(self, type: str, x: str, value: float) -> str:
        """1 where the comparison holds and 0 elsewhere, in the type of `x`."""
        return self.cast(self.emit(type, x, self.number(value, self.dtype(x))), self.dtype(x))
