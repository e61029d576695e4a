"""Paddle's helpers for code that ran on both Python 2 and 3."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

__all__ = ["floor_division", "get_exception_message", "long_type", "round", "to_bytes", "to_text"]

long_type = int


def _converted(value: Any, convert: Callable[[Any], Any], inplace: bool) -> Any:
    if not isinstance(value, list | set):
        return None if value is None else convert(value)
    items = [None if item is None else convert(item) for item in value]
    if not inplace:
        return type(value)(items)
    value.clear()
    (value.extend if isinstance(value, list) else value.update)(items)
    return value


def to_text(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """Bytes as a string, alone or in a list or set."""
    return _converted(obj, lambda x: x.decode(encoding) if isinstance(x, bytes) else x, inplace)


def to_bytes(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """A string as bytes, alone or in a list or set."""
    return _converted(obj, lambda x: x.encode(encoding) if isinstance(x, str) else x, inplace)


def round(x: float, d: int = 0) -> float:
    """Rounds halves away from zero, as Python 2 did."""
    return math.copysign(math.floor(abs(x) * 10**d + 0.5) / 10**d, x)


def floor_division(x: Any, y: Any) -> Any:
    """`x // y`."""
    return x // y


def get_exception_message(exc: BaseException) -> str:
    """`str(exc)`."""
    return str(exc)
