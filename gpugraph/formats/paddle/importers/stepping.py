"""What `StaticRNN`, `DynamicRNN` and `IfElse` leave in a file."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.description import Body, Description, nested
from gpugraph.formats.paddle.importers.arrays import ARRAY_ADAPTERS
from gpugraph.formats.paddle.importers.builder import Builder, ImportedVar, Step
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, renamed
from gpugraph.formats.paddle.recurrence import SpelledOut
from gpugraph.graph import ranking  # noqa: F401 (it declares the operators)
from gpugraph.graph.control import RANKING_OPERATORS
from gpugraph.graph.program import Op, Var
from gpugraph.ops.declare import OPERATORS

renamed("rnn_memory_helper", "assign", "dtype")


@adapter(*RANKING_OPERATORS)
def _ranking(g: Builder, n: Node) -> Result:
    declared = OPERATORS[n.type]
    inputs = {slot.name: n.input(slot.name) for slot in declared.inputs}
    attrs = {name: n.get(name, "int", 0) for name in declared.attributes}
    if n.type == "lod_rank_table":
        shape, dtype = (0,), VarType.FP32
    elif n.type == "max_sequence_len":
        shape, dtype = (1,), VarType.INT64
    else:
        x = inputs.get("InTrue") or inputs["X"]
        shape, dtype = (-1, *x.shape[1:]), x.dtype  # type: ignore[assignment]
    is_array = n.type == "lod_tensor_to_array"
    outputs = {s.name: [ImportedVar(shape, dtype, array=is_array)] for s in declared.outputs}
    g.steps.append(Step(n.type, {slot: [x] for slot, x in inputs.items()}, outputs, attrs))
    return outputs


ARRAY_ADAPTERS["array_to_lod_tensor"] = _ranking


def _is_plain_recurrence(op: Op) -> bool:
    """Any other is refused where it is translated."""
    states = op.input("initial_states"), op.attrs.get("ex_states"), op.attrs.get("states")
    agree = all(isinstance(x, list) and len(x) == len(states[0]) for x in states)
    return agree and bool(op.input("inputs")) and not op.attrs.get("reverse")


def _plain(ops: Sequence[Op], variables: ChainMap[str, Var], masks: set[str]) -> Iterator[Op]:
    """The block's own variables, which come first, gain those of the new operators."""
    for op in ops:
        if not isinstance(body := op.attrs.get("sub_block"), Body):
            yield op
            continue
        inside = variables.new_child(dict(body.vars))
        inner, own = list(_plain(body.ops, inside, masks)), dict(inside.maps[0])
        if op.type == "recurrent" and _is_plain_recurrence(op):
            names = {"step_inputs": op.input("inputs"), "step_outputs": op.output("outputs")}
            outside = {name: variables[name] for name in op.input("inputs") if name in variables}
            known = inside.new_child(outside)
            loop = SpelledOut(
                Op(op.type, op.inputs, op.outputs, {**op.attrs, **names}),
                lambda name, known=known: known.get(name) or Var(name, (), VarType.FP32),  # type: ignore[misc]
                f"recurrent_{len(variables)}",
            )
            variables.update(loop.variables)
            turn = Body([*loop.first, *inner, *loop.last], own)
            yield from loop.before
            yield Op("while", {"Condition": [loop.condition]}, {}, {"sub_block": turn})
            yield from loop.after
        elif not op.attrs.get("is_scalar_condition", True) and masks.issuperset(op.input("Cond")):
            variables.update(own)  # a block of an IfElse, which always runs
            yield from inner
        else:
            yield replace(op, attrs={**op.attrs, "sub_block": Body(inner, own)})


def with_plain_blocks(description: Description) -> Description:
    """With no blocks but those of loops and branches."""
    every = list(nested(description.ops))
    masks = {name for op in every if op.type == "split_lod_tensor" for name in op.input("Mask")}
    if not masks and all(op.type != "recurrent" for op in every):
        return description
    variables = dict(description.vars)
    ops = list(_plain(description.ops, ChainMap(variables), masks))
    return replace(description, ops=ops, vars=variables)
