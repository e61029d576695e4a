"""The table of rewrites, which spell out the operators that the target would compute otherwise.

A rewrite returns False to leave its operator as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpugraph.formats.paddle.exporters.builder import Builder
from gpugraph.graph.program import Op

Rewrite = Callable[[Builder, Op], bool]
REWRITES: dict[str, Rewrite] = {}
#: A position past the end of any axis.
END = 2**31 - 1


def rewrite(*types: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(types, function))
        return function

    return register


def input_and_output(op: Op) -> tuple[str, str]:
    """The input and the output of an operator that has one of each."""
    return op.input_arg_names[0], op.output_arg_names[0]


def with_attributes(b: Builder, op: Op, **attrs: object) -> bool:
    """The rewrite that only changes these attributes."""
    b.add(replace(op, attrs={**op.attrs, **attrs}))
    return True


def broadcast(b: Builder, x: str, other: str, axis: int = -1) -> str:
    """`x`, broadcast against `other`."""
    return b.emit("elementwise_add", x, b.emit("fill_any_like", other, value=0.0), axis=axis)
