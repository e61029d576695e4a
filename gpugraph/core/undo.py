"""Takes back a change of many tensors that an exception, such as Ctrl-C, has cut short.

Arrays never change, so it is enough to keep the old ones, and the old rows of a sparse table that
is stepped in place. Callers use `try` and `except`, since an interrupt can land between a context
manager's block and its `__exit__`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

from gpugraph.core import random
from gpugraph.core.modes import state
from gpugraph.core.tape import Node
from gpugraph.core.tensor import LENT, Tensor, journals, revision

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Restorable:
    """An object whose attributes `gather` looks into."""


def gather(held: dict[Any, Any], tensors: list[Tensor], dicts: list[dict[Any, Any]]) -> None:
    """Add `held` to `dicts`, and to the two lists whatever state it leads to."""
    for known in dicts:
        if known is held:
            return
    dicts.append(held)
    for value in held.values():
        if isinstance(value, (Tensor, dict, Restorable)):
            if isinstance(value, Tensor):
                tensors.append(value)
            else:
                gather(value if isinstance(value, dict) else vars(value), tensors, dicts)


def _lend_again(x: Tensor, array: Any) -> None:
    x._data, x._shared = array, LENT
    revision.advance()


class Undo:
    """A call gives these tensors and dicts the contents that they have now."""

    __slots__ = ("_arrays", "_copies", "_dicts", "_tensors", "writes")

    def __init__(
        self, tensors: list[Tensor], dicts: list[dict[Any, Any]], hears_writes: bool = False
    ) -> None:
        """If it `hears_writes`, it copies no lent memory: whoever writes there adds to `writes`."""
        self._tensors, self._dicts = tensors, dicts
        #: Each takes back one write in place.
        self.writes: list[Callable[[], object]] = []
        self._arrays = [self._kept(x, hears_writes) if x._shared else x._data for x in tensors]
        self._copies = list(map(dict.copy, dicts))

    def _kept(self, x: Tensor, hears_writes: bool) -> Any:
        if not hears_writes or x._shared is not LENT:
            return x._value_on(x._place)
        self.writes.append(partial(_lend_again, x, x._data))
        return x._data

    def __call__(self) -> None:
        while True:
            try:
                for take_back in reversed(self.writes):
                    take_back()
                for x, array in zip(self._tensors, self._arrays, strict=True):
                    if x._data is not array:
                        x._assign(array)
                for held, copy in zip(self._dicts, self._copies, strict=True):
                    held.update(copy)
                    for key in held.keys() - copy.keys():
                        del held[key]
                return
            except KeyboardInterrupt:  # a second one; the caller raises the first
                continue


def _set_each(owners: Sequence[Any], name: str, values: Sequence[Any]) -> None:
    for owner, value in zip(owners, values, strict=True):
        setattr(owner, name, value)


class Journal:
    """Notes how to take back what this thread does to tensors, optimizers and the random stream."""

    def __init__(self) -> None:
        #: By the id of a tensor: it, its array, whether that is shared, and then its values.
        self.changed: dict[int, tuple[weakref.ref[Tensor], Any, Any, Any]] = {}
        self.undos: list[Callable[[], None]] = []
        self._stream = random.mark()

    def note(self, x: Tensor) -> None:
        if (known := self.changed.get(id(x))) is None or known[0]() is not x:
            values = x._value_on(x._place) if x._shared is True else None
            self.changed[id(x)] = weakref.ref(x), x._data, x._shared, values

    def note_again(self, x: Tensor) -> None:
        """For a tensor that has its noted values, in another array."""
        if x._shared is not True:
            self.changed[id(x)] = weakref.ref(x), x._data, x._shared, None

    def close(self) -> None:
        """What has been done so far can no longer be taken back."""
        self.changed, self.undos, self._stream = {}, [], random.mark()

    def keep_gradients(self, nodes: Sequence[Node]) -> None:
        self.undos.append(partial(_set_each, nodes, "grad", [node.grad for node in nodes]))

    def keep_arrays(self, tensors: Sequence[Tensor]) -> None:
        """For tensors that are about to be given new arrays without `_assign`."""
        self.undos.append(partial(_set_each, tensors, "_data", [x._data for x in tensors]))

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, or nothing of it if it raises."""
        thread = threading.get_ident()
        try:
            try:
                journals[thread], state.journal = self.note, self
                return function(*arguments)
            finally:
                state.journal = None
                journals.pop(thread, None)
        except BaseException:
            self._take_back()
            raise

    def _take_back(self) -> None:
        for undo in reversed(self.undos):
            undo()
        for reference, array, shared, values in self.changed.values():
            if (x := reference()) is not None:
                x._data, x._shared = array, shared
                if values is not None:
                    x._assign(values)
        random.restore(self._stream)
        revision.advance()


def whole_or_none(method: F) -> F:
    """Decorate a method so that its object is as before if it raises."""

    @wraps(method)
    def call(self: Restorable, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        dicts: list[dict[Any, Any]] = []
        gather(vars(self), tensors, dicts)
        undo = Undo(tensors, dicts)
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            undo()
            raise

    return cast(F, call)
