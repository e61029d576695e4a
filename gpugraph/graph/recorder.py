"""A place whose arrays have no data. Running operators on it yields shapes and primitives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array, Backend, Epilogue
from gpugraph.backends.formula import Formula, Scalar
from gpugraph.backends.layout import DType, Shape
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.places import CPUPlace, Place
from gpugraph.errors import Error
from gpugraph.primitives.declare import SHAPE_RULES

#: Kernels that are no backend call: a value given at each run, or known beforehand.
INPUT, RANDOM, CONSTANT = "input", "random", "constant"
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

    @property
    def array(self) -> Array:
        """The data of a constant."""
        return self.args[0]

    @property
    def operands(self) -> list[Value]:
        return [] if self.kernel == CONSTANT else list(_values_in(self.args))


def _values_in(args: Any) -> Iterator[Value]:
    for arg in args:
        if isinstance(arg, Value):
            yield arg
        elif isinstance(arg, list | Epilogue):
            yield from _values_in(arg)


def substitute(arg: Any, replace: Callable[[Value], Any]) -> Any:
    """A kernel's argument with each Value in it replaced."""
    if isinstance(arg, Value):
        return replace(arg)
    if isinstance(arg, list):
        return [substitute(item, replace) for item in arg]
    if isinstance(arg, Epilogue):
        return Epilogue(*(substitute(item, replace) for item in arg))
    return arg


def constant(array: Array) -> Value:
    return Value(array.shape, array.dtype, CONSTANT, (array,))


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
    if any(x.kernel in (INPUT, RANDOM) for x in needed):
        raise UnknownValueError(_UNKNOWN)
    arrays: dict[Value, Array] = {}
    for x in filter(needed.__contains__, recorded):
        args = [substitute(arg, arrays.__getitem__) for arg in x.args]
        arrays[x] = getattr(backend, x.kernel)(*args)
    return arrays[value]


class Recorder:
    """Stands in for a backend. Given a real one, it works out at once whatever is constant."""

    def __init__(self, real: Backend | None) -> None:
        self._real = real
        self.values: list[Value] = []
        self.operator = ""  # the one that is running

    def add(self, value: Value) -> Value:
        if self._real is not None and all(x.kernel == CONSTANT for x in value.operands):
            args = [substitute(arg, lambda x: x.array) for arg in value.args]
            return constant(self._real.freeze(getattr(self._real, value.kernel)(*args)))
        value.operator = self.operator
        self.values.append(value)
        return value

    def __getattr__(self, kernel: str) -> Callable[..., Value]:
        if kernel not in SHAPE_RULES:
            raise AttributeError(kernel)
        return lambda *args: self.add(Value(*SHAPE_RULES[kernel](*args), kernel, args))

    def offers(self, kernel: str, x: Value, axis: int) -> bool:
        """Only a plan gains from fast kernels, and it takes those with a shape rule."""
        return (
            self._real is not None
            and kernel in ("softmax", "layer_norm")
            and self._real.offers(kernel, x, axis)
        )

    def fused(self, operands: Any, formula: Formula) -> Value:
        shape = np.broadcast_shapes(*(x.shape for x in _values_in(operands)))
        _, dtype = formula.dtypes([x.dtype if isinstance(x, Value) else None for x in operands])[-1]
        return self.add(Value(shape, dtype, "fused", (list(operands), formula)))

    def elementwise(self, function: str, arity: int) -> Callable[..., Value]:
        return self.chained(Formula.single(function, arity))

    def chained(self, formula: Formula) -> Callable[..., Value]:
        return lambda *operands: self.fused(operands, formula)

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Value:
        return self.add(Value(shape, dtype, "full", (shape, value, dtype)))

    def from_host(self, values: NDArray[Any]) -> Value:
        return self.add(Value(values.shape, values.dtype, "from_host", (values,)))

    def to_host(self, value: Value) -> NDArray[Any]:
        """The values of whatever follows from constants and shapes alone."""
        if self._real is None:
            backend = CPUPlace()._backend
            return backend.to_host(_evaluate(value, self.values, backend))
        if value.kernel != CONSTANT:
            raise UnknownValueError(_UNKNOWN)
        return self._real.to_host(value.array)


class RecordingPlace(Place):
    def __init__(self, real: Backend | None = None) -> None:
        self.recorder = Recorder(real)
        self._backend = cast(Backend, self.recorder)

    def given(self, shape: Shape, dtype: DType, kernel: str = INPUT, *args: Any) -> Value:
        value = Value(shape, dtype, kernel, args)
        self.recorder.values.append(value)
        return value

    def _draw(self, shape: Shape, seed: int | None) -> Value:
        return self.given(shape, FLOAT32, RANDOM, seed)
