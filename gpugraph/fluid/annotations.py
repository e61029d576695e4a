"""`paddle.fluid.annotations`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

__all__ = ["deprecated"]

Function = Callable[..., Any]


def deprecated(since: str, instead: str, extra_message: str = "") -> Callable[[Function], Function]:
    """A decorator. Each call of the function then says on standard error what replaces it."""

    def decorate(function: Function) -> Function:
        notice = f"{function.__name__} is deprecated since {since}; use {instead} instead."

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            print(f"{notice} {extra_message}".rstrip(), file=sys.stderr)
            return function(*args, **kwargs)

        return call

    return decorate
