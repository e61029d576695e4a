"""How a primitive is declared: a kernel's name, a shape rule, and a gradient rule per argument.

A gradient rule takes the output's gradient first. The names of its other parameters say what the
tape must save for it: an argument of the primitive, `<argument>_shape`, `<argument>_dtype`, or
`out`. Rules are written in primitives, so they can be differentiated in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, cast

from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.calls import Kind, Rule, Shared, build, parameters

P = ParamSpec("P")
#: A tensor to the callers of a primitive, and an array to its shape rule.
Operand = Any


class Spec(NamedTuple):
    """An array without its data."""

    shape: Shape
    dtype: DType


#: By kernel name. A rule takes the kernel's arguments, with anything Spec-like for the arrays.
#: For a kernel with several results it gives a list, nested as they are, with None for one that is
#: not asked for.
SHAPE_RULES: dict[str, Callable[..., Any]] = {}


def primitive(
    *, view: bool = False, **rules: Rule
) -> Callable[[Callable[P, Spec]], Callable[P, Tensor]]:
    """Declare the primitive of the backend kernel that the decorated shape rule is named after.

    Its tensors are the parameters annotated `Operand`. A `view` shares its operand's memory.
    """
    operand: Kind = "viewed" if view else "tensor"

    def declare(shape_rule: Callable[P, Spec]) -> Callable[P, Tensor]:
        name, types = shape_rule.__name__, shape_rule.__annotations__
        # A product's shape does not depend on the epilogue that may follow its arguments.
        count, rule = len(parameters(shape_rule)), cast(Callable[..., Spec], shape_rule)
        SHAPE_RULES[name] = lambda *args: rule(*args[:count])
        kinds: dict[str, Kind] = {
            each: operand if types[each] == "Operand" else "setting"
            for each in parameters(shape_rule)
        }
        return build(name, kinds, rules, lambda backend: getattr(backend, name))

    return declare


def _broadcasting(arguments: str) -> dict[str, Kind]:
    return dict.fromkeys(arguments.split(), "tensor or number")


def elementwise(function: str, arguments: str, /, **rules: Rule) -> Callable[..., Tensor]:
    """Declare a broadcasting function of tensors and Python scalars."""
    kinds = _broadcasting(arguments)
    return build(function, kinds, rules, lambda backend: backend.elementwise(function, len(kinds)))


def chain(
    name: str, arguments: str, formula: Formula, shared: Shared | None = None, /, **rules: Rule
) -> Callable[..., Tensor]:
    """Declare several elementwise functions that run as one kernel."""
    kinds = _broadcasting(arguments)
    return build(name, kinds, rules, lambda backend: backend.chained(formula), shared)
