"""The `desc` of a program and its parts. In Paddle it is a second copy; here it is a view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from gpugraph.backends.layout import Shape
from gpugraph.core import dtypes
from gpugraph.graph.shapes import Shaped
from gpugraph.ops.declare import OPERATORS

if TYPE_CHECKING:
    from gpugraph.static.block import Block
    from gpugraph.static.operator import Operator
    from gpugraph.static.program import Program
    from gpugraph.static.variable import Variable


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


@dataclass(eq=False)
class VarDesc:
    """Describes a variable. `VarType` is the enumeration of its kinds and element types."""

    VarType: ClassVar[type[dtypes.VarType]] = dtypes.VarType
    _var: Variable

    def _set(self, key: str, value: Any) -> None:
        setattr(self._var, key, value)
        self._var.block.program._changed()

    def name(self) -> str:
        return self._var.name

    def set_name(self, name: str) -> None:
        self._set("name", _text(name))

    def shape(self) -> list[int]:
        return list(self._var.shape)

    get_shape = shape

    def set_shape(self, shape: Shape) -> None:
        self._var._reshape(shape)
        self._var.block.program._changed()

    def dtype(self) -> dtypes.VarType:
        return self._var.dtype

    def set_dtype(self, dtype: Any) -> None:
        self._set("_data", Shaped(self._var.shape, dtypes.array_dtype(dtype)))

    def type(self) -> dtypes.VarType:
        return self._var.type

    def set_type(self, type: dtypes.VarType) -> None:
        self._set("type", dtypes.VarType(type))

    def lod_level(self) -> int:
        return self._var.lod_level

    def set_lod_level(self, lod_level: int) -> None:
        self._set("lod_level", lod_level)

    def persistable(self) -> bool:
        return self._var.persistable

    def set_persistable(self, persistable: bool) -> None:
        self._set("persistable", persistable)

    def need_check_feed(self) -> bool:
        return self._var.need_check_feed

    def set_need_check_feed(self, need_check_feed: bool) -> None:
        self._set("need_check_feed", need_check_feed)


@dataclass
class OpDesc:
    """Describes an operator. Its methods for slots and attributes are the operator's own."""

    _op: Operator

    def __getattr__(self, name: str) -> Any:
        if name in ("type", "input_names", "output_names", "attr_names") or "_arg_names" in name:
            value = getattr(self._op, name)
            return lambda: value
        if name.startswith("__") or name == "_op":
            raise AttributeError(name)
        return getattr(self._op, "_remove_attr" if name == "remove_attr" else name)

    def _connect(self, slots: dict[str, list[str]], slot: str, names: Sequence[str]) -> None:
        slots[slot] = list(map(_text, names))
        if not names:
            del slots[slot]
        self._op.block.program._changed()

    def set_input(self, slot: str, names: Sequence[str]) -> None:
        self._connect(self._op.inputs, slot, names)

    def set_output(self, slot: str, names: Sequence[str]) -> None:
        self._connect(self._op.outputs, slot, names)

    def block(self) -> BlockDesc:
        return BlockDesc(self._op.block)

    def infer_shape(self, block: BlockDesc) -> None:
        """Give its outputs the shapes that follow from its inputs, after those were edited."""
        from gpugraph.static import inference

        op = self._op
        if op.action is not None:
            op.action.infer_shape(op)
        else:
            declared = OPERATORS[op.type]
            results = inference.results(declared, op._arguments(), op.attrs)
            for slot, described in zip(declared.outputs, results, strict=True):
                for name, each in zip(op.output(slot.name), described, strict=False):
                    if each.shape is not None:
                        op.block._var_recursive(name)._reshape(each.shape)
        op.block.program._changed()

    def set_is_target(self, is_target: bool) -> None:
        """`_prune` takes its targets as an argument."""


@dataclass
class BlockDesc:
    """Describes a block."""

    _block: Block

    @property
    def id(self) -> int:
        return self._block.idx

    @property
    def parent(self) -> int:
        return self._block.parent_idx

    def op_size(self) -> int:
        return len(self._block.ops)

    def op(self, index: int) -> OpDesc:
        return OpDesc(self._block.ops[index])

    def _remove_op(self, start: int, end: int) -> None:
        del self._block.ops[start:end]
        self._block.program._changed()

    def all_vars(self) -> list[VarDesc]:
        return list(map(VarDesc, self._block.vars.values()))

    def has_var(self, name: str | bytes) -> bool:
        return self._block.has_var(_text(name))

    def has_var_recursive(self, name: str | bytes) -> bool:
        return self.find_var_recursive(name) is not None

    def find_var(self, name: str | bytes) -> VarDesc | None:
        return self.find_var_recursive(name) if self.has_var(name) else None

    def find_var_recursive(self, name: str | bytes) -> VarDesc | None:
        found = self._block._find_var_recursive(_text(name))
        return None if found is None else VarDesc(found)

    def var(self, name: str | bytes) -> VarDesc:
        """The variable of that name, made if need be."""
        return VarDesc(self._block.create_var(name=_text(name)))

    def _rename_var(self, name: str | bytes, new_name: str | bytes) -> None:
        self._block._rename_var(_text(name), _text(new_name))

    def _remove_var(self, name: str | bytes) -> None:
        self._block._remove_var(_text(name))


class ProgramDesc:
    """Describes a program. It is made of a serialized one, or as a copy of another description."""

    def __init__(self, source: bytes | ProgramDesc | Program | None = None) -> None:
        from gpugraph.static.program import Program

        if isinstance(source, bytes):
            source = Program.parse_from_string(source)
        elif isinstance(source, ProgramDesc):
            source = source._program.clone()
        self._program: Program = source or Program()

    def num_blocks(self) -> int:
        return self._program.num_blocks

    def block(self, index: int) -> BlockDesc:
        return BlockDesc(self._program.block(index))

    def get_feed_target_names(self) -> list[str]:
        return self._program._marked("feed")

    def get_fetch_target_names(self) -> list[str]:
        return self._program._marked("fetch")

    def serialize_to_string(self) -> bytes:
        """The contents of a `__model__` file."""
        from gpugraph.static import serialization

        return serialization.serialize(self._program)

    def flush(self) -> None:
        """A view is always up to date."""

    def _version(self) -> int:
        return 1_008_005

    def _set_version(self, version: int | None = None) -> None:
        """Files always state the version of Paddle that gpugraph follows."""


def save_op_compatible_info(program_desc: ProgramDesc) -> None:
    """Paddle notes the releases that each operator needs. Its loaders do without."""
