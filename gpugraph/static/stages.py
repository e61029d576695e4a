"""A run on several places, cut into programs that each run on every place or on the first.

Training has two: the forward and backward pass on each place, and then one update. Only the last
stage writes to the scope, so a run that fails on any place has changed nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from gpugraph.errors import UnsupportedError
from gpugraph.static import gradient_sums as sums
from gpugraph.static.operator import Operator, OpRole
from gpugraph.static.program import Program
from gpugraph.static.schedule import BACKWARD, Schedule, needed_ops
from gpugraph.static.variable import Variable


@dataclass
class Stage:
    program: Program
    is_on_every_place: bool
    #: What it takes of the feeds and of earlier stages' results, and else reads from a scope.
    reads: list[str]
    #: The persistable variables that it changes as plain ones, so that it must be fed them.
    borrowed: list[str]
    #: What it takes from every place, each as `shared_name`.
    gathered: list[str]
    results: list[str]


def shared_name(name: str, place: int) -> str:
    return f"{name}@PLACE{place}"


def _uses(op: Operator) -> list[str]:
    """A sub-block may not run, and `feed` only checks, so what they write may stay as it was."""
    return op.reads() + op.writes() if op.sub_blocks or op.type == "feed" else op.reads()


def _with_sums(schedule: Schedule) -> Iterator[Operator]:
    block, sparse = schedule.block, sums.sparse_tables(schedule.block.program)
    for op in schedule.ops:
        yield op
        pairs = sums.parameter_gradients(op) if sums.is_training_pass(op) else {}
        for name, grad in pairs.items():
            if grad not in op.output("Grad"):
                continue
            if name in sparse:
                parts = [f"{grad}@IDS", f"{grad}@ROWS"]
                yield sums.call(block, "ids_and_rows", [grad], parts, sums.ids_and_rows)
                total = partial(sums.total_of_rows, block.var(name).shape)
                yield sums.call(block, sums.PLACE_SUM, parts, [grad], total)
            else:
                yield sums.call(block, sums.PLACE_SUM, [grad], [grad], sums.total)


def update_settings(schedule: Schedule) -> set[str]:
    """The feeds that persist or steer the update, such as a rate. They had better be the same."""
    ops = schedule.ops
    grads = {name for op in schedule.backwards for name in op.output_arg_names}
    updates = needed_ops(ops, [], [op for op in ops if op.role & OpRole.Optimize], grads)
    return schedule.fed & schedule.stored.union(*(op.reads() for op in updates))


def _is_for_every_place(op: Operator, differing: Collection[str]) -> bool:
    if op.type in (sums.PLACE_SUM, sums.RANK_SUM):
        return False
    draws = not op.role & OpRole.Optimize and any(x.has_attr("seed") for x in op.nested())
    is_own = draws or op.has_effect or sums.is_training_pass(op)
    return is_own or any(name in differing for name in _uses(op))


def _depths(ops: Sequence[Operator], on_every_place: Collection[Operator]) -> list[int]:
    """How many stages follow each operator's, which is as late as can be. Odd ones are for all."""
    read_at: dict[str, int] = defaultdict(int)
    written_at: dict[str, int] = defaultdict(int)
    depths = []
    for op in reversed(ops):
        # A backward pass takes its other values from the tape, even if an update has come since.
        reads = op.input("Target") + op.input("TargetGrad") if op.type == BACKWARD else _uses(op)
        writes = op.writes()
        depth = max([0, *(read_at[n] for n in writes), *(written_at[n] for n in reads + writes)])
        if op in on_every_place:
            depth += 1 - depth % 2
        elif op.type in (sums.PLACE_SUM, sums.RANK_SUM):
            depth += depth % 2
        for name in reads:
            read_at[name] = max(read_at[name], depth)
        written_at.update(dict.fromkeys(writes, depth))
        depths.append(depth)
    return depths[::-1]


def _check_tapes(ops: Sequence[Operator], depths: Sequence[int], stored: Collection[str]) -> None:
    made_at: dict[str, int] = {}
    for op, depth in zip(ops, depths, strict=True):
        path = op.attrs["path"] if op.type == BACKWARD else ()
        if cut := [name for name in path if made_at.get(name, depth) != depth]:
            raise UnsupportedError(
                f"the gradient built at {op.line} passes through {min(cut)}, which an earlier "
                "update also needs; run this program on one place, or split it in two"
            )
        made_at.update((name, depth) for name in op.writes() if name not in stored)


def _program(schedule: Schedule, ops: Sequence[Operator], count: int) -> Program:
    program = schedule.block.program._with_ops(ops)
    block = program.global_block()
    for op in block.ops:
        if op.type == sums.PLACE_SUM:
            op.inputs["X"] = [shared_name(x, i) for i in range(count) for x in op.input("X")]
        for name in op.input_arg_names + op.output_arg_names:
            if name not in block.vars:
                Variable(block, name=name)
    for inner in program.blocks[1:]:
        for var in [var for var in inner.vars.values() if var.persistable]:
            inner.vars.pop(var.name)._copy_into(block)
    return program


class Stages(list[Stage]):
    """For `count` places, where the variables named in `differing` start with their own values."""

    def __init__(self, schedule: Schedule, differing: Collection[str], count: int) -> None:
        ops, stored = list(_with_sums(schedule)), schedule.stored
        #: The variables that end with a value for each place.
        self.differing = set(differing)
        on_every_place = set()
        for op in ops:
            if _is_for_every_place(op, self.differing):
                on_every_place.add(op)
                self.differing.update(op.writes())
            else:
                self.differing.difference_update(op.writes())
        depths = _depths(ops, on_every_place)
        _check_tapes(ops, depths, stored)
        needed = set(schedule.fetches)
        for depth in sorted({0, *depths}):
            own = [op for op, at in zip(ops, depths, strict=True) if at == depth]
            gathered = [x for op in own if op.type == sums.PLACE_SUM for x in op.input("X")]
            reads, written = dict[str, None](), dict[str, None]()
            for op in own:
                if op.type != sums.PLACE_SUM:
                    reads.update((name, None) for name in _uses(op) if name not in written)
                written.update(dict.fromkeys(op.writes()))
            program = _program(schedule, own, count)
            if depth:
                for name in stored.intersection(written):
                    program.global_block().var(name).persistable = False
                borrowed = [name for name in reads if name in stored and name in written]
                results = [name for name in written if name in needed or name in stored]
            else:
                borrowed, results = [], [x for x in written if x in needed and x not in stored]
                # Feeding it what the others have written puts that in the scope with the rest.
                reads.update(dict.fromkeys(schedule.writes))
            self.insert(0, Stage(program, depth % 2 == 1, list(reads), borrowed, gathered, results))
            needed.update(reads, gathered)
