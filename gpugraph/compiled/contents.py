"""What objects hold, for each kind that does not simply show it in its attributes."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial, partialmethod
from logging import Logger
from operator import itemgetter
from types import MemberDescriptorType, MethodType
from typing import Any

from numpy.typing import NDArray

from gpugraph.compiled import purity
from gpugraph.compiled.guards import attempt
from gpugraph.compiled.lines import only_looks_up
from gpugraph.compiled.model import Compiled
from gpugraph.core.dtypes import VarType
from gpugraph.core.tensor import Tensor
from gpugraph.fluid.dygraph.layers import Layer

TABLES = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
CACHE = type(lru_cache(len))
#: Objects that only hold others, in these attributes.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    Compiled: ("_source", "_precision"),
}
_WRAPPER_TYPES = tuple(_WRAPPERS)
_LEVEL = property(lambda log: (log.getEffectiveLevel(), log.disabled, log.manager.disable))
#: What these names depend on, in classes whose code is not followed.
_COMPUTED: dict[type, dict[str, Any]] = {
    Tensor: {name: vars(Tensor)[name] for name in ("stop_gradient", "persistable", "name")},
    Logger: {"isEnabledFor": _LEVEL, "getEffectiveLevel": _LEVEL},
}
_PLAIN = (int, float, bool, str, type(None), VarType)
#: A dict that has one of these in Python may read any of its items.
_LOOKUPS = frozenset({"__getitem__", "__getattribute__", "__missing__", "__contains__", "get"})


def of_array(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.dtype.str, array.tobytes()


def wrapped(value: Any) -> list[Any]:
    if not issubclass(type(value), _WRAPPER_TYPES):
        return []
    names = next(names for base, names in _WRAPPERS.items() if issubclass(type(value), base))
    return [getattr(value, name) for name in names]


def slots(kind: type) -> dict[str, Any]:
    """The descriptors of the attributes that are outside an object's `__dict__`."""
    for base, computed in _COMPUTED.items():
        if issubclass(kind, base):
            return computed
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def is_bookkeeping(name: str) -> bool:
    return name.startswith(("__", "_gpugraph")) or name in TABLES


def listed(value: Any, attributes: Mapping[str, Any], slots: Mapping[str, Any]) -> list[str]:
    """The attributes that code may reach without naming them."""
    if issubclass(type(value), Tensor):
        return [name for name in attributes if name not in ("_stored_name", "_structured_name")]
    if issubclass(type(value), Logger):
        return []
    return [name for name in (*attributes, *slots) if not is_bookkeeping(name)]


def is_library_object(value: Any) -> bool:
    return not issubclass(type(value), (Tensor, *purity.IMMUTABLE)) and any(
        base.__module__.startswith(("gpugraph.", "numpy")) and base is not Layer
        for base in type(value).__mro__
    )


def is_read_by_key(kind: type) -> bool:
    """Whether this is a dict whose item or attribute of some name depends on that key alone."""
    return (
        issubclass(kind, dict)
        and all(
            purity.is_native(base) or base is object or _LOOKUPS.isdisjoint(vars(base))
            for base in kind.__mro__
        )
        and only_looks_up(getattr(kind, "__getattr__", None))
    )


def is_plain(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in _PLAIN and item == item for item in items)


def still_equal(attributes: Mapping[str, Any], names: Sequence[str]) -> Callable[[], bool]:
    pick = itemgetter(*names)
    before = copy.deepcopy(pick(attributes))
    return partial(attempt, lambda: (pick(attributes) == before) is True)


def cached(function: Any) -> list[Any]:
    """The keys and results that an `lru_cache` holds, which only the garbage collector is told."""
    parts = gc.get_referents(function)
    end = max(at for at, x in enumerate(parts) if type(x) is dict and x is not vars(function))
    return [x for x in (*parts[:end], *parts[end].values()) if x is not CACHE]


def still_cached(function: Any) -> Callable[[], bool]:
    held = {id(x): x for x in cached(function)}
    return lambda: held.keys() <= set(map(id, cached(function)))
