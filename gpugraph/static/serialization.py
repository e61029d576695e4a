"""A static program as the bytes of a ProgramDesc, and back."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.errors import ArgumentTypeError, UnsupportedOperatorError
from gpugraph.formats.paddle import exporters, importers, program_desc
from gpugraph.formats.paddle.exporters.builder import Inexpressible
from gpugraph.formats.paddle.exporters.operators import typed_attribute
from gpugraph.formats.paddle.program_desc import BlockIndex, Floats, Longs, StatedBlock, StatedVar
from gpugraph.graph.program import Op
from gpugraph.ops.declare import OPERATORS
from gpugraph.static import freezing
from gpugraph.static.block import Block
from gpugraph.static.builder import Values
from gpugraph.static.operator import Operator, OpRole
from gpugraph.static.program import Program
from gpugraph.static.thawing import thaw
from gpugraph.static.variable import Variable

_SOURCE = "the serialized program"


def _stated_var(var: Variable) -> StatedVar:
    return StatedVar(
        var.name,
        var.shape,
        var.dtype,
        var.persistable,
        var.lod_level,
        var.type,
        var.need_check_feed,
    )


def _plain(value: Any) -> Any:
    """An action's attribute in a type that files have, or else None."""
    if isinstance(value, Block):
        return BlockIndex(value.idx)
    if isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**31 else program_desc.Long(value)
    if isinstance(value, list | tuple | frozenset):
        kinds = ((int, Longs), (int | float, Floats), (str, program_desc.Strings))
        items = sorted(value) if isinstance(value, frozenset) else value
        return next((to(items) for of, to in kinds if all(isinstance(x, of) for x in items)), None)
    return None


def _stated_op(op: Operator) -> Op:
    attrs = op.all_attrs()
    if isinstance(op.action, Values):
        attrs |= freezing.listing(op.action.array) or {}
    stated = {name: _plain(value) for name, value in attrs.items()}
    if op.action is None or isinstance(op.action, Values):
        declared = OPERATORS[op.type]
        for name in declared.attributes.keys() & attrs.keys():
            with suppress(Inexpressible, KeyError, TypeError):
                stated[name] = typed_attribute(op, name, attrs[name])
    return Op(op.type, op.inputs, op.outputs, {k: v for k, v in stated.items() if v is not None})


def as_written(program: Program) -> bytes:
    """With the program's own operators, some of which Paddle lacks."""
    blocks = [
        StatedBlock(x.parent_idx, [*map(_stated_var, x.vars.values())], [*map(_stated_op, x.ops)])
        for x in program.blocks
    ]
    return program_desc.serialize_blocks(blocks)


def serialize(program: Program) -> bytes:
    """One that ends in `fetch` operators is an inference model, and is put in Paddle's terms."""
    if [op.type for op in program.global_block().ops[-1:]] != ["fetch"]:
        return as_written(program)
    frozen = freezing.without_weights(program, program._marked("feed"), program._marked("fetch"))
    if frozen._weights:
        raise UnsupportedOperatorError(
            f"a program alone cannot hold the values of {list(frozen._weights)}; use "
            "save_inference_model"
        )
    description = exporters.described(frozen)
    # `save_persistables` writes all of these, and a loader goes by the file's declarations.
    stored = {
        var.name: replace(description.vars.get(var.name) or _stated_var(var), persistable=True)
        for var in program.list_vars()
        if var.persistable and var.type == VarType.LOD_TENSOR
    }
    return program_desc.serialize(replace(description, vars=description.vars | stored))


def _declare(block: Block, var: StatedVar) -> None:
    if var.name not in block.vars:
        made = Variable(block, VarType(var.kind), var.name, var.shape or None, var.dtype)
        made.persistable, made.lod_level = var.persistable, var.lod_level
        made.need_check_feed = made.is_data = made.stop_gradient = var.need_check_feed


def parse(data: bytes) -> Program:
    if not isinstance(data, bytes):
        raise ArgumentTypeError(f"expected the bytes of a program, got {type(data).__name__}")
    first, *inner = blocks = program_desc.parse_blocks(data, _SOURCE)
    if any(op.attrs.get("op_role", 0) & OpRole.Backward for each in blocks for op in each.ops):
        raise UnsupportedOperatorError(
            "a serialized program with a backward pass cannot be trained further; build it in "
            "code and use fluid.load, or get its forward pass from load_inference_model"
        )
    is_model = [op.type for op in first.ops[-1:]] == ["fetch"]
    if is_model or inner:
        description = program_desc.parse(data, _SOURCE, forward_only=not is_model)
        program = thaw(importers.build(description, None), description.vars)
        # A combined file also has the weights that no fetch needs.
        for var in first.vars:
            if var.persistable and var.kind == VarType.LOD_TENSOR:
                _declare(program.global_block(), var)
        return program
    program = Program()
    block = program.global_block()
    for var in first.vars:
        if var.kind in set(VarType):
            _declare(block, var)
    with block.building():
        for op in first.ops:
            block.append_op(op.type, op.inputs, op.outputs, op.attrs)
    return program
