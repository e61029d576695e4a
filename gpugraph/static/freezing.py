"""Turns part of a static program into a `graph.Program`, whose variables are each written once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.core.dtypes import FLOAT32, INT32, INT64, VAR_TYPES, VarType
from gpugraph.core.places import CPUPlace
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import UnsupportedOperatorError, WeightsError
from gpugraph.formats.files import listed
from gpugraph.formats.paddle.description import ArrayVar
from gpugraph.graph import program as graph
from gpugraph.graph.program import Op, Var
from gpugraph.ops.declare import OPERATORS
from gpugraph.static.operator import Names, Operator, OpRole, Source
from gpugraph.static.schedule import needed_ops
from gpugraph.static.variable import Variable

if TYPE_CHECKING:
    from gpugraph.static.block import Block
    from gpugraph.static.program import Program

#: Some operators, and the values that they leave in certain variables.
_Part = tuple[list[Op], list[str]]
_LISTS = {FLOAT32: "fp32_values", INT32: "int32_values", INT64: "int64_values"}


def listing(array: NDArray[Any]) -> dict[str, Any] | None:
    """The attributes of an `assign_value` with these values, if need be in another type."""
    with np.errstate(over="ignore"):
        kind = array.dtype if array.dtype in _LISTS else INT32
        held = array.astype(FLOAT32 if array.dtype.kind == "f" else kind)
    if not np.array_equal(held, array, equal_nan=array.dtype.kind == "f"):
        return None
    values = {_LISTS[held.dtype]: held.ravel().tolist()}
    return {"shape": list(array.shape), "dtype": int(VAR_TYPES[held.dtype]), **values}


def _without_statistics(names: Sequence[str], blocks: Sequence[Block]) -> list[str]:
    """Leave out the variables that the blocks only update as statistics, which freezing stops."""
    updated, written = set[str](), set[str]()
    for op in (x for block in blocks for outer in block.ops for x in outer.nested()):
        for slot, made in op.outputs.items():
            is_update = op.action is None and slot in OPERATORS[op.type].updates
            (updated if is_update else written).update(made)
    return [name for name in names if name in written or name not in updated]


class Freezer:
    """Collects the frozen operators. An action's `frozen` calls its public methods.

    A *variable* is one of the static program, and a *value* is what one write has put there. All
    methods take names of variables, except that `emit` takes and gives names of values.
    """

    def __init__(self, program: Program, feeds: Sequence[str]) -> None:
        self._variables = {var.name: var for var in program.list_vars()}
        self._spare = type(program)().global_block()
        self._ops: list[Op] = []
        self._values: dict[str, Var] = {}
        #: The present value of each variable that has been written.
        self._current: dict[str, str] = {}
        #: The variables that are read before anything writes them, and so are fed or stored.
        self._inputs: dict[str, Var] = {}
        self._constants: dict[str, Tensor] = {}
        for name in feeds:
            self._inputs[name] = self._values[name] = self._described(name)

    def _described(self, name: str) -> Var:
        var = self._variables[name]
        return Var(name, var.shape, var.dtype, lod_level=var.lod_level)

    def _new(self, like: Var) -> str:
        name, number = like.name, 0
        while name in self._values or (number and name in self._variables):
            number += 1
            name = f"{like.name}.{number}"
        self._values[name] = replace(like, name=name)
        return name

    def _is_array(self, name: str) -> bool:
        return self._variables[name].type == VarType.LOD_TENSOR_ARRAY

    def declare(self, var: Var) -> None:
        """A variable that the program lacks, for the operators that stand in for an action."""
        kind = VarType.LOD_TENSOR_ARRAY if isinstance(var, ArrayVar) else VarType.LOD_TENSOR
        self._variables[var.name] = Variable(self._spare, kind, var.name, var.shape, var.dtype)

    def read(self, name: str) -> str:
        """The variable's present value."""
        if name in self._current:
            return self._current[name]
        if self._is_array(name):
            self.add("create_array", {}, {"Out": [name]}, {"dtype": self._variables[name].dtype})
            return self._current[name]
        if name not in self._inputs:
            stored = self._variables[name].persistable
            self._values[name] = replace(self._described(name), persistable=stored)
            self._inputs[name] = self._values[name]
        return name

    def write(self, name: str) -> str:
        """A new value, which is the variable's from now on."""
        self._current[name] = self._new(self._described(name))
        return self._current[name]

    def add(self, type: str, inputs: Names, outputs: Names, attrs: Mapping[str, Any]) -> None:
        """A declared operator. Statistics that it would update stay as they are."""
        read = {slot: list(map(self.read, names)) for slot, names in inputs.items()}
        if type == "assign" and self._is_array(inputs["X"][0]):
            self._current[outputs["Out"][0]] = read["X"][0]
            return
        kept = (slot for slot in outputs if slot not in OPERATORS[type].updates)
        made = {slot: list(map(self.write, outputs[slot])) for slot in kept}
        self._ops.append(Op(type, read, made, dict(attrs)))

    def emit(self, type: str, inputs: Names, like: Var, /, **attrs: Any) -> str:
        """A declared operator on values. Returns its one result, which `like` describes."""
        out = self._new(replace(like, name=f"{like.name}.{type}"))
        self._ops.append(Op(type, inputs, {OPERATORS[type].outputs[0].name: [out]}, attrs))
        return out

    def constant(self, name: str, array: NDArray[Any]) -> None:
        """Write known values to a variable. Those that no attribute can hold become a weight."""
        attrs, dtype = listing(array), VAR_TYPES[array.dtype]
        if attrs is None:
            source = self._new(Var(f"{name}.values", array.shape, dtype, True))
            self._constants[source] = wrap(array, CPUPlace())
            self._ops.append(Op("assign", {"X": [source]}, {"Out": [self.write(name)]}))
        elif attrs["dtype"] == dtype:
            self.add("assign_value", {}, {"Out": [name]}, attrs)
        else:
            like = Var(name, array.shape, VarType(attrs["dtype"]))
            source = self.emit("assign_value", {}, like, **attrs)
            types = {"in_dtype": attrs["dtype"], "out_dtype": int(dtype)}
            self._ops.append(Op("cast", {"X": [source]}, {"Out": [self.write(name)]}, types))

    def extend(self, ops: Sequence[Operator]) -> None:
        """Operators of the static program."""
        for op in ops:
            if op.action is None:
                self.add(op.type, op.inputs, op.outputs, op.attrs)
            else:
                op.action.frozen(op, self)

    # Sub-blocks

    def _before(self, name: str) -> str:
        """The value of a variable that a block may not write. One without any gets a stand-in."""
        var = self._variables[name]
        if name in self._current or name in self._inputs or var.persistable or self._is_array(name):
            return self.read(name)
        attrs = {"shape": [1] * max(len(var.shape), 1), "dtype": int(var.dtype), "value": 0.0}
        return self.emit("fill_constant", {}, self._described(name), **attrs)

    def _inside(self, fill: Callable[[], object], names: Sequence[str]) -> _Part:
        outside = self._ops, self._current
        self._ops, self._current = [], dict(self._current)
        try:
            fill()
            return self._ops, list(map(self._before, names))
        finally:
            self._ops, self._current = outside

    def _own(
        self, type: str, inputs: Names, parts: Mapping[str, _Part], own: list[str], names: list[str]
    ) -> None:
        """An operator with inner programs, which are fed `own` and then all else that they read."""
        made = {*own, *(x for ops, _ in parts.values() for op in ops for x in op.output_arg_names)}
        used = [x for ops, _ in parts.values() for op in ops for x in op.input_arg_names]
        used += [x for _, results in parts.values() for x in results]
        captured = [x for x in dict.fromkeys(used) if x not in made]
        feeds = dict.fromkeys(own + captured, ())
        values = [replace(self._values[x], persistable=False) for x in [*feeds, *sorted(made)]]
        attrs = {
            key: graph.Program._assemble(ops, values, {}, feeds, results, [])
            for key, (ops, results) in parts.items()
        }
        outputs = {"Out": list(map(self.write, names))}
        self._ops.append(Op(type, {**inputs, "X": captured}, outputs, attrs))

    def branches(
        self, conditions: Sequence[str], blocks: Sequence[Block], names: Sequence[str]
    ) -> None:
        """The block of the first condition that holds, or else the one more. They write `names`."""
        if not conditions:
            return self.extend(blocks[0].ops if blocks else [])
        names = _without_statistics(names, blocks)
        parts = {
            "then": self._inside(lambda: self.extend(blocks[0].ops), names),
            "otherwise": self._inside(
                lambda: self.branches(conditions[1:], blocks[1:], names), names
            ),
        }
        if names:
            self._own("if", {"Cond": [self.read(conditions[0])]}, parts, [], list(names))

    def loop(self, condition: str, body: Block, names: Sequence[str]) -> None:
        """A block that writes `names`, and repeats for as long as `condition` holds."""
        names = list(dict.fromkeys([condition, *_without_statistics(names, [body])]))
        firsts = list(map(self._before, names))
        states: list[str] = []

        def fill() -> None:
            states.extend(map(self.write, names))
            self.extend(body.ops)

        self._own("loop", {"State": firsts}, {"body": self._inside(fill, names)}, states, names)

    def _program(self, feeds: Sequence[str], fetches: Sequence[str]) -> graph.Program:
        results = list(map(self.read, fetches))
        if changed := [n for n, x in self._inputs.items() if x.persistable and n in self._current]:
            raise UnsupportedOperatorError(
                f"the program changes {listed(changed)} from run to run, which an inference model "
                "cannot; feed and fetch that state"
            )
        # A fetch's last value takes its name, unless a feed has it.
        names: dict[str, str] = {}
        for name, value in zip(fetches, results, strict=True):
            if name not in self._inputs and name != value and not self._is_array(name):
                names |= {value: name, name: value}
        ops = [op._renamed(names) for op in self._ops]
        values = [replace(x, name=names.get(n, n)) for n, x in self._values.items()]
        results = [names.get(x, x) for x in results]
        needed = graph.Program._assemble(ops, values, {}, {}, results, []).list_vars()
        unfed = [x.name for x in needed if x.name in self._inputs and not x.persistable]
        fed = dict.fromkeys([*feeds, *unfed], ())
        return graph.Program._assemble(ops, values, self._constants, fed, results, [])


