"""ProgramDesc, the protobuf message in which Paddle 1.x and 2.x store a program."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpugraph.core.dtypes import VAR_TYPES, VarType
from gpugraph.errors import FormatError
from gpugraph.formats.files import printable
from gpugraph.formats.messages import Schema
from gpugraph.formats.paddle.description import DEEPEST, ArrayVar, Body, Description
from gpugraph.graph.program import Op, Var

SCHEMA = Schema(
    "program_desc",
    {
        "ProgramDesc": "1 blocks BlockDesc*; 4 version Version",
        "Version": "1 version i64",
        "BlockDesc": "1 idx i32!; 2 parent_idx i32!; 3 vars VarDesc*; 4 ops OpDesc*",
        "VarDesc": "1 name string!; 2 type VarType!; 3 persistable bool; 4 need_check_feed bool",
        "VarType": "1 type i32!; 3 lod_tensor LoDTensorDesc; 4 tensor_array LoDTensorDesc",
        "LoDTensorDesc": "1 tensor TensorDesc!; 2 lod_level i32",
        "TensorDesc": "1 data_type i32!; 2 dims i64*",
        "OpDesc": "1 inputs Slot*; 2 outputs Slot*; 3 type string!; 4 attrs Attr*",
        "Slot": "1 parameter string!; 2 arguments string*",
        # Texts are bytes here: a call stack holds its author's paths, in any encoding.
        "Attr": (
            "1 name string!; 2 type i32!; 3 i i32; 4 f float; 5 s bytes; 6 ints i32*; "
            "7 floats float*; 8 strings bytes*; 10 b bool; 11 bools bool*; 12 block_idx i32; "
            "13 l i64; 14 blocks_idx i32*; 15 longs i64*; 16 float64s double*; "
            "17 var_name string; 18 vars_name string*; 19 float64 double; 20 scalar Scalar; "
            "21 scalars Scalar*"
        ),
        "Scalar": "1 type i32!; 2 b bool; 3 i i64; 4 r double; 5 c Complex",
        "Complex": "1 r double!; 2 i double!",
    },
)
#: The field that holds an attribute's value, by the number of its type.
_FIELDS = (
    *("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block_idx", "l", "blocks_idx"),
    *("longs", "float64s", "var_name", "vars_name", "float64", "scalar", "scalars"),
)
_BOOKKEEPING = frozenset({"op_role", "op_role_var", "op_namescope", "op_device", "op_callstack"})
_TENSOR, _SELECTED_ROWS, _FEED, _FETCH, _SCOPES, _ARRAY, _BFLOAT16 = 7, 8, 9, 10, 11, 13, 22
#: The operators whose blocks are read, each with the output that keeps its scopes.
_OWNERS = {"while": "StepScopes", "conditional_block": "Scope", "conditional_block_infer": "Scope"}
_OWNERS |= {"recurrent": "step_scopes"}
#: bfloat16 weights are read as float32, which holds them exactly.
_DTYPES = {int(kind): kind for kind in VAR_TYPES.values()} | {_BFLOAT16: VarType.FP32}
#: The bits of `op_role` for gradients, optimizers, communication and schedules.
_TRAINING_ROLES = 0xFF
CLASSIC_VERSION = 1008005
_START = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10")


class Long(int):
    """An attribute that Paddle declares as int64, and does not take as int32."""


class Longs(list[int]):
    """Likewise, a list."""


class Floats(list[float]):
    """A list of floats, even while it is empty."""


class Strings(list[str]):
    """Likewise, of texts."""


class BlockIndex(int):
    """An attribute that names a block."""


@dataclass(frozen=True)
class StatedVar(Var):
    """A variable of any kind, such as a reader."""

    kind: int = _TENSOR
    need_check_feed: bool = False


@dataclass(frozen=True)
class StatedBlock:
    """A block as it is written. Its operators keep their roles, and name blocks by index."""

    parent: int
    vars: list[StatedVar]
    ops: list[Op]


def recognises(start: bytes) -> bool:
    """Whether a file that starts so has a first block."""
    return _START.match(start) is not None


def _item(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int | float | str):
        return value
    by_type = {1: value.b, 2: value.i, 4: complex(value.c.r, value.c.i)}
    return by_type.get(value.type, value.r)


def _value(attr: Any, field: str) -> Any:
    value = getattr(attr, field)
    return [_item(item) for item in value] if hasattr(value, "extend") else _item(value)


def _op(message: Any, name: object) -> Op:
    inputs, outputs = (
        {slot.parameter: list(slot.arguments) for slot in slots if slot.arguments}
        for slots in (message.inputs, message.outputs)
    )
    attrs = {}
    for attr in message.attrs:
        if attr.name in _BOOKKEEPING:
            continue
        if not 0 <= attr.type < len(_FIELDS):
            raise FormatError(
                f"{name}: attribute '{printable(attr.name)}' of {printable(message.type)} has "
                f"the unknown type {attr.type}"
            )
        field = _FIELDS[attr.type]
        value = _value(attr, field)
        if field.startswith("var"):
            # An attribute that a variable supplies is an input in all but name.
            inputs[attr.name] = value if isinstance(value, list) else [value]
        else:
            attrs[attr.name] = value
    return Op(message.type, inputs, outputs, attrs)


def _fields(var: Any) -> tuple[str, tuple[int, ...], VarType, bool, int]:
    """Those of a Var."""
    stated = var.type.lod_tensor
    number = stated.tensor.data_type if var.type.HasField("lod_tensor") else VarType.FP32
    shape = tuple(max(n, -1) for n in stated.tensor.dims)
    return var.name, shape, _DTYPES.get(number, VarType.FP32), var.persistable, stated.lod_level


def _variables(blocks: Sequence[Any], name: object) -> list[dict[str, Var]]:
    """Those of each block. The first has every stored variable."""
    fed = {a for op in blocks[0].ops if op.type == "feed" for s in op.outputs for a in s.arguments}
    found: list[dict[str, Var]] = [{} for _ in blocks]
    for index, block in enumerate(blocks):
        for var in block.vars:
            subject = f"{name}: variable '{printable(var.name)}'"
            if var.type.type == _SELECTED_ROWS and var.persistable:
                raise FormatError(f"{subject} is stored as SelectedRows, which is not supported")
            if var.type.type == _ARRAY:
                kind = _DTYPES.get(var.type.tensor_array.tensor.data_type, VarType.FP32)
                found[index].setdefault(var.name, ArrayVar(var.name, (), kind))
            if var.type.type != _TENSOR:
                continue
            number = var.type.lod_tensor.tensor.data_type
            if number not in _DTYPES and (var.persistable or var.name in fed):
                raise FormatError(f"{subject} has the unsupported element type {number}")
            found[0 if var.persistable else index].setdefault(var.name, Var(*_fields(var)))
    return found


class _Blocks:
    """Reads operators along with the blocks that they own."""

    def __init__(self, blocks: Sequence[Any], name: object, forward_only: bool) -> None:
        self._blocks, self._name, self._forward_only = blocks, name, forward_only
        self.variables = _variables(blocks, name)
        self._unowned = set(range(1, len(blocks)))

    def ops(self, index: int, depth: int = 0) -> list[Op]:
        messages = self._blocks[index].ops
        ops = [
            _op(op, self._name) for op in (_forward(messages) if self._forward_only else messages)
        ]
        if self._forward_only:
            ops = [_with(op, is_test=True) if "is_test" in op.attrs else op for op in ops]
        return [self._with_body(op, depth) if op.type in _OWNERS else op for op in ops]

    def _with_body(self, op: Op, depth: int) -> Op:
        index = op.attrs.get("sub_block")
        if type(index) is not int or index not in self._unowned:
            raise FormatError(f"{self._name}: a {op.type} operator lacks a block of its own")
        if depth == DEEPEST:
            raise FormatError(f"{self._name}: its blocks are nested more than {DEEPEST} deep")
        self._unowned.remove(index)
        return _with(op, sub_block=Body(self.ops(index, depth + 1), self.variables[index]))


def _with(op: Op, **attrs: Any) -> Op:
    return replace(op, attrs={**op.attrs, **attrs})


def _ends(ops: Sequence[Op], kind: str, name: object) -> list[str]:
    """The variables that are fed or fetched, in the order of their columns."""
    columns = {}
    for op in (op for op in ops if op.type == kind):
        names, column = op.output("Out") if kind == "feed" else op.input("X"), op.attrs.get("col")
        if len(names) != 1 or type(column) is not int or column in columns:
            raise FormatError(f"{name}: a {kind} operator lacks a variable or a column of its own")
        columns[column] = names[0]
    return [columns[column] for column in sorted(columns)]


def _forward(messages: Sequence[Any]) -> list[Any]:
    return [
        op
        for op in messages
        if not any(attr.name == "op_role" and attr.i & _TRAINING_ROLES for attr in op.attrs)
    ]


def _with_open_ends(description: Description) -> Description:
    """Feed what nothing computes, and fetch what nothing uses."""
    ops = description.ops
    read = dict.fromkeys(name for op in ops for name in op.input_arg_names)
    written = {name for op in ops for name in op.output_arg_names}
    stored = set(description.stored)
    last = [op for op in ops if all(n not in read or n in stored for n in op.output_arg_names)]
    return replace(
        description,
        vars={n: var for n, var in description.vars.items() if n in read or n in written},
        feeds=description.feeds or [n for n in read if n not in written and n not in stored],
        fetches=[
            name
            for op in last
            for slot in ("Out", "Output", "Y", "Loss", "Accuracy")
            for name in op.output(slot)
            if name not in stored
        ],
    )


def _message(data: bytes, name: object) -> Any:
    program = SCHEMA.parse("ProgramDesc", data, name)
    if not program.blocks:
        raise FormatError(f"{name} is not a Paddle program: it has no block")
    return program


def parse_blocks(data: bytes, name: object) -> list[StatedBlock]:
    """Every block and operator, whatever the program is for."""
    return [
        StatedBlock(
            block.parent_idx,
            [StatedVar(*_fields(var), var.type.type, var.need_check_feed) for var in block.vars],
            [
                _with(_op(op, name), **{a.name: a.i for a in op.attrs if a.name == "op_role"})
                for op in block.ops
            ],
        )
        for block in _message(data, name).blocks
    ]


def parse(data: bytes, name: object, forward_only: bool = False) -> Description:
    """`forward_only` makes a training program, which has no fetches, one for inference."""
    program = _message(data, name)
    blocks = _Blocks(program.blocks, name, forward_only)
    ops = blocks.ops(0)
    description = Description(
        "ProgramDesc",
        program.version.version,
        [op for op in ops if op.type not in ("feed", "fetch")],
        blocks.variables[0],
        _ends(ops, "feed", name),
        _ends(ops, "fetch", name),
    )
    return _with_open_ends(description) if forward_only else description


def _attribute(name: str, value: Any) -> Any:
    fields: dict[type, str] = {bool: "b", int: "i", float: "f", str: "s"}
    fields |= {Long: "l", Longs: "longs", Floats: "floats", list: "ints"}
    fields |= {Strings: "strings", BlockIndex: "block_idx"}
    field = fields[type(value)]
    value = value.encode() if field == "s" else value
    value = [text.encode() for text in value] if field == "strings" else value
    return SCHEMA.Attr(name=name, type=_FIELDS.index(field), **{field: value})


def _op_message(op: Op) -> Any:
    inputs, outputs = (
        [SCHEMA.Slot(parameter=slot, arguments=slots[slot]) for slot in sorted(slots)]
        for slots in (op.inputs, op.outputs)
    )
    attrs = [_attribute(name, value) for name, value in op.attrs.items()]
    return SCHEMA.OpDesc(type=op.type, inputs=inputs, outputs=outputs, attrs=attrs)


def _declare(block: Any, variables: Iterable[Var]) -> None:
    for var in variables:
        message = block.vars.add(name=var.name, persistable=var.persistable)
        kind = _ARRAY if isinstance(var, ArrayVar) else _TENSOR
        if isinstance(var, StatedVar):
            kind, message.need_check_feed = var.kind, var.need_check_feed
        message.type.type = int(kind)
        if kind in (_ARRAY, _TENSOR):
            stated = message.type.tensor_array if kind == _ARRAY else message.type.lod_tensor
            stated.tensor.data_type = int(var.dtype)
            stated.tensor.dims.extend(var.shape)
            if var.lod_level:
                stated.lod_level = var.lod_level


def _append(program: Any, block: Any, ops: Iterable[Op]) -> None:
    for op in ops:
        if op.type not in _OWNERS:
            block.ops.append(_op_message(op))
            continue
        attrs = dict(op.attrs)
        body = attrs.pop("sub_block")
        inner = program.blocks.add(idx=len(program.blocks), parent_idx=block.idx)
        scopes = f"@scopes@{inner.idx}"
        block.vars.add(name=scopes, type=SCHEMA.VarType(type=_SCOPES))
        message = _op_message(
            Op(op.type, op.inputs, {**op.outputs, _OWNERS[op.type]: [scopes]}, attrs)
        )
        message.attrs.add(name="sub_block", type=_FIELDS.index("block_idx"), block_idx=inner.idx)
        block.ops.append(message)
        _declare(inner, body.vars.values())
        _append(program, inner, body.ops)


def serialize_blocks(blocks: Sequence[StatedBlock]) -> bytes:
    """The opposite of `parse_blocks`."""
    program = SCHEMA.ProgramDesc(version=SCHEMA.Version(version=CLASSIC_VERSION))
    for index, block in enumerate(blocks):
        message = program.blocks.add(idx=index, parent_idx=block.parent)
        _declare(message, block.vars)
        message.ops.extend(map(_op_message, block.ops))
    data: bytes = program.SerializeToString()
    return data


def serialize(description: Description) -> bytes:
    """The Python type of each attribute decides its type in the file."""
    program = SCHEMA.ProgramDesc(version=SCHEMA.Version(version=description.version))
    block = program.blocks.add(idx=0, parent_idx=-1)
    for name, kind in (("feed", _FEED), ("fetch", _FETCH)):
        block.vars.add(name=name, type=SCHEMA.VarType(type=kind), persistable=True)
    _declare(block, description.vars.values())
    # Last first, as Paddle writes them: `paddle.jit.load` goes by this order, not by the columns.
    feeds = (
        Op("feed", {"X": ["feed"]}, {"Out": [name]}, {"col": column})
        for column, name in reversed(list(enumerate(description.feeds)))
    )
    fetches = (
        Op("fetch", {"X": [name]}, {"Out": ["fetch"]}, {"col": column})
        for column, name in enumerate(description.fetches)
    )
    _append(program, block, [*feeds, *description.ops, *fetches])
    data: bytes = program.SerializeToString()
    return data
