"""A program that is being built, and the two default ones. Its values live in a scope."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gpugraph.core import random
from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.static.block import Block, name_of
from gpugraph.static.descs import ProgramDesc
from gpugraph.static.inference_model import InferenceModel
from gpugraph.static.operator import TRAINING, Operator, OpRole, Source
from gpugraph.static.schedule import pruned
from gpugraph.static.variable import Parameter, Variable


class Program(InferenceModel, metaclass=ABCMeta):  # fluid registers the programs of traces
    """Blocks of operators over named variables. Layers append to `default_main_program()`."""

    def __init__(self) -> None:
        self.blocks = [Block(self, 0)]
        self.current_block_idx = 0
        self._seed = 0
        self._current_role = OpRole.Forward
        self._op_role_var: list[str] = []
        #: How many backward passes it has.
        self._appending_grad_times = 0
        #: What has been worked out from it, until the next edit.
        self._derived: dict[Any, Any] = {}

    def _changed(self) -> None:
        if self._derived:
            self._derived = {}

    def __repr__(self) -> str:
        operators = sum(len(block.ops) for block in self.blocks)
        return f"Program({operators} operators, {len(self.all_parameters())} parameters)"

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """The variables and operators of each block."""
        return "\n".join(block.to_string(throw_on_error, with_details) for block in self.blocks)

    __str__ = to_string

    @property
    def desc(self) -> ProgramDesc:
        return ProgramDesc(self)

    @staticmethod
    def parse_from_string(binary_str: bytes) -> Program:
        """The program of a `__model__` file, or of `desc.serialize_to_string()`."""
        from gpugraph.static import serialization

        return serialization.parse(binary_str)

    @staticmethod
    def _construct_from_desc(desc: ProgramDesc) -> Program:
        return desc._program

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_derived": {}, "_scope": None}

    # Blocks and variables

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def global_block(self) -> Block:
        return self.blocks[0]

    def block(self, index: int) -> Block:
        return self.blocks[index]

    def current_block(self) -> Block:
        return self.blocks[self.current_block_idx]

    def _create_block(self, parent_idx: int | None = None) -> Block:
        parent = self.current_block_idx if parent_idx is None else parent_idx
        self.current_block_idx = len(self.blocks)
        self.blocks.append(Block(self, self.current_block_idx, parent))
        return self.current_block()

    def _rollback(self) -> None:
        self.current_block_idx = self.current_block().parent_idx

    def list_vars(self) -> Iterator[Variable]:
        return iter([var for block in self.blocks for var in block.vars.values()])

    def all_parameters(self) -> list[Parameter]:
        return [p for block in self.blocks for p in block.all_parameters()]

    def _is_inner(self, name: str) -> bool:
        return any(name in block.vars for block in self.blocks[1:])

    def _sync_with_cpp(self) -> None:
        """Paddle keeps a second copy of each program, which this would read."""

    @property
    def random_seed(self) -> int:
        """Anything but 0 calls `gpugraph.seed`, and fixes the initializers added afterwards."""
        return self._seed

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if seed != 0:
            random.seed(seed)
        self._seed = seed

    # Roles

    @property
    def _op_role(self) -> OpRole:
        return self._current_role

    @_op_role.setter
    def _op_role(self, role: OpRole) -> None:
        self._current_role = role

    @contextmanager
    def _in_role(self, role: OpRole, variables: Iterable[Any] = ()) -> Iterator[None]:
        before = self._current_role, self._op_role_var
        self._current_role = role
        self._op_role_var = [getattr(x, "name", x) for x in variables if x is not None]
        try:
            yield
        finally:
            self._current_role, self._op_role_var = before

    def _optimized_guard(self, param_and_grads: Iterable[Any] = ()) -> AbstractContextManager[None]:
        return self._in_role(OpRole.Optimize, param_and_grads)

    def _backward_role_guard(self) -> AbstractContextManager[None]:
        return self._in_role(OpRole.Backward)

    def _lr_schedule_guard(self, is_with_opt: bool = False) -> AbstractContextManager[None]:
        return self._in_role(OpRole.LRSched | OpRole.Optimize if is_with_opt else OpRole.LRSched)

    # Copies

    def _with_ops(self, ops: Sequence[Operator], variables: Iterable[str] | None = None) -> Program:
        """A copy with these operators in its global block, and there only the variables named."""
        copy = Program()
        copy._seed, copy._appending_grad_times = self._seed, self._appending_grad_times
        copy._scope, copy._cut = self._scope, self._cut
        chosen = None if variables is None else set(variables)

        def fill(block: Block, source: Block, listed: Sequence[Operator]) -> Block:
            for name, var in source.vars.items():
                if chosen is None or block.idx or name in chosen:
                    var._copy_into(block)
            for op in listed:
                made = op._copy_into(block)
                for name, value in op.attrs.items():
                    if isinstance(value, Block):
                        copy.blocks.append(inner := Block(copy, len(copy.blocks), block.idx))
                        made.attrs[name] = fill(inner, value, value.ops)
                block.add(made)
            return block

        fill(copy.global_block(), self.global_block(), ops)
        return copy

    def _set_for_test(self) -> Program:
        for block in self.blocks:
            for op in block.ops:
                if op.has_attr("is_test"):
                    op._set_attr("is_test", True)
        return self

    def clone(self, for_test: bool = False) -> Program:
        """A copy that shares weights by name. For a test it neither trains nor drops out."""
        ops = self.global_block().ops
        if not for_test:
            return self._with_ops(ops)
        if not any(x.role & OpRole.Backward for op in ops for x in op.nested()):
            return self._with_ops(ops)._set_for_test()
        kept = [op for op in ops if not op.role & TRAINING]
        dropped = _used([op for op in ops if op.role & TRAINING]) - _used(kept)
        copy = self._with_ops(kept, self.global_block().vars.keys() - dropped)
        for block in copy.blocks:
            block.ops = [op for op in block.ops if not op.role & TRAINING]
        return copy._set_for_test()

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self.clone()

    def _prune_with_input(self, feeded_var_names: Any, targets: Any) -> Program:
        """What computes `targets` from the variables that are fed."""
        fed, ends = (x if isinstance(x, list | tuple) else [x] for x in (feeded_var_names, targets))
        block = self.global_block()
        roots = [block.ops[x.idx] for x in ends if isinstance(x, Operator)]
        names = [block.var(name_of(x)).name for x in ends if not isinstance(x, Operator)]
        ops = pruned(block.ops, names, roots, given=set(map(name_of, fed)))
        copy = self._with_ops(ops, _used(ops).union(names))
        copy._cut = [x for x in map(name_of, fed) if x in copy.global_block().vars], names
        return copy

    def _prune(self, targets: Any) -> Program:
        return self._prune_with_input([], targets)

    def _inference_optimize(self, prune_read_op: bool = True) -> Program:
        ops = self.global_block().ops
        kept = [op for op in ops if not (prune_read_op and isinstance(op.action, Source))]
        return self._with_ops(kept)._set_for_test()

    def _copy_param_info_from(self, other: Program) -> None:
        for parameter in other.global_block().iter_parameters():
            if self.global_block().has_var(parameter.name):
                parameter._copy_into(self.global_block())


def _used(ops: Iterable[Operator]) -> set[str]:
    return {name for op in ops for name in op.reads() + op.writes()}


_defaults = [Program(), Program()]


def default_main_program() -> Program:
    """The program that layers append to."""
    return _defaults[0]


def default_startup_program() -> Program:
    """The program that gives parameters their first values."""
    return _defaults[1]


def _switch(index: int, program: Program) -> Program:
    if not isinstance(program, Program):
        raise ArgumentTypeError(f"expected a Program, got {type(program).__name__}")
    before, _defaults[index] = _defaults[index], program
    return before


def switch_main_program(program: Program) -> Program:
    """Make `program` the default one, and return the last."""
    return _switch(0, program)


def switch_startup_program(program: Program) -> Program:
    """Make `program` the default startup program, and return the last."""
    return _switch(1, program)


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs. Inside a guard, the block still runs eagerly."""
    before, block = _defaults.copy(), state.block
    try:
        switch_main_program(main_program)
        if startup_program is not None:
            switch_startup_program(startup_program)
        state.block = None
        yield
    finally:
        _defaults[:], state.block = before, block


def current_block() -> Block:
    """Where the next operator goes."""
    block: Block | None = state.block
    return default_main_program().current_block() if block is None else block


def find_variable(name: str, program: Program | None = None) -> Variable:
    """A variable of the global block, by default of the main program."""
    if not isinstance(name, str):
        raise ArgumentError(f"expected a variable's name, got {name!r}")
    return (program or default_main_program()).global_block().var(name)
