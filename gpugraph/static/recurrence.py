"""The operator of `StaticRNN` and `DynamicRNN`, which runs its sub-block once for each step."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpugraph import primitives as P
from gpugraph.core.collector import collector_paused
from gpugraph.core.lod import lod_of
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ShapeError
from gpugraph.formats.paddle.recurrence import INNER, SpelledOut, pairs
from gpugraph.graph import ranking
from gpugraph.graph.control import check_unrolled
from gpugraph.graph.program import Op
from gpugraph.static.block import Block
from gpugraph.static.control import forget, is_pure, trimmed
from gpugraph.static.frame import Frame
from gpugraph.static.freezing import Freezer
from gpugraph.static.operator import Action, Operator

_ELEMENTWISE = {f"elementwise_{name}" for name in ("add", "sub", "mul", "div")}
_ARRAY_TYPES = {
    "read_from_array": "array_read",
    "write_to_array": "array_write",
    "tensor_array_to_tensor": "array_to_tensor",
}
_BY_ELEMENT = {"scale", "cast", "assign", "relu", "tanh", "sigmoid"}


def _row_inputs(op: Operator, varying: Collection[str]) -> list[str]:
    """Its inputs among `varying`, if it treats each of their rows by itself; else none."""
    names = [name for name in op.input_arg_names if name in varying]
    shapes = [op.block._var_recursive(name).shape for name in names]
    if not names or op.action or any(not shape or -1 in shape[1:] for shape in shapes):
        return []
    if op.type in ("sum", "concat"):
        holds = names == op.input_arg_names and (
            op.type == "sum" or op.attr("axis") % len(shapes[0]) > 0
        )
    elif op.type in ("lookup_table", "lookup_table_v2"):
        holds = names == op.input("Ids")
    elif names != op.input("X"):
        holds = False
    elif op.type in _ELEMENTWISE or op.type == "matmul":
        rank = len(op.block._var_recursive(op.input("Y")[0]).shape)
        if op.type == "matmul":
            holds = rank == 2 <= len(shapes[0]) and not op.attr("transpose_X")
        else:
            holds = rank < len(shapes[0]) and op.attr("axis") != 0
    elif op.type == "squeeze2":
        axes = [axis % len(shapes[0]) for axis in op.attr("axes")]
        holds = bool(axes) and 0 not in axes
    elif op.type == "softmax":
        holds = op.attr("axis") % len(shapes[0]) > 0
    else:
        holds = op.type in _BY_ELEMENT or op.type == "mul"
    return names if holds else []


class _Stages(NamedTuple):
    """A sub-block in three parts. The first and last run once, on the rows of all steps."""

    before: Block
    each: Block
    after: Block
    #: What is cut into steps for `each`, and what is joined from them afterwards.
    cut: list[str]
    joined: list[str]


def _stages(op: Operator, moves: bool) -> _Stages:
    """If it `moves`, only the operators that need the states, or that they need, run each step."""
    body: Block = op.attrs["sub_block"]
    ops, outputs = body.ops, op.attrs["step_outputs"]
    states = op.attrs["states"] + op.attrs["last"]
    writes = Counter(name for x in ops for name in x.writes())
    writes.update(inner for slot in list(INNER)[:3] for inner in op.attrs[INNER[slot]])
    movable = {
        x
        for x in ops
        if moves and is_pure(x) and not x.sub_blocks
        if all(writes[name] == (name in body.vars) for name in x.reads())
        if all(writes[name] == 1 and name in body.vars for name in x.writes())
    }
    varying, rows, before = set(writes), set(op.attrs["step_inputs"]), []
    for x in filter(movable.__contains__, ops):
        # A state or an output has to be there at each step.
        if varying.isdisjoint(x.reads()) and {*states, *outputs}.isdisjoint(x.writes()):
            varying.difference_update(x.writes())
            before.append(x)
        elif (names := _row_inputs(x, varying)) and rows.issuperset(names):
            rows.update(x.writes())
            before.append(x)
    stepped = set(states)
    each: list[Operator] = []
    after: list[Operator] = []
    for x in reversed([x for x in ops if x not in before]):
        if x in movable and stepped.isdisjoint(x.writes()) and _row_inputs(x, varying):
            after.insert(0, x)
        else:
            each.insert(0, x)
            stepped.update(x.reads())
    later = {name for x in after for name in x.writes()}
    ends = dict.fromkeys([*outputs, *(name for x in after for name in x.reads())])
    joined = [name for name in ends if name in varying and name not in later]
    blocks = [copy.copy(body) for _ in range(3)]
    for block, listed in zip(blocks, (before, each, after), strict=True):
        block.ops = listed
    return _Stages(blocks[0], blocks[1], blocks[2], sorted(rows & {*stepped, *joined}), joined)


def _steps_of(xs: Sequence[Tensor]) -> int:
    counts = {x._shape[0] if x._shape else 0 for x in xs}
    if len(counts) != 1 or 0 in counts:
        raise ShapeError(f"the inputs have {sorted(counts)} steps, expected one number above 0")
    return counts.pop()


def _as_rows(x: Tensor) -> Tensor:
    steps, rows, *rest = x._shape if len(x._shape) > 1 else (*x._shape, 1)
    return P.reshape(x, (steps * rows, *rest))


def _ours(op: Op, block: Block) -> Operator:
    """One of the operators that `SpelledOut` names as Paddle does."""
    type, inputs = _ARRAY_TYPES.get(op.type, op.type), dict(op.inputs)
    if type != op.type:
        inputs["Array"] = op.output("Out") if type == "array_write" else inputs.pop("X")
    return Operator(block, type, inputs, op.outputs, op.attrs)


class Recurrence(Action):
    """Steps along axis 0 of its inputs, or with a `RankTable` through their sequences."""

    def __init__(self) -> None:
        self._stages: weakref.WeakKeyDictionary[Block, dict[bool, _Stages]]
        self._stages = weakref.WeakKeyDictionary()

    def flow(self, op: Operator) -> Mapping[str, Collection[str]]:
        edges = {inner: [outer] for slot in list(INNER)[:3] for outer, inner in pairs(op, slot)}
        for name, new in zip(op.attrs["ex_states"], op.attrs["states"], strict=True):
            edges[name].append(new)
        return edges | {outer: [inner] for slot in op.outputs for outer, inner in pairs(op, slot)}

    def narrowed(self, op: Operator, needed: Collection[str]) -> Operator:
        made = op._copy_into(op.block)
        for slot in op.outputs:
            kept = {outer: inner for outer, inner in pairs(op, slot) if outer in needed}
            made.outputs[slot], made.attrs[INNER[slot]] = list(kept), list(kept.values())
        ends = [*needed, *made.attrs["step_outputs"], *made.attrs["last"], *op.attrs["states"]]
        made.attrs["sub_block"] = trimmed(op.attrs["sub_block"], ends, repeats=True)
        return made

    def frozen(self, op: Operator, freezer: Freezer) -> None:
        body = copy.copy(op.attrs["sub_block"])
        loop = SpelledOut(op, freezer._described, op.attrs["step_inputs"][0])
        for var in loop.variables.values():
            freezer.declare(var)
        before, first, last, after = (
            [_ours(x, body) for x in ops]
            for ops in (loop.before, loop.first, loop.last, loop.after)
        )
        body.ops = [*first, *body.ops, *last]
        freezer.extend(before)
        written = [name for name in op.writes() if name not in op.output_arg_names]
        freezer.loop(loop.condition, body, written + [x.output_arg_names[0] for x in last])
        freezer.extend(after)

    def run(self, ops: Sequence[Operator], frame: Frame) -> None:
        (op,) = ops
        table = next((frame[name] for name in op.input("RankTable")), None)
        inputs = [frame[name] for name in op.input("inputs")]
        if table is None:
            count, sizes, rows = _steps_of(inputs), None, list(map(_as_rows, inputs))
        else:
            sizes, rows = ranking.ranking(table).sizes, [ranking.packed(x, table) for x in inputs]
            if not (count := len(sizes)):
                raise ShapeError("every sequence is empty")
        # If a step is made of sequences, an operator may drop the LoD that tells them apart.
        moves, body = not any(map(lod_of, rows)), op.attrs["sub_block"]
        if moves not in (known := self._stages.setdefault(body, {})):
            known[moves] = _stages(op, moves)
        stages = known[moves]

        for name, x in zip(op.attrs["step_inputs"], rows, strict=True):
            frame.give(name, x)
        frame.run_block(stages.before)
        cut = {
            name: ranking.parts(frame[name], sizes or [frame[name]._shape[0] // count] * count)
            for name in stages.cut
        }
        for name, steps in self._repeat(op, frame, stages, cut, sizes or [-1] * count).items():
            if sizes is None and len({x._shape for x in steps}) > 1:
                raise ShapeError(f"the shape of the output {name} changes from step to step")
            frame[name] = ranking.joined(steps)
        frame.run_block(stages.after)
        for outer, inner in pairs(op, "outputs"):
            x = frame[inner]
            if table is None:
                frame[outer] = P.reshape(x, (count, x._shape[0] // count, *x._shape[1:]))
            else:
                frame[outer] = ranking.unpacked(x, table)
        forget(frame, body)

    @collector_paused()  # the tape grows by many objects, none of them garbage
    def _repeat(
        self,
        op: Operator,
        frame: Frame,
        stages: _Stages,
        cut: Mapping[str, Sequence[Tensor]],
        sizes: Sequence[int],
    ) -> dict[str, list[Tensor]]:
        """What each step gives. One of size -1 has the whole batch."""
        found: dict[str, list[Tensor]] = {name: [] for name in stages.joined}
        steps = frame.schedule.steps_of(stages.each)
        states = list(zip(op.attrs["ex_states"], op.attrs["states"], strict=True))
        firsts = pairs(op, "initial_states") + pairs(op, "static_inputs")
        carried = {inner: frame[outer] for outer, inner in firsts}
        for turn, size in enumerate(sizes):
            check_unrolled(turn)
            for name, x in carried.items():
                carried[name] = x = x if size < 0 else ranking.leading(x, size)
                frame.give(name, x)
            for name, pieces in cut.items():
                frame[name] = pieces[turn]
            frame.run(steps)
            for name, new in states:
                carried[name] = frame[new]
            for name, listed in found.items():
                listed.append(frame[name])
        frame.update((outer, frame[inner]) for outer, inner in pairs(op, "last_states"))
        return found


RECURRENCE = Recurrence()
