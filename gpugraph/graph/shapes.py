"""Shape inference: operators run on a place whose arrays have free lengths, and no data.

Two lengths are equal only where that follows from the formulas, and a free length is never taken
for 1 or any other number, unless the operator would fail otherwise. Even then, the operators after
it do not take it so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Backend
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32, numpy_dtype
from gpugraph.core.modes import switched
from gpugraph.core.places import CPUPlace, Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import Error
from gpugraph.graph.control import CONTROL_OPERATORS
from gpugraph.graph.program import Op, Program, Var, run_op
from gpugraph.graph.recorder import UnknownValueError
from gpugraph.graph.sizes import Assumption, bind, evaluate
from gpugraph.graph.symbolic import Atom, Claim, Extent, Length, Lengths, is_fixed, same
from gpugraph.ops.declare import OPERATORS, Operator, applying_overrides
from gpugraph.primitives.declare import SHAPE_RULES, Spec
from gpugraph.primitives.lengths import Span

#: The most elements of a tensor whose values are followed, since they may be lengths.
FEW = 64
#: The kernels that keep or compute lengths, on arrays of Python objects.
_ON_LENGTHS: dict[str, Callable[..., Any]] = {
    "reshape": np.reshape,
    "broadcast_to": np.broadcast_to,
    "concat": np.concatenate,
    "slice": lambda x, index: x[np.ix_(*index)],
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "to_int32": np.copy,
    "to_int64": np.copy,
}


class _Generic(Lengths):
    """Lengths that are in no special relation, unless an operator demands one."""

    def first_answer(self, claim: Claim) -> bool:
        return not claim.equality and super().first_answer(claim)

    def may_be_zero(self, n: Length) -> bool:
        self.assumed.pop(Claim(max(n.terms, (-n).terms), True), None)
        return super().may_be_zero(n)

    def fraction(self) -> Length:
        """It can only be an operand, which no shape depends on."""
        return self.fresh(signed=True)

    def fresh(self, signed: bool = False) -> Length:
        return self.atom(Atom("item", len(self.atoms), None, signed))


@dataclass(eq=False)
class Shaped:
    """Stands in for an array."""

    shape: tuple[Extent, ...]
    dtype: DType
    #: The elements, if they are few and known. With free lengths among them, they are objects.
    items: NDArray[Any] | None = None


def _is_few(shape: Sequence[Extent]) -> bool:
    return is_fixed(*shape) and math.prod(max(n, 1) for n in shape) <= FEW


def _arrays(args: Iterable[Any]) -> list[Shaped]:
    nested = (arg if isinstance(arg, list) else [arg] for arg in args)
    return [x for arg in nested for x in arg if isinstance(x, Shaped)]


def _items(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_items, arg))
    return arg.items if isinstance(arg, Shaped) else arg


class _Kernels:
    """Stands in for a backend."""

    def __init__(self, lengths: _Generic) -> None:
        self._lengths = lengths
        self._broadcasts: dict[frozenset[Any], Length] = {}
        #: Whether a formula has stated a result's shape in place of computing it.
        self.skipped = False

    def _known(self, out: Shaped, kernel: str, args: Sequence[Any], *settings: Any) -> Shaped:
        """`out`, with its elements if they follow from those of the arguments."""
        arrays = _arrays(args)
        if not _is_few(out.shape) or any(x.items is None for x in arrays):
            return out
        if kernel == "slice" and any(type(positions) is Span for positions in args[1]):
            return out
        operands = _items(list(args))
        if is_fixed(*args) and all(cast(Any, x.items).dtype != object for x in arrays):
            backend = CPUPlace()._backend
            call = backend.elementwise(kernel, *settings) if settings else getattr(backend, kernel)
            out.items = call(*operands)
        elif kernel in _ON_LENGTHS and out.dtype.kind == "i":
            operands = [np.array(x, object) if isinstance(x, Length) else x for x in operands]
            out.items = np.asarray(_ON_LENGTHS[kernel](*operands), object)
        return out

    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        if kernel not in SHAPE_RULES:
            raise AttributeError(kernel)

        def call(*args: Any) -> Any:
            found = SHAPE_RULES[kernel](*args)
            if not isinstance(found, Spec):
                return tuple(Shaped(*spec) for spec in found)
            return (
                self._known(Shaped(*found), kernel, args)
                if kernel in _ON_LENGTHS
                else Shaped(*found)
            )

        return call

    def offers(self, *_: Any) -> bool:
        return False

    def _broadcast(self, lengths: Sequence[Extent]) -> Extent:
        free = {n.terms: n for n in lengths if isinstance(n, Length)}
        fixed = next((n for n in lengths if is_fixed(n) and n != 1), 1)
        if fixed != 1 or not free:
            return fixed
        if len(free) == 1:
            return next(iter(free.values()))
        # Either of two free lengths may turn out to be 1.
        if (key := frozenset(free)) not in self._broadcasts:
            self._broadcasts[key] = self._lengths.fresh()
        return self._broadcasts[key]

    def fused(self, operands: Sequence[Any], formula: Formula) -> Shaped:
        shapes = [x.shape for x in _arrays(operands)]
        rank = max(map(len, shapes))
        aligned = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        _, dtype = formula.dtypes([getattr(x, "dtype", None) for x in operands])[-1]
        out = Shaped(tuple(map(self._broadcast, aligned)), dtype)
        if not formula.is_single:
            return out
        return self._known(out, formula.steps[0].function, operands, len(operands))

    def elementwise(self, function: str, arity: int) -> Callable[..., Shaped]:
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Shaped]:
        return lambda *operands: self.fused(operands, formula)

    def empty(self, shape: Shape, dtype: DType) -> Shaped:
        self.skipped = True
        return Shaped(tuple(shape), np.dtype(dtype))

    def positions(self, count: Length, dtype: DType) -> Shaped:
        return Shaped((count,), dtype)

    def numbers(self, lengths: Sequence[Extent], dtype: DType) -> Shaped:
        return Shaped((len(lengths),), np.dtype(dtype), np.array(lengths, object))

    def full(self, shape: Shape, value: Any, dtype: DType) -> Shaped:
        out = Shaped(tuple(shape), dtype)
        if _is_few(shape) and is_fixed(value):
            out.items = CPUPlace()._backend.full(shape, value, dtype)
        elif _is_few(shape) and dtype.kind == "i":
            out.items = np.broadcast_to(np.array(value, object), shape)
        return out

    def from_host(self, values: NDArray[Any]) -> Shaped:
        return Shaped(values.shape, values.dtype, values if _is_few(values.shape) else None)

    def to_host(self, x: Shaped) -> NDArray[Any]:
        """A few values that are not known come as free lengths."""
        if x.items is not None:
            return x.items
        if not _is_few(x.shape):
            raise UnknownValueError("the size of its result depends on the values of the inputs")
        unknown = [self._lengths.fresh(signed=True) for _ in range(math.prod(x.shape))]
        return np.array(unknown, object).reshape(x.shape)


class _SymbolicPlace(Place):
    _infers_shapes = True

    def __init__(self, lengths: _Generic) -> None:
        self._backend = cast(Backend, _Kernels(lengths))

    def _draw(self, shape: Shape, seed: int | None) -> Shaped:
        return Shaped(shape, FLOAT32)


def static(shape: Sequence[Extent]) -> Shape:
    """With -1 for each free length, as variables and files state it."""
    return tuple(int(n) if is_fixed(n) else -1 for n in shape)


class Inference:
    """The shapes of some variables, in `values`, and of the results of operators on them."""

    def __init__(self) -> None:
        self.lengths = _Generic()
        self.place = _SymbolicPlace(self.lengths)
        self.values: dict[str, Tensor] = {}

    @classmethod
    def of(cls, program: Program, feeds: Mapping[str, Shape]) -> Inference:
        """For a whole program, on feeds of these shapes, in which -1 is free."""
        inference = cls()
        inference.start(program, feeds)
        for op in program.ops:
            inference.attempt(op, program.global_block().vars, program._bindings(op))
        return inference

    def start(self, program: Program, feeds: Mapping[str, Sequence[Extent]]) -> None:
        for name, shape in feeds.items():
            self.give(name, shape, numpy_dtype(program.global_block().vars[name].dtype))
        for var in program.all_parameters():
            weight = program._weights.get(var.name)
            holds_sizes = (
                weight is not None and weight._dtype.kind == "i" and _is_few(weight._shape)
            )
            items = cast(Tensor, weight)._host() if holds_sizes else None
            shape = var.shape if weight is None else weight._shape
            self.give(var.name, shape, numpy_dtype(var.dtype), items)

    def give(
        self, name: str, shape: Sequence[Extent], dtype: DType, items: NDArray[Any] | None = None
    ) -> None:
        """A negative length is free."""
        lengths = tuple(
            self.lengths.atom(Atom("axis", name, axis)) if is_fixed(n) and n < 0 else n
            for axis, n in enumerate(shape)
        )
        self.values[name] = wrap(Shaped(lengths, dtype, items), self.place)

    def shape(self, name: str) -> tuple[Extent, ...]:
        return self.values[name]._shape

    def same(self, first: str, second: str) -> bool:
        return same(self.shape(first), self.shape(second))

    def _shapes(self, assumptions: Iterable[Assumption]) -> dict[str, Any]:
        return {name: self.shape(name) for a in assumptions for name in a.variables}

    def length(self, assumption: Assumption) -> Extent:
        """The value of a trace's expression over lengths."""
        return evaluate(assumption.expression, self._shapes([assumption]))

    def proves(self, assumption: Assumption) -> bool:
        """Whether what a trace assumed holds for any free lengths."""
        self.lengths.assumed = {}
        found = self.length(assumption)
        return is_fixed(found) and found == assumption.value and not self.lengths.assumed

    def _by_rule(self, declared: Operator) -> Callable[..., Any] | None:
        """What runs in place of an operator that has a rule for its results."""
        if (result := declared.result) is None:
            return None
        return applying_overrides(
            declared, lambda *x, **attrs: self._tensors(result(*x, **declared.defaults | attrs))
        )

    def _tensors(self, specs: Any) -> Any:
        if not isinstance(specs, Spec):
            return None if specs is None else [self._tensors(spec) for spec in specs]
        shape = tuple(self.lengths.fresh() if n is None else n for n in specs.shape)
        return wrap(Shaped(shape, np.dtype(specs.dtype)), self.place)

    def run(self, op: Op, bindings: Sequence[Assumption] = ()) -> list[Claim]:
        """Infer the results of `op`. Returns the equalities without which it would fail."""
        if bindings:
            op = replace(op, attrs=bind(op.attrs, bindings, self._shapes(bindings)))
        rule, lengths = self._by_rule(OPERATORS[op.type]), self.lengths
        lengths.assumed = {}
        with switched(place=self.place, tracer=None, recording=False, amp=None):
            lengths.search(lambda: run_op(op, self.values, rule))
        return [
            claim for claim, (answer, _) in lengths.assumed.items() if claim.equality and answer
        ]

    def attempt(
        self, op: Op, variables: Mapping[str, Var], bindings: Sequence[Assumption] = ()
    ) -> list[Claim] | None:
        """`run`, or else None, and then the results have their declared ranks and free lengths."""
        # At other sizes, a condition may choose other shapes.
        if op.type not in CONTROL_OPERATORS:
            # A TypeError is a free length where a number must be, such as an axis.
            with suppress(Error, TypeError):
                return self.run(op, bindings)
        for var in map(variables.__getitem__, op.output_arg_names):
            if not var.persistable:
                self.give(var.name, (-1,) * len(var.shape), numpy_dtype(var.dtype))
        return None
