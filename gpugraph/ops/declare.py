"""How a Paddle operator is declared: its type, its slots, and a formula over primitives.

The formula's positional parameters are the input slots in order; its keyword-only parameters are
the attributes, with their types and defaults (`lambda_` stands for `lambda`). A slot ending in `*`
holds a list, and one ending in `?` may be None. A formula returns new tensors, one value per output
slot. It also runs on arrays without data, so it reads a tensor's values only where they decide the
size of its result.

Paddle lets some attributes be given as tensors, in slots such as `ShapeTensor`. Those slots follow
the formula's own, and the formula sees their values as the attribute.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from gpugraph.backends.precision import BFLOAT16, HALVES
from gpugraph.core.dtypes import FLOAT32, FLOAT64, VarType
from gpugraph.core.modes import outside_guard, state
from gpugraph.core.narrowing import Narrowing
from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners, reporting
from gpugraph.errors import ArgumentTypeError, DTypeError, Error, PlaceError, ShapeError
from gpugraph.ops import checks, mixing
from gpugraph.ops.facts import Facts

F = TypeVar("F", bound=Callable[..., Any])
_BFLOAT16 = BFLOAT16.num


@dataclass(frozen=True)
class Slot:
    name: str
    many: bool
    optional: bool


@dataclass(frozen=True)
class Operator(Facts):
    type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    #: Each attribute's type, as annotated, and the defaults of those that have one.
    attributes: dict[str, str]
    defaults: dict[str, Any]
    #: Output slots that, when they are not None, replace the value of an input slot.
    updates: dict[str, str]
    #: Input slots whose values replace an attribute. Of two for one attribute, the later wins.
    overrides: dict[str, str]
    formula: Callable[..., Any]
    call: Callable[..., Any]

    @functools.cached_property
    def lod_slots(self) -> list[str]:
        first = [slot.name for slot in self.inputs[:1]]
        return first if self.shares_lod is None else self.shares_lod.split()

    def results(self, returned: Any) -> Iterator[tuple[Slot, Any]]:
        """Each output slot with what a call returned for it."""
        return zip(self.outputs, returned if len(self.outputs) > 1 else [returned], strict=True)


OPERATORS: dict[str, Operator] = {}


def _slots(text: str) -> tuple[Slot, ...]:
    return tuple(Slot(word.rstrip("*?"), "*" in word, "?" in word) for word in text.split())


def members(slot: Slot, value: Any) -> Sequence[Any]:
    """A slot's value as a list."""
    return [] if value is None else value if slot.many else [value]


def numbers_in(name: str, tensors: Sequence[Tensor], count: int | None = None) -> list[Any]:
    """The values of some small tensors, in one flat list."""
    found = [number for x in tensors for number in x._host().ravel().tolist()]
    if count is not None and len(found) != count:
        raise ShapeError(f"{name} has {len(found)} elements, expected {count}")
    return found


class Building:
    """Outside a guard, `append(declared, inputs, attrs)` takes a call. static/ provides it."""

    append: Callable[..., Any] | None = None


def check_inputs(declared: Operator, inputs: Sequence[Any], place: Place) -> bool:
    """Returns whether any of them is bfloat16."""
    found = False
    for slot, value in zip(declared.inputs, inputs, strict=False):
        if value is None and slot.optional:
            continue
        name = f"{declared.type}: {slot.name}"
        if slot.many and not (isinstance(value, list | tuple) and value):
            raise ArgumentTypeError(f"{name} must be a list of one or more Tensors")
        for x in value if slot.many else [value]:
            checks.tensor(name, x)
            if x._place is not place:
                raise PlaceError(
                    f"{name} is on {x._place}, expected the guard's {place}; create it inside "
                    "this guard, or copy it with to_variable(x.numpy())"
                )
            found |= x._data.dtype.num == _BFLOAT16
    return found


def _checked(
    declared: Operator, run: Callable[..., Any], inputs: Sequence[Any], place: Place
) -> Callable[..., Any]:
    """Check the inputs, and give `run` the casts that they need."""
    casts = check_inputs(declared, inputs, place) or state.amp is not None
    return functools.partial(mixing.run, declared, run) if casts else run


