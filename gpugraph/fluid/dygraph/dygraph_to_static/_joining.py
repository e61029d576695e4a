"""Joins two states of Python's variables into one, in which a variable of the program stands for
each value that differs: the ends of two branches, or the start and the end of a loop's turn."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import VarType
from gpugraph.core.lines import user_line
from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import Tensor
from gpugraph.errors import UnsupportedError
from gpugraph.fluid.dygraph.dygraph_to_static import _values as V
from gpugraph.fluid.dygraph.dygraph_to_static._heap import UNSET, Heap, Name, Opaque, put, same
from gpugraph.fluid.dygraph.dygraph_to_static._rewriting import RESULT
from gpugraph.static import arrays, control
from gpugraph.static.block import Block
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable


def _described(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a tensor of {x._dtype} and shape {list(x._shape)}"
    if isinstance(x, list | tuple):
        return f"a {type(x).__name__} of length {len(x)}"
    return repr(x) if isinstance(x, int | float | str | None) else f"a {type(x).__name__}"


class _ConflictError(UnsupportedError):
    """No variable of a program can hold both values."""

    @classmethod
    def of(cls, a: Any, b: Any) -> _ConflictError:
        return cls(f"is either {_described(a)} or {_described(b)}")


def _equal(a: Any, b: Any) -> bool:
    is_simple = isinstance(a, int | float | str | np.generic) and type(a) is type(b)
    return a is b or (is_simple and repr(a) == repr(b))


def _stand_in(like: Variable) -> Any:
    """For the path on which Python would have no value."""
    if like.type == arrays.ARRAY:
        return arrays.create(like.dtype, state.names("list"))
    value = math.nan if like._dtype.kind == "f" else 0
    return V.apply(
        "fill_constant", shape=list(map(abs, like._shape)), dtype=like.dtype, value=value
    )


def _as(target: Variable, x: Any) -> Any:
    if x is UNSET:
        return _stand_in(target)
    if isinstance(x, list | tuple):
        return V.as_array(x, target._dtype).array
    made = V.variable(x, target._dtype)
    if len(made._shape) < len(target._shape):
        return V.apply("reshape2", made, shape=[1] * len(target._shape))
    return made


class Join:
    """`own` has what earlier attempts at a loop have made, by id. It is kept if it still fits."""

    def __init__(
        self,
        first: Heap,
        second: Heap,
        own: dict[int, Any] | None = None,
        named: Container[int] = (),
    ) -> None:
        #: The ids of the lists and dicts that keep a name of their own in both states.
        self._named = named
        self._heaps, self._is_loop = (first, second), own is not None
        self._own = {} if own is None else own
        #: Each variable with its value in the first state and in the second.
        self._copies: list[tuple[Variable, Any, Any]] = []
        #: Whether the joined state differs from the first.
        self.has_changed = False
        self._before = first

    def everything(self, before: Heap) -> None:
        """Give the joined contents to the objects that were there before."""
        self._before = before
        for key, (x, held) in before.items():
            a, b = (heap[key][1] for heap in self._heaps)
            if isinstance(held, Opaque):
                if not held == a == b:
                    raise self.refusal(f"what a {type(x).__name__} holds", "is changed or not")
            elif key not in self._own:  # those are joined as the values of their variables
                put(x, self._variable(x, a[0], b[0]) if isinstance(x, Name) else self._in(x, a, b))
            else:
                put(x, a)

    def _variable(self, name: Name, a: Any, b: Any) -> list[Any]:
        """One that cannot be joined is unset, which matters only if it is read again."""
        count, unset = len(self._copies), state.translation.unset
        key = id(name.cell or name.namespace), name.name
        if key in unset and (a is UNSET or b is UNSET) and (self._is_loop or a is not b):
            # On one path it has the value that could not be joined.
            self.has_changed |= a is not UNSET
            return [UNSET]
        try:
            return [self.value(a, b)]
        except _ConflictError as conflict:
            what = "the function's result" if name.name == RESULT else f"`{name.name}`"
            if name.name == RESULT or name.cell is None:
                raise self.refusal(what, conflict) from None
            unset[key] = name, f"{self.refusal(what, conflict)} (see {user_line()})"
            del self._copies[count:]
            self.has_changed = True
            return [UNSET]

    def refusal(self, what: str, conflict: object) -> UnsupportedError:
        where = "the turn of a loop on a tensor" if self._is_loop else "a tensor"
        return UnsupportedError(
            f"{what} {conflict}, depending on {where}; a program can choose only between tensors "
            "or numbers of one type and rank"
        )

    def _in(self, x: Any, a: Any, b: Any) -> Any:
        if isinstance(x, list) and (lost := [y for y in a + b if isinstance(y, V.Unjoined)]):
            self.has_changed |= not same(a, lost[:1])
            return lost[:1]
        count = len(self._copies)
        try:
            if isinstance(a, dict) and (optional := a.keys() ^ b.keys()):
                if isinstance(x, dict):
                    raise _ConflictError(f"has the key {optional.pop()!r} or not")
                state.translation.optional.update({(id(x), name): x for name in optional})
            return self._contents(a, b)
        except _ConflictError as conflict:
            error = self.refusal(f"what a {type(x).__name__} holds", conflict)
            if not isinstance(x, list) or len(a) == len(b):
                raise error from None
            del self._copies[count:]
            return [self._made(V.Unjoined(error))]

    def result(self, a: Any, b: Any) -> Any:
        try:
            return self.value(a, b)
        except _ConflictError as conflict:
            raise self.refusal("the expression", conflict) from None

    def _made(self, x: Any) -> Any:
        self._own[id(x)], self.has_changed = x, True
        return x

    def value(self, a: Any, b: Any) -> Any:
        if _equal(a, b) and id(a) not in self._own:
            return a
        given = [x for x in (a, b) if x is not UNSET]
        if all(map(V.is_value, given)):
            if len(given) == 2 or isinstance(given[0], Variable):
                return self._tensor(a, b, given[0], given[-1])
        elif all(type(x) is type(given[0]) for x in given):
            is_new = len(given) == 2 or id(given[0]) not in self._before or id(a) in self._own
            if is_new and (type(given[0]) in (list, dict) or isinstance(given[0], tuple)):
                return self._container(a, b)
        if len(given) == 2:
            raise _ConflictError.of(a, b)
        self.has_changed |= a is UNSET
        return given[0]

    def _container(self, a: Any, b: Any) -> Any:
        x, y = (
            heap[id(z)][1] if isinstance(z, list | dict) else z
            for heap, z in zip(self._heaps, (a, b), strict=True)
        )
        kind: Any = type(b if a is UNSET else a)
        if issubclass(kind, dict):
            if a is not UNSET and b is not UNSET and x.keys() != y.keys():
                raise _ConflictError("is one of two dicts with different keys")
            joined = self._contents(*({} if z is UNSET else z for z in (x, y)))
        else:
            if kind is not list and a is not UNSET and b is not UNSET and len(x) != len(y):
                raise _ConflictError.of(a, b)
            joined = self._contents(x, y)
        if id(a) in self._own and same(joined, list(x) if isinstance(x, tuple) else x):
            return a
        made = self._made(getattr(kind, "_make", kind)(joined))
        for original in (z for z in (a, b) if id(z) in self._named):
            state.translation.note_copy(original, made)
        return made

    def _contents(self, a: Any, b: Any) -> Any:
        if isinstance(a, dict):
            return {key: self.value(a.get(key, UNSET), b.get(key, UNSET)) for key in a | b}
        lengths = {len(x) for x in (a, b) if x is not UNSET}
        if len(lengths) > 1 or V.is_open(a) or V.is_open(b):
            is_same = a is not UNSET and b is not UNSET and same(list(a), list(b))
            return list(a) if is_same and id(a[0]) not in self._own else [self._items(a, b)]
        a, b = ([UNSET] * min(lengths) if x is UNSET else x for x in (a, b))
        return [self.value(x, y) for x, y in zip(a, b, strict=True)]

    def _like(self, a: Any, b: Any) -> tuple[type[Variable], Any, tuple[int, ...]]:
        """The kind, type and shape of a variable for both."""
        numbers = [V.kind_of(x) is V.HostNumber for x in (a, b)]
        shapes = [x._shape if isinstance(x, Tensor) else np.shape(x) or (1,) for x in (a, b)]
        if any(numbers):
            shapes[numbers.index(True)] = (1,) * max(map(len, shapes))
        dtype = V.common_type(a, b)
        others = [x for x, is_number in zip((a, b), numbers, strict=True) if not is_number]
        if len(shapes[0]) != len(shapes[1]) or any(V.dtype_of(x) != dtype for x in others):
            raise _ConflictError.of(a, b)
        return V.strongest(a, b), dtype, V.common_shape(*shapes)

    def _tensor(self, a: Any, b: Any, first: Any, last: Any) -> Variable:
        kinds = {x.type if isinstance(x, Variable) else VarType.LOD_TENSOR for x in (first, last)}
        if len(kinds) > 1:
            raise _ConflictError("is either a tensor or a tensor array")
        kind, dtype, shape = self._like(first, last)
        target: Variable = a
        if id(a) not in self._own or (type(a), a._dtype, a._shape) != (kind, dtype, shape):
            target = self._made(V.host(_new(kinds.pop(), shape, dtype), kind))
            target.lod_level = max(getattr(x, "lod_level", 0) for x in (first, last))
        self._copies.append((target, a, b))
        return target

    def _items(self, a: Any, b: Any) -> V.Items:
        """For two lists that may differ in length."""
        items = [x for side in (a, b) if side is not UNSET for x in side]
        if not all(type(x) is V.Items or V.is_value(x) for x in items):
            raise _ConflictError.of(a, b)
        values = [x.array if isinstance(x, V.Items) else x for x in items]
        kind = items[0].kind if isinstance(items[0], V.Items) else V.kind_of(items[0])
        dtype = V.dtype_of(values[0])
        shapes = [x._shape if isinstance(x, Tensor) else np.shape(x) or (1,) for x in values]
        if len(set(map(len, shapes))) > 1 or any(V.dtype_of(x) != dtype for x in values):
            raise _ConflictError("is a list of varying length whose items differ in type or rank")
        shape = tuple(n[0] if len(set(n)) == 1 else -1 for n in zip(*shapes, strict=True))
        target: V.Items = items[0]
        is_own = a is not UNSET and len(a) == 1 and id(a[0]) in self._own
        if not (is_own and isinstance(target, V.Items) and target.array._shape == shape):
            target = self._made(V.Items(_new(arrays.ARRAY, shape, dtype), kind))
        self._copies.append((target.array, a, b))
        return target

    def also(self, target: Variable, second: Variable) -> None:
        self._copies.append((target, target, second))

    def copy(self, side: int, block: Block) -> None:
        """End `block` by giving the joined variables their values of that state, all at once."""
        with switched(block=block):
            targets = [target for target, *_ in self._copies]
            control.copy_all_to(targets, [_as(target, x[side]) for target, *x in self._copies])


def _new(type: Any, shape: Sequence[int], dtype: Any) -> Variable:
    return Variable(current_block(), type, shape=shape, dtype=dtype)
