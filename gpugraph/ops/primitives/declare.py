"""How a primitive is declared: a kernel's name, a shape rule, and a gradient rule per argument.

A gradient rule takes the output's gradient first. The names of its other parameters say what the
tape must save for it: an argument of the primitive, `<argument>_shape`, `<argument>_dtype`, or
`out`. Rules are written in primitives, so they can be differentiated in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec

from gpugraph.backends.base import Array, Backend
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.modes import state
from gpugraph.core.tape import Edge, Node
from gpugraph.core.tensor import Tensor, wrap

P = ParamSpec("P")
Rule = Callable[..., Tensor]
#: A tensor to the callers of a primitive, and an array to its shape rule.
Operand = Any


class Spec(NamedTuple):
    """An array without its data."""

    shape: Shape
    dtype: DType


#: By kernel name. A rule takes the kernel's arguments, with anything Spec-like for the arrays.
SHAPE_RULES: dict[str, Callable[..., Spec]] = {}


class Saved:
    """A tensor as it was during the forward pass, whatever is assigned to it later."""

    __slots__ = ("array", "node")

    def __init__(self, array: Array, node: Node | None) -> None:
        self.array = array
        self.node = node


class SavedOutput(Saved):
    """Leaves out its node, which holds it: a cycle would outlive the graph's outputs."""

    __slots__ = ()


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount]


def _saver(need: str, names: Sequence[str]) -> Callable[[Sequence[Any], Array], Any]:
    if need == "out":
        return lambda args, result: SavedOutput(result, None)
    if need not in names:
        name, _, attribute = need.rpartition("_")
        owner = names.index(name)
        return lambda args, result: getattr(args[owner]._data, attribute)
    position = names.index(need)

    def save(args: Sequence[Any], result: Array) -> Any:
        value = args[position]
        return (
            Saved(value._value_on(value._place), value._node)
            if isinstance(value, Tensor)
            else value
        )

    return save


def _build(
    key: str,
    names: Sequence[str],
    rules: dict[str, Rule],
    bind: Callable[[Backend], Callable[..., Array]],
) -> Callable[..., Tensor]:
    differentiable = [
        (names.index(name), rule, [_saver(need, names) for need in _parameters(rule)[1:]])
        for name, rule in rules.items()
    ]

    def call(*args: Any) -> Tensor:
        arrays = []
        tracked = False
        for arg in args:
            if isinstance(arg, Tensor):
                place = arg._place
                tracked = tracked or arg._node is not None
                arg = arg._data
            arrays.append(arg)
        try:
            kernel = place._kernels[key]
        except KeyError:
            kernel = place._kernels[key] = bind(place._backend)
        result = kernel(*arrays)
        out = wrap(result, place)
        if tracked and state.recording:
            edges: list[Edge] = []
            for position, rule, savers in differentiable:
                node = getattr(args[position], "_node", None)
                if node is not None and not node.stopped:
                    edges.append((node, rule, savers and [save(args, result) for save in savers]))
            if edges:
                out._node = Node(result.shape, edges)
        return out

    return call


def primitive(**rules: Rule) -> Callable[[Callable[P, Spec]], Callable[P, Tensor]]:
    """Declare the primitive of the backend kernel that the decorated shape rule is named after."""

    def declare(shape_rule: Callable[P, Spec]) -> Callable[P, Tensor]:
        name = shape_rule.__name__
        SHAPE_RULES[name] = shape_rule
        return _build(name, _parameters(shape_rule), rules, lambda backend: getattr(backend, name))

    return declare


def elementwise(function: str, arguments: str, /, **rules: Rule) -> Callable[..., Tensor]:
    """Declare a broadcasting function of tensors and Python scalars."""
    names = arguments.split()
    return _build(function, names, rules, lambda backend: backend.elementwise(function, len(names)))


def chain(name: str, arguments: str, formula: Formula, /, **rules: Rule) -> Callable[..., Tensor]:
    """Declare several elementwise functions that run as one kernel."""
    return _build(
        name,
        arguments.split(),
        rules,
        lambda backend: lambda *operands: backend.fused(operands, formula),
    )