def _downcast_float64(type: str, inputs: Sequence[Any]) -> list[Any] | None:
    """The inputs with float64 as float32, if they mix the two and that is permitted."""
    tensors = [x for value in inputs for x in _flat(value) if isinstance(x, Tensor)]
    wide = [x for x in tensors if x._dtype == FLOAT64]
    single = {FLOAT32} if state.amp is None else HALVES | {FLOAT32}
    if not wide or any(x.persistable for x in wide) or all(x._dtype not in single for x in tensors):
        return None
    if not Narrowing.permits(type):
        return None
    convert = OPERATORS["cast"].call
    made = {id(x): convert(x, in_dtype=VarType.FP64, out_dtype=VarType.FP32) for x in wide}
    return [
        [made.get(id(x), x) for x in value] if _flat(value) is value else made.get(id(value), value)
        for value in inputs
    ]


def _flat(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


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


def _taking_lambda(formula: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any, **attrs: Any) -> Any:
        if "lambda" in attrs:
            attrs["lambda_"] = attrs.pop("lambda")
        return formula(*inputs, **attrs)

    return run


def applying_overrides(declared: Operator, run: Callable[..., Any]) -> Callable[..., Any]:
    own = len(declared.inputs) - len(declared.overrides)

    def overridden(*inputs: Any, **attrs: Any) -> Any:
        for slot, value in zip(declared.inputs[own:], inputs[own:], strict=False):
            if tensors := members(slot, value):
                name = declared.overrides[slot.name]
                if declared.attributes[name].startswith("Sequence"):
                    attrs[name] = numbers_in(slot.name, tensors)
                else:
                    (attrs[name],) = numbers_in(slot.name, tensors, 1)
        return run(*inputs[:own], **attrs)

    return overridden


def operator(
    type: str,
    inputs: str = "X",
    outputs: str = "Out",
    updates: dict[str, str] | None = None,
    overrides: dict[str, str] | None = None,
    **facts: Any,
) -> Callable[[F], F]:
    """Declare an operator. The result checks its inputs, runs the formula, and can be traced."""
    ins, outs = _slots(inputs), _slots(outputs)
    own, has_lists = len(ins), any(slot.many for slot in ins)
    replaced = {slot.rstrip("*"): name for slot, name in (overrides or {}).items()}
    ins += _slots(" ".join(f"{slot}?" for slot in overrides or ()))

    def declare(formula: F) -> F:
        pairs = [
            ([s.name for s in outs].index(output), [s.name for s in ins].index(target))
            for output, target in (updates or {}).items()
        ]
        run = _applying_updates(formula, pairs) if pairs else formula

        @functools.wraps(formula)
        def call(*inputs: Any, **attrs: Any) -> Any:
            if (place := state.place) is None:
                if Building.append is None:
                    raise outside_guard(type)
                return Building.append(declared, inputs, attrs)
            chosen = run if len(inputs) <= own else overridden
            if has_lists or state.amp is not None:
                chosen = _checked(declared, chosen, inputs, place)
            else:
                for x in inputs:
                    if (
                        not isinstance(x, Tensor)
                        or x._place is not place
                        or x._data.dtype.num == _BFLOAT16
                    ):
                        chosen = _checked(declared, chosen, inputs, place)
                        break
            if listeners:
                chosen = reporting(declared, chosen)
            try:
                if state.tracer is None:
                    return chosen(*inputs, **attrs)
                return state.tracer.run(declared, chosen, inputs, attrs)
            except Error as error:
                if isinstance(error, DTypeError):
                    if state.tracer is None and (name := mixing.bfloat16_attribute(attrs)):
                        return mixing.to_bfloat16(call(*inputs, **attrs | {name: VarType.FP32}))
                    if narrow := _downcast_float64(type, inputs):
                        return call(*narrow, **attrs)
                error.about(type)
                raise

        code = formula.__code__
        names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        if "lambda_" in names:
            run = _taking_lambda(run)
        declared = OPERATORS[type] = Operator(
            type,
            ins,
            outs,
            {name.rstrip("_"): formula.__annotations__[name] for name in names},
            {name.rstrip("_"): value for name, value in (formula.__kwdefaults__ or {}).items()},
            updates or {},
            replaced,
            formula,
            call,
            **facts,
        )
        overridden = applying_overrides(declared, run)
        return cast(F, call)

    return declare
