"""The arguments of a compiled Layer: their form, and the stand-ins that `forward` is given."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gpugraph.core.places import Place
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.errors import ArgumentTypeError
from gpugraph.graph.program import is_feed, on_place
from gpugraph.graph.sizes import plain


def form_of(nested: Any, feeds: dict[int, tuple[int, Any]]) -> Hashable:
    """The nesting of some inputs, with the values of those that are not arrays.

    `feeds` gains the arrays by id, each once, with its position among them.
    """
    if isinstance(nested, dict):
        return dict, *[(key, form_of(value, feeds)) for key, value in nested.items()]
    if isinstance(nested, list | tuple):
        return type(nested), *[form_of(item, feeds) for item in nested]
    if is_feed(nested):
        return feeds.setdefault(id(nested), (len(feeds), nested))[0]
    if nested is None or isinstance(nested, int | float | str | np.generic):
        return type(nested).__name__, repr(nested)
    raise ArgumentTypeError(
        "a compiled layer takes tensors, arrays, numbers, strings and None, in lists, tuples "
        f"and dicts, but got {type(nested).__name__}"
    )


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class StandIns:
    """Copies of the arguments, with new tensors on the layer's place.

    An argument may also be a tensor that the layer holds, which a trace must tell from the feed.
    """

    def __init__(self, inputs: Sequence[Any], place: Place) -> None:
        self._place = place
        self._copies: dict[int, Any] = {}
        #: By the id of a copy: the original, the copy, and what the copy held at first.
        self._origins: dict[int, tuple[Any, Any, list[Any]]] = {}
        self.feeds: list[Tensor] = []
        self.arguments = self._copied(inputs)

    def _copied(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        twin: Any
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self._copied, value))
        if isinstance(value, list | dict):
            twin = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                twin[key] = self._copied(value[key])
            held = _contents(twin)
        elif is_feed(value):
            twin = wrap(on_place(value, self._place)._value_on(self._place), self._place)
            held = [twin._data]
            self.feeds.append(twin)
        else:
            return value
        self._copies[id(value)], self._origins[id(twin)] = twin, (value, twin, held)
        return twin

    def _original(self, value: Any) -> Any:
        if id(value) in self._origins:
            return self._origins[id(value)][0]
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self._original, value))
        return value if isinstance(value, list) else plain(value)

    def write_back(self) -> bool:
        """Repeat on the arguments what was done to their copies. False if that was nothing."""
        written = False
        for original, twin, held in self._origins.values():
            now = [twin._data] if isinstance(twin, Tensor) else _contents(twin)
            if list(map(id, now)) == list(map(id, held)):
                continue
            written = True
            if isinstance(twin, list):
                original[:] = map(self._original, twin)
            elif isinstance(twin, dict):
                original.clear()
                original.update((key, self._original(value)) for key, value in twin.items())
            elif isinstance(original, Tensor):
                original._become(on_place(twin, original._place))
            else:
                original[...] = twin._host() if isinstance(original, np.ndarray) else twin._data
        return written
