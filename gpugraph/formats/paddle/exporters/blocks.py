"""Writes inner programs as Paddle's blocks, which assign to the variables around them.

The blocks are first spread into one list, between marks, so that every pass treats their operators
like the others. `gathered` then nests them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.description import ArrayVar, Body
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.program_desc import StatedVar
from gpugraph.graph.control import CONTROL_OPERATORS, RANKING_OPERATORS, inner_programs
from gpugraph.graph.program import Op, Program

_START, _NEW = "start of a block", "new variables"


class Final(Op):
    """An operator that is in the target's terms already."""


class _Spreader:
    def __init__(self, b: Builder) -> None:
        self.b = b

    def _add(self, type: str, out: str, **inputs: str | list[str]) -> None:
        slots = {slot: [x] if isinstance(x, str) else x for slot, x in inputs.items()}
        self.b.ops.append(Final(type, slots, {"Out": [out]}))

    def _is_array(self, name: str) -> bool:
        return isinstance(self.b.vars[name], ArrayVar)

    def _mark_array(self, name: str) -> None:
        self.b.vars[name] = ArrayVar(name, self.b.shape(name), self.b.dtype(name))

    def _move(self, source: str, target: str) -> None:
        if self._is_array(source):
            self._mark_array(target)
        if source == target:
            return
        if self._is_array(source) and not self.b.modern:
            # Paddle 1.8's `assign` fails on an array that is still empty.
            first = self.b.number(0)
            self._add("select_input", target, X=source, Mask=first)
        else:
            self._add("assign", target, X=source)

    def _copy(self, name: str) -> str:
        self._move(name, twin := self.b.like(name))
        return twin

    def _as(self, name: str, dtype: VarType) -> str:
        return name if self.b.dtype(name) == dtype else self.b.cast(name, dtype)

    def spread(self, program: Program, names: dict[str, str], owned: set[str]) -> None:
        """Append the operators, with variables as in `names`, which gains those that they make.

        Arrays that are `owned` may be changed in place at their last use.
        """
        last = {name: op for op in program.ops for name in op.input_arg_names}
        for op in program.ops:
            for name in op.output_arg_names:
                if name not in names:
                    var = program.global_block().vars[name]
                    names[name] = self.b.fresh("inner", var.shape, var.dtype)
            inputs, outputs = (
                {slot: [names[name] for name in listed] for slot, listed in slots.items()}
                for slots in (op.inputs, op.outputs)
            )
            renamed = replace(op, inputs=inputs, outputs=outputs)
            self.b.read.update(renamed.input_arg_names)
            if op.type not in CONTROL_OPERATORS:
                self.b.ops.append(renamed)
                continue
            spent = {
                names[name]
                for name in op.input_arg_names
                if last[name] is op and op.input_arg_names.count(name) == 1
                if name in owned and name not in program.fetch_names
                if self._is_array(names[name])
            }
            reused = self._control(renamed, spent)
            names.update((name, reused.get(names[name], names[name])) for name in op.output("Out"))
            owned.update(op.output_arg_names)

    def _inline(self, program: Program, feeds: Sequence[str], owned: int = 0) -> list[str]:
        names = dict(zip(program.feed_names, feeds, strict=True))
        self.spread(program, names, set(program.feed_names[:owned]))
        results = [names[name] for name in program.fetch_names]
        self.b.read.update(results)
        return results

    def _control(self, op: Op, spent: set[str]) -> dict[str, str]:
        """Returns, for outputs that stay in the variable of an input, that variable."""
        if op.type == "loop":
            return self._loop(op, spent)
        if op.type == "if":
            self._branch(op)
            return {}
        if op.type in RANKING_OPERATORS:
            self._ranking(op)
            return {}
        (out,), array = op.output("Out"), op.input("Array")
        index = [self._as(name, VarType.INT64) for name in op.input("I")]
        if op.type == "select_input":
            self._select(op.input("X"), self._as(op.input("Mask")[0], VarType.INT32), out)
        elif op.type == "create_array":
            self._mark_array(out)
            self._add(_NEW, out)
        elif op.type == "array_write":
            target = array[0] if array[0] in spent else out
            self._move(array[0], target)
            (x,) = op.input("X")
            self.b.vars[target] = ArrayVar(target, self.b.shape(x), self.b.dtype(x))
            self._add("write_to_array", target, X=x, I=index)
            return {out: target}
        elif op.type == "array_read":
            self._add("read_from_array", out, X=array, I=index)
        elif op.type == "array_length":
            self._add("lod_array_length", out, X=array)
        elif op.type == "array_to_tensor":
            self.b.ops.append(Final("tensor_array_to_tensor", {"X": array}, op.outputs, op.attrs))
        else:
            what = (
                "adds tensor arrays" if op.type == "array_sum" else "takes a part of a tensor array"
            )
            raise Inexpressible(f"it {what}, which cannot be saved")
        return {}

    def _ranking(self, op: Op) -> None:
        if self.b.modern:
            raise Inexpressible(f"{op.type} is saved only for Paddle 1.8; save it to a folder")
        out = op.output_arg_names[0]
        if op.type == "lod_tensor_to_array":
            self._mark_array(out)
        elif op.type == "lod_rank_table":
            self.b.vars[out] = StatedVar(out, (0,), VarType.FP32, kind=VarType.LOD_RANK_TABLE)
        index = {"I": [self._as(name, VarType.INT64) for name in op.input("I")]}
        inputs = {**op.inputs, **index} if op.input("I") else op.inputs
        self.b.ops.append(Final(op.type, inputs, op.outputs, op.all_attrs()))

    def _select(self, choices: list[str], mask: str, out: str) -> None:
        if self._is_array(choices[0]):
            self._mark_array(out)
        self._add("select_input", out, X=choices, Mask=mask)

    def _branch(self, op: Op) -> None:
        condition, sides = self._as(op.input("Cond")[0], VarType.BOOL), []
        for name in ("otherwise", "then"):
            program = inner_programs(op)[name]
            if not program.ops:
                sides.append(self._inline(program, op.input("X")))
                continue
            taken = condition if name == "then" else self.b.emit("logical_not", condition)
            self.b.ops.append(Final(_START, {}, {}))
            sides.append([self._copy(x) for x in self._inline(program, op.input("X"))])
            attrs = {"is_scalar_condition": True}
            owner = Final("conditional_block", {"Cond": [taken]}, {"Out": sides[-1]}, attrs)
            self.b.ops.append(owner)
        mask = self.b.cast(condition, VarType.INT32)
        for out, *choices in zip(op.output("Out"), *sides, strict=True):
            self._select(choices, mask, out)

    def _loop(self, op: Op, spent: set[str]) -> dict[str, str]:
        firsts, outs = op.input("State"), op.output("Out")
        if self.b.dtype(firsts[0]) != VarType.BOOL:
            raise Inexpressible("the condition of a loop is not of type bool")
        # New variables, since inference may know the outputs, but not what changes on the way.
        states = [
            x if x in spent else self.b.like(out) for x, out in zip(firsts, outs, strict=True)
        ]
        for first, state in zip(firsts, states, strict=True):
            if 0 in self.b.shape(first) and not (self.b.modern or self._is_array(first)):
                # Paddle 1.8's `assign` passes over an empty tensor.
                types = dict.fromkeys(("in_dtype", "out_dtype"), int(self.b.dtype(first)))
                self.b.ops.append(Final("cast", {"X": [first]}, {"Out": [state]}, types))
                self.b.seeds.add(first)
            else:
                self._move(first, state)
        self.b.ops.append(Final(_START, {}, {}))
        results = self._inline(inner_programs(op)["body"], states + op.input("X"), len(states))
        # All at once, since states may swap.
        pairs = zip(results, states, strict=True)
        held = [self._copy(x) if x in states and x != own else x for x, own in pairs]
        for result, state in zip(held, states, strict=True):
            self._move(result, state)
        self.b.ops.append(
            Final("while", {"Condition": states[:1]}, {"Out": states}, {"is_test": True})
        )
        reused = {}
        for state, out in zip(states, outs, strict=True):
            if self._is_array(state):
                reused[out] = state
            else:
                self._move(state, out)
        return reused


