"""Spells a `recurrent` operator out as a loop over tensor arrays, in Paddle's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.description import ArrayVar
from gpugraph.graph.program import Op, Var

#: For each slot, the attribute that names the block's variable for each of its members.
INNER = {
    "inputs": "step_inputs",
    "static_inputs": "step_static_inputs",
    "initial_states": "ex_states",
    "outputs": "step_outputs",
    "last_states": "last",
}


def pairs(op: Op, slot: str) -> list[tuple[str, str]]:
    """Each variable in the slot, with the block's."""
    return list(zip(op.input(slot) + op.output(slot), op.attrs.get(INNER[slot], ()), strict=True))


class SpelledOut:
    """`before`; then `first`, the block and `last` while `condition` holds; then `after`."""

    def __init__(self, op: Op, find: Callable[[str], Var], stem: str) -> None:
        """The new `variables` have names that start with `stem`, and lie outside the block."""
        self._find, self._stem, self._table = find, stem, op.input("RankTable")
        self.variables: dict[str, Var] = {}
        self.before: list[Op] = []
        self.first: list[Op] = []
        self.last: list[Op] = []
        self.after: list[Op] = []
        self._time = time = self._new(Var("", (1,), VarType.INT64))
        self.condition = self._new(Var("", (1,), VarType.BOOL))
        self._add(self.before, "fill_constant", {}, time, shape=[1], dtype=int(VarType.INT64))
        test = {"X": [time], "Y": [self._count(op.input("inputs")[0])]}
        self._add(self.before, "less_than", test, self.condition)
        for outer, inner in pairs(op, "inputs"):
            self._step_input(outer, inner)
        for outer, inner in pairs(op, "static_inputs"):
            self._running(outer, inner)
        for (outer, inner), new in zip(
            pairs(op, "initial_states"), op.attrs["states"], strict=True
        ):
            carried = self._new(find(inner))
            self._add(self.before, "assign", {"X": [outer]}, carried)
            self._running(carried, inner)
            self._add(self.last, "assign", {"X": [new]}, carried)
        for outer, inner in pairs(op, "outputs"):
            self._step_output(outer, inner)
        for outer, inner in pairs(op, "last_states"):
            self._add(self.last, "assign", {"X": [inner]}, outer)
        self._add(self.last, "increment", {"X": [time]}, time, step=1.0)
        self._add(self.last, "less_than", test, self.condition)

    def _new(self, like: Var, kind: type[Var] = Var) -> str:
        name = f"{self._stem}.loop_{len(self.variables)}"
        self.variables[name] = kind(name, like.shape, like.dtype)
        return name

    def _add(
        self, ops: list[Op], type: str, inputs: dict[str, list[str]], out: str, **attrs: Any
    ) -> str:
        ops.append(Op(type, inputs, {"Out": [out]}, attrs))
        return out

    def _count(self, x: str) -> str:
        count = self._new(Var("", (1,), VarType.INT64))
        if self._table:
            return self._add(self.before, "max_sequence_len", {"RankTable": self._table}, count)
        shape, first = (self._new(Var("", (n,), VarType.INT32)) for n in (-1, 1))
        self._add(self.before, "shape", {"Input": [x]}, shape)
        self._add(self.before, "slice", {"Input": [shape]}, first, axes=[0], starts=[0], ends=[1])
        types = {"in_dtype": int(VarType.INT32), "out_dtype": int(VarType.INT64)}
        return self._add(self.before, "cast", {"X": [first]}, count, **types)

    def _step_input(self, outer: str, inner: str) -> None:
        var = self._find(outer)
        if self._table:
            steps, ranked = self._new(var, ArrayVar), {"X": [outer], "RankTable": self._table}
            self._add(self.before, "lod_tensor_to_array", ranked, steps)
            self._add(self.first, "read_from_array", {"X": [steps], "I": [self._time]}, inner)
            return
        # In a file, the block's variable hides the whole input by having its name.
        whole = self._add(self.before, "assign", {"X": [outer]}, self._new(var))
        row = self._new(replace(var, shape=(1, *var.shape[1:]))) if len(var.shape) > 1 else inner
        self._add(self.first, "gather", {"X": [whole], "Index": [self._time]}, row)
        if row != inner:
            self._add(self.first, "squeeze2", {"X": [row]}, inner, axes=[0])

    def _running(self, outer: str, inner: str) -> None:
        """What belongs to the sequences that have not ended."""
        if self._table:
            inputs = {"X": [outer], "RankTable": self._table, "I": [self._time]}
            self._add(self.first, "shrink_rnn_memory", inputs, inner)
        else:
            self._add(self.first, "assign", {"X": [outer]}, inner)

    def _step_output(self, outer: str, inner: str) -> None:
        steps = self._new(self._find(inner), ArrayVar)
        self._add(self.last, "write_to_array", {"X": [inner], "I": [self._time]}, steps)
        if self._table:
            inputs = {"X": [steps], "RankTable": self._table}
            self._add(self.after, "array_to_lod_tensor", inputs, outer)
        else:
            made = {"Out": [outer], "OutIndex": [self._new(Var("", (-1,), VarType.INT32))]}
            attrs = {"axis": 0, "use_stack": True}
            self.after.append(Op("tensor_array_to_tensor", {"X": [steps]}, made, attrs))
