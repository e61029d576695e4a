"""How a Paddle operator is declared: its type, its slots, and a formula over primitives.

The formula's positional parameters are the input slots in order; its keyword-only parameters are
the attributes, with their types and defaults. A slot ending in `*` holds a list, and one ending
in `?` may be None. A formula returns new tensors, one value per output slot, and never reads a
tensor's values, since it also runs on arrays without data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from gpugraph.core.modes import outside_guard, state
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentTypeError, Error, PlaceError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Slot:
    name: str
    many: bool
    optional: bool


@dataclass(frozen=True)
class Operator:
    type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    #: Each attribute's type, as annotated, and the defaults of those that have one.
    attributes: dict[str, str]
    defaults: dict[str, Any]
    #: Output slots that, when they are not None, replace the value of an input slot.
    updates: dict[str, str]
    formula: Callable[..., Any]
    call: Callable[..., Any]

    def results(self, returned: Any) -> Iterator[tuple[Slot, Any]]:
        """Each output slot with what a call returned for it."""
        return zip(self.outputs, returned if len(self.outputs) > 1 else [returned], strict=True)


OPERATORS: dict[str, Operator] = {}


def _slots(text: str) -> tuple[Slot, ...]:
    return tuple(Slot(word.rstrip("*?"), "*" in word, "?" in word) for word in text.split())


def members(slot: Slot, value: Any) -> Sequence[Any]:
    """A slot's value as a list."""
    return value if slot.many else [] if value is None else [value]


def _check_inputs(declared: Operator, inputs: Sequence[Any], place: Place | None) -> None:
    if place is None:
        raise outside_guard(declared.type)
    for slot, value in zip(declared.inputs, inputs, strict=False):
        if value is None and slot.optional:
            continue
        name = f"{declared.type}: {slot.name}"
        if slot.many and not (isinstance(value, list | tuple) and value):
            raise ArgumentTypeError(f"{name} must be a list of one or more Tensors")
        for x in value if slot.many else [value]:
            if not isinstance(x, Tensor):
                raise ArgumentTypeError(
                    f"{name} must be a Tensor, got {type(x).__name__}; make one with to_variable"
                )
            if x._place is not place:
                raise PlaceError(
                    f"{name} is on {x._place}, expected the guard's {place}; create it inside "
                    "this guard, or copy it with to_variable(x.numpy())"
                )


def _applying_updates(
    formula: Callable[..., Any], pairs: list[tuple[int, int]]
) -> Callable[..., Any]:
    def run(*inputs: Any, **attrs: Any) -> Any:
        results = list(formula(*inputs, **attrs))
        for output, target in pairs:
            if results[output] is not None:
                inputs[target]._assign(results[output]._data)
                results[output] = inputs[target]
        return tuple(results)

    return run


def operator(
    type: str, inputs: str = "X", outputs: str = "Out", updates: dict[str, str] | None = None
) -> Callable[[F], F]:
    """Declare an operator. The result checks its inputs, runs the formula, and can be traced."""
    ins, outs = _slots(inputs), _slots(outputs)
    has_lists = any(slot.many for slot in ins)

    def declare(formula: F) -> F:
        pairs = [
            ([s.name for s in outs].index(output), [s.name for s in ins].index(target))
            for output, target in (updates or {}).items()
        ]
        run = _applying_updates(formula, pairs) if pairs else formula

        @functools.wraps(formula)
        def call(*inputs: Any, **attrs: Any) -> Any:
            place = state.place
            if has_lists or place is None:
                _check_inputs(declared, inputs, place)
            else:
                for x in inputs:
                    if not isinstance(x, Tensor) or x._place is not place:
                        _check_inputs(declared, inputs, place)
                        break
            try:
                if state.tracer is None:
                    return run(*inputs, **attrs)
                return state.tracer.run(declared, run, inputs, attrs)
            except Error as error:
                if not str(error).startswith(f"{type}:"):
                    error.args = (f"{type}: {error}",)
                raise

        code = formula.__code__
        names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        declared = OPERATORS[type] = Operator(
            type,
            ins,
            outs,
            {name: formula.__annotations__[name] for name in names},
            formula.__kwdefaults__ or {},
            updates or {},
            formula,
            call,
        )
        return cast(F, call)

    return declare
