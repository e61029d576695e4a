"""A program as its file states it, before its operators are translated into ours."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpugraph.graph.program import Op, Var

#: How deep blocks may lie in one another.
DEEPEST = 32


@dataclass(frozen=True)
class ArrayVar(Var):
    """A tensor array. The shape and type are those of an item."""


class Implied(Op):
    """An assignment that the file does not spell out, such as that of what a region yields."""


@dataclass(frozen=True, eq=False)
class Body:
    """A block that an operator has as an attribute. It may assign to the variables around it."""

    ops: list[Op]
    #: The variables that are its own.
    vars: dict[str, Var]


def bodies(op: Op) -> list[Body]:
    return [value for value in op.attrs.values() if isinstance(value, Body)]


def nested(ops: Iterable[Op]) -> Iterator[Op]:
    """The operators, and those in their blocks."""
    for op in ops:
        yield op
        for body in bodies(op):
            yield from nested(body.ops)


@dataclass(frozen=True)
class Description:
    #: "ProgramDesc" or "PIR".
    format: str
    #: The version of the Paddle that wrote it, such as 1008005; 0 if the file does not say.
    version: int
    #: The first block's operators as written, without feed and fetch. Types may be unknown to us.
    ops: list[Op]
    #: Its tensor variables. -1 marks an unknown length; temporaries may have no shape at all.
    vars: dict[str, Var]
    feeds: list[str]
    fetches: list[str]

    @property
    def stored(self) -> list[str]:
        """The variables whose values lie in parameter files, in the order of a combined file."""
        return sorted(name for name, var in self.vars.items() if var.persistable)

    def with_fetches(self, names: Sequence[str]) -> Description:
        """Only the operators and feeds that the last values of these variables need."""
        needed, kept = set(names), []
        for op in reversed(self.ops):
            inner = list(nested([op]))
            if any(needed.intersection(each.output_arg_names) for each in inner):
                kept.append(op)
                needed.update(*(each.input_arg_names for each in inner))
        feeds = [name for name in self.feeds if name in needed]
        return replace(self, ops=kept[::-1], feeds=feeds, fetches=list(names))
