"""Cuts a program to other outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.graph.program import Program


def checked_names(fetch_names: Sequence[str]) -> list[str]:
    names = [fetch_names] if isinstance(fetch_names, str) else fetch_names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"fetch_names is {names!r}, expected a list of variables' names")
    if not names:
        raise ArgumentError("fetch_names is empty, expected the name of at least one variable")
    return list(names)


def require_variables(names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known))
            advice = f"; the closest are {', '.join(map(repr, close))}" if close else ""
            raise ArgumentError(f"the program has no variable {name!r} to fetch{advice}")


def with_fetches(program: Program, fetch_names: Sequence[str] | None) -> Program:
    """What computes those variables, with only the inputs that they need."""
    if fetch_names is None:
        return program
    names, variables = checked_names(fetch_names), program.global_block().vars
    require_variables(names, variables)

    def cut(feeds: Collection[str]) -> Program:
        kept = {name: keys for name, keys in program._feeds.items() if name in feeds}
        return Program._assemble(
            program.ops, variables.values(), program._weights, kept, names, program._assumptions
        )

    return cut(cut(()).global_block().vars)
