"""How a primitive is declared: a kernel's name, a shape rule, and a gradient rule per argument.

A gradient rule takes the output's gradient first. The names of its other parameters say what the
tape must save for it: an argument of the primitive, `<argument>_shape`, `<argument>_dtype`, or
`out`. Rules are written in primitives, so they can be differentiated in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.tensor import Tensor
from gpugraph.ops.primitives.calls import Rule, build, parameters

P = ParamSpec("P")
#: A tensor to the callers of a primitive, and an array to its shape rule.
Operand = Any


class Spec(NamedTuple):
    """An array without its data."""

    shape: Shape
    dtype: DType


#: By kernel name. A rule takes the kernel's arguments, with anything Spec-like for the arrays.
SHAPE_RULES: dict[str, Callable[..., Spec]] = {}


def primitive(**rules: Rule) -> Callable[[Callable[P, Spec]], Callable[P, Tensor]]:
    """Declare the primitive of the backend kernel that the decorated shape rule is named after."""

    def declare(shape_rule: Callable[P, Spec]) -> Callable[P, Tensor]:
        name = shape_rule.__name__
        SHAPE_RULES[name] = shape_rule
        return build(name, parameters(shape_rule), rules, lambda backend: getattr(backend, name))

    return declare


def elementwise(function: str, arguments: str, /, **rules: Rule) -> Callable[..., Tensor]:
    """Declare a broadcasting function of tensors and Python scalars."""
    names = arguments.split()
    return build(function, names, rules, lambda backend: backend.elementwise(function, len(names)))


def chain(name: str, arguments: str, formula: Formula, /, **rules: Rule) -> Callable[..., Tensor]:
    """Declare several elementwise functions that run as one kernel."""
    return build(name, arguments.split(), rules, lambda backend: backend.chained(formula))
