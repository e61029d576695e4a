"""The operators of a program, and the actions that run those which no formula declares."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from gpugraph.core.lines import user_line
from gpugraph.errors import ArgumentError, UnsupportedOperatorError
from gpugraph.graph.program import Op
from gpugraph.ops.declare import OPERATORS
from gpugraph.static.descs import OpDesc

if TYPE_CHECKING:
    from gpugraph.core.amp import Amp
    from gpugraph.core.places import Place
    from gpugraph.static.block import Block
    from gpugraph.static.frame import Frame
    from gpugraph.static.freezing import Freezer
    from gpugraph.static.variable import Variable

Names = Mapping[str, Sequence[str]]


class OpRole(enum.IntFlag):
    """What an operator is for. A test clone keeps only the forward ones."""

    Forward = 0
    Backward = 1
    Optimize = 2
    RPC = 4
    Dist = 8
    LRSched = 16
    Loss = 256


TRAINING = OpRole.Backward | OpRole.Optimize | OpRole.LRSched


class NameScope:
    """Groups operators by their attribute `op_namescope`. It changes no name and no result."""

    path = "/"
    _uses: ClassVar[Counter[str]] = Counter()

    @classmethod
    @contextmanager
    def entered(cls, prefix: str) -> Iterator[None]:
        outer, own = cls.path, cls.path + prefix
        earlier = cls._uses[own]
        cls._uses[own] += 1
        cls.path = f"{own}_{earlier}/" if earlier else f"{own}/"
        try:
            yield
        finally:
            cls.path = outer


class Action:
    """Runs an operator that needs more than its input tensors. Clones share it, unchanged."""

    #: Whether it must run, as itself, even if nothing reads its outputs.
    has_effect = False

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        """Read inputs from `frame`, and put outputs there. `ops` is one, unless `joins`."""
        raise NotImplementedError

    def joins(self, ops: Sequence[Operator], op: Operator) -> bool:
        """Whether `op`, which follows `ops` and has this action too, can run together with them."""
        return False

    def narrowed(self, op: Operator, needed: Collection[str]) -> Operator:
        """`op` for a run that needs only some of its outputs."""
        return op

    def flow(self, op: Operator) -> Mapping[str, Collection[str]]:
        """For each output, the inputs that its gradient goes on to."""
        return dict.fromkeys(op.output_arg_names, op.input_arg_names)

    def infer_shape(self, op: Operator) -> None:
        """Describe the outputs again, if their shapes follow those of the inputs."""

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        """Give `freezer` declared operators that compute the same, for an inference model.

        It has `add` for one operator, and `branches` and `loop` for sub-blocks.
        """
        raise UnsupportedOperatorError(
            f"an inference model cannot hold the operator {op.type}, built at {op.line}"
        )


class Source(Action):
    """Gives a run its next batch, in place of feeds."""

    def take(self, op: Operator, place: Place) -> Sequence[Any]:
        """A value for each output, in any form that can be fed. Raises EOFException at the end."""
        raise NotImplementedError


#: The actions of the operators that programs may append by type.
ACTIONS: dict[str, Action] = {}


class Operator(Op):
    """One step of a block. If its attribute `sub_block` is a Block, its action runs that."""

    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attrs: dict[str, Any]
    #: Its mixed precision, if it has any.
    amp: Amp | None = None

    def __init__(
        self,
        block: Block,
        type: str,
        inputs: Names,
        outputs: Names,
        attrs: Mapping[str, Any] | None = None,
        action: Action | None = None,
    ) -> None:
        listed = [{slot: list(x) for slot, x in slots.items() if x} for slots in (inputs, outputs)]
        super().__init__(type, listed[0], listed[1], dict(attrs or {}))
        self.block, self.action, self.line = block, action, user_line()
        program = block.program
        #: The attributes that describe it, and that its formula does not take.
        self.notes: dict[str, Any] = {
            "op_role": OpRole(program._current_role),
            "op_namescope": NameScope.path,
        }
        if program._op_role_var:
            self.notes["op_role_var"] = list(program._op_role_var)

    @property
    def role(self) -> OpRole:
        return OpRole(int(self.notes["op_role"]))

    @property
    def desc(self) -> OpDesc:
        return OpDesc(self)

    def to_string(self, throw_on_error: bool = False) -> str:
        return str(self)

    @property
    def idx(self) -> int:
        return self.block.ops.index(self)

    @property
    def sub_blocks(self) -> list[Block]:
        kind = type(self.block)
        return [x for x in self.attrs.values() if isinstance(x, kind)] if self.action else []

    @property
    def has_effect(self) -> bool:
        return any(x.action is not None and x.action.has_effect for x in self.nested())

    def reads(self) -> list[str]:
        """With what its sub-blocks read of the variables around them."""
        inner = (
            name
            for block in self.sub_blocks
            for op in block.ops
            for name in op.reads()
            if name not in block.vars
        )
        return list(dict.fromkeys([*self.input_arg_names, *inner]))

    def _arguments(self) -> list[list[Variable]]:
        """The variables in each input slot of a declared operator, up to the last that has any."""
        inputs = [self.input(slot.name) for slot in OPERATORS[self.type].inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        return [list(map(self.block._var_recursive, slot)) for slot in inputs]

    def writes(self) -> list[str]:
        inner = (
            name
            for block in self.sub_blocks
            for op in block.ops
            for name in op.writes()
            if name not in block.vars or block.vars[name].persistable
        )
        return list(dict.fromkeys([*self.output_arg_names, *inner]))

    def nested(self) -> list[Operator]:
        """Itself, and the operators of its sub-blocks at any depth."""
        return [self, *(x for block in self.sub_blocks for op in block.ops for x in op.nested())]

    def _copy_into(self, block: Block) -> Operator:
        made = object.__new__(type(self))
        slots = {
            side: {slot: list(names) for slot, names in getattr(self, side).items()}
            for side in ("inputs", "outputs")
        }
        vars(made).update(vars(self), **slots, attrs=dict(self.attrs), notes=dict(self.notes))
        made.block = block
        return made

    # Attributes

    def _every_attr(self) -> dict[str, Any]:
        defaults = {} if self.action else OPERATORS[self.type].defaults
        return {**defaults, **self.notes, **self.attrs}

    def all_attrs(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in self._every_attr().items()}

    def has_attr(self, name: str) -> bool:
        return name in self._every_attr()

    def attr(self, name: str) -> Any:
        if not self.has_attr(name):
            raise ArgumentError(f"the operator {self.type} has no attribute {name!r}")
        return self.all_attrs()[name]

    def _set_attr(self, name: str, value: Any) -> None:
        taken = name in (self.attrs if self.action else OPERATORS[self.type].attributes)
        (self.attrs if taken else self.notes)[name] = value
        if name in ("is_test", "use_global_stats") and not value and self.action is None:
            self._name_updates()
        self.block.program._changed()

    _update_desc_attr = _set_attr

    def _name_updates(self) -> None:
        """List the statistics that it changes, which one built for a test or loaded does not."""
        for output, source in OPERATORS[self.type].updates.items():
            self.outputs.setdefault(output, self.input(source))

    def _remove_attr(self, name: str) -> None:
        self.attrs.pop(name, None)
        self.notes.pop(name, None)
        self.block.program._changed()

    def _block_attr(self, name: str) -> Block:
        block: Block = self.attr(name)
        return block

    def _block_attr_id(self, name: str) -> int:
        return self._block_attr(name).idx

    def _is_optimize_op(self) -> bool:
        return bool(self.role & OpRole.Optimize)

    def _is_backward_op(self) -> bool:
        return bool(self.role & OpRole.Backward)

    # Rewiring

    def _rename(self, slots: dict[str, list[str]], old: str, new: str) -> None:
        for names in slots.values():
            names[:] = [new if name == old else name for name in names]
        self.block.program._changed()

    def _rename_input(self, old_name: str, new_name: str) -> None:
        self._rename(self.inputs, old_name, new_name)

    def _rename_output(self, old_name: str, new_name: str) -> None:
        self._rename(self.outputs, old_name, new_name)
