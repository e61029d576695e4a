"""Keeps in a file the sizes that a trace computes, and checks of what it assumed.

Paddle has no assertion, but a reshape to more elements is an error in every release.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import rewrite
from gpugraph.graph.conditions import checked
from gpugraph.graph.program import Op, Program
from gpugraph.graph.size_ops import SizeOps
from gpugraph.graph.sizes import Assumption, Dim
from gpugraph.ops.declare import OPERATORS

_IMAGE = ("out_d", "out_h", "out_w")
#: The types in which Paddle reads a constant's value, or a factor, from a tensor.
_ANY_WIDTH = (VarType.FP32, VarType.FP64, VarType.INT32, VarType.INT64)


def _with_size_inputs(
    op: Op, bindings: Sequence[Assumption], sizes: SizeOps, dtype: VarType
) -> tuple[Op, list[Assumption]]:
    """`op` with tensors for its bound attributes, and the bindings that it has no slot for."""
    declared, attrs = OPERATORS[op.type], op.all_attrs()
    expressions = {a.use[1:]: a.expression for a in bindings if a.use}
    # A slot for a list comes last, and so wins over one for a vector.
    slots = sorted(
        (s for s in declared.inputs if s.name in declared.overrides), key=lambda s: s.many
    )
    by_attribute = {declared.overrides[slot.name]: slot for slot in slots}
    inputs, passed = dict(op.inputs), set()
    typed = _ANY_WIDTH if op.type in ("fill_constant", "scale") else (VarType.FP32,)
    for name in dict.fromkeys(name for name, _ in expressions):
        kind, slot = declared.attributes[name], by_attribute.get(name)
        if name in _IMAGE:
            sides = _IMAGE if op.type == "trilinear_interp" else _IMAGE[1:]
            inputs["OutSize"] = [
                sizes.vector([expressions.get((n, None), attrs[n]) for n in sides])
            ]
        elif slot is None or (kind == "float" and dtype not in typed):
            continue
        elif kind == "Sequence[int]":
            items = [expressions.get((name, i), n) for i, n in enumerate(attrs[name])]
            inputs[slot.name] = [*map(sizes.number, items)] if slot.many else [sizes.vector(items)]
            # Paddle takes its static shapes from the attribute.
            attrs[name] = [-1 if (name, i) in expressions else n for i, n in enumerate(attrs[name])]
        else:
            number = sizes.number(
                expressions[name, None], dtype if kind == "float" else VarType.INT32
            )
            inputs[slot.name] = [number]
            if op.type == "top_k":  # Paddle holds the attribute against the input all the same
                attrs[name] = 1
        passed.add(name)
    left = [a for a in bindings if a.use and a.use.attribute not in passed]
    return replace(op, inputs=inputs, attrs=attrs), left


def _with_bias_added(op: Op, bias: Assumption, sizes: SizeOps, dtype: VarType) -> Op:
    """`scale` has no slot for its bias, so a sum follows it."""
    (out,) = op.output("Out")
    scaled = sizes.twin(out)
    sizes.ops.append(replace(op._renamed({out: scaled}), attrs={**op.attrs, "bias": 0.0}))
    addends = {"X": [scaled], "Y": [sizes.number(bias.expression, dtype)]}
    return Op("elementwise_add", addends, op.outputs)


def guarded(program: Program, computed: bool) -> Program:
    """`program`, with operators in place of its assumptions.

    Bindings become inputs of their operators, if `computed` and there is a slot, and else checks.
    """
    variables = dict(program.global_block().vars)
    sizes = SizeOps(variables)
    assumptions = [a for a in program._assumptions if not (a.use and computed)]
    for op in program.ops:
        if computed and (bindings := program._bindings(op)):
            dtype = variables[op.output_arg_names[0]].dtype
            op, left = _with_size_inputs(op, bindings, sizes, dtype)
            if op.type == "scale" and op.attr("bias_after_scale") and dtype in _ANY_WIDTH and left:
                op = _with_bias_added(op, left.pop(), sizes, dtype)
            assumptions += left
        sizes.ops.append(op)
    conditions = {sizes.holds(a): a.line for a in assumptions}
    # Fetches keep their names, so what made them makes twins now.
    twins = {name: sizes.twin(name) for name in program.fetch_names if conditions}
    ops = [op._renamed(twins) for op in sizes.ops]
    ops += [checked(twin, name, conditions) for name, twin in twins.items()]
    for expression, value, *_ in assumptions:
        if isinstance(expression, Dim) and expression.variable in program.feed_names:
            shape = [*variables[expression.variable].shape]
            shape[expression.axis] = value
            variables[expression.variable] = replace(
                variables[expression.variable], shape=(*shape,)
            )
    return Program._assemble(
        ops, variables.values(), program._weights, program._feeds, program.fetch_names, []
    )


@rewrite("check")
def _check(b: Builder, op: Op) -> bool:
    (x,), (out,) = op.input("X"), op.output("Out")
    if not b.rank(x):
        raise Inexpressible("a file cannot check what a trace assumed on a result without axes")

    shape = b.emit("shape", x)
    for condition in op.input("Cond"):
        wrong = b.cast(b.emit("logical_not", condition), VarType.INT32)
        shape = b.emit("elementwise_add", shape, b.emit("reshape2", wrong, shape=[1]))
    b.emit("reshape2", x, shape, out=out)
    return True
