"""The arguments of a compiled Layer: their form, and the stand-ins that `forward` is given."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from gpugraph.compiled.lines import ANY
from gpugraph.core.places import Place
from gpugraph.core.tensor import Parameter, Tensor, wrap
from gpugraph.errors import ArgumentTypeError
from gpugraph.graph.program import is_feed, on_place


def _attributes(value: Any) -> dict[str, Any]:
    return (
        vars(value)
        if isinstance(value, Tensor | list | dict) and type(value).__dictoffset__
        else {}
    )


def _used(value: Any, names: Container[str]) -> list[str]:
    return [name for name in _attributes(value) if name in names or ANY in names]


def form_of(
    nested: Any,
    feeds: dict[int, tuple[int, Any]],
    names: Container[str],
    takes_objects: bool = False,
) -> Hashable:
    """The nesting of some inputs, with the values of those that are not arrays.

    Of their attributes, only those with these `names` count. `feeds` gains the arrays by id, each
    once, with its position among them. If it `takes_objects`, those count by their identity.
    """
    form: tuple[Hashable, ...]
    if isinstance(nested, dict):
        form = (
            type(nested),
            *[(k, form_of(x, feeds, names, takes_objects)) for k, x in nested.items()],
        )
    elif isinstance(nested, list | tuple):
        form = type(nested), *[form_of(item, feeds, names, takes_objects) for item in nested]
    elif is_feed(nested) and not (takes_objects and isinstance(nested, Parameter)):
        if id(nested) in feeds:
            return feeds[id(nested)][0]
        feeds[id(nested)] = len(feeds), nested
        form = ("stop_gradient" in names and not getattr(nested, "stop_gradient", True),)
    elif nested is None or isinstance(nested, int | float | str | np.generic):
        return type(nested).__name__, repr(nested)
    elif takes_objects:
        return MethodType(id, nested)  # which holds the object, and compares by its identity
    else:
        raise ArgumentTypeError(
            "a compiled layer takes tensors, arrays, numbers, strings and None, in lists, tuples "
            f"and dicts, but got {type(nested).__name__}"
        )
    if attributes := _attributes(nested):
        form += tuple((n, form_of(attributes[n], feeds, names, True)) for n in _used(nested, names))
    return form


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value._data]
    return [*value, *value.values()] if isinstance(value, dict) else [*value]


def _differ(old: list[Any], new: list[Any]) -> bool:
    return list(map(id, old)) != list(map(id, new))


class StandIns:
    """Copies of the arguments, with new tensors on the layer's place.

    An argument may also be a tensor that the layer holds, which a trace must tell from the feed.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        place: Place,
        names: Container[str],
        keeps: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        """The tensors that it `keeps` get no copies."""
        self._place, self._names, self._keeps = place, names, keeps
        self._copies: dict[int, Any] = {}
        #: By the id of a copy: the original, the copy, and its first contents and attributes.
        self._origins: dict[int, tuple[Any, Any, list[Any], list[Any]]] = {}
        self.feeds: list[Tensor] = []
        #: The other objects that the attributes of the arguments hold, which need guards.
        self.objects: list[Any] = []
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
        elif is_feed(value) and not self._keeps(value):
            twin = wrap(on_place(value, self._place)._value_on(self._place), self._place)
            if not getattr(value, "stop_gradient", True):
                twin.stop_gradient = False
            vars(twin).update(_attributes(value))
            self.feeds.append(twin)
        else:
            self.objects.append(value)
            return value
        self._copies[id(value)] = twin
        for name in _used(value, self._names):
            vars(twin)[name] = self._copied(vars(value)[name])
        self._origins[id(twin)] = value, twin, _contents(twin), _contents(_attributes(twin))
        return twin

    def _original(self, value: Any) -> Any:
        if id(value) in self._origins:
            return self._origins[id(value)][0]
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self._original, value))
        return value

    def differ(self, arrays: Mapping[int, Any]) -> bool:
        """Whether a copy was changed, other than by `marks`. By id, `arrays` are what some tensors
        are taken to hold."""
        return any(
            _differ(held, [arrays[key]] if key in arrays else _contents(twin))
            or (
                _differ(attributes, _contents(_attributes(twin)))
                and not (isinstance(twin, Tensor) and self.marks(twin))
            )
            for key, (_, twin, held, attributes) in self._origins.items()
        )

    def marks(self, twin: Tensor) -> dict[str, bool]:
        """A feed's attributes if all are flags, as after `label.trainable = False`."""
        own, earlier = vars(twin), _attributes(self._origins[id(twin)][0])
        are_flags = all(type(x) is bool for x in own.values()) and own.keys() >= earlier.keys()
        return dict(own) if are_flags else {}

    def write_back(self) -> bool:
        """Repeat on the arguments what was done to their copies. False if that was nothing."""
        written = False
        for original, twin, held, attributes in self._origins.values():
            if _differ(attributes, _contents(_attributes(twin))):
                written = True
                _attributes(original).update({n: self._original(x) for n, x in vars(twin).items()})
            if not _differ(held, _contents(twin)):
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
