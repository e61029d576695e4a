"""Turns the program of a file into a static one, which can be cut, extended and trained."""

from __future__ import annotations

from collections.abc import Mapping

from gpugraph.core.dtypes import VarType
from gpugraph.graph import program as graph
from gpugraph.static import ends
from gpugraph.static.operator import Operator
from gpugraph.static.program import Program
from gpugraph.static.variable import Parameter, Variable

_MAKE_ARRAYS = ("create_array", "array_write", "array_slice", "array_sum", "lod_tensor_to_array")


def thaw(frozen: graph.Program, stated: Mapping[str, graph.Var]) -> Program:
    """`stated` has the variables as the file declares them.

    Files do not say which stored variables were parameters. Here all are, and none is trainable.
    """
    program = Program()
    block = program.global_block()
    for var in frozen.list_vars():
        made: Variable
        if var.persistable:
            made = Parameter(block, [1], var.dtype, name=var.name, trainable=False)
        else:
            made = Variable(block, name=var.name, dtype=var.dtype)
        made._reshape(var.shape)
        made.lod_level = stated.get(var.name, var).lod_level
    for op in frozen.ops:
        added = block.add(Operator(block, op.type, op.inputs, op.outputs, op.attrs))
        if not op.attrs.get("is_test"):
            added._name_updates()
        if op.type in _MAKE_ARRAYS:
            block.vars[op.output("Out")[0]].type = VarType.LOD_TENSOR_ARRAY
    ends.prepend_feed_ops(program, frozen.feed_names)
    ends.append_fetch_ops(program, frozen.fetch_names)
    return program
