"""A place whose arrays have no data. Running operators on it yields shapes and primitives."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array, Backend, Epilogue, leaves
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Shape, byte_size, dense
from gpugraph.backends.norms import Norm, RowNorm
from gpugraph.backends.precision import Precision
from gpugraph.core import random
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.places import CPUPlace, Place
from gpugraph.errors import Error
from gpugraph.primitives.declare import SHAPE_RULES, Spec

#: Kernels that are no backend call. Their values are given, drawn or worked out by the host before
#: each run; or known beforehand; or one of the several results of a call.
INPUT, RANDOM, HOST, CONSTANT, RESULT = "input", "random", "host", "constant", "result"
GIVEN = frozenset({INPUT, RANDOM, HOST})
VIEWS = frozenset({"reshape", "transpose", "broadcast_to", "slice", "frames", "view"})
#: The types of the arguments that may hold Values.
_NESTING = frozenset({list, Epilogue, Norm, RowNorm})
#: The dtype of a call with several results, which has no elements itself.
_NO_DTYPE = np.dtype(np.uint8)
_UNKNOWN = "the size of its result depends on the values of the inputs"


@dataclass(eq=False)
class Value:
    """The result of `kernel(*args)`; the arguments hold other Values where arrays go."""

    shape: Shape
    dtype: DType
    kernel: str
    args: tuple[Any, ...] = ()
    #: The type of the operator whose formula made the call.
    operator: str = ""
    #: What an error calls it, if `compile` chose float16 for it and it may overflow.
    narrowed: str = ""
    #: For a call with several results, a RESULT for each, nested as the kernel gives them.
    results: list[Any] | None = None
    #: The array that holds it, if that is outside the arena.
    home: Array | None = None
    #: Whether the call is made even if nothing uses its results.
    has_effect: bool = False

    @property
    def nbytes(self) -> int:
        return byte_size(self.shape, self.dtype)

    @property
    def array(self) -> Array:
        """The data of a constant."""
        return self.args[0]

    @property
    def operands(self) -> list[Value]:
        return [] if self.kernel == CONSTANT else _values_in(self.args)


def _values_in(args: Any) -> list[Value]:
    # Every pass asks this of every value, so it takes much of the time of planning.
    found = []
    for arg in args:
        if isinstance(arg, Value):
            found.append(arg)
        elif type(arg) in _NESTING:
            found += _values_in(arg)
    return found


def substitute(
    arg: Any, replace: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A kernel's argument with each Value in it replaced, or else each part that `is_leaf`."""
    if is_leaf(arg) if is_leaf else isinstance(arg, Value):
        return replace(arg)
    if isinstance(arg, list):
        return [substitute(item, replace, is_leaf) for item in arg]
    if type(arg) in _NESTING:
        return cast(Any, arg)._make(substitute(item, replace, is_leaf) for item in arg)
    return arg


def constant(array: Array) -> Value:
    return Value(array.shape, array.dtype, CONSTANT, (array,))


def _for_each(results: Any, make: Callable[[Any], Value]) -> Any:
    if isinstance(results, list | tuple) and not isinstance(results, Spec):
        return [_for_each(item, make) for item in results]
    return None if results is None else make(results)


class UnknownValueError(Error):
    """A formula asked for values that exist only once the program runs."""

    #: The operator that asked, once `run_op` has seen the error.
    op: Any = None


def _evaluate(value: Value, recorded: list[Value], backend: Backend) -> Array:
    needed, pending = {value}, [value]
    while pending:
        fresh = set(pending.pop().operands) - needed
        needed |= fresh
        pending += fresh
    if any(x.kernel in GIVEN for x in needed):
        raise UnknownValueError(_UNKNOWN)
    arrays: dict[Value, Array] = {}
    for x in filter(needed.__contains__, recorded):
        args = [substitute(arg, arrays.__getitem__) for arg in x.args]
        arrays[x] = getattr(backend, x.kernel)(*args)
    return arrays[value]


class Recorder:
    """Stands in for a backend. Given a real one, it works out at once whatever is constant."""

    def __init__(self, real: Backend | None, declined: Container[str] = ()) -> None:
        self._real, self._declined = real, declined
        self.values: list[Value] = []
        self.operator = ""  # the one that is running

    def _add(self, kernel: str, args: tuple[Any, ...], specs: Any) -> Any:
        real = None if kernel == "collective" else self._real  # other ranks have other values
        if real is not None and all(x.kernel == CONSTANT for x in _values_in(args)):
            found = getattr(real, kernel)(*(substitute(arg, lambda x: x.array) for arg in args))
            return _for_each(found, lambda array: constant(real.freeze(array)))
        if isinstance(specs, Spec):
            self.values.append(
                value := Value(specs.shape, specs.dtype, kernel, args, self.operator)
            )
            return value
        call = Value((0,), _NO_DTYPE, kernel, args, self.operator)
        call.results = _for_each(specs, lambda x: Value(x.shape, x.dtype, RESULT, (call,)))
        self.values += call, *leaves(call.results)
        return call.results

    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        if kernel not in SHAPE_RULES:
            raise AttributeError(kernel)
        return lambda *args: self._add(kernel, args, SHAPE_RULES[kernel](*args))

    def offers(self, kernel: str, x: Value, axis: int) -> bool:
        """Only a plan gains from fast kernels. It has yet to choose the order that `x` lies in."""
        if self._real is None or kernel in self._declined:
            return False
        last = (*(other for other in range(len(x.shape)) if other != axis), axis)
        layouts = dense(x.shape, x.dtype), dense(x.shape, x.dtype, last)
        return all(self._real.offers(kernel, where, axis) for where in layouts)

    def precision(self, allowed: DType) -> Precision:
        return Precision() if self._real is None else self._real.precision(allowed)

    def freeze(self, x: Value) -> Value:
        return x

    def is_frozen(self, x: Value) -> bool:
        """No value needs a cache of what is derived from it: constants are folded."""
        return False

    def fused(self, operands: Any, formula: Formula) -> Any:
        shape = np.broadcast_shapes(*(x.shape for x in _values_in(operands)))
        _, dtype = formula.dtypes([x.dtype if isinstance(x, Value) else None for x in operands])[-1]
        return self._add("fused", (list(operands), formula), Spec(shape, dtype))

    def elementwise(self, function: str, arity: int) -> Callable[..., Value]:
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Value]:
        return lambda *operands: self.fused(operands, formula)

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Any:
        return self._add("full", (shape, value, dtype), Spec(shape, dtype))

    def from_host(self, values: NDArray[Any]) -> Any:
        return self._add("from_host", (values,), Spec(values.shape, values.dtype))

    def to_host(self, value: Value) -> NDArray[Any]:
        """The values of whatever follows from constants and shapes alone."""
        if self._real is None:
            backend = CPUPlace()._backend
            return backend.to_host(_evaluate(value, self.values, backend))
        if value.kernel != CONSTANT:
            raise UnknownValueError(_UNKNOWN)
        return self._real.to_host(value.array)


class RecordingPlace(Place):
    def __init__(self, real: Backend | None = None, declined: Container[str] = ()) -> None:
        """Operators take their formulas in place of the `declined` kernels of `real`."""
        self.recorder = Recorder(real, declined)
        self._backend = cast(Backend, self.recorder)

    def given(self, shape: Shape, dtype: DType, kernel: str = INPUT, *args: Any) -> Value:
        value = Value(shape, dtype, kernel, args)
        self.recorder.values.append(value)
        return value

    def _draw(self, shape: Shape, seed: int | None) -> Value:
        return self.given(shape, FLOAT32, RANDOM, partial(random.next_key, seed))
