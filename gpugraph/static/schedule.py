"""The steps of a run: which operators it needs, which go on the tape, and when values die."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpugraph.errors import ArgumentError
from gpugraph.static.operator import Operator, OpRole, Source

if TYPE_CHECKING:
    from gpugraph.static.block import Block

#: The type of the one operator that stands for a whole backward pass. Tools such as PaddleSlim
#: know the operators of gradients by this ending.
BACKWARD = "program_grad"


def needed_ops(
    ops: Sequence[Operator],
    ends: Iterable[str],
    roots: Collection[Operator] = (),
    given: Collection[str] = (),
) -> list[Operator]:
    """Those that `roots` and the last values of `ends` come from, short of what is `given`."""
    needed, kept, roots = set(ends).difference(given), [], set(roots)
    for op in reversed(ops):
        if op in roots or not needed.isdisjoint(op.writes()):
            if op.action is not None:
                op = op.action.narrowed(op, needed)
            kept.append(op)
            # A sub-block may not run, and then earlier values stay.
            if not op.sub_blocks:
                needed.difference_update(op.output_arg_names)
            needed.update(name for name in op.reads() if name not in given)
    return kept[::-1]


def pruned(
    ops: Sequence[Operator],
    ends: Iterable[str],
    roots: Collection[Operator],
    given: Collection[str],
) -> list[Operator]:
    """`needed_ops`, but to read a parameter is no reason to update it: only `roots` do that."""

    def is_update(op: Operator) -> bool:
        written = map(op.block._find_var_recursive, op.writes())
        return bool(op.role & OpRole.Optimize) and any(x and x.persistable for x in written)

    roots = set(roots)
    return needed_ops([op for op in ops if op in roots or not is_update(op)], ends, roots, given)


@dataclass(slots=True)
class Step:
    ops: list[Operator]
    #: Whether a backward pass may come through it.
    taped: bool
    #: The outputs that a backward pass has to know of.
    marks: list[str] = field(default_factory=list)
    #: The values that nothing reads afterwards.
    frees: list[str] = field(default_factory=list)


class Schedule:
    """For the global block, or its first `count` operators, with these feeds and fetches.

    A run gives what running every operator would. With `prune` it runs only `targets`, by default
    the updates, and what the fetches need; and what is fed is not computed.
    """

    def __init__(
        self,
        block: Block,
        fed: Collection[str],
        fetches: Sequence[str],
        prune: bool = False,
        targets: Collection[Operator] = (),
        count: int | None = None,
    ) -> None:
        self.block, self.fetches = block, list(fetches)
        every = block.ops[:count]
        #: The variables whose values a scope keeps.
        self.stored = stored = {var.name for var in block.program.list_vars() if var.persistable}
        if prune:
            roots = targets or [op for op in every if op.role & OpRole.Optimize]
            every = pruned(every, fetches, roots, fed)
        #: The operators that give a batch, which then counts as fed.
        self.sources = [op for op in every if isinstance(op.action, Source)]
        self.fed = {*fed, *(name for op in self.sources for name in op.output_arg_names)}
        every = [op for op in every if op not in self.sources]
        self._check_feeds(every)
        roots = [op for op in every if op.has_effect or not stored.isdisjoint(op.writes())]
        self.ops = ops = needed_ops(every, [*fetches, *stored], roots)
        written = (name for op in ops for name in op.writes())
        self.writes = [name for name in dict.fromkeys([*self.fed, *written]) if name in stored]

        self.is_mixed = any(op.amp is not None for op in ops)
        self.backwards = [x for op in ops for x in op.nested() if x.type == BACKWARD]
        stops = [set(op.attrs["stops"]) for op in self.backwards]
        #: The variables that no gradient passes, and those that one starts from or may stop at.
        self.cut = set.intersection(*stops) if stops else set()
        self.wanted = {name for op in self.backwards for name in op.input("X")}
        self.clipped = {name for op in self.backwards for name in op.attrs["clips"]}
        self.marked = self.wanted.union(*stops, self.clipped)
        self.steps = self._steps(ops)
        self._inner: dict[Block, list[Step]] = {}
        last = {
            name: step
            for step in self.steps
            for op in step.ops
            for name in op.reads() + op.writes()
        }
        for name in last.keys() - {*fetches, *self.writes}:
            last[name].frees.append(name)

    def _check_feeds(self, ops: Sequence[Operator]) -> None:
        known, variables, missing = set(self.fed), self.block.vars, []
        for reads, writes in [*((op.reads(), op.writes()) for op in ops), (self.fetches, [])]:
            missing += [
                n for n in reads if n not in known and n in variables and variables[n].is_data
            ]
            known.update(reads, writes)
        if missing := [name for name in dict.fromkeys(missing) if name not in self.stored]:
            raise ArgumentError(f"feed lacks {missing}, which the program reads")

    def _steps(self, ops: Sequence[Operator], inner: bool = False) -> list[Step]:
        passes = [i for i, op in enumerate(ops) if any(x.type == BACKWARD for x in op.nested())]
        end = len(ops) if inner else max(passes, default=-1)
        steps: list[Step] = []
        for index, op in enumerate(ops):
            action, last = op.action, steps[-1].ops if steps else None
            if action and last and last[0].action is action and action.joins(last, op):
                last.append(op)
            else:
                taped = index <= end and (index in passes or not op.role & OpRole.Optimize)
                steps.append(Step([op], taped and bool(self.backwards)))
            if index <= end:
                steps[-1].marks += [name for name in op.output_arg_names if name in self.marked]
        return steps

    def steps_of(self, block: Block) -> list[Step]:
        """For a sub-block, all of which runs."""
        if block not in self._inner:
            self._inner[block] = self._steps(block.ops, inner=True)
        return self._inner[block]
