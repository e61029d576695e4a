"""Inputs and outputs that come in lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

#: The dict keys on the way to a leaf.
Keys = tuple[Hashable, ...]


def keyed_leaves(nested: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(nested, dict):
        for key, item in nested.items():
            yield from keyed_leaves(item, (*keys, key))
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from keyed_leaves(item, keys)
    else:
        yield keys, nested


def leaves(nested: Any) -> list[Any]:
    return [leaf for _, leaf in keyed_leaves(nested)]


def map_nested(nested: Any, change: Callable[[Any], Any]) -> Any:
    """`nested` with `change` applied to each leaf. Containers with no new leaf stay as they are."""
    if not isinstance(nested, list | tuple | dict):
        return change(nested)
    old = list(nested.values() if isinstance(nested, dict) else nested)
    new = [map_nested(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return nested
    if isinstance(nested, dict):
        return dict(zip(nested, new, strict=True))
    return getattr(nested, "_make", type(nested))(new)