def spread(b: Builder, program: Program) -> None:
    """Give the builder the program's operators and those of its inner programs, in one list."""
    _Spreader(b).spread(program, {name: name for name in program.global_block().vars}, set())


def _closed(b: Builder, owner: Op, ops: list[Op]) -> Op:
    """`owner` with its block. What the block writes is its own, unless the owner lists it."""
    shared = set(owner.output("Out"))
    written = dict.fromkeys(name for op in ops for name in op.output_arg_names)
    own = {n: b.vars[n] for n in written if n not in shared and not b.vars[n].persistable}
    read = [name for op in ops for name in op.input_arg_names if name not in own]
    changed = [name for name in owner.output("Out") if name in written]
    slot, carried = ("X", changed) if owner.type == "while" else ("Input", [])
    inputs = {**owner.inputs, slot: list(dict.fromkeys(read + carried))}
    body = Body([op for op in ops if op.type != _NEW], own)
    return Op(owner.type, inputs, {"Out": changed}, {**owner.attrs, "sub_block": body})


def gathered(b: Builder) -> list[Op]:
    """The builder's operators, with each block in the operator that owns it."""
    levels: list[list[Op]] = [[]]
    for op in b.ops:
        if op.type == _START:
            levels.append([])
        elif op.type in ("while", "conditional_block"):
            inner = levels.pop()
            levels[-1].append(_closed(b, op, inner))
        else:
            levels[-1].append(op)
    return [op for op in levels[0] if op.type != _NEW]
