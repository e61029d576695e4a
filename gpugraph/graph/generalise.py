"""Finds by shape inference what a trace leaves free, and what it bakes in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gpugraph.backends.layout import Shape
from gpugraph.core.lines import Line
from gpugraph.graph.program import Op, Program, Var
from gpugraph.graph.shapes import Inference, static
from gpugraph.graph.sizes import Assumption, evaluate
from gpugraph.graph.symbolic import Atom, Extent, is_fixed, same

_BATCH = "@batch"


def _rebuilt(
    program: Program, ops: Sequence[Op], variables: Sequence[Var], assumptions: Sequence[Assumption]
) -> Program:
    ends = program._feeds, program._fetches
    return Program._assemble(ops, variables, program._weights, *ends, assumptions)


def _plain_reshape(op: Op, inference: Inference, sizes: dict[int, Extent]) -> Op:
    """With 0 and -1 in place of the computed `sizes` that they can stand for, which are removed."""
    shape, own = op.attr("shape"), inference.shape(op.input("X")[0])
    for axis in [axis for axis, n in sizes.items() if same([n], own[axis : axis + 1])]:
        shape[axis] = 0
        del sizes[axis]
    if len(sizes) == 1 and -1 not in shape:
        shape[sizes.popitem()[0]] = -1
    return replace(op, attrs={**op.attrs, "shape": shape})


def simplify(program: Program) -> Program:
    """`program`, without the assumptions and computed sizes that no shape of the feeds needs."""
    if not program._assumptions:
        return program
    variables = program.global_block().vars
    free = {name: (-1,) * len(variables[name].shape) for name in program.feed_names}
    inference = Inference.of(program, free)
    kept = [a for a in program._assumptions if not a.use and not inference.proves(a)]
    ops = []
    for op in program.ops:
        bound = [a for a in program._bindings(op) if not inference.proves(a)]
        if bound and op.type == "reshape2" and len(op.input_arg_names) == 1:
            items: dict[Any, Assumption] = {a.use.item: a for a in bound if a.use}
            sizes = {item: inference.length(a) for item, a in items.items()}
            op = _plain_reshape(op, inference, sizes)
            bound = [items[item] for item in sizes]
        ops.append(op)
        kept += bound
    return _rebuilt(program, ops, program.list_vars(), kept)


class _Batched(NamedTuple):
    inference: Inference
    #: The operators that work at one batch size only.
    baking: list[Op]
    complete: bool


def _keeps_batch_by_number(op: Op, inference: Inference, traced: Mapping[str, Var]) -> bool:
    """Whether a reshape keeps the batch axis by naming its traced length."""
    if op.type != "reshape2" or len(op.input_arg_names) > 1:
        return False
    (x,), target = op.input("X"), op.attr("shape")
    return target[:1] == [*traced[x].shape[:1]] and not is_fixed(*inference.shape(x)[:1])


def _infer_batched(program: Program, batched: Sequence[str], size: int) -> _Batched:
    """The `batched` feeds have the batch on their first axis of length `size`."""
    inference, variables = Inference(), program.global_block().vars
    batch = inference.lengths.atom(Atom("axis", _BATCH, 0))
    feeds: dict[str, list[Extent]] = {n: [*variables[n].shape] for n in program.feed_names}
    for name in batched:
        if size in feeds[name]:
            feeds[name][feeds[name].index(size)] = batch
    inference.start(program, feeds)
    baking, complete = [], True
    for op in program.ops:
        bindings = program._bindings(op)
        needs = inference.attempt(op, variables, bindings) or ()
        # An equality in the batch size alone, such as `batch - 2 == 0`, has one solution.
        alone = batch.terms[0][0]
        pins = any({atoms for atoms, _ in claim.terms} <= {(), alone} for claim in needs)
        complete &= not pins
        if pins or (not bindings and _keeps_batch_by_number(op, inference, variables)):
            baking.append(op)
    return _Batched(inference, baking, complete)


def _bakes_batch(assumption: Assumption, inference: Inference, size: int) -> bool:
    """Whether it fails for a batch that is several times as large."""
    larger: dict[str, Shape] = {_BATCH: (3 * max(size, 1),)}
    with suppress(KeyError, ZeroDivisionError):  # a length that depends on values
        shapes = {
            name: tuple(inference.lengths.evaluate(n, larger) for n in inference.shape(name))
            for name in assumption.variables
        }
        return evaluate(assumption.expression, shapes) != assumption.value
    return False


def free_batch(program: Program, lines: Mapping[str, Line]) -> tuple[Program, list[Line]]:
    """`program` with -1 for the lengths that follow the batch size, and the lines that bake it in.

    The batch size is the first length of the first feed. Other feeds are taken to have it on their
    first axis of that length, unless the operators then fail and do not otherwise. `lines` says
    where each variable was made.
    """
    variables, feeds = program.global_block().vars, program.feed_names
    size = next((variables[name].shape[0] for name in feeds if variables[name].shape), -1)
    found = _infer_batched(program, feeds, size)
    if not found.complete and len(feeds) > 1:
        alone = _infer_batched(program, feeds[:1], size)
        # Two inputs may clash only because the guess at their batch axes was wrong.
        found = alone if alone.complete else found._replace(baking=[])
    inference = found.inference
    baked = [lines[op.output_arg_names[0]] for op in found.baking[:1]]
    baked += [
        a.line for a in program._assumptions if not a.use and _bakes_batch(a, inference, size)
    ]
    described = [
        replace(var, shape=shape)
        if len(shape := static(inference.shape(name))) == len(var.shape)
        else var
        for name, var in variables.items()
    ]
    return _rebuilt(program, program.ops, described, program._assumptions), [*dict.fromkeys(baked)]
