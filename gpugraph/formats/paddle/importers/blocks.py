"""Turns blocks, which assign to the variables around them, into programs that return values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpugraph.formats.paddle.description import ArrayVar, Body, bodies, nested
from gpugraph.formats.paddle.importers.builder import ImportedVar, Step, Unsupported
from gpugraph.formats.paddle.importers.node import refuse_unread
from gpugraph.graph.program import Op

if TYPE_CHECKING:
    from gpugraph.formats.paddle.importers.translation import _Translation

_CONDITIONS = ("Cond", "Condition")


@dataclass(frozen=True)
class Inner:
    """An inner program whose variables have no names yet."""

    steps: list[Step]
    feeds: list[ImportedVar]
    fetches: list[ImportedVar]


def made_by(steps: Sequence[Step]) -> list[ImportedVar]:
    return [x for step in steps for values in step.outputs.values() for x in values]


def read_by(ops: Sequence[Op]) -> set[str]:
    """A block's own operators say what it reads; its owner's slots may list more, or less."""
    return {
        name
        for op in nested(ops)
        for slot, names in op.inputs.items()
        if slot in _CONDITIONS or not bodies(op)
        for name in names
    }


def _written_outside(body: Body) -> Iterator[str]:
    for op in body.ops:
        inner = [name for each in bodies(op) for name in _written_outside(each)]
        kept = op.input("Mean") + op.input("Variance")  # batch norm lists them as outputs
        for name in inner if bodies(op) else op.output_arg_names:
            if name not in body.vars and name not in kept:
                yield name


def _before(t: _Translation, name: str) -> ImportedVar:
    """The value of a variable that a block may write. One that has none yet gets a stand-in."""
    var = t._declared(name)
    if isinstance(t.current.get(name), ImportedVar) or isinstance(var, ArrayVar):
        return t._read(name)
    shape = [1] * max(len(var.shape), 1)
    value = t.g.op("fill_constant", shape=shape, dtype=int(var.dtype))
    value.numbers, value.scalar = None, t.has_scalars and not var.shape
    return value


def _translated(
    t: _Translation, body: Body, start: Mapping[str, ImportedVar]
) -> tuple[list[Step], list[ImportedVar]]:
    """The block's steps, and what it leaves in the variables of `start`."""
    outside = t.g.steps, t.current, t.variables
    t.g.steps, t.variables = [], t.variables.new_child(body.vars)
    t.current = {name: x for name, x in t.current.items() if name not in body.vars} | dict(start)
    try:
        for op in body.ops:
            t._translate(op)
        return t.g.steps, [t._read(name) for name in start]
    finally:
        t.g.steps, t.current, t.variables = outside


def _captured(
    parts: Sequence[tuple[list[Step], list[ImportedVar]]], own: Sequence[ImportedVar]
) -> list[ImportedVar]:
    """What the steps read or return, and do not make."""
    made, used = set(own), []
    for steps, results in parts:
        made.update(made_by(steps))
        used += [x for step in steps for values in step.inputs.values() for x in values] + results
    return [x for x in dict.fromkeys(used) if x not in made]


def either(choices: Sequence[ImportedVar]) -> ImportedVar:
    """A new value that describes any of `choices`. Where they disagree, the first counts."""
    first = next((x for x in choices if x.shape), choices[0])
    if len({x.array for x in choices}) > 1:
        raise Unsupported("it gives either a tensor or a tensor array")
    alike = [x.shape for x in choices if x.rank == first.rank]
    shape = tuple(ns[0] if len(set(ns)) == 1 else -1 for ns in zip(*alike, strict=True))
    return replace(first, shape=shape, name=None, numbers=None)


def translate(t: _Translation, op: Op) -> None:
    """`while`, `conditional_block`, or PIR's `if`, which has a second block."""
    blocks, loops = bodies(op), op.type == "while"
    if op.type == "recurrent":
        raise Unsupported("it is not as StaticRNN writes it")
    settings = {k: v for k, v in op.attrs.items() if not isinstance(v, Body)}
    settings.pop("skip_eager_deletion_vars", None)
    if not (settings.pop("is_scalar_condition", False) or op.type in ("while", "if")):
        raise Unsupported("its condition is a whole tensor, and only one truth value is supported")
    refuse_unread([], settings)
    conditions = [name for slot in _CONDITIONS for name in op.input(slot)]
    if len(conditions) != 1:
        raise Unsupported(f"it has {len(conditions)} conditions")
    written = dict.fromkeys(name for body in blocks for name in _written_outside(body))
    for name in sorted(read_by([op]) | (t.wanted & written.keys())):
        if t._declared(name).persistable:
            t._read(name)  # out here, where later operators see it too
    if loops and conditions[0] not in written:
        raise Unsupported("it never changes its condition")
    wanted = [name for name in written if name in t.wanted and name not in t.stored]
    condition = t._read(conditions[0])
    before = {name: _before(t, name) for name in (conditions if loops else []) + wanted}
    if loops:
        states = [either([x]) for x in before.values()]
        steps, results = _translated(t, blocks[0], dict(zip(before, states, strict=True)))
        captured = _captured([(steps, results)], states)
        inputs = {"State": list(before.values()), "X": captured}
        attrs = {"body": Inner(steps, states + captured, results)}
        outputs = list(map(either, zip(results, states, strict=True)))
    else:
        parts = [_translated(t, body, before) for body in [*blocks, Body([], {})][:2]]
        captured = _captured(parts, [])
        inputs = {"Cond": [condition], "X": captured}
        then, otherwise = (Inner(steps, captured, results) for steps, results in parts)
        attrs = {"then": then, "otherwise": otherwise}
        outputs = list(map(either, zip(then.fetches, otherwise.fetches, strict=True)))
    if outputs:
        t.g.steps.append(Step("loop" if loops else "if", inputs, {"Out": outputs}, attrs))
    t.current.update(zip(before, outputs, strict=True))
