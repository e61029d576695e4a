"""Nested lists, tuples and dicts, walked in Paddle's order: a dict by its sorted keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpugraph.errors import ArgumentError, ArgumentTypeError
from gpugraph.fluid.framework import Variable

__all__ = [
    "assert_same_structure",
    "convert_to_list",
    "copy_mutable_vars",
    "flatten",
    "hold_mutable_vars",
    "is_sequence",
    "map_structure",
    "pack_sequence_as",
]


def is_sequence(seq: Any) -> bool:
    """Whether `seq` is a dict, or a sequence other than a string. Tensors and arrays are not."""
    return isinstance(seq, dict | Sequence) and not isinstance(seq, str)


def _keys(mapping: dict[Any, Any]) -> list[Any]:
    try:
        return sorted(mapping)
    except TypeError:
        raise ArgumentTypeError(f"the keys {list(mapping)} cannot be put in order") from None


def _children(nest: Any) -> list[Any]:
    return [nest[key] for key in _keys(nest)] if isinstance(nest, dict) else list(nest)


def flatten(nest: Any) -> list[Any]:
    """The leaves of `nest`, in one list."""
    if not is_sequence(nest):
        return [nest]
    return [leaf for child in _children(nest) for leaf in flatten(child)]


def _filled(structure: Any, leaves: Iterator[Any]) -> Any:
    if not is_sequence(structure):
        return next(leaves)
    children = [_filled(child, leaves) for child in _children(structure)]
    if not isinstance(structure, dict):
        return getattr(structure, "_make", type(structure))(children)
    by_key = dict(zip(_keys(structure), children, strict=True))
    return type(structure)((key, by_key[key]) for key in structure)


def pack_sequence_as(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    """New containers laid out like `structure`, around the given leaves."""
    if not is_sequence(flat_sequence):
        raise ArgumentTypeError(
            f"flat_sequence is a {type(flat_sequence).__name__}, expected a list"
        )
    if (wanted := len(flatten(structure))) != len(flat_sequence):
        raise ArgumentError(f"flat_sequence has {len(flat_sequence)} items, expected {wanted}")
    return _filled(structure, iter(flat_sequence))


def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    """`func` of the corresponding leaves of each structure, laid out like the first."""
    # As in Paddle, the later structures may have leaves to spare.
    groups = zip(*map(flatten, structure), strict=False)
    return pack_sequence_as(structure[0], [func(*leaves) for leaves in groups])


def hold_mutable_vars(structure: Iterable[Any]) -> bool:
    """Whether any item of `structure` is a container itself."""
    return any(map(is_sequence, structure))


def copy_mutable_vars(structure: Any) -> Any:
    """New containers around the same leaves."""
    return pack_sequence_as(structure, flatten(structure))


def assert_same_structure(nest1: Any, nest2: Any, check_types: bool = True) -> None:
    """Raise unless both are nested alike and, with `check_types`, in the same kinds and keys."""
    counts = len(flatten(nest1)), len(flatten(nest2))
    if counts[0] != counts[1]:
        raise ArgumentError(f"the structures differ: they have {counts[0]} and {counts[1]} leaves")
    _compare(nest1, nest2, check_types)


def _compare(first: Any, second: Any, check_types: bool) -> None:
    kinds = f"{type(first).__name__} in one is {type(second).__name__} in the other"
    if is_sequence(first) != is_sequence(second):
        raise ArgumentError(f"the structures differ: {kinds}")
    if not is_sequence(first):
        return
    if check_types and type(first) is not type(second):
        raise ArgumentTypeError(f"the structures differ: {kinds}")
    if check_types and isinstance(first, dict) and first.keys() != second.keys():
        raise ArgumentError(f"the structures differ: the keys are {[*first]} and {[*second]}")
    for a, b in zip(_children(first), _children(second), strict=False):
        _compare(a, b, check_types)


def convert_to_list(value: Any, n: int, name: str, dtype: type = int) -> list[Any]:
    """A list of `n` items, from that many or from one `dtype`. Errors call the value `name`."""
    if isinstance(value, dtype) or (dtype is int and isinstance(value, np.integer)):
        return [value] * n
    try:
        items: list[Any] | None = list(value)
        for item in items or ():
            dtype(item)
    except (TypeError, ValueError):
        items = None
    if items is None or len(items) != n:
        raise ArgumentError(f"{name} is {value!r}, expected one {dtype.__name__} or a list of {n}")
    return items


# Programs that define their own convolutions call these two.


def _is_symmetric_padding(padding: Sequence[int], data_dim: int) -> bool:
    if len(padding) not in (data_dim, 2 * data_dim):
        raise ArgumentError(f"padding is {padding}, expected {data_dim} or {2 * data_dim} numbers")
    return len(padding) == data_dim or list(padding[::2]) == list(padding[1::2])


def _contain_var(list_or_tuple: Iterable[Any]) -> bool:
    return any(isinstance(item, Variable) for item in list_or_tuple)
