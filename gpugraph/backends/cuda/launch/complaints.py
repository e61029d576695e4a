"""Faults in the data, which kernels report through complaint.cuh and the next wait raises."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpugraph.backends.base import Array
from gpugraph.backends.cuda.runtime.device import Device
from gpugraph.errors import ArgumentError, Error, OutOfRangeError

#: An error, and its message with places for the complaint's `index` and `length`.
Subject = tuple[type[Error], str]

DIVISION_BY_ZERO: Subject = ArgumentError, "cannot divide integers by zero, but the divisor holds 0"
UNWATCHED = None, 0


class _Thread(threading.local):
    #: How many complaints there had been before its unchecked launches, if it has any.
    since: int | None = None
    #: The `complaint` and `what` of the kernels that store float16.
    overflow: tuple[Array | None, int] = UNWATCHED


class Complaints:
    """Threads share the mailbox, as they share graphs. So a complaint is raised in the thread that
    finds it, and in each other whose launches may have made it."""

    def __init__(self, device: Device) -> None:
        self._words, self.mailbox = device.mailbox(3)
        self._subjects = [DIVISION_BY_ZERO]  # numbered from 1
        self._count, self._latest = 0, DIVISION_BY_ZERO
        self._reading = threading.Lock()
        self.thread = _Thread()

    def expect(self) -> None:
        """Note that this thread is about to launch something that may complain."""
        if self.thread.since is None:
            self.thread.since = self._count

    def _number(self, subject: Subject) -> int:
        self.expect()
        if subject not in self._subjects:
            self._subjects.append(subject)
        return self._subjects.index(subject) + 1

    def of_index(self, what: str) -> int:
        """The number by which a kernel says that an index of `what` is out of range."""
        return self._number(
            (OutOfRangeError, what + " must lie in [0, <length>), but holds <index>")
        )

    @contextmanager
    def of_overflow(self, what: str) -> Iterator[None]:
        """In this block, kernels complain of finite numbers that are too large for float16."""
        message = (
            f"{what} overflows float16, whose largest number is 65504; compile the model with "
            'dtype="bfloat16" or "float32"'
        )
        self.thread.overflow = self.mailbox, self._number((OutOfRangeError, message))
        try:
            yield
        finally:
            self.thread.overflow = UNWATCHED

    def check(self) -> None:
        """Call it after a wait for the device."""
        since, self.thread.since = self.thread.since, None
        with self._reading:
            if self._words[0]:
                what, index, length = self._words.tolist()
                kind, message = self._subjects[what - 1]
                message = message.replace("<length>", str(length)).replace("<index>", str(index))
                self._words[0], self._count, self._latest = 0, self._count + 1, (kind, message)
            elif since in (None, self._count):
                return
            kind, message = self._latest
        raise kind(message)
