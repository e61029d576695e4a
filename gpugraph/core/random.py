"""The one random stream of the process. Every place draws the same numbers from it."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpugraph.backends.locks import fork_safe_lock
from gpugraph.errors import ArgumentTypeError

_BITS = 2**64


class _Stream:
    def __init__(self) -> None:
        self.restart(None)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._diverge)

    def restart(self, seed: int | None) -> None:
        self.seeded = seed is not None
        self.seed = int.from_bytes(os.urandom(8), "little") if seed is None else seed % _BITS
        # Draw 0 is kept for operators that are given a seed of their own.
        self.drawn = 0

    def _diverge(self) -> None:
        if not self.seeded:
            self.restart(None)


_stream, _lock = _Stream(), fork_safe_lock()


def seed(n: int) -> None:
    """Seed initializers, dropout and the random operators, on every place."""
    try:
        _stream.restart(operator.index(n))
    except TypeError:
        raise ArgumentTypeError(f"seed takes an integer, not {n!r}") from None


def mark() -> tuple[bool, int, int]:
    """Where the stream stands. The last number counts its draws."""
    return _stream.seeded, _stream.seed, _stream.drawn


def restore(position: tuple[bool, int, int]) -> None:
    _stream.seeded, _stream.seed, _stream.drawn = position


@contextmanager
def preserved() -> Iterator[None]:
    """After the block, the stream goes on as if nothing had been drawn or seeded in it."""
    before = mark()
    try:
        yield
    finally:
        restore(before)


def next_key(own_seed: int | None) -> tuple[int, int]:
    """The key for one draw. An operator with its own seed draws the same numbers every time."""
    if own_seed is not None:
        return operator.index(own_seed) % _BITS, 0
    with _lock:
        _stream.drawn += 1
        return _stream.seed, _stream.drawn
