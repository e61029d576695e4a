"""A block: operators in order, and the variables that they may name besides their parents'."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpugraph.core.modes import state, switched
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.static import naming
from gpugraph.static.descs import BlockDesc
from gpugraph.static.operator import ACTIONS, Operator, OpRole
from gpugraph.static.raw import run_operator, unset
from gpugraph.static.variable import Parameter, Variable, declared_shape

if TYPE_CHECKING:
    from gpugraph.static.program import Program

Slots = Mapping[str, Any] | None


def name_of(variable: Any) -> str:
    """Of a variable, or of its name."""
    if not isinstance(variable, Variable | str):
        raise ArgumentTypeError(f"expected a Variable or its name, got {type(variable).__name__}")
    return variable if isinstance(variable, str) else variable.name


def _listed(value: Any) -> list[Any]:
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if x is not None]


class Block:
    """Inside a guard, an operator that is appended runs at once, and a new variable is a tensor."""

    def __init__(self, program: Program, idx: int, parent_idx: int = -1) -> None:
        self.program, self.idx, self.parent_idx = program, idx, parent_idx
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []
        #: Where the next operator goes; None is the end.
        self._cursor: int | None = None

    forward_block_idx = backward_block_idx = -1

    def __repr__(self) -> str:
        return f"Block({self.idx}, {len(self.ops)} operators, {len(self.vars)} variables)"

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """A line for each variable, and then for each operator."""
        lines = [var.to_string(throw_on_error, with_details) for var in self.vars.values()]
        head = f"block {self.idx}" + f", inside block {self.parent_idx}" * bool(self.idx)
        return "\n  ".join([head, *lines, *map(str, self.ops)])

    __str__ = to_string

    @property
    def desc(self) -> BlockDesc:
        return BlockDesc(self)

    # Variables

    def has_var(self, name: str) -> bool:
        return name in self.vars

    def var(self, name: str) -> Variable:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"var takes a name, got {type(name).__name__}")
        if name not in self.vars:
            raise ArgumentError(f"block {self.idx} of the program has no variable {name!r}")
        return self.vars[name]

    def lineage(self) -> list[Block]:
        """Itself, its parent, and so on to the global block."""
        return [self, *self.program.blocks[self.parent_idx].lineage()] if self.idx else [self]

    def _find_var_recursive(self, name: str) -> Variable | None:
        return next((block.vars[name] for block in self.lineage() if name in block.vars), None)

    def _var_recursive(self, name: str) -> Variable:
        found = self._find_var_recursive(name)
        return self.var(name) if found is None else found

    def all_parameters(self) -> list[Parameter]:
        return list(self.iter_parameters())

    def iter_parameters(self) -> Iterator[Parameter]:
        return (var for var in self.vars.values() if isinstance(var, Parameter))

    def create_var(self, *args: Any, **kwargs: Any) -> Any:
        """It takes the arguments of `Variable`. A name that is taken gives that variable."""
        if state.place is not None:
            return unset(*args, **kwargs)
        if (var := self.vars.get(kwargs.get("name") or "")) is None:
            var = Variable(self, *args, **kwargs)
        else:
            _redeclare(var, kwargs.get("shape"))
            var.persistable = var.persistable or bool(kwargs.get("persistable"))
        if (initializer := kwargs.get("initializer")) is not None:
            initializer(var, self)
        return var

    def create_parameter(self, *args: Any, **kwargs: Any) -> Parameter:
        """In the global block. A name that is taken keeps its initializer, and takes the rest."""
        block = self.program.global_block()
        if (earlier := block.vars.get(kwargs.get("name") or "")) is not None:
            _redeclare(earlier, kwargs.get("shape"))
        parameter = Parameter(block, *args, **kwargs)
        if earlier is not None:
            parameter.op = earlier.op
        if (initializer := kwargs.get("initializer")) is not None and parameter.op is None:
            initializer(parameter, block)
        return parameter

    def _clone_variable(self, var: Variable, force_persistable: bool = True) -> Variable:
        made = var._copy_into(self)
        made.persistable = var.persistable or force_persistable
        return made

    def own(self, var: Variable | str) -> Variable:
        """The variable of that name as this block sees it. Persistables are shared by name."""
        found = self._find_var_recursive(name_of(var))
        if found is not None:
            return found
        if isinstance(var, str):
            return self.var(var)
        if var.persistable:
            return self.program.global_block()._clone_variable(var)
        where = "a block that has ended" if var.block.program is self.program else "another program"
        raise ArgumentError(f"the variable {var.name} belongs to {where}")

    def _rename_var(self, name: str, new_name: str) -> Variable:
        var = self.var(name)
        del self.vars[name]
        var._name, self.vars[new_name] = new_name, var
        for outer in self.ops:
            for op in outer.nested():
                op._rename_input(name, new_name)
                op._rename_output(name, new_name)
        self.program._changed()
        return var

    def _remove_var(self, name: str) -> None:
        del self.vars[self.var(name).name]
        self.program._changed()

    # Operators

    @contextmanager
    def building(self, index: int | None = None) -> Iterator[None]:
        """Operators go into this block, from `index` on, until the `with` ends."""
        before, self._cursor = self._cursor, index
        try:
            with switched(block=self, place=None):
                yield
        finally:
            self._cursor = before

    @property
    def _end(self) -> int:
        return len(self.ops) if self._cursor is None else self._cursor

    def add(self, op: Operator) -> Operator:
        self.ops.insert(self._end, op)
        if self._cursor is not None:
            self._cursor += 1
        for name in op.output_arg_names:
            if (var := self._find_var_recursive(name)) is not None:
                var.op = op
        self.program._changed()
        return op

    def write(self, target: Variable, result: Variable) -> None:
        """Make `target` take the value of `result`: as its operator's output, where that can be."""
        own, op = self.own(target), result.op
        if own is result:
            return
        own._describe_like(result)
        target._describe_like(result)
        if op is not None and result._made_in is naming.entry_call() and self._is_last(op, own):
            op._rename_output(result.name, own.name)
            del self.vars[result.name]
            result._name, result._made_in, own.op = own.name, None, op
        else:
            self.add(Operator(self, "assign", {"X": [result.name]}, {"Out": [own.name]}))

    def _is_last(self, op: Operator, target: Variable) -> bool:
        """Whether nothing that follows `op` reads its outputs or uses `target`."""
        involved = {target.name, *op.output_arg_names}
        for index in reversed(range(self._end)):
            if (later := self.ops[index]) is op:
                return True
            if not involved.isdisjoint(later.reads() + later.writes()):
                break
        return False

    def _insert_op(
        self,
        index: int | None,
        type: str,
        inputs: Slots = None,
        outputs: Slots = None,
        attrs: Slots = None,
        stop_gradient: bool | None = False,
    ) -> Operator | None:
        if state.place is not None:
            run_operator(type, inputs, outputs, attrs, stop_gradient)
            return None
        attrs = dict(attrs or {})
        role = OpRole(int(attrs.pop("op_role", self.program._current_role)))
        found = [
            {
                slot: [self._named(x) for x in _listed(value)]
                for slot, value in (slots or {}).items()
            }
            for slots in (inputs, outputs)
        ]
        with self.building(index), self.program._in_role(role, self.program._op_role_var):
            start = self._end
            if type in ACTIONS:
                names = [{slot: list(map(name_of, x)) for slot, x in s.items()} for s in found]
                self.add(Operator(self, type, names[0], names[1], attrs, ACTIONS[type]))
            else:
                run_operator(type, found[0], found[1], attrs)
            return self.ops[self._end - 1] if self._end > start else None

    def _named(self, value: Any) -> Any:
        return self.own(value) if isinstance(value, str) else value

    def append_op(self, *args: Any, **kwargs: Any) -> Operator | None:
        """An operator by its `type`, with `inputs` and `outputs` by slot, and `attrs`."""
        return self._insert_op(None, *args, **kwargs)

    def _prepend_op(self, *args: Any, **kwargs: Any) -> Operator | None:
        return self._insert_op(0, *args, **kwargs)

    def _remove_op(self, index: int) -> None:
        del self.ops[index]
        self.program._changed()

    def _slice_ops(self, start: int, end: int) -> list[Operator]:
        return self.ops[start:end]

    def _sync_with_cpp(self) -> None:
        """Paddle keeps a second copy of each block, which this would read."""


def _redeclare(var: Variable, shape: Any) -> None:
    if shape is None:
        return
    if var._has_shape and declared_shape(shape) != var.shape:
        raise ShapeError(
            f"the variable {var.name} has shape {list(var.shape)}, and is declared again with "
            f"shape {list(shape)}"
        )
    var._reshape(shape)
