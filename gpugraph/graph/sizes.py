"""Sizes that Python reads from a traced tensor, and what a program assumes about them.

While tracing, `x.shape` holds `Size` objects, which act as integers but remember where they came
from. One that Python only computes with and passes to an operator is computed afresh at every run.
One that Python turns into a plain number is baked into the graph; the program then checks
at every run that it still holds, rather than return a wrong result.
"""

from __future__ import annotations

import dis
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpugraph.backends.layout import Shape
from gpugraph.core.lines import Line
from gpugraph.errors import ShapeError


class Dim(NamedTuple):
    variable: str
    axis: int


class Apply(NamedTuple):
    function: str  # a name in the `operator` module
    left: Expression
    right: Expression


Expression = int | Dim | Apply


def evaluate(expression: Expression, shapes: Mapping[str, Shape]) -> int:
    if isinstance(expression, Dim):
        return shapes[expression.variable][expression.axis]
    if isinstance(expression, Apply):
        function, left, right = expression
        result: int = getattr(operator, function)(evaluate(left, shapes), evaluate(right, shapes))
        return result
    return expression


def dims(expression: Expression) -> Iterator[Dim]:
    if isinstance(expression, Dim):
        yield expression
    elif isinstance(expression, Apply):
        yield from dims(expression.left)
        yield from dims(expression.right)


def renamed(expression: Expression, names: Mapping[str, str]) -> Expression:
    if isinstance(expression, Dim):
        return Dim(names.get(expression.variable, expression.variable), expression.axis)
    if isinstance(expression, Apply):
        function, left, right = expression
        return Apply(function, renamed(left, names), renamed(right, names))
    return expression


class BakedSizeError(ShapeError):
    """A program is run on sizes that its trace does not hold for."""


class Use(NamedTuple):
    """An attribute of the operator whose first result is `result`, or an item of one."""

    result: str
    attribute: str
    item: int | None


class Assumption(NamedTuple):
    expression: Expression
    value: int
    line: Line
    #: Where the value was written, if Python only passed it on. Such an assumption is a *binding*:
    #: a run puts the expression's present value there, and has nothing to check.
    use: Use | None = None

    @property
    def variables(self) -> set[str]:
        return {dim.variable for dim in dims(self.expression)}

    def renamed(self, names: Mapping[str, str]) -> Assumption:
        use = self.use and self.use._replace(result=names.get(self.use.result, self.use.result))
        return self._replace(expression=renamed(self.expression, names), use=use)

    def check(self, shapes: Mapping[str, Shape]) -> None:
        actual = evaluate(self.expression, shapes)
        if actual == self.value:
            return
        if isinstance(self.value, bool):
            fact = "a comparison of sizes that comes out the other way for these inputs"
        else:
            fact = f"{self.value}, computed from a tensor's shape, where these inputs give {actual}"
        raise BakedSizeError(f"{self.line} baked into the program {fact}; trace again at this size")


def bind(attrs: Mapping[str, Any], bindings: Iterable[Assumption], shapes: Any) -> dict[str, Any]:
    """An operator's attributes, with the values that their bindings have for these shapes."""
    bound = {name: [*value] if type(value) is list else value for name, value in attrs.items()}
    for expression, _, _, use in bindings:
        assert use is not None
        if use.item is None:
            bound[use.attribute] = evaluate(expression, shapes)
        else:
            bound[use.attribute][use.item] = evaluate(expression, shapes)
    return bound


class Listener(Protocol):
    def assume(self, expression: Expression, value: int) -> None: ...
    def note_text(self) -> None: ...


