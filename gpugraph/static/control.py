"""Branches and loops: operators whose sub-blocks write to the variables around them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from gpugraph import primitives as P
from gpugraph.core.lod import lod_of, with_lod
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentTypeError, ShapeError
from gpugraph.graph.control import check_unrolled
from gpugraph.graph.recorder import RecordingPlace, UnknownValueError
from gpugraph.ops.declare import OPERATORS
from gpugraph.static.block import Block
from gpugraph.static.builder import Values
from gpugraph.static.frame import Frame
from gpugraph.static.freezing import Freezer
from gpugraph.static.operator import Action, Operator
from gpugraph.static.program import current_block
from gpugraph.static.schedule import needed_ops
from gpugraph.static.variable import Variable

#: A plan computes the branches that are not taken too, if their results have no more bytes in all.
_MOST_SPARE_BYTES = 2**20


@contextmanager
def sub_block() -> Iterator[Block]:
    """A new block inside the current one, which takes the operators until the `with` ends."""
    parent = current_block()
    program, before = parent.program, parent.program.current_block_idx
    block = program._create_block(parent.idx)
    try:
        with switched(block=None if state.block is None else block):
            yield block
    finally:
        program.current_block_idx = before


def variable_like(block: Block, like: Variable) -> Variable:
    """A new variable of `block`, for values such as those of `like`."""
    var = Variable(block)
    var._describe_like(like)
    return var


def copy_to(target: Variable, source: Variable) -> None:
    """Append an assignment, of a tensor or an array, that leaves the declared shapes alone."""
    block = current_block()
    names = [block.own(x).name for x in (source, target)]
    block.add(Operator(block, "assign", {"X": names[:1]}, {"Out": names[1:]}))


def copy_all_to(targets: Sequence[Variable], sources: Sequence[Variable]) -> None:
    """All at once, since they may swap. A length that changes is unknown from then on."""
    pairs = [(x, y) for x, y in zip(targets, sources, strict=True) if x is not y]
    changed, held = {target.name for target, _ in pairs}, []
    for target, source in pairs:
        if source.name in changed:
            copy_to(copied := variable_like(current_block(), source), source)
        held.append((target, copied if source.name in changed else source))
    for target, source in held:
        copy_to(target, source)
        widen(target, source)


def widen(var: Variable, other: Variable) -> None:
    """Let the shape of `var` describe the values of `other` too, as far as it can."""
    if var.type != other.type:
        raise ArgumentTypeError(f"of {var.name} and {other.name}, only one is a tensor array")
    if not var._has_shape:
        var._describe_like(other)
    elif len(var.shape) == len(other.shape) and not var.is_data and not var.persistable:
        var._reshape([m if m == n else -1 for m, n in zip(var.shape, other.shape, strict=True)])


def _must_run(op: Operator) -> bool:
    found = map(op.block._find_var_recursive, op.writes())
    return op.has_effect or any(var is not None and var.persistable for var in found)


def trimmed(block: Block, needed: Collection[str], repeats: bool = False) -> Block:
    """`block` with only what `needed` takes. If it `repeats`, a turn also serves the next."""
    ends, roots = set(needed), list(filter(_must_run, block.ops))
    while True:
        ops = needed_ops(block.ops, ends, roots)
        read = {name for op in ops for name in op.reads() if name not in block.vars}
        if not repeats or read <= ends:
            break
        ends |= read
    made = copy.copy(block)
    made.ops = ops
    return made


def forget(frame: Frame, block: Block) -> None:
    """Free the values of a block that has ended."""
    for name, var in block.vars.items():
        if not var._persistable:
            frame.pop(name, None)


def _one_element(x: Tensor) -> Tensor:
    if x._shape.count(1) != len(x._shape):
        raise ShapeError(f"the condition has shape {list(x._shape)}, expected one element")
    return x


def _holds(condition: Tensor) -> bool:
    return bool(_one_element(condition)._host().item())


def is_pure(op: Operator) -> bool:
    """Whether running it more or less often changes nothing but its outputs."""
    if op.action is not None:
        return isinstance(op.action, Values | Branches)
    return not (OPERATORS[op.type].updates or op.has_attr("seed"))


def _left_by(block: Block, frame: Frame, names: Sequence[str]) -> dict[str, Tensor]:
    """What the block would write to those variables, which keep their values."""
    before = {name: frame[name] for name in names if name in frame}
    frame.run_block(block)
    forget(frame, block)
    after = {name: frame.pop(name) for name in names if name in frame}
    frame.update(before)
    return after


def _either(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x is y:
        return x
    if (x._shape, x._dtype, lod_of(x)) != (y._shape, y._dtype, lod_of(y)):
        raise UnknownValueError("the branches give different shapes")
    if any(type(z) is not Tensor or z._node is not None for z in (x, y)):
        # A gradient of 0 would not keep a NaN out that comes from the branch that is not taken.
        raise UnknownValueError("a branch gives an array, or takes a gradient")
    mask = P.reshape(_one_element(condition), (1,) * len(x._shape))
    return with_lod(P.where(mask, x, y), lod_of(x))


class Branches(Action):
    """Runs the sub-block of the first `Cond` that holds. One more sub-block is the default."""

    def narrowed(self, op: Operator, needed: Collection[str]) -> Operator:
        made = op._copy_into(op.block)
        made.attrs.update({name: trimmed(block, needed) for name, block in op.attrs.items()})
        return made

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        conditions, blocks = [frame[name] for name in op.inputs["Cond"]], [*op.attrs.values()]
        for index, block in enumerate(blocks):
            try:
                is_taken = index == len(conditions) or _holds(conditions[index])
            except UnknownValueError:
                if not all(map(is_pure, op.nested())):
                    raise
                return self._select(op, index, frame)
            if is_taken:
                frame.run_block(block)
                return forget(frame, block)

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        freezer.branches(op.input("Cond"), op.sub_blocks, op.writes())

    def _select(self, op: Operator, first: int, frame: Frame) -> None:
        """If-conversion: a plan runs every branch, and keeps the results of the one to take."""
        assert isinstance(frame.place, RecordingPlace)
        conditions = [frame[name] for name in op.inputs["Cond"][first:]]
        blocks, names = op.sub_blocks[first:], op.writes()
        # Stored values come in here, so that each branch starts from the same ones.
        frame.update({name: frame[name] for name in op.reads() if name in frame.schedule.stored})
        recorded = frame.place.recorder.values
        start = len(recorded)
        results = [_left_by(block, frame, names) for block in blocks]
        if sum(value.nbytes for value in recorded[start:]) > _MOST_SPARE_BYTES:
            raise UnknownValueError("the branches are too large to run them all")
        results += [{}] * (len(conditions) + 1 - len(blocks))
        for name in names:
            *cases, value = (each[name] if name in each else frame[name] for each in results)
            for condition, case in reversed(list(zip(conditions, cases, strict=True))):
                value = _either(condition, case, value)
            frame[name] = value


BRANCHES = Branches()


def append_branches(conditions: Sequence[Variable], blocks: Sequence[Block]) -> Operator:
    parent = current_block()
    names = ["sub_block", *(f"sub_block_{i}" for i in range(1, len(blocks)))]
    inputs = {"Cond": [parent.own(x).name for x in conditions]}
    attrs = dict(zip(names, blocks, strict=True))
    return parent.add(Operator(parent, "conditional_block", inputs, {}, attrs, BRANCHES))


class Cases:
    """Gathers branches one by one, between which the block around them goes on."""

    def __init__(self) -> None:
        self._conditions: list[Variable] = []
        self._op: Operator | None = None

    def add(self, condition: Variable | None, block: Block) -> None:
        """Without a condition, it is the default."""
        blocks = [] if self._op is None else self._reopened(self._op)
        self._conditions += [] if condition is None else [condition]
        self._op = append_branches(self._conditions, [*blocks, block])

    def _reopened(self, op: Operator) -> list[Block]:
        """The earlier branches move behind what has followed them, if that changes nothing."""
        parent, index = op.block, op.idx
        reads, writes = set(op.reads()), set(op.writes())
        if all(
            writes.isdisjoint(x.reads()) and (reads | writes).isdisjoint(x.writes())
            for x in parent.ops[index + 1 : parent._end]
        ):
            parent._remove_op(index)
            if parent._cursor is not None:
                parent._cursor -= 1
            return op.sub_blocks
        size = len(parent.ops)
        with parent.building(index):
            either: Any = functools.reduce(OPERATORS["logical_or"].call, self._conditions)
            self._conditions = [OPERATORS["assign"].call(either)]
        if parent._cursor is not None:
            parent._cursor += len(parent.ops) - size
        with sub_block() as nothing:
            return [nothing]


class Loop(Action):
    """Runs its sub-block for as long as `Condition` holds."""

    def narrowed(self, op: Operator, needed: Collection[str]) -> Operator:
        made = op._copy_into(op.block)
        ends = [*needed, *op.input("Condition")]
        made.attrs["sub_block"] = trimmed(op.attrs["sub_block"], ends, repeats=True)
        return made

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        (condition,), body = op.inputs["Condition"], op.attrs["sub_block"]
        for turn in count():
            if not _holds(frame[condition]):
                break
            check_unrolled(turn)
            frame.run_block(body)
        forget(frame, body)

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        freezer.loop(op.input("Condition")[0], op.attrs["sub_block"], op.writes())


LOOP = Loop()


def append_loop(condition: Variable, body: Block, is_test: bool = False) -> Operator:
    parent = current_block()
    inputs = {"Condition": [parent.own(condition).name]}
    attrs = {"sub_block": body, "is_test": is_test}
    return parent.add(Operator(parent, "while", inputs, {}, attrs, LOOP))
