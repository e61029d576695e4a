"""Which GPU a thread works on. A process opens only the GPUs that it was asked to use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Runtime(Protocol):
    """CUDA's contexts, of which a process has at most one for each device."""

    def current(self) -> int:
        """The thread's device, which is 0 until it chooses one."""

    def choose(self, device_id: int) -> None:
        """Set the thread's device, and open its context at once.

        A context takes some hundred megabytes, and all of a card that is in exclusive mode.
        """

    def is_open(self, device_id: int) -> bool: ...


@contextmanager
def made_current(runtime: Runtime, device_id: int) -> Iterator[None]:
    """Unlike CuPy's `with Device`, this never opens the earlier device by going back to it."""
    before = runtime.current()
    runtime.choose(device_id)  # a new thread gets its context here
    try:
        yield
    finally:
        if before != device_id and runtime.is_open(before):
            runtime.choose(before)