def inference_ops(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> list[Operator]:
    """The operators between `feeds` and `fetches`, without readers and updates."""
    ops = [
        op
        for op in program.global_block().ops
        if not (op.role & OpRole.Optimize or op.type == "feed" or isinstance(op.action, Source))
    ]
    return needed_ops(ops, fetches, given=set(feeds))


def without_weights(
    program: Program, feeds: Sequence[str], fetches: Sequence[str]
) -> graph.Program:
    """What computes `fetches`. Its inputs are `feeds`, and then any others that it needs."""
    for name in [*feeds, *fetches]:
        program.global_block().var(name)
    freezer = Freezer(program, feeds)
    freezer.extend(inference_ops(program, feeds, fetches))
    return freezer._program(feeds, fetches)


def with_weights(frozen: graph.Program, scope: Any) -> graph.Program:
    """With the values that its stored variables have in `scope` now."""
    names = [var.name for var in frozen.all_parameters() if var.name not in frozen._weights]
    return frozen._with_weights(stored_values(scope, names))


def stored_values(scope: Any, names: Sequence[str]) -> dict[str, Tensor]:
    """Tensors that later runs leave alone."""
    holders = {name: scope._holder(name) for name in names}
    if missing := [name for name, holder in holders.items() if holder is None]:
        raise WeightsError(
            f"the scope has no value for {listed(missing)}; run the startup program first, or "
            "load the weights into this scope"
        )
    return {name: holder._as_tensor() for name, holder in holders.items()}


def freeze(
    program: Program, feeds: Sequence[str], fetches: Sequence[str], scope: Any
) -> graph.Program:
    """`without_weights`, and then `with_weights`."""
    return with_weights(without_weights(program, feeds, fetches), scope)
