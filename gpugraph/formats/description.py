"""A program as its file states it, before its operators are translated into ours."""

from __future__ import annotations

from dataclasses import dataclass

from gpugraph.graph.program import Op, Var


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
