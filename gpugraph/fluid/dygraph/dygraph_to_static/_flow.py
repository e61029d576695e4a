"""`if`, `while` and `for`: as in Python, or as operators where a tensor decides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import UnsupportedError
from gpugraph.fluid.dygraph.dygraph_to_static import _values as V
from gpugraph.fluid.dygraph.dygraph_to_static._heap import Heap
from gpugraph.fluid.dygraph.dygraph_to_static._joining import Join
from gpugraph.static import arrays, control
from gpugraph.static.block import Block
from gpugraph.static.program import current_block
from gpugraph.static.variable import Variable

Thunk = Callable[[], Any]
#: How often the body of a loop is built before the types and shapes of its variables must settle.
_MOST_ATTEMPTS = 20
#: How many turns of a Python loop may follow one that a tensor could have ended.
_MOST_GUARDED_TURNS = 1000
#: The stems whose names stay taken when an attempt is undone, since its joined variables stay.
_KEPT = ("_generated_var",)


@dataclass
class Counted:
    """A sequence whose length depends on a tensor."""

    length: Any
    at: Callable[[Any], Any]

    def __iter__(self) -> NoReturn:
        raise UnsupportedError(
            "the number of these items depends on a tensor, so only a `for` statement can take them"
        )


def _is_array(x: Any) -> bool:
    return isinstance(x, Variable) and x.type == arrays.ARRAY


def length(x: Any) -> Any:
    if isinstance(x, Counted):
        return if_(x.length > 0, lambda: x.length, lambda: 0)
    if V.is_open(x):
        return sum(length(item.array) if isinstance(item, V.Items) else 1 for item in x)
    if isinstance(x, Variable):
        return V.as_number(arrays.length(x)) if _is_array(x) else V.lengths(x)[0]
    return len(x)


def item(x: Any, index: Any) -> Any:
    """`x[index]`, of a list too where a tensor decides its length or the index."""
    if not isinstance(x, list | tuple) or not (V.is_open(x) or isinstance(index, Variable)):
        return x[index]
    if not isinstance(index, int | Variable):
        raise UnsupportedError("a list whose length depends on a tensor cannot be sliced")
    if isinstance(index, int) and -len(x) <= index < 0 and not V.is_open(x[index:]):
        return x[index]
    items, at = V.as_array(x), V.as_number(V.variable(index), "int64")
    return V.host(arrays.read(items.array, at + (at < 0) * length(items.array)), items.kind)


def iterable(x: Any) -> Any:
    """A tensor as its rows, and a `Counted` for whatever has no fixed length."""
    if not isinstance(x, Variable) and not V.is_open(x):
        return x
    whole = [V.as_array(x)] if V.is_open(x) else x
    count = length(whole)
    if isinstance(count, int):
        return [x[i] for i in range(count)]
    return Counted(count, lambda i: item(whole, i))


def truth(x: Any) -> Any:
    """A bool, or a variable for one."""
    if V.is_open(x) or isinstance(x, Counted) or _is_array(x):
        return length(x) > 0
    if not isinstance(x, Tensor) or state.place is not None:
        return bool(x)
    if isinstance(x, V.HostNumber) and x._dtype.kind == "b":
        return x
    number = V.as_number(x)
    if x._dtype.kind == "b":
        return number
    return number != 0 if isinstance(x, V.HostArray) else number > 0  # as `bool` of a tensor is


@contextmanager
def _conditional() -> Iterator[Block]:
    translation = state.translation
    translation.depth += 1
    try:
        with control.sub_block() as block:
            yield block
    except Exception as error:
        vars(error)["is_conditional"] = True
        raise
    finally:
        translation.depth -= 1


def if_(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    if not isinstance(condition := truth(condition), Variable):
        return then() if condition else otherwise()
    before, sides = Heap([then, otherwise]), []
    named = set(before)
    for function in then, otherwise:
        with _conditional() as block:
            result = function()
        sides.append((block, result, before.now(result)))
        named &= Heap([then, otherwise]).keys()
        before.restore()
    blocks, results, heaps = zip(*sides, strict=True)
    join = Join(heaps[0], heaps[1], named=named)
    join.everything(before)
    result = join.result(*results)
    for side, block in enumerate(blocks):
        join.copy(side, block)
    control.append_branches([condition], blocks)
    return result


def _itself(x: Any) -> Any:
    return x


def and_(a: Any, b: Thunk) -> Any:
    return if_(a, b, partial(_itself, a))


def or_(a: Any, b: Thunk) -> Any:
    return if_(a, partial(_itself, a), b)


def not_(x: Any) -> Any:
    if isinstance(x := truth(x), Variable):
        return V.host(V.apply("logical_not", x), V.HostNumber)
    return not x


def _undoing() -> Thunk:
    """A function that takes back what is built from now on, and gives its names free again."""
    block, names = current_block(), dict(state.names.ids)
    blocks, count, end = block.program.blocks, len(block.program.blocks), block._end

    def undo() -> None:
        del blocks[count:], block.ops[end : block._end]
        state.names.ids.update({x: names.get(x, 0) for x in state.names.ids if x not in _KEPT})

    return undo


def _loop(first: Variable, turn: Thunk, roots: list[Any]) -> None:
    """`turn` runs the body, and gives the condition for the next turn.

    Only running the body tells what it changes. So it is built again, with a variable for each
    such value, until a turn leaves the state as general as it found it.
    """
    outer, own = current_block(), dict[int, Any]()
    control.copy_to(going := control.variable_like(outer, first), first)
    for _ in range(_MOST_ATTEMPTS):
        before, undo = Heap(roots), _undoing()
        with _conditional() as body:
            again = V.variable(turn())
        join = Join(before, before.now(), own)
        join.everything(before)
        if not join.has_changed:
            join.also(going, again)
            join.copy(1, body)
            control.append_loop(going, body)
            return
        undo()
        join.copy(0, outer)
    raise UnsupportedError("the variables of this loop on a tensor change their form at every turn")


def while_(test: Thunk, body: Thunk, stopped: Thunk) -> None:
    def going() -> Any:
        return if_(stopped(), lambda: False, test)

    def turn() -> Any:
        body()
        return going()

    while not isinstance(condition := going(), Variable):
        if not condition:
            return
        body()
    _loop(condition, turn, [test, body])


def _count(items: Counted, body: Callable[[Any], None], stopped: Thunk) -> None:
    position = [V.variable(0)]

    def going() -> Any:
        return V.variable(and_(not_(stopped()), lambda: position[0] < items.length))

    def turn() -> Any:
        body(items.at(position[0]))
        position[0] += 1
        return going()

    _loop(going(), turn, [body, position])


def _tries_counting(rest: range, body: Callable[[Any], None], stopped: Thunk) -> bool:
    """Make a loop of the rest of a range, unless the body needs its number in Python."""
    before, undo, unset = Heap([body]), _undoing(), dict(state.translation.unset)
    declared = current_block().vars
    known = set(declared)
    try:
        _count(Counted(len(rest), lambda i: rest.start + i * rest.step), body, stopped)
    except Exception:
        before.restore()
        undo()
        for name in [x for x in declared if x not in known and not declared[x].persistable]:
            del declared[name]
        state.translation.unset = unset
        return False
    return True


def for_(items: Any, body: Callable[[Any], None], stopped: Thunk) -> None:
    if isinstance(items := iterable(items), Counted):
        return _count(items, body, stopped)
    guarded = 0
    for index, x in enumerate(items):
        if isinstance(stop := stopped(), Variable):
            if not guarded and isinstance(items, range | itertools.count):
                if isinstance(items, range):
                    rest = items[index:]
                else:
                    rest = range(x, 2**62, next(items) - x)
                if _tries_counting(rest, body, stopped):
                    return
            if (guarded := guarded + 1) > _MOST_GUARDED_TURNS or isinstance(items, itertools.count):
                raise UnsupportedError(
                    "a tensor ends this loop, which has too many turns to unroll; write it with "
                    "`while`, and use its counter only as a number"
                )
        if_(stop, lambda: None, partial(body, x))
        if stopped() is True:
            return
