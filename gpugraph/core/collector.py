"""Python's cycle collector, which walks the whole heap whenever many lasting objects are made."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

#: One for each pause that has turned the collector off.
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For short work that makes many objects and little garbage, such as building a graph."""
    if not gc.isenabled():  # whoever turned it off may turn it on at any moment
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume() -> None:
    """A forked child lacks the threads that would have ended the pauses."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume)
