"""Collects the operators of a program being written, with a description of each variable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from gpugraph.backends.layout import Shape
from gpugraph.core.dtypes import VarType, var_type
from gpugraph.formats.paddle.exporters.probes import probes
from gpugraph.graph.program import Op, Program, Var
from gpugraph.ops.declare import OPERATORS


class Inexpressible(Exception):
    """The target cannot compute what an operator does here. The message says why."""


class Builder:
    def __init__(self, program: Program, feeds: Mapping[str, Shape], modern: bool) -> None:
        #: Whether the target is Paddle 2 and 3, and not 1.8.
        self.modern = modern
        self.ops: list[Op] = []
        self.vars = dict(program.global_block().vars)
        #: The variables that are fetched, or that some operator reads.
        self.read = set(program.fetch_names).union(*(op.input_arg_names for op in program.ops))
        self.arrays: dict[str, NDArray[Any]] = {}
        self._probes = probes(program, feeds)
        for name, weight in program._weights.items():
            self.arrays[name] = weight._host()
            self.vars[name] = Var(name, weight._shape, weight.dtype, True)
        for name, shape in feeds.items():
            self.vars[name] = replace(self.vars[name], shape=shape)
        for op in program.ops:
            self._describe(op)

    def _describe(self, op: Op) -> None:
        for name in op.output_arg_names:
            seen = [probe.values[name] for probe in self._probes if name in probe.values]
            if len(seen) == 2 and name not in self.arrays:
                pairs = zip(seen[0]._shape, seen[1]._shape, strict=False)
                shape = tuple(a if a == b else -1 for a, b in pairs)
                self.vars[name] = Var(name, shape, seen[0].dtype)

    def shape(self, name: str) -> Shape:
        return self.vars[name].shape

    def is_probed(self, name: str) -> bool:
        """Whether its shape was seen. Otherwise two free lengths need not be the same one."""
        return any(name in probe.values for probe in self._probes)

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
        if self._probes and not all(n in self._probes[0].values for n in op.output_arg_names):
            for probe in self._probes:
                probe.run(op)
            self._describe(op)

    def emit(self, type: str, *inputs: str | Sequence[str], out: str = "", **attrs: Any) -> str:
        """Append one of our operators with a single result, and return that variable."""
        declared = OPERATORS[type]
        slots = {
            slot.name: [names] if isinstance(names, str) else list(names)
            for slot, names in zip(declared.inputs, inputs, strict=False)
        }
        if not out:
            # A guess, which stands only where the probes did not come this far.
            sources = [name for names in slots.values() for name in names]
            number = attrs.get("out_dtype", attrs.get("dtype"))
            dtype = self.dtype(sources[0]) if number is None else var_type(number)
            out = self.fresh("tmp", (-1,) * max(map(self.rank, sources), default=1), dtype)
        self.add(Op(type, slots, {declared.outputs[0].name: [out]}, attrs))
        return out

    def cast(self, x: str, dtype: VarType, out: str = "") -> str:
        return self.emit("cast", x, out=out, in_dtype=int(self.dtype(x)), out_dtype=int(dtype))

    def scale(self, x: str, scale: float = 1.0, bias: float = 0.0, out: str = "") -> str:
        return self.emit("scale", x, out=out, scale=scale, bias=bias)

    def compare(self, type: str, x: str, value: float) -> str:
        """1 where the comparison holds and 0 elsewhere, in the type of `x`."""
        number = self.emit("fill_constant", shape=[1], dtype=int(self.dtype(x)), value=value)
        return self.cast(self.emit(type, x, number, out=self.like(x, VarType.BOOL)), self.dtype(x))
