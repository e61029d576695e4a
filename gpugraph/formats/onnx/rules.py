"""The operators that are written directly, and not by way of their formulas.

A rule takes the graph, the operator's inputs and all of its attributes. It returns the results,
or None to leave this use to the formula. An attribute that a tensor overrides holds Lengths if it
is of integers, and is a Value without axes if it is a float.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*types: str) -> Callable[[F], F]:
    def declare(function: F) -> F:
        RULES.update(dict.fromkeys(types, function))
        return function

    return declare
