"""Holds Ctrl-C back during work that must not be cut short, or in which Python would lose it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it at ten times the cost
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. Ctrl-C takes effect at its end, and a second one at once."""
    handler = _signal.getsignal(_signal.SIGINT)
    if threading.get_ident() != threading.main_thread().ident or not callable(handler):
        return function(*arguments)
    interrupts: list[Any] = []

    def defer(*interrupt: Any) -> None:
        interrupts.append(interrupt)
        if len(interrupts) > 1:  # the function may be waiting for ever
            handler(*interrupt)

    try:
        _signal.signal(_signal.SIGINT, defer)
        return function(*arguments)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if len(interrupts) == 1:
            handler(*interrupts[0])