class Size:
    """A length of a traced tensor, or an integer computed from such lengths.

    It is no subclass of int, since Python would then read its value without telling it.
    """

    __slots__ = ("depth", "expression", "listener", "value")

    def __init__(
        self, value: int, expression: Expression, listener: Listener, depth: int = 0
    ) -> None:
        self.value = value
        self.expression = expression
        self.listener = listener
        self.depth = depth

    @property  # type: ignore[misc]
    def __class__(self) -> type[int]:  # type: ignore[override]
        """Makes `isinstance(size, int)` true."""
        return int

    def __index__(self) -> int:
        self.listener.assume(self.expression, self.value)
        return self.value

    __int__ = __trunc__ = __floor__ = __ceil__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __pos__(self) -> Size:
        return self

    def __neg__(self: Any) -> Any:
        return 0 - self

    def __invert__(self: Any) -> Any:
        return -1 - self

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __abs__(self) -> int:
        return abs(int(self))

    def __round__(self, digits: int | None = None) -> int:
        return round(int(self), digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """As a Python int, unlike an array, it leaves the dtype of other operands alone."""
        return getattr(ufunc, method)(
            *(int(x) if type(x) is Size else x for x in inputs), **options
        )

    def __getattr__(self, name: str) -> Any:
        method = getattr(int, name)
        return method.__get__(int(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        # Printing a shape should not bake it in, but other text may steer the code, as a key does.
        self.listener.note_text()
        return format(self.value if _is_printing() else int(self), spec)


_PRINTING = frozenset({"print", "write", "debug", "info", "warn", "warning"})


def _is_printing() -> bool:
    """Whether a statement that is running inside the innermost layer prints or logs."""
    frame: FrameType | None = sys._getframe(2)
    while frame and not frame.f_globals.get("__name__", "").startswith("gpugraph.fluid.dygraph."):
        # The function of a call is loaded before its arguments are worked out.
        prints = False
        for step in dis.get_instructions(frame.f_code):
            if step.offset > frame.f_lasti:
                break
            prints &= not step.opname.startswith(("POP_TOP", "STORE_", "RETURN_"))
            prints |= step.opcode in dis.hasname and step.argval in _PRINTING
        if prints:
            return True
        frame = frame.f_back
    return False


#: The most operations in an expression; a longer one is baked.
_DEEPEST = 64
#: No size comes near this, so a comparison with the limits of int64 needs no check.
_UNREACHED = 2**62
_EXACT = ("add", "sub", "mul", "floordiv", "mod")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BAKING = ("truediv", "pow", "lshift", "rshift", "and", "or", "xor")


def _combine(name: str, size: Size, left: Any, right: Any) -> Any:
    """Apply an operator to `size`, which is one of its operands, and another number."""
    function = getattr(operator, f"__{name}__")
    operands = left, right
    exact = all(isinstance(x, numbers.Integral) for x in operands)
    if name in _BAKING or not exact or size.depth >= _DEEPEST:
        return function(*(int(x) if type(x) is Size else x for x in operands))
    listener = size.listener
    first, second = (
        x if type(x) is Size and x.listener is listener else Size(int(x), int(x), listener)
        for x in operands
    )
    value = function(first.value, second.value)
    expression = Apply(name, first.expression, second.expression)
    if name in _EXACT:
        return Size(value, expression, listener, first.depth + second.depth + 1)
    if max(abs(first.value), abs(second.value)) < _UNREACHED:
        listener.assume(expression, value)
    return value


def _method(name: str, reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, numbers.Number):
            return NotImplemented
        return _combine(name, self, other, self) if reflected else _combine(name, self, self, other)

    return method


for _name in _EXACT + _COMPARISONS + _BAKING:
    setattr(Size, f"__{_name}__", _method(_name, reflected=False))
    if _name not in _COMPARISONS:
        setattr(Size, f"__r{_name}__", _method(_name, reflected=True))


def sizes_in(attribute: Any) -> list[Size]:
    items = attribute if isinstance(attribute, list | tuple) else [attribute]
    return [item for item in items if type(item) is Size]


def plain(attribute: Any) -> Any:
    """An attribute with numbers in place of sizes, assuming nothing."""
    if isinstance(attribute, list | tuple):
        return [plain(item) for item in attribute]
    return attribute.value if type(attribute) is Size else attribute
