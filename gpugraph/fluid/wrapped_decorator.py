"""Decorators that keep the signature of what they wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import contextmanager as signature_safe_contextmanager
from typing import Any

__all__ = ["signature_safe_contextmanager", "wrap_decorator"]

_Function = Callable[..., Any]


def wrap_decorator(
    decorator_func: Callable[[_Function], _Function],
) -> Callable[[_Function], _Function]:
    """`decorator_func`, with results that look like the function they wrap."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return decorator_func(function)(*args, **kwargs)

        return call

    return decorate
