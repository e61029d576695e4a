"""Takes back a change of many tensors that an exception, such as Ctrl-C, has cut short.

Arrays never change, so it is enough to keep the old ones. Callers use `try` and `except`, since an
interrupt can land between a context manager's block and its `__exit__`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpugraph.core.tensor import Tensor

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


class Undo:
    """A call gives these tensors and dicts the contents that they have now."""

    __slots__ = ("_arrays", "_copies", "_dicts", "_tensors")

    def __init__(self, tensors: list[Tensor], dicts: list[dict[Any, Any]]) -> None:
        self._tensors, self._dicts = tensors, dicts
        self._arrays = [x._value_on(x._place) if x._shared else x._data for x in tensors]
        self._copies = list(map(dict.copy, dicts))

    def __call__(self) -> None:
        while True:
            try:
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


def whole_or_none(method: F) -> F:
    """Decorate a method so that its object is as before if it raises."""

    @functools.wraps(method)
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
