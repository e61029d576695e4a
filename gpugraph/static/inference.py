"""What is known of one operator's results while a program is built: shapes, and gradient paths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from gpugraph.backends.layout import DType, Shape
from gpugraph.backends.precision import is_float
from gpugraph.core import tape
from gpugraph.core.modes import switched
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, Error, ShapeError
from gpugraph.graph.recorder import UnknownValueError
from gpugraph.graph.shapes import Inference, static
from gpugraph.ops.declare import OPERATORS, Operator, members
from gpugraph.static.variable import Variable

#: Stand-ins for an unknown length. They have many divisors, and no small multiple in common.
_PROBES = 720, 1680


class Described(NamedTuple):
    """An input or a result. Its shape is None if not even the rank is known."""

    shape: Shape | None
    dtype: DType
    #: The elements of an input that stands for a plain number.
    items: tuple[int, ...] | None = None


#: For each slot, its members.
Slots = tuple[tuple[Described, ...], ...]
Attrs = tuple[tuple[str, Hashable], ...]
#: A member of a slot, by their positions.
Position = tuple[int, int]


def _frozen(value: Any) -> Any:
    # With the type, since 1, 1.0 and True are equal as keys.
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else _Typed(value)


class _Typed:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value) if isinstance(self.value, Hashable) else 0

    def __eq__(self, other: Any) -> bool:
        same_type = isinstance(other, _Typed) and type(self.value) is type(other.value)
        return same_type and (self.value == other.value) is True


def _thawed(value: Any) -> Any:
    return list(map(_thawed, value)) if isinstance(value, tuple) else value.value


def _key(inputs: Sequence[Sequence[Variable]], attrs: Mapping[str, Any]) -> tuple[Slots, Attrs]:
    described = tuple(
        tuple(Described(x._shape if x._has_shape else None, x._dtype, x._numbers) for x in slot)
        for slot in inputs
    )
    return described, tuple((name, _frozen(value)) for name, value in attrs.items())


def _run(
    declared: Operator, inputs: Slots, attrs: Attrs, taped: bool = False
) -> tuple[list[list[Tensor]], list[Sequence[Tensor]]]:
    """The inputs and the results, by slot, of a call on arrays without data."""
    inference = Inference()
    call = inference._by_rule(declared) or declared.call
    tensors: list[list[Tensor]] = []

    def attempt() -> Any:
        tensors[:] = [[] for _ in inputs]
        for i, slot in enumerate(inputs):
            for k, (shape, dtype, items) in enumerate(slot):
                known = None if items is None else np.array(items, dtype)
                inference.give(name := f"{i} {k}", shape or (), dtype, known)
                tensors[i].append(x := inference.values[name])
                x.stop_gradient = not (taped and is_float(dtype))
        given = (
            None if not xs else xs if slot.many else xs[0]
            for slot, xs in zip(declared.inputs, tensors, strict=False)
        )
        return call(*given, **{name: _thawed(value) for name, value in attrs})

    with switched(place=inference.place, tracer=None, recording=taped, amp=None, capture=None):
        returned = inference.lengths.search(attempt)
    return tensors, [members(slot, value) for slot, value in declared.results(returned)]


def _shapes(declared: Operator, inputs: Slots, attrs: Attrs) -> Slots:
    _, results = _run(declared, inputs, attrs)
    return tuple(tuple(Described(static(x._shape), x._dtype) for x in slot) for slot in results)


def _mapped(slots: Slots, change: Callable[[Shape | None], Shape | None]) -> Slots:
    return tuple(tuple(x._replace(shape=change(x.shape)) for x in slot) for slot in slots)


def _probed(declared: Operator, inputs: Slots, attrs: Attrs) -> Slots:
    """For a formula that needs numbers: the lengths that are the same at two sizes."""

    def at(size: int) -> Slots:
        return _shapes(declared, _sized(inputs, size), attrs)

    try:
        return _common(list(map(at, _PROBES)))
    except UnknownValueError:
        # It reads sizes or a setting from a tensor of unknown length, which must be short.
        if found := _possible(
            lambda guess: _shapes(declared, guess, attrs), _shortened(declared, inputs)
        ):
            return _common(found)
        raise


def _sized(inputs: Slots, size: int) -> Slots:
    return _mapped(inputs, lambda shape: tuple(size if n < 0 else n for n in shape or ()))


def _shortened(declared: Operator, inputs: Slots) -> Iterator[Slots]:
    """With a few lengths for the optional inputs, or for all if none is."""
    optional = [slot.optional for slot in declared.inputs[: len(inputs)]]
    for size in range(1, 7):
        slots = zip(optional, _sized(inputs, size), inputs, strict=True)
        yield tuple(short if is_read or not any(optional) else own for is_read, short, own in slots)


def _ranked(inputs: Slots) -> Iterator[Slots]:
    for rank in range(1, 6):
        yield _mapped(inputs, lambda shape, rank=rank: (-1,) * rank if shape is None else shape)  # type: ignore[misc]


def _possible(infer: Callable[[Slots], Slots], guesses: Iterator[Slots]) -> list[Slots]:
    found = []
    for guess in guesses:
        with suppress(ShapeError, ArgumentError, UnknownValueError):
            found.append(infer(guess))
    return found


def _common(outcomes: Sequence[Slots]) -> Slots:
    """What holds of the results in each of several outcomes."""

    def common(*each: Described) -> Described:
        shapes = [x.shape for x in each if x.shape is not None]
        if len(shapes) < len(each) or len(set(map(len, shapes))) > 1:
            return Described(None, each[0].dtype)
        lengths = zip(*shapes, strict=True)
        return Described(tuple(n[0] if len(set(n)) == 1 else -1 for n in lengths), each[0].dtype)

    return tuple(tuple(map(common, *slots)) for slots in zip(*outcomes, strict=True))


@functools.lru_cache(maxsize=4096)
def _results(type: str, inputs: Slots, attrs: Attrs) -> Slots:
    declared = OPERATORS[type]
    if any(x.shape is None for slot in inputs for x in slot):
        if found := _possible(lambda guess: _results(type, guess, attrs), _ranked(inputs)):
            return _common(found)
        raise ShapeError("an input has no shape yet; write to the variable before reading it")
    try:
        return _shapes(declared, inputs, attrs)
    except (TypeError, UnknownValueError) as error:
        # A plain TypeError is a free length where a number must be.
        if isinstance(error, Error) and not isinstance(error, UnknownValueError):
            raise
        return _probed(declared, inputs, attrs)


def results(
    declared: Operator, inputs: Sequence[Sequence[Variable]], attrs: Mapping[str, Any]
) -> Slots:
    """The members of each output slot. Raises what the operator would for any lengths."""
    try:
        found = _results(declared.type, *_key(inputs, attrs))
    except Error as error:
        raise error.about(declared.type) from None
    if declared.type == "reshape2" and -1 in (*inputs[0][0].shape, *(found[0][0].shape or ())):
        # Programs pass on the -1 that Paddle leaves here, even where the length would follow.
        wanted = attrs.get("shape", ())
        if -1 in wanted and not (inputs[1:] and inputs[1]):
            return _mapped(found, lambda shape: shape and _unknown_at(shape, wanted.index(-1)))
    return found


def _unknown_at(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], -1, *shape[axis + 1 :])


@functools.lru_cache(maxsize=4096)
def _flow(type: str, inputs: Slots, attrs: Attrs) -> dict[Position, list[Position]] | None:
    declared = OPERATORS[type]
    if declared.result is not None:
        return None
    try:
        given, made = _run(declared, inputs, attrs, taped=True)
    except (Error, TypeError, UnknownValueError):
        return None
    if any(cast(Any, x._place._backend).skipped for slot in made for x in slot):
        return None  # the steps that were left out are missing from the tape
    leaves = {x._node: (i, k) for i, slot in enumerate(given) for k, x in enumerate(slot)}
    return {
        (i, k): [leaves[node] for node in tape._history([x._node], ()) if node in leaves]
        for i, slot in enumerate(made)
        for k, x in enumerate(slot)
        if x._node is not None
    }


def flow(
    declared: Operator, inputs: Sequence[Sequence[Variable]], attrs: Mapping[str, Any]
) -> dict[Position, list[Position]] | None:
    """For each result, the inputs that its gradient reaches. None if only a run can tell."""
    return _flow(declared.type, *_key(inputs, attrs))
